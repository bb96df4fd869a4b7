"""Finding the saved state that an optimizer of the user's goes on from, and whose each slot is.

Without names, the saved optimizer is taken to have listed its parameters either in the order of
the file's keys or in that of the user's optimizer. A slot is placed only if every reading that
fits the shapes gives it the same key. Groups without state go by their settings.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import Words, phrase
from ckpttool._base.keys import folded, parent
from ckpttool._base.text import listed
from ckpttool._tensor.lazy import Shape
from ckpttool._weights.finding import parts
from ckpttool._weights.resuming import groups, placing
from ckpttool._weights.resuming.placing import (
    Built,
    Destinations,
    Groups,
    Slots,
    cannot_place,
    flat,
    groups_of,
    is_stateless,
)

# A file does not name its optimizer's class, so the names of the settings tell the kinds apart.
_ADDED_LATER = {  # so that a file from an older torch lacks them
    "maximize", "foreach", "capturable", "differentiable", "fused", "decoupled_weight_decay",
}  # fmt: skip
# One kind has these beyond all the settings of another, as Adam has beyond RAdam's.
_TELLING = ("amsgrad", "momentum_decay", "weight_lr_power", "eps")
_SLOT_OF = {"Adamax": "exp_inf", "RAdam": "exp_avg_sq", "SparseAdam": "exp_avg_sq"}  # same settings

_AS_IN_TRAINING = "build the optimizer as it was in training, and change it once it has resumed"
_OWN_LOAD = "if the optimizer is built just as in training, call its own load_state_dict"
_SAVE_NAMES = "an optimizer that is built from named_parameters() saves the names that settle it"


class Match(NamedTuple):
    """A saved optimizer that trained some of the parameters, or may have."""

    optimizer: dict[Any, Any]
    mapping: Destinations
    keys: Groups  # the stored key of each slot; "" for one without state that cannot be placed
    is_exact: bool  # whether names, or groups like the user's, show that it is that optimizer
    doubt: CheckpointError | None = None  # why `keys` are not to be trusted


def optimizers_among(values: Iterable[Any]) -> list[dict[Any, Any]]:
    tables = (
        parts.mapping_of(value) or value.attributes
        for value in values
        if parts.training_state(value) == "optimizer state"
    )
    return [fields for fields in tables if "param_groups" in fields]


def matches(
    optimizers: Sequence[dict[Any, Any]], mappings: Sequence[Destinations], built: Built
) -> list[Match]:
    """Return the saved optimizers that suit the built one best. Raises unless there are some."""
    if not optimizers:
        beside = (
            'if it is in another file, pass {"model": weights, "optimizer": state} as the source'
        )
        raise _no_optimizer(
            "the checkpoint holds no optimizer's state", "" if built.rebuilt else beside
        )
    if not (plain := list(filter(placing.is_plain, optimizers))):
        raise cannot_place("it is not in the form of optimizer.state_dict()")
    of_its_kind = [one for one in plain if not _other_kind(one, built)]
    found = [
        next(filter(None, (_match(optimizer, mapping, built) for mapping in mappings)), None)
        for optimizer in of_its_kind
    ]
    ours = [one for one in found if one and _overlaps(one, built)]
    best = [one for one in ours if one.is_exact] or ours
    if doubt := next((one.doubt for one in best if one.doubt), None):
        raise doubt
    if best:
        return best
    if others := [why for one in plain if (why := _other_kind(one, built))]:
        raise CheckpointError(
            f"the saved state is of another kind of optimizer than {built.kind}: {others[0]}",
            code="optimizer-unplaced",
            hint=placing.or_without("give the kind that was trained with"),
        )
    if all(found):
        raise _no_optimizer("the saved optimizer trained none of this one's parameters")
    raise cannot_place("its shapes do not show which of the weights it trained", _AS_IN_TRAINING)


def _no_optimizer(message: str, remedy: str = "") -> CheckpointError:
    hint = phrase("leave {optimizer} out, and start with a new one")
    hint = phrase("{}; or {}", remedy, hint) if remedy else hint
    return CheckpointError(message, code="no-optimizer", hint=hint)


def _other_kind(optimizer: Mapping[Any, Any], built: Built) -> str | None:
    """Return what shows that another kind of optimizer saved this."""
    saved = groups_of(optimizer)[0]
    if lacking := [name for name in built.defaults if name not in {*saved, *_ADDED_LATER}]:
        return f"it has no {listed(lacking, 3)}"
    if spare := [name for name in _TELLING if name in saved and name not in built.settings[0]]:
        return f"it has {listed(spare)}"
    slot, states = _SLOT_OF.get(built.kind), flat(placing.states_of(optimizer))
    return f"it has no {slot}" if slot and any(s and slot not in s for s in states) else None


def _overlaps(match: Match, built: Built) -> bool:
    trained = set(flat(built.groups))
    return bool(match.doubt) or any(
        not key or match.mapping.new.get(key) in trained for key in flat(match.keys)
    )


def _match(optimizer: dict[Any, Any], mapping: Destinations, built: Built) -> Match | None:
    """Place the optimizer's slots on this set of weights. None if they do not fit it."""
    slots = placing.slots_of(optimizer)
    if built.outside and len(flat(slots)) != len(flat(built.groups)) - len(built.outside):
        mapping = mapping.including(built.outside)  # or else they are new
    entries, order = mapping.plan.stored.entries, _file_order(mapping, built)
    before = _as_before(mapping, built, order)
    alike = before.groups
    if named := placing.by_names(optimizer, mapping.plan):
        is_exact = set(_as_new(flat(named), mapping)) == set(_as_new(flat(alike), mapping))
        fits = placing.agrees(slots, named, entries)
        return Match(optimizer, mapping, named, is_exact) if fits else None
    if (size := placing.joint_size(optimizer)) is not None:
        sizes = (entries[k].numel * (1 + (entries[k].dtype.kind == "complex")) for k in flat(alike))
        if size != sum(sizes) or not placing.agrees(slots, alike, entries):
            why = "LBFGS has one history for all of its parameters, which are not these"
            return Match(optimizer, mapping, alike, False, cannot_place(why))
    tried = [before] if order or not built.rebuilt else []
    if order and built.rebuilt and not placing.agrees(slots, alike, entries):
        tried.append(_as_before(mapping, built, order, is_thawed=True))
    fitting = next((one for one in tried if placing.agrees(slots, one.groups, entries)), None)
    has_all = [*map(len, slots)] == [len(mapping.old)]
    if is_stateless(flat(placing.states_of(optimizer))) and not has_all:
        return _match_by_settings(optimizer, mapping, fitting or before)
    if fitting:
        return _match_in_place(optimizer, mapping, fitting, order)
    return _match_by_shapes(optimizer, mapping, built, alike, order)


