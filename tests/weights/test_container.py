import argparse
import collections
import copy
import pathlib

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from tests.models import Holder, Net
from tests.oracle import assert_identical, pasted, stock_load


class Outer:
    class Nested:
        __slots__ = ("depth",)


def step(model, optimizer, swa, seed):
    batch = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(seed))
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    swa.update_parameters(model)


def test_swa_training_resumes_without_ddp_bit_for_bit(process_group, net, save, fixed):
    ddp = DistributedDataParallel(net)
    optimizer, swa = torch.optim.Adam(ddp.parameters()), AveragedModel(ddp)
    optimizer.param_groups[0]["param_names"] = [name for name, _ in ddp.named_parameters()]
    for seed in range(3):
        step(ddp, optimizer, swa, seed)
    parts = {"model": ddp, "optimizer": optimizer, "swa": swa}
    saved = fixed(save({k: part.state_dict() for k, part in parts.items()}), "--keep-container")

    model = Net()
    resumed = {
        "model": model,
        "optimizer": torch.optim.Adam(model.parameters()),
        "swa": AveragedModel(model),
    }
    for name, part in resumed.items():
        part.load_state_dict(saved[name])
    for seed in range(3, 6):
        step(*parts.values(), seed)
        step(*resumed.values(), seed)

    assert saved["optimizer"]["param_groups"][0]["param_names"] == list(
        dict(model.named_parameters())
    )
    assert_identical(model.state_dict(), net.state_dict())
    assert_identical(resumed["swa"].module.state_dict(), swa.module.module.state_dict())
    assert resumed["swa"].n_averaged == 6


@pytest.mark.parametrize(("protocol", "is_zip"), [(2, True), (4, True), (2, False)])
def test_everything_else_survives(net, save, run_cli, tmp_path, protocol, is_zip):
    nested, cycle, shared = Outer.Nested(), [], {"a": 1}
    nested.depth = 2
    cycle.append(cycle)
    plain = {
        "args": argparse.Namespace(lr=0.1, out=pathlib.PurePosixPath("runs/é"), tags={"x"}),
        "odd": (b"", b"\xff", 1 << 3000, -1, 2j, frozenset({1}), bytearray(b"z"), range(3)),
        "counts": collections.defaultdict(list, a=[1]),
        "queue": collections.deque([1, 2], maxlen=5),
        "torch": [torch.Size([2]), torch.device("cuda", 1), torch.bfloat16],
        "best": np.float32(0.5),
    }
    live = {
        "model": nn.DataParallel(net).state_dict(), "nested": nested, "cycle": cycle,
        "twice": [shared, shared], "array": np.arange(6).reshape(2, 3),
        "tensors": [nn.Parameter(torch.ones(2)), torch.ones(2, requires_grad=True)],
    }  # fmt: skip
    source = save(
        {**plain, **live}, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip
    )

    result = run_cli("fix", source, "--keep-container", "--json")

    got = torch.load(tmp_path / "a.fixed.pth", weights_only=False)
    assert "needs-pickle" in result.codes
    assert {key: got[key] for key in plain} == plain
    assert_identical(got["model"], net.state_dict())
    assert got["nested"].depth == 2 and got["cycle"][0] is got["cycle"]
    assert got["twice"][0] is got["twice"][1] and np.array_equal(got["array"], live["array"])
    assert [(type(t), t.requires_grad) for t in got["tensors"]] == [
        (nn.Parameter, True),
        (torch.Tensor, True),
    ]


def test_a_pickled_wrapper_is_replaced_by_its_model(net, save, run_cli, tmp_path):
    plain = copy.deepcopy(net)
    net.blocks = nn.DataParallel(net.blocks)
    run_cli("fix", save({"model": nn.DataParallel(net), "epoch": 2}), "--keep-container")
    got = torch.load(tmp_path / "a.fixed.pth", weights_only=False)
    assert type(got["model"]) is Net and got["epoch"] == 2
    assert_identical(got["model"].state_dict(), plain.state_dict())


def test_select_limits_the_sets_and_plain_files_stay_plain(net, save, run_cli, tmp_path):
    wrapped = nn.DataParallel(net).state_dict()
    source = save({"g": wrapped, "d": copy.deepcopy(wrapped)})
    result = run_cli("fix", source, "--keep-container", "--select", "g", "--json")
    got = stock_load(tmp_path / "a.fixed.pth")
    assert "needs-pickle" not in result.codes
    assert_identical(got["g"], net.state_dict())
    assert_identical(got["d"], wrapped)
    run_cli("fix", source, "--keep-container", "-o", "x.safetensors", expect=2)


def test_an_opcode_that_weights_only_lacks_is_announced(net, save, run_cli):
    source = save({"model": net.state_dict(), "seed": 1 << 3000})
    assert "needs-pickle" in run_cli("fix", source, "--keep-container", "--json").codes


def test_an_averaged_models_own_level_gets_no_advice_to_remove_it(net, save, run_cli):
    said = run_cli(
        "fix", save(AveragedModel(nn.DataParallel(net)).state_dict()), "--keep-container"
    ).said
    assert "which resuming needs" in said and "--rename" not in said


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])  # with state, and without
def test_training_resumes_from_a_distributed_checkpoint(net, run_cli, tmp_path, kind):
    def trainer(model):
        optimizer = kind(model.parameters(), lr=0.1)
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [4])

    def train(model, optimizer, scheduler):
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.linspace(-1, 1, 384).view(2, 3, 8, 8)).square().sum().backward()
            optimizer.step()
            scheduler.step()

    original, resumed, names = trainer(net), trainer(Net()), ("model", "optim", "schedule")
    train(*original)
    state = {name: part.state_dict() for name, part in zip(names, original, strict=True)}
    dcp.save({**state, "losses": {1: 0.5}}, checkpoint_id=tmp_path / "dcp")

    command = "fix", "dcp", "--keep-container", "-o", "out.pth", "--json"
    assert run_cli(*command, expect=2).error == "keys-as-text"
    result = run_cli(*command, "--allow", "keys-as-text")
    assert result.codes == ["keys-restored", "keys-as-text"]
    assert "of losses may" in result.json["notes"][1]["message"]
    saved = stock_load(tmp_path / "out.pth")
    for name, part in zip(names, resumed, strict=True):
        part.load_state_dict(saved[name])
    train(*original)
    train(*resumed)
    assert_identical(resumed[0].state_dict(), net.state_dict())


def test_an_ema_helpers_own_module_is_a_doubt_with_a_way_out(net, save, run_cli, tmp_path):
    ema = Holder(module=Net())
    best = {"best_score": torch.tensor(0.9)}
    path = save(
        {"model": nn.DataParallel(net).state_dict(), "ema": ema.state_dict(), "callback": best}
    )

    report = run_cli("fix", path, "--keep-container", "--json").json
    assert len(report["result"]["weights"]) == 2
    assert report["notes"][-1]["code"] == "average-unwrapped"
    run_cli(
        "fix",
        path,
        "--keep-container",
        "--force",
        *pasted(report["notes"][-1]["hint"], "--select", 1),
    )
    saved = stock_load(tmp_path / "a.fixed.pth")
    ema.load_state_dict(saved["ema"], strict=True)
    Net().load_state_dict(saved["model"], strict=True)


def test_a_kept_container_is_not_advised_to_take_a_target(save, run_cli):
    path = save(Holder(part=nn.DataParallel(nn.Linear(2, 2))).state_dict())
    said = run_cli("fix", path, "--keep-container").said
    assert "--rename part.module part" in said and "--model" not in said
