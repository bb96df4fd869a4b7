"""Putting what is kept by position in a new order: an optimizer's state, and an EMA's list."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import Words, phrase
from ckpttool._base.keys import folded
from ckpttool._base.notes import Note
from ckpttool._base.text import counted, listed
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._weights.finding import parts
from ckpttool._weights.finding.parameters import placings
from ckpttool._weights.plan import Plan
from ckpttool._weights.resuming.placing import Destinations, Groups, flat, groups_of


def cannot_place(why: Words, remedy: Words = "") -> CheckpointError:
    hint = phrase("drop {keep_container}, and resume with a new optimizer")
    message = phrase("the optimizer's state cannot be put in the model's order: {}", why)
    hint = phrase("{}; or {}", remedy, hint) if remedy else hint
    return CheckpointError(message, code="optimizer-unplaced", hint=hint)


def may_reorder(plan: Plan) -> bool:
    return any(set(fate.reasons) != {"unwrapped"} for fate in plan.fates().values())


def in_the_models_order(keys: Groups, mapping: Destinations, remedy: Words) -> Groups:
    """The model's keys of each group. A new one joins the only group, or the one of its kind."""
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
    """For each new group the number of the old one, whose settings it keeps."""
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
