"""`fix` for resuming: the whole checkpoint again, with its weights edited where they stand."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from ckpttool._base.errors import bad_argument
from ckpttool._base.hints import phrase
from ckpttool._base.notes import refuse_unless_allowed
from ckpttool._base.progress import Progress
from ckpttool._base.spec import Spec
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.output import Destination, check_destination, write_container
from ckpttool._io.registry import keeps_order
from ckpttool._ops.pipeline import (
    name_of,
    open_source,
    plan_of,
    with_doubts,
)
from ckpttool._ops.writing import (
    Written,
    blocker_notes,
    check_container,
)
from ckpttool._weights import planning
from ckpttool._weights.finding.candidates import Candidate, inner_models
from ckpttool._weights.plan import TOP
from ckpttool._weights.rules import KeyRules

if TYPE_CHECKING:
    from ckpttool._fit.target import Target
    from ckpttool._ops.goal import Assessed, Goal
    from ckpttool._weights.resuming.container import EditedSet
    from ckpttool._weights.resuming.placing import Model


def fix_container(
    source: Any,
    destination: Destination,
    rules: KeyRules,
    *,
    model: Spec | None,
    optimizer: Spec | None,
    dry_run: bool,
    progress: Progress,
    built: Goal | None = None,
) -> Written:
    """Write the whole checkpoint again, with each set of weights edited where it stands."""
    from ckpttool._weights.resuming import container

    path = name_of(source)
    if rules.every_adapter:
        why = phrase("{keep_container} is for resuming, which a merged LoRA rules out")
        raise bad_argument(why, "leave one of the two out")
    with open_source(source, rules, nested=False) as checkpoint:
        check_container(destination, checkpoint)
        check_destination(destination, [checkpoint])
        if model:
            from ckpttool._ops.goal import Goal

            goal = built or Goal.of_spec(model, rules)
            sets, best = _fitted_sets(checkpoint, rules, goal, optimizer)
            if not best.diff.ok:
                return Written(path, [best.plan], best.diff.notes, None, best.target, best.diff)
        else:
            sets, best = container.planned_sets(checkpoint, rules), None
        plans, more = container.rewrite(checkpoint, sets, rules)
        plans = [with_doubts(plan, rules.selecting(plan.selected)) for plan in plans]
        notes = [*checkpoint.notes]
        for plan in plans:
            notes += (n if plan.selected == TOP else n.about(plan.selected) for n in plan.notes)
        notes += more
        refuse_unless_allowed(notes, rules.allow)
        output = write_container(
            checkpoint.root, destination, checkpoint, progress, dry_run=dry_run
        )
    notes += blocker_notes(output)
    if best is None:
        return Written(path, plans, notes, output)
    return Written(path, plans, notes, output, best.target, best.diff, best.plan.selected)


def _fitted_sets(
    checkpoint: Checkpoint, rules: KeyRules, goal: Goal, optimizer: Spec | None
) -> tuple[list[EditedSet], Assessed]:
    """Fit each set that is of this model. Returns the verdict that decides, too."""
    from ckpttool._ops.goal import judged
    from ckpttool._weights.resuming import container

    def judge(candidate: Candidate) -> Assessed:
        plan = plan_of(candidate, checkpoint, rules, goal)
        plan = plan._replace(is_ordered=keeps_order(checkpoint.weights_format))
        return judged(plan, goal, rules, checkpoint.name)

    sets: list[EditedSet] = []
    verdicts, misfits = [], []
    for own in container.planned_sets(checkpoint, rules, check=False):
        inner = inner_models(own.candidate)  # ema-pytorch keeps two in one dict
        found = [judge(candidate) for candidate in inner or [own.candidate] * own.is_model]
        verdicts += found
        if found and not all(one.diff.ok for one in found):
            misfits.append(len(sets))
        elif inner:
            own = container.with_parts(
                own, {c.prefix: one.plan for c, one in zip(inner, found, strict=True)}
            )
        elif found:
            own = container.fitted(own, found[0].plan, _model_of(found[0].target, goal, optimizer))
        sets.append(own)
    for at in misfits:
        sets[at] = container.not_fitted(sets[at], sets, goal.target.name)
    best = min(verdicts, key=lambda one: (not one.diff.ok, len(one.diff.changes)))
    plans = [own.plan for own in sets] + [one.plan for one in verdicts]
    matched = {rule for plan in plans for rule in plan.matched}
    planning.check_rules(rules, matched | goal.target.excluded_by, best.plan)
    return sets, best


def _model_of(target: Target, goal: Goal, optimizer: Spec | None) -> Model:
    from ckpttool._torch.usercode.optimizers import groups_in
    from ckpttool._weights.resuming.placing import Model

    keys = [*target.weights.entries, *target.excluded]
    groups = partial(groups_in, optimizer, goal.model) if optimizer else None
    return Model(target.parameters, keys, target.ties, target.bare_keys, target.trained, groups)
