"""Where two models part: the gap at each layer, from the input down to the output."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from ckpttool._plot.sheet import (
    BLUE,
    RED,
    ROW,
    Heading,
    heading_alone,
    name_rows,
    sheet,
    stress_row,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_NAMES = 24
_SMALLEST = 1e-18  # below the rounding of float64


def draw_gaps(heading: Heading, layers: Sequence[tuple[str, float]], first: int | None) -> Figure:
    """`layers` has names and gaps in the order of running. The models diverge at `first`."""
    count, sizes = len(layers), [max(gap, _SMALLEST) for _, gap in layers if 0 < gap < math.inf]
    if not sizes:
        return heading_alone(heading)
    # The axis is in powers of ten. Zero stands two before the smallest, since it has no such place.
    zero, end = min(math.floor(math.log10(min(sizes))), -6) - 2, math.log10(max(*sizes, 1))
    ends = [min(math.log10(max(gap, _SMALLEST)), end) if gap > 0 else zero for _, gap in layers]
    named = _named(count, first)
    with sheet(heading, ROW * min(count, _MOST_NAMES) + 1.2) as figure:
        axes, split = figure.subplots(), count if first is None else first
        for rows, colour in ((range(split), BLUE), (range(split, count), RED)):
            if own := [ends[row] for row in rows]:
                edges = [row - 0.5 for row in range(rows.start, rows.stop + 1)]
                draw = partial(axes.stairs, own, edges, orientation="horizontal", color=colour)
                draw(baseline=zero, fill=True, alpha=0.2, lw=0)
                draw(baseline=None, lw=2)
        name_rows(axes, [layers[row][0] for row in named], named)
        margin = 0.7 * max(count / _MOST_NAMES, 1)
        axes.set_ylim(count - 1 + margin, -margin)
        if first is not None:
            stress_row(axes, named.index(first), RED)
            axes.axhline(first, color=RED, lw=0.8, ls=":")
            axes.plot(ends[first], first, "o", color=RED, ms=7, clip_on=False)
        powers = range(0, zero + 1, -1 if zero > -11 else -2)
        axes.set_xticks(
            [zero, *powers], ["0", *(f"1e{power}" if power else "1" for power in powers)]
        )
        axes.set(xlim=(zero - 0.1, end + 0.1), ylabel="layers, in order")
        axes.set_xlabel("relative gap, as far as it lasts to the output")
        axes.grid(axis="x")
    return figure


def _named(count: int, first: int | None) -> list[int]:
    """Evenly spaced layers, the first and the last among them. They make room for `first`."""
    if count <= _MOST_NAMES:
        return list(range(count))
    rows = [round(at * (count - 1) / (_MOST_NAMES - 1)) for at in range(_MOST_NAMES)]
    if first is None:
        return rows
    return sorted([first, *(row for row in rows if abs(row - first) > 0.7 * count / _MOST_NAMES)])
