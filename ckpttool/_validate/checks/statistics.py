"""The command's pass over `--data`: new BatchNorm statistics, and what they change."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ckpttool._base.errors import CheckpointError
from ckpttool._base.keys import layer_text
from ckpttool._base.notes import Note
from ckpttool._base.options import phrase
from ckpttool._base.progress import Progress
from ckpttool._base.text import counted
from ckpttool._batchnorm.recalibration import (
    NOTHING_TO_UPDATE,
    BadStatistics,
    Recalibration,
    find_layers,
)
from ckpttool._batchnorm.report import BatchNormReport, largest_drift
from ckpttool._torch.batches import HOST, Forward, copied, labels_of, moved, needed_by
from ckpttool._torch.restoring import restored_afterwards
from ckpttool._torch.usercode.specs import describe
from ckpttool._validate.checks import predictions
from ckpttool._validate.job import Job
from ckpttool._validate.results import Check, Predictions
from ckpttool._validate.sharding import Numbered, Shard, reseed
from ckpttool._validate.workers.group import WorkerGroup

SAMPLE_BATCHES = 16  # the first of the whole sequence, so that the workers' number is no matter

# In standard deviations. Statistics that were just recomputed move by under 0.02 on the same
# data and about 0.1 on a sorted shard of it; those that SWA leaves behind, by over 0.5.
STALE_DRIFT = 0.25


class DataPass:
    """Call `run` or `skip` in every worker, then read the attributes."""

    def __init__(
        self, job: Job, model: nn.Module, call: Forward, device: torch.device, peers: WorkerGroup
    ) -> None:
        self._job, self._model, self._call = job, model, call
        self._device, self._peers = device, peers
        self.check = Check("batchnorm", "skipped", phrase("only {data} can show stale statistics"))
        self.notes: list[Note] = []
        self.report: BatchNormReport | None = None
        self.predictions: Predictions | None = None
        self.buffers: dict[str, Any] = {}
        self.batches = 0
        self._choice_notes: list[Note] = []

    def skip(self, why: str | None) -> None:
        with contextlib.suppress(CheckpointError):  # layers that only an update would stumble on
            why = why if find_layers(self._model) else _NO_LAYERS
        if why:
            self.check = Check("batchnorm", "skipped", why)

    def run(self, batches: Iterable[Numbered], shard: Shard, progress: Progress) -> None:
        """Recompute the BatchNorm statistics on this worker's batches, pooled with the others'."""
        try:
            recalibration = Recalibration(self._model, self._job.method)
        except CheckpointError as error:
            if self._job.must_update:
                raise
            self.check = Check("batchnorm", "skipped", error.args[0])
            return
        if not recalibration.layers:
            self.check = Check("batchnorm", "skipped", _NO_LAYERS)
            self.notes.append(Note(NOTHING_TO_UPDATE.code, NOTHING_TO_UPDATE.message, level="info"))
            return
        if self._peers.rank == 0:
            progress.start("BatchNorm", shard.expected, "batch")
        sample = self._measure(recalibration, batches, progress)
        if len(set(self._peers.gather(shard.fingerprint))) > 1:
            raise CheckpointError(
                phrase("the workers did not get the same sequence of batches from {data}"),
                code="bad-data",
                hint=phrase(
                    "return all of the data in every worker, with no sampler that goes by rank, "
                    "and shuffle with the global generators, which {seed} fixes"
                ),
            )
        try:
            update = recalibration.conclude(self.batches, self._peers.total)
        except BadStatistics as error:
            self.check = Check("batchnorm", "failed", error.args[0], error.layer, hint=error.hint)
            return
        before = self._predict(sample)
        recalibration.apply(update)
        counts = [
            predictions.compare(old[0], *new)
            for old, new in zip(before, self._predict(sample), strict=True)
            if old and new and old[0].shape == new[0].shape
        ]
        total = sum(self._peers.gather(sum(counts, Predictions())), Predictions())
        self.predictions = total if total.total else None
        self.buffers = recalibration.by_key(update)
        self.notes += recalibration.notes(update.report) + self._choice_notes
        self._describe(update.report)

    def _measure(
        self, recalibration: Recalibration, batches: Iterable[Numbered], progress: Progress
    ) -> list[Numbered]:
        sample = []
        with recalibration.measuring() as collector:
            for number, batch in batches:
                if number < SAMPLE_BATCHES:
                    sample.append((number, copied(batch, HOST)))
                with self._running(number):
                    placed = moved(needed_by(self._call, batch), self._device)
                    with collector:
                        self._call(self._model, placed)
                self.batches += 1
                progress.advance(1)
        return sample

    def _predict(self, sample: Sequence[Numbered]) -> list[tuple[Tensor, Tensor | None] | None]:
        found = []
        with torch.no_grad(), restored_afterwards(self._model):
            self._model.eval()
            for number, batch in sample:
                with self._running(number):
                    output = self._call(self._model, copied(batch, self._device))
                found.append(predictions.classes(output, labels_of(batch)))
                if found[0] is None:  # no classifier, so the other batches would tell nothing
                    return [None] * len(sample)
                if number == 0:
                    self._choice_notes = predictions.choice_notes(output, labels_of(batch))
        return found

    @contextlib.contextmanager
    def _running(self, number: int) -> Iterator[None]:
        self._peers.watch()
        reseed(self._job.seed, "forward", number, cuda=self._device.type == "cuda")
        try:
            yield
        except CheckpointError:
            raise
        except (Exception, SystemExit) as error:
            raise CheckpointError(
                f"the model failed on batch {number}: {describe(error)}",
                code="batch-failed",
                hint=phrase("see how that batch differs; {batches} {} stops before it", number)
                if number
                else phrase(
                    "the pass needs batch statistics, and {bn_method} torch training mode too"
                ),
            ) from error

    def _describe(self, report: BatchNormReport) -> None:
        self.report = report
        if not report.updated:
            self.check = Check("batchnorm", "skipped", "no batch reached a layer that can change")
            return
        detail = (
            f"recomputed {counted(len(report.updated), 'layer')} from "
            f"{counted(report.batches, 'batch', 'batches')} ({report.method})"
        )
        self.check = Check("batchnorm", "passed", detail)
        if evidence := _staleness(report):
            message = f"the file's BatchNorm statistics do not match this data: {evidence}"
            hint = phrase("if this is the training data, {update_bn} writes the new ones")
            self.notes.append(Note("stale-statistics", message, hint))


def _staleness(report: BatchNormReport) -> str | None:
    drifts = report.updated
    if largest_drift(report) > STALE_DRIFT:
        worst = max(drifts, key=lambda name: drifts[name].mean)
        return (
            f"a mean in {layer_text(worst)} is off by {drifts[worst].mean:.3g} standard deviations"
        )
    if any(drift.variance > _STALE_VARIANCE for drift in drifts.values()):
        worst = max(drifts, key=lambda name: drifts[name].variance)
        return f"a variance in {layer_text(worst)} is off by {drifts[worst].variance:.0%}"
    return None


_STALE_VARIANCE = 0.75  # below 1, which is as far off as a variance that is too small can be
_NO_LAYERS = "the model has no BatchNorm, so there is nothing to update"
