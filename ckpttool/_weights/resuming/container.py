"""Unwrapping every set of weights where it stands, so that training can resume."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool._base.errors import bad_argument
from ckpttool._base.hints import option, phrase
from ckpttool._base.keys import join
from ckpttool._base.notes import Note
from ckpttool._base.text import listed
from ckpttool._conventions.names import AVERAGED_COUNTER, CHILD, PARALLEL
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.registry import keeps_order
from ckpttool._tensor.tree import Global, Instance, Ordered, name_text, walk
from ckpttool._weights import leftovers
from ckpttool._weights.finding import parts, pickled_modules, select
from ckpttool._weights.finding.candidates import Candidate, models_among, tensor_sets
from ckpttool._weights.plan import TOP, Plan
from ckpttool._weights.planning import check_rules, plan_by_rules
from ckpttool._weights.resuming import optimizers
from ckpttool._weights.resuming.initial import AddInitial
from ckpttool._weights.resuming.placing import Model
from ckpttool._weights.rules import KeyRules
from ckpttool._weights.steps.complete import CarryCounters
from ckpttool._weights.steps.keys import Move
from ckpttool._weights.wrappers.detect import unwrap
from ckpttool._weights.wrappers.wording import with_wrapper_notes

# Undoing what a distributed checkpoint does to training state: every key becomes text.
#
# Optimizers and MultiStepLR accept such a state, and then ignore it in silence.


def restore_numbers(root: Any) -> list[Note]:
    """Edit the tree where the structure proves that keys were numbers, and name the other cases."""
    restored: dict[str, None] = {}
    doubtful: list[str] = []
    for holder in [value for value in walk(root) if isinstance(value, dict)]:
        if _numbers_its_parameters(holder):
            state = holder.setdefault("state", {})  # an empty one is not saved
            if _has_digit_keys(state):
                holder["state"] = _numbered(state)
                restored["the optimizer's state"] = None
        elif parts.training_state(holder) == "scheduler state":
            if _has_digit_keys(milestones := holder.get("milestones")):
                counter = Global("collections", "Counter")
                holder["milestones"] = Instance(counter, (_numbered(milestones),))
                restored["the scheduler's milestones"] = None
        elif "param_groups" not in holder:
            doubtful += (
                name_text(name)
                for name, table in holder.items()
                if _has_digit_keys(table) and not parts.holds_tensors(table)
            )
    notes = []
    if restored:
        notes.append(Note("keys-restored", f"made the keys of {listed([*restored])} numbers again"))
    if doubtful:
        message = (
            "a distributed checkpoint stores keys as text, "
            f"and those of {listed(doubtful)} may have been numbers"
        )
        notes.append(Note("keys-as-text", message, "the code that resumes must convert them"))
    return notes


def _numbers_its_parameters(holder: dict[Any, Any]) -> bool:
    """Whether it is an `optimizer.state_dict()`, whose parameters are numbers and not names."""
    groups = holder.get("param_groups")
    if not isinstance(groups, list):
        return False
    lists = [group.get("params") if isinstance(group, dict) else None for group in groups]
    return all(isinstance(ids, list) and all(type(i) is int for i in ids) for ids in lists)


def _has_digit_keys(table: Any) -> bool:
    return (
        isinstance(table, dict)
        and bool(table)
        and all(isinstance(key, str) and key.isdecimal() and len(key) < 20 for key in table)
    )


def _numbered(table: Any) -> dict[int, Any]:
    return {int(key): value for key, value in table.items()}


class EditedSet(NamedTuple):
    candidate: Candidate
    plan: Plan
    is_model: bool  # unlike a callback's best score
    model: Model | None = None  # the one that the plan fits
    inner: optimizers.Sets = ()  # the models in it, where those were fitted and not the whole


def planned_sets(checkpoint: Checkpoint, rules: KeyRules, *, check: bool = True) -> list[EditedSet]:
    """Plan each set of tensors by the user's rules. With `check`, each rule must match a key."""
    rules = rules._replace(keep_averaged=True)
    if not select.choices(checkpoint, rules.select):
        raise select.no_weights(checkpoint, rules.select)
    steps, value, prefix = select.follow(checkpoint.root, rules.select or TOP)
    sets = tensor_sets(value, checkpoint.name, steps)
    if prefix or not sets:
        message = phrase(
            "{keep_container} edits whole sets of weights, and {} is not one", rules.select
        )
        raise bad_argument(message, "select the dict that holds it")
    found, models = [], set(models_among(sets) or sets)
    for candidate in sets:
        plan = with_wrapper_notes(
            plan_by_rules(candidate.weights, candidate.path, rules), in_place=True
        )
        plan = leftovers.removed(plan) if rules.repair.auto else plan
        plan = plan._replace(is_ordered=keeps_order(checkpoint.format))
        found.append(EditedSet(candidate, plan, candidate in models))
    if check:
        example = next(own.plan for own in found if own.is_model)
        check_rules(rules, {rule for own in found for rule in own.plan.matched}, example)
    return found


