"""Counting right guesses under every reading, and finding the reading that is meant."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ckpttool._run.scores.readings import Guesses, Reading

_SIGNIFICANT = 4.0  # standard deviations above chance
_SKILLED = 0.15  # of the way from chance to all right


@dataclass(slots=True)
class Counts:
    """Of one reading."""

    sums: Counter[str] = field(default_factory=Counter)
    predicted: Counter[int] = field(default_factory=Counter)  # by class, where there is a label
    true: Counter[int] = field(default_factory=Counter)
    classes: int = 0

    def add(self, guesses: Guesses | None) -> None:
        if guesses is None:
            self.sums["misfits"] += 1
            return
        is_labelled, self.classes = guesses.truth >= 0, guesses.classes
        predicted, truth = guesses.predicted[is_labelled], guesses.truth[is_labelled]
        self.sums.update(
            right=int((predicted == truth).sum()),
            labelled=len(truth),
            beyond=int((truth >= guesses.classes).sum()),
            total=len(is_labelled),
            spoiled=int(guesses.has_nan),
        )
        self.predicted.update(_histogram(predicted))
        self.true.update(_histogram(truth))

    def merge(self, other: "Counts") -> None:
        self.sums.update(other.sums)
        self.predicted.update(other.predicted)
        self.true.update(other.true)
        self.classes = max(self.classes, other.classes)

    @property
    def skill(self) -> float:
        """Cohen's kappa; 0 unless it is clearly more than chance. A constant guess has none."""
        count = self.sums["labelled"]
        chance = sum(own * self.true[name] for name, own in self.predicted.items()) / count**2
        gain = self.sums["right"] / count - chance
        if gain <= _SIGNIFICANT * math.sqrt(chance * (1 - chance) / count):
            return 0.0
        return gain / (1 - chance)


def _histogram(classes: Tensor) -> dict[int, int]:
    names, counts = classes.unique(return_counts=True)  # type: ignore[no-untyped-call,unused-ignore]
    return dict(zip(names.tolist(), counts.tolist(), strict=True))


def pooled(everyone: Sequence[Mapping[Reading, Counts]]) -> dict[Reading, Counts]:
    """The workers' counts as one, without the readings that the values rule out."""
    found: dict[Any, Counts] = {}
    for reading, counts in (item for own in everyone for item in own.items()):
        found.setdefault(reading, Counts()).merge(counts)
    found = {k: one for k, one in found.items() if one.sums["labelled"] and not one.sums["misfits"]}
    # Scores that always lie from 0 to 1 are probabilities, and no logits.
    return {
        k: one
        for k, one in found.items()
        if k.threshold != 0 or k._replace(threshold=0.5) not in found
    }


def meant(found: Mapping[Reading, Counts]) -> Reading | None:
    """The only reading, or the first at which the model is about as good as at any.

    Lengths and indices look like labels, and features like scores, but they agree only by chance.
    So does a broken main head, so no earlier reading may look just like the one that is taken.
    """
    within = [reading for reading, counts in found.items() if not counts.sums["beyond"]]
    best = max((counts.skill for counts in found.values()), default=0.0)
    if best < _SKILLED:
        return (within or list(found))[0] if len(found) == 1 or len(within) == 1 else None
    good = next(reading for reading, counts in found.items() if counts.skill >= 0.8 * best)
    earlier = (found[one] for one in itertools.takewhile(good.__ne__, found) if one in within)
    is_rivalled = any(one.classes == found[good].classes and len(one.true) > 1 for one in earlier)
    return None if is_rivalled else good
