"""Matching keys with globs, and finding globs for keys."""

import fnmatch
import itertools
import re
from collections.abc import Iterable, Sequence

from ckpttool._base.keys import ancestors, leaf, parent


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
