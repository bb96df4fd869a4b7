"""The steps that give keys other names."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.hints import option, phrase
from ckpttool._base.keys import ancestors, join
from ckpttool._base.notes import Note
from ckpttool._base.options import Option
from ckpttool._base.text import counted
from ckpttool._weights.rules import KeyRules, RenameRule
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Applied, Step, moving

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
