"""`fix` for resuming: the whole checkpoint again, with its weights edited where they stand."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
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
    from ckpttool._weights.resuming.placing import Built, Initial, Model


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
            sets, best = _fitted_sets(checkpoint, rules, goal, model, optimizer)
            if not best.diff.ok:
                return Written(path, [best.plan], best.diff.notes, None, best.target, best.diff)
        else:
            sets, best = container.planned_sets(checkpoint, rules), None
        plans, more = container.rewrite(checkpoint, sets, rules)
        plans = [with_doubts(plan, rules.selecting(plan.selected)) for plan in plans]
        notes = [*checkpoint.notes]
        for plan in plans:
            notes += (n if plan.selected == TOP else n.about(plan.selected) for n in plan.notes)
        notes += more + container.hyperparameter_notes(checkpoint.root, sets)
        refuse_unless_allowed(notes, rules.allow)
        output = write_container(
            checkpoint.root, destination, checkpoint, progress, dry_run=dry_run
        )
    notes += blocker_notes(output)
    if best is None:
        return Written(path, plans, notes, output)
    return Written(path, plans, notes, output, best.target, best.diff, best.plan.selected)


def _fitted_sets(
    checkpoint: Checkpoint, rules: KeyRules, goal: Goal, model: Spec, optimizer: Spec | None
) -> tuple[list[EditedSet], Assessed]:
    """Fit each set that is of this model. Returns the verdict that decides, too."""
    from ckpttool._ops.goal import judged
    from ckpttool._torch.usercode.optimizers import described_spec
    from ckpttool._weights.resuming import container
    from ckpttool._weights.resuming.initial import with_initial_weights

    def judge(candidate: Candidate) -> Assessed:
        plan = plan_of(candidate, checkpoint, rules, goal)
        plan = plan._replace(is_ordered=keeps_order(checkpoint.weights_format))
        return judged(plan, goal, rules, checkpoint.name, adds_layers=True)

    sets = container.planned_sets(checkpoint, rules, check=False)
    inner = [inner_models(own.candidate) for own in sets]  # ema-pytorch keeps two in one dict
    found = [
        [judge(candidate) for candidate in parts or [own.candidate] * own.is_model]
        for own, parts in zip(sets, inner, strict=True)
    ]
    verdicts = [one for own in found for one in own]
    best = min(verdicts, key=lambda one: (not one.diff.ok, len(one.diff.changes)))
    plans = [own.plan for own in sets] + [one.plan for one in verdicts]
    matched = {rule for plan in plans for rule in plan.matched}
    planning.check_rules(rules, matched | goal.target.excluded_by, best.plan)
    fitting = [at for at, own in enumerate(found) if own and all(one.diff.ok for one in own)]
    built = described_spec(optimizer, goal.model) if optimizer and fitting else None
    initial = _initial_of(model) if rules.repair.adapt else None
    pairs = [
        (one.plan, model_of(one.target, built, initial)) for at in fitting for one in found[at]
    ]
    if initial:
        filled = with_initial_weights(pairs, checkpoint.name)
        pairs = [(plan, own) for plan, (_, own) in zip(filled, pairs, strict=True)]
        best = best._replace(target=dataclasses.replace(best.target, excluded=()))  # none lacks
    fitted = iter(pairs)
    for at in fitting:
        if inner[at]:
            parts = {candidate.prefix: next(fitted) for candidate in inner[at]}
            sets[at] = container.with_parts(sets[at], parts)
        else:
            sets[at] = container.fitted(sets[at], *next(fitted))
    for at, own in enumerate(found):
        if own and at not in fitting:
            sets[at] = container.not_fitted(sets[at], sets, goal.target.name)
    return sets, best


def _initial_of(model: Spec) -> Callable[[], Initial]:
    from ckpttool._torch.targets import real_targets
    from ckpttool._weights.resuming.placing import Initial

    targets = real_targets(model)

    def initial() -> Initial:
        target = targets()
        return Initial(target.weights, target.ties)

    return initial


def model_of(
    target: Target, optimizer: Built | None, initial: Callable[[], Initial] | None = None
) -> Model:
    """Return what resuming needs to know of a target."""
    from ckpttool._weights.resuming.placing import Model

    places = {key: at for at, key in enumerate(target.bare_keys)}  # which has the excluded too
    keys = sorted([*target.weights.entries, *target.excluded], key=lambda key: places.get(key, -1))
    return Model(
        target.parameters, keys, target.ties, target.bare_keys, target.trained, optimizer, initial
    )
