"""Our figure, its style and its font. Only this module imports matplotlib as it is loaded."""

import contextlib
import functools
import io
import threading
from collections.abc import Container, Iterator, Mapping
from typing import Any

import matplotlib
import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.textpath import text_to_path

_FONT = "DejaVu Sans"  # which comes with matplotlib
_STYLE: dict[str, Any] = {
    "font.family": [_FONT, "sans-serif"], "font.size": 9, "text.color": "#222222",
    "text.parse_math": False,  # a key may hold `$`
    "axes.spines.top": False, "axes.spines.right": False, "axes.edgecolor": "#999999",
    "axes.axisbelow": True, "axes.formatter.useoffset": False, "axes.titlelocation": "left",
    "axes.titlesize": 10, "grid.color": "#e8e8e8", "legend.frameon": False,
    "xtick.color": "#999999", "xtick.labelcolor": "#222222",
    "ytick.color": "#999999", "ytick.labelcolor": "#222222",
    "savefig.dpi": 130, "svg.fonttype": "none", "svg.hashsalt": "ckpttool",
}  # fmt: skip
_STYLE_LOCK = threading.RLock()


class Picture(Figure):
    """A figure that a notebook shows, although pyplot has never heard of it."""

    def _repr_png_(self) -> bytes:
        return rendered(self, "png", {})


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Use our settings within the block. Threads take turns, so the user's always come back."""
    with _STYLE_LOCK, matplotlib.style.context(["default", _STYLE]):
        yield


def rendered(figure: Figure, kind: str, metadata: Mapping[str, str | None]) -> bytes:
    """Return the bytes of a `png`, `svg` or `pdf` file."""
    with styled():
        figure.savefig(data := io.BytesIO(), format=kind, metadata=dict(metadata))
    return data.getvalue()


@functools.cache
def glyphs() -> Container[int]:
    """Return the characters that the font has in both weights, as code points."""
    fonts = (FontProperties(family=[_FONT], weight=weight) for weight in ("normal", "bold"))
    regular, bold = (get_font(findfont(font)).get_charmap().keys() for font in fonts)
    return regular & bold


def inches_of(text: str, size: float, weight: str) -> float:
    """Return the width of one line."""
    font = FontProperties(family=[_FONT], size=size, weight=weight)
    return float(text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]) / 72
