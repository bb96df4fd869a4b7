"""Judging weights against a target, and taking the advice where that is asked for."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from ckpttool._base.spec import Spec
from ckpttool._base.values import is_module
from ckpttool._diff.changes import Cause
from ckpttool._diff.result import Diff
from ckpttool._fit import fitting, verdict
from ckpttool._fit.foreign.frameworks import framework_of
from ckpttool._fit.target import Target, file_target
from ckpttool._fit.verdict import Verdict, after_rehearsals, questions
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._weights.checks import versioned_paths
from ckpttool._weights.plan import Plan
from ckpttool._weights.quantized import refuse_without_scales
from ckpttool._weights.rules import KeyRules
from ckpttool._weights.state_dict import StateDict, saved_version


class Goal(NamedTuple):
    """A target with the live model behind it, which is needed to try the model's load hooks."""

    target: Target  # without the keys that the user's rules exclude
    model: Any = None  # an nn.Module, unless the target is a file

    @classmethod
    def of_model(cls, model: Any, rules: KeyRules) -> "Goal":
        from ckpttool._torch.targets import target_of

        return cls(target_of(model, "the model").excluding(rules.excludes), model)

    @classmethod
    def of_spec(cls, spec: Spec, rules: KeyRules) -> "Goal":
        from ckpttool._torch.targets import target_from_spec

        if is_module(spec.live):
            return cls.of_model(spec.live, rules)
        target, model = target_from_spec(spec)
        return cls(target.excluding(rules.excludes), model)

    @classmethod
    def of_file(cls, checkpoint: Checkpoint, path: str | None, rules: KeyRules) -> "Goal":
        return cls(file_target(checkpoint, path).excluding(rules.excludes))

    def fit(self, plan: Plan, rules: KeyRules) -> fitting.Fitted:
        return fitting.fit(plan, self.with_versions_tried(plan).target, rules)

    def with_versions_tried(self, plan: Plan) -> "Goal":
        """Exempt the modules whose version the weights lack, if they load the same without it."""
        target = self.target
        paths = versioned_paths(target.weights, target.exempt) if self.model is not None else []
        if not (paths := [one for one in paths if not saved_version(plan.weights.metadata, one)]):
            return self
        from ckpttool._torch.rehearsal import needing_no_version

        exempt = frozenset({*(target.exempt or ()), *needing_no_version(self.model, paths)})
        return self._replace(target=dataclasses.replace(target, exempt=exempt))

    def after(self, plan: Plan) -> "Goal":
        return self._replace(target=self.target.after(plan))

    def accepts(self, plan: Plan) -> bool:
        """Whether the keys and shapes would load, which is enough to choose among sets."""
        return self.after(plan)._without_values(plan.weights, ask_all=False).fits

    def judge(self, plan: Plan, name: str, *, load_follows: bool = False) -> Diff:
        """Return the diff that says whether the plan's weights would load.

        If a `load_follows`, load hooks are tried only where keys or versions are in doubt.
        """
        goal = self.after(plan)
        found = goal._without_values(plan.weights, ask_all=not load_follows)
        found = verdict.with_tie_conflicts(found, plan.weights, goal.target)
        found = verdict.with_wrong_folds(found, plan, goal.target)
        if framework := framework_of(plan.weights):
            notes = framework.differences(plan, goal.target)
            found = found._replace(notes=[*found.notes, *notes])
        cutting = None if self.model is None else self._cutting
        return verdict.explained(found, plan, goal.target, name, cutting=cutting)

    def _cutting(self, key: str) -> list[list[int]]:
        from ckpttool._torch.usercode.cutting import parts_used

        return parts_used(self.model, key)

    def _without_values(self, state: StateDict, *, ask_all: bool) -> Verdict:
        found = verdict.by_keys(state, self.target)
        if asked := questions(found, state, self.target, ask_all=ask_all):
            from ckpttool._torch.rehearsal import rehearse

            answers = rehearse(self.model, asked)
            found = after_rehearsals(found, state, self.target, asked, answers)
        return found


class Assessed(NamedTuple):
    plan: Plan  # with the advice that was taken
    target: Target  # without the keys that keep their own values
    diff: Diff  # on that plan
    advice: Sequence[Cause]  # the causes before any was taken
    advised: Plan  # as it was when those were found


def judged(
    plan: Plan,
    goal: "Goal",
    rules: KeyRules,
    name: str,
    *,
    load_follows: bool = False,
    keeps_versions: bool = True,
    adds_layers: bool = False,
) -> Assessed:
    """Judge whether the weights would load, after taking the advice if the rules ask for that.

    Without `keeps_versions`, they are judged as an output without `_metadata` would be.
    If the caller `adds_layers`, `adapt` takes any new layer, and not only a head.
    """
    geometry = goal.target.geometry._replace(given=rules.repair.grid)
    goal = goal._replace(target=dataclasses.replace(goal.target, geometry=geometry))

    def judge(plan: Plan) -> Diff:
        state = plan.weights if keeps_versions else plan.weights.but(metadata=None)
        return goal.judge(plan._replace(weights=state), name, load_follows=load_follows)

    if rules.repair.auto and (framework := framework_of(plan.weights)):
        plan = framework.converted(plan, goal.target)
    advised, found = plan, judge(plan)
    causes = found.causes
    if rules.repair.grid:
        from ckpttool._diff.resized.positions import with_given_grids

        causes = with_given_grids(causes, plan.weights.entries, geometry)
    if rules.repair.auto and (rules.repair.grid or not found.ok):
        from ckpttool._fit import advice

        left = found.causes
        if adds_layers:
            causes = advice.with_new_layers(causes, plan.weights.entries)
        if taken := advice.to_take(causes, adapt=rules.repair.adapt):
            target = goal.with_versions_tried(plan).target
            first, plan = plan, advice.taking(plan, taken, target, rules)
            found = judge(plan)
            left = advice.with_globs_for(first, plan, target, causes, found.causes)
        left = advice.with_doubts_of(causes, left)
        found = dataclasses.replace(found, causes=left, is_repaired=True)
    # What stops a load must stop a write too, which goes by the plan's notes.
    plan = plan.noting(*(note for note in found.notes if note.code == "other-settings"))
    return Assessed(plan, goal.target.after(plan), found, causes, advised)


def refuse_unscaled(plan: Plan, target: Target) -> None:
    """Refuse to load scaled float8 weights into another dtype, which would lose the scales."""
    theirs = target.weights.entries

    def is_cast(key: str) -> bool:
        dtype = getattr(theirs.get(key), "dtype", None)
        return bool(dtype and not dtype.is_float8 and plan.weights.entries[key].dtype.is_float8)

    refuse_without_scales(plan.stored.entries, plan.weights.entries, is_cast, target.name)
