"""A folder with one `torch.save` file for each rank, whose tensors know their place on a mesh."""

import itertools
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from ckpttool._base import limits
from ckpttool._base.errors import CheckpointError, unsupported
from ckpttool._base.keys import leaf
from ckpttool._base.text import clipped, listed, naturally, shape_text
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.folders import names as rules
from ckpttool._io.pickle.tensors import shape_of
from ckpttool._io.ranks import joining
from ckpttool._io.registry import Format, Source
from ckpttool._tensor.assembled import narrowed
from ckpttool._tensor.lazy import AnyTensor, Hollow, LazyTensor, Shape
from ckpttool._tensor.tree import SCALARS, Global, Instance, name_text, walk

# Where one rank's part of a pickled DTensor or ShardedTensor lies in the whole tensor.

Spans = list[tuple[int, int]]  # the (start, size) runs of one dimension that a rank holds

_MOST_PIECES = 1 << 12  # of one tensor in one file


class RankPart(NamedTuple):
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


def part_of(value: Any, key: str, file: str) -> RankPart | None:
    """This rank's part of a tensor; None for a plain value. Bad state raises one of `MALFORMED`."""
    if (found := _pickled(value)) is None:
        return None
    if found[0] == "ShardedTensor":
        return _sharded_tensor(found[1])
    return _dtensor(shape_of(value.shape), Instance(None, (), state=found[1]).attributes, key, file)


def _local(value: Any) -> LazyTensor:
    if not isinstance(value, LazyTensor):
        raise TypeError("a part without values")
    return value


def _sharded_tensor(state: Any) -> RankPart:
    """The part in FSDP1's ShardedTensor, whose shards know their own offsets."""
    shards, metadata, group = state[:3]
    pieces = []
    for shard in shards:
        tensor, box = _local(shard.attributes["tensor"]), shard.attributes["metadata"].attributes
        if tensor.shape != shape_of(box["shard_sizes"]):
            raise ValueError("a shard of another size")
        pieces.append((shape_of(box["shard_offsets"]), tensor))
    ranks, rank = (shape_of([group.attributes[n]]) for n in ("local_world_size", "local_rank"))
    return RankPart(shape_of(metadata.attributes["size"]), pieces, ranks, rank)


def _dtensor(shape: Shape, fields: dict[Any, Any], key: str, file: str) -> RankPart:
    local, spec = _local(fields["_local_tensor"]), fields["_spec"].attributes
    mesh, placements = spec["mesh"].attributes, spec["placements"]
    sizes = _sizes(mesh)
    if mesh["_coordinate_on_dim"] is None:
        return RankPart(shape, [], sizes, None)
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
    return RankPart(
        shape, pieces if local.numel else [((0,) * len(shape), local)], sizes, coordinate
    )


def _sizes(mesh: dict[Any, Any]) -> Shape:
    """A mesh's shape. torch 2.4 keeps a tensor of ranks, 2.9 one layout, and 2.13 one per axis."""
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


Path = tuple[Any, ...]

_STEP = r"(?i)(global_?)?(steps?|iter(ation)?s?|iter_num|epoch)"


def _families(source: Source) -> list[list[str]]:
    """The files that may be the ranks', grouped by their names without the numbers."""
    names = source.listing or ()
    evident = rules.evident_files(names)
    if evident and not re.search(rules.RANK, evident[0]):
        return []
    found = [name for name in rules.whole_files(names) if not name.endswith(".safetensors")]
    found = [name for name in found if not re.search(rules.NOT_THE_MODEL, name)]
    families: dict[str, list[str]] = {}
    for name in sorted(found, key=naturally):
        families.setdefault(re.sub(r"[0-9]+", "#", name), []).append(name)
    numbered = [one for one in families.values() if one[1:] or re.search(rules.RANK, one[0])]
    return numbered or [found] * bool(found)


def _is_rank_file(source: Source, name: str) -> bool:
    return any(map(is_spread, walk(joining.read_file(source, name).root)))


def _rank_families(source: Source) -> Iterator[list[str]]:
    for family in _families(source)[:8]:
        for name in family[:2]:  # the first may be the damaged one
            try:
                if _is_rank_file(source, name):
                    yield family
                break
            except CheckpointError:
                continue


