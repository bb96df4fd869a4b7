"""One worker's part in `best`: from the files to the winner, which the first worker writes."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from ckpttool._base.errors import CheckpointError, no_such_file
from ckpttool._base.hints import Text, Words, command, phrase
from ckpttool._base.notes import Note, withdrawn
from ckpttool._base.options import Option
from ckpttool._base.progress import SILENT, Progress
from ckpttool._base.spec import Spec
from ckpttool._base.values import is_module, is_path
from ckpttool._diff.result import MismatchError
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.output import Destination, Output
from ckpttool._ops.best.members import Sets, is_of_the_run, places_in, sets_of
from ckpttool._ops.best.request import Contest
from ckpttool._ops.best.result import Chosen, Contender
from ckpttool._ops.best.search import Search, Tried
from ckpttool._ops.best.trials import Trials
from ckpttool._ops.pipeline import name_of, open_source
from ckpttool._ops.runs.order import short_names
from ckpttool._ops.writing import check_in_place, write, write_in_place
from ckpttool._run.job import Device
from ckpttool._run.metrics.score import TwoScores
from ckpttool._run.passes.failures import explaining_failures
from ckpttool._run.passes.restoring import modes_kept
from ckpttool._run.passes.worker import Worker, opened_device
from ckpttool._run.workers.group import WorkerGroup
from ckpttool._run.workers.launch import cleaning_up
from ckpttool._torch.loading import load_state
from ckpttool._torch.materializing import state_dict_of
from ckpttool._torch.usercode.specs import only_copies_running
from ckpttool._weights.plan import Plan
from ckpttool._weights.steps.keys import Unwrap
from ckpttool._weights.wrappers.detect import unwrap

_OF_STATISTICS = ("bn-unknown", "bn-stale", "bn-never-updated")


def choose(
    contest: Contest,
    device: Device,
    peers: WorkerGroup,
    progress: Progress,
) -> Chosen:
    """Every worker makes the same choices, since each has the scores on all of the data."""
    job, progress = contest.job, progress if peers.rank == 0 else SILENT
    names = [name_of(one, f"input {number}") for number, one in enumerate(contest.sources, 1)]
    with contextlib.ExitStack() as stack, explaining_failures(job, device):
        stack.enter_context(only_copies_running(job.model))
        # The files are opened before the user's code can change the directory.
        pairs = zip(contest.sources, names, strict=True)
        files = [_opened(source, name, contest, stack) for source, name in pairs]
        trials = Trials(Worker(job, opened_device(device), peers, keeps_data=True), contest.rules)
        search = Search(trials, progress)
        sets, notes = _score_files(files, names, contest, trials, search, peers, progress)
        is_plain = all(one.is_plain for one in sets.values())
        search.combine(is_plain=is_plain)
        assert search.leader and search.last_epoch
        (winner, plan), last = search.leader, search.last_epoch
        test = _tested(trials, plan, winner, last)
        notes += [*search.left_out, *search.notes, *trials.notes, *_doubts(winner)]
        output = None
        if contest.destination:
            places = places_in(winner.members[-1], trials) if contest.keeps_container else []
            bare = plan.then([Unwrap()]) if trials.lacks_counter(plan) and not places else plan
            output, more = _written(bare, winner, places, contest.destination, peers, progress)
            notes += more
        if is_module(live := job.model.live):
            with modes_kept(live):
                live.train()  # which undoes what eval() made of the old weights
                load_state(live, state_dict_of(plan.weights))
    ranked = search.ranked
    candidates = [_contender(one, names) for one in ranked]
    sources = [contest.sources[one.time] for one in winner.members]
    commands = _commands(winner, sources, contest, is_plain) if all(map(is_path, sources)) else []
    return Chosen(
        files=names,
        candidates=candidates,
        last_epoch=next(x for x, one in zip(candidates, ranked, strict=True) if one is last),
        test=test,
        commands=commands,
        passes=trials.passes,
        output=output,
        keys=len(plan.weights.entries),
        notes=notes,
    )


def _opened(
    source: Any, name: str, contest: Contest, stack: contextlib.ExitStack
) -> Checkpoint | CheckpointError:
    try:
        file = open_source(source, contest.rules, name, nested=not contest.keeps_container)
    except FileNotFoundError as error:  # a trainer deletes old files as it goes
        return no_such_file(error)
    except CheckpointError as error:
        return error
    return stack.enter_context(file)


def _score_files(
    files: Sequence[Checkpoint | CheckpointError],
    names: Sequence[str],
    contest: Contest,
    trials: Trials,
    search: Search,
    peers: WorkerGroup,
    progress: Progress,
) -> tuple[dict[int, Sets], list[Note]]:
    """Score each set of each file. Returns the sound files' sets by their time, and notes."""
    sets: dict[int, Sets] = {}
    errors: list[CheckpointError] = []
    notes: list[Note] = []
    progress.start("files", len(files), "file")
    for time, name in reversed(list(enumerate(short_names(names)))):
        found = _sets_or_error(files[time], name, time, trials)
        if len(set(peers.gather(isinstance(found, Sets) and len(found.members)))) > 1:
            odd = f"{names[time]} is not the same file for every worker"
            raise CheckpointError(odd, code="input-changed", hint="copy it to each machine")
        if isinstance(found, Sets):
            if contest.destination and contest.keeps_container:
                check_in_place(contest.destination, found.members[0].file)
            notes += (note.about(names[time]) for note in found.notes if not sets)
            sets[time] = found
            search.add(found.members)
        else:
            errors.append(found)
            why, hint = found.phrases
            notes.append(Note("file-left-out", phrase("left out {}: {}", names[time], why), hint))
        progress.advance(1)
    if not sets and len({error.code for error in errors}) == 1:
        raise _without_repairs(errors[0])
    if not search.leader:
        first = next(iter([*search.left_out, *notes]))
        message = phrase("no file gives a sound model; for one, {}", first.phrases[0])
        hint = phrase("`{history}` shows when the run went wrong; or the data itself may hold NaN")
        raise CheckpointError(message, code="no-winner", hint=hint)
    return sets, notes[::-1]


