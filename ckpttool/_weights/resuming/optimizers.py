"""Making an optimizer's state follow its weights.

torch loads that state by position. So once a model lists its parameters in another order, each
group must be put in that order, or one layer gets another's moments.
"""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.keys import folded
from ckpttool._base.notes import Note
from ckpttool._base.options import phrase
from ckpttool._base.text import counted, listed
from ckpttool._tensor.tree import walk
from ckpttool._weights.finding import parts
from ckpttool._weights.finding.parameters import placings
from ckpttool._weights.plan import Plan
from ckpttool._weights.resuming.placing import (
    Destinations,
    Groups,
    Model,
    flat,
    groups_of,
    readings_of,
)


def follow(root: Any, sets: Sequence[tuple[Plan, Model | None]]) -> list[Note]:
    """Edit each optimizer's state under `root`. A set has a model if its plan fits that."""
    notes = []
    for value in list(walk(root)):
        if type(shadow := (parts.mapping_of(value) or {}).get("shadow_params")) is list:
            notes += _follow_in_average(shadow, sets)
        if parts.training_state(value) != "optimizer state":
            continue
        fields = parts.mapping_of(value) or value.attributes
        if "param_groups" not in fields:
            continue
        if any(model for _, model in sets):
            notes += _with_a_model(fields, sets)
        else:
            notes += _rename(fields, [plan for plan, _ in sets])
            if any(_may_reorder(plan) for plan, _ in sets):
                notes.append(_warning())
    return list(dict.fromkeys(notes))


def _follow_in_average(tensors: list[Any], sets: Sequence[tuple[Plan, Model | None]]) -> list[Note]:
    """An EMA's list is loaded by position too."""
    mapping = next((Destinations(plan, model) for plan, model in sets if model), None)
    if mapping.is_needless if mapping else not any(_may_reorder(plan) for plan, _ in sets):
        return []
    if mapping and mapping.model:
        shapes = {k: mapping.plan.stored.entries[k].shape for k in mapping.trained(len(tensors))}
        ways = placings([getattr(tensor, "shape", ()) for tensor in tensors], shapes)
        own = (
            {
                new: (key, x)
                for key, x in zip(ways[0], tensors, strict=True)
                if (new := mapping.new[key])
            }
            if len(ways) == 1
            else {}
        )
        is_plain = (mapping.fresh | mapping.changed).isdisjoint(key for key, _ in own.values())
        if own and is_plain and own.keys() >= set(mapping.model.trained):
            tensors[:] = [own[key][1] for key in mapping.model.parameters if key in own]
            return [Note("optimizer-reordered", "put the EMA's shadow_params in the model's order")]
    message = "an EMA's shadow_params are loaded by position, and were not put in the new order"
    hint = "start a new average from the model" if mapping else phrase("add {model} to do that")
    return [Note("optimizer-order", message, hint)]


def _may_reorder(plan: Plan) -> bool:
    return any(set(fate.reasons) != {"unwrapped"} for fate in plan.fates().values())


def _warning() -> Note:
    message = (
        "the optimizer's state is loaded by position, and was not reordered: if the model's "
        "parameters or their order changed, one layer will get another's moments"
    )
    return Note("optimizer-order", message, phrase("add {model} to put it in that model's order"))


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


def _with_a_model(
    optimizer: dict[Any, Any], sets: Sequence[tuple[Plan, Model | None]]
) -> list[Note]:
    mappings = [Destinations(*pair) for pair in sets]
    first = next(one for one in mappings if one.model)
    groups, state = groups_of(optimizer), optimizer.get("state")
    ids = [group.get("params") for group in groups]
    is_plain = isinstance(state, dict) and all(
        type(own) is list and all(type(one) in (int, str) for one in own) for own in ids
    )
    is_by_name = is_plain and any(type(one) is str for own in ids for one in own or ())
    if first.is_needless and first.plan.is_ordered and not is_by_name:
        return _rename(optimizer, [plan for plan, _ in sets])
    if not is_plain or not groups:
        raise _cannot_place("it is not in the form of optimizer.state_dict()")
    readings = [(one, found) for one in mappings for found in readings_of(optimizer, one)]
    ours = [(one, found) for one, found in readings if one.model]
    if readings and not ours:  # another model's, such as a discriminator's
        is_moved = _may_reorder(readings[0][0].plan)
        return _rename(optimizer, [readings[0][0].plan]) + [_warning()] * is_moved
    if not ours:
        raise _cannot_place(
            "its shapes are not those of the weights, in their order", names_would_help=True
        )
    mapping, keys = ours[0]
    for other, found in readings:
        if (
            other.model is None
            and len(other.old) == sum(map(len, found))
            and other.old != mapping.old
        ):
            raise _cannot_place(
                f"it may as well belong to {other.plan.selected}", names_would_help=True
            )
        if other is mapping and found != keys:
            differ = (x for x, y in zip(*map(flat, (keys, found)), strict=True) if x != y)
            raise _cannot_place(
                f"its shapes leave open where {listed(folded(differ), 3)} are in it",
                names_would_help=True,
            )
    return _reorder(optimizer, keys, mapping)


