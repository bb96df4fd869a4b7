"""The `validate` command."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from ckpttool._base import urls
from ckpttool._base.errors import CheckpointError
from ckpttool._base.keys import parent
from ckpttool._base.notes import Note
from ckpttool._base.progress import Progress
from ckpttool._base.text import counted
from ckpttool._diff.changes import Findings
from ckpttool._diff.result import MismatchError
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.output import Destination, Output, check_apart, check_destination
from ckpttool._ops.load_into import Loaded, load_checkpoint
from ckpttool._ops.pipeline import open_source
from ckpttool._ops.running.new_statistics import new_buffers
from ckpttool._ops.writing import write
from ckpttool._run.job import Device, Job
from ckpttool._run.workers.dispatch import dispatch
from ckpttool._run.workers.launch import cleaning_up
from ckpttool._validate.results import Check, Validation
from ckpttool._weights.rules import KeyRules

if TYPE_CHECKING:
    from torch import nn

    from ckpttool._run.workers.group import WorkerGroup
    from ckpttool._validate.examination import Examination


_AS_BUILT = Check("load", "skipped", "no file was given, so the model is as built")
_STALE = ("stale-statistics", "bn-never-updated")


class Subject(NamedTuple):
    """One set of weights to check."""

    path: str | None  # None is the model as it is built
    destination: Destination | None = None  # for the weights with new statistics


@dataclass(frozen=True, slots=True, kw_only=True)
class Validated:
    path: str | None
    validation: Validation
    findings: Findings | None  # the file against the model
    notes: Sequence[Note]  # on loading and writing; the validation has its own
    output: Output | None = None
    keys: int = 0  # in the output


class Request(NamedTuple):
    subjects: Sequence[Subject]
    rules: KeyRules
    job: Job
    is_strict: bool = False  # whether a warning fails


def validate(
    request: Request, *, device: str, gpus: int | None, progress: Progress
) -> list[Validated]:
    """Run the job's checks on the chosen devices, for each subject in turn."""
    check_apart(output for _, output in request.subjects if output)

    def precheck() -> None:
        if all(path and urls.is_url(path) and not output for path, output in request.subjects):
            return  # it may mean a whole download, which each worker then repeats
        with contextlib.ExitStack() as stack:
            inputs = [one for one in _open_all(request, stack) if isinstance(one, Checkpoint)]
            for _, destination in request.subjects:
                if destination:
                    check_destination(destination, inputs)

    task = functools.partial(_work, request, urls.known())
    results, notes = dispatch(task, precheck=precheck, device=device, gpus=gpus, progress=progress)
    first = results[0]
    found = dataclasses.replace(first.validation, notes=[*notes, *first.validation.notes])
    return [dataclasses.replace(first, validation=found), *results[1:]]


def _open_all(request: Request, stack: contextlib.ExitStack) -> list[Checkpoint | Check]:
    """Each subject's file, or the `load` check that says why there is none."""
    files: list[Checkpoint | Check] = []
    for path, _ in request.subjects:
        try:
            files.append(
                _AS_BUILT if path is None else stack.enter_context(open_source(path, request.rules))
            )
        except CheckpointError as error:
            files.append(_as_a_row(request, error))
    return files


def _as_a_row(request: Request, error: CheckpointError) -> Check:
    """Among several files, a damaged one fails its own row, and the others go on."""
    if len(request.subjects) == 1 or error.code not in ("empty", "truncated", "damaged"):
        raise error
    return Check("load", "failed", error.args[0], hint=error.hint)


def _settled(done: Validated, request: Request, *, is_written: bool) -> Validated:
    """Without the doubts that the run has settled; with the verdict of `is_strict` on the rest."""
    notes, found = done.notes, done.validation
    if found.batchnorm:  # the data has shown what the file could not
        notes = [note for note in notes if note.code != "bn-unknown"]
    if is_written:  # what was wrong with the statistics is mended
        notes, found = _mended(notes), dataclasses.replace(found, notes=_mended(found.notes))
    elif any(note.code == "sorted-batches" for note in found.notes):
        notes = [n.provided("you shuffle the data") if n.code in _STALE else n for n in notes]
    if request.is_strict:
        doubts = (note.code for note in (*notes, *found.notes) if note.level != "info")
        codes = [code for code in dict.fromkeys(doubts) if code != "not-written"]
        check = Check("strict", "passed", "there is no warning")
        if codes:
            check = Check("strict", "failed", f"there are warnings: {', '.join(codes)}")
        found = dataclasses.replace(found, checks=[*found.checks, check])
    return dataclasses.replace(done, notes=notes, validation=found)


