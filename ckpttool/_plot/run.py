"""When a run went wrong: its recorded scores and its movement, file by file."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal

from ckpttool._plot.sheet import (
    BLACK,
    BLUE,
    GREEN,
    ORANGE,
    RED,
    Heading,
    Timeline,
    heading_alone,
    label_files,
    legible,
    percent,
    sheet,
    use_decades,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Trouble = Literal["jump", "NaN or infinity", "cannot be read"]

_COLOURS: dict[Trouble, str] = {"jump": ORANGE, "NaN or infinity": RED, "cannot be read": BLACK}


def draw_run(
    heading: Heading,
    timeline: Timeline,
    scores: Mapping[str, Sequence[float | None]],
    moved: Sequence[float | None],
    troubles: Sequence[Trouble | None],
    kept: Mapping[str, int],
) -> Figure:
    """Each sequence has an item for each file. `kept` names the places of files worth keeping."""
    if len(moved) < 2:
        return heading_alone(heading)
    with sheet(heading, 1.5 * len(scores) + 2.6 + timeline.inches) as figure:
        heights = [1.0] * len(scores) + [1.4]
        grid = figure.subplots(len(heights), squeeze=False, sharex=True, height_ratios=heights)
        for axes, (name, values) in zip(grid[:, 0], scores.items(), strict=False):
            _curve(axes, f"{legible(name)}, as the files record it", values, is_share=False)
        last = grid[-1, 0]
        _curve(last, "how far the weights moved since the file before", moved, is_share=True)
        for axes in grid[:, 0]:
            _mark(axes, troubles, kept if any(troubles) else {})
        label_files(last, timeline)
        if any(troubles):
            handles, labels = last.get_legend_handles_labels()
            legend = dict(zip(labels, handles, strict=True))
            figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=5)
    return figure


def _curve(axes: Axes, title: str, values: Sequence[float | None], *, is_share: bool) -> None:
    """The line breaks where a file has no value."""
    heights = [min(v, 1e30) if v is not None and math.isfinite(v) else math.nan for v in values]
    known = [height for height in heights if not math.isnan(height)]
    axes.plot(heights, "o-", color=BLUE, lw=1.3, ms=4 if len(values) < 50 else 2)
    axes.set_title(title)
    if not known:
        axes.set_yticks([])
        return
    use_decades(axes, min(known), max(known), percent if is_share else "{:.4g}".format)
    if is_share and axes.get_yscale() == "linear":
        axes.set_ylim(0, 1.1 * max(known) or 0.01)
    axes.grid(axis="y")


def _mark(axes: Axes, troubles: Sequence[Trouble | None], kept: Mapping[str, int]) -> None:
    start = 0
    for trouble, run in itertools.groupby(troubles):
        end = start + len(list(run))
        if trouble:  # its edge keeps one file of a thousand visible
            colour = _COLOURS[trouble]
            axes.axvspan(start - 0.5, end - 0.5, color=colour, alpha=0.3, lw=1, label=trouble)
        start = end
    for (label, place), dashes in zip(reversed(list(kept.items())), ("--", ":"), strict=False):
        axes.axvline(place, color=GREEN, ls=dashes, lw=1.3, label=label)
