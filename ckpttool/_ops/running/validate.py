"""`validate`: reloading weights into the real model, and running it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from ckpttool._base import urls
from ckpttool._base.codes import BROKEN
from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.hints import named, option, phrase
from ckpttool._base.keys import parent
from ckpttool._base.notes import Note, refuse_unless_allowed, withdrawn
from ckpttool._base.progress import Progress, progress_bar
from ckpttool._base.spec import Arguments, Spec
from ckpttool._base.text import counted
from ckpttool._base.values import (
    FilePath,
    at_most_one,
    bad_value,
    is_module,
    is_path,
    need,
    several,
)
from ckpttool._batchnorm.report import method_of
from ckpttool._diff.result import Diff, MismatchError
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.output import Destination, Output, check_apart, check_destination
from ckpttool._ops.load_into import Loaded, load_checkpoint
from ckpttool._ops.operation import key_rules, operation
from ckpttool._ops.pipeline import Source, name_of, open_source
from ckpttool._ops.running.new_statistics import new_buffers
from ckpttool._ops.running.validated import CheckedFile, Validated
from ckpttool._ops.runs.order import guard_of, sources_of
from ckpttool._ops.writing import default_output, destination_of, write, write_in_place
from ckpttool._run.job import Device, Job, job_of, model_dtype, refuse_iterators
from ckpttool._run.metrics.score import MetricChoice
from ckpttool._run.workers.launch import cleaning_up, dispatch
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._validate.results import Check
from ckpttool._weights.resuming.in_place import refuse_changed_keys
from ckpttool._weights.rules import GridSizes, KeyRules, Keys, Repair

if TYPE_CHECKING:
    import torch
    from torch import nn
    from typing_extensions import Unpack

    from ckpttool._run.workers.group import WorkerGroup
    from ckpttool._validate.examination import Examination


_AS_BUILT = Check("load", "skipped", "no file was given, so the model is as built")
_STALE = ("stale-statistics", "bn-never-updated")


class Subject(NamedTuple):
    """One set of weights to check."""

    source: Any  # None is the model as it is built
    destination: Destination | None = None  # for the weights with new statistics


@dataclass(frozen=True, slots=True)
class Request:
    subjects: Sequence[Subject]
    rules: KeyRules
    job: Job
    is_strict: bool = False  # whether a warning fails
    keeps_container: bool = False

    @property
    def live(self) -> str | None:
        """The name of a part that only this process has."""
        if any(source is not None and not is_path(source) for source, _ in self.subjects):
            return "source"
        return self.job.live


@operation()
def validate(
    source: Source | Iterable[Source] | None,
    model: nn.Module | Callable[..., nn.Module] | FilePath,
    *,
    model_arg: Arguments = None,
    auto: bool = False,
    adapt: bool = False,
    grid: GridSizes | None = None,
    data: Any = None,
    data_arg: Arguments = None,
    bn_data: Any = None,
    bn_data_arg: Arguments = None,
    batch_size: int | None = None,
    batches: int | None = None,
    input_shape: Any = None,
    input_dtype: str | torch.dtype | None = None,
    forward: Callable[[Any, Any], Any] | str | None = None,
    dtype: str | torch.dtype | None = None,
    metric: Any = None,
    lower_is_better: bool | None = None,
    min_accuracy: float | None = None,
    strict: bool = False,
    device: str | torch.device | None = None,
    gpus: int | None = None,
    agreement: bool = True,
    update_bn: bool = False,
    output: FilePath | None = None,
    keep_container: bool = False,
    force: bool = False,
    bn_method: str | None = None,
    data_parallel: bool = False,
    memory: bool = False,
    seed: int = 0,
    distributed: bool = False,
    progress: bool = False,
    **keys: Unpack[Keys],
) -> Validated:
    """Load the weights into the real model, strictly, run it, and check what it gives.

    >>> ckpttool.validate("swa.pth", Net(), input_shape=(2, 3, 32, 32)).ok
    True

    The caller's model, environment variables and global random generators are left as they were.

    Args:
        source: A path, a URL, an open binary file or a mapping; or several, or a run's folder; or
            None, to check the model as it is.
        model: A module, which is copied; or its class or SPEC. Several devices need a SPEC.
        model_arg: Keyword arguments for that class or SPEC.
        auto: As for `load_into`, like `adapt` and `grid`.
        data: A DataLoader, a Dataset or any iterable of batches; or what returns one, as a
            function or a SPEC. It gives an accuracy, and new BatchNorm statistics.
        data_arg: Keyword arguments for that function or SPEC.
        bn_data: Likewise, the training data, if the statistics are not to come from `data`.
        bn_data_arg: Keyword arguments for its function or SPEC.
        batch_size: For a bare Dataset. The default is 32.
        batches: The most batches to read.
        input_shape: In place of `data`, the shape of a random input; or several, or a mapping
            from the arguments' names to shapes.
        input_dtype: Its dtype, if it is not the model's.
        forward: ``forward(model, batch)``, for unusual batches.
        dtype: Cast the model and its input to this, as ``model.half()`` does.
        metric: ``"accuracy"``, ``"loss"``, ``metric(output, batch)`` for a batch's mean, or a
            torchmetrics metric.
        lower_is_better: For a metric that measures an error.
        min_accuracy: Fail below this share of right predictions.
        strict: Fail on any warning.
        device: ``"auto"``, which is the default, ``"all"``, or a list such as ``"cuda:5,cuda:6"``.
        gpus: In place of `device`, how many of the GPUs with the most free memory to use.
        agreement: Whether to compare each GPU's output with the CPU's.
        update_bn: Write the weights with the new statistics.
        output: Where to write them. The default is ``NAME.bn.SUFFIX``.
        keep_container: Write the whole file again, with the statistics in place.
        force: Replace the output if it exists.
        bn_method: ``"pooled"`` or ``"torch"``, as for `update_bn`.
        data_parallel: Find what ``nn.DataParallel`` would break or lose.
        memory: Measure the activations that are saved for the backward pass.
        seed: Fixes all randomness.
        distributed: Under torchrun, share the work among the ranks, all of which must call this.
        progress: Show a progress bar.
        **keys: As for `load`.
    """
    rules = key_rules(**keys)._replace(repair=Repair.of(auto, adapt, grid))
    if is_module(source):
        raise bad_argument("validate takes the source first, and then the model")
    sources = sources_of(given := several(source))
    sources = list({one if is_path(one) else id(one): one for one in sources}.values())
    if not (spec := Spec.of("model", model, model_arg)):
        raise bad_argument(phrase("name the model with {model}"))
    scored, training = Spec.of("data", data, data_arg), Spec.of("bn_data", bn_data, bn_data_arg)
    at_most_one(bn_data=training, input_shape=input_shape)
    job = job_of(spec, scored or training, batch_size, input_shape, input_dtype, forward)
    at_most_one(device=device, gpus=gpus)
    need(phrase("{data}: random input never recalibrates"), job.data, update_bn=update_bn)
    need(named("data"), job.data, batches=batches, bn_method=bn_method)
    need(named("data"), scored, min_accuracy=min_accuracy, metric=metric)
    need(named("update_bn"), update_bn, output=output, force=force, keep_container=keep_container)
    has_input = job.data or job.inputs
    need(phrase("{data} or {input_shape}"), has_input, data_parallel=data_parallel, memory=memory)
    need("a file", sources, update_bn=update_bn)
    need(
        "a single file; several are each written beside their input", not sources[1:], output=output
    )
    if not sources and rules != KeyRules():
        raise bad_argument("options that choose or change keys need a file")
    if not sources and source is not None:
        raise bad_argument("no file was given", "check the pattern that lists them")
    is_rescored = update_bn and any(one is not None for one in (min_accuracy, metric, training))
    refuse_iterators(data if sources[1:] or is_rescored else None, bn_data if sources[1:] else None)
    if keep_container:
        refuse_changed_keys(rules)
    if min_accuracy is not None and not 0 <= min_accuracy <= 1:
        raise bad_value("min_accuracy", min_accuracy, "a share from 0 to 1, such as 0.95")
    job = dataclasses.replace(
        job, batches=batches, min_accuracy=min_accuracy, method=method_of(bn_method),
        must_update=update_bn, agreement=agreement, data_parallel=data_parallel, memory=memory,
        seed=seed, bn_data=training if scored else None, dtype=model_dtype(dtype),
        metric=MetricChoice.of(metric, lower_is_better),
    )  # fmt: skip
    guard = guard_of([*given, *sources], job.specs)

    def subject(one: Any) -> Subject:
        if not update_bn:
            return Subject(one)
        path = default_output(one, "bn") if output is None else output
        return Subject(one, destination_of(path, "output", force=force, guard=guard))

    subjects = [*map(subject, sources)] or [Subject(None)]
    request = Request(subjects, rules, job, strict, keep_container)
    with progress_bar(progress) as bar:
        return Validated(_dispatched(request, device, gpus, bar, distributed=distributed))


def _dispatched(
    request: Request, device: Any, gpus: int | None, progress: Progress, *, distributed: bool
) -> list[CheckedFile]:
    """Run the job's checks on the chosen devices, for each subject in turn."""
    check_apart(output for _, output in request.subjects if output)

    def precheck() -> None:
        if all(is_path(one) and urls.is_url(one) and not to for one, to in request.subjects):
            return  # it may mean a whole download, which each worker then repeats
        with contextlib.ExitStack() as stack:
            inputs = [one for one in _open_all(request, stack) if isinstance(one, Checkpoint)]
            for _, destination in request.subjects:
                if destination:
                    check_destination(destination, inputs)

    task = functools.partial(_work, request, urls.known())
    results, notes = dispatch(
        task,
        precheck=precheck,
        device=device,
        gpus=gpus,
        progress=progress,
        joins_torchrun=distributed,
        live=request.live,
    )
    first = results[0]
    found = dataclasses.replace(first.validation, notes=[*notes, *first.validation.notes])
    return [dataclasses.replace(first, validation=found), *results[1:]]


