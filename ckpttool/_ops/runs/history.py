"""`history`: when a training run went wrong."""

from __future__ import annotations

import contextlib
import gc
import itertools
import math
import os
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from statistics import median
from typing import TYPE_CHECKING, NamedTuple

from ckpttool._base import codes
from ckpttool._base.errors import CheckpointError, no_such_file, restated
from ckpttool._base.keys import folded, leaf, parent
from ckpttool._base.notes import Note, withdrawn
from ckpttool._base.progress import Progress, progress_bar
from ckpttool._base.text import listed
from ckpttool._base.values import FilePath
from ckpttool._conventions.names import MAY_BE_INFINITE
from ckpttool._conventions.norms import STATISTICS
from ckpttool._io import suffixes
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.folders.names import INDEX_SUFFIX, NO_WEIGHTS
from ckpttool._io.opening import open_path
from ckpttool._ops.operation import key_rules, operation
from ckpttool._ops.pipeline import check_rules, open_source, plan_for
from ckpttool._ops.runs.order import (
    counters_of,
    files_of,
    in_time_order,
    last_name,
    scores_of,
    time_between,
)
from ckpttool._ops.runs.row import History, Row
from ckpttool._tensor.blocks.statistics import Statistics, norms, statistics_of
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.tree import plain_tensors
from ckpttool._weights.checks import refuse_absent_values
from ckpttool._weights.finding.candidates import other_tensors
from ckpttool._weights.finding.passed_over import optimizer_file
from ckpttool._weights.plan import Plan
from ckpttool._weights.rules import KeyRules, Keys

if TYPE_CHECKING:
    from typing_extensions import Unpack

_JUMP = 5  # times the usual movement; or times the weights' own size, where none is usual yet
_RECENT = 5  # files, of whose movements the median is the usual one
_STATISTICS_JUMP = 1000  # times their own size


def mark_jumps(rows: Sequence[Row]) -> list[Note]:
    """Mark the rows that moved far more than usual, and warn of the first of each series.

    A file that was saved after a longer time may move further, in proportion.
    """
    notes = []
    recent: list[tuple[float, float, float]] = []  # all weights, the layer, the time between
    for before, row in itertools.pairwise(row for row in rows if not row.error):
        time = time_between(before.counters, row.counters)
        if time is not None and time < 0:
            message = f"{row.path} records an earlier epoch or step than {before.path}"
            hint = "the rows go by their names; give the files of one run at a time"
            notes.append(Note("out-of-order", message, hint))
            continue
        time = 1 if time is None else time
        if what := _sudden(row, recent[-_RECENT:], time):
            row.is_jump = True
            notes += [Note("sudden-jump", what).about(row.path)] * (not before.is_jump)
        if row.moved and row.layer_moved:
            recent.append((row.moved, row.layer_moved, time))
    return notes[:4]


def _sudden(row: Row, recent: Sequence[tuple[float, float, float]], time: float) -> str | None:
    if row.moved and row.layer_moved and recent:
        moved, layer_moved, usual = map(median, zip(*recent, strict=True))
        most = _JUMP * (max(time / usual, 1) if usual else 1)
        ratios = {"the weights": row.moved / moved, "a layer": row.layer_moved / layer_moved}
        if what := next((what for what in ratios if ratios[what] > most), None):
            return f"{what} moved {_times(ratios[what])} as far as usual, most in {row.layer}"
    elif row.moved and row.moved > _JUMP:
        return f"the weights moved by {_times(row.moved)} their size, most in {row.layer}"
    layer, growth = row.statistics_moved
    if growth > _STATISTICS_JUMP:
        return f"the running statistics of {layer} moved by {_times(growth)} their size"
    return None


def _times(ratio: float) -> str:
    return f"{ratio:,.0f} times" if ratio < 1e6 else f"{ratio:.1g} times"


# Doubts about using the weights, which say nothing on when a run went wrong.
_NOT_ASKED = ("bn-unknown", "bn-never-updated", "never-averaged", "average-left-behind", "adapter")


class _Read(NamedTuple):
    """A file that is kept open until the next has been compared with it."""

    name: str
    tensors: Mapping[str, LazyTensor]
    measured: Mapping[str, Statistics]


@operation()
def history(
    sources: FilePath | Iterable[FilePath], *, progress: bool = False, **keys: Unpack[Keys]
) -> History:
    """Find when a run went wrong: how far the weights moved, and where NaN or damage began.

    >>> ckpttool.history("run/").last_sound
    'run/epoch7.pth'

    Args:
        sources: The run's folder, or its files in any order.
        progress: Show a progress bar.
        **keys: As for `load`. They apply to every file.
    """
    rules, paths = key_rules(**keys), files_of(sources)
    rows: list[Row] = []
    notes: dict[str, Note] = {}  # the first of each code, as a run's files are all alike
    matched: set[Hashable] = set()
    last, first_plan = None, None
    with contextlib.ExitStack() as held, progress_bar(progress) as bar:
        for path in in_time_order(paths):
            rows.append(row := Row(path=path, counters=counters_of(path, None)))
            try:
                with contextlib.ExitStack() as own:
                    checkpoint = own.enter_context(open_source(path, rules))
                    plan = _plan(checkpoint, rules)
                    read, doubts = _read(row, checkpoint, plan, last, bar)
                    held.close()
                    held.push(own.pop_all())
            except FileNotFoundError as error:  # a trainer deletes old files as it goes
                if [path] == [*paths]:
                    raise
                row.error = no_such_file(error)
            except CheckpointError as error:
                if error.code not in codes.ABOUT_THE_FILE:
                    raise
                row.error = restated(error)
                row.is_passed_over = _is_no_checkpoint(error.code, path, rows)
            else:
                last, first_plan = read, first_plan or plan
                matched |= plan.matched
                for note in withdrawn([*plan.notes, *doubts], *_NOT_ASKED):
                    if note.level != "info":
                        notes.setdefault(note.code, note.about(path))
            gc.collect(0)  # the command line has switched the collector off
    if first_plan:
        check_rules(rules, [first_plan._replace(matched=frozenset(matched))])
    if rows[0].error and all(row.is_sound is None for row in rows):
        raise rows[0].error
    return History(rows, [*notes.values(), *mark_jumps(rows)])


