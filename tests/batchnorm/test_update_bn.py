"""`ckpttool.update_bn` in one process, with torch as the oracle."""

import copy
import doctest
import subprocess
import sys
import warnings
from collections import Counter

import pytest
import torch
from torch import nn
from torch.optim import swa_utils
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import ckpttool
from ckpttool import CheckpointError, CheckpointWarning
from tests.oracle import CAN_SCRIPT
from tests.validate import models


@pytest.fixture
def net():
    """A net whose statistics are neither fresh nor right."""
    torch.manual_seed(0)
    net = models.Net()
    net(models.images(4, seed=1) * 5)
    return net


def snapshot(model):
    settings = [(m.training, getattr(m, "momentum", None), set(vars(m))) for m in model.modules()]
    return copy.deepcopy(model.state_dict()), settings


def assert_untouched(model, before):
    state, settings = snapshot(model)
    assert_close(state, before[0], rtol=0, atol=0)
    assert settings == before[1]


@pytest.mark.parametrize("dropout", [0.0, 0.4])
@pytest.mark.parametrize("sizes", [(7, 7, 4, 7, 2), (3,) * 70 + (2,)])
def test_torch_method_reproduces_torch(dropout, sizes):
    ours = models.Net(dropout)
    theirs = copy.deepcopy(ours)

    torch.manual_seed(1)
    report = ckpttool.update_bn(models.uneven(sizes), ours, method="torch")
    torch.manual_seed(1)
    swa_utils.update_bn(models.uneven(sizes), theirs)

    assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-5, atol=1e-5)
    assert (report.batches, list(report.updated)) == (len(sizes), ["first", "second"])


def test_pooled_weighs_every_sample_equally_with_dropout_off():
    net = models.Net(dropout=0.5)
    batches = [models.images(30), models.images(2) + 9]
    twin, seen = copy.deepcopy(net), []
    twin.drop.eval()
    twin.second.register_forward_pre_hook(lambda module, args: seen.append(args[0]))
    for batch in batches:
        twin(batch)

    ckpttool.update_bn(batches, net)

    for layer, inputs in [(net.first, net.stem(torch.cat(batches))), (net.second, torch.cat(seen))]:
        variance, mean = torch.var_mean(inputs, (0, 2, 3))
        assert_close((layer.running_mean, layer.running_var), (mean, variance))


