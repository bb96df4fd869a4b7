"""Layers beside a flatten or a reshape, whose order of channels and positions no file shows.

Keras and Flax put the channels last. Most torch models put them first, but some ports do not.
"""

import math
import re
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from ckpttool._conventions import norms
from ckpttool._fit.foreign.layered import layouts
from ckpttool._fit.foreign.layered.layouts import ForeignLayer, GraphNode
from ckpttool._fit.foreign.layered.seats import Seat, is_in_order
from ckpttool._fit.target import Target

_KERNELS = (layouts.CONVOLUTION, layouts.TRANSPOSED)
_MATRICES = (layouts.LINEAR, layouts.RECURRENT)
_ELEMENTWISE = (layouts.NORM, layouts.SLOPE, layouts.PARAMETER)
_KEEPS_AXES = (
    r"Activation$|[LlE][Uu]$|Softmax$|Dropout|Noise|Pool|Normalization|Padding|Cropping|UpSampling"
    r"|^(Add|Subtract|Multiply|Average|Maximum|Minimum|Concatenate|Rescaling|Identity|InputLayer)$"
    r"|^(Sequential|Functional|Model)$|^Random"
)
_SMALLEST_PICTURE = 8  # pixels along each side, for a size that alone speaks for one


class Flattened(NamedTuple):
    dim: int  # of the seat's weight: 1 for what it takes, and 0 for what it gives
    channels: int


class Remains(NamedTuple):
    """What is left of a graph in a file without one: the names of layers that have no weights."""

    has_flatten: bool = False
    has_reshape: bool = False
    may_be_small: bool = False  # its pictures: a conversion lost those names, or they are patches


def flattened(
    seats: Mapping[ForeignLayer, Seat], every: Sequence[Seat], target: Target, remains: Remains
) -> dict[Seat, list[Flattened]]:
    """Find the seats that may take or give all channels of all positions as one vector."""
    has_graph = all(layer.is_in_graph for layer in seats)
    is_ordered = is_in_order(target)
    turned = _turned(every, target)
    if has_graph:
        found = [*_by_graph(seats, turned)]
    else:
        has_patches = any(own.get("base") == "Unfold" for own in target.settings.values())
        remains = remains._replace(may_be_small=remains.may_be_small or has_patches)
        found = [*_by_sizes(every, turned, is_ordered), *_at_the_ends(every, is_ordered, remains)]
    result: dict[Seat, list[Flattened]] = {}
    for seat, how in dict.fromkeys([*found, *_shuffled(every, target)]):
        result.setdefault(seat, []).append(how)
        size, step = seat.sizes[1 - how.dim], -1 if how.dim else 1
        for other in every[seat.rank :: step][1:]:  # the norms on that same vector
            if other.kind not in _ELEMENTWISE or other.sizes[1] != size:
                break
            result[other] = [how._replace(dim=0)]
    return result


def _turned(seats: Sequence[Seat], target: Target) -> set[int]:
    """The numbers of channels that torch may put first for a norm or a pool, as for a kernel."""
    has_pool = any(re.match("(Max|Avg)Pool", own["base"]) for own in target.settings.values())
    return {
        seat.sizes[1]
        for seat in seats
        if has_pool or norms.MEAN in seat.shapes or seat.settings.get("base") == "GroupNorm"
    }


def _by_graph(
    seats: Mapping[ForeignLayer, Seat], turned: Container[int]
) -> Iterator[tuple[Seat, Flattened]]:
    mixing = {layer: seat for layer, seat in seats.items() if seat.kind not in _ELEMENTWISE}
    by_node = {layer.node: seat for layer, seat in sorted(mixing.items(), key=lambda x: x[1].rank)}
    has_kernels = any(seat.kind in _KERNELS for seat in mixing.values())
    for layer, seat in mixing.items():
        size = seat.sizes[0]
        for node in _reshaped_from(layer.node, by_node) if layer.node else ():
            other = by_node.get(node)
            if other and seat.kind in _KERNELS:
                if 1 < size < other.sizes[1]:
                    yield other, Flattened(0, size)
                elif 1 < other.sizes[1] < size and other.kind in _KERNELS:
                    yield seat, Flattened(1, other.sizes[1])
            elif seat.kind in _MATRICES:
                channels = other.sizes[1] if other else _channels(node)
                is_turned = not other or has_kernels or channels in turned or _is_pooled(node)
                if is_turned and 1 < channels < size:
                    yield seat, Flattened(1, channels)
        if layer.node and seat.kind == layouts.LINEAR:
            for channels in _pictures_made(layer.node, seat.sizes[1]):
                yield seat, Flattened(0, channels)


def _is_pooled(node: GraphNode) -> bool:
    """Whether a pool that keeps positions follows, at once or after one layer such as a ReLU."""
    after = [one for one in node.users if _keeps_axes(one)]
    return any(re.match(r"(Max|Average)Pool", x.kind) for one in after for x in (one, *one.users))


def _pictures_made(start: GraphNode, size: int) -> Iterator[int]:
    """The channels of each picture or volume that a node's outputs are reshaped to."""
    pending, seen = [*start.users], set()
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        pending += node.users if _keeps_axes(node) else ()
        whole = node.settings.get("newshape")  # of `ops.reshape`, with the batch's axis
        shape = _sizes(node.settings.get("target_shape")) or _sizes(whole)[1:]
        # With an open axis, a product that is the whole size means attention's heads.
        if len(shape) > 2 and 1 < shape[-1] < size and (count := math.prod(shape)):
            yield from [shape[-1]] * (count == size or -size < count < 0)


