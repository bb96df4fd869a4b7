"""The `validate` command."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.keys import join, leaf, parent
from ckpttool._base.notes import Note
from ckpttool._base.progress import Progress
from ckpttool._base.text import counted
from ckpttool._conventions import norms
from ckpttool._diff.changes import Findings
from ckpttool._diff.result import MismatchError
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.output import Destination, Output, check_destination
from ckpttool._ops.load_into import Loaded, load_checkpoint
from ckpttool._ops.pipeline import open_source
from ckpttool._ops.writing import write
from ckpttool._tensor.dtypes import INT64
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.storage import MemoryStorage
from ckpttool._validate.job import Device, Job
from ckpttool._validate.results import Check, Validation
from ckpttool._validate.workers.dispatch import dispatch
from ckpttool._validate.workers.launch import cleaning_up
from ckpttool._weights.rules import KeyRules
from ckpttool._weights.steps.values import ReplaceBuffers

if TYPE_CHECKING:
    from torch import nn

    from ckpttool._validate.workers.group import WorkerGroup


@dataclass(frozen=True, slots=True, kw_only=True)
class Validated:
    validation: Validation
    findings: Findings | None  # the file against the model
    notes: Sequence[Note]  # on loading and writing; the validation has its own
    output: Output | None
    keys: int  # in the output


def validate(
    path: str,
    rules: KeyRules,
    job: Job,
    destination: Destination | None,
    *,
    device: str,
    gpus: int | None,
    progress: Progress,
) -> Validated:
    """Run the job's checks on the chosen devices, and gather the notes of all of them."""

    def precheck() -> None:
        with open_source(path, rules) as checkpoint:
            if destination:
                check_destination(destination, [checkpoint])

    task = functools.partial(_work, path, rules, job, destination)
    done, notes = dispatch(task, precheck=precheck, device=device, gpus=gpus, progress=progress)
    notes = [*notes, *done.validation.notes]
    if done.validation.batchnorm:  # the data has settled what the file could not show
        known = [note for note in done.notes if note.code != "bn-unknown"]
        done = dataclasses.replace(done, notes=known)
    if done.output:  # what was wrong with the statistics has just been mended
        done, notes = dataclasses.replace(done, notes=_mended(done.notes)), _mended(notes)
    return dataclasses.replace(done, validation=dataclasses.replace(done.validation, notes=notes))


def _mended(notes: Sequence[Note]) -> list[Note]:
    stale = ("stale-statistics", "bn-never-updated")
    return [
        Note(note.code, note.message, level="info") if note.code in stale else note
        for note in notes
    ]


def _work(
    path: str,
    rules: KeyRules,
    job: Job,
    destination: Destination | None,
    device: Device,
    peers: "WorkerGroup",
    progress: Progress,
) -> Validated:
    """One worker's part. Each opens the file itself, since under torchrun no parent does."""
    from ckpttool._validate.examination import Examination, explaining_failures

    with open_source(path, rules) as checkpoint:
        with explaining_failures(job, device):
            examination = Examination(job, device, peers)
            check, loaded, findings = _load(examination.model, checkpoint, rules)
            validation, buffers = examination.run(check, loaded and loaded.plan.weights, progress)
        notes, output, keys = [*findings.notes] if findings else [], None, 0
        if destination and loaded and validation.ok and buffers:
            if peers.rank == 0:
                state = loaded.plan.then([_new_buffers(loaded, buffers)]).weights
                with cleaning_up():
                    output, more = write(state, destination, [checkpoint], progress)
                notes, keys = notes + more, len(state.entries)
                with contextlib.suppress(CheckpointError):  # the file is there, and it stands
                    peers.gather(None)
            else:
                peers.gather(None)  # so as to fail if the writing does
        elif destination:
            why = "no BatchNorm layer was updated" if validation.ok else "a check failed"
            notes.append(Note("not-written", f"nothing was written, since {why}"))
    return Validated(
        validation=validation, findings=findings, notes=notes, output=output, keys=keys
    )


def _load(
    model: "nn.Module", checkpoint: Checkpoint, rules: KeyRules
) -> tuple[Check, Loaded | None, Findings | None]:
    """Load as `load_into` does, and say how that went."""
    try:
        loaded = load_checkpoint(model, checkpoint, rules)
    except MismatchError as error:
        return _does_not_fit(error.diff._findings), None, error.diff._findings
    except CheckpointError as error:
        if error.code not in ("overflow", "partly-loaded"):  # those are verdicts on the fit
            raise
        return Check("load", "failed", error.args[0]), None, None
    detail = f"{counted(len(loaded.plan.weights.entries), 'key')}, strictly"
    if untouched := len(loaded.target.excluded) - len(loaded.target.followers):
        detail += f"; {untouched:,} excluded keep their initial values"
    return Check("load", "passed", detail), loaded, loaded.findings


def _does_not_fit(diff: Findings) -> Check:
    first, *others = (change for change in diff.changes if change.kind != "dtype")
    if first.kind == "value":  # a tie, a hook or a layout: only its cause can say which
        detail = next(cause.message for cause in diff.causes if first.key in cause.keys)
    else:
        verb = "has another shape" if first.kind == "shape" else f"is {first.kind}"
        detail = f"{first.key} {verb}"
    if others:
        detail += f" (the first of {len(others) + 1:,} keys that do not fit)"
    return Check("load", "failed", detail, parent(first.key))


def _new_buffers(loaded: Loaded, buffers: Mapping[str, Any]) -> ReplaceBuffers:
    """The step that puts these float64 arrays, rounded to the file's dtypes, in their places."""
    import numpy as np

    from ckpttool._tensor.blocks import numbers

    entries, excluded, new_values = loaded.plan.weights.entries, set(loaded.target.excluded), {}
    records: dict[int, LazyTensor] = {}  # a layer under two names stays one
    for key, values in buffers.items():
        old, is_counter = entries.get(key), leaf(key) == norms.COUNTER
        if key in excluded:
            # Statistics alone are excluded to load a GroupNorm's weights; now they exist.
            weight = entries.get(join(parent(key), "weight"))
            if not isinstance(weight, LazyTensor):
                continue
            old = LazyTensor.dense(
                INT64 if is_counter else weight.dtype, values.shape, weight.storage
            )
        if not isinstance(old, LazyTensor) or old.numel != values.size:
            if is_counter:
                continue
            raise CheckpointError(
                f"the file has no plain tensor {key} for the new statistics to replace",
                code="unsupported-model",
                hint="the model's loading code converts it; save the model again, and update that",
            )
        if id(values) not in records:
            new = numbers.rounded(values.reshape(-1), old.dtype)
            if not np.isfinite(numbers.values(new, old.dtype)).all():
                raise CheckpointError(
                    f"the new {key} reaches {abs(values).max():.6g}, "
                    f"which overflows the file's {old.dtype.name}",
                    code="overflow",
                    hint="widen the file first, with `ckpttool convert --dtype float32`",
                )
            storage = MemoryStorage(new.tobytes())
            records[id(values)] = LazyTensor.dense(old.dtype, old.shape, storage)
        new_values[key] = records[id(values)]
    return ReplaceBuffers(new_values)
