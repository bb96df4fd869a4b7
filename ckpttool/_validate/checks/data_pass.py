"""The command's pass over `--data`: accuracy, new BatchNorm statistics, and what they change."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import option, phrase
from ckpttool._base.keys import layer_text
from ckpttool._base.notes import Note
from ckpttool._base.progress import Progress
from ckpttool._base.text import counted
from ckpttool._batchnorm.recalibration import (
    NOTHING_TO_UPDATE,
    BadStatistics,
    Recalibration,
    SortedBatches,
    find_layers,
)
from ckpttool._batchnorm.report import BatchNormReport, Drift
from ckpttool._run.inputs.batches import (
    HOST,
    copied,
    lengths_on_host,
    moved,
    needed_by,
    no_batches,
    tensors_in,
)
from ckpttool._run.inputs.sharding import Numbered, Shard, reseed
from ckpttool._run.job import Job
from ckpttool._run.passes.failures import raise_unless_the_models_fault
from ckpttool._run.passes.runner import Runner, prepared
from ckpttool._run.scores import labels_in, readings_of, top_classes
from ckpttool._run.workers.group import WorkerGroup
from ckpttool._torch.usercode.specs import describe
from ckpttool._validate.checks.accuracy import Scored, Scorer, accuracy_check, label_notes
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
    report: BatchNormReport, order: Sequence[str], *, is_one_by_one: bool
) -> list[Note]:
    """Warn of the first layer whose statistics drift. `order` has the layers as they ran.

    Samples that come one by one are each normalized by themselves, which moves all later layers.
    """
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
    if is_one_by_one and order[1:]:
        doubt = "each batch has one sample, which distorts new statistics unless it was trained so"
        advice = "give batches of about the training size; a DataLoader's default size is 1"
        return [
            Note("single-samples", doubt, advice),
            *[Note("stale-statistics", message)] * (not first),
        ]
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

    def __init__(self, job: Job, runner: Runner, device: torch.device, peers: WorkerGroup) -> None:
        self._job, self._runner, self._model = job, runner, runner.model
        self._device, self._peers = device, peers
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
    def checks(self) -> list[Check]:
        """The BatchNorm check, and the accuracy check if there are labels or a least accuracy."""
        job = self._job
        if not (self.accuracy or self._scored.rivals) and job.min_accuracy is None:
            return [self.check]
        if not self._has_run or (self.accuracy is None and self.check.status == "failed"):
            return [self.check, Check("accuracy", "skipped", "an earlier check failed")]
        return [self.check, accuracy_check(self._scored, job.min_accuracy, self._is_rescored)]

    @property
    def _is_rescored(self) -> bool:
        """The bar is for the file that gets written, so it is held against the new statistics."""
        return self._job.must_update and self._job.min_accuracy is not None and bool(self.buffers)

    def skip(self, why: str | None) -> None:
        with contextlib.suppress(CheckpointError):  # layers that only an update would stumble on
            why = why if find_layers(self._model) else _NO_LAYERS
        if why:
            self.check = Check("batchnorm", "skipped", why)

    def run(self, batches: Iterable[Numbered], shard: Shard, progress: Progress) -> None:
        """Score this worker's batches and recompute the statistics, pooled with the others'."""
        self._has_run = True
        recalibration, rest = self._recalibration(), iter(batches)
        first = list(itertools.islice(rest, 1))
        scorer = self._scorer(first)
        if recalibration is None and scorer is None:
            return
        if self._peers.rank == 0:
            progress.start("BatchNorm" if recalibration else "accuracy", shard.expected, "batch")
        sample = self._measure(recalibration, scorer, itertools.chain(first, rest), progress)
        self._check_sequence(shard)
        self._scored = scorer.conclude(self._peers.gather) if scorer else Scored()
        if recalibration:
            self._update(recalibration, sample)
        if scorer and self._is_rescored:
            self._score_again(progress)
        self.notes += label_notes(self._scored)

    def _recalibration(self) -> Recalibration | None:
        try:
            recalibration = Recalibration(self._model, self._job.method)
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
        """Return a scorer if the first batch of any worker has labels that fit the scores."""
        outputs = self._outputs([pair for pair in first if labels_in(pair[1])])
        fits = any(any(readings_of(*pair).values()) for pair in outputs)
        if any(self._peers.gather(fits)):
            return Scorer(self._runner)
        if any(_has_targets(batch) for _, batch in first):
            message = "accuracy was not measured, since no labels fit the model's scores"
            self.notes.append(Note("no-accuracy", message))
        return None

    def _score_again(self, progress: Progress) -> None:
        job, peers, scorer, batches = self._job, self._peers, Scorer(self._runner), self.batches
        assert job.data
        shard = Shard(job, job.data, peers.rank, peers.size)
        if peers.rank == 0:
            progress.start("accuracy", shard.expected, "batch")
        self._measure(None, scorer, shard, progress)
        if not sum(peers.gather(self.batches - batches)):
            raise no_batches()
        self.batches, self._scored = batches, scorer.conclude(peers.gather)

    def _check_sequence(self, shard: Shard) -> None:
        if len(set(self._peers.gather(shard.fingerprint))) > 1:
            raise CheckpointError(
                phrase("the workers did not get the same sequence of batches from {data}"),
                code="bad-data",
                hint=phrase(
                    "return all of the data in every worker, with no sampler that goes by rank, "
                    "and shuffle with the global generators, which {seed} fixes"
                ),
            )

    def _update(self, recalibration: Recalibration, sample: Sequence[Numbered]) -> None:
        try:
            labels = self._scored.reading.labels if self._scored.reading else None
            update = recalibration.conclude(self.batches, self._peers.total, labels)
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
        self._describe(update.report, list(update.statistics), self._is_one_by_one(sample))

    def _is_one_by_one(self, sample: Sequence[Numbered]) -> bool:
        inputs = (tensors_in(needed_by(self._runner.call, batch)) for _, batch in sample)
        sizes = {one.shape[:1] for own in inputs for one in own}
        return set().union(*self._peers.gather(sizes)) == {(1,)}

    def _measure(
        self,
        recalibration: Recalibration | None,
        scorer: Scorer | None,
        batches: Iterable[Numbered],
        progress: Progress,
    ) -> list[Numbered]:
        """Read the batches once, for both. Returns the first few."""
        sample = []
        with recalibration.measuring() if recalibration else contextlib.nullcontext() as collector:
            for number, batch in batches:
                if collector and number < SAMPLE_BATCHES:
                    sample.append((number, copied(batch, HOST)))
                if scorer:
                    with self._running(number):
                        scorer.add(batch)
                if recalibration and collector:
                    recalibration.mixing.see(batch)
                    with self._running(number), lengths_on_host(self._model, self._device):
                        placed = moved(needed_by(self._runner.call, batch), self._device)
                        with collector:
                            self._runner.call(self._model, placed)
                self.batches += 1
                progress.advance(1)
        return sample

    def _outputs(self, sample: Sequence[Numbered]) -> Iterator[tuple[Any, Any]]:
        """Each batch's output, with the batch."""
        for number, batch in sample:
            with self._running(number), prepared(self._runner, is_exact=False):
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

    @contextlib.contextmanager
    def _running(self, number: int) -> Iterator[None]:
        self._peers.watch()
        reseed(self._job.seed, "forward", number, cuda=self._device.type == "cuda")
        try:
            yield
        except (Exception, SystemExit) as error:
            raise_unless_the_models_fault(error)
            raise CheckpointError(
                f"the model failed on batch {number}: {describe(error)}",
                code="batch-failed",
                hint=phrase(
                    "see how that batch differs; {} stops before it", option("batches", str(number))
                )
                if number
                else phrase(
                    "the pass needs batch statistics, and {} training mode too",
                    option("bn_method", "torch"),
                ),
            ) from error

    def _describe(self, report: BatchNormReport, order: Sequence[str], is_one_by_one: bool) -> None:
        self.report = report
        if not report.updated:
            self.check = Check("batchnorm", "skipped", "no batch reached a layer that can change")
            return
        detail = (
            f"recomputed {counted(len(report.updated), 'layer')} from "
            f"{counted(report.batches, 'batch', 'batches')} ({report.method})"
        )
        self.check = Check("batchnorm", "passed", detail)
        self.notes += staleness_notes(report, order, is_one_by_one=is_one_by_one)


def _changes(before: Tensor, after: Tensor, truth: Tensor | None) -> Predictions:
    total, changed = before.numel(), int((before != after).sum())
    if truth is None:
        return Predictions(total, changed)
    counts = (truth >= 0, before == truth, after == truth)
    return Predictions(total, changed, *(int(count.sum()) for count in counts))


def _has_targets(batch: Any) -> bool:
    if isinstance(batch, Mapping):
        return "labels" in batch or "label" in batch
    return isinstance(batch, tuple | list) and len(batch) > 1


_NO_LAYERS = "the model has no BatchNorm, so there is nothing to update"