def _open_all(request: Request, stack: contextlib.ExitStack) -> list[Checkpoint | Check]:
    """Open each subject's file, or give the `load` check that says why that failed."""
    files: list[Checkpoint | Check] = []
    for path, _ in request.subjects:
        if path is None:
            files.append(_AS_BUILT)
            continue
        try:
            opened = open_source(path, request.rules, nested=not request.keeps_container)
            files.append(stack.enter_context(opened))
        except CheckpointError as error:
            files.append(_as_a_row(request, error))
    return files


def _as_a_row(request: Request, error: CheckpointError) -> Check:
    """Among several files, a damaged one fails its own row, and the others go on."""
    if len(request.subjects) == 1 or error.code not in BROKEN:
        raise error
    return Check("load", "failed", error.args[0], hint=error.phrases[1])


def _settled(done: CheckedFile, request: Request, *, is_written: bool) -> CheckedFile:
    """Drop the doubts that the run has settled, and add the `strict` check of the others."""
    notes, found = done.notes, done.validation
    if found.batchnorm:  # the data has shown what the file could not
        notes = withdrawn(notes, "bn-unknown")
    if is_written:  # what was wrong with the statistics is mended
        notes, found = _mended(notes), dataclasses.replace(found, notes=_mended(found.notes))
    elif request.job.must_update:  # the hint would be this very command, and a check says why not
        notes = [Note(n.code, n.phrases[0]) if n.code in _STALE else n for n in notes]
    if request.is_strict:
        codes = dict.fromkeys(note.code for note in (*notes, *found.notes) if note.level != "info")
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
    peers: WorkerGroup,
    progress: Progress,
) -> list[CheckedFile]:
    """One worker's part. Each opens the files itself, since under torchrun no parent does."""
    from ckpttool._run.passes.failures import explaining_failures
    from ckpttool._run.passes.restoring import buffers_kept
    from ckpttool._torch.usercode.specs import only_copies_running
    from ckpttool._validate.examination import Examination

    urls.learn(secrets)
    with contextlib.ExitStack() as closing, explaining_failures(request.job, device):
        closing.enter_context(only_copies_running(request.job.model))
        files = _open_all(request, closing)  # before the user's code can change the directory
        examination = Examination(request.job, device, peers)
        results: list[CheckedFile] = []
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
                notes = [] if findings is None else [*findings.notes]
                notes += _wider_model_notes(loaded) if loaded and not request.job.dtype else []
                done = CheckedFile(
                    path=None if subject.source is None else name_of(subject.source),
                    validation=found,
                    diff=findings,
                    notes=notes,
                )
                if subject.destination:
                    results.append(
                        _written(done, request, subject, opened, buffers, peers, progress)
                    )
                else:
                    results.append(_settled(done, request, is_written=False))
    return results