def _is_no_checkpoint(code: str, path: str, rows: Sequence[Row]) -> bool:
    """Whether a file that cannot be read was never meant to be the model."""
    name = last_name(path)
    if code == "empty":  # as a full disk leaves it, under any name
        return bool(re.search(NO_WEIGHTS, name))
    usual = {os.path.splitext(last_name(row.path))[1] for row in rows if row.is_sound}
    is_ours = name.endswith((*suffixes.WEIGHTS, INDEX_SUFFIX, ".tar"))
    is_ours |= os.path.splitext(name)[1] in {"", *usual} - {".json"}
    return code in codes.NO_MODEL or (code in codes.NO_CHECKPOINT and not is_ours)


def _plan(checkpoint: Checkpoint, rules: KeyRules) -> Plan:
    try:
        return plan_for(checkpoint, rules)
    except CheckpointError as error:
        if error.code != "ambiguous-weights" or len(checkpoint.members) < 2 or rules.select:
            raise
        hint = "an archive is one row; if it holds the whole run, unpack it and pass the folder"
        raise restated(error, hint=hint) from None


def _read(
    row: Row, checkpoint: Checkpoint, plan: Plan, last: _Read | None, progress: Progress
) -> tuple[_Read, list[Note]]:
    """Measure one file, and fill in its row. Returns what the next needs, and any doubts."""
    refuse_absent_values(plan.weights.entries, checkpoint.name)
    row.counters, row.scores = counters_of(row.path, checkpoint), scores_of(row.path, checkpoint)
    tensors = {
        key: part
        for key, value in plan.weights.entries.items()
        for part in plain_tensors(value)
        if part.dtype.kind in ("float", "complex")
    }
    before = last.tensors if last else {}
    earlier = {
        k: before[k] for k, v in tensors.items() if k in before and before[k].shape == v.shape
    }
    others = other_tensors(checkpoint.root, (), [plan.stored, plan.weights])
    progress.start(row.path, sum(one.nbytes for one in (*tensors.values(), *others.values())))
    measured = _measure(tensors, earlier, progress)
    beside = _measure(others, {}, progress) | _optimizer_beside(checkpoint, progress)
    row.not_finite = {
        key: found for key, found in (measured | beside).items() if _is_unsound(key, found)
    }
    if first := next(iter(row.not_finite), None):
        row.first_layer = parent(first) or first if first in measured else first
    notes = []
    if last:
        _add_movement(row, {key: measured[key] for key in earlier if key in measured}, last)
        if odd := [key for key in {**before, **tensors} if key not in earlier]:
            message = f"its keys or shapes differ from {last.name}'s, in {listed(folded(odd), 3)}"
            notes.append(Note("keys-changed", f"{message}; only the others are measured"))
    return _Read(row.path, tensors, measured), notes


def _measure(
    tensors: Mapping[str, LazyTensor], earlier: Mapping[str, LazyTensor], progress: Progress
) -> dict[str, Statistics]:
    """Each tensor's norm and distance from the earlier one. Of tied keys, only the first counts."""
    first_keys: dict[Hashable, str] = {}
    pairs = {
        key: [tensor, earlier[key]] if key in earlier else [tensor]
        for key, tensor in tensors.items()
        if first_keys.setdefault(tensor.view, key) == key
    }
    return statistics_of(pairs, norms, progress)


def _optimizer_beside(checkpoint: Checkpoint, progress: Progress) -> dict[str, Statistics]:
    if not checkpoint.beside.is_folder or not (path := optimizer_file(checkpoint)):
        return {}
    with open_path(path) as optimizer:
        return _measure(other_tensors(optimizer.root, (path.basename,), []), {}, progress)


def _add_movement(row: Row, measured: Mapping[str, Statistics], last: _Read) -> None:
    """Fill in how far the weights moved. Running statistics are apart, as they always move most."""
    keys = [key for key in measured if key in last.measured]
    if any(_is_unsound(key, side[key]) for key in keys for side in (measured, last.measured)):
        return

    def share(keys: Sequence[str]) -> float:
        moved = math.hypot(*(measured[key].moved for key in keys))
        norm = math.hypot(*(last.measured[key].norm for key in keys))
        return moved / norm if norm else float(moved > 0)  # a layer may start at zero

    def most(keys: Sequence[str]) -> tuple[str, float]:
        layers: dict[str, list[str]] = {}
        for key in keys:
            layers.setdefault(parent(key) or key, []).append(key)
        shares = ((layer, share(own)) for layer, own in layers.items())
        return max(shares, key=lambda pair: pair[1], default=("", 0.0))

    row.statistics_moved = most([key for key in keys if leaf(key) in STATISTICS])
    learnt = [key for key in keys if leaf(key) not in STATISTICS]
    row.moved = share(learnt) if learnt else None
    if row.moved:
        row.layer, row.layer_moved = most(learnt)


def _is_unsound(key: str, found: Statistics) -> bool:
    return bool(found.nans or (found.infinities and not re.search(MAY_BE_INFINITE, key)))
