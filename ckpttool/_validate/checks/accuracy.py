"""The checks of the accuracy and of the user's metric, on all of the batches."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import phrase
from ckpttool._base.notes import Note
from ckpttool._base.text import counted, listed
from ckpttool._run.metrics.built_in import AccuracyMeter
from ckpttool._run.metrics.meters import Gather, Way
from ckpttool._run.metrics.metric import Metric
from ckpttool._run.metrics.score import ACCURACY, ACCURACY_SCALE, Estimate, Scale
from ckpttool._run.passes.runner import Runner, prepared
from ckpttool._run.scores import Reading, meant, pooled
from ckpttool._validate.results import Accuracy, Check, Status


class Scored(NamedTuple):
    accuracy: Accuracy | None = None
    reading: Reading | None = None
    rivals: Sequence[Reading] = ()  # all that fit, if there are several
    score: tuple[Scale, Estimate] | None = None
    doubt: CheckpointError | None = None  # for which the labels were not taken


class Scorer:
    """Counts in eval mode with the statistics that the model has now, also while they change."""

    def __init__(self, runner: Runner, metric: Metric | None) -> None:
        self._runner, self._metric, self._accuracy = runner, metric, AccuracyMeter(None)
        if metric:
            metric.begin()
        self._batches = 0
        self._layers: list[tuple[nn.Module, dict[str, Any]]] = []
        for layer in runner.model.modules():
            if isinstance(layer, _BatchNorm):
                own = {name: b if b is None else b.clone() for name, b in layer._buffers.items()}
                self._layers.append((layer, {**vars(layer), "_buffers": own}))

    def add(self, number: int, batch: Any) -> None:
        with contextlib.ExitStack() as undo:
            for layer, attributes in self._layers:
                undo.callback(object.__setattr__, layer, "__dict__", vars(layer))
                object.__setattr__(layer, "__dict__", attributes)
            with prepared(self._runner, is_exact=False):
                output = self._runner.run(batch)
        self._accuracy.add(number, output, batch)
        if self._metric:
            self._metric.add(number, output, batch)
        self._batches += 1

    def conclude(self, gather: Gather) -> Scored:
        """Add up the counts of all workers."""
        found, batches = pooled(gather(self._accuracy.counts)), sum(gather(self._batches))
        rivals = list(found) if len(found) > 1 else []
        metric = self._metric
        score = (metric.scale, metric.conclude(gather).estimate) if metric else None
        if (reading := meant(found)) is None:
            return Scored(rivals=rivals, score=score)
        if doubt := self._accuracy.doubt(reading, found[reading], gather):
            return Scored(score=score, doubt=doubt)
        self._accuracy.way = Way(reading, ACCURACY)
        score = score or (ACCURACY_SCALE, self._accuracy.conclude(gather).estimate)
        return Scored(Accuracy(**found[reading].sums, batches=batches), reading, rivals, score)


def score_check(score: tuple[Scale, Estimate] | None, is_updated: bool) -> Check:
    if score is None:
        return Check("score", "skipped", "an earlier check failed")
    scale, found = score
    if not math.isfinite(found.value):
        hint = "look for NaN or infinity in the data, and in the outputs"
        return Check("score", "failed", f"{scale.name} is {found.value}", hint=hint)
    detail = f"{scale.name} {scale.with_error(found)}"
    return Check("score", "passed", detail + ", with the new statistics" * is_updated)


def accuracy_check(scored: Scored, least: float | None, is_updated: bool) -> Check:
    if (found := scored.accuracy) is None:
        status: Status = "skipped" if least is None else "failed"
        hint = phrase("give batches of (input, labels); {forward} can return the scores alone")
        if scored.doubt:
            return Check("accuracy", status, scored.doubt.args[0], hint=scored.doubt.phrases[1])
        if scored.rivals:
            detail = f"nothing shows which is meant: {listed(list(map(str, scored.rivals)), 3)}"
            return Check("accuracy", status, detail, hint=hint)
        return Check("accuracy", status, "no labels fit the model's scores", hint=hint)
    detail = (
        f"{found.share:.2%}: {found.right:,} of {counted(found.labelled, 'prediction')} "
        f"in {counted(found.batches, 'batch', 'batches')}"
    )
    if unlabelled := found.total - found.labelled:
        detail += f" ({unlabelled:,} more have a label that means 'ignore')"
    detail += ", with the new statistics" * is_updated
    if found.spoiled:
        detail = f"the scores hold NaN in {found.spoiled:,} of {found.batches:,} batches"
        return Check("accuracy", "failed", detail, hint="look for NaN or infinity in the data")
    if least is not None and found.share < least:
        return Check("accuracy", "failed", f"{detail}; at least {least:.2%} was asked for")
    return Check("accuracy", "passed", detail)


def label_notes(scored: Scored) -> list[Note]:
    notes = []
    if scored.reading and scored.rivals:
        message = f"of {len(scored.rivals)} ways to score the model, {scored.reading} was taken"
        notes.append(Note("several-scores", message))
    if scored.accuracy and (count := scored.accuracy.beyond):
        message = f"{counted(count, 'label')} name a class that the model lacks, and count as wrong"
        hint = "check the size of the head; -100 marks one to ignore"
        notes.append(Note("labels-beyond", message, hint))
    return notes
