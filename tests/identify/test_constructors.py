"""Solving for a constructor's arguments, judged by the outputs of the model that is found."""

import argparse
import shlex

import pytest
import torch
from torch import nn

import ckpttool
from ckpttool._identify import hollow
from ckpttool._torch.usercode.configs import call_with
from tests.identify import models
from tests.identify.models import Encoder
from tests.oracle import pasted

ROWS, IMAGES = (4, 3, 5), (2, 3, 48, 48)
# The constructor, its true arguments, those of them that shapes cannot show, and an input's shape.
CASES = [
    (
        Encoder,
        {"width": 30, "heads": 5, "layers": 3, "activation": "gelu"},
        "heads activation",
        ROWS,
    ),
    (models.small_encoder, {"layers": 1, "width": 12}, "", ROWS),
    (models.Flat, {"size": 48, "channels": (8, 6, 12), "kernel": 5, "classes": 4}, "", IMAGES),
    (models.Stack, {"sizes": [5, 30, 20, 9, 2], "dropout": 0.2, "normed": True}, "", ROWS),
    (models.Stack, {"sizes": [5, 7, 2], "act": nn.PReLU}, "", ROWS),
    (models.Generator, {"noise": 3, "width": 6, "size": 16}, "", IMAGES),
    (
        models.FromNamespace,
        {"inputs": 5, "width": 9, "outputs": 2, "act": "Tanh", "bias": False},
        "act",
        ROWS,
    ),
    (
        models.Grouped,
        {"inputs": 5, "width": 48, "heads": 6, "shared_heads": 2, "base": 50.0},
        "heads shared_heads base",
        ROWS,
    ),
    (
        models.OfBlocks,
        {"block": models.Gated, "pooling": models.Pooling.LEARNT, "ends": "max"},
        "ends",
        ROWS,
    ),
    (
        models.Nested,
        {"data.inputs": 5, "model.width": 7, "model.heat": 3.0, "shift": 1.0},
        "model.heat shift",
        ROWS,
    ),
    (
        models.Skipping,
        {"skips": (2,), "weights": (0.2, 0.8), "drop_last": True},
        "weights drop_last",
        ROWS,
    ),
    (models.Skipping, {"depth": 4, "shared": True}, "", ROWS),
    (nn.GRU, {"input_size": 5, "hidden_size": 7, "num_layers": 2, "bidirectional": True}, "", ROWS),
    (
        nn.Conv2d,
        {"in_channels": 3, "out_channels": 6, "kernel_size": (3, 5), "groups": 3},
        "groups",
        IMAGES,
    ),
]


def assert_same_outputs(model, true, shape):
    model.load_state_dict(true.state_dict())
    batch = torch.randn(shape)
    torch.testing.assert_close(model.eval()(batch), true.eval()(batch))


@pytest.mark.parametrize(("constructor", "arguments", "hidden", "shape"), CASES)
def test_it_is_exact_once_told_what_it_admits(constructor, arguments, hidden, shape):
    true = call_with(constructor, arguments)
    (first,) = ckpttool.identify(true.state_dict(), constructor).candidates
    assert set(hidden.split()) <= set(first.undetermined)
    told = {name: arguments[name] for name in first.undetermined if name in arguments}
    (second,) = ckpttool.identify(true.state_dict(), constructor, arguments=told).candidates
    assert told.keys().isdisjoint(second.undetermined)
    assert_same_outputs(second.build(), true, shape)


@pytest.mark.parametrize(("constructor", "arguments", "hidden", "shape"), CASES[2:9:2])
def test_the_printed_flags_build_it(save, run_cli, constructor, arguments, hidden, shape):
    source = save(nn.DataParallel(call_with(constructor, arguments)).state_dict())
    lines = run_cli(
        "identify", source, "--model", f"{models.__file__}:{constructor.__name__}"
    ).stdout
    run_cli("fix", source, *shlex.split(lines.splitlines()[0].removeprefix("fits: ")))


def test_only_what_changes_outputs_is_undetermined():
    (found,) = ckpttool.identify(Encoder().state_dict(), Encoder).candidates
    assert (found.arguments, found.undetermined) == ({}, ["heads", "activation"])


@pytest.mark.parametrize(
    "record",
    [
        {"hyper_parameters": {"heads": 3, "activation": "gelu", "lr": 0.1}},
        {"args": argparse.Namespace(width=24, heads=3, activation="gelu")},
        {"meta": {"cfg": {"optimizer": {"heads": 1}, "net": {"heads": 3, "activation": "gelu"}}}},
    ],
)
def test_the_files_record_is_used(save, record):
    true = Encoder(width=24, heads=3, activation="gelu")
    state = {f"net.{key}": value for key, value in true.state_dict().items()}
    (found,) = ckpttool.identify(save({"state_dict": state, **record}), Encoder).candidates
    assert not found.undetermined
    assert_same_outputs(found.build(), true, ROWS)


def test_shapes_overrule_the_record(save, run_cli):
    source = save({"model": Encoder(layers=3).state_dict(), "args": {"layers": 5, "heads": 2}})
    found = run_cli("identify", source, "--model", "tests.identify.models:Encoder", "--json")
    assert found.json["result"]["candidates"][0]["arguments"] == {"heads": 2, "layers": 3}
    assert {"identified", "stale-record"} <= set(found.codes)


