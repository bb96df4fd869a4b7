"""Every change is a step, and planning reads no tensor data."""

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from ckpttool._io.local import File
from ckpttool._io.opening import open_path
from ckpttool._ops.goal import Goal
from ckpttool._weights.finding import select
from ckpttool._weights.planning import plan_by_rules
from ckpttool._weights.rules import KeyRules
from ckpttool._weights.steps.values import Average, Cast
from tests.models import Holder, Language, Net


def test_json_lists_every_step_and_what_became_of_each_key(save, run_cli):
    state = nn.DataParallel(Holder(old=Language(), spare=nn.Linear(1, 1))).state_dict()
    del state["module.old.out.weight"]
    state["module.old.mix.bias"] = state["module.old.mix.bias"][:, None]
    flags = "--rename", "old", "net", "--exclude", "spare.*", "--model", "tests.models:Language"

    (weights,) = run_cli("fix", save(state), *flags, "--json").json["result"]["weights"]

    moves = {f"net.{key}": key for key in ("embed.weight", "mix.weight", "mix.bias")}
    assert weights["steps"][:6] == [
        {"step": "unwrap", "keep_averaged": False},
        {"step": "rename", "rules": [["old", "net"]]},
        {"step": "exclude", "globs": ["spare.*"]},
        {"step": "move", "keys": moves},
        {"step": "reshape", "shapes": {"mix.bias": [4]}},
        {"step": "fill-ties", "sources": {"out.weight": "embed.weight"}},
    ]
    assert [tuple(edit.values()) for edit in weights["edits"][2:4]] == [
        ("module.old.mix.bias", "mix.bias", ["unwrapped", "renamed", "fitted", "reshaped"]),
        ("module.spare.weight", None, ["unwrapped", "excluded"]),
    ]


def test_a_cast_is_a_step_but_no_edit(net, save, run_cli):
    result = run_cli("convert", save(net.state_dict()), "b.pth", "--dtype", "fp16", "--json").json
    (weights,) = result["result"]["weights"]
    assert (weights["steps"], weights["edits"]) == ([{"step": "cast", "dtype": "float16"}], [])


@pytest.mark.parametrize("build", [Net, lambda: AveragedModel(Net()), lambda: Holder(a=Net())])
def test_planning_reads_nothing_and_changes_no_state(net, save, monkeypatch, build):
    rules = KeyRules(renames=[("head", "head")], excludes=["stem.bias"])
    with open_path(str(save(AveragedModel(nn.DataParallel(net)).state_dict()))) as checkpoint:
        monkeypatch.setattr(File, "read", lambda *_: pytest.fail("it read the file"))
        (candidate,) = select.choices(checkpoint, None)
        before = dict(candidate.weights.entries)

        plan = plan_by_rules(candidate.weights, ".", rules)
        plan, _ = Goal.of_model(build(), rules).fit(plan, rules)
        plan = plan.then([Average([plan.weights], [1, 1], (), (), pytest.fail), Cast("float16")])

    assert [step.name for step in plan.steps][-2:] == ["average", "cast"]
    assert plan.stored.entries == before


def test_ties_survive_an_average_and_a_cast(save, run_cli, tmp_path):
    paths = [save(Language().state_dict(), name) for name in ("a.pth", "b.pth")]
    run_cli("average", *paths, "-o", "mean.pth")
    run_cli("convert", "mean.pth", "half.pth", "--dtype", "float16")
    half = torch.load(tmp_path / "half.pth", weights_only=True)
    assert half["embed.weight"].data_ptr() == half["out.weight"].data_ptr()
