"""Gathering strided elements with numpy, in memory that does not grow with the tensor."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpttool._base.limits import MIB
from ckpttool._tensor.dtypes import DType
from ckpttool._tensor.lazy import LazyTensor, Shape, extent, row_major

Piece = tuple[Shape, LazyTensor]  # a tensor, and the index of its first element in a larger one

_LARGEST_READ = 2 * MIB
_CHEAP_GAP = 2 << 10  # reading this much to skip it costs less than one more call
_TILE = 8 * MIB


def read_rows(
    dtype: DType, shape: Shape, pieces: Sequence[Piece], start: int, size: int
) -> memoryview:
    """`size` bytes from `start`, in row-major order, of a tensor that `pieces` cover."""
    out = np.empty(size // dtype.itemsize, _element(dtype))
    first, done = start // dtype.itemsize, 0
    for corner, sizes in _boxes(shape, first, first + len(out)):
        box = out[done : done + math.prod(sizes)].reshape(sizes)
        done += box.size
        for origin, piece in pieces:
            _fill(box, corner, origin, piece)
    return out.view(np.uint8).data


def tiles(tensor: LazyTensor) -> Iterator[Iterator[tuple[int, memoryview]]]:
    """The whole tensor, a tile at a time. Each tile is (row-major position, bytes) runs."""
    shape, width = tensor.shape, tensor.dtype.itemsize
    tile, places = _tile_shape(tensor), row_major(shape)
    starts = (range(0, size, step) for size, step in zip(shape, tile, strict=True))
    for corner in itertools.product(*starts):
        sizes = [min(step, size - at) for size, step, at in zip(shape, tile, corner, strict=True)]
        box = np.empty(sizes, _element(tensor.dtype))
        _fill(box, corner, (0,) * len(shape), tensor)
        # A run ends at the last axis that the tile cuts.
        cut = max((axis for axis, size in enumerate(sizes) if size < shape[axis]), default=0)
        first = sum(at * place for at, place in zip(corner, places, strict=True))
        positions = run_starts(first, sizes[:cut], places[:cut]) * width
        rows = box.reshape(len(positions), -1).view(np.uint8)
        yield zip(positions.tolist(), (row.data for row in rows), strict=True)


def run_starts(first: int, shape: Sequence[int], stride: Sequence[int]) -> NDArray[np.int64]:
    """The storage offset of every index of a view, in row-major order."""
    starts = np.array([first], np.int64)
    for size, step in zip(shape, stride, strict=True):
        starts = (starts[:, None] + np.arange(size, dtype=np.int64) * step).reshape(-1)
    return starts


def _tile_shape(tensor: LazyTensor) -> list[int]:
    """A box with long runs both in the storage and in row-major order: they grow in turn."""
    shape, tile = tensor.shape, [1] * len(tensor.shape)
    as_written = list(reversed(range(len(shape))))
    as_stored = sorted(as_written, key=lambda axis: tensor.stride[axis] or math.inf)
    for order in itertools.cycle((as_stored, as_written)):
        axis = next((axis for axis in order if tile[axis] < shape[axis]), None)
        if axis is None or 2 * math.prod(tile) * tensor.dtype.itemsize > _TILE:
            break
        tile[axis] = min(2 * tile[axis], shape[axis])
    return tile


def _element(dtype: DType) -> np.dtype[Any]:
    """Any type of the right size will do, as elements are only moved."""
    return np.dtype(f"u{dtype.itemsize}" if dtype.itemsize <= 8 else f"V{dtype.itemsize}")


def _boxes(shape: Shape, first: int, end: int) -> Iterator[tuple[Shape, Shape]]:
    """Cut a run of row-major elements into a few (corner, sizes) boxes."""
    if first >= end:
        return
    if not shape:
        yield (), ()
        return
    inner = shape[1:]
    row = math.prod(inner)
    while first < end:
        index, within = divmod(first, row)
        rows = 0 if within else (end - first) // row
        if rows:
            yield (index, *[0] * len(inner)), (rows, *inner)
            first += rows * row
        else:
            stop = min(row, within + end - first)
            for corner, sizes in _boxes(inner, within, stop):
                yield (index, *corner), (1, *sizes)
            first += stop - within


def _fill(box: NDArray[Any], corner: Shape, origin: Shape, piece: LazyTensor) -> None:
    """Copy into `box` the part of it that `piece` covers."""
    window: list[Any] = []
    offset = piece.offset
    for axis, step in enumerate(piece.stride):
        low = max(corner[axis], origin[axis])
        high = min(corner[axis] + box.shape[axis], origin[axis] + piece.shape[axis])
        if low >= high:
            return
        window.append(slice(low - corner[axis], high - corner[axis]))
        offset += (low - origin[axis]) * step
    out = box[(*window, ...)]
    # Axes of one element have no bearing, and the rest go in storage order.
    axes = [axis for axis in range(out.ndim) if out.shape[axis] > 1]
    steps = [piece.stride[axis] for axis in axes]
    order = sorted(range(len(axes)), key=lambda axis: -steps[axis])
    _gather(out.squeeze().transpose(order), piece, offset, [steps[axis] for axis in order])


def _gather(out: NDArray[Any], piece: LazyTensor, offset: int, steps: list[int]) -> None:
    width, read = out.itemsize, piece.storage.read
    span = extent(out.shape, steps) * width
    strides = [step * width for step in steps]
    row_span = extent(out.shape[1:], steps[1:]) * width
    rows_are_close = out.ndim == 0 or strides[0] - row_span <= _CHEAP_GAP
    if span <= _LARGEST_READ and rows_are_close:
        out[...] = np.ndarray(out.shape, out.dtype, read(offset * width, span), 0, strides)
    elif row_span > _LARGEST_READ:
        for index in range(len(out)):
            _gather(out[index, ...], piece, offset + index * steps[0], steps[1:])
    elif rows_are_close:
        rows = max(1, (_LARGEST_READ - row_span) // strides[0])
        for index in range(0, len(out), rows):
            part = out[index : index + rows]
            _gather(part, piece, offset + index * steps[0], steps)
    else:  # rows far apart: one read each, joined so that numpy copies them in one go
        rows = _LARGEST_READ // row_span
        for index in range(0, len(out), rows):
            part, first = out[index : index + rows], (offset + index * steps[0]) * width
            data = b"".join([read(first + row * strides[0], row_span) for row in range(len(part))])
            part[...] = np.ndarray(part.shape, out.dtype, data, 0, [row_span, *strides[1:]])
