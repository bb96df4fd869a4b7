"""Making an optimizer's state follow its weights.

torch loads that state by position. So once a model lists its parameters in another order, each
group must be put in that order, or one layer gets another's moments. An optimizer may have been
given its list by hand, so state moves only on evidence of the old order and of the new one.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import phrase
from ckpttool._base.keys import folded
from ckpttool._base.notes import Note
from ckpttool._base.text import counted, listed
from ckpttool._tensor.tree import walk
from ckpttool._weights.finding import parts
from ckpttool._weights.plan import Plan
from ckpttool._weights.resuming import placing, reordering
from ckpttool._weights.resuming.placing import Destinations, Groups, Model, flat, groups_of
from ckpttool._weights.resuming.reordering import cannot_place

Sets = Sequence[tuple[Plan, Model | None]]  # a set has a model if its plan fits that

_NAME_IT = phrase(
    "with {optimizer}, name a function that builds the optimizer from the model, "
    "or a class such as torch.optim:Adam if it simply got parameters()"
)


def follow(root: Any, sets: Sets) -> list[Note]:
    """Edit each optimizer's state, and each list in the order of the parameters, under `root`."""
    values = list(walk(root))
    tables = (
        parts.mapping_of(value) or value.attributes
        for value in values
        if parts.training_state(value) == "optimizer state"
    )
    optimizers = [fields for fields in tables if "param_groups" in fields]
    plans, notes = [plan for plan, _ in sets], []
    mappings = [Destinations(*pair) for pair in sets]
    if any(mapping.model for mapping in mappings):
        stated = _stated(optimizers, mappings)
        has_scheduler = any(parts.training_state(value) == "scheduler state" for value in values)
        for at, optimizer in enumerate(optimizers):
            if at in stated:
                notes += reordering.reorder(optimizer, *stated[at], has_scheduler=has_scheduler)
            else:
                notes += _on_evidence(optimizer, mappings)
    else:
        for optimizer in optimizers:
            notes += _rename(optimizer, plans) + _unfollowed(optimizer, plans)
    return list(dict.fromkeys(notes + reordering.follow_in_lists(values, mappings)))


def _unfollowed(optimizer: Mapping[Any, Any], plans: Sequence[Plan]) -> list[Note]:
    if optimizer.get("state") == {} or not any(map(reordering.may_reorder, plans)):
        return []
    message = (
        "the optimizer's state is loaded by position, and keys have changed: if the model's "
        "parameters or their order did too, one layer would get another's moments"
    )
    return [Note("optimizer-order", message, phrase("add {model} to put it in that model's order"))]


def _rename(optimizer: Mapping[Any, Any], plans: Sequence[Plan]) -> list[Note]:
    """Rename `param_names` as the first set of weights that has them all was renamed."""
    found = (group.get("param_names") for group in groups_of(optimizer))
    lists = [names for names in found if isinstance(names, list)]
    names = {name for own in lists for name in own if isinstance(name, str)}
    plan = next((plan for plan in plans if names <= plan.stored.entries.keys()), None)
    moves = {k: fate.destination for k, fate in plan.fates().items()} if plan and names else {}
    for own in lists:
        own[:] = [moves.get(name) or name if isinstance(name, str) else name for name in own]
    if renamed := sum((moves.get(name) or name) != name for name in names):
        message = f"renamed {counted(renamed, 'name')} in the optimizer's param_names"
        return [Note("param-names", message)]
    return []


def _stated(
    optimizers: Sequence[dict[Any, Any]], mappings: Sequence[Destinations]
) -> dict[int, tuple[Groups, Destinations, Groups]]:
    """For each optimizer that the SPEC builds, by its number: old keys, their set, new keys."""
    ours = [mapping for mapping in mappings if mapping.model]
    model = ours[0].model
    if not (model and model.groups_in):
        return {}
    wanted = model.groups_in(list(model.parameters))
    found = {}
    for at, optimizer in enumerate(optimizers):
        for mapping in ours if placing.is_plain(optimizer) else ():
            if keys := _keys_by_spec(optimizer, mapping, wanted):
                found[at] = keys, mapping, wanted
                break
    if optimizers and not found:
        sizes = ", ".join(str(len(group)) for group in wanted)
        raise CheckpointError(
            phrase(
                "{optimizer} builds groups of {} parameters, which no optimizer in the file "
                "has in number and shapes",
                sizes,
            ),
            code="optimizer-unplaced",
            hint=phrase(
                "name the function that built it in training; `{inspect}` shows its groups"
            ),
        )
    is_part = not set(flat(wanted)) >= set(model.trained)
    if len(found) > len(ours) and is_part:
        raise cannot_place(phrase("{optimizer} fits several of the file's optimizers"))
    return found


def _keys_by_spec(
    optimizer: Mapping[Any, Any], mapping: Destinations, wanted: Groups
) -> Groups | None:
    """The stored keys of an optimizer's slots, if it trains what the SPEC's groups have."""
    assert mapping.model and mapping.model.groups_in
    slots, plan = placing.slots_of(optimizer), mapping.plan
    old = {new: key for key in reversed(mapping.old) if (new := mapping.new[key])}

    def kept(keys: Groups) -> Groups:
        return [[key for key in own if mapping.new.get(key)] for own in keys]

    def is_same_set(keys: Groups) -> bool:
        return {mapping.new[key] for key in flat(kept(keys))} == old.keys() & set(flat(wanted))

    if named := placing.by_names(optimizer, plan):
        return named if is_same_set(named) else None
    shapes = mapping.shapes(len(flat(slots)))
    if plan.is_ordered:
        order = list(dict.fromkeys(filter(None, map(mapping.new.get, mapping.old))))
        built = [[old[key] for key in own if key in old] for own in mapping.model.groups_in(order)]
        # The model cannot show where parameters stood that it has lost.
        others = (keys for keys in placing.in_order(slots, shapes) if kept(keys) == built)
        if placing.agrees(slots, built, plan.stored.entries):
            return built
        if len(ways := list(others)) == 1:
            return ways[0]
    keys = placing.in_any_order(slots, shapes, {})
    return keys if keys and all(flat(keys)) and is_same_set(keys) else None


