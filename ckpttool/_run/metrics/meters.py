"""Adding up a metric over one pass: accuracy, loss, or a function of the user's."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import Words, option, phrase
from ckpttool._base.spec import Spec
from ckpttool._base.text import listed
from ckpttool._run.inputs.batches import moved, tensors_in
from ckpttool._run.metrics.score import LOSS, Estimate, Scale, TwoScores
from ckpttool._run.scores import (
    Counts,
    Guesses,
    Reading,
    labels_in,
    meant,
    pooled,
    readings_of,
    scores_in,
)
from ckpttool._run.verdict.outputs import outputs_of
from ckpttool._tensor.lazy import without_ones
from ckpttool._torch.usercode import specs

Gather = Callable[[Any], Sequence[Any]]  # gives every worker's value


class Measured(NamedTuple):
    """A score, with the independent units that show how far it depends on the samples.

    A unit is a sample where the metric allows that, and else a batch or a part of the data.
    """

    value: float
    sums: Any  # for each unit, its mean times its weight
    weights: Any

    @classmethod
    def of(cls, sums: Any, weights: Any) -> "Measured":
        return cls(float(sums.sum() / weights.sum()) if weights.any() else math.nan, sums, weights)

    @property
    def estimate(self) -> Estimate:
        error = _standard_error(self.sums, self.weights)
        is_certain = error == 0 and self.value in (0, 1)  # the next sample could still go wrong
        return Estimate(self.value, 1 / float(self.weights.sum()) if is_certain else error)

    def against(self, other: "Measured", scale: Scale) -> TwoScores:
        """Both met the same samples, so the error of the gain comes from the units' differences."""
        is_paired = np.array_equal(self.weights, other.weights)
        error = _standard_error(self.sums - other.sums, self.weights) if is_paired else None
        gain = Estimate(scale.merit(self.value - other.value) + 0.0, error)  # not -0.0
        return TwoScores(scale, self.estimate, other.estimate, gain)


def _standard_error(sums: Any, weights: Any) -> float | None:
    if (count := np.count_nonzero(weights)) < 2 or not np.isfinite(sums).all():
        return None
    residues = sums - weights * (sums.sum() / weights.sum())
    return float(math.sqrt(np.square(residues).sum() * count / (count - 1)) / weights.sum())


def without_noise(value: float) -> float:
    """Drop the digits that float32 does not carry, so that equal scores compare as equal."""
    return float(f"{value:.6g}") if abs(value) < 10 else value


class Meter:
    """One pass. Each worker `add`s its batches, and all `conclude` together."""

    def __init__(self) -> None:
        self._units: dict[Hashable, dict[int, Any]] = {}  # by way of scoring, then by batch

    def add(self, number: int, output: Any, batch: Any) -> None:
        raise NotImplementedError

    def conclude(self, gather: Gather) -> Measured:
        raise NotImplementedError

    def _record(self, way: Hashable, number: int, sums: Any, weights: Any) -> None:
        rows = [torch.as_tensor(one).cpu().double().reshape(-1) for one in (sums, weights)]
        self._units.setdefault(way, {})[number] = torch.stack(rows).numpy()

    def _pooled(self, gather: Gather) -> dict[Hashable, Measured]:
        """All workers' units in the order of the batches, so that their number is no matter."""
        found: dict[Hashable, dict[int, Any]] = {}
        for way, batches in (item for own in gather(self._units) for item in own.items()):
            found.setdefault(way, {}).update(batches)
        return {
            way: Measured.of(*np.concatenate([batches[at] for at in sorted(batches)], axis=1))
            for way, batches in found.items()
        }


class NoLabels(CheckpointError):
    """No item of the batches can be what the model predicts."""

    def __init__(self, what: str, hint: Words) -> None:
        super().__init__(f"no {what} fit the model's output", code="no-score", hint=hint)


_HOW_TO_SCORE = phrase(
    "give batches of (input, labels), with {forward} to return the scores alone; or name your own "
    "function of the output and the batch with {}",
    option("metric", "your_metric.py:score"),
)


def unclear(rivals: Sequence[object]) -> CheckpointError:
    message = f"nothing shows which is to be scored: {listed(list(map(str, rivals)), 3)}"
    return CheckpointError(message, code="no-score", hint=_HOW_TO_SCORE)


class AccuracyMeter(Meter):
    """The share of right predictions. Give it the `reading` that an earlier pass found."""

    def __init__(self, reading: Reading | None) -> None:
        super().__init__()
        self.reading = reading
        self.counts: dict[Reading, Counts] = {}

    def add(self, number: int, output: Any, batch: Any) -> None:
        for reading, guesses in readings_of(output, batch).items():
            if self.reading in (None, reading):
                self.counts.setdefault(reading, Counts()).add(guesses)
                if guesses:
                    rows, labelled = len(guesses.scores), guesses.truth >= 0
                    values = self._values(reading, guesses).where(labelled, 0)
                    sums = (one.view(rows, -1).sum(1) for one in (values, labelled))
                    self._record(reading, number, *sums)

    def _values(self, reading: Reading, guesses: Guesses) -> Tensor:
        return (guesses.predicted == guesses.truth).double()

    def conclude(self, gather: Gather) -> Measured:
        if self._settled(gather) is None:
            raise NoLabels("labels", _HOW_TO_SCORE)
        return self._pooled(gather)[self.reading]

    def _settled(self, gather: Gather) -> Counts | None:
        """Find which labels are meant, and return their counts. None if there are no classes."""
        if not (found := pooled(gather(self.counts))):
            return None
        if (reading := meant(found)) is None:
            raise unclear(list(found))
        self.reading = reading
        return found[reading]


