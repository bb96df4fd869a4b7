"""`diff`: what differs between two checkpoints, or keeps one out of a model."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from ckpttool._base.errors import bad_argument
from ckpttool._base.hints import either, phrase
from ckpttool._base.keys import GlobSet
from ckpttool._base.options import keyword_arguments
from ckpttool._base.progress import Progress, progress_bar
from ckpttool._base.spec import Arguments, Spec
from ckpttool._base.values import FilePath, at_most_one, is_module, is_path, need
from ckpttool._diff import compare
from ckpttool._diff.changes import Cause
from ckpttool._diff.configs import config_notes
from ckpttool._diff.distances import Tolerance
from ckpttool._diff.result import Diff
from ckpttool._fit.foreign.frameworks import framework_of
from ckpttool._fit.target import Target
from ckpttool._fit.verdict import same_as_target
from ckpttool._io.output import Destination
from ckpttool._ops.goal import Goal
from ckpttool._ops.operation import key_rules, operation
from ckpttool._ops.pipeline import (
    Source,
    check_rules,
    name_of,
    open_source,
    plan_for,
    share_variants,
)
from ckpttool._ops.recipe_output import RecipeOutput
from ckpttool._ops.writing import destination_of, loading_lines
from ckpttool._weights.checks import check_usable, refuse_absent_values
from ckpttool._weights.plan import Plan
from ckpttool._weights.rules import KeyRules, Keys
from ckpttool._weights.steps.keys import Drop, Exclude

if TYPE_CHECKING:
    from torch import nn
    from typing_extensions import Unpack


@operation()
def diff(
    a: Source | nn.Module,
    b: Source | nn.Module | None,
    *,
    model: nn.Module | Callable[..., nn.Module] | FilePath | None = None,
    model_arg: Arguments = None,
    like: Source | None = None,
    select_b: str | None = None,
    values: bool | None = None,
    rtol: float = 0.0,
    atol: float = 0.0,
    ignore_dtype: bool = False,
    save_recipe: FilePath | None = None,
    progress: bool = False,
    **keys: Unpack[Keys],
) -> Diff:
    """Compare `a` with `b`, the reference. Files are compared without torch.

    >>> result = ckpttool.diff("swa_model.pth", "last_epoch_model.pth")
    >>> [change.key for change in result.changes if change.kind == "value"]

    Args:
        a: A path, a URL, an open binary file, a mapping or a module.
        b: Likewise. A module here is a target, and settles the spelling of a's keys.
            None goes with `model` or `like`.
        model: In place of `b`, a target as a class or a SPEC.
        model_arg: Keyword arguments for it.
        like: In place of `b`, a checkpoint whose keys and shapes are the target.
        select_b: The slash path of the weights in `b` or `like`.
        values: Whether to compare values; by default, only those of two checkpoints.
        rtol: With `atol`: elements agree where ``|a - b| <= atol + rtol * |b|``.
        atol: See `rtol`.
        ignore_dtype: Let other dtypes pass, within `rtol` and `atol`.
        save_recipe: Where to write the steps and the advice, for review.
        progress: Show a progress bar.
        **keys: As for `load`. ``select``, ``rename``, ``recipe`` and ``lora`` apply to `a` alone.
    """
    rules, spec = key_rules(**keys), Spec.of("model", model, model_arg)
    at_most_one(B=b, model=spec, like=like)
    if b is None and not spec and like is None:
        raise bad_argument(
            phrase("name something to compare with: a checkpoint B, {model} or {like}")
        )
    is_model = is_module(b) or isinstance(b, type)
    spec, is_file = Spec.of("model", b) if is_model else spec, b is not None and not is_model
    need("a checkpoint B", is_file, ignore_dtype=ignore_dtype)
    need(phrase("a checkpoint B, or {like}"), not spec, select_b=select_b)
    compares = is_file and not is_module(a) if values is None else values
    if compares and b is None:
        raise bad_argument("values=True needs b, a checkpoint or a module")
    tolerance = _tolerance(rtol, atol, compares)
    recipe = destination_of(save_recipe, "save_recipe")
    if not is_file:
        return _with_target(a, rules, spec, like, select_b, tolerance, recipe)
    with progress_bar(progress) as bar:
        return _with_source(
            a, b, rules, select_b, tolerance, bar, recipe, ignore_dtype=ignore_dtype
        )


def _tolerance(rtol: float, atol: float, compares_values: bool) -> Tolerance | None:
    if rtol < 0 or atol < 0:
        raise bad_argument(phrase("{rtol} and {atol} must not be negative"))
    if (rtol or atol) and not compares_values:
        hint = either("pass values=True", phrase("compare two checkpoints without {no_values}"))
        raise bad_argument("a tolerance has no effect where values are not compared", hint)
    return Tolerance(rtol, atol) if compares_values else None


def _with_source(
    a: Any,
    b: Any,
    rules: KeyRules,
    select_b: str | None,
    tolerance: Tolerance | None,
    progress: Progress,
    save_recipe: Destination | None,
    *,
    ignore_dtype: bool,
) -> Diff:
    b_rules = rules.for_reference(select_b)
    with open_source(a, rules, "a") as first, open_source(b, b_rules, "b") as second:
        recipe = RecipeOutput(save_recipe, [first, second], rules) if save_recipe else None
        if first.components and second.components and select_b is None:
            b_rules = rules.for_reference(rules.select)  # a component goes with its namesake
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
        known = _conversion(*plans, has_values=tolerance is not None)
        found = compare.compare_plans(
            plans, names, tolerance, progress, ignore_dtype=ignore_dtype, known=known
        )
        notes = config_notes(first, second, names, are_dequantized=rules.dequantize)
        found = dataclasses.replace(found, notes=[*found.notes, *notes])
        return _saving(recipe, plans[0], found, None)


def _conversion(a: Plan, b: Plan, *, has_values: bool) -> list[Cause]:
    """What a's framework is known to have done to b's weights. Values may then prove it."""
    if not (framework := framework_of(a.weights)):
        return []
    target = Target(name="b", weights=b.weights, is_ordered=b.is_ordered, has_values=has_values)
    causes = framework.objections(a.weights, target.excluding(()))
    return [cause for cause in causes if cause.remedy or cause.code == "folded-norm"]


def _saving(recipe: RecipeOutput | None, plan: Plan, found: Diff, target: Target | None) -> Diff:
    if recipe is None:
        return found
    recipe.compose(plan, found.causes, target, found.b)
    return dataclasses.replace(found, notes=[*found.notes, recipe.write()])


def _with_target(
    source: Any,
    rules: KeyRules,
    model: Spec | None,
    like: Source | None,
    select_b: str | None,
    tolerance: Tolerance | None,
    save_recipe: Destination | None,
) -> Diff:
    """Judge whether the source would load into `model`, or the model that `like` stands for."""
    with ExitStack() as stack:
        inputs = [stack.enter_context(open_source(source, rules, "a"))]
        if not model:
            inputs.append(
                stack.enter_context(open_source(like, rules.for_reference(select_b), "b"))
            )
        share_variants(inputs, rules)
        recipe = RecipeOutput(save_recipe, inputs, rules) if save_recipe else None
        goal = Goal.of_spec(model, rules) if model else Goal.of_file(inputs[1], select_b, rules)
        plan, name = plan_for(inputs[0], rules, goal), name_of(source, "a")
        check_rules(rules, [plan])
        if not is_module(source):
            check_usable(plan.weights, name)
        target = goal.target.after(plan)
        if tolerance is not None:
            return _saving(recipe, plan, same_as_target(plan, target, name, tolerance), goal.target)
        found = _saving(recipe, plan, goal.judge(plan, name), goal.target)
    if not (found.ok and is_path(source)):
        return found
    arguments = ", ".join(["model", repr(name), *keyword_arguments(rules.options())])
    how = loading_lines(target, f"ckpttool.load_into({arguments})")
    return dataclasses.replace(found, how_to_load=how)
