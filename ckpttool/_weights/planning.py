"""From the user's rules to steps, and noticing a rule that matched nothing."""

from collections.abc import Collection, Hashable
from itertools import islice

from ckpttool._base.errors import CheckpointError
from ckpttool._base.options import option, phrase
from ckpttool._weights.plan import Plan
from ckpttool._weights.rules import KeyRules
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Step
from ckpttool._weights.steps.exclude import Exclude
from ckpttool._weights.steps.rename import Rename
from ckpttool._weights.steps.unwrap import Unwrap
from ckpttool._weights.wrappers.detect import may_hold_a_wrapper

# The steps that every command takes if its rules ask for them, in this order.
STEPS: list[type[Step]] = [Unwrap, Rename, Exclude]


def plan_by_rules(stored: StateDict, selected: str, rules: KeyRules) -> Plan:
    steps = (kind.from_rules(rules) for kind in STEPS)
    plan = Plan.of(stored, selected).then(step for step in steps if step)
    return plan._replace(rule_keys=found.moves) if (found := plan.unwrapped) else plan


def check_rules(rules: KeyRules, matched: Collection[Hashable], example: Plan) -> None:
    """Refuse a rule that matched nothing, a mistake that would otherwise go unnoticed."""
    for rule in rules.renames:
        if rule not in matched:
            keys = _first_and_last(example, before=Rename)
            hint = f"OLD is re:PATTERN, or whole leading segments of keys like {keys}"
            raise _unmatched(option("rename", *rule), rule[0], rules, hint)
    for glob in rules.excludes:
        if glob not in matched:
            keys = _first_and_last(example, before=Exclude)
            hint = f"a glob, such as 'head.*', must match whole keys like {keys}"
            raise _unmatched(option("exclude", glob), glob, rules, hint)


def _unmatched(given: str, pattern: str, rules: KeyRules, hint: str) -> CheckpointError:
    # Keys pasted from torch's error still have their wrappers.
    why = ", as wrappers are removed first" if rules.unwrap and may_hold_a_wrapper(pattern) else ""
    return CheckpointError(phrase("{} matches no key{}", given, why), code="bad-rule", hint=hint)


def _first_and_last(plan: Plan, before: type[Step]) -> str:
    """Two keys as they are when that kind of step sees them."""
    earlier = tuple(STEPS[: STEPS.index(before)])
    steps = (step for step in plan.steps if isinstance(step, earlier))
    keys = Plan.of(plan.stored, plan.selected).then(steps).weights.entries
    return " and ".join(dict.fromkeys([*islice(keys, 1), *islice(reversed(keys), 1)]))
