"""Saying a remedy in the keys that the user's flags and recipe would see.

Those come before a target's prefix and wrappers are settled, and a diff is made after.
"""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from ckpttool._base.globs import globs_for
from ckpttool._base.keys import ancestors
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Step
from ckpttool._weights.steps.exclude import Exclude
from ckpttool._weights.steps.rename import Move


class RuleSpelling:
    """Maps a's keys, and b's, to their spelling in a rule, where that differs."""

    def __init__(self, ours: Mapping[str, str], theirs: Mapping[str, str]) -> None:
        self._ours = dict(ours)
        self._theirs = {key: spelt for key, spelt in theirs.items() if key != spelt}

    def of(self, keys: Iterable[str]) -> list[str]:
        """For keys that a has."""
        return [self._ours.get(key, key) for key in keys]

    def in_every_way(self, keys: Collection[str]) -> list[str]:
        """The keys of either side, in each spelling against which a glob is tried."""
        others = (side[key] for side in (self._ours, self._theirs) for key in keys if key in side)
        return [*keys, *others]

    def moves(self, moves: Mapping[str, str], b: Collection[str]) -> Mapping[str, str]:
        if not self._ours and not self._theirs:
            return moves
        return {self._ours.get(old, old): self._goal(old, new, b) for old, new in moves.items()}

    def key_in_b(self) -> Mapping[str, str]:
        return {spelt: key for key, spelt in self._theirs.items()}

    def _goal(self, old: str, new: str, b: Collection[str]) -> str:
        """A key that b lacks is spelt like the key that it comes from."""
        if new != old and (new in self._theirs or (new in b and old not in self._ours)):
            return self._theirs.get(new, new)
        spelt = self._ours.get(old, old)
        shared = next(path for path in (old, *ancestors(old)) if f"{new}.".startswith(path))
        if new != old and (new in b or not spelt.endswith(old[len(shared) :])):
            return new
        return spelt.removesuffix(old[len(shared) :]) + new[len(shared) :]

    def follow(self, moves: Iterable[tuple[str, str]], b: Collection[str]) -> None:
        """Take note of keys that a remedy makes, each with a key that it comes from."""
        if self._ours or self._theirs:
            self._ours.update({new: self._goal(old, new, b) for old, new in moves})

    def worded(self, step: Step, a: Mapping[str, Any], b: Collection[str]) -> list[dict[str, Any]]:
        """The step as a recipe's steps. Call it before the step is applied to a."""
        from ckpttool._weights.recipes import wording
        from ckpttool._weights.steps.rebuild import Job, Rebuild

        state = StateDict(entries=dict(zip(self.of(a), a.values(), strict=True)))
        if isinstance(step, Move):
            spelt: Step = Move(self.moves(step.keys, b))
            self.follow(step.keys.items(), b)
        elif isinstance(step, Rebuild):
            sources = [tuple(self.of(job.sources)) for job in step.jobs]
            self.follow(((j.sources[0], new) for j in step.jobs for new in j.destinations), b)
            made = (tuple(self.of(job.destinations)) for job in step.jobs)
            spelt = dataclasses.replace(step, jobs=list(map(Job, sources, made)))
        else:
            spelt = step
        return wording.worded(spelt, state)

    def excluding(
        self, step: Exclude, keys: Sequence[str], a: Collection[str]
    ) -> list[dict[str, Any]]:
        from ckpttool._weights.recipes import wording

        own, globs = self.of(a), list(step.globs)
        if any(key in self._ours for key in keys):
            globs += globs_for(self.of(key for key in keys if key in a), own)
        return wording.excludes(list(dict.fromkeys(globs)), own)
