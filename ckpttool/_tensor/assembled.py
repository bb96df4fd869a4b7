"""Tensors and storages that are put together from others: pieces, chains, joins and cuts."""

import abc
import bisect
import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate

from ckpttool._tensor.dtypes import DType
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._tensor.storage import Bytes, Run, Storage, Widen, verify_shared
from ckpttool._tensor.views import Slice, packed


class _Runs(Storage):
    __slots__ = ("_sources",)

    _sources: Sequence[Storage]

    @abc.abstractmethod
    def runs(self, start: int, size: int) -> Iterator[Run]:
        """Exactly where these bytes lie."""

    @property
    def sources(self) -> Sequence[Storage]:
        return self._sources

    def read(self, start: int, size: int) -> Bytes:
        parts = [source.read(at, length) for source, at, length in self.runs(start, size)]
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def read_into(self, start: int, buffer: memoryview) -> None:
        for source, at, length in self.runs(start, len(buffer)):
            source.read_into(at, buffer[:length])
            buffer = buffer[length:]


class Chain(_Runs):
    """All of each storage, one after another."""

    __slots__ = ("_starts", "is_rounded")

    def __init__(self, sources: Sequence[Storage]) -> None:
        self._sources = sources
        self._starts = list(accumulate((source.nbytes for source in sources), initial=0))
        self.nbytes = self._starts[-1]
        self.is_rounded = any(source.is_rounded for source in sources)

    def widened(self, dtype: DType, to: DType, widen: Widen) -> Storage:
        return Chain(list(map(widen, self._sources)))

    def runs(self, start: int, size: int) -> Iterator[Run]:
        end = start + size
        while start < end:
            number = bisect.bisect(self._starts, start) - 1
            stop = min(end, self._starts[number + 1])
            yield self._sources[number], start - self._starts[number], stop - start
            start = stop

    def part(self, start: int, size: int) -> Storage:
        """Some of these bytes, as a storage that reads and checks only those that hold them."""
        return Chain([Slice(*run) for run in self.runs(start, size)])


class Stripes(_Runs):
    """`width` bytes from `start` in each storage, one after another, cut off at `nbytes`."""

    __slots__ = ("_start", "_width")

    def __init__(self, sources: Sequence[Storage], start: int, width: int, nbytes: int) -> None:
        self._sources, self._start, self._width, self.nbytes = sources, start, width, nbytes

    def runs(self, start: int, size: int) -> Iterator[Run]:
        while size:
            number, within = divmod(start, self._width)
            length = min(size, self._width - within)
            yield self._sources[number], self._start + within, length
            start, size = start + length, size - length

    def verify(self) -> None:
        for source in self._sources:
            verify_shared(source)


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


# Joining, cutting and permuting lazy tensors. Each result has a storage of its own.


def reshaped(tensor: LazyTensor, shape: Shape) -> LazyTensor:
    """The same elements, in row-major order, under another shape."""
    return LazyTensor.dense(tensor.dtype, shape, packed(tensor))


def joined(parts: Sequence[LazyTensor], dim: int) -> LazyTensor:
    """As `torch.cat`. The parts must agree in dtype, and in every other dimension."""
    first, pieces, size = parts[0], [], 0
    for part in parts:
        if part.numel:
            pieces.append((_with(tuple(0 for _ in first.shape), dim, size), part))
        size += part.shape[dim]
    shape = _with(first.shape, dim, size)
    return assembled(first.dtype, shape, pieces)


def narrowed(tensor: LazyTensor, dim: int, start: int, size: int) -> LazyTensor:
    """As `torch.narrow`."""
    shape, offset = _with(tensor.shape, dim, size), tensor.offset + start * tensor.stride[dim]
    return reshaped(dataclasses.replace(tensor, shape=shape, offset=offset), shape)


def permuted(tensor: LazyTensor, factors: Sequence[Shape], order: Sequence[int]) -> LazyTensor:
    """A view in which each axis is split into its `factors`, and these are put in this `order`."""
    axes = [
        (size, step * math.prod(sizes[place + 1 :]))
        for sizes, step in zip(factors, tensor.stride, strict=True)
        for place, size in enumerate(sizes)
    ]
    shape, stride = (tuple(axes[axis][field] for axis in order) for field in (0, 1))
    return dataclasses.replace(tensor, shape=shape, stride=stride)


def _with(shape: Shape, dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])
