import argparse
import collections
import pathlib
import re

import numpy as np
import pytest
import torch
from torch import nn

from tests.models import Holder, Labelled, trained
from tests.oracle import assert_identical, pasted, stock_load


class Settings(dict):
    pass


Bundle = collections.namedtuple("Bundle", "step weights")


def training_state(model):
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    return {"optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict(), "epoch": 3}


@pytest.mark.parametrize(
    "pack",
    [
        lambda state, rest: {"state_dict": state, **rest},
        lambda state, rest: {"module": state, **rest},
        lambda state, rest: {"run": {"net": state}, **rest},
        lambda state, rest: [rest, state],
        lambda state, rest: Bundle(3, state),
        lambda state, rest: Settings(model=state, **rest),
        lambda state, rest: collections.defaultdict(list, model=state),
        lambda state, rest: argparse.Namespace(model=state),
        lambda state, rest: {"model": state, "args": argparse.Namespace(out=pathlib.Path("x"))},
        lambda state, rest: {"model": state, "best": np.float64(0.5), "seen": np.arange(4)},
        lambda state, rest: {"model": state, "loss": torch.tensor(0.5), "curve": torch.rand(500)},
        lambda state, rest: {"model": state, "rng": {"cpu": torch.get_rng_state()}},
        lambda state, rest: {"model": state, "torch_rng": torch.get_rng_state()},
        lambda state, rest: {"model": state, "scores": {"top1": torch.tensor(0.9)}},
        lambda state, rest: {"model": state, "hyper_parameters": {"w": {"weight": torch.ones(2)}}},
        lambda state, rest: {"model": state, "copy": {k: v.clone() for k, v in state.items()}},
        lambda state, rest: {**state, **rest, "args": argparse.Namespace()},
    ],
)
def test_the_weights_are_found_by_structure(net, save, fixed, pack):
    rest = training_state(net)
    source = save(pack(nn.DataParallel(net).state_dict(), rest))
    assert_identical(fixed(source), net.state_dict())


def test_the_report_names_what_was_left_behind(net, save, run_cli):
    source = save({"model": net.state_dict(), **training_state(net)})
    assert "left behind optimizer, scheduler, epoch" in run_cli("fix", source).said


@pytest.mark.parametrize("other", ["ema", "with/slash", "it's"])
def test_two_models_need_select(net, save, run_cli, fixed, other):
    ema = trained(1)
    source = save({"model": nn.DataParallel(net).state_dict(), other: ema.state_dict()})

    error = run_cli("fix", source, "--json", expect=2).json["error"]

    assert error["code"] == "ambiguous-weights" and "--select model" in error["hint"]
    assert_identical(fixed(source, "--select", "model"), net.state_dict())
    assert_identical(fixed(source, "--select", other), ema.state_dict())


def test_a_small_head_beside_a_large_encoder_is_no_leftover(save, run_cli):
    source = save(
        {"encoder": nn.Linear(200, 200).state_dict(), "head": nn.Linear(2, 1).state_dict()}
    )
    assert "encoder, head" in run_cli("fix", source, expect=2).said


def test_two_models_in_one_flat_dict_need_a_prefix(net, save, run_cli, fixed):
    ema = Holder(online_model=nn.DataParallel(net), ema_model=trained(1))
    ema.register_buffer("initted", torch.tensor(True))
    ema.register_buffer("step", torch.tensor(5))
    source = save({"state_dict": ema.state_dict()})

    assert "--select state_dict/ema_model" in run_cli("fix", source, expect=2).said
    state = fixed(source, "--select", "state_dict/online_model")
    assert_identical(state, net.state_dict())
    assert state._metadata == net.state_dict()._metadata
    assert_identical(fixed(source, "--select", "state_dict"), ema.ema_model.state_dict())


def test_a_wrong_path_lists_what_is_there(net, save, run_cli):
    said = run_cli(
        "fix", save({"model": net.state_dict(), "epoch": 1}), "--select", "ema", expect=2
    ).said
    assert "has no ema; it holds model, epoch" in said and "--select model" in said


def test_a_model_of_one_scalar_is_still_a_model(save, fixed):
    state = Holder(temperature=nn.Parameter(torch.tensor(1.5))).state_dict()
    assert_identical(fixed(save(state)), state)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda net: training_state(net)["optimizer"], "only optimizer state"),
        (lambda net: {**training_state(net), "loss": torch.tensor(1.0)}, "only optimizer state"),
        (lambda net: torch.ones(3), "one tensor with no name"),
        (lambda net: [np.ones(3)], "only NumPy values"),
        (lambda net: {}, "an empty dict"),
        (lambda net: {k: torch.empty(0) for k in net.state_dict()}, "ZeRO-3 placeholders"),
        (lambda net: net.to("meta").state_dict(), "a meta tensor"),
        (lambda net: nn.LazyLinear(2).state_dict(), "uninitialized lazy parameter"),
    ],
)
def test_a_file_without_usable_weights_is_refused_but_inspected(net, save, run_cli, make, words):
    source = save(make(net))
    assert words in run_cli("fix", source, expect=2).said
    assert words in run_cli("inspect", source).said