def _read(folder: Source) -> Checkpoint:
    names, *others = _rank_families(folder)
    if others:
        examples = listed([family[0] for family in (names, *others)])
        raise CheckpointError(
            f"{folder.name} holds the ranks' files of several models, such as {examples}",
            code="ambiguous-folder",
            hint="put one model's files, or links to them, in a folder of their own",
        )
    folder.taken.update(names)
    ranks: dict[str, dict[Path, Any]] = {}
    first: tuple[Shape, Checkpoint] | None = None
    notes = []
    for name in names:
        file = joining.read_file(folder, name)
        with joining.laid_out_as("one rank's state dict", file.name):
            ranks[file.name] = values = _values(file)
        notes += file.notes
        if first is None or _place(values) < first[0]:  # only rank 0's whole tree is kept
            first = _place(values), file
    assert first
    ranks = dict(sorted(ranks.items(), key=lambda item: _place(item[1])))
    joining.check_same_keys({file: [*map(_text, values)] for file, values in ranks.items()})
    joiner = _Joiner(folder.name, names, ranks)
    for path, holder in _leaves(first[1].root, first[1].name):
        with joining.laid_out_as("one rank's state dict", first[1].name):
            holder[path[-1]] = joiner.whole(path, holder[path[-1]])
    notes += joining.disputed_notes(joiner.disputed)
    return Checkpoint(name=folder.name, format=FORMAT.name, root=first[1].root, notes=notes)


def _text(path: Path) -> str:
    return "/".join(map(name_text, path))


def _leaves(root: Any, name: str) -> Iterator[tuple[Path, Any]]:
    """The path of each value that is no dict or list, and the dict or list that holds it."""
    pending: list[tuple[Path, Any]] = [((), root)] * isinstance(root, (dict, list))
    seen = {id(root)}
    while pending:
        path, holder = pending.pop()
        limits.check_nesting(name, len(path))
        for step, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
            if not isinstance(value, (dict, list)):
                yield (*path, step), holder
            elif id(value) not in seen:
                seen.add(id(value))
                pending.append(((*path, step), value))


def _values(file: Checkpoint) -> dict[Path, Any]:
    """By path, the file's parts of tensors, and what else should be alike in every file."""
    found: dict[Path, Any] = {}
    plain, models = {}, set()
    for path, holder in _leaves(file.root, file.name):
        value = holder[path[-1]]
        if part := part_of(value, _text(path), file.name):
            if leaf(name_text(path[-1])) in ("_flat_param", "flat_param"):
                what = "FSDP's LOCAL_STATE_DICT, whose flat parameters have no names or shapes"
                hint = "load it into the model with as many ranks, and save a sharded state dict"
                raise unsupported(file.name, what, hint)
            found[path] = part
            models.add(path[:-1])
        elif isinstance(value, LazyTensor):
            plain[path] = value
        elif isinstance(value, SCALARS) and re.fullmatch(_STEP, name_text(path[-1])):
            found[path] = value
    # A plain tensor elsewhere, such as a generator's state, is each rank's own.
    return found | {path: value for path, value in plain.items() if path[:-1] in models}


def _place(values: Mapping[Path, Any]) -> Shape:
    """A rank's coordinate on the largest of its meshes."""
    parts = (part for part in values.values() if isinstance(part, RankPart))
    largest = max(parts, key=lambda part: prod(part.mesh), default=None)
    return (largest and largest.coordinate) or ()