def _cannot_place(why: str, *, names_would_help: bool = False) -> CheckpointError:
    hint = phrase("drop {keep_container}, and resume with a new optimizer")
    if names_would_help:
        names = "save it again from an optimizer that was given the model's named_parameters()"
        hint = phrase("{}; or {}", names, hint)
    message = f"the optimizer's state cannot be put in the model's order: {why}"
    return CheckpointError(message, code="optimizer-unplaced", hint=hint)


def _homes(added: Sequence[str], keys: Groups, mapping: Destinations) -> list[list[str]]:
    """The new parameters of each group: the only one, or the one with all others of their kind."""
    if len(keys) == 1 or not added:
        return [list(added), *([] for _ in keys[1:])]
    assert mapping.model
    ranks = {key: len(mapping.model.parameters[key].shape or ()) for key in added}
    homes: dict[tuple[bool, bool], set[int]] = {}
    for at, own in enumerate(keys):
        for key in own:
            rank = len(mapping.plan.stored.entries[key].shape)
            homes.setdefault((rank > 1, key.endswith("bias")), set()).add(at)
    found = {key: homes.get((ranks[key] > 1, key.endswith("bias"))) for key in added}
    if any(len(own) > 1 for own in homes.values()) or not all(found.values()):
        raise _cannot_place(f"no group is known for the new {listed(folded(added), 3)}")
    return [[key for key in added if found[key] == {at}] for at in range(len(keys))]


def _reorder(optimizer: dict[Any, Any], keys: Groups, mapping: Destinations) -> list[Note]:
    model, groups, state = mapping.model, groups_of(optimizer), optimizer["state"]
    assert model
    altered = mapping.changed - mapping.fresh
    if changed := [key for key in flat(keys) if key in altered]:
        raise _cannot_place(
            f"the values of {listed(folded(changed), 3)} are changed, not only moved"
        )
    new = Counter(filter(None, (mapping.new[key] for key in flat(keys))))
    if merged := [key for key, count in new.items() if count > 1]:
        raise _cannot_place(f"several of its parameters are one in the model: {listed(merged, 3)}")
    stored = set(mapping.new.values())
    added = [key for key in model.parameters if key not in stored and key in model.trained]
    places = {key: at for at, key in enumerate(model.parameters)}
    numbers, dropped = itertools.count(), []
    new_state: dict[Any, Any] = {}
    for group, own, more in zip(groups, keys, _homes(added, keys, mapping), strict=True):
        pasts: dict[str, Any] = dict.fromkeys(more)
        for key, old in zip(own, group["params"], strict=True):
            if name := mapping.new[key]:
                pasts[name] = None if key in mapping.fresh else state.get(old)
            dropped += [key] * (name is None or key in mapping.fresh)
        names = sorted(pasts, key=places.__getitem__)
        is_by_name = any(type(old) is str for old in group["params"])
        group["params"] = names if is_by_name else [next(numbers) for _ in names]
        new_state.update(
            (n, pasts[k])
            for n, k in zip(group["params"], names, strict=True)
            if pasts[k] is not None
        )
        if "param_names" in group:
            group["param_names"] = list(names)
    state.clear()
    state.update(new_state)
    count = counted(len(new) + len(added), "parameter")
    message = f"put the optimizer's {count} in the order of the model's parameters()"
    if dropped:
        message += f"; dropped the state of {listed(folded(dropped), 3)}"
    return [Note("optimizer-reordered", message)]
