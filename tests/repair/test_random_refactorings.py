"""However a model is refactored, no remedy gives other outputs; and most are mended."""

import os
from collections import Counter

import pytest

from tests.repair.refactorings import refactoring, with_other_parts

pytestmark = pytest.mark.filterwarnings("ignore")

BATCHES = int(os.environ.get("REFACTORING_BATCHES", "2"))


@pytest.mark.parametrize("batch", range(BATCHES))
@pytest.mark.parametrize(("is_sorted", "share"), [(False, 0.7), (True, 0.6)])
def test_auto_is_right_or_refuses(trial, batch, is_sorted, share):
    seeds = range(100 * batch, 100 * batch + 100)
    outcomes = {s: trial(*refactoring(s), is_sorted=is_sorted).loaded(auto=True) for s in seeds}
    assert [seed for seed in seeds if outcomes[seed] == "wrong"] == []
    assert Counter(outcomes.values())["right"] >= share * len(seeds)


@pytest.mark.parametrize("batch", range(BATCHES))
def test_flags_steps_and_recipes_agree_with_auto(trial, batch):
    for seed in range(10_000 + 25 * batch, 10_025 + 25 * batch):
        print("seed", seed)
        assert trial(*refactoring(seed), is_sorted=seed % 2).every_way() != "wrong", seed


@pytest.mark.parametrize("batch", range(BATCHES))
def test_nothing_that_fills_the_whole_model_is_wrong(trial, batch):
    wrong = []
    for seed in range(20_000 + 40 * batch, 20_040 + 40 * batch):
        models = with_other_parts(seed) if seed % 8 else refactoring(seed)
        case = trial(*models, is_sorted=seed % 3 == 0)
        if "wrong" in (case.with_lossy_flags(), case.with_lossy_flags("--adapt")):
            wrong.append(seed)
    assert wrong == []