def _wider_model_notes(loaded: Loaded) -> list[Note]:
    """Say that 16-bit weights ran in a wider dtype, in which less overflows."""
    ours, theirs = (
        max(
            (one for one in state.entries.values() if isinstance(one, LazyTensor)),
            key=lambda one: one.numel,
            default=None,
        )
        for state in (loaded.plan.weights, loaded.target.weights)
    )
    if not (ours and theirs and ours.dtype.name in ("float16", "bfloat16")):
        return []
    message = f"the file's {ours.dtype.name} weights ran in the model's {theirs.dtype.name}"
    hint = phrase("{} checks them as they are stored", option("dtype", ours.dtype.name))
    return [Note("wider-model", message, hint)] * (theirs.dtype.itemsize > ours.dtype.itemsize)


class _Opened(NamedTuple):
    check: Check
    loaded: Loaded | None = None
    findings: Diff | None = None
    checkpoint: Checkpoint | None = None


def _opened(
    file: Checkpoint | Check,
    request: Request,
    examination: Examination,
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
    done: CheckedFile,
    request: Request,
    subject: Subject,
    opened: _Opened,
    buffers: Mapping[str, Any],
    peers: WorkerGroup,
    progress: Progress,
) -> CheckedFile:
    """Write the weights with their new statistics, unless a check failed or nothing changed."""
    is_sound = _settled(done, request, is_written=True).validation.ok
    loaded, checkpoint, destination = opened.loaded, opened.checkpoint, subject.destination
    if not (loaded and checkpoint and destination and is_sound and buffers):
        why = "no BatchNorm layer was updated" if is_sound else "a check failed"
        note = Note("not-written", f"nothing was written, since {why}")
        done = _settled(done, request, is_written=False)
        return dataclasses.replace(done, notes=[*done.notes, note])
    refuse_unless_allowed(done.validation.notes, request.rules.allow)
    if peers.rank > 0:
        peers.gather(None)  # so as to fail if the writing does
        done = dataclasses.replace(done, output=Output(destination.path, "", 0, True))
        return _settled(done, request, is_written=True)
    plan = loaded.plan.then([new_buffers(loaded.plan, loaded.target.excluded, buffers)])
    with cleaning_up():
        if request.keeps_container:
            output, more = write_in_place(plan, [loaded.plan], destination, checkpoint, progress)
        else:
            output, more = write(plan, destination, [checkpoint], progress)
    with contextlib.suppress(CheckpointError):  # the file is there, and it stands
        peers.gather(None)
    notes = [*done.notes, *more]
    done = dataclasses.replace(done, notes=notes, output=output, keys=len(plan.weights.entries))
    return _settled(done, request, is_written=True)