def fitted(own: EditedSet, plan: Plan, model: Model) -> EditedSet:
    """The set with a plan that fits the model. An AveragedModel gets its own level back.

    The keys take the model's order, as the optimizer does, since that shows whose state is whose.
    """
    entries = plan.weights.entries
    ordered = {key: entries[key] for key in model.keys if key in entries} | entries
    is_pickled = pickled_modules.is_pickled_module(own.candidate.holder)
    if list(ordered) != list(entries) and not is_pickled:
        plan = plan._replace(weights=plan.weights.but(entries=ordered))
    if AVERAGED_COUNTER in own.plan.weights.entries and len(plan.weights.counters) == 1:
        first = [note for note in own.plan.notes if note.code == "unwrapped"]
        plan = plan._replace(notes=[*first, *plan.withdrawing("unwrapped").notes])
        inside = Move({key: f"{CHILD}.{key}" for key in plan.weights.entries})
        plan = plan.then(
            [inside, CarryCounters(dict.fromkeys(plan.weights.counters, AVERAGED_COUNTER))]
        )
    return own._replace(plan=plan, model=model)


def not_fitted(own: EditedSet, sets: Sequence[EditedSet], target: str) -> EditedSet:
    """Return the set with a note that it was not fitted to the target.

    The note is a refusal if the set is a copy of a fitted one, and would end up with other keys.
    """

    def ends(plan: Plan) -> dict[str, str | None]:
        """Map each stored key to the key that it ends up as, both unwrapped."""
        finals, before, after = plan.finals(), unwrap(plan.stored).moves, unwrap(plan.weights).moves
        return {bare: (new := finals[old]) and after.get(new, new) for old, bare in before.items()}

    ours = ends(own.plan)
    for other in (one for one in sets if one.model):
        theirs = ends(other.plan)
        shapes = [unwrap(one.plan.stored).weights.entries for one in (own, other)]
        shared = [
            key
            for key in ours.keys() & theirs.keys()
            if len({getattr(side[key], "shape", None) for side in shapes}) == 1
        ]
        if 2 * len(shared) > len(ours) and not ours.items() <= theirs.items():
            message = (
                f"it is a copy of {other.plan.selected}, but does not fit {target} as that does"
            )
            hint = phrase("{rename} and {exclude} apply to every set")
            return own._replace(plan=own.plan.noting(Note("set-not-fitted", message, hint)))
    message = f"it does not fit {target}, so only your own rules changed it"
    return own._replace(plan=own.plan.noting(Note("set-not-fitted", message, level="info")))


def with_parts(own: EditedSet, inner: Mapping[str, tuple[Plan, Model]]) -> EditedSet:
    """Return the set with the models in it replaced by their plans, which are given by prefix."""
    stored, plans = own.candidate.weights, {prefix: plan for prefix, (plan, _) in inner.items()}
    starts = tuple(f"{prefix}." for prefix in plans)
    entries = {key: value for key, value in stored.entries.items() if not key.startswith(starts)}
    metadata = {k: v for k, v in (stored.metadata or {}).items() if not k.startswith(starts)}
    for prefix, plan in plans.items():
        entries.update((join(prefix, key), value) for key, value in plan.weights.entries.items())
        metadata.update((join(prefix, k), v) for k, v in (plan.weights.metadata or {}).items())
    whole = stored.but(entries=entries, metadata=stored.metadata and metadata)
    notes = [note.about(prefix) for prefix, plan in plans.items() for note in plan.notes]
    plan = Plan.of(stored, own.plan.selected)._replace(weights=whole, notes=notes)
    return own._replace(plan=plan, inner=list(inner.values()))


