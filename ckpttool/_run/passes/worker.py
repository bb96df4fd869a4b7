"""One worker's means to build the model, and to run it over its share of the data."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import option, phrase
from ckpttool._base.spec import Spec
from ckpttool._run.inputs.batches import HOST, Forward, default_forward, mapped, no_batches
from ckpttool._run.inputs.sharding import Numbered, Shard, reseed
from ckpttool._run.job import Device, Job
from ckpttool._run.metrics.meters import Measured
from ckpttool._run.metrics.metric import Metric
from ckpttool._run.passes.failures import is_out_of_memory, raise_unless_the_models_fault
from ckpttool._run.passes.runner import Runner, prepared
from ckpttool._run.scores import labels_in
from ckpttool._run.workers.group import WorkerGroup
from ckpttool._torch.usercode import specs


class Worker:
    """A job, the device on which this worker does it, and the group that shares it."""

    def __init__(
        self, job: Job, device: torch.device, peers: WorkerGroup, *, keeps_data: bool = False
    ) -> None:
        """If it `keeps_data`, a loader serves for many passes, and is not made again for each."""
        self.job, self.device, self.peers = job, device, peers
        self._keeps_data = keeps_data
        for spec in job.specs[1:]:
            specs.resolve(spec)  # a misspelt name should not wait for the weights
        self.call: Forward = specs.resolve(job.forward) if job.forward else default_forward
        self._shards: dict[str, Shard] = {}

    def reseed(self, step: str, number: int = 0) -> None:
        reseed(self.job.seed, step, number, cuda=self.device.type == "cuda")

    def build(self) -> nn.Module:
        """A new model. Its initial values are alike in every worker, for keys that are excluded."""
        self.reseed("model")
        model = specs.build_model(self.job.model)
        if self.job.model.originals:  # a copy may hold what its eval() made of the old weights
            model.train()
        return in_dtype(model, self.job.dtype)

    def shard(self, spec: Spec) -> Shard:
        """This worker's batches, for one more pass."""
        peers = self.peers
        shard = self._shards.get(spec.name) or Shard(self.job, spec, peers.rank, peers.size)
        if self._keeps_data and not shard.is_single_use:
            self._shards[spec.name] = shard
        return shard

    def batches(self, shard: Shard) -> Iterator[Numbered]:
        """The shard's batches, with their inputs in the dtype that the model was cast to."""
        return ((number, self._cast(batch)) for number, batch in shard)

    def _cast(self, batch: Any) -> Any:
        if not self.job.dtype:
            return batch
        is_named = isinstance(batch, Mapping) or self.call is default_forward
        labels = set(map(id, labels_in(batch).values() if is_named else ()))

        def cast(one: Tensor) -> Tensor:
            is_input = one.is_floating_point() and id(one) not in labels
            return one.to(getattr(torch, str(self.job.dtype))) if is_input else one

        return mapped(batch, cast)

    def check_sequence(self, shard: Shard) -> None:
        """Refuse data that was empty, or not the same in every worker, once it has been read."""
        fingerprints = self.peers.gather(shard.fingerprint)
        if not any(length for length, _ in fingerprints):
            raise no_batches(shard.label)
        if len(set(fingerprints)) > 1:
            raise CheckpointError(
                phrase("the workers did not get the same sequence of batches from {}", shard.label),
                code="bad-data",
                hint=phrase(
                    "return all of the data in every worker, with no sampler that goes by rank, "
                    "and shuffle with the global generators, which {seed} fixes"
                ),
            )

    @contextlib.contextmanager
    def running(self, number: int) -> Iterator[None]:
        """Seed a forward pass by its batch's number, and say which batch the model fails on."""
        self.peers.watch()
        self.reseed("forward", number)
        try:
            yield
        except (Exception, SystemExit) as error:
            raise_unless_the_models_fault(error)
            stopping = option("batches", str(number))
            raise CheckpointError(
                f"the model failed on batch {number}: {specs.describe(error)}",
                code="batch-failed",
                hint=phrase("see how that batch differs; {} stops before it", stopping)
                if number
                else phrase(
                    "check the batch's shapes and dtypes, or say how to call the model with "
                    "{forward}{}",
                    phrase("; {} runs it in training mode", option("bn_method", "torch"))
                    * (self.job.method == "torch"),
                ),
            ) from error

    def score(self, runner: Runner, data: Spec, metric: Metric) -> Measured:
        """The model's score on all workers' batches of the data."""
        shard = self.shard(data)
        with prepared(runner, is_exact=False):
            metric.begin()
            for number, batch in self.batches(shard):
                with self.running(number):
                    output = runner.run(batch, is_repeat=True)
                metric.add(number, output, batch)
        self.check_sequence(shard)
        return metric.conclude(self.peers.gather)


def in_dtype(model: nn.Module, dtype: str | None) -> nn.Module:
    """Cast the floating tensors as `half()` does, which leaves complex ones alone."""
    if dtype:
        to = getattr(torch, dtype)
        model._apply(lambda one: one.to(to) if one.is_floating_point() else one)  # lazy ones too
    return model


def opened_device(device: Device) -> torch.device:
    if device.uuid is None:
        return HOST
    try:
        torch.zeros(1, device=device.inside)
    except (RuntimeError, AssertionError) as error:
        if is_out_of_memory(error):
            raise
        raise CheckpointError(
            f"torch cannot use {device.label}: {specs.describe(error)}",
            code="no-gpu",
            hint=phrase("choose another card with {device}, or use {}", option("device", "cpu")),
        ) from None
    return torch.device(device.inside)
