"""Unwrapping every set of weights where it stands, so that training can resume."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from ckpttool._base.errors import bad_argument
from ckpttool._base.notes import Note
from ckpttool._base.options import option, phrase
from ckpttool._base.text import counted, listed
from ckpttool._conventions.wrappers import AVERAGED_COUNTER, PARALLEL
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._tensor.tree import Instance, Ordered, walk
from ckpttool._weights import text_keys
from ckpttool._weights.finding import parts, pickled_modules, select
from ckpttool._weights.finding.candidates import Candidate, models_among, tensor_sets
from ckpttool._weights.plan import TOP, Plan
from ckpttool._weights.planning import check_rules, plan_by_rules
from ckpttool._weights.rules import KeyRules
from ckpttool._weights.wrappers.wording import with_wrapper_notes


def unwrap_in_place(checkpoint: Checkpoint, rules: KeyRules) -> tuple[list[Plan], list[Note]]:
    """Edit the checkpoint's tree, which is ours alone. Returns a plan for each set."""
    rules = rules._replace(keep_averaged=True)
    chosen = select.choices(checkpoint, rules.select)
    if not chosen:
        raise select.no_weights(checkpoint, rules.select)
    steps, value, prefix = select.follow(checkpoint.root, rules.select or TOP)
    if prefix:
        message = phrase(
            "{keep_container} edits whole sets of weights, and {} is a part of one", rules.select
        )
        raise bad_argument(message, "select the dict that holds it")
    sets = tensor_sets(value, checkpoint.name, steps)
    plans, pickled, models = [], [], set(models_among(sets) or sets)
    matched: set[Hashable] = set()
    for candidate in sets:
        if pickled_modules.is_pickled_module(candidate.holder):
            if rules.renames or rules.excludes:
                message = phrase(
                    "{keep_container} cannot rename or exclude keys of a pickled module"
                )
                raise bad_argument(
                    message, phrase("drop {keep_container} to get its weights alone")
                )
            pickled.append(candidate.holder)
        plan = plan_by_rules(candidate.weights, candidate.path, rules)
        plan = with_wrapper_notes(plan, in_place=True)
        matched |= plan.matched
        is_changed = plan.edits or plan.wrappers
        if is_changed and not pickled_modules.is_pickled_module(candidate.holder):
            _rewrite(candidate, plan)
        if is_changed or candidate in models:  # a callback's best score is not worth a mention
            plans.append(plan)
    if plans:
        check_rules(rules, matched, plans[0])
    if pickled and rules.unwrap:
        checkpoint.root = _without_wrapper_objects(checkpoint.root, pickled)
    notes = _helper_notes(plans) + _follow_in_optimizers(checkpoint.root, plans)
    return plans, notes + (text_keys.restore(checkpoint.root) if checkpoint.format == "dcp" else [])


def _helper_notes(plans: Sequence[Plan]) -> list[Note]:
    """An EMA helper with no counter, such as timm's, saves the same keys as DataParallel."""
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
    moves = {key: fate.destination for key, fate in plan.fates().items()}
    items = [(moves.get(key, key), key, value) for key, value in mapping.items()]
    kept = {new: value for new, old, value in items if new is not None or old not in moves}
    if len(kept) + sum(new is None for new in moves.values()) != len(mapping):
        message = f"a renamed key in {candidate.path} would replace another entry there"
        raise bad_argument(message, phrase("use {rename} to give it another name"))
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


def _follow_in_optimizers(root: Any, plans: Sequence[Plan]) -> list[Note]:
    """Rename `param_names` as the first set of weights that has them all was renamed."""
    renamings: list[Mapping[str, str | None]] = []
    for plan in plans:
        moves = {key: fate.destination for key, fate in plan.fates().items()}
        untouched = plan.weights.entries.keys() - moves.values()
        renamings.append({key: key for key in untouched} | moves)
    # An AveragedModel's keys can spell a wrapped model's names, but no optimizer trains it.
    renamings.sort(key=lambda moves: AVERAGED_COUNTER in moves.values())
    renamed = 0
    for value in walk(root):
        if not (lists := _name_lists(value)):
            continue
        names = [name for names in lists for name in names if isinstance(name, str)]
        moves_here = next((m for m in renamings if all(name in m for name in names)), {})
        for names_of_group in lists:
            new = [moves_here.get(n) or n if isinstance(n, str) else n for n in names_of_group]
            renamed += sum(a is not b and a != b for a, b in zip(new, names_of_group, strict=True))
            names_of_group[:] = new
    if not renamed:
        return []
    return [
        Note("param-names", f"renamed {counted(renamed, 'name')} in the optimizer's param_names")
    ]


def _name_lists(value: Any) -> list[list[Any]]:
    """The `param_names` of each group, if `value` is an optimizer's state."""
    groups = value.get("param_groups") if isinstance(value, dict) else None
    if not isinstance(groups, list):
        return []
    found = (group.get("param_names") for group in groups if isinstance(group, dict))
    return [names for names in found if isinstance(names, list)]
