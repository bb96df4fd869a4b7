"""Making an optimizer's state follow its weights.

torch loads that state by position. So once a model lists its parameters in another order, each
group must be put in that order, or one layer gets another's moments. An optimizer may have been
given its list by hand, so state moves only on evidence of the old order and of the new one.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ckpttool._base.hints import Words, phrase
from ckpttool._base.keys import folded
from ckpttool._base.notes import Note
from ckpttool._base.text import counted, listed
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.tree import Foreign, walk
from ckpttool._weights.finding import parts
from ckpttool._weights.finding.averages import placings
from ckpttool._weights.plan import Plan
from ckpttool._weights.resuming import matching, placing
from ckpttool._weights.resuming.moving import move_state
from ckpttool._weights.resuming.placing import (
    Destinations,
    Groups,
    Model,
    Settings,
    cannot_place,
    flat,
    groups_of,
)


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


def _reorder(
    optimizer: dict[Any, Any],
    keys: Groups,
    mapping: Destinations,
    wanted: Groups,
    settings: Sequence[Settings] = (),
    *,
    has_scheduler: bool = False,
) -> list[Note]:
    """Move the state as `move_state` does, and say so."""
    moved = move_state(optimizer, keys, mapping, wanted, settings)
    message = f"put the optimizer's {counted(len(flat(wanted)), 'parameter')} in the new order"
    if own := [settings[at] for at, home in enumerate(moved.homes) if home is None]:
        if any(isinstance(value, Foreign) for value in walk(own)):
            raise cannot_place("a new group has a setting that is no plain value")
        message += f"; {counted(len(own), 'new group')} got the settings of your optimizer"
    if moved.dropped:
        message += f"; dropped the state of {listed(folded(moved.dropped), 3)}"
    notes = [Note("optimizer-reordered", message), *moved.fresh_notes()]
    if has_scheduler and moved.homes != list(range(len(keys))):
        message = "the optimizer's groups change, and the scheduler's rates for them do not"
        notes.append(Note("optimizer-order", message))
    return notes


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
        values = {new: tensor for new, (key, tensor) in own.items() if key not in mapping.fresh}
        needed, stored = {*own, *mapping.model.trained}, set(mapping.new.values())
        lacking = (own.keys() | (needed - stored)) - values.keys()  # replaced, or new
        if lacking and mapping.model.initial:
            initial = mapping.model.initial()
            values |= {key: initial.value(key) for key in lacking}
        is_plain = mapping.changed.isdisjoint(key for key, _ in own.values())
        if own and is_plain and values.keys() >= needed:
            tensors[:] = [values[key] for key in mapping.model.parameters if key in values]
            return Note("optimizer-reordered", "put an EMA's list of tensors in the model's order")
    message = "an EMA's list of tensors is loaded by position, and would not be in the new order"
    hint = "start a new average from the model" if mapping else phrase("add {model} to reorder it")
    return Note("optimizer-order", message, hint)


Sets = Sequence[tuple[Plan, Model | None]]  # a set has a model if its plan fits that

_NAME_IT = phrase(
    "with {optimizer}, name a function that builds the optimizer from the model, "
    "or its class, such as torch.optim:Adam, if it simply got parameters()"
)


def follow(root: Any, sets: Sets) -> list[Note]:
    """Edit each optimizer's state, and each list in the order of the parameters, under `root`."""
    values = list(walk(root))
    optimizers = matching.optimizers_among(values)
    plans, notes = [plan for plan, _ in sets], []
    mappings = [Destinations(*pair) for pair in sets]
    if any(mapping.model for mapping in mappings):
        ours = [mapping for mapping in mappings if mapping.model]
        stated = {id(match.optimizer): match for match in _stated(optimizers, ours)}
        has_scheduler = any(parts.training_state(value) == "scheduler state" for value in values)
        notes += [] if stated else _trainable_notes(optimizers, ours)
        for optimizer in optimizers:
            if match := stated.get(id(optimizer)):
                notes += _as_built(match, has_scheduler=has_scheduler)
            else:
                notes += _on_evidence(optimizer, mappings)
    else:
        for optimizer in optimizers:
            notes += _rename(optimizer, plans) + _unfollowed(optimizer, plans)
    return list(dict.fromkeys(notes + follow_in_lists(values, mappings)))


def _trainable_notes(
    optimizers: Sequence[dict[Any, Any]], mappings: Sequence[Destinations]
) -> list[Note]:
    """Warn if the model's `requires_grad` shows that layers were frozen or unfrozen since."""
    members: list[str] = []  # of all optimizers together, as the model's keys
    stepped: list[str] = []  # without those that were frozen already, and so have no state
    is_sure, count = True, 0
    for optimizer in filter(placing.is_plain, optimizers):
        found = ((one, own) for one in mappings if (own := _readings(optimizer, one)))
        if reading := next(found, None):
            mapping, (keys, *others) = reading
            states = flat(placing.states_of(optimizer))
            is_sure, count = is_sure and not others, count + len(states)
            pairs = zip(map(mapping.new.get, flat(keys)), states, strict=True)
            pasts = {new: state for new, state in pairs if new}
            members += pasts
            stepped += [key for key, state in pasts.items() if state] or pasts
    mapping = mappings[0]
    assert mapping.model
    trained = set(map(mapping.new.get, mapping.shapes(count))).intersection(mapping.model.trained)
    if is_sure:
        is_same = set(stepped) <= trained <= set(members)
    else:
        is_same = len(stepped) <= len(trained) <= len(members)
    if is_same or not members:
        return []
    message = (
        f"the saved optimizer has {counted(len(members), 'parameter')}, which are not the "
        f"{len(trained):,} that the model trains, so it will not suit one that has just those"
    )
    hint = phrase("with {optimizer}, name a function that builds the optimizer from the model")
    return [Note("trainable-changed", message, hint)]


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
) -> list[matching.Match]:
    """Return the file's optimizers that are the one which the user's SPEC builds."""
    model = mappings[0].model
    if not (model and model.optimizer):
        return []
    found = matching.matches(optimizers, mappings, model.optimizer)
    is_part = not set(flat(model.optimizer.groups)) >= set(model.trained)
    if (len(found) > len(mappings) and is_part) or (found[1:] and not found[0].is_exact):
        raise cannot_place(phrase("{optimizer} fits several of the file's optimizers"))
    return found


def _as_built(match: matching.Match, *, has_scheduler: bool) -> list[Note]:
    """Give a saved optimizer the groups of the one that the SPEC builds."""
    built = match.mapping.model and match.mapping.model.optimizer
    assert built
    settings = built.settings if built.has_own_settings else ()
    return _reorder(
        match.optimizer, match.keys, match.mapping, built.groups, settings,
        has_scheduler=has_scheduler,
    )  # fmt: skip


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
    return _reorder(optimizer, keys, mapping, wanted)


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
