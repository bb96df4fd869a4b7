"""What all pictures share: a sheet under a title, safe text, the colours and the kinds of axis."""

from __future__ import annotations

import contextlib
import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.text import clipped, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

# People who cannot tell red from green can tell these apart.
BLUE, SKY, GREEN, ORANGE, RED = "#0072b2", "#7fb8dc", "#009e73", "#e69f00", "#d5430b"
PURPLE, GREY, BLACK = "#cc79a7", "#8c8c8c", "#222222"

ROW = 0.22  # inches, for a line of text

_WIDTH, _MARGIN = 9.0, 0.15  # inches
_MOST_CHARACTERS, _MOST_LINES, _MOST_TICKS = 120, 5, 13


class Heading(NamedTuple):
    title: str  # the answer
    details: Sequence[str] = ()


class Timeline(NamedTuple):
    """A run's files along an axis, at 0, 1, 2 and so on."""

    unit: str  # such as `epoch`; empty if the labels are names
    labels: Sequence[str]

    @property
    def inches(self) -> float:
        """The height of the labels. Names are slanted."""
        return 0.5 if self.unit else 0.9


def need_matplotlib() -> None:
    try:
        import ckpttool._plot.figure  # noqa: F401
    except ImportError as error:
        raise CheckpointError(
            f"a picture needs matplotlib, from the extra `plot`: {error}",
            code="missing-extra",
            hint="pip install 'ckpttool[plot]'",
        ) from None
    except ValueError as error:  # as where a notebook passes its backend to another environment
        message = f"matplotlib cannot start: {clipped(str(error), 200)}"
        raise bad_argument(message, "unset MPLBACKEND, since no backend is needed") from None


@contextlib.contextmanager
def sheet(heading: Heading, inches: float) -> Iterator[Figure]:
    """Give a figure with this much room below its heading. Draw on it within the block."""
    need_matplotlib()
    from matplotlib.layout_engine import ConstrainedLayoutEngine

    from ckpttool._plot.figure import Picture, styled

    with styled():
        title = _lines(heading.title, 13, "bold")
        details = [line for one in heading.details for line in _lines(one, 9.5, "normal")]
        below_title = _MARGIN + 0.24 * len(title) + 0.04
        height = below_title + 0.18 * len(details) + _MARGIN + inches
        layout = ConstrainedLayoutEngine(w_pad=_MARGIN, h_pad=0.07, rect=(0, 0, 1, inches / height))
        figure, left = Picture((_WIDTH, height), layout=layout), _MARGIN / _WIDTH
        figure.suptitle(
            "\n".join(title), x=left, y=1 - _MARGIN / height, ha="left", size=13, weight="bold"
        )
        top = 1 - below_title / height
        figure.text(left, top, "\n".join(details), va="top", size=9.5, color="#555555")
        yield figure
        if figure.axes:  # ticks are made on first use, and would then get the user's style
            figure.draw_without_rendering()


def heading_alone(heading: Heading) -> Figure:
    """Return the picture for an answer that has nothing to chart."""
    with sheet(heading, 0.15) as figure:
        return figure


def legible(text: str, inches: float = 3.1) -> str:
    """Shorten the text to this width, and spell out what is invisible or not in the font."""
    from ckpttool._plot.figure import glyphs, inches_of

    short = printable(clipped(text, _MOST_CHARACTERS))
    text = short = "".join(c if ord(c) in glyphs() else ascii(c)[1:-1] for c in short)
    while (width := inches_of(short, 9, "normal")) > inches:
        short = clipped(text, int(len(short) * inches / width))
    return short


def in_prose(layer: str) -> str:
    """`layer 4` for a child of a Sequential, whose name alone would read as a number."""
    return "layer " * layer[:1].isdigit() + layer


def _lines(text: str, size: float, weight: str) -> list[str]:
    """Wrap the text to the sheet."""
    from ckpttool._plot.figure import inches_of

    text = " ".join(legible(word, 4.5) for word in text[:2000].split(" ") if word)
    for width in range(int(1100 / size), 20, -4):
        lines = textwrap.wrap(text, width, break_on_hyphens=False, max_lines=_MOST_LINES)
        if all(inches_of(line, size, weight) < _WIDTH - 3 * _MARGIN for line in lines):
            break
    return lines


def name_rows(axes: Axes, names: Sequence[str], places: Sequence[int] | None = None) -> None:
    """Name the rows at these places, which are 0, 1, 2 and so on by default, from the top down."""
    places = range(len(names)) if places is None else places
    axes.set_yticks(places, [legible(name) for name in names])
    axes.set_ylim(len(names) - 0.3, -0.7)
    axes.tick_params(axis="y", length=0)


def stress_row(axes: Axes, row: int, colour: str) -> None:
    axes.get_yticklabels()[row].set(color=colour, weight="bold")


def remark_on_rows(axes: Axes, remarks: Sequence[str], colours: Sequence[str]) -> None:
    """Write a column of text to the right of the rows."""
    place = axes.get_yaxis_transform()
    for row, (text, colour) in enumerate(zip(remarks, colours, strict=True)):
        axes.text(1.015, row, legible(text, 3.6), transform=place, va="center", color=colour)


def format_ticks(axis: Axis, text: Callable[[float], str]) -> None:
    axis.set_major_formatter(lambda value, _: text(value))


def percent(share: float) -> str:
    """`12.5%`, `0.003%`, `1,200%`."""
    return f"{100 * share:,.0f}%" if 1 <= abs(share) < 1e4 else f"{100 * share:.3g}%"


def use_decades(axes: Axes, least: float, most: float, text: Callable[[float], str]) -> None:
    """Make the vertical axis logarithmic, if these values lie far apart."""
    if least > 0 and most / least > 30:
        axes.set_yscale("log")
        axes.minorticks_off()
    format_ticks(axes.yaxis, text)


def label_files(axes: Axes, timeline: Timeline) -> None:
    """Put a run's files on the horizontal axis. Of many, those with round numbers are labelled."""
    texts, is_named = [legible(one, 1.6) for one in timeline.labels], not timeline.unit
    count = len(texts)
    most = _MOST_TICKS if is_named else min(_MOST_TICKS, 64 // (max(map(len, texts)) + 2))
    power = 10 ** max(math.floor(math.log10(count / most)), 0)
    every = next(step * power for step in (1, 2, 5, 10) if step * power * most >= count)
    start = min(range(every), key=lambda at: sum(len(t.rstrip("0,")) for t in texts[at::every][:4]))
    slant = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if is_named else {}
    start *= not is_named
    axes.set_xticks(range(start, count, every), texts[start::every], minor=False, **slant)
    margin = max(0.5, count / 60)
    axes.set(xlim=(-margin, count - 1 + margin), xlabel=timeline.unit)