def _match_by_settings(optimizer: dict[Any, Any], mapping: Destinations, built: Built) -> Match:
    """Place an optimizer without any state. Only its groups' settings are at stake."""
    saved, sizes = groups_of(optimizer), [len(own) for own in built.groups]
    is_sure = set(flat(built.groups)) >= {key for key in mapping.old if mapping.new[key]}
    found: Sequence[int | None] | None
    if len(saved) == len(sizes):
        found = groups.paired(saved, built.settings, sizes, is_sure=is_sure)
    else:  # the user has regrouped, so any other group may keep its own settings
        found = groups.unchanged(saved, built.settings, sizes)
    keys, counts = [], [len(group["params"]) for group in saved]
    for at, count in zip(found or [None] * len(saved), counts, strict=True):
        known = [] if at is None else built.groups[at][:count]
        keys.append(known + [""] * (count - len(known)))
    if found is None:
        return Match(optimizer, mapping, keys, False, _without_state(built))
    return Match(optimizer, mapping, keys, all(flat(keys)) and sorted(counts) == sorted(sizes))


def _match_in_place(
    optimizer: dict[Any, Any], mapping: Destinations, built: Built, order: Sequence[str]
) -> Match:
    """Place an optimizer whose groups have the sizes and the shapes of the built one's."""
    saved, keys = groups_of(optimizer), list(built.groups)
    doubt = _rival_doubt(optimizer, mapping, built, order)
    blank = [at for at, own in enumerate(placing.states_of(optimizer)) if own and is_stateless(own)]
    sizes = [len(keys[at]) for at in blank]
    if len(set(sizes)) < len(sizes):  # such groups could have traded places
        theirs, ours = ([side[at] for at in blank] for side in (saved, built.settings))
        found = groups.paired(theirs, ours, sizes, is_sure=True)
        if found is None or [sizes[at] for at in found] != sizes:
            return Match(optimizer, mapping, keys, True, doubt or _without_state(built))
        for place, at in zip(blank, found, strict=True):
            keys[place] = built.groups[blank[at]]
    return Match(optimizer, mapping, keys, True, doubt)


