"""Where one rank's part of a pickled DTensor or ShardedTensor lies in the whole tensor."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from ckpttool._base.errors import unsupported
from ckpttool._base.text import clipped
from ckpttool._io.pickle.tensors import shape_of
from ckpttool._tensor.lazy import AnyTensor, LazyTensor, Shape
from ckpttool._tensor.reshaping import narrowed
from ckpttool._tensor.tree import Global, Instance

Spans = list[tuple[int, int]]  # the (start, size) runs of one dimension that a rank holds

_MOST_PIECES = 1 << 12  # of one tensor in one file


class Part(NamedTuple):
    shape: Shape  # of the whole
    pieces: Sequence[tuple[Shape, LazyTensor]]  # each with its origin
    mesh: Shape  # the size of each axis
    coordinate: Shape | None  # this rank's place on it; None if it is not on this mesh


def _pickled(value: Any) -> tuple[str, Any] | None:
    """The class and the state of a tensor that is spread over ranks."""
    call = value.pickled_as if isinstance(value, AnyTensor) else None
    if call is None or not call.arguments:
        return None
    if isinstance(call.arguments[0], AnyTensor):  # a Parameter around it
        return _pickled(call.arguments[0])
    cls = call.arguments[1] if len(call.arguments) == 4 else None
    is_spread = isinstance(cls, Global) and cls.name in ("DTensor", "ShardedTensor")
    return (cls.name, call.arguments[3]) if cls and is_spread else None


def is_spread(value: Any) -> bool:
    return _pickled(value) is not None


def part_of(value: Any, key: str, file: str) -> Part | None:
    """None for a plain value. Raises one of `MALFORMED` for a state that makes no sense."""
    if (found := _pickled(value)) is None:
        return None
    if found[0] == "ShardedTensor":
        return _sharded_tensor(found[1])
    return _dtensor(shape_of(value.shape), Instance(None, (), state=found[1]).attributes, key, file)


def _local(value: Any) -> LazyTensor:
    if not isinstance(value, LazyTensor):
        raise TypeError("a part without values")
    return value


def _sharded_tensor(state: Any) -> Part:
    """FSDP1's, whose shards know their own offsets."""
    shards, metadata, group = state[:3]
    pieces = []
    for shard in shards:
        tensor, box = _local(shard.attributes["tensor"]), shard.attributes["metadata"].attributes
        if tensor.shape != shape_of(box["shard_sizes"]):
            raise ValueError("a shard of another size")
        pieces.append((shape_of(box["shard_offsets"]), tensor))
    ranks, rank = (shape_of([group.attributes[n]]) for n in ("local_world_size", "local_rank"))
    return Part(shape_of(metadata.attributes["size"]), pieces, ranks, rank)


def _dtensor(shape: Shape, fields: dict[Any, Any], key: str, file: str) -> Part:
    local, spec = _local(fields["_local_tensor"]), fields["_spec"].attributes
    mesh, placements = spec["mesh"].attributes, spec["placements"]
    sizes = _sizes(mesh)
    if mesh["_coordinate_on_dim"] is None:
        return Part(shape, [], sizes, None)
    coordinate = shape_of(mesh["_coordinate_on_dim"])
    cuts: dict[int, list[tuple[int, int]]] = {}  # by dimension: (mesh axis, split factor)
    for axis, (placement, size, place) in enumerate(
        zip(placements, sizes, coordinate, strict=True)
    ):
        kind, settings = placement.class_name.rpartition(".")[2], placement.attributes
        if place >= size:
            raise ValueError("a rank outside its mesh")
        if kind in ("Shard", "_StridedShard"):
            factor = shape_of([settings.get("split_factor", 1)])[0]
            cuts.setdefault(range(len(shape))[settings["dim"]], []).append((axis, factor))
        elif kind != "Replicate":  # a Partial one still awaits a sum or a mean over the ranks
            what = f"one rank's file, in which {clipped(key, 120)} is {clipped(kind, 40)}"
            raise unsupported(file, what, "redistribute it to Shard or Replicate before saving")
    for entry in spec.get("shard_order") or ():
        dim, order = entry.arguments
        cuts[dim].sort(key=lambda cut, order=order: order.index(cut[0]))  # type: ignore[misc]
    pieces: list[tuple[Shape, LazyTensor]] = [((), local)]
    for dim, (length, held) in enumerate(zip(shape, local.shape, strict=True)):
        spans = _spans(length, cuts.get(dim, ()), sizes, coordinate)
        if not local.numel:
            continue
        if held != sum(size for _, size in spans) or len(pieces) * len(spans) > _MOST_PIECES:
            raise ValueError("a part of another size than its placements give")
        pieces = [cut for piece in pieces for cut in _cut(piece, dim, spans)]
    return Part(shape, pieces if local.numel else [((0,) * len(shape), local)], sizes, coordinate)


def _sizes(mesh: dict[Any, Any]) -> Shape:
    """torch 2.4 keeps a tensor of the ranks; 2.9 a layout of nested sizes; 2.13 one per axis."""
    if "_layout" not in mesh:
        return _local(mesh.get("mesh") or mesh["_mesh"]).shape
    layout = mesh["_layout"].attributes
    axes = [axis.attributes["shape"] for axis in layout["axes"]] if "axes" in layout else None
    sizes = layout["shape"] if axes is None else axes
    sizes = [sizes] if isinstance(sizes, int) else sizes
    return shape_of([size if isinstance(size, int) else prod(shape_of(size)) for size in sizes])


def _spans(length: int, cuts: Sequence[tuple[int, int]], sizes: Shape, coordinate: Shape) -> Spans:
    """What a rank holds of one dimension. Each mesh axis cuts what the one before has left."""
    spans, last = [(0, length)], []
    for number, (axis, factor) in enumerate(cuts):
        # FSDP over tensor parallelism: the later axes cut first, and this one cuts their pieces.
        if 1 < factor == prod(sizes[later] for later, _ in cuts[number + 1 :]):
            last.append(axis)
            continue
        if factor * len(spans) > _MOST_PIECES:
            raise ValueError("an impossible split factor")
        pieces = (_chunk(spans, factor, piece) for piece in range(factor))
        spans = [span for own in pieces for span in _chunk(own, sizes[axis], coordinate[axis])]
    for axis in reversed(last):
        spans = _chunk(spans, sizes[axis], coordinate[axis])
    return spans


def _chunk(spans: Spans, count: int, index: int) -> Spans:
    """One of the chunks that `torch.chunk` makes of the spans, taken end to end."""
    width = -(-sum(size for _, size in spans) // count)
    low, high, found = index * width, (index + 1) * width, []
    for start, size in spans:
        if max(low, 0) < min(high, size):
            found.append((start + max(low, 0), min(high, size) - max(low, 0)))
        low, high = low - size, high - size
    return found


def _cut(piece: tuple[Shape, LazyTensor], dim: int, spans: Spans) -> list[tuple[Shape, LazyTensor]]:
    origin, tensor = piece
    if len(spans) == 1:
        return [((*origin, spans[0][0]), tensor)]
    pieces, within = [], 0
    for start, size in spans:
        pieces.append(((*origin, start), narrowed(tensor, dim, within, size)))
        within += size
    return pieces
