"""The metrics `accuracy` and `loss`, which find the labels and the formula for themselves."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import option, phrase
from ckpttool._base.text import counted
from ckpttool._run.metrics.meters import (
    HOW_TO_SCORE,
    NOT_A_NUMBER,
    Gather,
    Measured,
    NoLabels,
    ScoreMeter,
    Way,
    size_of,
    unclear,
)
from ckpttool._run.metrics.score import ACCURACY, LOSS
from ckpttool._run.scores import (
    Counts,
    Guesses,
    Reading,
    labels_in,
    meant,
    pooled,
    readings_of,
    scores_in,
    whole_numbers,
)
from ckpttool._run.verdict.outputs import outputs_of
from ckpttool._tensor.lazy import without_ones


class AccuracyMeter(ScoreMeter):
    """The share of right predictions."""

    def __init__(self, way: Way | None) -> None:
        """Give it the `way` that an earlier pass found."""
        super().__init__()
        self.way = way
        self.counts: dict[Reading, Counts] = {}
        self._real_targets: set[Reading] = set()

    def add(self, number: int, output: Any, batch: Any) -> None:
        for reading, guesses in readings_of(output, batch).items():
            if self.way is None or self.way.reading == reading:
                self.counts.setdefault(reading, Counts()).add(guesses)
                if guesses:
                    rows, labelled = len(guesses.scores), guesses.truth >= 0
                    values = self._values(reading, guesses).where(labelled, 0)
                    sums = (one.view(rows, -1).sum(1) for one in (values, labelled))
                    self._record(self._way_of(reading), number, *sums)
        if self.way is None:
            pairs = _alike_pairs(output, batch)
            self._real_targets.update(own for own, _, x in pairs if whole_numbers(x) is None)

    def _way_of(self, reading: Reading) -> Way:
        return Way(reading, ACCURACY)

    def _values(self, reading: Reading, guesses: Guesses) -> Tensor:
        return (guesses.predicted == guesses.truth).double()

    def conclude(self, gather: Gather) -> Measured:
        if not (self.way or self._settle(gather)):
            raise NoLabels("labels", HOW_TO_SCORE)
        return self._pooled(gather).get(self.way, NOT_A_NUMBER)

    def _settle(self, gather: Gather) -> bool:
        """Find which labels are meant, and say whether any are classes."""
        if not (found := pooled(gather(self.counts))):
            return False
        if (reading := meant(found)) is None:
            raise unclear(list(found))
        if doubt := self.doubt(reading, found[reading], gather):
            raise doubt
        if count := found[reading].sums["beyond"]:
            message = f"{counted(count, 'label')} name a class that the model lacks"
            hint = "check the size of the head, and that classes count from 0; -100 is ignored"
            raise CheckpointError(message, code="no-score", hint=hint)
        self.way = self._way_of(reading)
        return True

    def doubt(self, reading: Reading, counts: Counts, gather: Gather) -> CheckpointError | None:
        """Why these may not be the labels, though they look like classes."""
        targets = sorted(set().union(*gather(self._real_targets)))
        if others := [one for one in targets if one.labels != reading.labels]:
            return unclear([*others, reading])  # as a flag beside a regression's targets
        if set(counts.true) == {0} and counts.sums["total"] > counts.sums["labelled"]:
            message = "every label is 0, or one that means 'ignore', as 255 and -1 do"
            hint = "if that is the other class, give it as 1"
            return CheckpointError(message, code="no-score", hint=hint)
        return None


def _alike_pairs(output: Any, batch: Any) -> Iterator[tuple[Reading, Tensor, Tensor]]:
    """Each output with each item of the batch that has its shape."""
    for path, scores in scores_in(output).items():
        for name, labels in labels_in(batch).items():
            if without_ones(scores.shape) == without_ones(labels.shape):
                yield Reading(path, name), scores, labels.reshape(scores.shape)


_OWN = Way(None, "the model's own loss")
_CLASSES, _SHARES = "cross-entropy", "cross-entropy with soft labels"
_BINARY, _SQUARED = "binary cross-entropy", "mean squared error"


class LossMeter(AccuracyMeter):
    """The model's own `loss`; or else cross-entropy for classes, and squared error for values."""

    def __init__(self, way: Way | None) -> None:
        super().__init__(way)
        self._seen: dict[Reading, Counter[str]] = {}  # of outputs and targets of one shape

    def add(self, number: int, output: Any, batch: Any) -> None:
        found = outputs_of(output)
        own = found.get(LOSS, found.get(""))
        if own is not None and own.numel() == 1 and (LOSS in found or not own.ndim):
            guesses = [one for one in readings_of(output, batch).values() if one]
            count = int((guesses[0].truth >= 0).sum()) if len(guesses) == 1 else size_of(batch)
            self._record(_OWN, number, float(own) * count if count else 0.0, count)
            return
        super().add(number, output, batch)
        for reading, scores, labels in _alike_pairs(output, batch):
            self._add_values(number, reading, scores.float(), labels.to(scores.device).float())

    def _add_values(self, number: int, reading: Reading, ours: Tensor, theirs: Tensor) -> None:
        """Record each loss that this batch allows, as only all of the data tells which is meant."""

        def record(name: str, losses: Tensor) -> None:
            rows = losses.reshape(len(ours), -1)
            counts = torch.full([len(rows)], rows.shape[1], device="cpu")
            self._record(Way(reading, name), number, rows.sum(1), counts)

        record(_SQUARED, (ours - theirs).square())
        is_binary, are_shares = bool(((theirs == 0) | (theirs == 1)).all()), _are_shares(theirs)
        if is_binary:
            record(_BINARY, _binary_entropy(ours, theirs, is_probability=_are_shares(ours)))
        axes = (axis for axis in (1, -1) if are_shares and ours.ndim > 1 and ours.shape[axis] > 1)
        axis = next((axis for axis in axes if _add_up(theirs, axis)), None)
        if axis is not None:
            record(_SHARES, -(_logarithms(ours, axis) * theirs).sum(axis))
        self._seen.setdefault(reading, Counter()).update(
            batches=1,
            binary=is_binary,
            soft=axis is not None,
            like_labels=are_shares or bool(((theirs == 0) | (theirs.abs() == 1)).all()),
            outputs=ours.numel(),
            far_outputs=int(((ours < theirs.min().clamp(max=0) - 0.5) | (ours > 1.5)).sum()),
        )

    def _way_of(self, reading: Reading) -> Way:
        return Way(reading, _CLASSES if reading.threshold is None else _BINARY)

    def _values(self, reading: Reading, guesses: Guesses) -> Tensor:
        scores = guesses.scores.float()
        truth = guesses.truth.clamp(0, guesses.classes - 1).to(scores.device)
        if reading.threshold is not None:
            is_probability = bool(reading.threshold)
            losses = _binary_entropy(scores.flatten(), truth.float(), is_probability=is_probability)
            return losses.cpu().double()
        rows = _logarithms(scores.reshape(-1, guesses.classes), 1)
        return functional.nll_loss(rows, truth, reduction="none").cpu().double()

    def conclude(self, gather: Gather) -> Measured:
        found = self._pooled(gather)
        if self.way is None and _OWN in found:
            self.way = _OWN
        elif self.way is None:
            seen: dict[Reading, Counter[str]] = {}
            for reading, counts in (item for own in gather(self._seen) for item in own.items()):
                seen.setdefault(reading, Counter()).update(counts)
            has_classes = self._settle(gather)
            if not has_classes or (self.way and self.way.reading in seen):  # as one-hot labels are
                self.way = _way_for_values(seen)
        return found.get(self.way, NOT_A_NUMBER)


