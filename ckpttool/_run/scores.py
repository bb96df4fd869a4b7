"""Reading a batch's labels and a model's scores, and counting the right guesses."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from ckpttool._run.verdict.outputs import SCORES, outputs_of
from ckpttool._tensor.lazy import without_ones
from ckpttool._torch.recording import is_plain

# The ways in which an output may be read as class scores, and a batch as their labels.

_SCORE_NAMES = (SCORES, "out")  # the second is torchvision's, beside `aux`
LABEL_NAMES = ("labels", "label", "targets", "target")
_VOID = 255  # segmentation's label for pixels to ignore


class Reading(NamedTuple):
    scores: str  # their path in the output
    labels: str  # their name or place in the batch
    threshold: float | None = None  # for a single score: 0 for a logit, 0.5 for a probability

    def __str__(self) -> str:
        scores = f"output {self.scores}" if self.scores else "the output"
        return f"{scores} against item {self.labels} of the batch"


class Guesses(NamedTuple):
    """A batch's predictions under one reading. The first two are flat, and on the CPU."""

    predicted: Tensor
    truth: Tensor  # -1 is to be ignored
    classes: int
    scores: Tensor  # with the samples first, and the classes last unless there is a single score

    @property
    def has_nan(self) -> bool:
        return bool(self.scores.isnan().any())


def labels_in(batch: Any) -> dict[str, Tensor]:
    """What may be the labels: those that are named so, or else all that follow the input."""
    named = batch._asdict() if hasattr(batch, "_asdict") else batch
    found: dict[str, Any] = {}
    if isinstance(named, Mapping):
        found = dict([(name, named[name]) for name in LABEL_NAMES if name in named][:1])
    if not found and isinstance(batch, tuple | list) and not isinstance(batch, PackedSequence):
        found = {str(place): item for place, item in enumerate(batch) if place}
    tensors = {name: one for name, one in found.items() if isinstance(one, Tensor)}
    return {name: one for name, one in tensors.items() if is_plain(one) and not one.is_complex()}


def scores_in(output: Any) -> dict[str, Tensor]:
    """What may be the scores: those that are named so, or else all floating tensors."""
    found = outputs_of(output)
    named = [name for name in _SCORE_NAMES if name in found][:1]
    chosen = ((name, found[name]) for name in named or found)
    return {
        name: one for name, one in chosen if one.is_floating_point() and one.ndim and one.numel()
    }


def readings_of(output: Any, batch: Any) -> dict[Reading, Guesses | None]:
    """Return each pairing of scores and labels whose shapes fit, with its guesses if it has any."""
    truths = {name: as_meant(one, batch).cpu() for name, one in labels_in(batch).items()}
    return {
        Reading(path, name, threshold): guesses
        for path, scores in scores_in(output).items()
        for name, labels in truths.items()
        for threshold, guesses in _read(scores, labels, is_named=isinstance(output, Mapping))
    }


def top_classes(output: Any) -> Tensor | None:
    """Return the best class of each row. Without labels, only a matrix is taken for scores."""
    scores = next((one for one in scores_in(output).values() if one.ndim > 1), None)
    is_matrix = scores is not None and scores.ndim == 2 and scores.shape[1] > 1
    return scores.argmax(1).cpu() if scores is not None and is_matrix else None


def as_meant(labels: Tensor, batch: Any) -> Tensor:
    """Shift labels that repeat the input, as a causal language model's mean the next token."""
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(ids, Tensor) or ids.shape != labels.shape or ids.ndim < 2:
        return labels
    if not ((labels == ids) | (labels < 0)).all():
        return labels
    return functional.pad(labels[..., 1:].long(), (0, 1), value=-100)


def _read(
    scores: Tensor, labels: Tensor, *, is_named: bool
) -> Iterator[tuple[float | None, Guesses | None]]:
    """Beyond two dimensions, only the labels can show along which axis the classes lie."""
    axes = (2, 1) if is_named and scores.ndim == 3 else (1, scores.ndim - 1)  # as in transformers
    is_alike = without_ones(labels.shape) == without_ones(scores.shape)
    if is_alike and (scores.ndim == 1 or any(scores.shape[axis] == 1 for axis in axes)):
        yield from _binary(scores.cpu(), labels.flatten())
        return
    truth, used = None, None
    for axis in (axis for axis in axes if scores.ndim > 1 and scores.shape[axis] > 1):
        if is_alike:
            truth, used = from_one_hot(labels.reshape(scores.shape), axis), axis
        elif without_ones(labels.shape) == without_ones(
            scores.shape[:axis] + scores.shape[axis + 1 :]
        ):
            truth, used = whole_numbers(labels), axis
        if truth is not None:
            classes, truth = scores.shape[axis], truth.flatten()
            is_ignored = (truth < 0) | ((truth == _VOID) & (classes <= _VOID))
            predicted, truth = (
                scores.argmax(axis).flatten().cpu(),
                truth.masked_fill(is_ignored, -1),
            )
            yield None, Guesses(predicted, truth, classes, scores.movedim(axis, -1))
            return
    if used is not None:
        yield None, None


def _binary(scores: Tensor, labels: Tensor) -> Iterator[tuple[float, Guesses | None]]:
    truth = whole_numbers(labels)
    if truth is not None:
        is_ignored = (truth < -1) | (truth == _VOID)  # -1 may be the other class
        is_binary = (is_ignored | (truth == 0) | (truth == 1)).all()
        truth = truth.masked_fill(is_ignored, -1) if is_binary else None
    for threshold in (0.5, 0.0):
        if truth is None or (threshold and ((scores < 0) | (scores > 1)).any()):
            yield threshold, None
        else:
            yield (threshold, Guesses((scores > threshold).long().flatten(), truth, 2, scores))


def whole_numbers(labels: Tensor) -> Tensor | None:
    is_whole = not labels.is_floating_point() or torch.equal(labels, labels.round())
    return labels.long() if is_whole else None


def from_one_hot(labels: Tensor, axis: int) -> Tensor | None:
    """The classes, also of smoothed labels. None if a sample may have several, or none."""
    values = labels.float()
    top = values.max(axis)
    is_one = ((values.sum(axis) - 1).abs() < 1e-2) & (top.values > 0.5)
    return top.indices if is_one.all() and values.min() >= 0 else None


# Counting right guesses under every reading, and finding the reading that is meant.

_SIGNIFICANT = 4.0  # standard deviations above chance
_SKILLED = 0.15  # of the way from chance to all right


@dataclass(slots=True)
class Counts:
    """The counts of guesses under one reading of the scores and the labels."""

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
