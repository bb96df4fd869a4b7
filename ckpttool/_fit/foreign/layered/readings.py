"""The other readings of a guess, which a saved recipe has as comments."""

from collections.abc import Mapping, Sequence
from itertools import combinations, pairwise

from ckpttool._diff.pairing.layers import Layer
from ckpttool._fit.foreign.layered import layouts
from ckpttool._fit.foreign.layered.flattening import Flattened
from ckpttool._fit.foreign.layered.layouts import ForeignLayer
from ckpttool._fit.foreign.layered.seating import Seated
from ckpttool._fit.foreign.layered.seats import Seat
from ckpttool._weights.steps.base import Step
from ckpttool._weights.steps.keys import Move, Rename
from ckpttool._weights.steps.rebuild import in_place
from ckpttool._weights.transforms.base import Transform
from ckpttool._weights.transforms.rearrange import Rearrange

_Readings = list[tuple[str, Sequence[Step]]]

_MOST_SWAPS = 9  # layers whose neighbours a recipe offers to swap
_FEW_RIVALS = 4  # of which it offers to swap any two, and so every order


def other_readings(
    layers: Mapping[ForeignLayer, Seated], reshaped: Mapping[Seat, list[Flattened]]
) -> _Readings:
    """The other readings of a guess, as steps on the target's keys."""
    readings = _other_orders([one.seat.layer for one in layers.values() if one.is_guess])
    for one in layers.values():
        seat, path = one.seat, one.seat.layer.path
        is_square = len(seat.weight) > 2 and seat.weight[0] == seat.weight[1]
        if one.others and is_square and one.conversion.kind == seat.kind == layouts.TRANSPOSED:
            turns = [Rearrange("i o ... -> o i ..."), *layouts.flips(seat.weight)]
            steps = [step for turn in turns for step in in_place({seat.layer.keys["weight"]: turn})]
            readings.append((f"if {path} had transpose_kernel=True, also", steps))
        name = "weight" if "weight" in seat.shapes else ""
        shape = seat.shapes.get(name, ())
        if len(shape) == 2 and shape[0] == shape[1] and not one.is_guess and seat not in reshaped:
            steps = [*in_place({seat.layer.keys[name]: layouts.TRANSPOSE})]
            readings.append((f"if {path} is transposed, also", steps))
    for dim, side in ((1, "inputs"), (0, "outputs")):
        found = {
            key: turn
            for one in layers.values()
            for how in reshaped.get(one.seat, ())
            if how.dim == dim
            for key, turn in _channels_first(one.seat, how).items()
        }
        if found:
            words = f"if their {side} have the channels first, as in most models, also"
            readings.append((words, in_place(found)))
    for seat in (one.seat for one in layers.values()):
        if not all(_channels_first(seat, how) for how in reshaped.get(seat, ())):
            words = f"if {seat.layer.path} has the channels first, write a permute step for them"
            readings.append((f"{words}: no reading is offered", ()))
    return readings


def _other_orders(rivals: Sequence[Layer]) -> _Readings:
    """The swaps that give every order of a few layers; of more, the likeliest."""
    is_whole = len(rivals) <= _FEW_RIVALS
    pairs = combinations(rivals, 2) if is_whole else pairwise(rivals[:_MOST_SWAPS])
    offers = [(f"{x.path} and {y.path} are the other way round", [x, y]) for x, y in pairs]
    offers += [("all of them are in the opposite order", [*rivals])] * (not is_whole)
    readings: _Readings = []
    for words, layers in offers:
        keys = [key for one in layers for key in one.keys.values()]
        if len(set(keys)) == len(keys) and all(
            x.keys.keys() == layers[0].keys.keys() for x in layers
        ):
            turned = zip(layers, reversed(layers), strict=True)
            moves = {x.keys[name]: y.keys[name] for x, y in turned if x is not y for name in x.keys}
            readings.append((f"if {words}, also", [Move(moves, Rename.reasons)]))
        else:
            is_whole = False
    rest = "if they have another order, change the guess's own rename: not every order is offered"
    return readings if is_whole else [*readings, (rest, ())]


def _channels_first(seat: Seat, how: Flattened) -> dict[str, Transform]:
    pattern = "o (p c) ... -> o (c p) ..." if how.dim else "(p c) ... -> (c p) ..."
    names = [name for name in seat.shapes if not how.dim or name in ("weight", "weight_ih")]
    if seat.kind == layouts.TRANSPOSED or seat.sizes[1 - how.dim] % how.channels:
        return {}
    turn = Rearrange(pattern, (("c", how.channels),))
    return {seat.layer.keys[name]: turn for name in names}
