"""Making an optimizer's state follow its weights.

torch loads that state by position. So once a model lists its parameters in another order, each
group must be put in that order, or one layer gets another's moments. An optimizer may have been
given its list by hand, so state moves only on evidence of the old order and of the new one.
"""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import Words, phrase
from ckpttool._base.keys import folded
from ckpttool._base.notes import Note
from ckpttool._base.text import counted, listed
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.tree import walk
from ckpttool._weights.finding import parts
from ckpttool._weights.finding.averages import placings
from ckpttool._weights.plan import Plan
from ckpttool._weights.resuming import placing
from ckpttool._weights.resuming.placing import Destinations, Groups, Model, flat, groups_of


def cannot_place(why: Words, remedy: Words = "") -> CheckpointError:
    hint = phrase("drop {keep_container}, and resume with a new optimizer")
    message = phrase("the optimizer's state cannot be put in the model's order: {}", why)
    hint = phrase("{}; or {}", remedy, hint) if remedy else hint
    return CheckpointError(message, code="optimizer-unplaced", hint=hint)


def may_reorder(plan: Plan) -> bool:
    return any(set(fate.reasons) != {"unwrapped"} for fate in plan.fates().values())


def in_the_models_order(keys: Groups, mapping: Destinations, remedy: Words) -> Groups:
    """Return each group as the model's keys, in the model's order.

    A new parameter joins the only group, or else the one that has all others of its kind.
    """
    model, entries = mapping.model, mapping.plan.stored.entries
    assert model
    homes: dict[tuple[bool, bool], set[int]] = {}
    groups = [[new for key in own if (new := mapping.new[key])] for own in keys]
    for at, own in enumerate(keys):
        for key in own:
            homes.setdefault((len(entries[key].shape) > 1, key.endswith("bias")), set()).add(at)
    stored = set(mapping.new.values())
    for key, value in model.parameters.items():
        if key not in stored and key in model.trained:
            kind = len(value.shape or ()) > 1, key.endswith("bias")
            if len(keys) > 1 and (kind not in homes or any(len(x) > 1 for x in homes.values())):
                raise cannot_place(f"no group is known for the new {key}", remedy)
            groups[min(homes.get(kind, [0]))].append(key)
    places = {key: at for at, key in enumerate(model.parameters)}
    return [sorted(own, key=places.__getitem__) for own in groups]


def reorder(
    optimizer: dict[Any, Any],
    keys: Groups,
    mapping: Destinations,
    wanted: Groups,
    *,
    has_scheduler: bool = False,
) -> list[Note]:
    """Give the state of the stored `keys` to the model's keys, listed as in `wanted`."""
    _refuse_changed(flat(keys), mapping)
    old, state = groups_of(optimizer), optimizer["state"]
    homes = _homes(keys, mapping, wanted)
    ids = dict(zip(flat(keys), flat([group["params"] for group in old]), strict=True))
    dropped = [key for key in ids if key in mapping.fresh or not mapping.new[key]]
    pasts = {mapping.new[key]: state.get(ids[key]) for key in ids.keys() - dropped}
    is_by_name = any(type(one) is str for one in ids.values())
    is_moved = dropped or [[mapping.new[key] for key in own] for own in keys] != wanted
    if is_moved and any(_is_by_number(value) for x, value in optimizer.items() if x != "state"):
        raise cannot_place("it keeps more by position than its state")
    numbers = itertools.count()
    state.clear()
    optimizer["param_groups"] = [old[at] for at in homes]
    for group, names in zip(optimizer["param_groups"], wanted, strict=True):
        group["params"] = list(names) if is_by_name else [next(numbers) for _ in names]
        pairs = zip(group["params"], map(pasts.get, names), strict=True)
        state.update((number, past) for number, past in pairs if past is not None)
        if "param_names" in group:
            group["param_names"] = list(names)
    message = f"put the optimizer's {counted(len(flat(wanted)), 'parameter')} in the new order"
    if dropped:
        message += f"; dropped the state of {listed(folded(dropped), 3)}"
    notes = [Note("optimizer-reordered", message)]
    if has_scheduler and homes != sorted(homes):
        message = "the optimizer's groups change places, and the scheduler's rates for them do not"
        notes.append(Note("optimizer-order", message))
    return notes


def _is_by_number(value: Any) -> bool:
    """Whether it is a second table of state, such as Lookahead's `slow_state`."""
    return isinstance(value, dict) and bool(value) and all(type(name) is int for name in value)


