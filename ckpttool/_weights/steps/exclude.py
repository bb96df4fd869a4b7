"""The steps that leave keys out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool._base.globs import GlobSet, globs_for
from ckpttool._base.hints import Words, spelt
from ckpttool._base.keys import folded
from ckpttool._base.notes import Note
from ckpttool._base.options import Option
from ckpttool._base.text import counted, listed
from ckpttool._weights.rules import KeyRules
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Applied, Step, moving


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
