"""`ckpttool.diff` and the `diff` command."""

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ckpttool._base.errors import bad_argument
from ckpttool._base.progress import SILENT, Progress
from ckpttool._base.spec import Spec
from ckpttool._diff import compare
from ckpttool._diff.changes import Diff
from ckpttool._diff.distances import Tolerance
from ckpttool._ops.pipeline import (
    Source,
    check_usable,
    file_target,
    is_module,
    model_target,
    normalize,
    open_source,
    plan_for,
    reference_rules,
)
from ckpttool._weights import checks
from ckpttool._weights.planning import Normalizer
from ckpttool._weights.rules import KeyRules
from ckpttool._weights.state_dict import Plan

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
    """
    rules = KeyRules.from_arguments(select, rename, exclude, unwrap)
    compares = not (is_module(a) or is_module(b)) if values is None else values
    tolerance = tolerance_of(rtol, atol, compares)
    if not is_module(b):
        return diff_sources(a, b, rules, select_b, tolerance)
    if select_b is not None:
        raise bad_argument(
            "select_b is for checkpoints, and b is a module", "pass the submodule itself"
        )
    from ckpttool._torch.targets import target_of

    with open_source(a, rules, "a") as checkpoint:
        model: Any = b
        plan = plan_for(checkpoint, rules, target_of(model, "the model"))
        if not is_module(a):
            check_usable(plan, checkpoint.name)
        return compare.compare_with_target(plan, checkpoint.name, tolerance=tolerance)


def tolerance_of(rtol: float, atol: float, compares_values: bool) -> Tolerance | None:
    if not (0 <= rtol < math.inf and 0 <= atol < math.inf):
        raise bad_argument("rtol and atol must be finite and not negative")
    if (rtol or atol) and not compares_values:
        hint = "compare two checkpoints without --no-values, or pass values=True in Python"
        raise bad_argument("a tolerance has no effect where values are not compared", hint)
    return Tolerance(rtol, atol) if compares_values else None


def diff_sources(
    a: Any,
    b: Any,
    rules: KeyRules,
    select_b: str | None,
    tolerance: Tolerance | None,
    progress: Progress = SILENT,
) -> Diff:
    with (
        open_source(a, rules, "a") as first,
        open_source(b, reference_rules(rules, select_b), "b") as second,
    ):
        normalizer = Normalizer(rules)
        plans = normalizer.plan(first), normalizer.plan_reference(second, select_b)
        normalizer.check_rules()
        if not any(plan.weights.entries for plan in plans):
            check_usable(plans[0], first.name)
        for source, checkpoint, plan in zip((a, b), (first, second), plans, strict=True):
            if not is_module(source):
                checks.refuse_absent_values(plan.weights.entries, checkpoint.name)
        names = first.name, second.name
        if names[0] == names[1]:
            names = f"{first.name} ({plans[0].selected})", f"{second.name} ({plans[1].selected})"
        return compare.compare_plans(plans, names, tolerance, progress)


def diff_with_model(path: str, spec: Spec, rules: KeyRules) -> tuple[Plan, Diff]:
    with open_source(path, rules) as checkpoint:
        plan = normalize(checkpoint, rules, model_target(spec))
        return plan, compare.compare_with_target(plan, path)


def diff_with_like(
    path: str, like: str, rules: KeyRules, select_b: str | None
) -> tuple[Plan, Diff]:
    with (
        open_source(path, rules) as checkpoint,
        open_source(like, reference_rules(rules, select_b)) as other,
    ):
        plan = normalize(checkpoint, rules, file_target(other, select_b))
        return plan, compare.compare_with_target(plan, path)
