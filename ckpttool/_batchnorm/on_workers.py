"""Recomputing statistics from data that the workers share."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from ckpttool._base.notes import Note, refuse_unless_allowed
from ckpttool._base.spec import Spec
from ckpttool._batchnorm.collector import Collector
from ckpttool._batchnorm.recalibration import Recalibration
from ckpttool._run.inputs.batches import copied, lengths_on_host, needed_by, tensors_in
from ckpttool._run.passes.worker import Worker


class StatisticsPass(Recalibration):
    """One worker's part in one pass. `feed` it each batch inside `measuring`."""

    def __init__(self, worker: Worker, model: nn.Module) -> None:
        super().__init__(model, worker.job.method)
        self._worker = worker
        self._sizes: set[tuple[int, ...]] = set()
        self.batches = 0

    def feed(self, collector: Collector, number: int, batch: Any) -> None:
        worker = self._worker
        self.mixing.see(batch)
        inputs = needed_by(worker.call, batch)
        self._sizes.update(tuple(one.shape[:1]) for one in tensors_in(inputs))
        with worker.running(number), lengths_on_host(self._model, worker.device):
            placed = copied(inputs, worker.device)  # the data may be read again
            with collector:
                worker.call(self._model, placed)
        self.batches += 1

    def distortions(self) -> list[Note]:
        """Flag samples that came one by one: each is normalized alone, which moves later layers."""
        is_one_by_one = set().union(*self._worker.peers.gather(self._sizes)) == {(1,)}
        doubt = "each batch has one sample, which distorts new statistics unless it was trained so"
        advice = "give batches of about the training size; a DataLoader's default size is 1"
        return [Note("single-samples", doubt, advice)] * (is_one_by_one and len(self.layers) > 1)


def renew(worker: Worker, model: nn.Module, data: Spec, allowed: Iterable[str]) -> dict[str, Any]:
    """Put new statistics into the model, and return them by key."""
    measured, shard = StatisticsPass(worker, model), worker.shard(data)
    with measured.measuring() as collector:
        for number, batch in worker.batches(shard):
            measured.feed(collector, number, batch)
    worker.check_sequence(shard)
    refuse_unless_allowed(measured.distortions(), list(allowed))
    update = measured.conclude(measured.batches, worker.peers.total)
    measured.apply(update)
    return measured.by_key(update)
