"""Scoring with a torchmetrics metric, whose state adds up over batches and workers."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import phrase
from ckpttool._base.notes import ignoring_warnings
from ckpttool._base.spec import Spec
from ckpttool._base.text import listed, shape_text
from ckpttool._run.inputs.batches import HOST, moved, tensors_in
from ckpttool._run.metrics.meters import (
    Gather,
    Measured,
    ScoreMeter,
    one_number,
    unclear,
    without_noise,
)
from ckpttool._run.passes.failures import may_fail, raise_unless_the_models_fault
from ckpttool._run.scores import Reading, as_meant, labels_in, scores_in, whole_numbers
from ckpttool._tensor.lazy import without_ones
from ckpttool._torch.usercode import specs

_FOLDS = 10  # parts of the samples, whose spread gives the sampling error

State = list[dict[str, Any]]  # of a metric, and of each metric inside it


def is_stateful(metric: Any) -> bool:
    return all(callable(getattr(metric, name, None)) for name in ("update", "compute", "reset"))


class StatefulMeter(ScoreMeter):
    """One copy of the metric sees every sample, and each of the others sees every tenth."""

    def __init__(self, metric: Any, spec: Spec) -> None:
        self._blank, self._spec = metric, spec
        self._whole, *self._folds = (self._fresh() for _ in range(1 + _FOLDS))
        self._sizes = [0] * _FOLDS

    def _fresh(self) -> Any:
        metric = copy.deepcopy(self._blank)
        metric.reset()
        for one in _inside(metric):  # the caller's own process group is not ours to wait for
            one.sync_on_compute = one._to_sync = False
        return metric

    def add(self, number: int, output: Any, batch: Any) -> None:
        predictions, targets = _pair(output, batch)
        device = next((tensor.device for tensor in tensors_in(predictions)), HOST)
        if hasattr(self._whole, "to") and not any(self._sizes):
            for metric in (self._whole, *self._folds):
                metric.to(device)
        targets = moved(targets, device)
        if isinstance(targets, Tensor) and ".classification" in type(self._blank).__module__:
            targets = targets if (whole := whole_numbers(targets)) is None else whole
        try:
            self._whole.update(predictions, targets)
        except Exception as error:
            raise_unless_the_models_fault(error)
            shapes = listed([shape_text(one.shape) for one in tensors_in((predictions, targets))])
            message = phrase("{} failed: {}", self._spec.label, specs.describe(error))
            hint = phrase("it got scores and labels of {}; {forward} can reshape the first", shapes)
            raise CheckpointError(message, code="bad-metric", hint=hint) from error
        for start in range(min(_FOLDS, len(targets))):
            fold, part = (number + start) % _FOLDS, slice(start, None, _FOLDS)
            self._sizes[fold] += len(targets[part])
            with may_fail():  # which costs only the sampling error
                self._folds[fold].update(predictions[part], targets[part])

    def conclude(self, gather: Gather) -> Measured:
        sizes = np.array(gather(self._sizes), dtype=float)
        whole, folds = self._whole, self._folds
        if len(sizes) > 1:
            self._check_merging()
            states = zip(*gather([_state(one) for one in (whole, *folds)]), strict=True)
            seen = np.column_stack([sizes.sum(1), sizes]).T
            whole, *folds = (self._merged(*pair) for pair in zip(states, seen, strict=True))
        with specs.blamed(self._spec):
            value = whole.compute()
        weights = sizes.sum(0)
        sums = [size and size * _value(fold) for fold, size in zip(folds, weights, strict=True)]
        return Measured(without_noise(one_number(value, self._spec)), np.array(sums), weights)

    def _merged(self, states: Sequence[State], sizes: Sequence[float]) -> Any:
        """A metric with these states reduced, in the way that it declares for several processes."""
        merged = self._fresh()
        used = [state for state, size in zip(states, sizes, strict=True) if size]
        for metric, *tables in zip(_inside(merged), *used, strict=True) if used else ():
            metric._update_count = 1
            for name, reduce in metric._reductions.items():
                values = [table[name] for table in tables]
                if isinstance(values[0], list):
                    setattr(metric, name, [item for own in values for item in own])
                else:
                    setattr(metric, name, (reduce or _unchanged)(torch.stack(values)))
        return merged

    def _check_merging(self) -> None:
        """Refuse a metric whose folds do not merge into the whole, as its workers would not."""
        merged = math.nan
        with may_fail():
            merged = _value(self._merged([_state(fold) for fold in self._folds], self._sizes))
        whole = _value(copy.deepcopy(self._whole)) if any(self._sizes) else math.nan
        if not (math.isnan(whole) or math.isclose(merged, whole, rel_tol=1e-4, abs_tol=1e-6)):
            raise CheckpointError(
                phrase("the state of {} does not add up over several workers", self._spec.label),
                code="bad-metric",
                hint="use one device, or give each add_state a dist_reduce_fx that is exact",
            )


def _unchanged(value: Tensor) -> Tensor:
    return value


def _inside(metric: Any) -> list[Any]:
    modules = metric.modules() if isinstance(metric, torch.nn.Module) else ()
    return [one for one in modules if hasattr(one, "_reductions")]


def _state(metric: Any) -> State:
    tables = ({name: getattr(one, name) for name in one._reductions} for one in _inside(metric))
    return [moved(table, HOST) for table in tables]


def _value(metric: Any) -> float:
    """The value on a part of the data, which may be too small to have one."""
    with may_fail(), ignoring_warnings():
        return float(metric.compute())
    return math.nan


def _pair(output: Any, batch: Any) -> tuple[Any, Any]:
    """The predictions and the targets, as `update` takes them."""
    is_pair = isinstance(batch, tuple | list) and len(batch) == 2
    if is_pair and isinstance(batch[1], list | tuple):  # a detector's boxes, or texts
        return output, batch[1]
    found = scores_in(output) or ({"": output} if isinstance(output, Tensor) else {})
    pairs = {
        Reading(path, name): (scores, as_meant(labels, batch))
        for path, scores in found.items()
        for name, labels in labels_in(batch).items()
    }
    if len(pairs) != 1:
        raise unclear(list(pairs) or ["the batch has no labels, or the output no scores"])
    ((scores, labels),) = pairs.values()
    if without_ones(scores.shape) == without_ones(labels.shape):
        scores = scores.reshape(labels.shape)
    elif labels.ndim == scores.ndim > 2 and labels.shape[1] == 1:  # a mask with one channel
        labels = labels[:, 0]
    elif scores.ndim > 2 and labels.shape == scores.shape[:-1] != scores[:, 0].shape:
        scores = scores.movedim(-1, 1)  # torchmetrics wants the classes second
    return scores.float() if scores.is_floating_point() else scores, labels
