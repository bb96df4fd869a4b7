"""What averaging gained: the scores over a run, and the best means with the files in them."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ckpttool._plot.sheet import (
    BLACK,
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PURPLE,
    RED,
    ROW,
    SKY,
    Heading,
    Timeline,
    format_ticks,
    label_files,
    legible,
    percent,
    remark_on_rows,
    sheet,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_MEANS = 5
_SERIES_COLOURS = (BLUE, ORANGE, PURPLE, SKY)


class Entrant(NamedTuple):
    """A candidate."""

    name: str
    series: str  # what it shares with the same set of weights in other files
    places: Sequence[int]  # of its files in the run
    score: float
    error: float
    text: str  # the score, as the report has it


def draw_candidates(
    heading: Heading,
    timeline: Timeline,
    candidates: Sequence[Entrant],
    last: Entrant,
    *,
    metric: str,
    is_share: bool,
) -> Figure:
    """The best candidate comes first, and `last` is the last epoch."""
    winner, singles = candidates[0], [one for one in candidates if not one.places[1:]]
    means = [one for one in candidates if one.places[1:]]
    shown = _unlike(means)
    heights = [3.0] + [ROW * (len(shown) + 0.4)] * bool(means)
    with sheet(heading, sum(heights) + 0.3 * len(heights) + timeline.inches) as figure:
        grid = figure.subplots(len(heights), squeeze=False, sharex=True, height_ratios=heights)
        axes = grid[0, 0]
        in_view = _limit(axes, winner, last, singles, is_share=is_share)
        _outcome(axes, winner, last, in_view)
        _series(axes, singles, last, in_view)
        if means:
            _means(axes, grid[1, 0], shown, winner)
            some = f"{len(shown)} of the {len(means):,} means" if shown != means else "each mean"
            grid[1, 0].set_title(f"the files in {some}")
        _left_out(axes, singles, len(timeline.labels))
        if winner.error:
            axes.fill([], [], color=GREY, alpha=0.25, lw=0, label="sampling error")
        axes.set_ylabel(legible(metric, 2.8))
        format_ticks(axes.yaxis, percent if is_share else "{:.6g}".format)
        axes.grid(axis="y")
        axes.legend(loc="upper left", bbox_to_anchor=(1.005, 1), borderaxespad=0, labelspacing=0.7)
        label_files(grid[-1, 0], timeline)
    return figure


def _limit(
    axes: Axes, winner: Entrant, last: Entrant, singles: Sequence[Entrant], *, is_share: bool
) -> Callable[[float], float]:
    """Set the range of scores, and return what moves a score into it.

    The first epochs, or a loss that exploded, would flatten all that matters.
    """
    distances = [abs(one.score - winner.score) for one in singles]
    reach = 4 * max(statistics.median_low(distances), winner.error)
    reach = max(reach, abs(last.score - winner.score) * is_share) or math.inf
    near = [one for one in (winner, *singles) if abs(one.score - winner.score) <= reach]
    low, high = min(x.score - x.error for x in near), max(x.score + x.error for x in near)
    if not is_share and 0 < 10 * low < high:  # as a loss that falls towards zero
        top = min(max(one.score + one.error for one in (winner, *singles)), 10 * high)
        axes.set(yscale="log", ylim=(low / 1.3, top * 1.3))
        axes.minorticks_off()
        return lambda score: min(max(score, low / 1.2), top * 1.2)
    margin = 0.07 * (high - low) or 0.05 * abs(high) or 0.05
    axes.set_ylim(low - margin, high + margin)
    return lambda score: (
        score
        if low - margin < score < high + margin
        else min(max(score, low - 0.6 * margin), high + 0.6 * margin)
    )


def _outcome(axes: Axes, winner: Entrant, last: Entrant, in_view: Callable[[float], float]) -> None:
    """Mark the winner across its files, with its sampling error, and the last epoch."""
    start, end = winner.places[0], winner.places[-1]
    axes.axhspan(
        winner.score - winner.error, winner.score + winner.error, color=GREEN, alpha=0.13, lw=0
    )
    label = f"winner: {winner.text}"
    if start < end:
        axes.plot([start, end], [winner.score] * 2, color=GREEN, lw=3.5, zorder=4, label=label)
    else:
        axes.plot(start, winner.score, "*", color=GREEN, mec="white", ms=17, zorder=6, label=label)
    place, label = (last.places[0], in_view(last.score)), f"last epoch: {last.text}"
    axes.plot(
        *place, "o", mfc="none", mec=RED, mew=2, ms=11 + 6 * (last is winner), zorder=5, label=label
    )


def _series(
    axes: Axes, singles: Sequence[Entrant], last: Entrant, in_view: Callable[[float], float]
) -> None:
    """Draw each set of weights. One that was tried in only a few files gets no line."""
    series: dict[str, list[Entrant]] = {last.series: []}
    for one in sorted(singles, key=lambda one: one.places[0]):
        series.setdefault(one.series, []).append(one)
    longest, beyond = max(map(len, series.values())), []
    ranked = sorted(series.items(), key=lambda item: -len(item[1]))
    for (name, own), colour in zip(ranked, itertools.cycle(_SERIES_COLOURS)):
        x, y = [one.places[0] for one in own], [one.score for one in own]
        # Matplotlib leaves a label that starts with `_` out of the legend.
        label = " " * name.startswith("_") + legible(name, 2) if name in dict(ranked[:6]) else None
        if len(own) > max(longest / 2, 2):
            low, high = ([one.score + sign * one.error for one in own] for sign in (-1, 1))
            axes.fill_between(x, low, high, color=colour, alpha=0.17, lw=0)
            axes.plot(x, y, "o-", color=colour, lw=1.3, ms=4 if longest < 50 else 2, label=label)
        else:
            axes.errorbar(x, y, [one.error for one in own], fmt="none", color=colour, lw=1)
            axes.plot(x, y, "D", color=colour, ms=4, label=label)
        beyond += [one for one in own if in_view(one.score) != one.score]
    if beyond:
        x, y = [one.places[0] for one in beyond], [in_view(one.score) for one in beyond]
        arrow = "v" if beyond[0].score < y[0] else "^"
        axes.plot(x, y, arrow, color=GREY, ms=4, label="off the scale")


def _unlike(means: Sequence[Entrant]) -> list[Entrant]:
    """The best few means. One with mostly the files of a better one would show nothing new."""
    shown: list[Entrant] = []
    for one in means:
        own = set(one.places)
        shares = (len(own & {*x.places}) / len(own | {*x.places}) for x in shown)
        if len(shown) < _MOST_MEANS and (
            len(means) <= _MOST_MEANS or max(shares, default=0) <= 0.6
        ):
            shown.append(one)
    return shown


def _means(axes: Axes, below: Axes, shown: Sequence[Entrant], winner: Entrant) -> None:
    """Draw the means at their scores, and below that a row with the files of each."""
    colours = [GREEN if one is winner else GREY for one in shown]
    for row, (one, colour) in enumerate(zip(shown, colours, strict=True)):
        span = one.places[0], one.places[-1]
        below.plot(span, [row, row], color=colour, lw=0.7)
        below.broken_barh([(at - 0.4, 0.8) for at in one.places], (row - 0.28, 0.56), color=colour)
    if others := [one for one in shown if one is not winner]:
        starts, ends = ([one.places[at] for one in others] for at in (0, -1))
        axes.hlines(
            [one.score for one in others], starts, ends, GREY, lw=1, label="the means below"
        )
    remarks = [f"{one.text}  {legible(one.name, 2.9)}" for one in shown]
    remark_on_rows(below, remarks, [GREEN if one is winner else BLACK for one in shown])
    below.set(ylim=(len(shown) - 0.3, -0.7), yticks=[])


def _left_out(axes: Axes, singles: Sequence[Entrant], count: int) -> None:
    if places := sorted(set(range(count)) - {one.places[0] for one in singles}):
        (crosses,) = axes.plot(places, [0] * len(places), "x", color=BLACK, label="file left out")
        crosses.set(transform=axes.get_xaxis_transform(), clip_on=False, markersize=5)
