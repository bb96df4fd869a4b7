"""A target's layers, cut as Keras and Flax cut theirs: an LSTM's direction, or a third of qkv."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ckpttool._base.keys import join, leaf, parent
from ckpttool._conventions import norms
from ckpttool._diff.pairing.layers import Layer, layers_of, shape_of
from ckpttool._diff.pairing.order import looks_ordered
from ckpttool._fit.foreign.layered import layouts
from ckpttool._fit.target import Target
from ckpttool._tensor.lazy import Shape

_RECURRENT = r"((?:weight|bias)_(?:ih|hh))(?:_l([0-9]+)(_reverse)?)?"
_KINDS = (  # by the class of torch's that a module is, or comes from
    (r"Linear", layouts.LINEAR),
    (r"ConvTranspose", layouts.TRANSPOSED),
    (r"Conv", layouts.CONVOLUTION),
    (r"Embedding", layouts.EMBEDDING),
    (r"PReLU", layouts.SLOPE),
)


@dataclass(eq=False, kw_only=True)
class Seat:
    """Where one foreign layer goes. Seats that share a key each fill a part of it, in turn."""

    layer: Layer  # with its path, and its keys by the tensors' names
    kind: str
    shapes: Mapping[str, Shape]
    settings: Mapping[str, Any]  # of its module, if the target is a live model
    rank: int = 0
    third: int = 0  # which part it is of the tensors that it shares

    @property
    def is_plain(self) -> bool:
        """Whether its module is known to use its weight as one of torch's own does."""
        return self.settings.get("base") != "Module"

    @property
    def weight(self) -> Shape:
        return self.shapes.get("weight") or self.shapes.get("weight_ih") or ()

    @property
    def sizes(self) -> tuple[int, int]:
        """How many channels it takes, and how many it gives."""
        first, second = (*(self.weight or next(iter(self.shapes.values()))), 1, 1)[:2]
        groups = self.settings.get("groups", 1)
        if self.kind in (layouts.TRANSPOSED, layouts.EMBEDDING):
            return first, second * groups
        if self.kind == layouts.RECURRENT:
            return second, (self.shapes.get("weight_hh") or (0,))[-1]
        return second * groups, first


def is_in_order(target: Target) -> bool:
    """Whether the target's keys are in the order in which its layers were declared."""
    return target.is_ordered and bool(target.classes or looks_ordered(target.weights.entries))


def seats_of(target: Target) -> list[Seat]:
    entries = target.weights.entries
    followers = {key for group in target.ties for key in group[1:]}
    keys = [key for key in entries if key not in followers and leaf(key) != norms.COUNTER]
    keys = [key for key in keys if shape_of(entries[key]) is not None]
    places = {key: number for number, key in enumerate(keys)}
    cells = [key for key in keys if re.fullmatch(_RECURRENT, leaf(key))]
    packed = [key for key in keys if _is_packed(key, entries)]
    plain = layers_of(places.keys() - {*cells, *packed}, entries)
    seats = [*(_plain(layer, target) for layer in plain), *_cells(cells, target)]
    seats += (seat for path in dict.fromkeys(map(parent, packed)) for seat in _thirds(path, target))
    if is_in_order(target):
        seats.sort(key=lambda seat: min(places[key] for key in seat.layer.keys.values()))
    else:
        seats.sort(key=lambda seat: seat.layer.natural)
    for rank, seat in enumerate(seats):
        seat.rank = seat.layer.rank = rank
    return seats


def _seat(path: str, keys: dict[str, str], kind: str, target: Target) -> Seat:
    entries = target.weights.entries
    return Seat(
        layer=Layer(path, keys, entries),
        kind=kind,
        shapes={name: entries[key].shape for name, key in keys.items()},
        settings=target.settings.get(parent(next(iter(keys.values()))), {}),
    )


def _plain(layer: Layer, target: Target) -> Seat:
    """Without a class of torch's to go by, a matrix counts as a Linear's, and a kernel a Conv's."""
    keys = layer.keys
    if "" in keys and leaf(keys[""]) in ("scale", "gamma", "g") and parent(layer.path):
        layer, keys = Layer(parent(layer.path), {}, {}), {"weight": keys[""]}  # an RMSNorm's
    seat = _seat(layer.path, keys, layouts.PARAMETER, target)
    base, rank = seat.settings.get("base", ""), len(seat.weight)
    if known := next((kind for word, kind in _KINDS if word in base), None):
        seat.kind = known if "weight" in keys else seat.kind
    elif rank == 1 or norms.MEAN in keys:
        seat.kind = layouts.NORM
    elif rank > 1 and "Norm" not in base:
        seat.kind = layouts.LINEAR if rank == 2 else layouts.CONVOLUTION
    if seat.kind == layouts.PARAMETER and len(keys) == 1:
        (key,) = keys.values()
        return _seat(key, {"": key}, layouts.PARAMETER, target)
    return seat


def _cells(keys: list[str], target: Target) -> Iterator[Seat]:
    """`rnn.weight_ih_l1_reverse` lies in the seat `rnn.1.reverse`."""
    cells: dict[str, dict[str, str]] = {}
    for key in keys:
        match = re.fullmatch(_RECURRENT, leaf(key))
        assert match
        path = join(join(parent(key), match[2] or ""), "reverse" * bool(match[3]))
        cells.setdefault(path, {})[match[1]] = key
    return (_seat(path, own, layouts.RECURRENT, target) for path, own in cells.items())


def _is_packed(key: str, entries: Mapping[str, Any]) -> bool:
    """Whether it is one of MultiheadAttention's tensors for q, k and v."""
    names = ("in_proj_weight", "in_proj_bias", "q_proj_weight", "k_proj_weight", "v_proj_weight")
    return leaf(key) in names and join(parent(key), "out_proj.weight") in entries


def _thirds(path: str, target: Target) -> Iterator[Seat]:
    for third, role in enumerate("qkv"):
        names = f"{role}_proj_weight", "in_proj_weight", "in_proj_bias"
        own = (key for name in names if (key := join(path, name)) in target.weights.entries)
        keys = {key.rpartition("_")[2]: key for key in own}
        if not keys:
            continue
        seat = _seat(join(path, role), keys, layouts.LINEAR, target)
        seat.third = third
        seat.shapes = {
            name: (shape[0] // 3, *shape[1:]) if "in_proj" in leaf(keys[name]) and shape else shape
            for name, shape in seat.shapes.items()
        }
        yield seat
