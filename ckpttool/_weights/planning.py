"""From a checkpoint to its plan: choosing the set of weights, and holding the user's rules."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.notes import Note
from ckpttool._base.text import listed, shell_word
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._tensor.equality import same_value
from ckpttool._weights.finding import select
from ckpttool._weights.finding.candidates import Candidate, candidate_at, doubt_notes, path_text
from ckpttool._weights.plan import Draft
from ckpttool._weights.rules import Excluder, KeyRules, Renamer, rename_flag
from ckpttool._weights.state_dict import Plan, Target
from ckpttool._weights.wrappers.detect import may_hold_a_wrapper, unwrap

Judge = Callable[[Plan], bool]  # whether a plan fits its target


class Normalizer:
    """Applies one set of rules to one or more checkpoints. Call `check_rules` after the last."""

    def __init__(self, rules: KeyRules) -> None:
        self.rules = rules
        self._renamer = Renamer(rules.renames)
        self._excluder = Excluder(rules.excludes)
        self._examples = self._renamed_examples = ""  # keys as each kind of rule sees them

    def plan(self, checkpoint: Checkpoint, fitting: tuple[Target, Judge] | None = None) -> Plan:
        return self._plan(checkpoint, self.rules.select, "--select", fitting)

    def plan_reference(self, checkpoint: Checkpoint, path: str | None) -> Plan:
        """For the second file of a diff, which renames leave alone."""
        return self._plan(checkpoint, path, "--select-b", None)

    def draft(
        self, candidate: Candidate, *, rename: bool = True, keep_averaged: bool = False
    ) -> Draft:
        draft = Draft(candidate.weights)
        if self.rules.unwrap:
            draft.unwrap(keep_averaged=keep_averaged)
        self._examples = self._examples or _ends(draft.weights.entries)
        if rename and self.rules.renames:
            draft.rename(self._renamer)
        if self._excluder:
            self._renamed_examples = self._renamed_examples or _ends(draft.weights.entries)
            draft.exclude(self._excluder)
        return draft

    def check_rules(self) -> None:
        """A rule that matched nothing is a mistake that would otherwise go unnoticed."""
        for old, new in self._renamer.unmatched():
            hint = f"OLD is re:PATTERN, or whole leading segments of keys like {self._examples}"
            raise CheckpointError(
                f"{rename_flag(old, new)} matches no key{self._too_late(old)}",
                code="bad-rule",
                hint=hint,
            )
        for glob in self._excluder.unmatched():
            hint = f"a glob, such as 'head.*', must match whole keys like {self._renamed_examples}"
            message = f"--exclude {shell_word(glob)} matches no key{self._too_late(glob)}"
            raise CheckpointError(message, code="bad-rule", hint=hint)

    def _too_late(self, rule: str) -> str:
        """Keys pasted from torch's error still have their wrappers."""
        is_late = self.rules.unwrap and may_hold_a_wrapper(rule)
        return ", as wrappers are removed first" if is_late else ""

    def _plan(
        self,
        checkpoint: Checkpoint,
        path: str | None,
        flag: str,
        fitting: tuple[Target, Judge] | None,
    ) -> Plan:
        candidates = select.choices(checkpoint, path, flag)
        if not any(candidate.weights.entries for candidate in candidates):
            raise select.no_weights(checkpoint, path)
        target = fitting and self._without_excluded(fitting[0])

        @functools.cache  # choosing among several sets asks for each plan more than once
        def plan_of(candidate: Candidate) -> Plan:
            draft = self.draft(candidate, rename=flag == "--select")
            if target:
                self._fit(draft, target, candidate, checkpoint.name)
            return draft.plan(candidate.path)

        was_split = path is None or len(candidates) > 1  # and not by the user's own prefix
        if (
            fitting
            and was_split
            and (whole := _whole_that_fits(candidates, checkpoint.name, fitting[0]))
        ):
            candidates = [whole]
        chosen, notes = candidates[0], []
        if len(candidates) > 1:
            chosen, note = _choose(candidates, plan_of, fitting, checkpoint.name, flag)
            notes.append(note)
        plan = plan_of(chosen)
        kept = dataclasses.replace(chosen.weights, strays=plan.weights.strays)
        left = select.left_behind(checkpoint, dataclasses.replace(chosen, weights=kept))
        if left:
            taken = (
                "" if plan.selected == path_text(()) else f"took the weights at {plan.selected}; "
            )
            notes.append(Note("left-behind", f"{taken}left behind {listed(left, 6)}"))
        elif chosen.steps and path is None:
            notes.append(Note("selected", f"took the weights at {plan.selected}"))
        if not (target or chosen.prefix or self.rules.renames) and flag == "--select":
            notes += select.lightning_notes(checkpoint, chosen, plan.weights.entries)
        if path is None and not any(note.code == "identical" for note in notes):
            notes += select.passed_over_averages(checkpoint, chosen, left)
        if path is None and not target:
            notes += doubt_notes(chosen)
        notes = [*checkpoint.notes, *chosen.notes, *notes, *plan.notes]
        return dataclasses.replace(plan, left_behind=left, notes=notes)

    def _fit(self, draft: Draft, target: Target, candidate: Candidate, name: str) -> None:
        def several(prefixes: list[str]) -> Exception:
            paths = [
                path_text((*candidate.steps, f"{candidate.prefix}.{p}".lstrip(".")))
                for p in prefixes
            ]
            return select.ambiguous(name, paths, "--select", f" with the keys of {target.name}")

        if self.rules.unwrap:
            draft.respell(target, several)
        if self._excluder:  # a glob may be written in the target's spelling
            draft.exclude(self._excluder)
        draft.complete(target)

    def _without_excluded(self, target: Target) -> Target:
        entries, moves = target.weights.entries, unwrap(target.weights).moves
        bare = {key: new for key, new in moves.items() if key != new}
        test = self._excluder
        excluded = [key for key in entries if test(key) or test(bare.get(key, key))] if test else []
        gone = set(excluded)
        kept = {key: value for key, value in entries.items() if key not in gone}
        return dataclasses.replace(
            target,
            weights=dataclasses.replace(target.weights, entries=kept),
            excluded=excluded,
            followers=frozenset(
                key
                for group in target.ties
                if not gone.issuperset(group)
                for key in group
                if key in gone
            ),
            bare_keys=bare,
            ties=[[key for key in group if key in kept] for group in target.ties],
        )


