"""Giving a tensor another size for transfer learning, which changes what the model computes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool._base import limits
from ckpttool._base.text import shape_text
from ckpttool._tensor.computed import Computed
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.reshaping import joined, narrowed
from ckpttool._tensor.storage import BLOCK, Bytes, Storage, spans
from ckpttool._tensor.views import packed
from ckpttool._weights.transforms.base import Transform, Unsuited, need_floats

RESIZE_KINDS = ("rows", "channels")


@dataclass(frozen=True)
class Resize(Transform):
    """Change the number of an embedding's `rows`, or of a convolution's input `channels`.

    New rows are the mean of the old ones. One channel is the sum of the old ones; any other number
    repeats them in turn, scaled so that the outputs keep their size.
    """

    verb, reason = "resize", "resized"

    kind: str
    size: int

    def make(self, inputs: Sequence[LazyTensor], keys: Sequence[str]) -> list[LazyTensor]:
        (tensor,) = inputs
        need_floats(tensor)
        dim = RESIZE_KINDS.index(self.kind)
        if len(tensor.shape) <= dim:
            raise Unsuited(f"the shape {shape_text(tensor.shape)} has no {self.kind}")
        old = tensor.shape[dim]
        shape = (*tensor.shape[:dim], self.size, *tensor.shape[dim + 1 :])
        if dim == 0 and self.size <= old:
            return [narrowed(tensor, 0, 0, self.size)]
        if dim == 0:
            added = self.size - old
            rows = LazyTensor.dense(tensor.dtype, (added, *shape[1:]), _MeanRows(tensor, added))
            return [joined([tensor, rows], 0)]

        def channels(blocks: Iterator[Any]) -> Any:
            kernels = next(blocks).reshape(-1, old, math.prod(shape[2:]))
            if self.size == 1:
                return kernels.sum(1)
            return kernels.take(range(self.size), 1, mode="wrap") * (old / self.size)

        _check_in_memory(math.prod(shape[1:]))
        storage = Computed(
            inputs, channels, dtype=tensor.dtype, shape=shape, rows=shape[0], key=keys[0]
        )
        return [LazyTensor.dense(tensor.dtype, shape, storage)]


class _MeanRows(Storage):
    """Some copies of the mean of a tensor's rows, which is found a block at a time."""

    __slots__ = ("_row", "_source", "_tensor")

    def __init__(self, tensor: LazyTensor, count: int) -> None:
        self.nbytes = tensor.nbytes // tensor.shape[0] * count
        self._tensor, self._source, self._row = tensor, packed(tensor), b""

    @property
    def sources(self) -> Sequence[Storage]:
        return (self._source,)

    def read(self, start: int, size: int) -> Bytes:
        row = self._row = self._row or self._mean()
        return (row * (size // len(row) + 2))[start % len(row) :][:size]

    def _mean(self) -> bytes:
        import numpy as np

        from ckpttool._tensor.blocks import numbers

        dtype, rows = self._tensor.dtype, self._tensor.shape[0]
        width, total = self._source.nbytes // rows, np.zeros(self._tensor.numel // rows)
        with np.errstate(all="ignore"):
            for span in spans(self._source.nbytes, width * max(1, BLOCK // width)):
                block = numbers.values(self._source.read(*span), dtype)
                total += block.reshape(-1, len(total)).sum(0, np.float64)
        return bytes(numbers.rounded(total / rows, dtype))


@dataclass(frozen=True)
class Resample(Transform):
    """Bring position embeddings, [..., tokens, width], from one `grid` to another of this `size`.

    It is bicubic and antialiased, as in timm. The tokens before the grid stay as they are.
    """

    verb, reason = "resample", "resized"

    grid: tuple[int, ...]
    size: tuple[int, ...]

    def make(self, inputs: Sequence[LazyTensor], keys: Sequence[str]) -> list[LazyTensor]:
        (tensor,) = inputs
        need_floats(tensor)
        if len(self.grid) != 2 or len(self.size) != 2:
            raise Unsuited("grid and size are each [height, width]")
        if len(tensor.shape) < 2 or (prefix := tensor.shape[-2] - math.prod(self.grid)) < 0:
            raise Unsuited(f"{shape_text(tensor.shape)} has too few tokens for that grid")
        *_, tokens, width = tensor.shape
        shape = (*tensor.shape[:-2], prefix + math.prod(self.size), width)
        height, across = map(max, self.grid, self.size)
        _check_in_memory(tensor.numel // tokens * height * across + max(height, across) ** 2)

        def resampled(blocks: Iterator[Any]) -> Any:
            import numpy as np

            old = next(blocks).reshape(-1, tokens, width)
            down, along = map(_bicubic, self.grid, self.size)
            rows = down @ old[:, prefix:].reshape(len(old), self.grid[0], -1)
            grid = along @ rows.reshape(-1, self.grid[1], width)
            return np.concatenate([old[:, :prefix], grid.reshape(len(old), -1, width)], 1)

        storage = Computed(inputs, resampled, dtype=tensor.dtype, shape=shape, rows=1, key=keys[0])
        return [LazyTensor.dense(tensor.dtype, shape, storage)]


def _bicubic(old: int, new: int) -> Any:
    """The [new, old] matrix of Keys' kernel with a = -0.5, widened when shrinking."""
    import numpy as np

    scale = old / new
    x = abs(np.arange(old) + 0.5 - (np.arange(new)[:, None] + 0.5) * scale) / max(scale, 1)
    near, far = 1.5 * x**3 - 2.5 * x**2 + 1, -0.5 * x**3 + 2.5 * x**2 - 4 * x + 2
    weights = np.where(x < 1, near, np.where(x < 2, far, 0))
    return weights / weights.sum(1, keepdims=True)


def _check_in_memory(elements: int) -> None:
    if 8 * elements > limits.EXPANSION_BYTES:
        raise Unsuited("the new size is past the limit on what a step may compute at once")
