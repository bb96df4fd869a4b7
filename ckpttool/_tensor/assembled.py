"""A tensor that is stored in pieces, such as each rank's chunk of it."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Sequence

from ckpttool._tensor.chains import Chain
from ckpttool._tensor.dtypes import DType
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._tensor.storage import Bytes, Storage, Widen
from ckpttool._tensor.views import packed

_MOST_SPLIT_AXES = 8


def cover_exactly(shape: Shape, pieces: Sequence[tuple[Shape, LazyTensor]]) -> bool:
    """Whether the (origin, tensor) pieces cover `shape` with no hole and no overlap.

    Each box adds +1 or -1 at each of its corners, alternating along every axis. Boxes that fit
    together cancel wherever they meet, and leave just the corners of the whole.
    """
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


def assembled(dtype: DType, shape: Shape, pieces: Sequence[tuple[Shape, LazyTensor]]) -> LazyTensor:
    """The tensor that these (origin, tensor) pieces cover."""
    pieces = sorted(pieces, key=lambda piece: piece[0])
    # Chunks of whole rows, as FSDP makes, simply follow one another.
    if all(piece.shape[1:] == shape[1:] for _, piece in pieces):
        return LazyTensor.dense(dtype, shape, Chain([packed(piece) for _, piece in pieces]))
    return LazyTensor.dense(dtype, shape, _Boxes(dtype, shape, pieces))


class _Boxes(Storage):
    """A tensor's bytes, gathered from chunks that each have a part of some rows."""

    __slots__ = ("_dtype", "_pieces", "_shape", "is_rounded")

    def __init__(
        self, dtype: DType, shape: Shape, pieces: Sequence[tuple[Shape, LazyTensor]]
    ) -> None:
        self.nbytes = math.prod(shape) * dtype.itemsize
        self._dtype, self._shape, self._pieces = dtype, shape, pieces
        self.is_rounded = any(piece.storage.is_rounded for _, piece in pieces)

    def widened(self, dtype: DType, to: DType, widen: Widen) -> Storage:
        pieces = [
            (origin, dataclasses.replace(piece, dtype=to, storage=widen(piece.storage)))
            for origin, piece in self._pieces
        ]
        return _Boxes(to, self._shape, pieces)

    @property
    def sources(self) -> Sequence[Storage]:
        return [piece.storage for _, piece in self._pieces]

    def read(self, start: int, size: int) -> Bytes:
        from ckpttool._tensor import strides  # imports numpy

        return strides.read_rows(self._dtype, self._shape, self._pieces, start, size)
