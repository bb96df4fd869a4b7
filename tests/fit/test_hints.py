"""Pasting a hint gives the right model, however each side is wrapped."""

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import DataParallel
from torch.optim.swa_utils import AveragedModel

import ckpttool
from tests.oracle import stock_load


class Net(nn.Module):
    def __init__(self, *, dropout=False, classes=5):
        super().__init__()
        middle = [nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), *[nn.Dropout()] * dropout]
        self.body = nn.Sequential(*middle, nn.Linear(6, 7))
        self.head = nn.Linear(7, classes)

    def forward(self, x):
        return self.head(self.body(x))


def inner(model):
    model.body = DataParallel(model.body)
    return model


def parallel():
    return DataParallel(Net())


WRAPS = {
    "plain": lambda model: model,
    "outer": DataParallel,
    "inner": inner,
    "both": lambda model: DataParallel(inner(model)),
    "averaged": lambda model: AveragedModel(inner(model)),
}


def outputs(model):
    return model.eval()(torch.linspace(-1, 1, 12).view(3, 4))


@pytest.mark.parametrize("saved_as", WRAPS)
@pytest.mark.parametrize("wanted_as", ["plain", "outer", "inner", "both"])
def test_a_rename_mends_a_shift_in_one_go(saved_as, wanted_as, save, run_cli, tmp_path):
    source, target = WRAPS[saved_as](Net(dropout=True)), WRAPS[wanted_as](Net())
    command = "fix", save(source.state_dict()), "--like", save(target.state_dict(), "like.pth")

    refused = run_cli(*command, "--json", expect=1).json["result"]["diff"]
    run_cli(*command, *(word for cause in refused["causes"] for word in cause["flags"]))

    target.load_state_dict(stock_load(tmp_path / "a.fixed.pth"), strict=True)
    assert torch.equal(outputs(target), outputs(source))


def test_an_exclusion_reaches_keys_that_lose_a_prefix_and_gain_a_wrapper():
    source, target = Net(), DataParallel(Net(classes=3))
    head = target.module.head.weight.clone()

    ckpttool.load_into(target, nn.ModuleDict({"model": source}).state_dict(), exclude=["head.*"])

    assert torch.equal(outputs(target.module.body), outputs(source.body))
    assert torch.equal(target.module.head.weight, head)


def test_a_hint_about_the_reference_says_to_swap_the_sides():
    plain = Net()
    state = plain.state_dict()
    wrapped = inner(plain).state_dict()

    def hint(a, b):
        (note,) = (note for note in ckpttool.diff(a, b).notes if note.code == "inner-module")
        return note.hint

    assert hint(state, wrapped) != hint(wrapped, state)
    assert hint(state, wrapped).endswith(hint(wrapped, state))
    assert ckpttool.diff(wrapped, state, rename={"body.module": "body"}).ok


def test_a_python_caller_is_sent_to_the_function_that_updates_batchnorm(save, run_cli):
    averaged = AveragedModel(Net())
    averaged.update_parameters(Net())
    path = save(averaged.state_dict())

    with pytest.warns(ckpttool.CheckpointWarning, match=r"ckpttool\.update_bn\("):
        ckpttool.load(path)
    notes = run_cli("fix", path, "--json").json["notes"]

    assert [note["code"] for note in notes if "--update-bn" in (note["hint"] or "")] == [
        "bn-never-updated"
    ]


@pytest.mark.parametrize(
    "flags",
    [("-o", "b.pth"), ("-o", "b.safetensors"), ("-o", "b/"), ("--keep-container", "-o", "b.pth")],
)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrap", ["Net", "parallel"])
def test_the_printed_line_loads_what_was_written(save, run_cli, flags, wrap):
    source, target = Net(classes=9), globals()[wrap]()
    path = save({"run": {"model": source.state_dict()}, "epoch": 3})
    model = "--model", f"{__name__}:{wrap}", "--exclude", "head.*"

    modules = {module.__name__: module for module in (torch, safetensors, ckpttool)}
    for command in (("fix", path, *model, *flags), ("diff", path, *model)):
        lines = run_cli(*command).stdout.splitlines()
        (call,) = (line for line in lines if line.startswith(("  model.load", "  ckpttool.load")))
        bare = getattr(target, "module", target)
        nn.init.zeros_(bare.body[0].weight)
        eval(call.strip(), {"model": target, **modules})
        assert torch.equal(outputs(bare.body), outputs(source.body))
