"""Seeing in the labels that batches are sorted by class, which spoils their statistics.

Each batch is normalized by its own statistics on its way, so a batch of one class loses what sets
that class apart, and every later layer measures activations that the model never has in use.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ckpttool._base.errors import CheckpointError
from ckpttool._run.scores.readings import from_one_hot, labels_in, whole_numbers

_BINS = 4093  # into which the classes are folded, so that every worker's sums have one length
_MOST_KEPT = 1 << 22  # elements
_ALIKE = 0.1  # of the way from mixed batches to batches of one class
_SIGNIFICANT = 6.0  # standard deviations


class SortedBatches(CheckpointError):
    def __init__(self, within: float, overall: float) -> None:
        super().__init__(
            f"the batches are sorted by class, which spoils new statistics: two samples have one "
            f"label {within:.0%} of the time in a batch, and {overall:.0%} in all the data",
            code="sorted-batches",
            hint="shuffle the data, as with DataLoader(shuffle=True); if those numbers are no "
            "classes, give the inputs alone",
        )


class Mixing:
    """It looks at no label before the end, so that no batch waits for a GPU."""

    def __init__(self) -> None:
        self._kept: dict[str, list[Tensor]] = {}
        self._room = _MOST_KEPT

    def see(self, batch: Any) -> None:
        for name, labels in labels_in(batch).items():
            if labels.ndim in (1, 2) and 0 < labels.numel() <= self._room:
                self._kept.setdefault(name, []).append(labels.detach().clone())
                self._room -= labels.numel()

    def sums(self, name: str | None) -> Tensor:
        """One vector that adds across workers. Without a `name`, the labels must be evident."""
        found = {own: batches for own, kept in self._kept.items() if (batches := _classes(kept))}
        repeating = [own for own, batches in found.items() if _repeats(torch.cat(batches))]
        name = name or (repeating[0] if len(repeating) == 1 else None)
        sums = torch.zeros(2 + _BINS, dtype=torch.float64, device="cpu")
        for classes in found.get(name or "", ()):
            counts = torch.bincount(classes[classes >= 0] % _BINS, minlength=_BINS)
            sums[0] += _pairs(counts).sum()
            sums[1] += _pairs(counts.sum())
            sums[2:] += counts
        return sums


def refuse_sorted(sums: Tensor) -> None:
    alike, pairs, counts = float(sums[0]), float(sums[1]), sums[2:]
    if not pairs:
        return
    within, overall = alike / pairs, float(_pairs(counts).sum() / _pairs(counts.sum()))
    by_chance = math.sqrt(overall * (1 - overall) / pairs)
    if within - overall > max(_ALIKE * (1 - overall), _SIGNIFICANT * by_chance):
        raise SortedBatches(within, overall)


def _repeats(numbers: Tensor) -> bool:
    """As classes do, and the indices of samples do not."""
    return len(numbers.unique()) < len(numbers)  # type: ignore[no-untyped-call,unused-ignore]


def _pairs(count: Tensor) -> Tensor:
    return count * (count - 1) / 2


def _classes(kept: Sequence[Tensor]) -> list[Tensor]:
    """A class for each sample of each batch; nothing if these are no such labels."""
    own = (labels.cpu().reshape(len(labels), -1) for labels in kept)
    found = [whole_numbers(one[:, 0]) if one.shape[1] == 1 else from_one_hot(one, 1) for one in own]
    classes = [one for one in found if one is not None]
    return classes if len(classes) == len(found) else []
