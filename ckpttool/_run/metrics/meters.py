"""Adding up a metric over one pass, with what shows its sampling error."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import Words, option, phrase
from ckpttool._base.spec import Spec
from ckpttool._base.text import listed
from ckpttool._run.inputs.batches import moved, tensors_in
from ckpttool._run.metrics.score import Estimate, Scale, TwoScores
from ckpttool._run.scores import (
    Reading,
    labels_in,
)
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


NOT_A_NUMBER = Measured(math.nan, np.zeros(0), np.zeros(0))


class Way(NamedTuple):
    """What is scored against what, and by which formula."""

    reading: Reading | None
    formula: str


class ScoreMeter:
    """One pass. Each worker `add`s its batches, and all `conclude` together."""

    way: Way | None = None  # where ckpttool had to find it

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


HOW_TO_SCORE = phrase(
    "give batches of (input, labels), and let the model or {forward} return the scores alone; or "
    "name your own function of the output and the batch with {}",
    option("metric", "your_metric.py:score"),
)


def unclear(rivals: Sequence[object]) -> CheckpointError:
    message = f"nothing shows which is to be scored: {listed(list(map(str, rivals)), 3)}"
    return CheckpointError(message, code="no-score", hint=HOW_TO_SCORE)


class FunctionMeter(ScoreMeter):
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
