"""Seating foreign layers by their values, against a torch file with the same weights."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from ckpttool._conventions import norms
from ckpttool._fit.foreign.layered.layouts import Conversion, ForeignLayer
from ckpttool._fit.foreign.layered.seating import Seated
from ckpttool._fit.foreign.layered.seats import Seat
from ckpttool._fit.target import Target
from ckpttool._tensor.assembled import narrowed
from ckpttool._tensor.lazy import LazyTensor, without_ones
from ckpttool._tensor.tree import first_element, same_value
from ckpttool._weights.transforms.rearrange import Rearrange

_USUAL_EPS = (1e-5, 1e-3, 1e-4, 1e-6)  # of a BatchNorm; torch's files do not record it


def seated_by_values(
    layers: Sequence[ForeignLayer], seats: Sequence[Seat], target: Target
) -> dict[ForeignLayer, Seated]:
    """Give each layer the seat that holds its very values, if no other does."""

    def held(seat: Seat, name: str) -> Any:
        whole, shape = target.weights.entries[seat.layer.keys[name]], seat.shapes[name]
        if whole.shape == shape or not isinstance(whole, LazyTensor):
            return whole
        return narrowed(whole, 0, seat.third * shape[0], shape[0])

    starts: dict[Hashable, list[Seat]] = {}
    for seat in seats:
        for name, shape in seat.shapes.items():
            if isinstance(tensor := held(seat, name), LazyTensor) and tensor.numel:
                starts.setdefault((name, without_ones(shape), first_element(tensor)), []).append(
                    seat
                )
    matches: list[tuple[ForeignLayer, Seated]] = []
    for layer, way in ((one, way) for one in layers for way in one.conversions):
        name, shape = next(iter(way.shapes.items()))
        start = first_element(way.result(name)) if all(shape) else None
        for seat in starts.get((name, without_ones(shape), start), ()):
            for whole in _as_auto_writes(layer, way, seat):
                if whole.shapes == seat.shapes and all(
                    same_value(whole.result(own), held(seat, own)) for own in seat.shapes
                ):
                    matches.append((layer, Seated(seat, whole)))
                    break
    pairs = {(layer, one.seat) for layer, one in matches}
    counts = Counter(side for pair in pairs for side in pair)
    return {layer: one for layer, one in matches if counts[layer] == counts[one.seat] == 1}


def _as_auto_writes(layer: ForeignLayer, way: Conversion, seat: Seat) -> Iterator[Conversion]:
    """The layer with the seat's biases and axes of size 1; and then with each usual eps."""
    whole, shape = way.filled_for(seat.shapes), way.shapes.get("weight", ())
    if (
        len(shape) != len(seat.weight)
        and shape
        and without_ones(shape) == without_ones(seat.weight)
    ):
        whole.turn("weight", Rearrange.squeezing(shape, seat.weight))
    yield whole
    if layer.has_stated_eps and norms.VARIANCE in whole.keys:
        for eps in _USUAL_EPS:
            yield whole.filled_for({}).shift_eps(layer.settings["eps"], eps)


def with_other_values(layers: Sequence[ForeignLayer], target: Target) -> list[ForeignLayer]:
    """The layers whose first tensor starts as none of the target's does, however it is turned."""
    tensors = (one for one in target.weights.entries.values() if isinstance(one, LazyTensor))
    starts = {first_element(tensor) for tensor in tensors if tensor.numel}

    def is_other(layer: ForeignLayer) -> bool:
        own = [one.result(next(iter(one.keys))) for one in layer.conversions]
        return starts.isdisjoint(first_element(tensor) for tensor in own if tensor.numel)

    return list(filter(is_other, layers))
