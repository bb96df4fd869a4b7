"""Giving a tensor another size for transfer learning, which changes what the model computes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool._base import limits
from ckpttool._base.text import shape_text
from ckpttool._tensor.assembled import joined, narrowed
from ckpttool._tensor.computed import cast, unrounded
from ckpttool._tensor.dtypes import FLOAT64
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._weights.recipes.fields import Fields
from ckpttool._weights.steps.base import Unsuited
from ckpttool._weights.transforms.base import (
    ColumnSums,
    TaskFinder,
    Transform,
    computed,
    each_key,
    need_floats,
)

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
            means = ColumnSums(unrounded(tensor), lambda x: x, lambda total: total / old, added)
            rows = LazyTensor.dense(FLOAT64, (added, *shape[1:]), means)
            return [joined([tensor, cast(rows, tensor.dtype, keys[0])], 0)]

        def channels(blocks: Iterator[Any]) -> Any:
            kernels = next(blocks).reshape(-1, old, math.prod(shape[2:]))
            if self.size == 1:
                return kernels.sum(1)
            return kernels.take(range(self.size), 1, mode="wrap") * (old / self.size)

        _check_in_memory(math.prod(shape[1:]))
        return [computed(inputs, channels, shape, keys[0], rows=shape[0])]

    @classmethod
    def read(cls, fields: Fields) -> tuple[Transform, TaskFinder]:
        return cls(fields.choice("kind", RESIZE_KINDS), fields.size("size")), each_key(fields)


@dataclass(frozen=True)
class Resample(Transform):
    """Bring position embeddings, [..., tokens, width], from one `grid` to another of this `size`.

    It is cubic and antialiased, as in timm. The tokens before the grid stay as they are.

    The `kind` "window" is for a table of relative positions, [..., offsets, heads]. Then `grid` and
    `size` are windows, the rows after the offsets stay, and as in Swin there is no antialiasing.
    """

    verb, reason = "resample", "resized"

    grid: tuple[int, ...]
    size: tuple[int, ...]
    kind: str | None = None

    @property
    def rows(self) -> list[Shape]:
        """The grids that the tensor's rows form, before and after."""
        return [offsets_in(one) if self.kind else one for one in (self.grid, self.size)]

    def make(self, inputs: Sequence[LazyTensor], keys: Sequence[str]) -> list[LazyTensor]:
        (tensor,) = inputs
        need_floats(tensor)
        if not len(self.grid) == len(self.size) <= 3:
            raise Unsuited("grid and size need as many axes each, and three at most")
        old, new = self.rows
        if len(tensor.shape) < 2 or (kept := tensor.shape[-2] - math.prod(old)) < 0:
            raise Unsuited(f"{shape_text(tensor.shape)} has too few tokens for that grid")
        *_, tokens, width = tensor.shape
        shape = (*tensor.shape[:-2], kept + math.prod(new), width)
        most = list(map(max, old, new))
        _check_in_memory(tensor.numel // tokens * math.prod(most) + max(most) ** 2)
        start = 0 if self.kind else kept

        def resampled(blocks: Iterator[Any]) -> Any:
            import numpy as np

            rows = next(blocks).reshape(-1, tokens, width)
            before, grid, after = np.split(rows, [start, start + tokens - kept], 1)
            for axis, matrix in enumerate(map(_plain if self.kind else _antialiased, old, new)):
                grid = matrix @ grid.reshape(-1, old[axis], math.prod(old[axis + 1 :]) * width)
            return np.concatenate([before, grid.reshape(len(rows), -1, width), after], 1)

        return [computed(inputs, resampled, shape, keys[0])]

    @classmethod
    def read(cls, fields: Fields) -> tuple[Transform, TaskFinder]:
        kind = fields.choice("kind", ("window",)) if fields.has("kind") else None
        return cls(fields.sizes("grid"), fields.sizes("size"), kind), each_key(fields)


def offsets_in(window: Shape) -> Shape:
    """Return, for each axis, how many offsets there are between two places in the window."""
    return tuple(2 * size - 1 for size in window)


def _antialiased(old: int, new: int) -> Any:
    """Return the [new, old] matrix of torch's bicubic resampling with antialiasing."""
    import numpy as np

    scale = old / new
    distances = np.arange(old) + 0.5 - (np.arange(new)[:, None] + 0.5) * scale
    weights = _cubic(distances / max(scale, 1), -0.5)
    return weights / weights.sum(1, keepdims=True)


def _plain(old: int, new: int) -> Any:
    """Return that matrix without antialiasing, which has a sharper kernel and repeats the edges."""
    import numpy as np

    places = np.arange(-2, old + 2)
    weights = _cubic(places + 0.5 - (np.arange(new)[:, None] + 0.5) * old / new, -0.75)
    return weights @ np.eye(old)[places.clip(0, old - 1)]


def _cubic(distances: Any, a: float) -> Any:
    """Evaluate the cubic convolution kernel of Keys (1981) at these distances."""
    x = abs(distances)
    near, far = (a + 2) * x**3 - (a + 3) * x**2 + 1, a * (x**3 - 5 * x**2 + 8 * x - 4)
    return near * (x < 1) + far * ((x >= 1) & (x < 2))


def _check_in_memory(elements: int) -> None:
    if 8 * elements > limits.EXPANSION_BYTES:
        raise Unsuited("the new size is past the limit on what a step may compute at once")