def _refuse_changed(keys: Sequence[str], mapping: Destinations) -> None:
    altered = mapping.changed - mapping.fresh
    if changed := [key for key in keys if key in altered]:
        raise cannot_place(
            f"the values of {listed(folded(changed), 3)} are changed, not only moved"
        )
    new = Counter(filter(None, map(mapping.new.get, keys)))
    if merged := [key for key, count in new.items() if count > 1]:
        raise cannot_place(f"several of its parameters are one in the model: {listed(merged, 3)}")


def _homes(keys: Groups, mapping: Destinations, wanted: Groups) -> list[int]:
    """Return, for each new group, the number of the old group whose settings it keeps."""
    places = {mapping.new[key]: at for at, own in enumerate(keys) for key in own}
    sources = [{places[key] for key in own if key in places} for own in wanted]
    homes = [min(own, default=at) for at, own in enumerate(sources)]
    if any(len(own) > 1 for own in sources) or sorted(homes) != list(range(len(keys))):
        raise cannot_place(phrase("{optimizer} groups the parameters in another way"))
    return homes


def follow_in_lists(values: Sequence[Any], mappings: Sequence[Destinations]) -> list[Note]:
    """Reorder each list among the values that has a tensor for each parameter, as an EMA's has."""
    mapping = next((one for one in mappings if one.model), None)
    if mapping.is_needless if mapping else not any(may_reorder(one.plan) for one in mappings):
        return []
    tables = filter(None, map(parts.mapping_of, values))
    shadows = {id(table["shadow_params"]) for table in tables if "shadow_params" in table}
    notes = []
    for value in values:
        is_list = type(value) in (list, tuple) and value
        if not is_list or not all(isinstance(one, LazyTensor) for one in value):
            continue
        shapes = [one.shape for one in value]
        own = (
            list(one.shapes(len(value)).values()) for one in ([mapping] if mapping else mappings)
        )
        if id(value) in shadows or (len(value) > 1 and shapes in own):
            notes.append(_follow_in_list(value, mapping))
    return notes


def _follow_in_list(tensors: Any, mapping: Destinations | None) -> Note:
    if mapping and mapping.model and type(tensors) is list:
        ways = placings([tensor.shape for tensor in tensors], mapping.shapes(len(tensors)))
        pairs = zip(ways[0], tensors, strict=True) if len(ways) == 1 else ()
        own = {new: (key, tensor) for key, tensor in pairs if (new := mapping.new[key])}
        is_plain = (mapping.fresh | mapping.changed).isdisjoint(key for key, _ in own.values())
        if own and is_plain and own.keys() >= set(mapping.model.trained):
            tensors[:] = [own[key][1] for key in mapping.model.parameters if key in own]
            return Note("optimizer-reordered", "put an EMA's list of tensors in the model's order")
    message = "an EMA's list of tensors is loaded by position, and would not be in the new order"
    hint = "start a new average from the model" if mapping else phrase("add {model} to reorder it")
    return Note("optimizer-order", message, hint)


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
                notes += reorder(optimizer, *stated[at], has_scheduler=has_scheduler)
            else:
                notes += _on_evidence(optimizer, mappings)
    else:
        for optimizer in optimizers:
            notes += _rename(optimizer, plans) + _unfollowed(optimizer, plans)
    return list(dict.fromkeys(notes + follow_in_lists(values, mappings)))


def _unfollowed(optimizer: Mapping[Any, Any], plans: Sequence[Plan]) -> list[Note]:
    if optimizer.get("state") == {} or not any(map(may_reorder, plans)):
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
    moves = plan.finals() if plan and names else {}
    for own in lists:
        own[:] = [moves.get(name) or name if isinstance(name, str) else name for name in own]
    if renamed := sum((moves.get(name) or name) != name for name in names):
        message = f"renamed {counted(renamed, 'name')} in the optimizer's param_names"
        return [Note("param-names", message)]
    return []


def _stated(
    optimizers: Sequence[dict[Any, Any]], mappings: Sequence[Destinations]
) -> dict[int, tuple[Groups, Destinations, Groups]]:
    """Match the file's optimizers to the one that the user's SPEC builds.

    Returns, by each matching optimizer's number, its stored keys, their set of weights, and its new
    keys.
    """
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
    """Return the stored keys of an optimizer's slots, if it trains what the SPEC's groups have."""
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
    wanted = in_the_models_order(keys, mapping, _NAME_IT)
    if not is_by_name and _groups_may_move(optimizer, keys, wanted, mapping):
        raise cannot_place("its groups may follow the order of the layers, or not", _NAME_IT)
    return reorder(optimizer, keys, mapping, wanted)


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
    """Return the keys whose place in the optimizer matters, and is not proven."""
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
    """Whether the groups may have been made by a loop over layers whose order has changed.

    Two groups with different settings are taken to be written by hand, and stay in place.
    """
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
