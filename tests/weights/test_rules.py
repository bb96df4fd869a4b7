import random
from fnmatch import fnmatchcase

import pytest
import torch
from torch.optim.swa_utils import AveragedModel

import ckpttool
from ckpttool._base.keys import GlobSet
from tests.models import Net

KEYS = ["backbone.0.weight", "backbone.1.gamma", "backbone2.weight", "head.weight"]


def keys_after(**rules):
    return list(ckpttool.load({f"module.{key}": torch.ones(1) for key in KEYS}, **rules))


@pytest.mark.parametrize(
    ("rename", "expected"),
    [
        ({"backbone": "enc"}, ["enc.0.weight", "enc.1.gamma", *KEYS[2:]]),
        ({"backbone.": ""}, ["0.weight", "1.gamma", *KEYS[2:]]),
        ({r"re:\.gamma$": ".weight"}, [KEYS[0], "backbone.1.weight", *KEYS[2:]]),
        ({"backbone.1": "x", "backbone": "y"}, ["y.0.weight", "x.gamma", *KEYS[2:]]),
        ({"head": "backbone2", "backbone2": "head"}, [*KEYS[:2], KEYS[3], KEYS[2]]),
        ({"re:^": "net."}, [f"net.{key}" for key in KEYS]),
    ],
)
def test_renames_work_on_whole_segments_and_the_first_wins(rename, expected):
    assert keys_after(rename=rename) == expected


def test_braces_are_text_in_the_option_and_placeholders_in_a_recipe():
    state = {"h.{n}.w": torch.ones(1), "h.0.w": torch.ones(1)}
    assert list(ckpttool.load(state, rename={"h.{n}": "x.{n}"})) == ["x.{n}.w", "h.0.w"]
    recipe = [{"rename": "h.{n}", "to": "x.{n}"}]
    assert list(ckpttool.load(state, recipe=recipe)) == ["x.{n}.w", "x.0.w"]


def test_exclude_comes_after_rename_and_takes_a_lone_string():
    assert keys_after(rename={"backbone": "enc"}, exclude="enc.*") == KEYS[2:]


@pytest.mark.parametrize(
    ("rules", "code"),
    [
        ({"rename": {"back": "x"}}, "bad-rule"),
        ({"rename": {"re:(": "x"}}, "bad-rule"),
        ({"rename": {"re:head": r"\2"}}, "bad-rule"),
        ({"rename": {"head": "backbone2"}}, "collision"),
        ({"exclude": ["head"]}, "bad-rule"),
        ({"exclude": ["*"]}, "bad-rule"),
    ],
)
def test_a_mistaken_rule_is_an_error(rules, code):
    with pytest.raises(ckpttool.CheckpointError) as caught:
        keys_after(**rules)
    assert caught.value.code == code and caught.value.hint


def test_doubts_about_statistics_are_reported(net, save, run_cli):
    def codes(model):
        return run_cli("fix", save(model.state_dict()), "--dry-run", "--json").codes

    swa, fresh = AveragedModel(net), Net().bfloat16()
    fresh.norm.num_batches_tracked += 5
    assert codes(net) == []
    assert codes(fresh) == ["bn-never-updated"]
    assert codes(swa) == ["unwrapped", "never-averaged", "bn-unknown"]
    swa.update_parameters(net)
    assert codes(swa) == ["unwrapped", "bn-unknown"]


def test_numbers_stand_for_indices():
    state = {"2.weight": torch.ones(1), "4": torch.ones(1)}
    assert list(ckpttool.load(state, rename={2: 3}, exclude=[4])) == ["3.weight"]


@pytest.mark.parametrize(
    "rules",
    [
        {"rename": ("2", "3")},
        {"rename": {"head": None}},
        {"rename": 1},
        {"exclude": [None]},
        {"exclude": 1},
    ],
)
def test_rules_of_the_wrong_type_are_explained(rules):
    with pytest.raises(ckpttool.CheckpointError) as caught:
        keys_after(**rules)
    assert caught.value.code == "usage"


@pytest.mark.parametrize("rules", [{"rename": {"module.head": "fc"}}, {"exclude": "module.head.*"}])
def test_a_rule_in_the_wrapped_spelling_is_told_the_order(rules):
    with pytest.raises(ckpttool.CheckpointError, match="wrappers are removed first"):
        keys_after(**rules)


def test_many_globs_match_as_fnmatch_does():
    rng = random.Random(0)

    def path(parts):
        return ".".join(rng.choices(parts, k=rng.randint(1, 4)))

    keys = [path(["a", "b", "ab", "1", ""]) for _ in range(200)]
    for _ in range(300):
        globs = [
            path(["a", "b", "ab", "1", "*", "a*", "?", "[a.]", "[!a]", "*b"]) for _ in range(3)
        ]
        excluder = GlobSet(globs)
        wanted = [key for key in keys if any(fnmatchcase(key, glob) for glob in globs)]
        assert list(filter(excluder, keys)) == wanted, globs
        unused = {glob for glob in globs if not any(fnmatchcase(key, glob) for key in keys)}
        assert set(globs) - excluder.matched == unused
