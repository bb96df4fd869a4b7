"""A long recipe finds its keys through an index, and must do just what short ones do."""

import fnmatch
import random
import re

import pytest
import torch
from torch import nn

import ckpttool
from ckpttool._weights.recipes.names import FEW, KeyIndex, glob_outline, regex_outline
from tests.oracle import assert_identical
from tests.recipes.test_steps import SAMPLE, as_saved, before_version_1

IDLE = [{"rename": "nowhere", "to": "else", "optional": True}] * (FEW + 1)


@pytest.fixture(autouse=True)
def even_a_few_keys_are_filed(monkeypatch):
    monkeypatch.setattr("ckpttool._weights.recipes.replay._LITTLE_WORK", 0)


def outcome(state, steps):
    try:
        return ckpttool.load(state, recipe=steps)
    except ckpttool.CheckpointError as error:
        return error.code


def assert_alike(state, steps):
    short, long = outcome(state, steps), outcome(state, [*steps, *IDLE])
    if isinstance(short, str):
        assert long == short
    else:
        assert_identical(long, short)
    return short, long


def test_each_kind_of_step_means_the_same_in_a_long_recipe(tmp_path):
    state = as_saved(before_version_1())
    start, end = SAMPLE.read_text().rsplit("]", 1)
    idle = '{ rename = "nowhere", to = "else", optional = true },\n' * 1500
    (tmp_path / "long.toml").write_text(f"{start}{idle}]{end}")
    assert_identical(outcome(state, tmp_path / "long.toml"), outcome(state, SAMPLE))


def random_step(rng):
    a, b, c = (f"{rng.choice('ab')}.{rng.choice([0, 1, 10, 11, 12])}" for _ in range(3))
    return rng.choice([
        {"rename": a, "to": b},
        {"rename": [[a, b], [b, a]]},
        {"rename": f"re:^{a}", "to": b},
        {"rename": a[0] + ".1{n}", "to": "c.{n}"},
        {"exclude": f"*{a[1:]}*s"},
        {"concat": [a, b], "to": c},
        {"split": a, "to": [b, c]},
        {"stack": a[0] + ".{e}.bias", "to": b},
        {"tie": a, "to": b},
        {"zeros": f"{a}.weight_v", "to": f"{b}.bias", "size": 2},
        {"fold": f"{a}.*_g", "kind": "weight-norm"},
        {"expect": f"{a}.bias", "shape": [2]},
        {"restore": "epoch"},
    ]) | {"optional": rng.random() < 0.9}  # fmt: skip


def test_random_steps_give_the_same_keys_order_and_errors():
    rng, results = random.Random(0), 0
    shapes = {"weight_g": (2, 1), "weight_v": (2, 2), "bias": (2,)}
    layers = "a.0", "a.1", "b.10", "a.11"
    state = {f"{one}.{name}": torch.randn(own) for one in layers for name, own in shapes.items()}
    for _ in range(400):
        short, _ = assert_alike(state | {"epoch": 3}, [random_step(rng) for _ in range(5)])
        results += not isinstance(short, str)
    assert 100 < results < 380


@pytest.mark.filterwarnings("ignore")
def test_versions_follow_their_modules_through_a_long_recipe():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.utils.spectral_norm(nn.Linear(2, 2)), nn.ReLU())
    steps = [
        {"rename": "0", "to": "norm"},
        {"rename": "1", "to": "0"},
        {"fold": "0", "kind": "spectral-norm"},
        {"rename": "norm", "to": "net.norm"},
    ]
    short, long = assert_alike(model.state_dict(), steps)
    assert long._metadata["net.norm"] == {"version": 2}
    assert long._metadata["0"] == short._metadata["0"] == model.state_dict()._metadata["1"]


def test_the_index_overlooks_no_key_that_a_pattern_matches():
    rng, found = random.Random(0), 0
    keys = ["".join(rng.choices(["a", "b", "1", "2", ".", "_"], k=5)) for _ in range(400)]
    index = KeyIndex(keys)
    pieces = [*"ab12._*+?^$|()", r"\.", r"\d", r"\b", r"\x61", "(a|1)", "[a1]", "[^.]", "{2}"]
    pieces += [r"(?=\.|$)", "(?i)"]
    for _ in range(3000):
        text = "".join(rng.choices(pieces, k=rng.randint(1, 5)))
        assert {*fnmatch.filter(keys, text)} <= {*index.near(glob_outline(text))}
        try:
            wanted = {*filter(re.compile(text).search, keys)}
        except (re.error, Warning):
            continue
        assert wanted <= {*index.near(regex_outline(text))}, text
        found += bool(wanted)
    assert found > 300


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("steps = [" + '{ rename = "a", to = "b" },' * 10_001 + "]", "limit"),
        ("a." * 100_000 + "a = 1", "bad-recipe"),
        ("steps = " + "[" * 100_000, "bad-recipe"),
    ],
    ids=["steps", "parts of a key", "nesting"],
)
def test_a_huge_recipe_is_refused(body, code, tmp_path):
    (tmp_path / "r.toml").write_text(f"version = 1\n{body}")
    assert outcome({"a": torch.ones(1)}, tmp_path / "r.toml") == code
