"""Wording shared by messages and reports. Text from a file is escaped here, to be safe to print."""

import re
import shlex
import sys
import textwrap
from collections.abc import Iterable, Sequence

LONGEST_PATH = 1000  # characters; a path that the user may have to type is shown whole up to this


def printable(text: str) -> str:
    """Spell out escape codes, newlines and other invisible characters."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def decoded(data: bytes, errors: str = "strict") -> str:
    """The text of a small file: UTF-8 with or without a byte-order mark, or PowerShell's UTF-16."""
    import json

    return data.decode(json.detect_encoding(data), errors)


def shell_word(word: str) -> str:
    """Quote `word` so that pasting it into a shell gives exactly `word` back."""
    if sys.platform == "win32":
        return _windows_word(word)
    if word.isprintable():
        return shlex.quote(word)
    # Only $'...' (bash, zsh) can carry a control character without printing it.
    raw = word.encode("utf-8", "surrogatepass")
    body = "".join(
        chr(byte) if 32 <= byte < 127 and byte not in b"'\\!" else f"\\x{byte:02x}" for byte in raw
    )
    return f"$'{body}'"


def _windows_word(word: str) -> str:
    """Only double quotes work in both cmd and PowerShell, and some characters act inside them."""
    if re.fullmatch(r"[A-Za-z0-9_./:\\=+-]+", word):
        return word
    if word.isprintable() and not re.search(r'["%!`\u201c-\u201e]|\$[\w$({?^:]|\\$', word):
        return f'"{word}"'
    return '"(cannot be quoted here; see --json)"'


def shell_line(words: Iterable[str]) -> str:
    return " ".join(map(shell_word, words))


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """`1 key`, `1,200 keys`."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


class Labels(list[str]):
    """Labels that each stand for several things, so that `listed` counts the things."""

    def __init__(self, sizes: Sequence[tuple[str, int]]) -> None:
        super().__init__(label for label, _ in sizes)
        self.sizes = [size for _, size in sizes]


def listed(items: Sequence[str], most: int = 4) -> str:
    """The first few items, and how many more there are."""
    shown = ", ".join(clipped(item, 120) for item in items[:most])
    more = sum(items.sizes[most:]) if isinstance(items, Labels) else len(items) - most
    return f"{shown} and {more:,} more" if more > 0 else shown


def clipped(text: str, width: int) -> str:
    """Shorten from the middle, since both ends of a key carry meaning."""
    if len(text) <= width:
        return text
    head = (width - 3) // 2
    return f"{text[:head]}...{text[len(text) - (width - 3 - head) :]}"


def first_that_fit(items: Sequence[str], width: int) -> str:
    """As many whole items as fit, and `...` for the rest."""
    for count in range(min(len(items), width), 0, -1):
        text = ", ".join(items[:count]) + (", ..." if count < len(items) else "")
        if len(text) <= width:
            return text
    return f"{items[0][: width - 3]}..." if items else ""


def naturally(name: str) -> list[str]:
    """A key to sort by, which puts `epoch9` before `epoch10`."""
    pieces = re.split(r"([0-9]+)", name)
    return [piece.zfill(40) if place % 2 else piece for place, piece in enumerate(pieces)]


def byte_size(nbytes: float) -> str:
    """`512 B`, `1.5 MiB`."""
    if nbytes < 1024:
        return f"{nbytes:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB"):  # noqa: B007
        nbytes /= 1024
        if nbytes < 1024:
            break
    return f"{nbytes:.1f} {unit}"


def shape_text(shape: Sequence[int] | None) -> str:
    return "?" if shape is None else f"[{', '.join(map(str, shape))}]"


def bar(share: float, width: int = 20) -> str:
    """A bar for a share between 0 and 1. Anything above zero is visible."""
    return "#" * max(round(min(share, 1.0) * width), 1) if share > 0 else ""


def wrapped(text: str, first: str = "", rest: str = "  ", width: int = 80) -> list[str]:
    """Prose as lines. Keys, paths and flags are never broken."""
    return textwrap.wrap(
        printable(text),
        width,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def table(rows: Sequence[Sequence[str]], headers: Sequence[str], align: str = "") -> list[str]:
    """The lines of a plain table. `align` has `l` or `r` for each column; the default is `l`."""
    if not rows:
        return []
    from tabulate import tabulate  # slow to import, and many runs make no table

    cells = [[printable(cell) for cell in row] for row in rows]
    sides = ["right" if side == "r" else "left" for side in align.ljust(len(headers))]
    # A key such as `1e5` or `007` must not be taken for a number and spelt another way.
    return tabulate(cells, headers, colalign=sides, disable_numparse=True).split("\n")


def tie_text(group: Sequence[str]) -> str:
    """Keys that are one tensor, as `a = b`. Each is shown whole, so that it can be pasted."""
    more = f" and {len(group) - 3:,} more" * (len(group) > 3)
    return " = ".join(clipped(key, LONGEST_PATH) for key in group[:3]) + more


def ties_text(groups: Sequence[Sequence[str]]) -> str:
    more = f"; and {counted(len(groups) - 2, 'more tie')}" * (len(groups) > 2)
    return "; ".join(map(tie_text, groups[:2])) + more
