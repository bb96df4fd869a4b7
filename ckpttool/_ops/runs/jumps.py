"""Telling a sudden jump from the usual movement of a run."""

import itertools
import statistics
from collections.abc import Sequence

from ckpttool._base.notes import Note
from ckpttool._ops.runs.order import time_between
from ckpttool._ops.runs.row import Row

_JUMP = 5  # times the usual movement; or times the weights' own size, where none is usual yet
_RECENT = 5  # files, of whose movements the median is the usual one
_STATISTICS_JUMP = 1000  # times their own size


def mark_jumps(rows: Sequence[Row]) -> list[Note]:
    """Warns of the first of each string of jumps. A longer time allows more, in proportion."""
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
        moved, layer_moved, usual = map(statistics.median, zip(*recent, strict=True))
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
