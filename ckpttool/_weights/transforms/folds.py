"""The weight that weight norm, spectral norm or pruning computes, and weight norm's parts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool._tensor.computed import Compute, Computed, elementwise, quietly
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._weights.transforms import spectral
from ckpttool._weights.transforms.base import (
    Transform,
    Unsuited,
    axis_of,
    need_floats,
    shapes_text,
)


@dataclass(frozen=True)
class Fold(Transform):
    """The plain weight, as the layer uses it in eval mode. Inputs are in their scheme's order."""

    verb, reason = "fold", "folded"

    kind: str
    dim: int | None = None  # spectral norm's, for where shapes and values cannot tell

    def make(self, inputs: Sequence[LazyTensor], keys: Sequence[str]) -> list[LazyTensor]:
        if self.kind == "pruning":
            return [_pruned(inputs, keys[0])]
        if self.kind == "weight-norm":
            return [_weight_normed(inputs, keys[0])]
        return [spectral.normalized(inputs, self.dim, keys[0])]


@dataclass(frozen=True)
class WeightNorm(Transform):
    """A plain weight becomes its length `g` and its direction `v`. `dim` is torch's: -1 is all."""

    verb, reason = "weight_norm", "split"

    dim: int = 0

    def make(self, inputs: Sequence[LazyTensor], keys: Sequence[str]) -> list[LazyTensor]:
        need_floats(*inputs)
        shape = inputs[0].shape
        dim = None if self.dim == -1 else axis_of(self.dim, len(shape))
        lengths = tuple(size if axis == dim else 1 for axis, size in enumerate(shape))

        def length(blocks: Iterator[Any]) -> Any:
            return _norms(next(blocks), shape, dim)[1]

        def direction(blocks: Iterator[Any]) -> Any:
            weight, norms = _norms(next(blocks), shape, dim)
            return weight + (norms == 0)  # torch divides by the norm, so zeros need a direction

        rows = shape[0] if dim == 0 else 1
        return [
            _computed(inputs, length, () if dim is None else lengths, rows, keys[0]),
            _computed(inputs, direction, shape, rows, keys[1]),
        ]


def weight_norm_dim(lengths: Shape, shape: Shape) -> int | None:
    """The `dim` with which weight norm gives these shapes to g and v: -1 for all, None for none."""
    if not lengths:
        return -1
    for dim in range(len(shape)):
        if lengths == tuple(size if axis == dim else 1 for axis, size in enumerate(shape)):
            return dim
    return None


def _computed(
    inputs: Sequence[LazyTensor], compute: Compute, shape: Shape, rows: int, key: str
) -> LazyTensor:
    dtype = inputs[0].dtype
    storage = Computed(inputs, quietly(compute), dtype=dtype, shape=shape, rows=rows, key=key)
    return LazyTensor.dense(dtype, shape, storage)


def _norms(block: Any, shape: Shape, dim: int | None) -> tuple[Any, Any]:
    """The block, and its norm for each index of `dim`, in shapes that broadcast."""
    if dim:
        block = block.reshape(shape)
    others = tuple(axis for axis in range(block.ndim) if axis != dim)
    # Only along a row does numpy add pairwise, which keeps float32 accurate.
    squares = (block * block).sum(others, "float64" if dim else None, keepdims=True)
    return block, squares**0.5


def _weight_normed(inputs: Sequence[LazyTensor], key: str) -> LazyTensor:
    need_floats(*inputs)
    g, v = inputs
    if (found := weight_norm_dim(g.shape, v.shape)) is None:
        raise Unsuited(f"the shapes {shapes_text(inputs)} are not those of weight norm")
    dim = None if found == -1 else found

    def weight(blocks: Iterator[Any]) -> Any:
        direction, norms = _norms(next(blocks), v.shape, dim)
        return direction * (next(blocks).reshape(norms.shape) / norms)

    return _computed([v, g], weight, v.shape, v.shape[0] if dim == 0 else 1, key)


def _pruned(inputs: Sequence[LazyTensor], key: str) -> LazyTensor:
    weight, mask = inputs
    need_floats(weight)
    if weight.shape != mask.shape or mask.dtype.kind not in ("float", "int", "bool"):
        raise Unsuited(f"a {mask.dtype.name} mask with shapes {shapes_text(inputs)} is no pruning")
    product = quietly(lambda blocks: next(blocks) * next(blocks))
    return elementwise(inputs, product, weight.dtype, key)