def _mended(notes: Sequence[Note]) -> list[Note]:
    return [
        Note(note.code, note.message, level="info") if note.code in _STALE else note
        for note in notes
    ]


def _work(
    request: Request,
    secrets: Mapping[str, str],
    device: Device,
    peers: "WorkerGroup",
    progress: Progress,
) -> list[Validated]:
    """One worker's part. Each opens the files itself, since under torchrun no parent does."""
    from ckpttool._run.passes.failures import explaining_failures
    from ckpttool._run.passes.restoring import buffers_kept
    from ckpttool._validate.examination import Examination

    urls.learn(secrets)
    with contextlib.ExitStack() as closing, explaining_failures(request.job, device):
        files = _open_all(request, closing)  # before the user's code can change the directory
        examination = Examination(request.job, device, peers)
        results: list[Validated] = []
        touched: set[str] = set()
        for subject, file in zip(request.subjects, files, strict=True):
            is_last = len(results) + 1 == len(request.subjects)
            with contextlib.ExitStack() as stack:
                opened = _opened(file, request, examination, touched, stack)
                if not is_last:  # the pass over the data leaves new statistics in the model
                    stack.enter_context(buffers_kept(examination.model))
                check, loaded, findings, _ = opened
                state = loaded and loaded.plan.weights
                found, buffers = examination.run(check, state, progress, is_last=is_last)
                notes = findings.notes if findings else []
                done = Validated(
                    path=subject.path, validation=found, findings=findings, notes=notes
                )
                if subject.destination:
                    done = _written(done, request, subject, opened, buffers, peers, progress)
                results.append(_settled(done, request, is_written=bool(done.output)))
    return results


class _Opened(NamedTuple):
    check: Check
    loaded: Loaded | None = None
    findings: Findings | None = None
    checkpoint: Checkpoint | None = None


def _opened(
    file: Checkpoint | Check,
    request: Request,
    examination: "Examination",
    touched: set[str],
    stack: contextlib.ExitStack,
) -> _Opened:
    """Load a file into the model. `touched` gathers the keys that files have filled."""
    if isinstance(file, Check):
        return _Opened(file)
    try:
        with contextlib.ExitStack() as own:
            own.enter_context(file)  # which names the tensor, if one is damaged
            check, loaded, findings = _load(examination.model, file, request.rules)
            if loaded and not touched.isdisjoint(loaded.target.excluded):  # another file's values
                examination.model = examination.build()
                touched.clear()
                check, loaded, findings = _load(examination.model, file, request.rules)
            stack.push(own.pop_all())
    except CheckpointError as error:
        return _Opened(_as_a_row(request, error))
    touched.update(loaded.plan.weights.entries if loaded else ())
    return _Opened(check, loaded, findings, file)


def _written(
    done: Validated,
    request: Request,
    subject: Subject,
    opened: _Opened,
    buffers: Mapping[str, Any],
    peers: "WorkerGroup",
    progress: Progress,
) -> Validated:
    """Write the weights with their new statistics, unless a check failed or nothing changed."""
    is_sound = _settled(done, request, is_written=True).validation.ok
    loaded, checkpoint, destination = opened.loaded, opened.checkpoint, subject.destination
    if not (loaded and checkpoint and destination and is_sound and buffers):
        why = "no BatchNorm layer was updated" if is_sound else "a check failed"
        note = Note("not-written", f"nothing was written, since {why}")
        return dataclasses.replace(done, notes=[*done.notes, note])
    if peers.rank > 0:
        peers.gather(None)  # so as to fail if the writing does
        return dataclasses.replace(done, output=Output(destination.path, "", 0, True))
    plan = loaded.plan.then([new_buffers(loaded, buffers)])
    with cleaning_up():
        output, more = write(plan, destination, [checkpoint], progress)
    with contextlib.suppress(CheckpointError):  # the file is there, and it stands
        peers.gather(None)
    notes = [*done.notes, *more]
    return dataclasses.replace(done, notes=notes, output=output, keys=len(plan.weights.entries))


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
