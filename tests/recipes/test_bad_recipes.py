"""A bad recipe gets an error that names its step, and never a traceback or a flood."""

import contextlib
import random

import pytest
import tomlkit
import torch

import ckpttool
from tests.recipes.test_steps import SAMPLE, as_saved, before_version_1
from tests.safety.mutation import mutated


def state():
    shapes = {"a.weight": (4, 2), "a.bias": 4, "b.weight": (4, 3), "n.0": 2, "n.2": 2}
    return {key: torch.ones(shape) for key, shape in shapes.items()} | {"i": torch.arange(2)}


@pytest.mark.parametrize(
    "step",
    [
        "rename a to b",
        {},
        {"renam": "a", "to": "c"},
        {"rename": "a", "exclude": "b"},
        {"rename": "a"},
        {"rename": "a", "to": 3},
        {"rename": "a", "to": "c", "dim": 0},
        {"rename": "a", "to": "c", "optional": "yes"},
        {"rename": "", "to": "c"},
        {"rename": "i", "to": ""},
        {"rename": "zz", "to": "c"},
        {"rename": [["a", "c"], ["zz", "d"]]},
        {"rename": [["a"]]},
        {"rename": "n.{n", "to": "c"},
        {"rename": "n.{n}", "to": "c.{m}"},
        {"rename": "n.{n}", "to": "c.{n-1}"},
        {"rename": "n.{n+1}", "to": "c.{n}"},
        {"rename": "{a}{b}", "to": "c"},
        {"rename": "re:(", "to": "c"},
        {"rename": "re:a", "to": r"\2"},
        {"exclude": "zz*"},
        {"concat": ["a"], "to": "c"},
        {"concat": ["a", "b"], "to": "c"},
        {"concat": ["a.weight", "b.weight"], "to": "c"},
        {"concat": ["a.weight", "b.weight"], "to": "c", "dim": 2},
        {"concat": ["n.0", "i"], "to": "c"},
        {"concat": ["n.0", "n.2"], "to": "c", "dim": True},
        {"split": "a", "to": ["x", "y", "z"]},
        {"split": "a", "to": ["x", "y"], "sizes": [1, 2]},
        {"split": "a", "to": ["x", "y"], "sizes": [4]},
        {"split": "a", "to": ["x", "y"], "sizes": [5, -1]},
        {"stack": "n.{e}", "to": "c"},
        {"stack": "n.{e}", "to": "c.{e}"},
        {"unstack": "a.weight", "to": "c"},
        {"rearrange": "a", "pattern": "a b -> b a"},
        {"rearrange": "a.weight", "pattern": "a b"},
        {"rearrange": "a.weight", "pattern": "a b -> a"},
        {"rearrange": "a.weight", "pattern": "(a 2) b -> (2 a) b"},
        {"rearrange": "a.weight", "pattern": "(a c) b -> (c a) b"},
        {"rearrange": "a.weight", "pattern": "(a c) b -> (c a) b", "axes": {"c": 3}},
        {"rearrange": "a.weight", "pattern": "a b -> b a", "axes": {"z": 3}},
        {"rearrange": "a.weight", "pattern": "a, b -> b, a"},
        {"fold": "*"},
        {"fold": "*", "kind": "weight-norm"},
        {"weight_norm": "a", "to": ["a.weight_g", "a.weight_v"]},
        {"tie": "a", "to": "b"},
        {"resize": "i", "kind": "rows", "size": 3},
        {"zeros": "a.weight", "to": "a.zeros", "size": 0},
        {"resample": "a.weight", "grid": [3, 3], "size": [2, 2]},
        {"resample": "a.weight", "grid": [2, 2], "size": [10**6, 10**6]},
        {"restore": "n_averaged"},
    ],
    ids=str,
)
def test_the_error_names_the_step(step):
    with pytest.raises(ckpttool.CheckpointError, match="step 2 ") as caught:
        ckpttool.load(state(), recipe=[{"exclude": "none", "optional": True}, step])
    assert caught.value.code == "bad-recipe"


