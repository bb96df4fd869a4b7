"""A set of weights, the steps that it has been through, and the result."""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from ckpttool._base.notes import Note
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Edit, Step
from ckpttool._weights.steps.unwrap import Unwrap
from ckpttool._weights.wrappers.detect import Unwrapped, unwrap

TOP = "."  # the path of weights that are the whole file


class Fate(NamedTuple):
    """What became of one stored key."""

    destination: str | None  # None if it was dropped
    reasons: tuple[str, ...]  # of the steps that touched it


class Plan(NamedTuple):
    """Making one reads no tensor data, so a plan that is not wanted is simply thrown away."""

    selected: str  # the slash path of the weights
    stored: StateDict
    weights: StateDict  # after the steps
    steps: Sequence[Step] = ()  # those that changed something
    edits: Sequence[Edit] = ()
    notes: Sequence[Note] = ()
    matched: frozenset[Hashable] = frozenset()  # the user's rules that matched a key
    left_behind: Sequence[str] = ()  # slash paths
    is_doubtful: bool = False  # a `module` stayed, or a pickled module's code was wanting
    # Stored key -> the key that the user's rules are matched against, where that differs.
    rule_keys: Mapping[str, str] = {}

    @classmethod
    def of(cls, stored: StateDict, selected: str) -> "Plan":
        return cls(selected=selected, stored=stored, weights=stored)

    def noting(self, *notes: Note) -> "Plan":
        return self._replace(notes=[*self.notes, *notes])

    def then(self, steps: Iterable[Step]) -> "Plan":
        """A new plan, with these steps after this one's."""
        plan = self
        for step in steps:
            done = step.apply(plan.weights)
            plan = plan._replace(
                weights=done.state,
                steps=plan.steps if done.state is plan.weights else [*plan.steps, step],
                edits=[*plan.edits, *done.edits] if done.edits else plan.edits,
                notes=[*plan.notes, *done.notes],
                matched=plan.matched | done.matched,
            )
        return plan

    @property
    def unwrapped(self) -> Unwrapped | None:
        """What unwrapping found, if it is among the steps."""
        step = next((step for step in self.steps if isinstance(step, Unwrap)), None)
        return unwrap(self.stored, keep_averaged=step.keep_averaged) if step else None

    @property
    def wrappers(self) -> Sequence[str]:
        """Those that were removed, outermost first."""
        return found.wrappers if (found := self.unwrapped) else ()

    @property
    def is_as_stored(self) -> bool:
        """Whether the file is these bare weights already, with nothing to mend."""
        is_bare = self.selected == TOP and not self.left_behind and not self.wrappers
        return is_bare and not any(edit.step.mends for edit in self.edits)

    def fates(self) -> dict[str, Fate]:
        """For each stored key that was renamed, reshaped or dropped, in the stored order."""
        fates: dict[str, Fate] = {}
        origins: dict[str, str] = {}  # present key -> stored key, where they differ
        for _, group in itertools.groupby(self.edits, lambda edit: id(edit.step)):
            edits = [edit for edit in group if edit.step.reasons and len(edit.sources) == 1]
            # A step's edits happen all at once, so its sources are looked up first.
            keys = [origins.pop(edit.sources[0], edit.sources[0]) for edit in edits]
            for key, edit in zip(keys, edits, strict=True):
                new = edit.destinations[0] if edit.destinations else None
                before = fates.get(key)
                earlier = before.reasons if before and before.destination is not None else ()
                fates[key] = Fate(new, earlier + edit.step.reasons)
                if new is not None:
                    origins[new] = key
        return {key: fates[key] for key in self.stored.entries if key in fates}

    def as_rules_see(self) -> dict[str, str]:
        """Final key -> the key that a rename must match to move it, where the two differ."""
        if all(isinstance(step, Unwrap) for step in self.steps) and self.steps:
            return {}
        fates = self.fates()
        finals = (
            (key, fates[key].destination if key in fates else key) for key in self.stored.entries
        )
        pairs = (
            (final, self.rule_keys.get(key, key)) for key, final in finals if final is not None
        )
        return {final: seen for final, seen in pairs if final != seen}