def _sizes(shape: object) -> list[int]:
    shape = shape.get("config", {}) if isinstance(shape, dict) else shape  # a tuple, in Keras 3
    shape = shape.get("value") if isinstance(shape, dict) else shape
    return [one if type(one) is int else -1 for one in shape[:8]] if isinstance(shape, list) else []


def _reshaped_from(start: GraphNode, ends: Mapping[GraphNode | None, Seat]) -> Iterator[GraphNode]:
    """The layers and inputs that reach a node through a layer that may move axes."""
    pending, seen = [(node, False) for node in start.inputs], set()
    while pending:
        if (item := pending.pop()) in seen:
            continue
        seen.add(item)
        node, is_reshaped = item
        if node in ends or not node.inputs:
            yield from [node] * (is_reshaped or not (node in ends or _keeps_axes(node)))
        elif not node.kind.startswith("Global"):
            pending += ((one, is_reshaped or not _keeps_axes(node)) for one in node.inputs)


def _keeps_axes(node: GraphNode) -> bool:
    return bool(re.search(_KEEPS_AXES, node.kind))


def _channels(start: GraphNode) -> int:
    """How many channels the model's input has, if it is a picture or a volume."""
    shape = start.settings.get("batch_shape") or start.settings.get("batch_input_shape")
    is_picture = isinstance(shape, list) and len(shape) > 3 and type(shape[-1]) is int
    return shape[-1] if shape and is_picture else 0


def _by_sizes(
    seats: Sequence[Seat], turned: Container[int], is_ordered: bool
) -> Iterator[tuple[Seat, Flattened]]:
    """Without a graph: any size that the layers declared before do not account for."""
    mixing = [seat for seat in seats if seat.kind not in _ELEMENTWISE]
    kernels = [seat for seat in mixing if seat.kind in _KERNELS]
    given: set[int] = set()  # since the last convolution, with that one's own
    for at, seat in enumerate(mixing):
        takes, gives = seat.sizes
        if seat.kind in _MATRICES and not (is_ordered and takes in given):
            nearest = sorted(kernels, key=lambda one: (one.rank > seat.rank, -one.rank))
            sizes = [one.sizes[1] for one in nearest if 1 < one.sizes[1] < takes]
            if sizes and (at or not is_ordered or kernels[0].sizes[0] <= 4):
                yield seat, Flattened(1, next((n for n in sizes if takes % n == 0), sizes[0]))
            elif at and (last := mixing[at - 1].sizes[1]) in turned and 1 < last < takes:
                yield from [(seat, Flattened(1, last))] * (takes % last == 0)
        if seat.kind == layouts.LINEAR:
            # A first convolution that takes more than colours is fed by another layer.
            fed = mixing[at + 1 : at + 2] or [one for one in kernels[:1] if one.sizes[0] > 4]
            sizes = [one.sizes[0] for one in (fed if is_ordered else kernels) if one in kernels]
            if channels := next((n for n in sizes if 1 < n < gives and gives % n == 0), 0):
                yield seat, Flattened(0, channels)
        own = {gives, 2 * gives} if seat.kind == layouts.RECURRENT else {gives}
        given = own if seat.kind in _KERNELS else given | own


def _at_the_ends(
    seats: Sequence[Seat], is_ordered: bool, remains: Remains
) -> Iterator[tuple[Seat, Flattened]]:
    """Without a graph: a first layer that may take a picture, and a last that may give one."""
    mixing = [seat for seat in seats if seat.kind not in _ELEMENTWISE]
    taken, given = (Counter(seat.sizes[side] for seat in mixing) for side in (0, 1))
    for seat in mixing:
        takes, gives = seat.sizes
        is_first = seat is mixing[0] or not (is_ordered or given[takes])
        is_last = seat is mixing[-1] or not (is_ordered or taken[gives])
        if is_first and seat.kind in _MATRICES and (channels := _colours(takes, remains)):
            yield seat, Flattened(1, channels)
        is_a_width = given[gives] > 1 and not remains.has_reshape  # as a transformer's 768
        is_a_picture = _colours(gives, remains._replace(has_flatten=False))
        if is_last and seat.kind == layouts.LINEAR and is_a_picture and not is_a_width:
            yield seat, Flattened(0, 3)


def _colours(size: int, remains: Remains) -> int:
    """The channels of a picture that this size may be. A square number is taken for a grey one."""
    smallest = 2 if remains.may_be_small else _SMALLEST_PICTURE
    if size == 3 * max(math.isqrt(size // 3), smallest) ** 2:
        return 3
    counts = (3, 4, 2, *range(5, 17)) if remains.has_flatten else (3,) * remains.has_reshape
    is_grey = math.isqrt(size) ** 2 == size
    return 0 if is_grey else next((n for n in counts if size % n == 0 and size >= 4 * n), 0)


def _shuffled(seats: Sequence[Seat], target: Target) -> Iterator[tuple[Seat, Flattened]]:
    """The convolutions before a PixelShuffle, whose order is not that of `depth_to_space`."""
    factors = {own["upscale_factor"] for own in target.settings.values() if "upscale_factor" in own}
    kernels = [seat for seat in seats if seat.kind in _KERNELS]
    for seat, after in zip(kernels, [*kernels[1:], None], strict=False):
        for channels, rest in (divmod(seat.sizes[1], factor**2) for factor in factors if factor):
            if channels > 1 and not rest and (after is None or after.sizes[0] == channels):
                yield seat, Flattened(0, channels)