def _ends(entries: dict[str, Any]) -> str:
    return " and ".join(dict.fromkeys([*islice(entries, 1), *islice(reversed(entries), 1)]))


def _whole_that_fits(
    candidates: Sequence[Candidate], name: str, target: Target
) -> Candidate | None:
    """A flat dict of two models is one set after all, if the target is the module that has both."""
    for part in candidates:
        whole = candidate_at(part.holder, part.steps, name) if part.prefix else None
        if whole and whole.weights.entries.keys() == target.weights.entries.keys():
            return whole
    return None


def _choose(
    candidates: Sequence[Candidate],
    plan_of: Callable[[Candidate], Plan],
    fitting: tuple[Target, Judge] | None,
    name: str,
    flag: str,
) -> tuple[Candidate, Note]:
    detail, suitable = "", list(candidates)
    if fitting:
        target, fits = fitting
        plans = [(candidate, plan_of(candidate)) for candidate in candidates]
        suitable = [candidate for candidate, plan in plans if fits(plan)]
        detail, verb = f" that fit {target.name}", "fits"
        if not suitable:  # a set that shares no key with the target is still no contender
            keys = target.weights.entries.keys()
            related = [c for c, plan in plans if not keys.isdisjoint(plan.weights.entries)]
            suitable, detail = related or list(candidates), f", and none fits {target.name}"
            verb = "shares keys with"
        if len(suitable) == 1:
            message = f"of {len(candidates)} sets, only {suitable[0].path} {verb} {target.name}"
            return suitable[0], Note("selected", message)
    first, paths = plan_of(suitable[0]).weights.entries, [candidate.path for candidate in suitable]
    if all(same_value(first, plan_of(other).weights.entries) for other in suitable[1:]):
        return suitable[0], Note("identical", f"{listed(paths)} hold identical weights")
    raise select.ambiguous(name, paths, flag, detail)
