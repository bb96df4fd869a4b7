"""A set of weights, the steps that it has been through, and the result."""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from ckpttool._base.errors import OUR_FAULT, CheckpointError
from ckpttool._base.notes import Note, withdrawn
from ckpttool._base.text import listed
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Applied, Edit, Step
from ckpttool._weights.steps.keys import Unwrap
from ckpttool._weights.wrappers.detect import Unwrapped, unwrap

TOP = "."  # the path of weights that are the whole file


class Fate(NamedTuple):
    """What became of one stored key."""

    destination: str | None  # None if it was dropped
    reasons: tuple[str, ...]  # of the steps that touched it


class Plan(NamedTuple):
    """Some weights, with the steps applied to them so far. Making one reads no tensor data."""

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
    spared: Sequence[str] = ()  # globs of a target's keys that may go without a value
    is_ordered: bool = True  # whether the format keeps the keys in the order that they had

    @classmethod
    def of(cls, stored: StateDict, selected: str) -> "Plan":
        return cls(selected=selected, stored=stored, weights=stored)

    def noting(self, *notes: Note) -> "Plan":
        return self._replace(notes=[*self.notes, *notes])

    def withdrawing(self, code: str) -> "Plan":
        """Return the plan without the notes of this code, which a later step has made untrue."""
        return self._replace(notes=withdrawn(self.notes, code))

    def then(self, steps: Iterable[Step]) -> "Plan":
        """Return a new plan with these steps applied after this one's."""
        plan = self
        for step in steps:
            done = step.apply(plan.weights)
            _check_accounted_for(step, plan.weights, done)
            plan = plan._replace(
                weights=done.state,
                steps=plan.steps if done.state is plan.weights else [*plan.steps, step],
                edits=[*plan.edits, *done.edits] if done.edits else plan.edits,
                notes=[*plan.notes, *done.notes],
                matched=plan.matched | done.matched,
                spared=[*plan.spared, *done.spared],
            )
        return plan

    @property
    def unwrapped(self) -> Unwrapped | None:
        """What unwrapping found, if it is among the steps."""
        step = next((step for step in self.steps if isinstance(step, Unwrap)), None)
        return unwrap(self.stored, keep_averaged=step.keep_averaged) if step else None

    @property
    def wrappers(self) -> Sequence[str]:
        """The wrappers that were removed, outermost first."""
        return found.wrappers if (found := self.unwrapped) else ()

    @property
    def is_as_stored(self) -> bool:
        """Whether the file is these bare weights already, with nothing to mend."""
        is_bare = self.selected == TOP and not self.left_behind and not self.wrappers
        return is_bare and not any(edit.step.mends for edit in self.edits)

    def fates(self) -> dict[str, Fate]:
        """Return the fate of each stored key that was renamed, changed or dropped, in order."""
        fates = _fates(self.edits)
        return {key: fates[key] for key in self.stored.entries if key in fates}

    def finals(self) -> dict[str, str | None]:
        """Return each stored key with the key that it ends up as, or None if it is dropped."""
        return _finals(self.stored.entries, self.edits)

    def fates_after(self, step: Step) -> list[Fate]:
        """Return what later steps did to the first key that each of this step's edits made."""
        places = [at for at, edit in enumerate(self.edits) if edit.step is step]
        keys = (key for at in places for key in self.edits[at].destinations[:1])
        fates = _fates(self.edits[places[-1] + 1 :])
        return [fates.get(key, Fate(key, ())) for key in keys]

    def as_rules_see(self) -> dict[str, str]:
        """Map each final key to the key that a rename must match to move it, where they differ."""
        early = list(itertools.takewhile(lambda step: step.precedes_rules, self.steps))
        if early and len(early) == len(self.steps):
            return {}
        seen = Plan.of(self.stored, self.selected).then(early)
        finals = _finals(seen.weights.entries, self.edits[len(seen.edits) :])
        spelt = {} if seen.unwrapped else self.rule_keys  # the stored keys may have been kept
        pairs = ((final, spelt.get(key, key)) for key, final in finals.items() if final is not None)
        return {final: key for final, key in pairs if final != key}


def _check_accounted_for(step: Step, before: StateDict, done: Applied) -> None:
    """Raise if the step removed a key without an edit, as the result could not then name it."""
    if done.state.entries is not before.entries:
        gone = before.entries.keys() - done.state.entries.keys()
        if lost := gone.difference(*(edit.sources for edit in done.edits)):
            message = f"the step {step.name} lost {listed(sorted(lost))} without a record"
            raise CheckpointError(message, code="internal", hint=OUR_FAULT)


def _finals(keys: Iterable[str], edits: Iterable[Edit]) -> dict[str, str | None]:
    fates = _fates(edits)
    return {key: fates[key].destination if key in fates else key for key in keys}


def _fates(edits: Iterable[Edit]) -> dict[str, Fate]:
    """Follow each key through the edits. One that is split goes on as its first part."""
    fates: dict[str, Fate] = {}
    origins: dict[str, Sequence[str]] = {}  # present key -> first keys, where they differ
    for _, group in itertools.groupby(edits, lambda edit: id(edit.step)):
        own = [edit for edit in group if edit.step.reasons]
        # A step's edits happen all at once, so its sources are looked up first.
        firsts = [[k for key in edit.sources for k in origins.pop(key, (key,))] for edit in own]
        for keys, edit in zip(firsts, own, strict=True):
            new = edit.destinations[0] if edit.destinations else None
            for key in keys:
                before = fates.get(key)
                earlier = before.reasons if before and before.destination is not None else ()
                fates[key] = Fate(new, earlier + edit.step.reasons)
            for other in edit.destinations:
                origins[other] = keys if other is new else ()
    return fates
