"""The weight that weight norm, spectral norm or pruning computes, and weight norm's parts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool._tensor.computed import Compute, Computed, elementwise, quietly
from ckpttool._tensor.lazy import LazyTensor, Shape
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
        need_floats(*inputs)
        if self.kind == "weight-norm":
            return [_weight_normed(inputs, keys[0])]
        return [_spectral_normed(inputs, self.dim, keys[0])]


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


def _spectral_normed(inputs: Sequence[LazyTensor], dim: int | None, key: str) -> LazyTensor:
    stored, left, right = inputs
    shape = stored.shape
    dims = [axis for axis, size in enumerate(shape) if left.shape == (size,)]
    if dim is not None:
        dims = [axis for axis in dims if axis == axis_of(dim, len(shape))]
    if not dims or left.numel * right.numel != stored.numel:
        raise Unsuited(f"the shapes {shapes_text(inputs)} are not those of spectral norm")

    def weight(blocks: Iterator[Any]) -> Any:
        whole, u, v = next(blocks).reshape(shape), next(blocks)[0], next(blocks)[0]
        matrices = [whole.swapaxes(0, axis) for axis in dims[:2] if axis < 2] or [
            whole.transpose(dims[0], *(axis for axis in range(len(shape)) if axis != dims[0]))
        ]
        first, *others = (matrix.reshape(len(u), -1) for matrix in matrices)
        # A transposed convolution uses dim 1. With as many inputs as outputs only the vectors
        # show that, as they are singular vectors of the matrix that was used.
        if others and _alignment(others[0], u, v) > max(0.7, _alignment(first, u, v)):
            first = others[0]
        return whole / (u @ (first @ v))

    return _computed(inputs, weight, shape, 1, key)


def _alignment(matrix: Any, u: Any, v: Any) -> float:
    """1 for a pair of singular vectors, and near 0 by chance."""
    forward, back = matrix @ v, u @ matrix
    return float(abs(u @ forward) / max(forward @ forward, back @ back) ** 0.5)
