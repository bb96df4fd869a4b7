"""The command's pass over `--data`: accuracy, new BatchNorm statistics, and what they change."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import phrase
from ckpttool._base.keys import layer_text
from ckpttool._base.notes import Note
from ckpttool._base.progress import Progress
from ckpttool._base.text import counted
from ckpttool._batchnorm.on_workers import StatisticsPass
from ckpttool._batchnorm.recalibration import (
    NOTHING_TO_UPDATE,
    BadStatistics,
    SortedBatches,
    find_layers,
)
from ckpttool._batchnorm.report import BatchNormReport, Drift
from ckpttool._run.inputs.batches import (
    HOST,
    copied,
)
from ckpttool._run.inputs.sharding import Numbered, Shard
from ckpttool._run.metrics.metric import Metric
from ckpttool._run.metrics.score import Estimate, Scale
from ckpttool._run.passes.runner import Runner, prepared
from ckpttool._run.passes.worker import Worker
from ckpttool._run.scores import LABEL_NAMES, labels_in, readings_of, top_classes
from ckpttool._validate.checks.accuracy import (
    Scored,
    Scorer,
    accuracy_check,
    label_notes,
    score_check,
)
from ckpttool._validate.results import Accuracy, Check, Predictions, Status

# Saying where BatchNorm statistics stop matching the data, and what that points to.

# In standard deviations. Statistics that were just recomputed move by under 0.02 on the same
# data and about 0.1 on a sorted shard of it; those that SWA leaves behind, by over 0.5.
_STALE_MEAN = 0.25
_STALE_VARIANCE = 0.75  # below 1, which is as far off as a variance that is too small can be
_AGREES = 0.4  # of either bound


def _share_of_bound(drift: Drift) -> float:
    return max(drift.mean / _STALE_MEAN, drift.variance / _STALE_VARIANCE)


def staleness_notes(
    report: BatchNormReport, order: Sequence[str], distortions: Sequence[Note]
) -> list[Note]:
    """Warn of the first layer whose statistics drift. `order` has the layers as they ran."""
    shares = [_share_of_bound(report.updated[name]) for name in order]
    first = next((place for place, share in enumerate(shares) if share > 1), None)
    if first is None:
        return []
    name, drift = layer_text(order[first]), report.updated[order[first]]
    evidence = f"a variance is off by {drift.variance:.0%}"
    if drift.mean > _STALE_MEAN:
        evidence = f"a mean is off by {drift.mean:.3g} standard deviations"
    message = (
        "the file's BatchNorm statistics do not match this data: "
        f"the first layer that drifts is {name}, where {evidence}"
    )
    if distortions and order[1:]:
        return [*distortions, *[Note("stale-statistics", message)] * (not first)]
    agreeing = next(place for place, share in enumerate(shares) if share > _AGREES)
    if not agreeing:
        hint = phrase("if this is the training data, {update_bn} writes the new ones")
        return [Note("stale-statistics", message, hint)]
    last = layer_text(order[agreeing - 1])
    doubt = (
        f"the statistics agree for {counted(agreeing, 'layer')}, as far as {last}, so the model's "
        "code may have changed after that, and new statistics would only hide it"
    )
    hint = phrase(
        "look between {} and {} for another activation, pooling or order of layers; `{compare}` "
        "with the old code names the layer. Weights that were averaged or tuned only from there "
        "on look the same, and do need new statistics",
        last,
        name,
    )
    return [Note("stale-statistics", message), Note("code-may-differ", doubt, hint)]


SAMPLE_BATCHES = 16  # the first of the whole sequence, so that the workers' number is no matter


class DataPass:
    """Call `run` or `skip` in every worker, then read the attributes."""

    def __init__(self, worker: Worker, runner: Runner, *, was_reset: bool) -> None:
        """If the model's statistics `was_reset`, since they were NaN, only the new ones count."""
        self._worker, self._runner, self._model = worker, runner, runner.model
        self._job, self._peers, self._was_reset = worker.job, worker.peers, was_reset
        self._metric = Metric(self._job.metric) if self._job.metric.name else None
        self.check = Check("batchnorm", "skipped", phrase("only {data} can show stale statistics"))
        self.notes: list[Note] = []
        self.report: BatchNormReport | None = None
        self.predictions: Predictions | None = None
        self._scored = Scored()
        self.buffers: dict[str, Any] = {}
        self.batches = 0
        self._has_run = False

    @property
    def accuracy(self) -> Accuracy | None:
        return self._scored.accuracy

    @property
    def score(self) -> tuple[Scale, Estimate] | None:
        """By the metric that was asked for, or else the accuracy."""
        return self._scored.score

    @property
    def checks(self) -> list[Check]:
        """The BatchNorm check, and those of the accuracy and the metric where there are any."""
        job, scored, checks = self._job, self._scored, [self.check]
        is_stopped = not self._has_run or (self.check.status == "failed" and not scored.score)
        if self.accuracy or scored.rivals or scored.doubt or job.min_accuracy is not None:
            checks.append(
                Check("accuracy", "skipped", "an earlier check failed")
                if is_stopped
                else accuracy_check(scored, job.min_accuracy, self._is_rescored)
            )
        if self._metric:
            checks.append(score_check(None if is_stopped else scored.score, self._is_rescored))
        return checks

    @property
    def _is_rescored(self) -> bool:
        """Whether the score is that of the file that gets written, with the new statistics."""
        job = self._job
        is_wanted = job.min_accuracy is not None or job.bn_data or self._metric or self._was_reset
        return bool(job.must_update and is_wanted and self.buffers)

    def skip(self, why: str | None) -> None:
        with contextlib.suppress(CheckpointError):  # layers that only an update would stumble on
            why = why if find_layers(self._model) else _NO_LAYERS
        if why:
            self.check = Check("batchnorm", "skipped", why)

    def run(self, batches: Iterable[Numbered], shard: Shard, progress: Progress) -> None:
        """Score this worker's batches and recompute the statistics, pooled with the others'."""
        self._has_run = True
        job, recalibration, rest = self._job, self._recalibration(), iter(batches)
        first = list(itertools.islice(rest, 1))
        scorer, batches = self._scorer(first), itertools.chain(first, rest)
        if recalibration and job.bn_data:
            if scorer and not job.must_update:
                self._read(None, scorer, shard, progress, batches)
            sample = self._read(recalibration, None, self._worker.shard(job.bn_data), progress)
        elif recalibration or scorer:
            sample = self._read(recalibration, scorer, shard, progress, batches)
        if recalibration:
            self._update(recalibration, sample)
        is_put_off = recalibration and job.bn_data and job.must_update
        if scorer and job.data and (self._is_rescored or is_put_off):
            scorer = Scorer(self._runner, self._metric)
            self._read(None, scorer, self._worker.shard(job.data), progress)
        self.notes += label_notes(self._scored) + (self._metric.notes if self._metric else [])

    def _recalibration(self) -> StatisticsPass | None:
        try:
            recalibration = StatisticsPass(self._worker, self._model)
        except CheckpointError as error:
            if self._job.must_update:
                raise
            self.check = Check("batchnorm", "skipped", error.args[0])
            return None
        if not recalibration.layers:
            self.check = Check("batchnorm", "skipped", _NO_LAYERS)
            self.notes.append(Note(NOTHING_TO_UPDATE.code, NOTHING_TO_UPDATE.message, level="info"))
        return recalibration if recalibration.layers else None

    def _scorer(self, first: Sequence[Numbered]) -> Scorer | None:
        """Return a scorer for a metric, or if a worker's first batch has labels that fit."""
        outputs = self._outputs([pair for pair in first if labels_in(pair[1])])
        fits = any(any(readings_of(*pair).values()) for pair in outputs)
        if any(self._peers.gather(fits)) or self._metric:
            return Scorer(self._runner, self._metric)
        if any(_has_targets(batch) for _, batch in first):
            message = "accuracy was not measured, since no labels fit the model's scores"
            self.notes.append(Note("no-accuracy", message))
        return None

    def _update(self, recalibration: StatisticsPass, sample: Sequence[Numbered]) -> None:
        try:
            labels = self._scored.reading.labels if self._scored.reading else None
            update = recalibration.conclude(recalibration.batches, self._peers.total, labels)
        except SortedBatches as error:
            status: Status = "failed" if self._job.must_update else "skipped"
            self.check = Check("batchnorm", status, error.args[0], hint=error.hint)
            self.notes.append(Note(error.code, "the statistics were not checked", level="info"))
            return
        except BadStatistics as error:
            self.check = Check("batchnorm", "failed", error.args[0], error.layer, hint=error.hint)
            return
        before = self._predict(sample)
        recalibration.apply(update)
        counts = [
            _changes(old[0], *new)
            for old, new in zip(before, self._predict(sample), strict=True)
            if old and new and old[0].shape == new[0].shape
        ]
        total = sum(self._peers.gather(sum(counts, Predictions())), Predictions())
        self.predictions = total if total.total else None
        self.buffers = recalibration.by_key(update)
        self.notes += recalibration.notes(update.report)
        self._describe(update.report, list(update.statistics), recalibration.distortions())

    def _read(
        self,
        recalibration: StatisticsPass | None,
        scorer: Scorer | None,
        shard: Shard,
        progress: Progress,
        begun: Iterable[Numbered] | None = None,
    ) -> list[Numbered]:
        """Read the shard once, for both, and return its first batches. It may have been `begun`."""
        if self._peers.rank == 0:
            progress.start("BatchNorm" if recalibration else "scoring", shard.expected, "batch")
        sample, count = [], 0
        with recalibration.measuring() if recalibration else contextlib.nullcontext() as collector:
            for number, batch in begun or self._worker.batches(shard):
                if collector and number < SAMPLE_BATCHES:
                    sample.append((number, copied(batch, HOST)))
                if scorer:
                    with self._worker.running(number):
                        scorer.add(number, batch)
                if recalibration and collector:
                    recalibration.feed(collector, number, batch)
                count += 1
                progress.advance(1)
        self._worker.check_sequence(shard)
        self.batches = count if recalibration else self.batches or count
        self._scored = scorer.conclude(self._peers.gather) if scorer else self._scored
        return sample

    def _outputs(self, sample: Sequence[Numbered]) -> Iterator[tuple[Any, Any]]:
        """Each batch's output, with the batch."""
        for number, batch in sample:
            with self._worker.running(number), prepared(self._runner, is_exact=False):
                output = self._runner.run(batch)
            yield output, batch

    def _predict(self, sample: Sequence[Numbered]) -> list[tuple[Tensor, Tensor | None] | None]:
        """Each batch's classes, with the labels that are classes of the model."""
        found: list[tuple[Tensor, Tensor | None] | None] = []
        for output, batch in self._outputs(sample):
            reading = self._scored.reading
            if guesses := reading and readings_of(output, batch).get(reading):
                truth = guesses.truth.where(guesses.truth < guesses.classes, -1)
                found.append((guesses.predicted, truth))
            elif not self._scored.rivals and (classes := top_classes(output)) is not None:
                found.append((classes, None))
            elif found:
                found.append(None)
            else:  # no classifier, so the other batches would tell nothing
                return [None] * len(sample)
        return found

    def _describe(
        self, report: BatchNormReport, order: Sequence[str], distortions: Sequence[Note]
    ) -> None:
        self.report = report
        if not report.updated:
            self.check = Check("batchnorm", "skipped", "no batch reached a layer that can change")
            return
        detail = (
            f"recomputed {counted(len(report.updated), 'layer')} from "
            f"{counted(report.batches, 'batch', 'batches')} ({report.method})"
        )
        self.check = Check("batchnorm", "passed", detail)
        self.notes += (
            distortions if self._was_reset else staleness_notes(report, order, distortions)
        )


def _changes(before: Tensor, after: Tensor, truth: Tensor | None) -> Predictions:
    total, changed = before.numel(), int((before != after).sum())
    if truth is None:
        return Predictions(total, changed)
    counts = (truth >= 0, before == truth, after == truth)
    return Predictions(total, changed, *(int(count.sum()) for count in counts))


def _has_targets(batch: Any) -> bool:
    if isinstance(batch, Mapping):
        return any(name in batch for name in LABEL_NAMES)
    return isinstance(batch, tuple | list) and len(batch) > 1


_NO_LAYERS = "the model has no BatchNorm, so there is nothing to update"
