"""The `history` command: when a run went wrong."""

import contextlib
import gc
import itertools
import math
import re
import statistics
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ckpttool._base.errors import CheckpointError, no_such_file, restated
from ckpttool._base.keys import folded, leaf, parent
from ckpttool._base.notes import Note
from ckpttool._base.progress import Progress
from ckpttool._base.text import listed
from ckpttool._conventions.names import MAY_BE_INFINITE
from ckpttool._conventions.norms import STATISTICS
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.file_set import FileSet
from ckpttool._io.folders.names import in_natural_order
from ckpttool._io.formats.model_folder import checkpoints_of_run
from ckpttool._io.opening import locate, open_path
from ckpttool._io.registry import Source
from ckpttool._ops.pipeline import check_rules, open_source, plan_for
from ckpttool._ops.runs.counters import Counters, counters_of
from ckpttool._ops.runs.movement import Measured, measure
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.tree import plain_tensors
from ckpttool._weights.checks import refuse_absent_values
from ckpttool._weights.finding.other_tensors import other_tensors
from ckpttool._weights.plan import Plan
from ckpttool._weights.rules import KeyRules

JUMP = 5  # times the usual movement
_RECENT = 5  # files, of whose movements the median is the usual one
_OPTIMIZER_FILES = ("optimizer.pt", "optimizer.bin")  # of Trainer and of accelerate
# These say that a file is bad. Any other error is about the arguments, and ends the command.
_UNSOUND = (
    "damaged", "truncated", "empty", "unknown-format", "lfs-pointer", "web-page", "limit",
    "missing-shard", "wrong-shard", "bad-index", "input-changed", "unreadable", "no-values",
)  # fmt: skip
_NO_MODEL = ("no-weights", "unsupported-format")
_NOT_ASKED = ("bn-unknown", "bn-never-updated", "never-averaged", "average-left-behind")


@dataclass(slots=True, kw_only=True)
class Row:
    path: str
    counters: Counters
    error: CheckpointError | None = None
    moved: float | None = None  # since the last file that could be read, as a share of its norm
    layer: str | None = None  # the one that moved most, by its own norm
    layer_moved: float | None = None
    is_jump: bool = False
    not_finite: Mapping[str, Measured] = field(default_factory=dict)  # by key, or by slash path
    first_layer: str | None = None  # of those

    @property
    def is_sound(self) -> bool | None:
        """None for a file that holds no model, such as an optimizer's."""
        if self.error:
            return None if self.error.code in _NO_MODEL else False
        return not self.not_finite


class History(NamedTuple):
    rows: Sequence[Row]
    notes: Sequence[Note]


class _Read(NamedTuple):
    """A file that is kept open until the next has been compared with it."""

    name: str
    tensors: Mapping[str, LazyTensor]
    measured: Mapping[str, Measured]


def history(paths: Sequence[str], rules: KeyRules, progress: Progress) -> History:
    rows: list[Row] = []
    notes: dict[str, Note] = {}  # the first of each code, as a run's files are all alike
    matched: set[Hashable] = set()
    last, first_plan = None, None
    with contextlib.ExitStack() as held:
        for path in _files(paths):
            rows.append(row := Row(path=path, counters=counters_of(path, None)))
            try:
                with contextlib.ExitStack() as own:
                    checkpoint = own.enter_context(open_source(path, rules))
                    plan = plan_for(checkpoint, rules)
                    read, doubts = _read(row, checkpoint, plan, last, progress)
                    held.close()
                    held.push(own.pop_all())
            except FileNotFoundError as error:  # a trainer deletes old files as it goes
                if len(paths) == 1:
                    raise
                row.error = no_such_file(error)
            except CheckpointError as error:
                if error.code not in (*_UNSOUND, *_NO_MODEL):
                    raise
                row.error = restated(error)
            else:
                last, first_plan = read, first_plan or plan
                matched |= plan.matched
                for note in (*plan.notes, *doubts):
                    if note.level != "info" and note.code not in _NOT_ASKED:
                        notes.setdefault(note.code, note.about(path))
            gc.collect(0)  # the command line has switched the collector off
    if first_plan:
        check_rules(rules, [first_plan._replace(matched=frozenset(matched))])
    if rows[0].error and all(row.is_sound is None for row in rows):
        raise rows[0].error
    return History(rows, [*notes.values(), *_mark_jumps(rows)])


