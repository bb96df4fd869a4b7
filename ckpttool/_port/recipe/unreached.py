"""Pairing the weights that the input never reached, such as a pooler or an expert left idle."""

import math
from collections.abc import Collection, Mapping, Sequence

from ckpttool._base.keys import join, leaf, parent, pattern
from ckpttool._diff.pairing.layers import template
from ckpttool._fit import advice, verdict
from ckpttool._fit.target import Target
from ckpttool._port.recipe.steps import is_covered
from ckpttool._port.search.regions import Copy, reach
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._weights.plan import TOP, Plan
from ckpttool._weights.recipes.names import Rule, families
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Step, Unsuited

Shapes = Mapping[str, Shape]
Copies = dict[str, list[Copy]]  # by new key

_SLICE = ".\N{OBJECT REPLACEMENT CHARACTER}"  # before the number of a slice of a stack


def shapes_of(state: StateDict, but: Collection[str] = ()) -> Shapes:
    return {
        key: value.shape
        for key, value in state.entries.items()
        if isinstance(value, LazyTensor) and value.numel and key not in but
    }


def by_neighbours(found: Copies, old: Shapes, new: Shapes) -> Copies:
    """Add what follows from the copies that were found. A weight that stays incomplete is left out.

    Expert 3 is placed as experts 0 to 2 were, and a BatchNorm's counter goes with its weights.
    """
    copies = {key: list(own) for key, own in found.items()}
    for copy in _like_their_family([one for own in found.values() for one in own], old, new):
        copies.setdefault(copy.target, []).append(copy)
    for key, own in copies.items():
        if not is_covered(new[key], own):
            copies[key] = _in_full(own, old, new)
    copies = {key: own for key, own in copies.items() if own}
    taken = {copy.source for own in copies.values() for copy in own}
    layers: dict[str, set[str]] = {}
    for key, own in copies.items():
        layers.setdefault(parent(key), set()).update(parent(copy.source) for copy in own)
    for key in (key for key in new if key not in copies and key not in found):
        sources = [join(layer, leaf(key)) for layer in layers.get(parent(key), ())]
        if len(sources) == 1 and sources[0] not in taken and old.get(sources[0]) == new[key]:
            copies[key] = [_whole(sources[0], key, new[key])]
            taken.add(sources[0])
    return copies


def _whole(source: str, target: str, shape: Shape) -> Copy:
    return Copy(source, 0, target, 0, (math.prod(shape),), (1,), (1,))


def _in_full(copies: Sequence[Copy], old: Shapes, new: Shapes) -> list[Copy]:
    """Return one copy of the whole old weight, if the part that was used lies alike in both."""
    source, target = copies[0].source, copies[0].target
    is_alike = old[source] == new[target] and all(
        (c.source, c.source_offset, c.source_strides) == (source, c.target_offset, c.target_strides)
        for c in copies
    )
    return [_whole(source, target, new[target])] if is_alike else []


def _like_their_family(copies: Sequence[Copy], old: Shapes, new: Shapes) -> list[Copy]:
    """Return copies for unreached weights, made like those of their numbered siblings.

    Each slice of a stack counts as a weight here, so that experts may be stacked or listed.
    """
    units: Copies = {}
    old_shapes, new_shapes = dict(old), dict(new)
    for copy in copies:
        source = _sliced(copy.source, copy.source_offset, copy, copy.source_strides, old_shapes)
        target = _sliced(copy.target, copy.target_offset, copy, copy.target_strides, new_shapes)
        units.setdefault(target[0], []).append(Copy(*source, *target, *copy[4:]))
    whole = {name.partition(_SLICE)[0] for name in units}
    lacking = [name for name in new_shapes if name not in units and name not in whole]
    wanted = set(map(template, lacking))
    rows = {(n, *(c.source for c in own)): own for n, own in units.items() if template(n) in wanted}
    taken, added = {copy.source for own in units.values() for copy in own}, []
    by_layer: dict[str, list[tuple[str, ...]]] = {}
    for row in rows:  # `w1` and `w3` are no numbered siblings
        by_layer.setdefault(pattern(row[0]), []).append(row)
    found = (family for own in (rows, *by_layer.values()) for family in families(list(own)))
    for names, members in found:
        model, rule = rows[members[0]], Rule(names[0], names[1:])
        if len({tuple((c[1], *c[3:]) for c in rows[row]) for row in members}) > 1:
            continue  # they were not all placed alike
        for name, values in rule.matches(lacking):
            try:
                sources = rule.new_keys(name, values)
            except Unsuited:
                continue
            pairs = list(zip(sources, model, strict=True))
            fits = all(old_shapes.get(one) == old_shapes[copy.source] for one, copy in pairs)
            fits &= new_shapes[name] == new_shapes[model[0].target] and not values[""]
            if fits and name not in units:
                units[name] = [copy._replace(source=one, target=name) for one, copy in pairs]
                added += units[name]
    return [
        Copy(*_unsliced(c.source, c[1], old), *_unsliced(c.target, c[3], new), *c[4:])
        for c in added
        if c.source not in taken
    ]


def _sliced(
    key: str, offset: int, copy: Copy, strides: Sequence[int], shapes: dict[str, Shape]
) -> tuple[str, int]:
    """Return the slice of a stack that holds the copy, and the copy's offset there.

    It adds all slices of that stack to `shapes`.
    """
    count, *rest = shapes[key] or (1,)
    size = math.prod(rest)
    if not rest or count == 1 or offset % size + reach(copy.sizes, strides) > size:
        return key, offset
    if f"{key}{_SLICE}0" not in shapes:
        shapes.update({f"{key}{_SLICE}{number}": tuple(rest) for number in range(count)})
    return f"{key}{_SLICE}{offset // size}", offset % size


def _unsliced(name: str, offset: int, shapes: Shapes) -> tuple[str, int]:
    key, _, number = name.partition(_SLICE)
    return key, offset + int(number or 0) * math.prod(shapes[key][1:])


def by_advice(
    old: StateDict, new: StateDict, settled: Collection[str]
) -> tuple[list[Step], list[str]]:
    """Apply `auto` to the keys that are not `settled`. Returns its steps, and the keys filled."""
    if all(key in settled for key in old.entries) or all(key in settled for key in new.entries):
        return [], []
    plan, target = Plan.of(old, TOP), Target(name="the new model", weights=new)
    causes = verdict.explained(verdict.by_keys(old, target), plan, target, "the old model").causes
    doubted = {key for cause in causes if cause.certainty == "guess" for key in cause.keys}
    steps: list[Step] = []
    for cause in advice.to_take(causes, adapt=False):
        made = plan.then(cause.remedy)
        if any(made.weights.entries.get(key) is not old.entries[key] for key in settled):
            break  # the outputs have proven those, and each later remedy builds on this one
        plan, steps = made, [*steps, *cause.remedy]
    shapes = {key: getattr(value, "shape", None) for key, value in plan.weights.entries.items()}
    return steps, [
        key
        for key, value in new.entries.items()
        if key in shapes and shapes[key] == getattr(value, "shape", None)
        if key not in doubted and key not in settled
    ]
