"""Judging a plan against a goal, and taking the advice where that is asked for."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from ckpttool._diff.changes import Cause
from ckpttool._diff.result import Diff
from ckpttool._fit.target import Target
from ckpttool._weights.plan import Plan
from ckpttool._weights.rules import KeyRules
from ckpttool._weights.scaled_fp8 import refuse_without_scales

if TYPE_CHECKING:
    from ckpttool._ops.goal import Goal


class Judged(NamedTuple):
    plan: Plan  # with the advice that was taken
    target: Target  # without the keys that keep their own values
    diff: Diff  # on that plan
    advice: Sequence[Cause]  # the causes before any was taken


def judged(
    plan: Plan,
    goal: "Goal",
    rules: KeyRules,
    name: str,
    *,
    load_follows: bool = False,
    keeps_versions: bool = True,
) -> Judged:
    """Would the weights load? An output that `keeps_versions` has `_metadata` when they do."""
    geometry = goal.target.geometry._replace(given=rules.repair.grid)
    goal = goal._replace(target=dataclasses.replace(goal.target, geometry=geometry))

    def judge(plan: Plan) -> Diff:
        state = plan.weights if keeps_versions else plan.weights.but(metadata=None)
        return goal.judge(plan._replace(weights=state), name, load_follows=load_follows)

    found = judge(plan)
    causes = found.causes
    if rules.repair.grid:
        from ckpttool._diff.resized.positions import with_given_grids

        causes = with_given_grids(causes, plan.weights.entries, geometry)
    if rules.repair.auto and (rules.repair.grid or not found.ok):
        from ckpttool._fit import advice

        left = found.causes
        if taken := advice.to_take(causes, adapt=rules.repair.adapt):
            target = goal.with_versions_tried(plan).target
            first, plan = plan, advice.taking(plan, taken, target, rules)
            found = judge(plan)
            left = advice.with_globs_for(first, plan, target, causes, found.causes)
        left = advice.with_doubts_of(causes, left)
        found = dataclasses.replace(found, causes=left, is_repaired=True)
    return Judged(plan, goal.target.after(plan), found, causes)


def refuse_unscaled(plan: Plan, target: Target) -> None:
    """Loading casts, so scaled float8 weights are right only in a model that has float8 too."""
    theirs = target.weights.entries

    def is_cast(key: str) -> bool:
        dtype = getattr(theirs.get(key), "dtype", None)
        return bool(dtype and not dtype.is_float8 and plan.weights.entries[key].dtype.is_float8)

    refuse_without_scales(plan.stored.entries, plan.weights.entries, is_cast, target.name)
