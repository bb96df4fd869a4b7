"""Finding the saved state that an optimizer of the user's goes on from, and whose each slot is.

Without names, the saved optimizer is taken to have listed its parameters either in the order of
the file's keys or in that of the user's optimizer. A slot is placed only if every reading that
fits the shapes gives it the same key.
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
from ckpttool._weights.resuming import placing
from ckpttool._weights.resuming.placing import (
    Built,
    Destinations,
    Groups,
    Settings,
    Slots,
    cannot_place,
    flat,
    groups_of,
)

# A file does not name its optimizer's class, so the names of the settings tell the kinds apart.
_ADDED_LATER = {  # so that a file from an older torch lacks them
    "maximize", "foreach", "capturable", "differentiable", "fused", "decoupled_weight_decay",
}  # fmt: skip
# One kind has these beyond all the settings of another, as Adam has beyond RAdam's.
_TELLING = ("amsgrad", "momentum_decay", "weight_lr_power", "eps")
_SLOT_OF = {"Adamax": "exp_inf", "RAdam": "exp_avg_sq", "SparseAdam": "exp_avg_sq"}  # same settings

_AS_IN_TRAINING = "build the optimizer as it was in training, and change it once it has resumed"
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
        raise _no_optimizer("the checkpoint holds no optimizer's state")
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


def _no_optimizer(message: str) -> CheckpointError:
    hint = phrase("leave {optimizer} out, and start with a new one")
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
    slots, entries = placing.slots_of(optimizer), mapping.plan.stored.entries
    order = _file_order(mapping, built)
    alike = _listed_alike(mapping, built, order)
    if named := placing.by_names(optimizer, mapping.plan):
        is_exact = set(_as_new(flat(named), mapping)) == set(_as_new(flat(alike), mapping))
        fits = placing.agrees(slots, named, entries)
        return Match(optimizer, mapping, named, is_exact) if fits else None
    if (size := placing.joint_size(optimizer)) is not None:
        sizes = (entries[k].numel * (1 + (entries[k].dtype.kind == "complex")) for k in flat(alike))
        if size != sum(sizes) or not placing.agrees(slots, alike, entries):
            why = "LBFGS has one history for all of its parameters, which are not these"
            return Match(optimizer, mapping, alike, False, cannot_place(why))
    if (order or built.groups_in is None) and placing.agrees(slots, alike, entries):
        doubt = None if built.groups_in else _rival_doubt(optimizer, mapping, built, alike, order)
        return Match(optimizer, mapping, alike, True, doubt)
    if order and built.groups_in:
        thawed = _listed_alike(mapping, built, order, is_thawed=True)
        if placing.agrees(slots, thawed, entries):
            return Match(optimizer, mapping, thawed, True)
    return _match_by_shapes(optimizer, mapping, built, alike, order)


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
    if built.groups_in or {entries[k].shape for k in kept} & {entries[k].shape for k in lost}:
        return []
    kept.sort(key=lambda key: places[mapping.new[key] or ""])
    return kept + sorted(lost, key=lambda key: (parent(key), key.endswith("bias")))


def _as_new(keys: Sequence[str], mapping: Destinations) -> list[str]:
    return list(dict.fromkeys(filter(None, map(mapping.new.get, keys))))


def _places(keys: Sequence[str]) -> dict[str, int]:
    return {key: at for at, key in enumerate(keys)}


def _listed_alike(
    mapping: Destinations, built: Built, order: Sequence[str], *, is_thawed: bool = False
) -> Groups:
    """Return the stored keys as the code of the user's optimizer would have listed them."""
    old = {new: key for key in reversed(mapping.old) if (new := mapping.new[key])}
    groups = built.groups
    if built.groups_in and order:
        groups = built.groups_in(_as_new(order, mapping), is_thawed)
    return [[old[key] for key in own if key in old] for own in groups]


def _rival_doubt(
    optimizer: Mapping[Any, Any],
    mapping: Destinations,
    built: Built,
    alike: Groups,
    order: Sequence[str],
) -> CheckpointError | None:
    """Return the refusal if a live optimizer's groups fit the saved ones in another order too."""
    assert mapping.model
    slots, places = placing.slots_of(optimizer), _places(order or mapping.old)
    rivals = [[sorted(own, key=places.__getitem__) for own in alike]] if order else []
    new = _as_new(order, mapping)
    kept = set(new)
    is_reordered = new != [key for key in mapping.model.parameters if key in kept]
    if is_reordered:  # the groups may come from a loop over the layers
        rivals.append(sorted(rivals[0], key=lambda own: places[own[0]] if own else 0))
    if swap := _swap_by_settings(groups_of(optimizer), built.settings):
        rivals.append([alike[at] for at in swap])
    fitting = [one for one in rivals if placing.agrees(slots, one, mapping.plan.stored.entries)]
    if not (doubtful := _left_open(optimizer, [alike, *fitting])):
        return None
    remedy: Words = "if the optimizer is built just as in training, call its own load_state_dict"
    if is_reordered:
        remedy = phrase("{keep_container}, {model} and {optimizer} write it in the model's order")
    return _cannot_tell(doubtful, remedy)


def _swap_by_settings(saved: Sequence[Settings], own: Sequence[Settings]) -> list[int] | None:
    """Return for each saved group the built one with its settings, if each has just one such."""

    def marks(group: Settings) -> tuple[Any, ...]:
        return group.get("initial_lr", group.get("lr")), group.get("weight_decay")

    found = [[at for at, one in enumerate(own) if marks(one) == marks(group)] for group in saved]
    return flat(found) if sorted(found) == [[at] for at in range(len(own))] else None


def _left_open(optimizer: Mapping[Any, Any], readings: Sequence[Groups]) -> list[str]:
    """Return the keys that the readings disagree on, in slots that have a state."""
    slots = zip(flat(placing.states_of(optimizer)), *map(flat, readings), strict=True)
    is_joint = placing.joint_size(optimizer) is not None
    doubtful = (
        keys for state, *keys in slots if len(set(keys)) > 1 and (is_joint or _matters(state))
    )
    return list(dict.fromkeys(key for keys in doubtful for key in keys))


def _matters(state: Mapping[Any, Any]) -> bool:
    return any(value is not None for value in state.values())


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


def _as_listed(order: Sequence[str], groups: Groups) -> list[str]:
    """Return `order` with each group's keys in that group's order, in the places that they have."""
    found, places = list(order), _places(order)
    for own in map(dict.fromkeys, groups):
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
        [keys[0] if len(set(keys)) == 1 else "" for keys in zip(*groups, strict=True)]
        for groups in zip(*readings, strict=True)
    ]


def _by_unique_shapes(optimizer: Mapping[Any, Any], shapes: Mapping[str, Shape]) -> Groups | None:
    """Place a list in any order, if each slot has a shape of its own or follows its matrix."""
    if not (keys := placing.in_any_order(placing.slots_of(optimizer), shapes, {})):
        return None
    found, counts = flat(keys), Counter(shapes.values())
    slots = zip(["", *found], found, flat(placing.states_of(optimizer)), strict=False)
    for before, key, state in slots:
        if not key:
            if _matters(state):
                return None
        elif counts[shapes[key]] > 1 and not (before and parent(before) == parent(key)):
            return None  # as in a list that runs backwards, where a bias comes before its matrix
    return keys
