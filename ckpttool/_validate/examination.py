"""What one worker does on its device, and how the workers' findings become one result."""

import contextlib
import dataclasses
import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ckpttool._base.hints import phrase
from ckpttool._base.notes import Note
from ckpttool._base.progress import Progress
from ckpttool._run.inputs.batches import HOST, copied, no_batches
from ckpttool._run.inputs.made_up import random_batch
from ckpttool._run.inputs.sharding import Numbered, reseed
from ckpttool._run.job import Device, Job
from ckpttool._run.passes.runner import Runner
from ckpttool._run.passes.worker import Worker, opened_device
from ckpttool._run.unsaved import unsaved_note
from ckpttool._run.workers.group import WorkerGroup
from ckpttool._torch.loading import copy_into
from ckpttool._torch.model_copy import apart_from
from ckpttool._validate.checks import agreement, memory
from ckpttool._validate.checks.agreement import CpuPass
from ckpttool._validate.checks.data_pass import DataPass
from ckpttool._validate.checks.soundness import (
    ForwardPass,
    check_finite,
    check_recomputed,
    check_response,
    check_saved,
    check_variances,
    check_weights,
    infinite_by_design,
    reset_broken_statistics,
    trace,
)
from ckpttool._validate.data_parallel import fence
from ckpttool._validate.results import Check, DeviceUse, Validation
from ckpttool._weights.state_dict import StateDict


class Examined(NamedTuple):
    validation: Validation  # the same in every worker
    buffers: dict[str, Any]  # the new BatchNorm buffers by key, as numpy arrays


