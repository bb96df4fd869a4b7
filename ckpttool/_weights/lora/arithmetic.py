"""The merged tensors, computed a block of rows at a time in float32, and rounded once."""

import threading
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

from ckpttool._tensor.computed import Computed, cast, elementwise, quietly, unrounded
from ckpttool._tensor.dtypes import FLOAT64
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.reshaping import joined, narrowed, permuted, reshaped
from ckpttool._tensor.storage import BLOCK, Bytes, Storage, spans


def _by_rows(
    like: LazyTensor,
    inputs: Sequence[LazyTensor],
    shared: Sequence[LazyTensor],
    work: Any,
    key: str,
) -> LazyTensor:
    storage = Computed(
        inputs, quietly(work), dtype=like.dtype, shape=like.shape, rows=like.shape[0], key=key,
        shared=shared,
    )  # fmt: skip
    return LazyTensor.dense(like.dtype, like.shape, storage)


def _matrix(tensor: LazyTensor, is_transposed: bool) -> LazyTensor:
    shape = tensor.shape[0], prod(tensor.shape[1:])
    flat = reshaped(tensor, shape)
    return permuted(flat, [shape[:1], shape[1:]], (1, 0)) if is_transposed else flat


def with_update(
    weight: LazyTensor,
    down: LazyTensor,
    up: LazyTensor,
    scale: float,
    is_transposed: bool,
    key: str,
) -> LazyTensor:
    """W + scale * (B @ A), or plus its transpose."""
    left, right = (_matrix(t, is_transposed) for t in ((down, up) if is_transposed else (up, down)))

    def updated(blocks: Iterator[Any]) -> Any:
        rows, update = next(blocks), next(blocks) @ next(blocks)
        update *= scale
        if rows.itemsize > update.itemsize:
            return rows + update
        update += rows
        return update

    return _by_rows(weight, [weight, left], [right], updated, key)


def with_magnitude(
    weight: LazyTensor, magnitude: LazyTensor, is_transposed: bool, key: str
) -> LazyTensor:
    """DoRA: each output unit's weights get the length that was learnt for it."""
    wide, magnitude = unrounded(weight), reshaped(magnitude, (magnitude.numel,))

    def by_row(blocks: Iterator[Any]) -> Any:
        rows = next(blocks)
        return rows * (next(blocks) / (rows * rows).sum(1, keepdims=True) ** 0.5)

    def by_column(blocks: Iterator[Any]) -> Any:
        rows = next(blocks)
        return rows * (next(blocks) / next(blocks)).astype(rows.dtype)

    if not is_transposed:
        return _by_rows(weight, [wide, magnitude], [], by_row, key)
    norms = LazyTensor.dense(FLOAT64, magnitude.shape, _ColumnNorms(wide))
    return _by_rows(weight, [wide], [magnitude, norms], by_column, key)


class _ColumnNorms(Storage):
    """The length of each column of a dense matrix, which takes a pass of its own."""

    __slots__ = ("_data", "_lock", "_matrix")

    def __init__(self, matrix: LazyTensor) -> None:
        self.nbytes = matrix.shape[1] * FLOAT64.itemsize
        self._matrix, self._lock, self._data = matrix, threading.Lock(), b""

    @property
    def sources(self) -> Sequence[Storage]:
        return (self._matrix.storage,)

    def read(self, start: int, size: int) -> Bytes:
        import numpy as np

        from ckpttool._tensor.blocks.numbers import values

        matrix = self._matrix
        with self._lock, np.errstate(all="ignore"):
            if not self._data:
                row, squares = matrix.nbytes // matrix.shape[0], np.zeros(matrix.shape[1])
                for span in spans(matrix.nbytes, row * max(1, BLOCK // row)):
                    rows = values(matrix.storage.read(*span), matrix.dtype).reshape(
                        -1, len(squares)
                    )
                    squares += (rows * rows).sum(0, np.float64)
                self._data = np.sqrt(squares).tobytes()
        return self._data[start : start + size]


def with_bias(bias: LazyTensor, update: LazyTensor, scale: float, key: str) -> LazyTensor:
    add = quietly(lambda blocks: next(blocks) + scale * next(blocks))
    return elementwise([bias, update], add, bias.dtype, key)


def with_rows(weight: LazyTensor, rows: Sequence[int], new: LazyTensor, key: str) -> LazyTensor:
    """The weight with each of these rows replaced by the next row of `new`."""
    parts: list[LazyTensor] = []
    new, start = cast(new, weight.dtype, key), 0
    for row, place in sorted({row: place for place, row in enumerate(rows)}.items()):
        parts += narrowed(weight, 0, start, row - start), narrowed(new, 0, place, 1)
        start = row + 1
    return joined([*parts, narrowed(weight, 0, start, weight.shape[0] - start)], 0)
