"""The steps that only change keys: unwrapping, renaming and leaving out."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.hints import Words, option, phrase, spelt
from ckpttool._base.keys import GlobSet, ancestors, folded, globs_for, join
from ckpttool._base.notes import Note
from ckpttool._base.options import Option
from ckpttool._base.text import counted, listed
from ckpttool._weights.rules import KeyRules, RenameRule
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Applied, Step, edits_of, moving
from ckpttool._weights.wrappers.detect import unwrap

# The steps that leave keys out.


@dataclass(frozen=True, eq=False)
class Exclude(Step):
    """Leave out the keys that any glob matches, such as `head.*`."""

    name = "exclude"
    reasons = ("excluded",)

    globs: tuple[str, ...]
    # Whether a target's keys that match, and that no later step makes, keep their own values.
    # Where the user's rules ask for the step, the target has lost those keys already.
    spares: bool = False

    @classmethod
    def from_rules(cls, rules: KeyRules) -> "Exclude | None":
        return cls(tuple(rules.excludes)) if rules.excludes else None

    @classmethod
    def just(cls, keys: Sequence[str], among: Iterable[str]) -> "Exclude":
        """The step that excludes all of `keys`, and no other key of `among`."""
        return cls(tuple(globs_for(keys, among)), spares=True)

    def apply(self, state: StateDict) -> Applied:
        globs = GlobSet(self.globs)
        done = moving(self, state, {key: key for key in state.entries if not globs(key)})
        notes = excluded_notes([edit.sources[0] for edit in done.edits])
        if self.spares:
            return done._replace(notes=notes, spared=self.globs)
        return done._replace(notes=notes, matched=frozenset(globs.matched))

    def saved(self) -> dict[str, Any]:
        return {"globs": self.globs}

    def options(self) -> list[Option]:
        return [Option("exclude", (text,)) for text in self.globs]


@dataclass(frozen=True, eq=False)
class Drop(Step):
    """Leave out exactly these keys, where a target settles which they are."""

    name = "drop"

    keys: tuple[str, ...]
    reasons: tuple[str, ...] = ("fitted",)

    def apply(self, state: StateDict) -> Applied:
        gone = set(self.keys)
        return moving(self, state, {key: key for key in state.entries if key not in gone})

    def saved(self) -> dict[str, Any]:
        return {"keys": self.keys}


def excluded_notes(keys: Sequence[str]) -> list[Note]:
    if not keys:
        return []
    return [Note("excluded", f"excluded {counted(len(keys), 'key')}: {listed(folded(keys))}")]


def how_to_exclude(keys: Sequence[str], among: Iterable[str]) -> Words:
    """The options that exclude just these keys, for a hint."""
    return spelt(Exclude.just(keys, among).options())


# The steps that give keys other names.

REGEX = "re:"


@dataclass(frozen=True, eq=False)
class Rename(Step):
    """Rename by rules: with `("old", "new")`, `old.0.bias` becomes `new.0.bias`."""

    name = "rename"
    reasons = ("renamed",)

    rules: tuple[RenameRule, ...]

    @classmethod
    def from_rules(cls, rules: KeyRules) -> "Rename | None":
        return cls(tuple(rules.renames)) if rules.renames else None

    def apply(self, state: StateDict) -> Applied:
        renamer = Renamer(self.rules)
        done = moving(self, state, {key: renamer(key) for key in state.entries})
        notes = [
            Note("renamed", f"renamed {counted(len(done.edits), 'key')}, such as {old} to {new}")
            for (old,), (new,), _ in done.edits[:1]
        ]
        return done._replace(notes=notes, matched=renamer.matched())

    def options(self) -> list[Option]:
        return [Option("rename", rule) for rule in self.rules]


@dataclass(frozen=True, eq=False)
class Move(Step):
    """Rename many keys at once, each to the name that a target has for it."""

    name = "move"

    keys: Mapping[str, str]
    reasons: tuple[str, ...] = ("fitted",)

    def apply(self, state: StateDict) -> Applied:
        return moving(self, state, {key: self.keys.get(key, key) for key in state.entries})

    def saved(self) -> dict[str, Any]:
        return {"keys": self.keys}


class Renamer:
    """Applies rename rules; the first that matches a key wins."""

    def __init__(self, rules: Sequence[RenameRule]) -> None:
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
                hint = phrase(
                    "to add a prefix, use {}", option("rename", "re:^", f"{new.rstrip('.')}.")
                )
                raise bad_argument(phrase("{rename} needs a non-empty OLD"), hint)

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

    def matched(self) -> frozenset[RenameRule]:
        return frozenset(self._rules[number] for number in self._matched)


def _compile(old: str, new: str) -> re.Pattern[str]:
    try:
        regex = re.compile(old.removeprefix(REGEX))
        regex.sub(new, "")  # checks the replacement's escapes and groups
    except (re.error, IndexError) as error:
        raise CheckpointError(
            phrase("{} is not a valid regular expression: {}", option("rename", old, new), error),
            code="bad-rule",
            hint="see Python's `re` module; quote the rule so that the shell leaves it alone",
        ) from None
    return regex


# The step that takes wrappers out of keys.


@dataclass(frozen=True, eq=False)
class Unwrap(Step):
    """Remove the wrappers that the keys give evidence of: `module.fc.bias` becomes `fc.bias`.

    What there is to say of it depends on later steps, so its notes come from `wrappers.wording`.
    """

    name = "unwrap"
    precedes_rules = True
    reasons = ("unwrapped",)

    keep_averaged: bool = False  # AveragedModel's own level, which resuming needs

    @classmethod
    def from_rules(cls, rules: KeyRules) -> "Unwrap | None":
        return cls(rules.keep_averaged) if rules.unwrap else None

    def apply(self, state: StateDict) -> Applied:
        found = unwrap(state, keep_averaged=self.keep_averaged)
        return Applied(found.weights, edits_of(self, state, found.moves) if found.wrappers else ())