def rewrite(
    checkpoint: Checkpoint, sets: Sequence[EditedSet], rules: KeyRules
) -> tuple[list[Plan], list[Note]]:
    """Apply the plans to the checkpoint's tree in place. Returns those to report, and notes."""
    pickled = []
    for candidate, plan, *_ in sets:
        if not pickled_modules.is_pickled_module(candidate.holder):
            if plan.weights is not plan.stored:
                _rewrite(candidate, plan)
        elif rules.renames or rules.excludes or any(e.step.name != "unwrap" for e in plan.edits):
            message = phrase("{keep_container} cannot rename or exclude keys of a pickled module")
            raise bad_argument(message, phrase("drop {keep_container} to get its weights alone"))
        else:
            pickled.append(candidate.holder)
    if pickled and rules.unwrap:
        checkpoint.root = _without_wrapper_objects(checkpoint.root, pickled)
    shown = [own for own in sets if own.is_model or own.plan.edits or own.plan.wrappers]
    plans = [own.plan for own in shown]
    # An average's keys can spell the trained model's names, but no optimizer trains it.
    trained = sorted(shown, key=lambda own: AVERAGED_COUNTER in own.plan.weights.entries)
    notes = restore_numbers(checkpoint.root) if checkpoint.format == "dcp" else []
    pairs = [pair for own in trained for pair in own.inner or [(own.plan, own.model)]]
    notes += optimizers.follow(checkpoint.root, pairs)
    return plans, _helper_notes(plans) + notes


def hyperparameter_notes(root: Any, sets: Sequence[EditedSet]) -> list[Note]:
    """Say that Lightning would build the old model, if a layer was added, resized or removed."""

    def has_other_layers(plan: Plan) -> bool:
        fates = plan.fates().values()
        return any(isinstance(step, AddInitial) for step in plan.steps) or any(
            "resized" in fate.reasons or "excluded" in fate.reasons for fate in fates
        )

    plans = (plan for own in sets for plan, _ in own.inner or [(own.plan, own.model)])
    is_recorded = (parts.mapping_of(root) or {}).get("hyper_parameters")
    if not is_recorded or not any(map(has_other_layers, plans)):
        return []
    message = "layers have changed, and hyper_parameters still has the old model's arguments"
    hint = "pass those that differ now, as in load_from_checkpoint(path, NAME=VALUE)"
    return [Note("old-hyperparameters", message, hint)]


def _helper_notes(plans: Sequence[Plan]) -> list[Note]:
    """Warn if an average lost a `module` that may have been its EMA helper's.

    A helper with no counter, such as timm's, saves the same keys as DataParallel.
    """
    averages = [plan for plan in plans if select.sounds_averaged(plan.selected)]
    others = [plan.selected for plan in plans if not select.sounds_averaged(plan.selected)]
    doubtful = [
        plan.selected
        for plan in averages
        if PARALLEL in plan.wrappers and AVERAGED_COUNTER not in plan.weights.entries
    ]
    if not doubtful or not others:
        return []
    message = (
        f"{listed(doubtful)} lost its `module`, which resuming needs if it was saved from a "
        "helper that holds the model under that name, such as timm's ModelEma"
    )
    hint = phrase("{} leaves it as it is", option("select", others[0]))
    return [Note("average-unwrapped", message, hint)]


def _rewrite(candidate: Candidate, plan: Plan) -> None:
    mapping = parts.mapping_of(candidate.holder) or {}
    stored, new = candidate.weights.entries, plan.weights.entries
    # Plain values among the tensors, such as an epoch, stay before them or after them.
    first = next(at for at, key in enumerate(mapping) if key in stored)
    items = [
        (at, key, value) for at, (key, value) in enumerate(mapping.items()) if key not in stored
    ]
    if any(key in new and new[key] is not value for _, key, value in items):
        message = f"a renamed key in {candidate.path} would replace another entry there"
        raise bad_argument(message, phrase("use {rename} to give it another name"))
    kept = {key: value for at, key, value in items if at < first}
    kept |= new | {key: value for _, key, value in items}
    mapping.clear()
    mapping.update(kept)
    if plan.weights.metadata is not None:
        candidate.holder.attributes["_metadata"] = Ordered(plan.weights.metadata)


def _without_wrapper_objects(root: Any, tops: Sequence[Instance]) -> Any:
    """Make each wrapper object become the model that it holds, wherever it is referred to."""
    pending, seen = list(tops), set()
    replaced: dict[int, Instance] = {}
    while pending:
        module = pending.pop()
        if id(module) not in seen:
            seen.add(id(module))
            pending += pickled_modules.submodules(module).values()
            if inner := pickled_modules.wrapped_model(module):
                replaced[id(module)] = inner

    def bare(value: Any) -> Any:
        while id(value) in replaced:
            value = replaced[id(value)]
        if type(value) is tuple and any(id(item) in replaced for item in value):
            return tuple(bare(item) if id(item) in replaced else item for item in value)
        return value

    for value in list(walk(root)):
        if isinstance(value, dict):
            value.update({key: bare(item) for key, item in value.items()})
        elif isinstance(value, list):
            value[:] = map(bare, value)
    return bare(root)