def _files(paths: Sequence[str]) -> list[str]:
    """A run's folder, if it is given alone, stands for its checkpoints."""
    if len(paths) == 1 and (place := locate(paths[0])).listing() is not None:
        with contextlib.closing(FileSet()) as files:
            names = checkpoints_of_run(Source.at(place, files))
        paths = [place.child(name).name for name in names] or paths
    return in_natural_order(list(dict.fromkeys(paths)))


def _read(
    row: Row, checkpoint: Checkpoint, plan: Plan, last: _Read | None, progress: Progress
) -> tuple[_Read, list[Note]]:
    """Fill the row in."""
    refuse_absent_values(plan.weights.entries, checkpoint.name)
    row.counters = counters_of(row.path, checkpoint)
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
    measured = measure(tensors, earlier, progress)
    beside = measure(others, {}, progress) | _optimizer_beside(checkpoint, progress)
    row.not_finite = {
        key: found
        for key, found in (measured | beside).items()
        if found.nans or (found.infinities and not re.search(MAY_BE_INFINITE, key))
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


def _optimizer_beside(checkpoint: Checkpoint, progress: Progress) -> dict[str, Measured]:
    beside = checkpoint.beside
    folder = beside.folder_with(*_OPTIMIZER_FILES) if beside.is_folder else None
    if not folder or checkpoint.is_archive:
        return {}
    name = next(name for name in _OPTIMIZER_FILES if folder.has_any([name]))
    with open_path(folder.child(name).name) as optimizer:
        return measure(other_tensors(optimizer.root, (name,), []), {}, progress)


def _add_movement(row: Row, measured: Mapping[str, Measured], last: _Read) -> None:
    """Of what was learnt: running statistics move with the data, and would win every time."""
    learnt = [key for key in measured if leaf(key) not in STATISTICS and key in last.measured]

    def share(keys: Sequence[str]) -> float:
        moved = math.hypot(*(measured[key].moved for key in keys))
        norm = math.hypot(*(last.measured[key].norm for key in keys))
        return moved / norm if norm else float(moved > 0)  # a layer may start at zero

    layers: dict[str, list[str]] = {}
    for key in learnt:
        layers.setdefault(parent(key) or key, []).append(key)
    row.moved = share(learnt) if learnt else None
    if row.moved:
        row.layer = max(layers, key=lambda layer: share(layers[layer]))
        row.layer_moved = share(layers[row.layer])


def _mark_jumps(rows: Sequence[Row]) -> list[Note]:
    """A file that was saved after a longer time may have moved further in proportion."""
    notes = []
    recent: list[tuple[float, float, float]] = []  # all weights, the layer, the time between
    read = [row for row in rows if not row.error]
    for before, row in itertools.pairwise(read):
        pairs = [
            pair for pair in zip(before.counters, row.counters, strict=True) if None not in pair
        ]
        time = (pairs[-1][1] or 0) - (pairs[-1][0] or 0) if pairs else 1
        if not row.moved or not row.layer_moved or time < 0:  # as from best.pth to epoch1.pth
            continue
        if recent:
            moved, layer_moved, usual = map(statistics.median, zip(*recent[-_RECENT:], strict=True))
            slack = max(time / usual, 1) if usual else 1
            ratios = {"the weights": row.moved / moved, "a layer": row.layer_moved / layer_moved}
            if what := next((what for what in ratios if ratios[what] > JUMP * slack), None):
                row.is_jump = True
                times = f"{ratios[what]:,.0f}" if ratios[what] < 1e6 else f"{ratios[what]:.1g}"
                message = f"{what} moved {times} times as far as usual, most in {row.layer}"
                notes.append(Note("sudden-jump", message).about(row.path))
        recent.append((row.moved, row.layer_moved, time))
    return notes[:3]
