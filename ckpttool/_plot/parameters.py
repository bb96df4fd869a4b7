"""Where the parameters are: a bar for each module of each set of weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ckpttool._base.text import counted, listed
from ckpttool._plot.sheet import (
    BLACK,
    BLUE,
    ROW,
    SKY,
    Heading,
    format_ticks,
    heading_alone,
    in_prose,
    legible,
    name_rows,
    percent,
    remark_on_rows,
    sheet,
    stress_row,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Modules = Sequence[tuple[str, int]]  # each name, with its number of parameters

_MOST_PANELS, _MOST_ROWS = 3, 36


def draw_parameters(about: str, sets: Mapping[str, Modules]) -> Figure:
    """`sets` are by their paths. Those of equal sizes, as a model and its EMA, share a panel."""
    alike: dict[Modules, list[str]] = {}
    for path, modules in sets.items():
        if _total(modules):
            alike.setdefault(tuple(modules), []).append(path)
    if not alike:
        return heading_alone(Heading("No parameters were found", [about]))
    shown = sorted(alike, key=_total, reverse=True)[:_MOST_PANELS]
    name, count = max(shown[0], key=lambda row: row[1])
    total = _total(shown[0])
    title = f"{in_prose(name)} holds {percent(count / total)} of the {_short(total)} parameters"
    title += f" in {alike[shown[0]][0]}" * (len(alike) > 1)
    details = [f"{about}; buffers count too, and tied tensors once"]
    if hidden := sum(len(paths) for modules, paths in alike.items() if modules not in shown):
        details.append(f"not drawn: {counted(hidden, 'smaller set')} of weights")
    panels = [_largest(modules, _MOST_ROWS // len(shown)) for modules in shown]
    inches = sum(ROW * len(rows) + 0.45 for rows in panels) + 0.5
    with sheet(Heading(title, details), inches) as figure:
        heights = [len(rows) + 0.4 for rows in panels]
        grid = figure.subplots(len(panels), squeeze=False, sharex=True, height_ratios=heights)
        for axes, modules, rows in zip(grid[:, 0], shown, panels, strict=True):
            _bars(axes, rows, max(modules, key=lambda row: row[1]))
            if list(sets) != ["."]:
                paths = legible(listed(alike[modules], 3))
                each = " each" * (len(alike[modules]) > 1)
                axes.set_title(f"{paths}: {_short(_total(modules))}{each}")
        axes.set_xlabel("parameters")
    return figure


def _total(modules: Modules) -> int:
    return sum(count for _, count in modules)


def _largest(modules: Modules, most: int) -> Modules:
    """The largest modules in their own order, and one row for the rest."""
    if len(modules) <= most:
        return modules
    kept = set(sorted(modules, key=lambda row: -row[1])[: most - 1])
    rest = [row for row in modules if row not in kept]
    return [*(row for row in modules if row in kept), (f"{len(rest):,} others", _total(rest))]


def _bars(axes: Axes, rows: Modules, largest: tuple[str, int]) -> None:
    counts, total = [count for _, count in rows], _total(rows)
    colours = [BLUE if row == largest else SKY for row in rows]
    axes.barh(range(len(rows)), [float(count) for count in counts], 0.7, color=colours)
    name_rows(axes, [name for name, _ in rows])
    stress_row(axes, rows.index(largest), BLUE)
    remarks = [f"{_short(count)}  ({count / total:.1%})" for count in counts]
    remark_on_rows(axes, remarks, [BLACK] * len(rows))
    axes.locator_params(axis="x", integer=True, nbins=6)
    format_ticks(axes.xaxis, _short)
    axes.grid(axis="x")


def _short(count: float) -> str:
    """`512`, `25.6M`, `8.03B`."""
    for unit in ("", "k", "M", "B", "T"):
        if count < 999.5 or unit == "T":
            break
        count /= 1000
    return f"{count:.3g}{unit}"