@pytest.mark.parametrize(
    "step", [{"rename": "a", "to": "b"}, {"split": "a.bias", "to": ["i", "j"]}]
)
def test_a_collision_names_the_step(step):
    with pytest.raises(ckpttool.CheckpointError, match="step 1 ") as caught:
        ckpttool.load(state(), recipe=[step])
    assert caught.value.code == "collision"


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"steps = []",
        b"version = 2\nsteps = []",
        b'version = "1"\nsteps = []',
        b"version = true\nsteps = []",
        b"version = 1",
        b"version = 1\nsteps = []\nother = 1",
        b"version = 1\nsteps = [{ rename = a }]",
        b"version = 1\nsteps = " + b"[" * 5000,
        b"version = 1 # \xe9\nsteps = []",
        b"#" * (5 << 20),
    ],
    ids=lambda data: str(data[:30]),
)
def test_a_bad_file(save, refusal, tmp_path, data):
    (tmp_path / "r.toml").write_bytes(data)
    assert refusal("fix", save(state()), "--recipe", "r.toml") == "bad-recipe"


def test_no_file(save, refusal):
    assert refusal("fix", save(state()), "--recipe", "r.toml") == "not-found"
    assert refusal("fix", "a.pth", "--recipe", ".") == "unreadable"
    with pytest.raises(ckpttool.CheckpointError) as caught:
        ckpttool.load(state(), recipe={"rename": "a", "to": "c"})
    assert caught.value.code == "usage"


@pytest.mark.parametrize(
    "steps",
    [
        [{"exclude": "none", "optional": True}] * 10_001,
        [{"concat": ["i", "i"], "to": "i"}] * 60,
        [{"concat": ["i"] * 200, "to": "i"}] * 2,
        [{"rearrange": "a.weight", "pattern": "a b -> b a"}] * 1000,
        [{"resize": "a.weight", "kind": "rows", "size": 1 << 40}],
        [{"resize": "n.0", "kind": "rows", "size": 1 << 21}, {"unstack": "n.0", "to": "m.{n}"}],
        [{"rename": "re:.+", "to": r"\g<0>\g<0>"}] * 60,
    ],
)
def test_a_short_recipe_cannot_make_a_flood(steps):
    with pytest.raises(ckpttool.CheckpointError) as caught:
        ckpttool.load(state(), recipe=steps)
    assert caught.value.code == "limit"


PIECES = [
    *"{}().+-*\\[ 01a",
    "{n}",
    "{e}",
    "{n+1}",
    "re:",
    "...",
    "->",
    "h",
    "net",
    "weight",
    "\0",
    "é",
]
VALUES = [0, -1, 1, 2, 4, 10**30, 1.5, None, True, [], {}, [1], [2, 2], ["a", "b"], [["a", "b"]]]


def changed(value, rng):
    if isinstance(value, list) and rng.random() < 0.7:
        at = rng.randrange(len(value))
        return [*value[:at], changed(value[at], rng), *value[at + 1 :]]
    if not isinstance(value, str) or rng.random() < 0.15:
        return rng.choice(VALUES)
    at = rng.randint(0, len(value))
    return (
        value[:at]
        + "".join(rng.choices(PIECES, k=rng.randint(0, 2)))
        + value[at + rng.randint(0, 4) :]
    )


@pytest.mark.filterwarnings("ignore")
def test_changed_patterns_end_in_a_result_or_an_error():
    rng, weights, results = random.Random(0), as_saved(before_version_1()), 0
    steps = tomlkit.parse(SAMPLE.read_text()).unwrap()["steps"]
    for _ in range(3000):
        step = dict(rng.choice(steps))
        name = rng.choice(list(step))
        with contextlib.suppress(ckpttool.CheckpointError):
            results += bool(
                ckpttool.load(weights, recipe=[{**step, name: changed(step[name], rng)}])
            )
    assert 100 < results < 2000


@pytest.mark.filterwarnings("ignore")
def test_damaged_files_end_in_a_result_or_an_error(tmp_path):
    rng, weights, errors = random.Random(0), as_saved(before_version_1()), set()
    for _ in range(200):
        (tmp_path / "r.toml").write_bytes(mutated(SAMPLE.read_bytes(), rng))
        try:
            ckpttool.load(weights, recipe=tmp_path / "r.toml")
        except ckpttool.CheckpointError as error:
            errors.add(error.code)
    assert "bad-recipe" in errors
