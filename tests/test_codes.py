"""Each of these situations is told by its code, since the wording is no promise."""

import warnings

import pytest
import torch
from safetensors.torch import save_model
from torch import nn
from torch.optim.swa_utils import AveragedModel

import ckpttool
from tests.models import Holder, Language, Net, trained
from tests.oracle import CAN_SCRIPT

MODEL = "--model tests.models:Net"


def state(**options):
    return trained(**options).state_dict()


def wrapped():
    return nn.DataParallel(trained()).state_dict()


def with_names():
    names = [f"module.{name}" for name, _ in trained().named_parameters()]
    return {"model": wrapped(), "optimizer": {"param_groups": [{"param_names": names}]}}


def with_saving_code():
    model = Net()
    model._state_dict_hooks[0] = print
    return model


def without_counter():
    return {key: value for key, value in state().items() if "num_batches" not in key}


NOTES = [
    ("excluded", state, "fix a.pth --exclude head.*"),
    ("cast", state, "convert a.pth b.pth --dtype float16"),
    ("param-names", with_names, "fix a.pth --keep-container"),
    ("selected", lambda: {"model": state()}, "fix a.pth"),
    ("identical", lambda: {"model": state(), "copy": state()}, "fix a.pth"),
    ("module-kept", lambda: Holder(module=Net(), head=Net()).state_dict(), "fix a.pth"),
    ("fitted", wrapped, "fix a.pth --like a.pth"),
    ("prefix", lambda: Holder(net=trained()).state_dict(), f"fix a.pth {MODEL}"),
    (
        "outside-prefix",
        lambda: Holder(net=Net(), x=nn.Linear(1, 1)).state_dict(),
        f"fix a.pth {MODEL}",
    ),
    ("reshaped", lambda: {**state(), "head.bias": torch.ones(3, 1)}, f"fix a.pth {MODEL}"),
    ("old-batchnorm", without_counter, f"fix a.pth {MODEL}"),
    ("bn-stale", state, "average a.pth a.pth -o b.pth"),
    ("pickled-module", trained, "fix a.pth"),
    ("ties-copied", lambda: Language().state_dict(), "convert a.pth b.safetensors"),
    ("one-wrapped", wrapped, "diff a.pth plain.pth"),
    ("adapter", lambda: {"fc.lora_A.weight": torch.ones(2, 2)}, "fix a.pth"),
    ("many-sets", lambda: [{"w": torch.full((2,), n)} for n in range(40)], "inspect a.pth"),
]
ERRORS = [
    ("shaped-by-code", with_saving_code, "fix a.pth"),
    ("no-such-path", state, "fix a.pth --select ema"),
    ("zero-placeholders", lambda: {f"{n}.weight": torch.ones(0) for n in "ab"}, "fix a.pth"),
    ("output-exists", state, "fix a.pth -o plain.pth"),
    ("bad-forward", state, f"validate a.pth {MODEL} --input-shape 1 --forward no:f --device cpu"),
]


@pytest.mark.parametrize(("code", "make", "command"), NOTES, ids=[row[0] for row in NOTES])
def test_notes(save, run_cli, code, make, command):
    save(make()), save(state(), "plain.pth")
    assert code in run_cli(*command.split(), "--json").codes


@pytest.mark.parametrize(("code", "make", "command"), ERRORS, ids=[row[0] for row in ERRORS])
def test_errors(save, refusal, code, make, command):
    save(make()), save(state(), "plain.pth")
    assert refusal(*command.split()) == code


def test_notes_on_what_a_format_lacks(run_cli, tmp_path):
    save_model(Language(), tmp_path / "a.safetensors")
    assert run_cli("inspect", "a.safetensors", "--json").codes == ["ties-dropped"]


def test_a_zip_without_crcs(save, run_cli):
    source = save({"w": torch.ones(2)})
    data = bytearray(source.read_bytes())
    at = -1
    while (at := data.find(b"PK\x01\x02", at + 1)) >= 0:
        data[at + 16 : at + 20] = bytes(4)
    source.write_bytes(data)
    assert run_cli("fix", source, "--json").codes == ["no-crc"]


@pytest.mark.skipif(not CAN_SCRIPT, reason="this torch cannot make TorchScript")
def test_torchscript_with_its_own_state(refusal, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2))
        torch.jit.script(torch.ao.quantization.quantize_dynamic(model)).save(str(tmp_path / "a.pt"))
    assert refusal("fix", "a.pt") == "packed-weights"


def test_codes_of_load_into():
    assert "counter-raised" in {
        n.code for n in ckpttool.load_into(AveragedModel(Net()), state()).notes
    }
    raising = Net()
    raising._register_load_state_dict_pre_hook(lambda *_: 1 / 0)
    for model, code in [(Net().to("meta"), "meta-model"), (raising, "partly-loaded")]:
        with pytest.raises(ckpttool.CheckpointError) as caught:
            ckpttool.load_into(model, state())
        assert caught.value.code == code
