"""Arithmetic on weights: a factor, an offset, sums and products, padding, and another order."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool._base.text import shape_text
from ckpttool._tensor.assembled import joined, narrowed
from ckpttool._tensor.computed import elementwise, quietly
from ckpttool._tensor.dtypes import FLOAT32
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._weights.recipes.fields import Fields
from ckpttool._weights.steps.base import Unsuited
from ckpttool._weights.transforms.base import (
    TaskFinder,
    Transform,
    axis_of,
    computed,
    each_key,
    need_floats,
    shapes_text,
)
from ckpttool._weights.transforms.joins import Joining, zeros

_FEW_RUNS = 16  # that are worth joining piece by piece along an inner dimension


@dataclass(frozen=True)
class Times(Transform):
    """Multiply by a number. float16, with its narrow range, gives float32 for a far one."""

    verb, reason = "scale", "scaled"
    takes_modules = True

    by: float

    def make(self, inputs: Sequence[LazyTensor], keys: Sequence[str]) -> list[LazyTensor]:
        need_floats(*inputs)
        product = quietly(lambda blocks: next(blocks) * self.by)
        dtype, is_far = inputs[0].dtype, self.by and not 1 / 256 <= abs(self.by) <= 256
        dtype = FLOAT32 if is_far and dtype.name == "float16" else dtype
        return [elementwise(inputs, product, dtype, keys[0])]

    @classmethod
    def read(cls, fields: Fields) -> tuple[Transform, TaskFinder]:
        return cls(fields.number("by")), each_key(fields)


@dataclass(frozen=True)
class Plus(Transform):
    """Add a number to every element."""

    verb, reason = "offset", "scaled"

    by: float

    def make(self, inputs: Sequence[LazyTensor], keys: Sequence[str]) -> list[LazyTensor]:
        need_floats(*inputs)
        total = quietly(lambda blocks: next(blocks) + self.by)
        return [elementwise(inputs, total, inputs[0].dtype, keys[0])]

    @classmethod
    def read(cls, fields: Fields) -> tuple[Transform, TaskFinder]:
        return cls(fields.number("by")), each_key(fields)


@dataclass(frozen=True)
class Total(Joining):
    """Add tensors of one shape."""

    verb, reason = "sum", "summed"
    takes_modules = True

    def make(self, inputs: Sequence[LazyTensor], keys: Sequence[str]) -> list[LazyTensor]:
        need_floats(*inputs)
        if len({one.shape for one in inputs}) > 1:
            raise Unsuited(f"the shapes {shapes_text(inputs)} must be equal")
        return [elementwise(inputs, quietly(sum), inputs[0].dtype, keys[0])]


@dataclass(frozen=True)
class Chained(Joining):
    """The one layer that does what two do in turn: `[B, A]` gives `B @ A`, in A's kernel."""

    verb, reason = "product", "summed"

    def make(self, inputs: Sequence[LazyTensor], keys: Sequence[str]) -> list[LazyTensor]:
        need_floats(*inputs)
        later, earlier, *others = inputs
        is_pair = not others and min(len(later.shape), len(earlier.shape)) > 1
        if not is_pair or later.numel != later.shape[0] * earlier.shape[0]:
            raise Unsuited(f"the shapes {shapes_text(inputs)} are not those of B and A")

        def product(blocks: Iterator[Any]) -> Any:
            return next(blocks) @ next(blocks).reshape(earlier.shape[0], -1)

        shape = (later.shape[0], *earlier.shape[1:])
        return [computed([later], product, shape, keys[0], rows=shape[0], shared=[earlier])]


@dataclass(frozen=True)
class Padding(Transform):
    """Put zeros around a tensor: so many `before` and `after` along each dimension."""

    verb, reason = "pad", "padded"

    before: tuple[int, ...]
    after: tuple[int, ...]

    def make(self, inputs: Sequence[LazyTensor], keys: Sequence[str]) -> list[LazyTensor]:
        (tensor,) = inputs
        need_floats(tensor)
        if not len(self.before) == len(self.after) == len(tensor.shape):
            raise Unsuited(f"before and after need a number for each of {shape_text(tensor.shape)}")
        for dim, counts in reversed(list(enumerate(zip(self.before, self.after, strict=True)))):
            shapes = ((*tensor.shape[:dim], count, *tensor.shape[dim + 1 :]) for count in counts)
            first, last = (zeros(tensor.dtype, shape) for shape in shapes)
            if any(counts):
                tensor = joined([one for one in (first, tensor, last) if one.numel], dim)
        return [tensor]

    @classmethod
    def read(cls, fields: Fields) -> tuple[Transform, TaskFinder]:
        return cls(fields.counts("before"), fields.counts("after")), each_key(fields)


@dataclass(frozen=True)
class Reordering(Transform):
    """Put the indices of one dimension in another order, which is given as runs of them."""

    verb, reason = "permute", "rearranged"
    takes_modules = True

    order: tuple[tuple[int, int], ...]  # each run's first index, and the one after its last
    dim: int = 0

    @classmethod
    def by_index(cls, index: Sequence[int], dim: int) -> "Reordering":
        runs: list[tuple[int, int]] = []
        for one in index:
            is_next = runs and runs[-1][1] == one
            runs[len(runs) - bool(is_next) :] = [(runs[-1][0] if is_next else one, one + 1)]
        return cls(tuple(runs), dim)

    @property
    def index(self) -> list[int]:
        return [one for start, end in self.order for one in range(start, end)]

    def make(self, inputs: Sequence[LazyTensor], keys: Sequence[str]) -> list[LazyTensor]:
        (tensor,) = inputs
        dim, ordered = axis_of(self.dim, len(tensor.shape)), sorted(self.order)
        if [start for start, _ in ordered] + [tensor.shape[dim]] != [0] + [x for _, x in ordered]:
            raise Unsuited(f"order must have each of the {tensor.shape[dim]} indices once")
        if dim and len(self.order) > _FEW_RUNS and tensor.dtype.kind == "float":
            shape, index = tensor.shape, self.index

            def gathered(blocks: Iterator[Any]) -> Any:
                return next(blocks).reshape(-1, shape[dim], math.prod(shape[dim + 1 :]))[:, index]

            return [computed(inputs, gathered, shape, keys[0], rows=math.prod(shape[:dim]))]
        parts = [narrowed(tensor, dim, start, end - start) for start, end in self.order]
        return [joined(parts, dim) if parts[1:] else tensor]

    @classmethod
    def read(cls, fields: Fields) -> tuple[Transform, TaskFinder]:
        return cls(fields.runs("order"), fields.integer("dim")), each_key(fields)

    def settings(self) -> dict[str, Any]:
        order = [start if end == start + 1 else [start, end] for start, end in self.order]
        return {"order": order, "dim": self.dim}