class LossMeter(AccuracyMeter):
    """The model's own `loss`; or else cross-entropy for classes, and squared error for values."""

    def add(self, number: int, output: Any, batch: Any) -> None:
        found = outputs_of(output)
        own = found.get(LOSS, found.get(""))
        if own is not None and own.numel() == 1 and (LOSS in found or not own.ndim):
            guesses = [one for one in readings_of(output, batch).values() if one]
            count = int((guesses[0].truth >= 0).sum()) if len(guesses) == 1 else size_of(batch)
            self._record(LOSS, number, float(own) * count if count else 0.0, count)
            return
        super().add(number, output, batch)
        for path, scores in scores_in(output).items():
            for name, labels in labels_in(batch).items():
                if without_ones(scores.shape) == without_ones(labels.shape):
                    self._add_values(number, Reading(path, name), scores, labels)

    def _add_values(self, number: int, reading: Reading, scores: Tensor, labels: Tensor) -> None:
        """Record both losses, as only all of the labels tell whether they are just 0 and 1."""
        ours = scores.reshape(len(scores), -1).float()
        theirs = labels.reshape(ours.shape).to(ours)
        counts = torch.full([len(ours)], ours.shape[1], device="cpu")
        self._record((reading, "squared"), number, (ours - theirs).square().sum(1), counts)
        if ((theirs == 0) | (theirs == 1)).all():
            is_probability = bool(((ours >= 0) & (ours <= 1)).all())
            losses = _binary_entropy(ours, theirs, is_probability=is_probability)
            self._record((reading, "binary"), number, losses.sum(1), counts)

    def _values(self, reading: Reading, guesses: Guesses) -> Tensor:
        scores = guesses.scores.float()
        truth = guesses.truth.clamp(0, guesses.classes - 1).to(scores.device)
        if reading.threshold is not None:
            is_probability = bool(reading.threshold)
            losses = _binary_entropy(scores.flatten(), truth.float(), is_probability=is_probability)
            return losses.cpu().double()
        rows = scores.reshape(-1, guesses.classes)
        if rows.min() >= 0 and ((rows.sum(1) - 1).abs() < 1e-2).all():  # softmax came last
            rows = rows.clamp_min(torch.finfo(rows.dtype).tiny).log()
        return functional.cross_entropy(rows, truth, reduction="none").cpu().double()

    def conclude(self, gather: Gather) -> Measured:
        found = self._pooled(gather)
        if LOSS in found:
            return found[LOSS]
        if counts := self._settled(gather):
            if counts.sums["beyond"]:
                raise NoLabels("classes in the labels", "check the size of the head")
            return found[self.reading]
        pairs = [way[0] for way in found if type(way) is tuple and way[1] == "squared"]
        if len(pairs) != 1:
            raise unclear(pairs) if pairs else NoLabels("labels or targets", _HOW_TO_SCORE)
        squared, binary = found[pairs[0], "squared"], found.get((pairs[0], "binary"))
        return binary if binary and len(binary.sums) == len(squared.sums) else squared


def _binary_entropy(scores: Tensor, truth: Tensor, *, is_probability: bool) -> Tensor:
    if is_probability:  # torch raises on NaN, which the caller finds for itself
        return functional.binary_cross_entropy(scores.nan_to_num(), truth, reduction="none")
    return functional.binary_cross_entropy_with_logits(scores, truth, reduction="none")


class FunctionMeter(Meter):
    """The user's `function(output, batch)`, whose means are weighed by the batches' sizes."""

    def __init__(self, function: Callable[[Any, Any], Any], spec: Spec) -> None:
        super().__init__()
        self._function, self._spec = function, spec

    def add(self, number: int, output: Any, batch: Any) -> None:
        devices = [tensor.device for tensor in tensors_in(output)]
        with specs.blamed(self._spec):
            mean = self._function(output, moved(batch, devices[0]) if devices else batch)
        size = size_of(batch)
        self._record(None, number, one_number(mean, self._spec) * size, size)

    def conclude(self, gather: Gather) -> Measured:
        found = self._pooled(gather)[None]
        return found._replace(value=without_noise(found.value))


def one_number(value: Any, spec: Spec) -> float:
    """What the user's metric gave, which must be a single number."""
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        shape = getattr(value, "shape", None)
        what = f"a {type(value).__name__}" if shape is None else f"the shape {list(shape)}"
        message = phrase("{} gives {}, not one number", spec.label, what)
        raise CheckpointError(message, code="bad-metric", hint="return the mean") from None


def size_of(batch: Any) -> int:
    """The number of samples: the length of the labels, or else of the first input."""
    first = batch[:1] if isinstance(batch, tuple | list) else []
    lists = (one for one in first if isinstance(one, list))  # as a detector's images
    tensors = (one for one in (*labels_in(batch).values(), *tensors_in(batch)) if one.ndim)
    return len(next(lists, None) or next(tensors, [batch]))