def test_records_that_disagree_settle_nothing(save):
    source = save({"model": Encoder().state_dict(), "a": {"heads": 2}, "b": {"heads": 4}})
    assert "heads" in ckpttool.identify(source, Encoder).candidates[0].undetermined


def test_a_record_names_no_file_host_or_class(save, tmp_path):
    state = models.Dangerous(width=3, pretrained=False).state_dict()
    settings = {"start": "secret.pth", "backbone": "other/model", "pretrained": True}
    settings["act"] = f"ReLU if open({str(tmp_path / 'ran')!r}, 'w') else 0"
    source = save({"model": state, "args": settings})
    (found,) = ckpttool.identify(source, models.Dangerous).candidates
    assert found.arguments == {"width": 3, "pretrained": False}
    assert "secret.pth" not in models.OPENED and not models.WENT_ONLINE
    assert not (tmp_path / "ran").exists()


def test_a_near_miss_says_what_is_left(save, run_cli):
    model = Encoder(width=16)
    model.layers.layers[1].linear1 = nn.Linear(16, 9)
    line = "identify", save(model.state_dict()), "--model", "tests.identify.models:Encoder"
    found = run_cli(*line, "--json", expect=1)
    assert found.json["result"]["candidates"] == [] and "unidentified" in found.codes
    left = {one["key"] for one in found.json["result"]["nearest"]["shapes"]}
    assert left == {"layers.layers.1.linear1.weight", "layers.layers.1.linear1.bias"}
    assert "linear1" in run_cli(*line, expect=1).said


def test_renames_that_stand_in_the_way(save, run_cli):
    true = Encoder(width=16)
    source = save({k.replace("embed", "stem"): v for k, v in true.state_dict().items()})
    line = "identify", source, "--model", "tests.identify.models:Encoder", "--json"
    (note,) = (
        n for n in run_cli(*line, expect=1).json["notes"] if n["code"] == "fits-after-repair"
    )
    run_cli(*shlex.split(note["hint"].split("`")[1])[1:], "-o", "out.pth")
    ckpttool.load_into(model := Encoder(width=16), "out.pth")
    assert torch.equal(model.embed.weight, true.embed.weight)


@pytest.mark.parametrize("arguments", [{"width": 16}, {"layers": 4}])
def test_the_hint_for_another_size_is_this_command(save, run_cli, arguments):
    source = save(Encoder(**arguments).state_dict())
    said = run_cli("diff", source, "--model", "tests.identify.models:Encoder", expect=1).stdout
    line = shlex.split(said[said.index("`ckpttool identify") + 1 :].split("`")[0])
    assert run_cli(*line[1:], "--json").json["result"]["candidates"][0]["arguments"] == arguments
    with pytest.raises(ckpttool.MismatchError) as caught:
        ckpttool.load_into(model := Encoder(), source)
    call = "ckpttool.identify" + str(caught.value).split("`ckpttool.identify")[1].split("`")[0]
    assert eval(call, {"ckpttool": ckpttool, "model": model}).candidates[0].arguments == arguments


def test_a_pickled_module_shows_its_layers_and_gives_its_settings(save, run_cli):
    source = save(models.OfBlocks(models.Plain, ends="max"))
    line = "identify", source, "--model", "tests.identify.models:OfBlocks"
    result = run_cli(*line, "--json").json["result"]
    assert result["candidates"][0]["arguments"]["ends"] == "max"
    assert result["layers"][1]["settings"] == {"in_features": 5, "out_features": 8}
    assert "Plain(in_features=5, out_features=8)" in run_cli(*line).said


def test_sets_of_other_shapes_need_a_choice(save, run_cli):
    sets = {"model": Encoder().state_dict(), "ema": Encoder().state_dict()}
    line = "--model", "tests.identify.models:Encoder", "--json"
    run_cli("identify", save(sets), *line)
    source = save(sets | {"ema": Encoder(width=16).state_dict()})
    hint = run_cli("identify", source, *line, expect=2).json["error"]["hint"]
    run_cli("identify", source, *line, *pasted(hint.replace(",", " "), "--select", 1))


def test_a_constructor_that_cannot_be_built(save, refusal):
    line = "identify", save(Encoder().state_dict()), "--model", "tests.identify.models:Encoder"
    assert refusal(*line, "--model-arg", "wdith=3") == "bad-model"


def test_it_leaves_no_trace(capfd):
    state, random = Encoder(width=16).state_dict(), torch.get_rng_state()
    assert ckpttool.identify(state, Encoder).ok
    assert torch.equal(random, torch.get_rng_state()) and capfd.readouterr() == ("", "")


def test_no_weight_gets_memory():
    model = hollow.hollow_model(Encoder, {"width": 1 << 20})
    assert all(one.is_meta for one in model.parameters())


def test_a_build_that_never_ends_is_stopped():
    with pytest.raises(hollow.OutOfBounds):
        hollow.within(0.05, lambda: models.Endless(rounds=2))