def _load(
    model: nn.Module, checkpoint: Checkpoint, rules: KeyRules
) -> tuple[Check, Loaded | None, Diff | None]:
    """Load as `load_into` does, and say how that went."""
    try:
        loaded = load_checkpoint(model, checkpoint, rules)
    except MismatchError as error:
        return _does_not_fit(error.diff), None, error.diff
    except CheckpointError as error:
        if error.code not in ("overflow", "partly-loaded"):  # those are verdicts on the fit
            raise
        return Check("load", "failed", error.args[0]), None, None
    detail = f"{counted(len(loaded.plan.weights.entries), 'key')}, strictly"
    if untouched := len(loaded.target.excluded) - len(loaded.target.followers):
        detail += f"; {untouched:,} excluded keep their initial values"
    return Check("load", "passed", detail), loaded, loaded.diff


def _does_not_fit(diff: Diff) -> Check:
    first, *others = (change for change in diff.changes if change.kind != "dtype")
    if first.kind == "value":  # a tie, a hook or a layout: only its cause can say which
        detail = next(cause.message for cause in diff.causes if first.key in cause.keys)
    else:
        verb = "has another shape" if first.kind == "shape" else f"is {first.kind}"
        detail = f"{first.key} {verb}"
    if others:
        detail += f" (the first of {len(others) + 1:,} keys that do not fit)"
    return Check("load", "failed", detail, parent(first.key))
