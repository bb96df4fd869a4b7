"""Keys as dotted paths: taking them apart, folding repeated ones, and matching them with globs."""

import fnmatch
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from ckpttool._base.text import Labels

# Keys as dotted paths, and folding their repeated blocks for display.


def parent(key: str) -> str:
    return key.rpartition(".")[0]


def leaf(key: str) -> str:
    return key.rpartition(".")[2]


def join(path: str, rest: str) -> str:
    return f"{path}.{rest}" if path and rest else path or rest


def ancestors(key: str) -> Iterator[str]:
    """The module paths above `key`, innermost first and ending with the root's, ""."""
    while key:
        key = parent(key)
        yield key


def first_segments(keys: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(key.partition(".")[0] for key in keys))


def is_extra_state(key: str) -> bool:
    """Whether a module's `get_extra_state` made this entry, which is then its own business."""
    return leaf(key) == "_extra_state"


def is_index(segment: str) -> bool:
    return segment.isascii() and segment.isdigit() and len(segment) < 10


@functools.lru_cache(maxsize=1 << 12)
def pattern(key: str) -> str:
    """`key` with every index as `#`, so that repeated blocks coincide."""
    return ".".join(["#" if segment.isdigit() else segment for segment in key.split(".")])


def ranges(numbers: Iterable[int]) -> str:
    """`3`, `{0..31}` or `{0,2,5..7}`."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    parts = [str(first) if first == last else f"{first}..{last}" for first, last in runs]
    return parts[0] if parts[0].isdigit() and len(parts) == 1 else f"{{{','.join(parts)}}}"


def fold(keys: Iterable[str]) -> list[tuple[str, list[str]]]:
    """Group keys that differ only in their indices: (`layers.{0..31}.bias`, its keys).

    A label expands to exactly its keys, so a ragged family is split rather than overstated.
    """
    families: dict[str, list[str]] = {}
    for key in keys:
        families.setdefault(pattern(key), []).append(key)
    return [group for family in families.values() for group in _fold_family(family)]


def _fold_family(family: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Join keys that differ only in their numbers, as `blocks.{0-3}.w`, with the keys of each."""
    segments, width = ".".join(family).split("."), family[0].count(".") + 1
    columns = [segments[position::width] for position in range(width)]
    varying = [column for column in columns if len(set(column)) > 1]
    if len(varying) == 1 and all(map(is_index, varying[0])):  # the usual case, and far quicker
        parts = (ranges(map(int, c)) if c is varying[0] else c[0] for c in columns)
        return [(".".join(parts), list(family))]
    rows = {row: [key] for row, key in zip(zip(*columns, strict=True), family, strict=True)}
    for position in reversed(range(width)):
        if len(rows) == 1 or not all(is_index(row[position]) for row in rows):
            continue
        alike: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
        for row in rows:
            alike.setdefault(row[:position] + row[position + 1 :], []).append(row)
        folded = {}
        for rest, members in alike.items():
            label = members[0][position]
            if len(members) > 1:
                label = ranges(int(row[position]) for row in members)
            keys = [key for row in members for key in rows[row]]
            folded[(*rest[:position], label, *rest[position:])] = keys
        rows = folded
    return [(".".join(row), keys) for row, keys in rows.items()]


def folded(keys: Iterable[str]) -> list[str]:
    return Labels([(label or "(top level)", len(group)) for label, group in fold(keys)])


def layer_text(path: str) -> str:
    return path or "the model itself"


# Matching keys with globs, and finding globs for keys.


class GlobSet:
    """Says whether any of some globs matches a key.

    There may be thousands, so each is filed under its longest run of literal segments:
    `layers.*.experts.7.*` is only tried on keys that have the segments `experts.7`.
    """

    def __init__(self, globs: Sequence[str]) -> None:
        self.matched: set[str] = set()
        self._filed: dict[tuple[str, ...], list[str]] = {}
        for text in dict.fromkeys(globs):
            self._filed.setdefault(_literal_run(text), []).append(text)
        self._anywhere = self._filed.pop((), [])
        self._lengths: dict[str, set[int]] = {}  # of the runs that start with each segment
        for run in self._filed:
            self._lengths.setdefault(run[0], set()).add(len(run))

    def __call__(self, key: str) -> bool:
        segments, globs = tuple(key.split(".")), self._anywhere
        for start, segment in enumerate(segments):
            for length in self._lengths.get(segment, ()):
                if filed := self._filed.get(segments[start : start + length]):
                    globs = globs + filed
        matches = [text for text in globs if _glob_matches(text, key)]
        self.matched.update(matches)
        return bool(matches)


def _literal_run(text: str) -> tuple[str, ...]:
    """The most consecutive segments without a wildcard."""
    text, bracket, _ = text.partition("[")  # a dot between brackets divides no segments
    segments = (text + "*" * len(bracket)).split(".")
    runs = itertools.groupby(segments, lambda segment: "*" in segment or "?" in segment)
    return max((tuple(run) for is_wild, run in runs if not is_wild), key=len, default=())


def _glob_matches(text: str, key: str) -> bool:
    head, star, tail = text.partition("*")
    if "*" in tail or "?" in text or "[" in text:
        return fnmatch.fnmatchcase(key, text)
    # The usual globs, without the cost of compiling each one.
    return key.startswith(head) and key[len(head) :].endswith(tail) if star else key == text


def globs_for(keys: Sequence[str], among: Iterable[str]) -> list[str]:
    """A few globs that match all of `keys`, and no other key of `among`."""
    chosen = set(keys)
    others = [key for key in among if key not in chosen]
    taken_paths = {
        path for path in {parent(key) for key in others} for path in (path, *ancestors(path))
    }
    taken_leaves = {leaf(key) for key in others}

    def by_subtree(key: str) -> str:
        free = [path for path in ancestors(key) if path and path not in taken_paths]
        return f"{_escaped(free[-1])}.*" if free else _escaped(key)

    def by_leaf(key: str) -> str:
        name = leaf(key)
        if name in taken_leaves:
            return by_subtree(key)
        if len(taken_leaves) > 1000 or any(other.endswith(name) for other in taken_leaves):
            return f"*.{_escaped(name)}" if "." in key else _escaped(key)
        return f"*{_escaped(name)}"

    choices = [list(dict.fromkeys(map(spell, keys))) for spell in (by_subtree, by_leaf)]
    return min(choices, key=len)


def _escaped(text: str) -> str:
    return re.sub(r"[*?[]", r"[\g<0>]", text)
