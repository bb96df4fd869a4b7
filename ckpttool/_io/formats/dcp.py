"""Reading a `torch.distributed.checkpoint` folder: tensors in chunks, each a torch ZIP."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ckpttool._base import limits
from ckpttool._base.errors import CheckpointError, damaged, truncated, unsupported
from ckpttool._base.keys import folded
from ckpttool._base.notes import Note
from ckpttool._base.text import clipped, listed
from ckpttool._io import registry
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.file_set import FileSet
from ckpttool._io.local import File
from ckpttool._io.pickle.objects import Builder
from ckpttool._io.pickle.reader import MALFORMED, EndOfData, PickleReader
from ckpttool._io.pickle.tensors import dtype_of, shape_of
from ckpttool._tensor.dtypes import DType
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._tensor.storage import Bytes, Storage
from ckpttool._tensor.tree import Instance
from ckpttool._tensor.views import Slice, check_expansion, packed

METADATA = ".metadata"

# `use_collectives=False` has each rank save a metadata file of its own.
_RANK_METADATA = re.compile(r"__(0|[1-9][0-9]{0,6})\.metadata")
_RANK_DATA = re.compile(r"__([0-9]{1,7})_[0-9]+\.distcp")
_MOST_SPLIT_AXES = 8


def is_metadata(name: str) -> bool:
    return name == METADATA or bool(_RANK_METADATA.fullmatch(name))


def metadata_names(folder: str, names: Sequence[str]) -> list[str]:
    """The folder's one metadata file, or each rank's in order if the ranks saved on their own."""
    if METADATA in names:
        return [METADATA]
    ranks = {int(match[1]) for match in map(_RANK_METADATA.fullmatch, names) if match}
    if ranks:
        ranks_with_data = {int(match[1]) for match in map(_RANK_DATA.fullmatch, names) if match}
        count = 1 + max(ranks | ranks_with_data)
        if (absent := next((r for r in range(count) if r not in ranks), None)) is not None:
            raise CheckpointError(
                f"{folder} lacks __{absent}{METADATA}, which rank {absent} should have saved",
                code="missing-shard",
                hint="copy the files of every rank into the one folder",
            )
    return [f"__{rank}{METADATA}" for rank in sorted(ranks)]


def read(metadata: Sequence[File], opened: FileSet, name: str) -> Checkpoint:
    file = metadata[0]
    folder = _Folder(file.name, opened)
    try:
        for file in metadata:
            folder.add(PickleReader(file, Builder(file.name)).load().attributes)
        root = folder.tree()
    except EndOfData:
        raise truncated(file.name, "its pickle ends early") from None
    except MALFORMED:
        raise damaged(file.name, "it does not describe a distributed checkpoint") from None
    notes = []
    if folder.disputed:
        message = f"the ranks saved different values for {listed(folded(folder.disputed))}"
        notes.append(Note("ranks-differ", f"{message}; the first rank's are taken", "warning"))
    return Checkpoint(name=name, format="dcp", root=root, notes=notes)


class _Folder:
    def __init__(self, name: str, opened: FileSet) -> None:
        self.disputed: dict[str, None] = {}  # keys of which two ranks hold different copies
        self._name = name
        self._opened = opened
        self._items: dict[Any, Instance] = {}
        self._paths: dict[Any, Any] = {}
        self._chunks: dict[Any, dict[Shape, Shape]] = {}  # key -> origin -> sizes
        self._places: dict[tuple[str, Shape | None], list[dict[str, Any]]] = {}

    def add(self, fields: dict[str, Any]) -> None:
        """Take in one metadata file."""
        items, places = fields["state_dict_metadata"], fields["storage_data"]
        limits.check_tensor_count(self._name, len(self._places) + max(len(items), len(places)))
        self._paths.update(fields.get("planner_data") or {})
        for key, item in items.items():
            first = self._items.setdefault(key, item)
            if first.attributes.get("size") != item.attributes.get("size"):
                raise damaged(self._name, f"its ranks disagree on the shape of {clipped(key, 120)}")
            for chunk in item.attributes.get("chunks", ()):
                origin, sizes = (shape_of(chunk.attributes[name]) for name in ("offsets", "sizes"))
                if 0 not in sizes:  # else a rank with no share
                    self._chunks.setdefault(key, {}).setdefault(origin, sizes)
        for index, place in places.items():
            offset = index.attributes.get("offset")
            at = "" + index.attributes["fqn"], None if offset is None else shape_of(offset)
            self._places.setdefault(at, []).append(place.attributes)

    def tree(self) -> Any:
        """The nested state dict that was flattened for saving."""
        root = _Branch()
        for key, item in self._items.items():
            *path, last = steps = self._paths.get(key) or (key,)
            limits.check_nesting(self._name, len(steps))
            if not all(isinstance(step, (str, int)) for step in steps):
                raise TypeError
            branch = root
            for step in path:
                branch = branch.setdefault(step, _Branch())
                if not isinstance(branch, _Branch):
                    raise TypeError
            is_tensor = "chunks" in item.attributes
            branch[last] = self._tensor(key, item) if is_tensor else self._saved(key, None)
        return root.settled()

    def _saved(self, key: str, origin: Shape | None) -> Any:
        first, *others = (self._at(key, place) for place in self._places.pop((key, origin)))
        if isinstance(first, LazyTensor) and any(_differ(first, other) for other in others):
            self.disputed[key] = None
        return first

    def _at(self, key: str, place: dict[str, Any]) -> Any:
        if place.get("transform_descriptors"):
            what = "a distributed checkpoint with encoded (compressed or encrypted) chunks"
            raise unsupported(self._name, what, "save it without stream extensions")
        file = self._opened.member(self._name, place["relative_path"])
        start, size = shape_of((place["offset"],))[0], shape_of((place["length"],))[0]
        if start + size > file.nbytes:
            raise truncated(file.name, f"it ends before the end of {clipped(key, 120)}")
        return registry.read(Slice(file, start, size), f"{file.name} ({clipped(key, 120)})").root

    def _tensor(self, key: str, item: Instance) -> LazyTensor:
        properties = item.attributes["properties"].state
        dtype = dtype_of(properties["dtype"] if isinstance(properties, dict) else properties[0])
        shape, pieces = shape_of(item.attributes["size"]), []
        for origin, sizes in self._chunks.get(key, {}).items():
            piece = self._saved(key, origin)
            if (
                not isinstance(piece, LazyTensor)
                or piece.dtype is not dtype
                or piece.shape != sizes
            ):
                raise damaged(self._name, f"a chunk of {clipped(key, 120)} is not what it lists")
            pieces.append((origin, piece))
        if not _tiles(shape, pieces):
            raise damaged(self._name, f"the chunks of {clipped(key, 120)} overlap or leave a hole")
        if len(pieces) == 1:
            return pieces[0][1]
        check_expansion(piece for _, piece in pieces)
        return LazyTensor.dense(dtype, shape, _Assembled(dtype, shape, pieces))


def _differ(first: LazyTensor, other: Any) -> bool:
    """Judged by the CRCs that the chunks declare, so that no data is read."""
    return not isinstance(other, LazyTensor) or first.storage.crc != other.storage.crc


class _Branch(dict[Any, Any]):
    def settled(self) -> Any:
        """Plain dicts, and lists where the steps were indices."""
        items = {k: v.settled() if isinstance(v, _Branch) else v for k, v in self.items()}
        if items and items.keys() == set(range(len(items))):
            return [items[index] for index in range(len(items))]
        return items


def _tiles(shape: Shape, pieces: Sequence[tuple[Shape, LazyTensor]]) -> bool:
    """Whether the pieces cover `shape` exactly once: then all inner corners cancel."""
    if 0 in shape or not pieces:
        return 0 in shape and not pieces
    if any(len(origin) != len(shape) or len(piece.shape) != len(shape) for origin, piece in pieces):
        return False
    split = [
        axis
        for axis, size in enumerate(shape)
        if any(origin[axis] or piece.shape[axis] != size for origin, piece in pieces)
    ]
    if len(split) > _MOST_SPLIT_AXES:
        return False
    corners: Counter[Shape] = Counter()
    boxes = [(1, origin, piece.shape) for origin, piece in pieces] + [
        (-1, (0,) * len(shape), shape)
    ]
    for sign, origin, sizes in boxes:
        for far in itertools.product((0, 1), repeat=len(split)):
            corner = tuple(origin[a] + f * sizes[a] for a, f in zip(split, far, strict=True))
            corners[corner] += sign * (-1) ** sum(far)
    return not any(corners.values())


class _Assembled(Storage):
    """A tensor's bytes, gathered from its chunks."""

    __slots__ = ("_dtype", "_pieces", "_runs", "_shape")

    def __init__(
        self, dtype: DType, shape: Shape, pieces: Sequence[tuple[Shape, LazyTensor]]
    ) -> None:
        self.nbytes = math.prod(shape) * dtype.itemsize
        self._dtype = dtype
        self._shape = shape
        self._pieces = sorted(pieces, key=lambda piece: piece[0])
        # Chunks of whole rows, as FSDP makes, simply follow one another.
        by_rows = all(piece.shape[1:] == shape[1:] for _, piece in pieces)
        self._runs = [packed(piece) for _, piece in self._pieces] if by_rows else None

    @property
    def sources(self) -> Sequence[Storage]:
        return self._runs or [piece.storage for _, piece in self._pieces]

    def read(self, start: int, size: int) -> Bytes:
        if self._runs is None:
            from ckpttool._tensor import strides  # imports numpy

            return strides.read_rows(self._dtype, self._shape, self._pieces, start, size)
        parts = []
        for run in self._runs:
            if size and start < run.nbytes:
                parts.append(run.read(start, min(size, run.nbytes - start)))
                size -= len(parts[-1])
            start = max(0, start - run.nbytes)
        return parts[0] if len(parts) == 1 else b"".join(parts)
