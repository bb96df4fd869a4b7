"""What the `compare` and `port` commands share: two models on one device, and their input."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.hints import phrase
from ckpttool._base.notes import Note
from ckpttool._base.spec import Spec
from ckpttool._run.inputs.batches import HOST, Forward, default_forward, no_batches
from ckpttool._run.inputs.made_up import random_batch
from ckpttool._run.inputs.sharding import Shard, reseed
from ckpttool._run.job import Job
from ckpttool._run.metrics.metric import Metric
from ckpttool._run.metrics.score import TwoScores
from ckpttool._run.onnx.inputs import as_options
from ckpttool._run.onnx.model import OnnxModel, OnnxRunner, only_for_torch
from ckpttool._run.passes.failures import explaining_failures, input_hint
from ckpttool._run.passes.runner import Runner, prepared, runnable
from ckpttool._run.passes.worker import Worker
from ckpttool._run.unsaved import unsaved_note
from ckpttool._run.verdict.outputs import has_nan, outputs_of
from ckpttool._run.workers import devices
from ckpttool._run.workers.group import WorkerGroup
from ckpttool._torch.loading import check_model
from ckpttool._torch.materializing import usable_device
from ckpttool._torch.model_copy import apart_from
from ckpttool._torch.usercode import specs
from ckpttool._torch.usercode.specs import build_model


class TwoModels(NamedTuple):
    """Two built models and their device. `job` has the input, and the first model's SPEC."""

    job: Job
    other: Spec
    device: torch.device
    models: tuple[nn.Module, nn.Module]
    notes: list[Note]

    def runners(self, *names: str) -> list[Runner]:
        """Move the models to the device. Load their weights first."""
        call = specs.resolve(self.job.forward) if self.job.forward else default_forward
        call = only_for_torch(call) if self.job.forward and self._graphs else call
        found = []
        for model, name in zip(self.models, names, strict=True):
            kind = OnnxRunner if isinstance(model, OnnxModel) else Runner
            own = runnable(model, name).to(self.device)
            found.append(kind(own, call, name, _failure, seed=self.job.seed))
        return found

    @property
    def _graphs(self) -> list[OnnxModel]:
        return [model for model in self.models if isinstance(model, OnnxModel)]

    def batches(self, runners: Sequence[Runner]) -> tuple[Any, Any]:
        """The input, and another one or None."""
        found = self._batches(runners)
        for own, other in (runners, runners[::-1]):
            if isinstance(own.model, OnnxModel):
                with prepared(other):
                    own.model.answer_like(outputs_of(other.run(found[0])))
        return found

    def _batches(self, runners: Sequence[Runner]) -> tuple[Any, Any]:
        if self.job.data:
            read = [batch for _, batch in itertools.islice(Shard(self.job, self.job.data, 0, 1), 2)]
            if not read:
                raise no_batches()
            return read[0], read[1] if read[1:] else None
        first = runners[0]
        made = self._made_up(first.call, uniform=False)
        with prepared(first):
            if not has_nan(outputs_of(first.run(made[0]))):
                return made
            # Image models may take logarithms or roots of pixels, which are never negative.
            uniform = self._made_up(first.call, uniform=True)
            if has_nan(outputs_of(first.run(uniform[0]))):
                return made
        message = "normal noise gave NaN or infinity, so the input is uniform from 0 to 1"
        self.notes.append(Note("uniform-input", message))
        return uniform

    def unsaved(self, runners: Sequence[Runner], batch: Any) -> list[Note]:
        """Return a note for each model that holds random values which no checkpoint saves."""
        built = zip((self.job.model, self.other), runners, strict=True)
        own = [*built][: 1 if self.other is self.job.model else 2]
        own = [pair for pair in own if not isinstance(pair[1].model, OnnxModel)]
        notes = (unsaved_note(spec, self.job.seed, runner, batch) for spec, runner in own)
        return [note for note in notes if note]

    def scores(self, runners: Sequence[Runner]) -> TwoScores:
        """Both models' scores on all of the data."""
        assert self.job.data
        worker, metric = Worker(self.job, self.device, WorkerGroup()), Metric(self.job.metric)
        ours, theirs = (worker.score(runner, self.job.data, metric) for runner in runners)
        self.notes.extend(metric.notes)
        return ours.against(theirs, metric.scale)

    def _made_up(self, call: Forward, *, uniform: bool) -> tuple[Any, Any]:
        reseed(self.job.seed, "input")
        first, second = (
            random_batch(self.job.inputs, self.models, call, uniform=uniform) for _ in range(2)
        )
        return first, second


@contextlib.contextmanager
def two_models(
    job: Job, other: Spec, device: str, *, is_given: bool = False
) -> Iterator[TwoModels]:
    """Build both models. Keys that are left out have equal values, if the models are alike.

    Unless the input `is_given` in another way, an ONNX file completes the job's shapes.
    """
    has_graph = any(isinstance(spec.live, OnnxModel) for spec in (job.model, other))
    if has_graph and device not in ("auto", "cpu"):
        raise bad_argument(phrase("an ONNX file is run on the CPU, so leave {device} out"))
    chosen, notes = devices.choose("cpu" if has_graph else device, None)
    if len(chosen) > 1:
        raise bad_argument(phrase("{device} takes one device here"), "give auto, cpu or cuda:N")
    where = usable_device(chosen[0].label) if chosen[0].uuid else HOST
    for spec in (*job.specs, other):
        specs.resolve(spec)  # a misspelt name should not wait for the weights
    with explaining_failures(job, chosen[0]), contextlib.ExitStack() as stack:
        if where != HOST:
            stack.enter_context(torch.cuda.device(where))
        built = []
        for spec in (job.model, other):
            reseed(job.seed, "model", cuda=where != HOST)
            built.append(spec.live if isinstance(spec.live, OnnxModel) else build_model(spec))
            check_model(built[-1])
        models, notes = (built[0], apart_from(*built)), list(notes)
        if has_graph and not (job.data or is_given):
            graph, partner = models if isinstance(models[0], OnnxModel) else models[::-1]
            assert isinstance(graph, OnnxModel)
            inputs = graph.inputs.shapes(job.inputs, partner)
            message = phrase("the input is as the graph declares it: {}", as_options(inputs))
            notes += [Note("graph-input", message)] * (not job.inputs)
            job = replace(job, inputs=inputs)
        yield TwoModels(job, other, where, models, notes)


def _failure(name: str, batch: Any, error: BaseException) -> CheckpointError:
    message = f"{name} failed on the input: {specs.describe(error)}"
    return CheckpointError(message, code="model-failed", hint=input_hint(batch))
