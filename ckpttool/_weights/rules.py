"""The user's instructions about keys: `--select`, `--no-unwrap`, `--rename` and `--exclude`."""

import fnmatch
import glob
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.keys import ancestors, join, leaf, parent
from ckpttool._base.text import shell_line

REGEX = "re:"

Rename = tuple[str, str]


@dataclass(frozen=True, slots=True, kw_only=True)
class KeyRules:
    select: str | None = None
    unwrap: bool = True
    renames: Sequence[Rename] = ()
    excludes: Sequence[str] = ()
    verify: bool = True  # whether CRCs are checked

    @classmethod
    def from_arguments(
        cls,
        select: str | None,
        rename: Mapping[str, str] | None,
        exclude: str | Iterable[str],
        unwrap: bool = True,
    ) -> "KeyRules":
        """From the library's keyword arguments."""
        try:
            renames = [(_segment(old), _segment(new)) for old, new in dict(rename or {}).items()]
        except (TypeError, ValueError):
            raise bad_argument("rename maps OLD to NEW", 'write rename={"old": "new"}') from None
        try:
            # Iterated, a lone "head.*" would hold the glob "*" and exclude everything.
            globs = [exclude] if isinstance(exclude, str) else [*map(_segment, exclude or ())]
        except TypeError:
            raise bad_argument("exclude lists globs", 'write exclude=["head.*"]') from None
        path = None if select is None else str(select)
        return cls(select=path, unwrap=unwrap, renames=renames, excludes=globs)


def _segment(value: object) -> str:
    """A number stands for its text, as an index in a `Sequential` does."""
    if not isinstance(value, str) and type(value) is not int:
        raise TypeError
    return str(value)


class Renamer:
    """Applies `--rename` rules; the first that matches a key wins."""

    def __init__(self, rules: Sequence[Rename]) -> None:
        self._rules = rules
        self._prefixes: dict[str, list[int]] = {}  # indexed, since there may be thousands
        self._patterns: dict[int, re.Pattern[str]] = {}
        self._matched: set[int] = set()
        for number, (old, new) in enumerate(rules):
            if old.startswith(REGEX):
                self._patterns[number] = _compile(old, new)
            elif old.removesuffix("."):
                self._prefixes.setdefault(old.removesuffix("."), []).append(number)
            else:
                hint = f"to add a prefix, use {rename_flag('re:^', new.removesuffix('.') + '.')}"
                raise bad_argument("--rename needs a non-empty OLD", hint)

    def __call__(self, key: str) -> str:
        matches = [number for number, regex in self._patterns.items() if regex.search(key)]
        if self._prefixes:
            for path in (key, *ancestors(key)):
                matches += self._prefixes.get(path, ())
        if not matches:
            return key
        self._matched.update(matches)
        first = min(matches)
        old, new = self._rules[first]
        if first in self._patterns:
            return self._patterns[first].sub(new, key)
        return join(new.removesuffix("."), key[len(old.removesuffix(".")) + 1 :])

    def unmatched(self) -> list[Rename]:
        return [rule for number, rule in enumerate(self._rules) if number not in self._matched]


def _compile(old: str, new: str) -> re.Pattern[str]:
    try:
        regex = re.compile(old.removeprefix(REGEX))
        regex.sub(new, "")  # checks the replacement's escapes and groups
    except (re.error, IndexError) as error:
        raise CheckpointError(
            f"{rename_flag(old, new)} is not a valid regular expression: {error}",
            code="bad-rule",
            hint="see Python's `re` module; quote the rule so that the shell leaves it alone",
        ) from None
    return regex


class Excluder:
    """Says whether an `--exclude` glob matches a key.

    There may be thousands, so each is filed under its longest run of literal segments:
    `layers.*.experts.7.*` is only tried on keys that have the segments `experts.7`.
    """

    def __init__(self, globs: Sequence[str]) -> None:
        self._unmatched = dict.fromkeys(globs)
        self._filed: dict[tuple[str, ...], list[str]] = {}
        for text in self._unmatched:
            self._filed.setdefault(_literal_run(text), []).append(text)
        self._anywhere = self._filed.pop((), [])
        self._lengths: dict[str, set[int]] = {}  # of the runs that start with each segment
        for run in self._filed:
            self._lengths.setdefault(run[0], set()).add(len(run))

    def __bool__(self) -> bool:
        return bool(self._filed or self._anywhere)

    def __call__(self, key: str) -> bool:
        segments, globs = tuple(key.split(".")), self._anywhere
        for start, segment in enumerate(segments):
            for length in self._lengths.get(segment, ()):
                if filed := self._filed.get(segments[start : start + length]):
                    globs = globs + filed
        matches = [text for text in globs if _glob_matches(text, key)]
        for text in matches:
            self._unmatched.pop(text, None)
        return bool(matches)

    def unmatched(self) -> list[str]:
        return list(self._unmatched)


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


def rename_flag(old: str, new: str) -> str:
    return shell_line(["--rename", old, new])


def exclude_flags(keys: Sequence[str], among: Iterable[str]) -> str:
    return shell_line(exclude_words(keys, among))


def exclude_words(keys: Sequence[str], among: Iterable[str]) -> list[str]:
    return [word for text in exclude_globs(keys, among) for word in ("--exclude", text)]


def exclude_globs(keys: Sequence[str], among: Iterable[str]) -> list[str]:
    """A few globs that match all of `keys`, and no other key of `among`."""
    chosen = set(keys)
    others = [key for key in among if key not in chosen]
    taken_paths = {
        path for path in {parent(key) for key in others} for path in (path, *ancestors(path))
    }
    taken_leaves = {leaf(key) for key in others}

    def by_subtree(key: str) -> str:
        free = [path for path in ancestors(key) if path and path not in taken_paths]
        return f"{glob.escape(free[-1])}.*" if free else glob.escape(key)

    def by_leaf(key: str) -> str:
        name = leaf(key)
        if name in taken_leaves:
            return by_subtree(key)
        if len(taken_leaves) > 1000 or any(other.endswith(name) for other in taken_leaves):
            return f"*.{glob.escape(name)}" if "." in key else glob.escape(key)
        return f"*{glob.escape(name)}"

    choices = [list(dict.fromkeys(map(spell, keys))) for spell in (by_subtree, by_leaf)]
    return min(choices, key=len)