class _Joiner:
    def __init__(self, folder: str, names: Sequence[str], ranks: Mapping[str, dict[Path, Any]]):
        self.disputed: list[str] = []  # keys that ranks may rightly differ in
        self._folder, self._names, self._ranks = folder, names, ranks
        self._first = next(iter(ranks.values()))
        self._made: dict[Hashable, LazyTensor] = {}  # so that tied keys stay tied
        self._check_count()

    def _check_count(self) -> None:
        """Raise unless each place on each mesh has a file, and each rank that the names count."""
        # The larger mesh first, since its gap names the rank.
        meshes = {
            part.mesh: path for path, part in self._first.items() if isinstance(part, RankPart)
        }
        for mesh, path in sorted(meshes.items(), key=lambda item: -prod(item[0])):
            parts = self._parts(path)
            limits.check_tensor_count(self._folder, prod(mesh))
            held = {part.coordinate for part in parts.values()}
            places = enumerate(itertools.product(*map(range, mesh)))
            if absent := [rank for rank, place in places if place not in held]:
                raise self._lack(absent, prod(mesh), parts)
        stated = re.search(r"world_size_([0-9]{1,6})(?![0-9])", self._names[0])
        if stated and len(self._names) < int(stated[1]):
            raise self._lack([], int(stated[1]), {})

    def _lack(
        self, absent: Sequence[int], count: int, parts: Mapping[str, RankPart]
    ) -> CheckpointError:
        evidence = f"{count:,} ranks saved this checkpoint"
        if len(self._names) >= count:
            seen: dict[Any, str] = {}
            for file, part in parts.items():
                if (twin := seen.setdefault(part.coordinate, file)) != file:
                    evidence = f"it holds the same part as {twin}, and none has rank {absent[0]}'s"
                    return joining.does_not_belong(file, evidence)
        names = _absent_names(self._names, count) or [f"the file of rank {r}" for r in absent]
        return joining.missing(self._folder, names or ["some ranks' files"], evidence)

    def _parts(self, path: Path) -> dict[str, RankPart]:
        values = {file: own[path] for file, own in self._ranks.items()}
        kinds = {
            f: (v.shape, v.mesh) if isinstance(v, RankPart) else None for f, v in values.items()
        }
        joining.check_agree(kinds, f"{clipped(_text(path), 120)}", _layout_text)
        return values

    def whole(self, path: Path, own: Any) -> Any:
        """What stands at `path` in the joined tree. `own` is the first rank's."""
        if path not in self._first:
            return own
        key, values = _text(path), self._parts(path)
        if isinstance(part := self._first[path], RankPart):
            pieces = [joining.Piece(f, *piece) for f, one in values.items() for piece in one.pieces]
            views = tuple((at, tensor.view) for _, at, tensor in pieces if tensor.numel)
            if not views or views not in self._made:
                self._made[views] = joining.joined(self._folder, key, part.shape, pieces)
            return self._made[views]
        if not isinstance(own, LazyTensor):
            joining.check_agree(values, key)
        elif found := joining.odd_copy(values):
            return self._differing(key, own, *found)
        return own

    def _differing(self, key: str, own: LazyTensor, odd: str, usual: str) -> Any:
        if leaf(key) in joining.PER_RANK:
            self.disputed.append(key)
            return own
        if re.search(r"(weight|bias|step)$", key):
            raise joining.does_not_belong(odd, f"its copy of {clipped(key, 120)} is not {usual}'s")
        remedy = f"{joining.ONE_STEP}; if each rank keeps its own such buffer, make them agree"
        reason = f"not the same in {odd} as in {usual}"
        return Hollow(reason, remedy, own.dtype, own.shape, code="wrong-shard")


def _layout_text(layout: tuple[Shape, Shape] | None) -> str:
    return "not sharded" if layout is None else " on a mesh of ".join(map(shape_text, layout))


def _absent_names(names: Sequence[str], count: int) -> list[str]:
    """The names that are missing from a run such as `rank0.pt`, `rank1.pt` and so on."""
    pattern = r"(?i)(.*rank[-_.]?)([0-9]{1,7})(.*)|(.*?)([0-9]{1,7})([^0-9]*)"
    if not all(matches := [re.fullmatch(pattern, name) for name in names]):
        return []
    parts = [[group for group in match.groups() if group is not None] for match in matches if match]
    held, (start, digits, end) = {int(number) for _, number, _ in parts}, parts[0]
    if max(held) >= count:
        return []
    return [f"{start}{rank:0{len(digits)}}{end}" for rank in range(count) if rank not in held]


FORMAT = Format("rank-files", "one file for each rank", lambda s: any(_rank_families(s)), _read)