def _without_state(built: Built) -> CheckpointError:
    why = "its groups have no state, and their settings do not show which of yours each is"
    remedy = "build each group with the settings that it had" if built.rebuilt else _OWN_LOAD
    return cannot_place(why, f"{remedy} ({_SAVE_NAMES})")


def _file_order(mapping: Destinations, built: Built) -> list[str]:
    """Return the stored parameters in the old model's order, or none if that is not known.

    Where the format sorts its keys, a live model's order stands in, as it does for torch. Layers
    that it has lost then go last, if their shapes would show that to be wrong.
    """
    if mapping.plan.is_ordered:
        return mapping.old
    assert mapping.model
    entries, places = mapping.plan.stored.entries, _places(list(mapping.model.parameters))
    kept = [key for key in mapping.old if mapping.new[key]]
    lost = [key for key in mapping.old if not mapping.new[key]]
    if built.rebuilt or {entries[k].shape for k in kept} & {entries[k].shape for k in lost}:
        return []
    kept.sort(key=lambda key: places[mapping.new[key] or ""])
    return kept + sorted(lost, key=lambda key: (parent(key), key.endswith("bias")))


def _as_new(keys: Sequence[str], mapping: Destinations) -> list[str]:
    return list(dict.fromkeys(filter(None, map(mapping.new.get, keys))))


def _places(keys: Sequence[str]) -> dict[str, int]:
    return {key: at for at, key in enumerate(keys)}


def _as_before(
    mapping: Destinations, built: Built, order: Sequence[str], *, is_thawed: bool = False
) -> Built:
    """Return the user's optimizer as its code would have built it from the stored keys."""
    old = {new: key for key in reversed(mapping.old) if (new := mapping.new[key])}
    own = built.rebuilt(_as_new(order, mapping), is_thawed) if built.rebuilt and order else built
    keys = [[old[key] for key in group if key in old] for group in own.groups]
    return built._replace(groups=keys, settings=own.settings)


def _rival_doubt(
    optimizer: Mapping[Any, Any], mapping: Destinations, built: Built, order: Sequence[str]
) -> CheckpointError | None:
    """Return the refusal if the built groups fit the saved ones in another order too."""
    assert mapping.model
    slots, places, alike = placing.slots_of(optimizer), _places(order or mapping.old), built.groups
    rivals: list[Groups] = []
    remedy: Words = _AS_IN_TRAINING if built.rebuilt else _OWN_LOAD
    if order and not built.rebuilt:  # a SPEC has shown what it makes of the old order
        rivals.append([sorted(own, key=places.__getitem__) for own in alike])
        new = _as_new(order, mapping)
        kept = set(new)
        if new != [key for key in mapping.model.parameters if key in kept]:
            # The groups may come from a loop over the layers, in either direction.
            looped = sorted(rivals[0], key=lambda own: places[own[0]] if own else 0)
            rivals += looped, looped[::-1]
            remedy = phrase(
                "{keep_container}, {model} and {optimizer} write it in the model's order"
            )
    if swap := groups.paired(
        groups_of(optimizer), built.settings, [*map(len, alike)], is_sure=True
    ):
        rivals.append([alike[at] for at in swap])
    fitting = [one for one in rivals if placing.agrees(slots, one, mapping.plan.stored.entries)]
    doubtful = _left_open(optimizer, [alike, *fitting])
    return _cannot_tell(doubtful, remedy) if doubtful else None


def _left_open(optimizer: Mapping[Any, Any], readings: Sequence[Groups]) -> list[str]:
    """Return the keys that the readings disagree on, in slots that have a state."""
    slots = zip(flat(placing.states_of(optimizer)), *map(flat, readings), strict=True)
    is_joint = placing.joint_size(optimizer) is not None
    differing = ((state, keys) for state, *keys in slots if len(set(keys)) > 1)
    doubtful = (keys for state, keys in differing if is_joint or not is_stateless([state]))
    return list(dict.fromkeys(key for keys in doubtful for key in keys))


