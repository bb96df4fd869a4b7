"""Reading a `torch.distributed.checkpoint` folder: tensors in chunks, each a torch ZIP."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ckpttool._core import limits
from ckpttool._core.checkpoint import Checkpoint
from ckpttool._core.dtypes import DType
from ckpttool._core.errors import damaged, truncated, unsupported
from ckpttool._core.packing import Slice, check_expansion, packed
from ckpttool._core.storage import Bytes, Storage
from ckpttool._core.tensors import Shape, Tensor
from ckpttool._core.text import clipped
from ckpttool._core.tree import Instance
from ckpttool._formats import single_file
from ckpttool._formats.files import File
from ckpttool._formats.folders import Opened
from ckpttool._formats.pickle_objects import Builder
from ckpttool._formats.pickle_reader import MALFORMED, EndOfData, PickleReader
from ckpttool._formats.pickle_tensors import dtype_of, shape_of

METADATA = ".metadata"

_MOST_SPLIT_AXES = 8


def read(metadata: File, opened: Opened, name: str) -> Checkpoint:
    try:
        fields = PickleReader(metadata, Builder(metadata.name)).load().attributes
        root = _Folder(fields, metadata.name, opened).tree()
    except EndOfData:
        raise truncated(metadata.name, "its pickle ends early") from None
    except MALFORMED:
        raise damaged(metadata.name, "it does not describe a distributed checkpoint") from None
    return Checkpoint(name=name, format="dcp", root=root)


class _Folder:
    def __init__(self, fields: dict[str, Any], name: str, opened: Opened) -> None:
        self._name = name
        self._opened = opened
        self._items = fields["state_dict_metadata"]
        self._paths = fields.get("planner_data") or {}
        self._places: dict[tuple[str, Shape | None], dict[str, Any]] = {}
        limits.check_tensor_count(name, max(len(self._items), len(fields["storage_data"])))
        for index, place in fields["storage_data"].items():
            offset = index.attributes.get("offset")
            key = "" + index.attributes["fqn"], None if offset is None else shape_of(offset)
            self._places[key] = place.attributes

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
        place = self._places.pop((key, origin))
        if place.get("transform_descriptors"):
            what = "a distributed checkpoint with encoded (compressed or encrypted) chunks"
            raise unsupported(self._name, what, "save it without stream extensions")
        file = self._opened.member(self._name, place["relative_path"])
        start, size = shape_of((place["offset"],))[0], shape_of((place["length"],))[0]
        if start + size > file.nbytes:
            raise truncated(file.name, f"it ends before the end of {clipped(key, 120)}")
        return single_file.read(Slice(file, start, size), f"{file.name} ({clipped(key, 120)})").root

    def _tensor(self, key: str, item: Instance) -> Tensor:
        properties = item.attributes["properties"].state
        dtype = dtype_of(properties["dtype"] if isinstance(properties, dict) else properties[0])
        shape, pieces = shape_of(item.attributes["size"]), []
        for chunk in item.attributes["chunks"]:
            origin, sizes = (
                shape_of(chunk.attributes["offsets"]),
                shape_of(chunk.attributes["sizes"]),
            )
            if 0 in sizes:  # a rank with no share
                continue
            piece = self._saved(key, origin)
            if not isinstance(piece, Tensor) or piece.dtype is not dtype or piece.shape != sizes:
                raise damaged(self._name, f"a chunk of {clipped(key, 120)} is not what it lists")
            pieces.append((origin, piece))
        if not _tiles(shape, pieces):
            raise damaged(self._name, f"the chunks of {clipped(key, 120)} overlap or leave a hole")
        if len(pieces) == 1:
            return pieces[0][1]
        check_expansion(piece for _, piece in pieces)
        return Tensor.dense(dtype, shape, _Assembled(dtype, shape, pieces))


class _Branch(dict[Any, Any]):
    def settled(self) -> Any:
        """Plain dicts, and lists where the steps were indices."""
        items = {k: v.settled() if isinstance(v, _Branch) else v for k, v in self.items()}
        if items and items.keys() == set(range(len(items))):
            return [items[index] for index in range(len(items))]
        return items


def _tiles(shape: Shape, pieces: Sequence[tuple[Shape, Tensor]]) -> bool:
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

    def __init__(self, dtype: DType, shape: Shape, pieces: Sequence[tuple[Shape, Tensor]]) -> None:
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
            from ckpttool._core import strides  # imports numpy

            return strides.read_rows(self._dtype, self._shape, self._pieces, start, size)
        parts = []
        for run in self._runs:
            if size and start < run.nbytes:
                parts.append(run.read(start, min(size, run.nbytes - start)))
                size -= len(parts[-1])
            start = max(0, start - run.nbytes)
        return parts[0] if len(parts) == 1 else b"".join(parts)