def test_large_mean_does_not_swamp_the_variance():
    data = torch.randn(4000, 3) + 10_000
    layer = nn.BatchNorm1d(3)
    ckpttool.update_bn(data.split(50), layer)
    assert_close(layer.running_var.double(), data.double().var(0), rtol=2e-3, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_statistics_are_rounded_once_to_the_layers_dtype(dtype):
    data = (torch.randn(3200, 3) * 2 + 1).to(dtype)
    layer = nn.BatchNorm1d(3).to(dtype)
    ckpttool.update_bn(data.split(8), layer)
    assert_close(layer.running_var, data.double().var(0).to(dtype))


def test_report_gives_the_drift_of_the_worst_channel(net):
    old = copy.deepcopy(net.first)
    report = ckpttool.update_bn(models.uneven(), net)
    scale = net.first.running_var + net.first.eps
    mean = ((old.running_mean - net.first.running_mean).abs() / scale.sqrt()).max()
    variance = ((old.running_var - net.first.running_var).abs() / scale).max()
    assert report.updated["first"] == pytest.approx((float(mean), float(variance)), rel=1e-4)
    assert "updated 2 BatchNorm layers from 5 batches (pooled)" in str(report)


def interrupted():
    yield from models.uneven()
    raise KeyboardInterrupt


@pytest.mark.parametrize("method", ["pooled", "torch"])
@pytest.mark.parametrize(
    ("loader", "raised", "text"),
    [
        (models.nothing, CheckpointError, "no batches"),
        (models.poisoned, CheckpointError, "first received NaN"),
        (models.one_tensor, CheckpointError, "one tensor"),
        (models.two_loaders, CheckpointError, "a batch is a DataLoader"),
        (models.breaks_midway, OSError, "the disk went away"),
        (lambda: [*models.uneven(), torch.zeros(2, 9, 6, 6)], RuntimeError, "channels"),
        (interrupted, KeyboardInterrupt, None),
    ],
)
def test_failure_changes_nothing(net, method, loader, raised, text):
    net.second.eval()
    before = snapshot(net)
    with pytest.raises(raised, match=text):
        ckpttool.update_bn(loader(), net, method=method)
    assert_untouched(net, before)


def test_statistics_beyond_the_dtype_are_refused():
    layer = nn.BatchNorm1d(1).half()
    before = snapshot(layer)
    with pytest.raises(CheckpointError, match="float16") as caught:
        ckpttool.update_bn([torch.tensor([[-900.0], [900.0]]).half()], layer)
    assert caught.value.code == "overflow"
    assert_untouched(layer, before)


@pytest.mark.parametrize("method", ["pooled", "torch"])
@pytest.mark.parametrize("training", [True, False])
def test_success_changes_only_the_batchnorm_buffers(method, training):
    model = nn.Sequential(
        nn.utils.parametrizations.spectral_norm(nn.Conv2d(2, 4, 1)),
        nn.InstanceNorm2d(4, track_running_stats=True),
        nn.BatchNorm2d(4, momentum=0.3),
        nn.BatchNorm2d(4, track_running_stats=False),
    ).train(training)
    model[2].train(not training)
    state, settings = snapshot(model)

    ckpttool.update_bn(models.uneven(), model, method=method)

    changed = {key for key, new in model.state_dict().items() if not torch.equal(new, state[key])}
    assert changed == {"2.running_mean", "2.running_var", "2.num_batches_tracked"}
    assert snapshot(model)[1] == settings


class PartlyFrozen(models.Net):
    def __init__(self):
        super().__init__()
        self.spare = nn.BatchNorm2d(4)

    def train(self, mode=True):
        super().train(mode)
        self.first.eval()
        return self


@pytest.mark.parametrize("method", ["pooled", "torch"])
def test_unreached_and_frozen_layers_keep_their_statistics(method):
    model = PartlyFrozen()
    model.first.running_mean.fill_(0.5)
    model.spare.running_mean.fill_(7)
    batch = models.images(9)

    with pytest.warns(CheckpointWarning, match="first, spare"):
        report = ckpttool.update_bn([batch], model, method=method)

    assert report.kept == ("first", "spare")
    assert (model.first.running_mean == 0.5).all() and (model.spare.running_mean == 7).all()
    inputs = model.mix(model.first.eval()(model.stem(batch)).tanh())
    assert_close(model.second.running_mean, inputs.mean((0, 2, 3)))


def test_layer_used_twice_counts_both_calls():
    layer = nn.BatchNorm2d(2)
    ours = nn.Sequential(layer, nn.Softplus(), layer)
    theirs = copy.deepcopy(ours)
    ckpttool.update_bn(models.uneven(), ours, method="torch")
    swa_utils.update_bn(models.uneven(), theirs)
    assert_close(ours.state_dict(), theirs.state_dict())


def test_nan_in_a_batch_is_refused_by_its_code(net):
    with pytest.raises(CheckpointError) as caught:
        ckpttool.update_bn(models.poisoned(), net)
    assert caught.value.code == "non-finite"


def test_last_batch_of_one_sample_is_pooled_but_only_such_batches_are_refused():
    data, layer = torch.randn(9, 3), nn.BatchNorm1d(3)
    ckpttool.update_bn(data.split(4), layer)
    assert_close((layer.running_var, layer.running_mean), torch.var_mean(data, 0))
    with pytest.raises(CheckpointError) as caught:
        ckpttool.update_bn(data.split(1), layer)
    assert caught.value.code == "batch-too-small"


@pytest.mark.parametrize(
    ("loader", "forward"),
    [
        (models.named, None),
        (models.once, None),
        (lambda: [(batch, "label") for batch in models.uneven()], None),
        (lambda: [[batch] for batch in models.uneven()], None),
        (models.odd_records, models.call_with_picture),
    ],
)
def test_every_form_of_batch_gives_the_same_statistics(net, loader, forward):
    twin = copy.deepcopy(net)
    ckpttool.update_bn(loader(), net, "cpu", forward=forward)
    ckpttool.update_bn(models.uneven(), twin)
    assert_close(net.state_dict(), twin.state_dict(), rtol=0, atol=0)


def never_compiles(graph, inputs):
    raise AssertionError("the pass should run eagerly")


@pytest.mark.parametrize(
    "wrap",
    [
        nn.DataParallel,
        swa_utils.AveragedModel,
        lambda net: torch.compile(net, backend=never_compiles),
    ],
)
def test_wrappers_are_taken_as_they_are(net, wrap):
    twin, wrapped = copy.deepcopy(net), wrap(net)
    settings = snapshot(wrapped)[1]
    ckpttool.update_bn(models.uneven(), wrapped)
    ckpttool.update_bn(models.uneven(), twin)
    inner = next(module for module in wrapped.modules() if isinstance(module, models.Net))
    assert_close(inner.state_dict(), twin.state_dict(), check_device=False)
    assert snapshot(wrapped)[1] == settings


def test_model_without_batchnorm_is_told_so_and_reads_no_data():
    with pytest.warns(CheckpointWarning, match="nothing to update"):
        report = ckpttool.update_bn(models.breaks_midway(), models.Net(norm="group"))
    assert (report.batches, report.updated, report.kept) == (0, {}, ())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_what_cannot_be_updated_is_refused(net):
    for model, options, text in [
        *([(torch.jit.script(net), {}, "TorchScript")] if CAN_SCRIPT else []),
        (nn.LazyBatchNorm2d(), {}, "lazy"),
        (net.state_dict(), {}, "not an nn.Module"),
        (net, {"method": "exact"}, "no method 'exact'"),
        (net, {"distributed": True}, "needs a process group"),
    ]:
        with pytest.raises(CheckpointError, match=text):
            ckpttool.update_bn(models.uneven(), model, **options)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


def test_more_batches_read_no_more_values_back_from_the_device(net):
    def reads(update, batches):
        with Operations() as seen:
            update(models.uneven((2,) * batches), copy.deepcopy(net))
        return seen.counts["_local_scalar_dense"] + seen.counts["equal"]

    assert reads(ckpttool.update_bn, 70) == reads(ckpttool.update_bn, 2)
    assert reads(swa_utils.update_bn, 70) > reads(swa_utils.update_bn, 2)


def test_docstring_example_runs():
    (example,) = doctest.DocTestFinder().find(ckpttool.update_bn, globs={})
    outcome = doctest.DocTestRunner().run(example)
    assert outcome.attempted and not outcome.failed


def test_names_are_importable_without_torch():
    code = (
        "import sys; from ckpttool import BatchNormReport, update_bn; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize("device", ["cuda:99", "gpu"])
def test_an_absent_device_is_explained(device):
    with pytest.raises(CheckpointError, match="cannot use the device"):
        ckpttool.update_bn(models.uneven(), models.Net(), device)


def test_updating_a_layer_that_was_put_in_eval_mode_is_announced():
    net = models.Net()
    net.second.eval()
    with pytest.warns(CheckpointWarning, match="updated second despite"):
        ckpttool.update_bn(models.uneven(), net)
    assert net.training and not net.second.training

    with warnings.catch_warnings():
        warnings.simplefilter("error", CheckpointWarning)
        ckpttool.update_bn(models.uneven(), swa_utils.AveragedModel(net.eval()))