def test_an_object_among_the_weights_is_refused_with_its_exclude(net, save, run_cli, fixed):
    model = trained(factory=Labelled)
    model.labels = {"settings": argparse.Namespace(lr=0.1)}
    source = save(model.state_dict())

    said = run_cli("fix", source, expect=2).said

    assert "argparse.Namespace" in said and "--exclude _extra_state" in said
    assert_identical(fixed(source, "--exclude", "_extra_state"), net.state_dict())


def test_lightnings_prefix_is_named_with_the_flag_that_removes_it(net, save, run_cli, fixed):
    module = Holder(model=net, loss=nn.CrossEntropyLoss(torch.ones(3)))
    path = save({"state_dict": module.state_dict(), "pytorch-lightning_version": "2.2"})
    note = run_cli("fix", path, "--json").json["notes"][-1]
    assert note["code"] == "lightning-prefix"
    assert_identical(fixed(path, *pasted(note["hint"], "--select", 1)), net.state_dict())


def test_taking_weights_out_of_a_container_is_reported(net, save, run_cli):
    assert "took the weights at inner" in run_cli("fix", save({"inner": net.state_dict()})).said


@pytest.mark.parametrize("miss", ["ema", "state_dict.ema"])
def test_a_near_miss_is_shown_the_path(net, save, run_cli, fixed, miss):
    path = save({"state_dict": Holder(model=trained(1), ema=net).state_dict()})
    hint = run_cli("fix", path, "--select", miss, "--json", expect=2).json["error"]["hint"]
    assert_identical(fixed(path, *pasted(hint, "--select", 1)), net.state_dict())


def test_a_long_path_is_offered_like_a_short_one(net, save, run_cli):
    ema = {"EMA": {"ema_state_dict": trained(1).state_dict()}}
    path = save({"state_dict": net.state_dict(), "callbacks": ema})
    assert "--select callbacks/EMA/ema_state_dict" in run_cli("fix", path, expect=2).said


@pytest.mark.parametrize("name", ["teacher_0.999", "model_v1.0", "net.ema"])
@pytest.mark.parametrize("beside", [{"loss": torch.tensor(0.3)}, {"val.loss": torch.tensor(0.3)}])
def test_a_set_with_a_dot_in_its_name_is_a_set(net, save, refusal, fixed, name, beside):
    state, other = net.state_dict(), trained(1).state_dict()
    source = save({"student": other, name: state, **beside})
    assert refusal("fix", source) == "ambiguous-weights"
    assert_identical(fixed(source, "--select", name), state)
    assert_identical(fixed(save({name: state, **beside})), state)
    assert refusal("fix", save({**other, name: state})) == "ambiguous-weights"


def test_a_modules_own_dict_stays_among_its_weights(net, save, fixed):
    state = {**net.state_dict(), "head.quant_state": {"absmax": torch.ones(2)}}
    assert_identical(fixed(save({**state, "mAP_0.5": 0.3})), state)


def test_weights_saved_into_the_optimizers_dict_are_found(net, save, fixed):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1).state_dict()
    assert_identical(fixed(save({**optimizer, "model": net.state_dict()})), net.state_dict())


def test_a_constructors_arguments_are_doubted(net, save, run_cli):
    settings = {"cutoff": 5.0, "layers": 3, "activation": "silu", "width": 8}
    source = save({**settings, "mean": torch.ones(1), "std": torch.ones(1), "z": torch.ones(3)})
    error = run_cli("fix", source, "--dry-run", "--json", expect=2).json["error"]
    assert error["code"] == "doubtful-weights"
    confirmed = run_cli("fix", source, "--dry-run", "--json", *pasted(error["hint"], "--select", 1))
    assert "doubtful-weights" not in confirmed.codes
    source = save({**settings, "fc.weight": torch.ones(2, 2)})
    assert "doubtful-weights" not in run_cli("fix", source, "--dry-run", "--json").codes


@pytest.mark.parametrize("flags", [[], ["--select", "run/net"], ["--select", "run/net/blocks"]])
def test_each_tensor_is_in_the_result_or_named_in_it(net, save, run_cli, tmp_path, flags):
    def tensors(value, path):
        if isinstance(value, torch.Tensor):
            yield path, value
        elif isinstance(value, (dict, list)):
            for name, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from tensors(item, f"{path}{name}/")

    weights = {**net.state_dict(), 7: torch.rand(2), "queue": [torch.rand(3)]}
    content = {
        "run": {"net": weights, "scale": torch.rand(()), "loss": {"weight": torch.rand(1)}},
        "mean": torch.rand(3),
        **training_state(net),
    }

    (result,) = run_cli("fix", save(content), *flags, "--json").json["result"]["weights"]

    written = stock_load(tmp_path / "a.fixed.pth").values()
    for path, tensor in tensors(content, ""):
        is_named = any(re.match(f"{left}[./]", path) for left in result["left_behind"])
        assert is_named or any(torch.equal(tensor, one) for one in written), path
