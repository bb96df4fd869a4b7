"""`ckpttool.diff` and the `diff` command."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from ckpttool._base.errors import bad_argument
from ckpttool._base.globs import GlobSet
from ckpttool._base.options import either, phrase
from ckpttool._base.progress import SILENT, Progress
from ckpttool._base.spec import Spec
from ckpttool._diff import compare
from ckpttool._diff.changes import Findings
from ckpttool._diff.configs import config_notes
from ckpttool._diff.distances import Tolerance
from ckpttool._diff.result import Diff, public
from ckpttool._fit.target import Target
from ckpttool._fit.verdict import same_as_target
from ckpttool._io.output import Destination
from ckpttool._ops.goal import Goal
from ckpttool._ops.pipeline import (
    RecipeSource,
    Source,
    check_rules,
    is_module,
    open_source,
    plan_for,
    rules_from,
)
from ckpttool._ops.recipe_output import RecipeOutput
from ckpttool._weights.checks import check_usable, refuse_absent_values
from ckpttool._weights.plan import Plan
from ckpttool._weights.rules import KeyRules
from ckpttool._weights.steps.exclude import Drop, Exclude

if TYPE_CHECKING:
    from torch import nn


def diff(
    a: "Source | nn.Module",
    b: "Source | nn.Module",
    *,
    select: str | None = None,
    select_b: str | None = None,
    rename: Mapping[str, str] | None = None,
    exclude: Iterable[str] = (),
    unwrap: bool = True,
    values: bool | None = None,
    rtol: float = 0.0,
    atol: float = 0.0,
    recipe: RecipeSource | None = None,
    allow: Iterable[str] = (),
) -> Diff:
    """Compare `a` with `b`, the reference. Files are compared without torch.

    >>> result = ckpttool.diff("swa_model.pth", "last_epoch_model.pth")
    >>> [change.key for change in result.changes if change.kind == "value"]

    Args:
        a: A file, a folder of shards, a mapping or a module.
        b: Likewise. A module here is a target, and settles the spelling of a's keys.
        select: The slash path of the weights in `a`.
        select_b: The same for `b`.
        rename: OLD to NEW, for the keys of `a`.
        exclude: Globs of keys to leave out of both.
        unwrap: Whether to remove wrappers from both first.
        values: Whether to compare values; by default, unless a side is a module.
        rtol: With `atol`: elements agree where ``|a - b| <= atol + rtol * |b|``.
        atol: See `rtol`.
        recipe: Steps to apply to `a` before `rename`: a TOML file's path, or a list of dicts.
        allow: As for `load`. Since `diff` only looks, each such refusal is a warning anyway.
    """
    rules = rules_from(select, rename, exclude, unwrap, recipe, allow)
    compares = not (is_module(a) or is_module(b)) if values is None else values
    tolerance = tolerance_of(rtol, atol, compares)
    if not is_module(b):
        return public(diff_sources(a, b, rules, select_b, tolerance))
    if select_b is not None:
        raise bad_argument(
            "select_b is for checkpoints, and b is a module", "pass the submodule itself"
        )
    with open_source(a, rules, "a") as checkpoint:
        goal = Goal.of_model(b, rules)
        plan = plan_for(checkpoint, rules, goal)
        check_rules(rules, [plan])
        if not is_module(a):
            check_usable(plan.weights, checkpoint.name)
        if tolerance is None:
            return public(goal.judge(plan, checkpoint.name))
        return public(same_as_target(plan, goal.target.after(plan), checkpoint.name, tolerance))


def tolerance_of(rtol: float, atol: float, compares_values: bool) -> Tolerance | None:
    if not (0 <= rtol < math.inf and 0 <= atol < math.inf):
        raise bad_argument("rtol and atol must be finite and not negative")
    if (rtol or atol) and not compares_values:
        hint = either("pass values=True", phrase("compare two checkpoints without {no_values}"))
        raise bad_argument("a tolerance has no effect where values are not compared", hint)
    return Tolerance(rtol, atol) if compares_values else None


def diff_sources(
    a: Any,
    b: Any,
    rules: KeyRules,
    select_b: str | None,
    tolerance: Tolerance | None,
    progress: Progress = SILENT,
    save_recipe: Destination | None = None,
    *,
    ignore_dtype: bool = False,
) -> Findings:
    b_rules = rules.for_reference(select_b)
    with open_source(a, rules, "a") as first, open_source(b, b_rules, "b") as second:
        recipe = RecipeOutput(save_recipe, [first, second], rules) if save_recipe else None
        plans = plan_for(first, rules), plan_for(second, b_rules)
        check_rules(rules, plans)
        if plans[0].spared:  # what a recipe excludes may be absent from a
            absent = (k for k in plans[1].weights.entries if k not in plans[0].weights.entries)
            spared = Drop(tuple(filter(GlobSet(plans[0].spared), absent)), Exclude.reasons)
            plans = plans[0], plans[1].then([spared])
        if not any(plan.weights.entries for plan in plans):
            check_usable(plans[0].weights, first.name)
        for source, checkpoint, plan in zip((a, b), (first, second), plans, strict=True):
            if not is_module(source):
                refuse_absent_values(plan.weights.entries, checkpoint.name)
        names = first.name, second.name
        if names[0] == names[1]:
            names = f"{first.name} ({plans[0].selected})", f"{second.name} ({plans[1].selected})"
        found = compare.compare_plans(plans, names, tolerance, progress, ignore_dtype=ignore_dtype)
        notes = config_notes(first, second, names)
        found = dataclasses.replace(found, notes=[*found.notes, *notes])
        return _saving(recipe, plans[0], found, None)


def _saving(
    recipe: RecipeOutput | None, plan: Plan, found: Findings, target: Target | None
) -> Findings:
    if recipe is None:
        return found
    recipe.compose(plan, found.causes, target, found.b)
    return dataclasses.replace(found, notes=[*found.notes, recipe.write()])


def diff_with_target(
    path: str,
    rules: KeyRules,
    *,
    model: Spec | None,
    like: str | None,
    select_b: str | None,
    save_recipe: Destination | None,
) -> tuple[Target, Findings]:
    """Would the file load into the `model`, or into the one that the file `like` stands for?"""
    with ExitStack() as stack:
        inputs = [stack.enter_context(open_source(path, rules))]
        if not model:
            inputs.append(stack.enter_context(open_source(like, rules.for_reference(select_b))))
        recipe = RecipeOutput(save_recipe, inputs, rules) if save_recipe else None
        goal = Goal.of_spec(model, rules) if model else Goal.of_file(inputs[1], select_b, rules)
        plan = plan_for(inputs[0], rules, goal)
        check_rules(rules, [plan])
        check_usable(plan.weights, path)
        return goal.target.after(plan), _saving(recipe, plan, goal.judge(plan, path), goal.target)
