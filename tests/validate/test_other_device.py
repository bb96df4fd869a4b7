"""Everything that moves tensors, on a device that is not the CPU.

Torch's `lazy` device needs no hardware and raises when devices are mixed, so each test runs on it
by default, and on CUDA in the `gpu` group.
"""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.optim import swa_utils
from torch.testing import assert_close

import ckpttool
from ckpttool._run.job import CPU
from ckpttool._run.workers import devices
from ckpttool._validate import examination
from tests.models import Language
from tests.validate import models

CLOSE = {"rtol": 5e-3, "atol": 5e-3, "check_device": False}  # CUDA's convolutions use TF32
NEEDS_CUDA = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


@functools.cache
def start_lazy_backend():
    pytest.importorskip("torch._lazy.ts_backend").init()


@pytest.fixture(params=["lazy:0", pytest.param("cuda:0", marks=NEEDS_CUDA)])
def device(request):
    if request.param == "lazy:0":
        start_lazy_backend()
    return torch.device(request.param)


@pytest.fixture
def validate_there(device, validate, monkeypatch):
    """`validate` on the device. The lazy one stands in for the lone worker's, in this process."""
    if device.type == "cuda":
        return functools.partial(validate, device="cuda:0")
    monkeypatch.setattr(devices, "choose", lambda *_: devices.ChosenDevices([CPU]))
    monkeypatch.setattr(examination, "opened_device", lambda _: device)
    return validate


def on_cpu(model):
    return {key: value.cpu() for key, value in model.state_dict().items()}


def test_the_device_refuses_tensors_from_the_cpu(device):
    with pytest.raises(RuntimeError):
        torch.ones(2, device=device) + torch.ones(2)


def test_load_puts_tensors_there_with_their_ties(device, save):
    state = {**Language().state_dict(), "turned": torch.randn(3, 4).t()}
    loaded = ckpttool.load(save(state), device=device)
    assert {tensor.device for tensor in loaded.values()} == {device}
    assert_close({key: value.cpu() for key, value in loaded.items()}, state, rtol=0, atol=0)
    loaded["embed.weight"].zero_()
    assert not loaded["out.weight"].cpu().any()


def test_load_into_and_diff_take_a_model_there(device, saved):
    model = models.Net().to(device)
    assert not ckpttool.diff(saved.path, model, values=True).ok
    assert ckpttool.load_into(model, saved.path).ok
    assert {tensor.device for tensor in model.state_dict().values()} == {device}
    assert_close(on_cpu(model), dict(saved.net.state_dict()), rtol=0, atol=0)
    assert ckpttool.diff(saved.path, model, values=True).ok
    assert ckpttool.diff(model, saved.net, values=True).ok


def test_a_load_hook_is_rehearsed_for_a_model_there(device):
    def build():
        return nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))

    old = build().state_dict()
    old = {"bias": old["bias"], "weight_g": torch.ones(3, 1), "weight_v": torch.eye(3)}
    assert [note.code for note in ckpttool.diff(old, build().to(device)).notes] == ["hook"]


@pytest.mark.parametrize("method", ["pooled", "torch"])
@pytest.mark.parametrize("is_named", [True, False])
def test_update_bn_gives_the_cpus_statistics(device, saved, method, is_named):
    model = copy.deepcopy(saved.net).to(device)
    ckpttool.update_bn(models.labelled(), model, device if is_named else None, method=method)
    alone = swa_utils.update_bn if method == "torch" else ckpttool.update_bn
    alone(models.labelled(), saved.net)
    assert_close(on_cpu(model), dict(saved.net.state_dict()), **CLOSE)


def test_update_bn_moves_objects_but_labels_only_for_a_forward_function(device, saved):
    class Label:
        def to(self, device):
            moves.append(device)
            return self

    moves, model = [], models.OnGraphs().to(device)
    batches = [(models.Graph(batch), Label()) for batch in models.uneven()]
    assert ckpttool.update_bn(batches, model).batches == 5 and moves == []
    assert ckpttool.update_bn([graph for graph, _ in batches], model).batches == 5
    ckpttool.update_bn(batches, model, forward=lambda model, batch: model(batch[0]))
    assert moves == [device] * 5


@pytest.mark.parametrize(
    ("model", "data"), [("Net", "labelled"), ("Net", "named"), ("OnGraphs", "graphs")]
)
def test_validate_agrees_with_the_cpu_and_writes_its_statistics(saved, validate_there, model, data):
    flags = ["--data-parallel"] * (data != "graphs")  # DataParallel cannot scatter such objects
    found = validate_there(saved.path, "--update-bn", *flags, model=model, data=data)
    assert {check["status"] for check in found.all_checks if check["name"] != "response"} == {
        "passed"
    }
    ckpttool.update_bn(models.labelled() if data == "labelled" else models.uneven(), saved.net)
    assert_close(torch.load(saved.out, weights_only=True), saved.net.state_dict(), **CLOSE)


def test_a_layer_that_differs_there_is_named_unless_agreement_is_off(saved, validate_there):
    torch.save(models.differs_on_gpu().state_dict(), saved.path)
    run = functools.partial(
        validate_there, saved.path, "--input-shape", "4,6", model="differs_on_gpu"
    )
    check = run(exit_code=1).checks["agreement"]
    assert (check["status"], check["layer"]) == ("failed", "1")
    assert run("--no-agreement").checks["agreement"]["status"] == "skipped"


@pytest.mark.parametrize("model", ["cached", "shares_its_stem"])
def test_the_cpus_copy_leaves_a_cached_model_on_the_device(saved, validate_there, model):
    found = validate_there(saved.path, model=model, data="uneven")
    assert found.checks["agreement"]["status"] == found.checks["batchnorm"]["status"] == "passed"


def test_lengths_stay_on_the_cpu_for_packing(device, validate_there, save):
    path = save((model := models.Packing()).state_dict())
    found = validate_there(path, "--memory", "--no-agreement", model="Packing", data="padded")
    assert {found.checks[name]["status"] for name in ("forward", "batchnorm")} == {"passed"}
    assert ckpttool.update_bn(models.padded(), model.to(device)).batches == 3
    with pytest.raises(RuntimeError, match="lengths"):
        model(**{name: value.to(device) for name, value in models.padded()[0].items()})


def test_no_made_up_index_past_a_tables_end_gets_there(validate_there, save):
    shapes = "--input-shape", "words=2,9:int64", "--input-shape", "kinds=2,9:int64"
    path, spec = save(models.Tables().state_dict()), "tests.validate.models:Tables"
    models.SEEN.clear()
    validate_there(path, *shapes, model=spec)
    assert set(models.SEEN) <= {"cpu"}