def _cannot_tell(keys: Sequence[str], remedy: Words) -> CheckpointError:
    why = f"its shapes leave open where {listed(folded(keys), 3)} are in it"
    return cannot_place(why, phrase("{} ({})", remedy, _SAVE_NAMES))


def _match_by_shapes(
    optimizer: dict[Any, Any],
    mapping: Destinations,
    built: Built,
    alike: Groups,
    order: Sequence[str],
) -> Match | None:
    """Place an optimizer whose groups are not the built one's."""
    slots, entries = placing.slots_of(optimizer), mapping.plan.stored.entries
    readings = _in_order(slots, mapping, order)
    if order and (other := _as_listed(order, alike)) != order:
        # A list by hand does not show where it had the keys that it lacks now.
        others, present = _in_order(slots, mapping, other), set(flat(alike))
        readings += [one for one in others if readings or present.issuperset(flat(one))]
    else:  # the model cannot show where parameters stood that it has lost
        kept = ([[key for key in own if mapping.new[key]] for own in one] for one in readings)
        same = [one for one, own in zip(readings, kept, strict=True) if own == alike]
        if len(same) == 1:
            return Match(optimizer, mapping, same[0], True)
    doubtful = _left_open(optimizer, readings) if readings else []
    if readings and not doubtful:
        keys = _agreed(readings)
    elif unique := _by_unique_shapes(optimizer, {k: entries[k].shape for k in mapping.old}):
        keys, doubtful = unique, []
    elif readings:
        keys = readings[0]
    else:
        return None
    # Even without state, a group's members decide whether it keeps its settings.
    if len(keys) == len(built.groups) > 1 and any(own and not any(own) for own in keys):
        doubtful = doubtful or flat(alike)
    doubt = _cannot_tell(doubtful, _AS_IN_TRAINING) if doubtful else None
    return Match(optimizer, mapping, keys, False, doubt)


def _as_listed(order: Sequence[str], lists: Groups) -> list[str]:
    """Return `order` with each group's keys in that group's order, in the places that they have."""
    found, places = list(order), _places(order)
    for own in map(dict.fromkeys, lists):
        for at, key in zip(sorted(map(places.__getitem__, own)), own, strict=True):
            found[at] = key
    return found


def _in_order(slots: Slots, mapping: Destinations, order: Sequence[str]) -> list[Groups]:
    """Return the readings in which each group keeps this order. Several mean that it is open."""
    entries, readings = mapping.plan.stored.entries, list[Groups]()
    for keys in (mapping.shapes(len(flat(slots))).keys(), set(order)):
        shapes = {key: entries[key].shape for key in order if key in keys}
        if readings := list(placing.in_order(slots, shapes)):
            break
    if len(readings) < 2:
        return readings
    # A layer whose matrix was frozen had its bias frozen too.
    layers = {parent(key) for key, shape in shapes.items() if len(shape) > 1}
    matrices = [[key for key in flat(one) if len(shapes[key]) > 1] for one in readings]
    if all(own == matrices[0] for own in matrices):
        frozen = layers - set(map(parent, matrices[0]))
        rest = {key: shape for key, shape in shapes.items() if parent(key) not in frozen}
        return list(placing.in_order(slots, rest)) or readings
    return readings


def _agreed(readings: Sequence[Groups]) -> Groups:
    """Return the keys that all readings give, and "" where they differ."""
    return [
        [keys[0] if len(set(keys)) == 1 else "" for keys in zip(*own, strict=True)]
        for own in zip(*readings, strict=True)
    ]


def _by_unique_shapes(optimizer: Mapping[Any, Any], shapes: Mapping[str, Shape]) -> Groups | None:
    """Place a list in any order, if each slot has a shape of its own or follows its matrix."""
    if not (keys := placing.in_any_order(placing.slots_of(optimizer), shapes, {})):
        return None
    found, counts = flat(keys), Counter(shapes.values())
    slots = zip(["", *found], found, flat(placing.states_of(optimizer)), strict=False)
    for before, key, state in slots:
        if not key:
            if not is_stateless([state]):
                return None
        elif counts[shapes[key]] > 1 and not (before and parent(before) == parent(key)):
            return None  # as in a list that runs backwards, where a bias comes before its matrix
    return keys
