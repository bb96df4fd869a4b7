"""The weights to evaluate, where a schedule-free optimizer was saved in train mode.

In that mode the model holds `y`, a point between the average `x` and the optimizer's own `z`.
`optimizer.eval()` moves it to `x`, which is `y + (1 - 1 / beta) * (z - y)`.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ckpttool._base.hints import option, phrase
from ckpttool._base.notes import Note
from ckpttool._base.text import counted
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.registry import keeps_order
from ckpttool._tensor.blocks.numbers import first_values
from ckpttool._tensor.computed import cast, elementwise, quietly
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._weights.finding import averages
from ckpttool._weights.finding.candidates import Candidate, models_among, tensor_sets
from ckpttool._weights.finding.select import sounds_averaged
from ckpttool._weights.plan import Plan
from ckpttool._weights.resuming import placing
from ckpttool._weights.resuming.placing import Destinations, flat, groups_of
from ckpttool._weights.rules import TRAIN_MODE


class _Slot(NamedTuple):
    """The state of a parameter that may be in train mode."""

    z: LazyTensor
    x: LazyTensor | None  # where the optimizer keeps it
    beta: float | None  # None if the file does not say, or not whether this is train mode


class _Placed(NamedTuple):
    distance: float  # of the optimizer's values from the weights
    tensors: list[tuple[str, LazyTensor, _Slot]]


def for_evaluation(
    candidates: Sequence[Candidate], optimizer: Mapping[Any, Any], checkpoint: Checkpoint
) -> list[Candidate]:
    """Return the candidates with the values that `optimizer.eval()` gives, or with a refusal."""
    if not placing.is_plain(optimizer) or not (slots := _slots(optimizer)):
        return list(candidates)
    sets = models_among(tensor_sets(checkpoint.root, checkpoint.name))
    raw = [one for one in sets if not sounds_averaged(one.path)]
    is_ordered = keeps_order(checkpoint.weights_format)
    found = list(filter(None, (_place(optimizer, slots, one, is_ordered) for one in raw)))
    if not found:
        note = _refusal("nothing shows which of them its state belongs to")
        return [
            one if sounds_averaged(one.path) else replace(one, notes=[*one.notes, note])
            for one in candidates
        ]
    # Of several sets with these shapes, `y` is the one nearest to `z`.
    least = min(one.distance for one in found)
    tensors = flat([one.tensors for one in found if not one.distance > least])
    values = {stored.view: stored for _, stored, _ in tensors}
    if TRAIN_MODE in checkpoint.allowed:
        note = _refusal("they are taken as they were saved")
    elif not all(slot.x or slot.beta for slot in slots.values()):
        note = _refusal("its state shows neither its mode nor its momentum")
    else:
        values = {stored.view: _evaluated(key, stored, slot) for key, stored, slot in tensors}
        message = (
            "a schedule-free optimizer was saved in train mode, so "
            f"{counted(len(slots), 'parameter')} got the values of optimizer.eval()"
        )
        hint = phrase("to resume with that optimizer's state, add {}", option("allow", TRAIN_MODE))
        note = Note("evaluation-weights", message, hint)
    return [_with_values(one, values, note) for one in candidates]


def _refusal(why: str) -> Note:
    message = (
        "these may be the weights that a schedule-free optimizer trains, and not those to "
        f"evaluate: {why}"
    )
    return Note(TRAIN_MODE, message, "call optimizer.eval() before saving")


def _slots(optimizer: Mapping[Any, Any]) -> dict[int, _Slot]:
    """Return the parameters that may be in train mode, by their number in the optimizer."""
    pairs = zip(groups_of(optimizer), placing.states_of(optimizer), strict=True)
    found = {}
    for at, (group, state) in enumerate((group, one) for group, own in pairs for one in own):
        # The optimizers with a closure have no mode, and leave `x` in the model. A wrapper around
        # another optimizer has one, but saves none of its own settings.
        if group.get("train_mode", "weight_lr_power" not in group) is not True:
            continue
        if isinstance(z := state.get("z"), LazyTensor) and z.dtype.kind in ("float", "complex"):
            x, betas = state.get("x"), group.get("betas")
            beta = betas[0] if betas and isinstance(betas, (list, tuple)) else group.get("momentum")
            is_known = "train_mode" in group and isinstance(beta, (int, float))
            is_kept = isinstance(x, LazyTensor) and (x.shape, x.dtype) == (z.shape, z.dtype)
            found[at] = _Slot(z, x if is_kept else None, beta if is_known else None)
    return found


def _evaluated(key: str, stored: LazyTensor, slot: _Slot) -> LazyTensor:
    if slot.x:
        return cast(slot.x, stored.dtype, key)
    assert slot.beta
    weight = 1 - 1 / slot.beta

    def moved(blocks: Iterator[Any]) -> Any:
        y = next(blocks)
        return y + weight * (next(blocks) - y)

    return elementwise([stored, slot.z], quietly(moved), stored.dtype, key)


def _with_values(one: Candidate, values: Mapping[Hashable, LazyTensor], note: Note) -> Candidate:
    """Return the candidate with these new values, and the note if any applies.

    Tensors are found by their view, since a candidate may be a part of a set, or a mix of two.
    """
    entries = one.weights.entries
    new = {
        k: values[v.view] for k, v in entries.items() if type(v) is LazyTensor and v.view in values
    }
    one = replace(one, readings=[_with_values(other, values, note) for other in one.readings])
    if not new:
        return one
    return replace(one, weights=one.weights.but(entries=entries | new), notes=[*one.notes, note])


def _place(
    optimizer: Mapping[Any, Any], slots: Mapping[int, _Slot], raw: Candidate, is_ordered: bool
) -> _Placed | None:
    """Find each slot's key in a set: by its name, or else by its shape and its values."""
    entries, plan = raw.weights.entries, Plan.of(raw.weights, raw.path)
    wanted = placing.slots_of(optimizer)
    shapes = Destinations(plan, None).shapes(len(flat(wanted)))
    shapes = {key: shape for key, shape in shapes.items() if isinstance(entries[key], LazyTensor)}
    distances = averages.distances(
        {at: slot.z for at, slot in slots.items()}, {key: entries[key] for key in shapes}
    )
    keys = placing.by_names(optimizer, plan)
    if not keys:
        known = {
            at: key
            for at, own in distances.items()
            if (key := averages.clearly_nearest(own, slots[at].z))
        }
        ways = [
            way
            for way in (placing.in_order(wanted, shapes) if is_ordered else ())
            if known.items() <= dict(enumerate(flat(way))).items()
        ]
        matrices = [at for at, slot in slots.items() if len(slot.z.shape) > 1]
        if len(ways) == 1 and all(
            averages.nearest(distances[at]) == flat(ways[0])[at] for at in matrices
        ):
            keys = ways[0]
        else:
            keys = placing.in_any_order(wanted, shapes, known)
    names = flat(keys or [])
    if not keys or not all(names[at] in distances[at] for at in slots):
        return None
    if len({names[at] for at in slots}) < len(slots):
        return None
    tensors = [(names[at], entries[names[at]], slot) for at, slot in slots.items()]
    distance = sum(distances[at][names[at]] for at in slots)
    return _Placed(distance, tensors) if _are_akin(tensors) else None


def _are_akin(tensors: Sequence[tuple[str, LazyTensor, _Slot]]) -> bool:
    """Whether the matrices resemble their `z`, unlike those of another model with such shapes."""
    pairs = [(stored, slot.z) for _, stored, slot in tensors if len(stored.shape) > 1][:32]
    if not pairs:
        return True
    y, z = (
        np.concatenate([first_values(pair[at], averages.SAMPLE) for pair in pairs]) for at in (0, 1)
    )
    with np.errstate(all="ignore"):
        return not y @ z < 0.2 * np.linalg.norm(y) * np.linalg.norm(z)
