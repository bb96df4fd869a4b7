"""The user's instructions about keys: `--select`, `--no-unwrap`, `--rename` and `--exclude`."""

import fnmatch
import glob
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from ckpttool._core.errors import CheckpointError, bad_argument
from ckpttool._core.keys import ancestors, join, leaf, parent
from ckpttool._core.text import shell_line

REGEX = "re:"

Rename = tuple[str, str]


@dataclass(frozen=True, slots=True, kw_only=True)
class KeyRules:
    select: str | None = None
    unwrap: bool = True
    renames: Sequence[Rename] = ()
    excludes: Sequence[str] = ()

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
    """Says whether an `--exclude` glob matches a key."""

    def __init__(self, globs: Sequence[str]) -> None:
        self._tests: dict[str, Callable[[str], object]] = {
            text: re.compile(fnmatch.translate(text)).match for text in globs
        }
        self._matched: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._tests)

    def __call__(self, key: str) -> bool:
        matches = [text for text, test in self._tests.items() if test(key)]
        self._matched.update(matches)
        return bool(matches)

    def unmatched(self) -> list[str]:
        return [text for text in self._tests if text not in self._matched]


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