def _way_for_values(seen: Mapping[Reading, Counter[str]]) -> Way:
    """The loss for targets of the output's shape. Squared error would be wrong for logits."""
    if len(seen) != 1:
        raise unclear(list(seen)) if seen else NoLabels("labels or targets", HOW_TO_SCORE)
    ((reading, counts),) = seen.items()
    for sign, name in (("soft", _SHARES), ("binary", _BINARY)):
        if counts[sign] == counts["batches"]:
            return Way(reading, name)
    if (
        counts["like_labels"] == counts["batches"]
        and 50 * counts["far_outputs"] > counts["outputs"]
    ):
        message = "the targets may be smoothed or missing labels for logits, or values to predict"
        hint = phrase("name your own loss, with {}", option("metric", "your_metric.py:loss"))
        raise CheckpointError(message, code="no-score", hint=hint)
    return Way(reading, _SQUARED)


def _are_shares(values: Tensor) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _add_up(shares: Tensor, axis: int) -> bool:
    return bool(((shares.sum(axis) - 1).abs() < 1e-2).all())


def _logarithms(scores: Tensor, axis: int) -> Tensor:
    """Of the probabilities, from logits or from a softmax."""
    if _are_shares(scores) and _add_up(scores, axis):
        scores = scores.clamp_min(torch.finfo(scores.dtype).tiny).log()
    return scores.log_softmax(axis).clamp_min(torch.finfo(scores.dtype).min)


def _binary_entropy(scores: Tensor, truth: Tensor, *, is_probability: bool) -> Tensor:
    if is_probability:  # torch raises on NaN, which the caller finds for itself
        return functional.binary_cross_entropy(scores.nan_to_num(), truth, reduction="none")
    return functional.binary_cross_entropy_with_logits(scores, truth, reduction="none")
