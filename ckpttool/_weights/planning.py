"""From the user's rules to steps, and noticing a rule that matched nothing."""

from collections.abc import Callable, Collection, Hashable
from itertools import islice

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import Words, option, phrase
from ckpttool._weights.plan import Plan
from ckpttool._weights.rules import KeyRules
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Step
from ckpttool._weights.steps.keys import Exclude, Rename, Unwrap
from ckpttool._weights.wrappers.detect import may_hold_a_wrapper


def _dequantize(rules: KeyRules) -> Step | None:
    if not rules.dequantize:
        return None
    from ckpttool._weights.dequantizing.step import Dequantize

    return Dequantize()


def _replay(rules: KeyRules) -> Step | None:
    if rules.recipe is None:
        return None
    from ckpttool._weights.recipes.replay import Replay  # most runs need no transform

    return Replay(rules.recipe)


def _fold(rules: KeyRules) -> Step | None:
    if not rules.fold:
        return None
    from ckpttool._weights.lora.settings import Stated
    from ckpttool._weights.steps.folding import FoldAll

    stated = Stated.of_rules(rules)
    return FoldAll(stated.alpha, stated.scale)


def _merge(rules: KeyRules) -> Step | None:
    if not rules.adapters:
        return None
    from ckpttool._weights.lora.merging import MergeAdapters
    from ckpttool._weights.lora.settings import Stated

    stated = tuple(Stated.of_rules(rules, number) for number in range(len(rules.adapters)))
    return MergeAdapters(tuple(rules.adapters), stated)


# Each gives the step that the user's rules ask for, if any. Every command takes them in this order.
STEPS: list[Callable[[KeyRules], Step | None]] = [
    Unwrap.from_rules, _dequantize, _replay, _fold, _merge, Rename.from_rules, Exclude.from_rules,
]  # fmt: skip


def plan_by_rules(stored: StateDict, selected: str, rules: KeyRules) -> Plan:
    steps = (asked(rules) for asked in STEPS)
    plan = Plan.of(stored, selected).then(step for step in steps if step)
    if stored.origin and stored.origin.in_out:
        from ckpttool._weights.steps import paddle

        plan = paddle.as_torch_has_it(plan) if rules.repair.auto else plan
        plan = plan.noting(*paddle.layout_notes(plan.weights))
    if stored.origin and stored.origin.is_from_gguf:
        from ckpttool._weights.steps import gguf_layouts

        plan = gguf_layouts.undone(plan) if rules.repair.auto else plan
        plan = plan.noting(*gguf_layouts.layout_notes(plan.weights))
    return plan._replace(rule_keys=found.moves) if (found := plan.unwrapped) else plan


def check_rules(rules: KeyRules, matched: Collection[Hashable], example: Plan) -> None:
    """Refuse a rule that matched nothing, a mistake that would otherwise go unnoticed."""
    if rules.recipe is not None:
        from ckpttool._weights.recipes.replay import Replay

        if Replay not in matched:
            Replay(rules.recipe).refuse(_as_seen_by(_replay, rules, example))
    for rule in rules.renames:
        if rule not in matched:
            keys = _first_and_last(_as_seen_by(Rename.from_rules, rules, example))
            hint = f"OLD is re:PATTERN, or whole leading segments of keys like {keys}"
            raise _unmatched(option("rename", *rule), rule[0], rules, hint)
    for glob in rules.excludes:
        if glob not in matched:
            keys = _first_and_last(_as_seen_by(Exclude.from_rules, rules, example))
            hint = f"a glob, such as 'head.*', must match whole keys like {keys}"
            raise _unmatched(option("exclude", glob), glob, rules, hint)


def _unmatched(given: Words, pattern: str, rules: KeyRules, hint: Words) -> CheckpointError:
    # Keys pasted from torch's error still have their wrappers.
    why = ", as wrappers are removed first" if rules.unwrap and may_hold_a_wrapper(pattern) else ""
    return CheckpointError(phrase("{} matches no key{}", given, why), code="bad-rule", hint=hint)


def _as_seen_by(asked: Callable[[KeyRules], Step | None], rules: KeyRules, plan: Plan) -> StateDict:
    """Return the weights as they are just before this one of `STEPS` is applied."""
    earlier = (one(rules) for one in STEPS[: STEPS.index(asked)])
    return Plan.of(plan.stored, plan.selected).then(step for step in earlier if step).weights


def _first_and_last(state: StateDict) -> str:
    keys = state.entries
    return " and ".join(dict.fromkeys([*islice(keys, 1), *islice(reversed(keys), 1)]))