def _on_evidence(optimizer: dict[Any, Any], mappings: Sequence[Destinations]) -> list[Note]:
    """Place the state of an optimizer whose groups show that they are in the model's order."""
    first, plans = next(one for one in mappings if one.model), [one.plan for one in mappings]
    is_in_place = first.is_needless and first.plan.is_ordered
    if not placing.is_plain(optimizer):
        if is_in_place:
            return _rename(optimizer, plans)
        raise cannot_place("it is not in the form of optimizer.state_dict()")
    readings = [(one, keys) for one in mappings for keys in _readings(optimizer, one)]
    ours = [(one, keys) for one, keys in readings if one.model]
    if readings and not ours:  # another model's, such as a discriminator's
        theirs = [readings[0][0].plan]
        return _rename(optimizer, theirs) + _unfollowed(optimizer, theirs)
    is_by_name = any(type(x) is str for group in groups_of(optimizer) for x in group["params"])
    is_by_hand = not _follows(*ours[0]) if ours else _has_shapes_of(optimizer, first)
    if is_in_place and not is_by_name:
        message = (
            "the optimizer did not list the parameters in the model's order, so its state suits "
            "only one that lists them as it did"
        )
        return _rename(optimizer, plans) + [Note("optimizer-order", message, _NAME_IT)] * is_by_hand
    if not ours or (is_by_hand and not is_by_name):
        raise cannot_place("it does not list the weights in their order", _NAME_IT)
    mapping, keys = ours[0]
    for other, found in readings:
        is_whole = other.model is None and len(other.old) == len(flat(found))
        if is_whole and other.old != mapping.old:
            raise cannot_place(f"it may as well belong to {other.plan.selected}", _NAME_IT)
    if doubtful := _left_open(optimizer, mapping, [own for one, own in ours if one is mapping]):
        why = f"its shapes leave open where {listed(folded(doubtful), 3)} are in it"
        raise cannot_place(why, _NAME_IT)
    wanted = reordering.in_the_models_order(keys, mapping, _NAME_IT)
    if not is_by_name and _groups_may_move(optimizer, keys, wanted, mapping):
        raise cannot_place("its groups may follow the order of the layers, or not", _NAME_IT)
    return reordering.reorder(optimizer, keys, mapping, wanted)


def _readings(optimizer: Mapping[Any, Any], mapping: Destinations) -> list[Groups]:
    if named := placing.by_names(optimizer, mapping.plan):
        return [named]
    slots = placing.slots_of(optimizer)
    shapes = mapping.shapes(len(flat(slots)))
    return list(placing.in_order(slots, shapes)) if mapping.plan.is_ordered else []


def _follows(mapping: Destinations, keys: Groups) -> bool:
    """Whether each group is in the order of the file's keys, as far as the format keeps one."""
    places = {key: at for at, key in enumerate(mapping.plan.stored.entries)}
    return not mapping.plan.is_ordered or all(
        own == sorted(own, key=places.__getitem__) for own in keys
    )


def _has_shapes_of(optimizer: Mapping[Any, Any], mapping: Destinations) -> bool:
    shapes = Counter(shape for shape in flat(placing.slots_of(optimizer)) if shape is not None)
    return shapes <= Counter(mapping.plan.stored.entries[key].shape for key in mapping.old)


def _left_open(
    optimizer: Mapping[Any, Any], mapping: Destinations, readings: Sequence[Groups]
) -> list[str]:
    """The keys whose place in the optimizer matters, and is not proven."""
    assert mapping.model
    keys, *others = readings
    if placing.by_names(optimizer, mapping.plan):
        return []
    if differ := [
        x for own in others for x, y in zip(flat(keys), flat(own), strict=True) if x != y
    ]:
        return differ
    unproven = placing.unproven_keys(optimizer, keys, mapping.shapes(len(flat(keys))))
    new = dict.fromkeys(filter(None, map(mapping.new.get, mapping.old)))
    if list(new) != [key for key in mapping.model.parameters if key in new]:
        return unproven
    # With the order unchanged, all that matters is which slots go.
    return [key for key in unproven if key in mapping.fresh or not mapping.new[key]]


def _groups_may_move(
    optimizer: Mapping[Any, Any], keys: Groups, wanted: Groups, mapping: Destinations
) -> bool:
    """Groups that a loop over the layers made move with them. Two written by hand do not."""
    assert mapping.model

    def is_rising(groups: Groups, order: Sequence[str]) -> bool:
        places = {key: at for at, key in enumerate(order)}
        firsts = [places.get(own[0], 0) for own in groups if own]
        return firsts == sorted(firsts)

    first, *others = groups_of(optimizer)
    pairs = ((value, others[0].get(name)) for name, value in first.items() if len(others) == 1)
    if any(type(a) is type(b) is float and a != b for a, b in pairs):
        return False
    return is_rising(keys, mapping.old) and not is_rising(wanted, list(mapping.model.parameters))