class Examination:
    """One worker's part. For each file, load it into the `model`, and `run` in every worker."""

    def __init__(self, job: Job, device: Device, peers: WorkerGroup) -> None:
        self._job, self._device, self._peers = job, device, peers
        self._worker = Worker(job, opened_device(device), peers)
        self._target, self._call = self._worker.device, self._worker.call
        self._forget()
        self.build = self._worker.build
        self.model = self.build()
        self._masks = infinite_by_design(self.model)

    def _forget(self) -> None:
        self._checks: list[Check] = []
        self._notes: list[Note] = []
        self._found: dict[str, Any] = {}  # further fields of the Validation
        self._batches = 0
        self._state: StateDict | None = None

    def run(
        self, load: Check, state: StateDict | None, progress: Progress, *, is_last: bool
    ) -> Examined:
        """Make the checks. `load` says how loading `state` into the model went."""
        job, peers, model, masks = self._job, self._peers, self.model, self._masks
        if is_last:
            del self.model  # so that it can be freed before the probe
        self._forget()
        self._state = state
        if not self._agree([load]):
            later = ["finite", "variances", "forward", "agreement", "response", "batchnorm"]
            later += ["accuracy"] * (job.min_accuracy is not None)
            later += ["score"] * bool(job.metric.name)
            later += ["data-parallel"] * job.data_parallel + ["memory"] * job.memory
            self._checks += [Check(name, "skipped", "the weights did not load") for name in later]
            return Examined(self._result(), {})
        broken = reset_broken_statistics(model) if job.must_update else []
        sound = self._agree([check_finite(model, masks), check_variances(model)])

        shard = job.data and self._worker.shard(job.data)
        batches = self._worker.batches(shard) if shard else iter(self._made_up(model))
        first = list(itertools.islice(batches, 1))
        if shard and peers.rank == 0 and not first:
            raise no_batches()
        runner = Runner(model.to(self._target), self._call, as_in_use=True, device=self._target)
        sound &= self._agree(self._forward_checks(runner, first), by_device=True)
        response, place = self._signs_of_life(runner, first if sound else [])

        data_pass = DataPass(self._worker, runner, was_reset=bool(broken))
        if shard and sound:
            data_pass.run(itertools.chain(_cloned(first), batches), shard, progress)
        else:
            data_pass.skip("an earlier check failed" if shard else None)
        if response.status == "failed" and job.must_update and data_pass.buffers:
            self._checks[place] = self._response(runner, first)  # stale statistics can do that
        self._checks += [*data_pass.checks, *check_recomputed(broken, data_pass.buffers)]
        self._notes += data_pass.notes
        self._found.update(
            batchnorm=data_pass.report,
            predictions=data_pass.predictions,
            accuracy=data_pass.accuracy,
            score=data_pass.score,
        )
        self._batches = data_pass.batches
        buffers = data_pass.buffers

        if peers.rank == 0:
            if job.memory:
                self._measure_memory(model, first)
            del (
                model,
                runner,
                data_pass,
            )  # the probe needs room for three more copies of the weights
            if job.data_parallel:
                self._probe(first)
        return Examined(self._result(), buffers)

    def _second_model(self, first: nn.Module | None = None) -> nn.Module:
        """A new one on the CPU. A model that has run may hold cached tensors that never move."""
        model = self.build() if first is None else apart_from(first, self.build())
        if self._state is not None:
            copy_into(model, self._state)
        return model.cpu()

    def _made_up(self, model: nn.Module, *, uniform: bool = False) -> list[Numbered]:
        if not self._job.inputs:
            return []
        reseed(self._job.seed, "input")
        return [(0, random_batch(self._job.inputs, [model], self._call, uniform=uniform))]

    def _forward_checks(self, runner: Runner, first: list[Numbered]) -> list[Check]:
        """The forward and agreement checks. `first` is replaced if other noise suits the model."""

        def traced(number: int, batch: Any) -> ForwardPass:
            self._worker.reseed("forward", number)
            return trace(runner, batch)

        model = runner.model
        why = "no batch was left for this worker" if self._job.data else _NO_INPUT
        found = traced(*first[0]) if first else ForwardPass(check=Check("forward", "skipped", why))
        # Image models may take logarithms or roots of pixels, which are never negative.
        uniform = self._made_up(model, uniform=True) if found.overflowed else []
        if uniform and (again := traced(*uniform[0])).check.status == "passed":
            found, first[:] = again, uniform
            message = "normal noise gave NaN or infinity, so the input is uniform from 0 to 1"
            self._notes.append(Note("uniform-input", message))
        reference = self._reference(model, first if found.check.status == "passed" else [])
        if not first:
            return [found.check, Check("agreement", "skipped", why)]
        if self._target == HOST:
            return [found.check, Check("agreement", "skipped", "it compares GPUs with the CPU")]
        if found.check.status != "passed":
            return [found.check, Check("agreement", "skipped", "the forward pass failed")]
        return [found.check, agreement.check_against(reference, model, self._call, self._target)]

    def _signs_of_life(self, runner: Runner, first: Sequence[Numbered]) -> tuple[Check, int]:
        """The first worker checks for all. Returns the `response` check, and its place."""
        checks, unsaved = [], None
        if self._peers.rank == 0 and self._state is not None:  # as built, it may be all of these
            batch = first[0][1] if first else None
            unsaved = unsaved_note(self._job.model, self._job.seed, self._repeatable(runner), batch)
            checks = [
                *check_weights(runner.model),
                *check_saved(unsaved, self._job.model),
            ]
        self._notes += filter(None, [unsaved])
        self._checks += [*self._peers.gather(checks)[0], response := self._response(runner, first)]
        return response, len(self._checks) - 1

    def _repeatable(self, runner: Runner) -> Runner:
        return Runner(runner.model, self._call, seed=self._job.seed)

    def _response(self, runner: Runner, first: Sequence[Numbered]) -> Check:
        has_input = self._job.data or self._job.inputs
        check = Check("response", "skipped", "an earlier check failed" if has_input else _NO_INPUT)
        if self._state is None:
            check = Check("response", "skipped", "a model as built may start at zero")
        elif first and self._peers.rank == 0:
            check = check_response(self._repeatable(runner), first[0][1])
        return self._peers.gather(check)[0]

    def _reference(self, model: nn.Module, first: Sequence[Numbered]) -> CpuPass | Check:
        """The CPU's pass. Rank 0 makes it, if any worker has a GPU, and every worker gets it."""
        reference: CpuPass | Check = Check(
            "agreement", "skipped", phrase("{no_agreement} was given")
        )
        if not self._job.agreement or not any(self._peers.gather(self._target != HOST)):
            return reference
        if self._peers.rank == 0 and not first:
            reference = Check("agreement", "skipped", "the first worker's forward pass failed")
        elif self._peers.rank == 0:
            reseed(self._job.seed, "forward", first[0][0])
            reference = agreement.reference_of(self._second_model(model), first[0][1], self._call)
        return self._peers.gather(reference if self._peers.rank == 0 else None)[0] or reference

    def _measure_memory(self, model: nn.Module, first: Sequence[Numbered]) -> None:
        self._worker.reseed("memory")
        check, found = memory.measure(model, first[0][1], self._call, self._target)
        self._checks.append(check)
        self._found["activations"] = found

    def _probe(self, first: Sequence[Numbered]) -> None:
        model = self._second_model()
        check, hazards, notes = fence.probe_if_possible(
            model, first[0][1], self._call, self._job.seed
        )
        self._checks.append(check)
        self._notes += notes
        self._found["hazards"] = hazards

    def _agree(self, checks: Sequence[Check], *, by_device: bool = False) -> bool:
        """Record every worker's outcome of these checks, and say whether none failed."""
        everyone = self._peers.gather((self._device.label, checks))
        for position in range(len(checks)):
            outcomes = [(label, own[position]) for label, own in everyone]
            alike = len({check for _, check in outcomes}) == 1
            if alike and not (by_device and outcomes[0][1].status != "skipped"):
                self._checks.append(outcomes[0][1])
            else:
                labelled = (dataclasses.replace(check, device=label) for label, check in outcomes)
                self._checks += dict.fromkeys(labelled)
        return all(check.status != "failed" for _, own in everyone for check in own)

    def _result(self) -> Validation:
        use = DeviceUse(
            device=self._device.label,
            name=self._device.name,
            batches=self._batches,
            peak_bytes=_peak_bytes(self._target),
        )
        own = Validation(checks=self._checks, notes=self._notes, **self._found)
        everyone = self._peers.gather((use, own if self._peers.rank == 0 else None))
        return dataclasses.replace(everyone[0][1] or own, devices=[use for use, _ in everyone])


_NO_INPUT = phrase("it needs {data} or {input_shape}")


def _cloned(batches: Iterable[Numbered]) -> Iterator[Numbered]:
    """The first batch is used again later, and a model may overwrite its input."""
    return ((number, copied(batch, HOST)) for number, batch in batches)


def _peak_bytes(device: torch.device) -> int | None:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return None
    # Linux's ru_maxrss starts at that of the parent process, so its own count goes first.
    with contextlib.suppress(OSError):
        if found := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
            return int(found[1]) * 1024
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