def _without_repairs(error: CheckpointError) -> CheckpointError:
    """A mismatch without the advice that would leave a layer untrained, or fix just one file."""
    if not isinstance(error, MismatchError):
        return error
    causes = [one.without_options() if one.lossy else one for one in error.diff.causes]
    hint: Words = phrase("build the model as it was trained, or `{fix}` the run's files first")
    if any(one.code == "lora" for one in causes):
        hint = phrase("merge each adapter into its base with `{convert}`, and give those folders")
    diff = dataclasses.replace(error.diff, causes=causes, has_next_step=False)
    return MismatchError(error.phrases[0], diff=diff, code=error.code, hint=hint)


def _sets_or_error(
    file: Checkpoint | CheckpointError, name: str, time: int, trials: Trials
) -> Sets | CheckpointError:
    try:
        if isinstance(file, CheckpointError):
            raise file
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(file)  # which names the tensor, if one is damaged
            found = sets_of(file, name, time, trials, trials.rules.select)
            on_failure.pop_all()
    except CheckpointError as error:
        if is_of_the_run(error):
            raise
        return error
    return found


def _tested(trials: Trials, plan: Plan, winner: Tried, last: Tried) -> TwoScores | None:
    if not (data := trials.job.test_data):
        return None
    ours = trials.score(plan, data)
    theirs = ours if winner is last else trials.score(last.members[0].plan, data)
    return ours.against(theirs, trials.metric.scale)


def _doubts(winner: Tried) -> list[Note]:
    """The warnings on the winner's last file, but for those that its score has settled."""
    last = winner.members[-1]
    notes = withdrawn(last.plan.notes, *_OF_STATISTICS, "averaged-copy", "spectral-norm-stale")
    return [note.about(last.file.name) for note in notes if note.level != "info"]


def _written(
    plan: Plan,
    winner: Tried,
    places: Sequence[Plan],
    destination: Destination,
    peers: WorkerGroup,
    progress: Progress,
) -> tuple[Output, list[Note]]:
    """Write the winner alone, or at these `places` in its last file."""
    if peers.rank > 0:
        peers.gather(None)  # so as to fail if the writing does
        return Output(destination.path, "", 0, True), []
    with cleaning_up():
        if places:
            done = write_in_place(plan, places, destination, winner.members[-1].file, progress)
        else:
            done = write(plan, destination, [one.file for one in winner.members[::-1]], progress)
    with contextlib.suppress(CheckpointError):  # the file is there, and it stands
        peers.gather(None)
    return done


def _contender(tried: Tried, names: Sequence[str]) -> Contender:
    return Contender(
        name=tried.name,
        members=[names[one.time] for one in tried.members],
        times=[one.time for one in tried.members],
        selected=tried.members[-1].plan.selected,
        is_renewed=tried.is_renewed,
        scores=tried.scores,
    )


def _commands(winner: Tried, paths: Sequence[str], contest: Contest, is_plain: bool) -> list[Text]:
    """The commands that make the winner's weights again. Plain files need no `select`."""
    plan, job, rules = winner.members[-1].plan, contest.job, contest.rules
    keys = (rules if is_plain else rules._replace(select=plan.selected)).options()
    model, output = _named(job.model, "your_model.py:Net"), Option("output", ("remade.pth",))
    lines = []
    if paths[1:]:
        is_fitted = plan.weights.entries.keys() != unwrap(plan.stored).weights.entries.keys()
        if not (winner.is_renewed or is_fitted):
            return [command("average", *paths, options=[*keys, output])]
        lines = [command("average", *paths, options=[*keys, Option("output", ("mean.pth",))])]
        paths, keys = ["mean.pth"], [one for one in keys if one.name in ("exclude", "allow")]
    if not (winner.is_renewed and job.bn_data):
        return [*lines, command("fix", *paths, options=[*keys, *model, output])]
    settings = {"batch_size": job.batch_size, "batches": job.batches, "seed": job.seed or None}
    options = [
        *keys,
        *model,
        *_named(job.bn_data, "your_data.py:loader"),
        *(_named(job.forward, "your_model.py:forward") if job.forward else []),
        *(Option(name, (str(value),)) for name, value in settings.items() if value is not None),
        *[Option("bn_method", (job.method,))] * (job.method == "torch"),
    ]
    return [*lines, command("validate", *paths, options=[*options, Option("update_bn"), output])]


def _named(spec: Spec, example: str) -> list[Option]:
    """A live object has no name that a command could take."""
    return spec.options(spec.name) if spec.live is None else [Option(spec.name, (example,))]
