"""The weight that weight norm, spectral norm or pruning computes, and weight norm's parts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ckpttool._tensor.computed import elementwise, quietly
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._weights.recipes.fields import Fields
from ckpttool._weights.recipes.names import Rule
from ckpttool._weights.steps.base import Unsuited
from ckpttool._weights.transforms.base import (
    Task,
    TaskFinder,
    Transform,
    axis_of,
    computed,
    each_key,
    need_floats,
    shapes_text,
)

# Spectral norm keeps a pair of singular vectors of the weight, `u` and `v`, and divides the weight
# by `u @ W @ v`. Only training updates them. A mean of unit vectors is too short, so in eval mode a
# layer whose vectors were averaged amplifies. Below, `parts` are the stored weight, `u` and `v`.


def normalized(parts: Sequence[LazyTensor], dim: int | None, key: str) -> LazyTensor:
    """Return the weight as the layer uses it in eval mode. Averaged vectors are recomputed."""
    dims = possible_dims(parts, dim)

    def weight(blocks: Iterator[Any]) -> Any:
        whole, u, v = next(blocks).reshape(parts[0].shape), next(blocks)[0], next(blocks)[0]
        matrix = _matrix(whole, dims, u, v)
        if is_averaged(u) or is_averaged(v):
            u, v = _singular_vectors(matrix, u)
        return whole / (u @ (matrix @ v))

    return computed(parts, weight, parts[0].shape, key)


def vectors(parts: Sequence[LazyTensor], key: str) -> list[LazyTensor]:
    """Return the `u` and `v` at which training would arrive for this weight."""
    dims = possible_dims(parts)

    def vector(side: int, blocks: Iterator[Any]) -> Any:
        whole, u, v = next(blocks).reshape(parts[0].shape), next(blocks)[0], next(blocks)[0]
        return _singular_vectors(_matrix(whole, dims, u, v), u)[side]

    return [
        computed(parts, partial(vector, side), old.shape, key, dtype=old.dtype)
        for side, old in enumerate(parts[1:])
    ]


def possible_dims(parts: Sequence[LazyTensor], dim: int | None = None) -> list[int]:
    """Return the values of torch's `dim` that give these shapes. Raises if there is none."""
    need_floats(*parts)
    stored, left, right = parts
    dims = [axis for axis, size in enumerate(stored.shape) if left.shape == (size,)]
    if dim is not None:
        dims = [axis for axis in dims if axis == axis_of(dim, len(stored.shape))]
    if not dims or left.numel * right.numel != stored.numel:
        raise Unsuited(f"the shapes {shapes_text(parts)} are not those of spectral norm")
    return dims


def is_averaged(vector: Any) -> bool:
    """Whether its length is further from 1 than rounding, in any earlier dtype, can explain."""
    import numpy as np

    used = int(np.bitwise_or.reduce(vector.astype(np.float32).view(np.uint32))) | 1 << 16
    last_digit = (used & -used) / 2**23  # at most that of bfloat16
    return bool(abs(np.linalg.norm(vector.astype(np.float64)) - 1) > max(last_digit, 1e-4))


def _matrix(whole: Any, dims: Sequence[int], u: Any, v: Any) -> Any:
    """The weight as the matrix that the vectors belong to.

    A transposed convolution uses dim 1. With as many inputs as outputs only the vectors show that,
    as they are singular vectors of the matrix that was used.
    """
    import numpy as np

    first, *others = (np.moveaxis(whole, axis, 0).reshape(len(u), -1) for axis in dims)
    if not others:
        return first
    best = max(others, key=lambda matrix: _alignment(matrix, u, v))
    usual, other = _alignment(first, u, v), _alignment(best, u, v)
    is_blurred = is_averaged(v) and whole.ndim > 2  # a mean of such vectors aligns less well
    return best if other > max(usual, min(0.7, 2 * usual) if is_blurred else 0.7) else first


def _alignment(matrix: Any, u: Any, v: Any) -> float:
    """Measure how well `u` and `v` suit the matrix: 1 for singular vectors, near 0 by chance."""
    u, v = u / (u @ u) ** 0.5, v / (v @ v) ** 0.5
    forward, back = matrix @ v, u @ matrix
    return float(abs(u @ forward) / max(forward @ forward, back @ back) ** 0.5)


def _singular_vectors(matrix: Any, near: Any) -> tuple[Any, Any]:
    """Return the vectors of the largest singular value, with `u` pointing the way of `near`."""
    import numpy as np

    matrix = matrix.astype(np.float64)
    if not np.isfinite(matrix).all():
        return np.full(len(matrix), np.nan), np.full(matrix.shape[1], np.nan)
    # The Gram matrix of the shorter side is far cheaper to decompose than the weight.
    if len(matrix) <= matrix.shape[1]:
        u = np.linalg.eigh(matrix @ matrix.T)[1][:, -1]
    else:
        u = matrix @ np.linalg.eigh(matrix.T @ matrix)[1][:, -1]
    u = -u if u @ near < 0 else u
    v = u @ matrix
    return u / (np.linalg.norm(u) or 1), v / (np.linalg.norm(v) or 1)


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
        return [normalized(inputs, self.dim, keys[0])]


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
            computed(inputs, length, () if dim is None else lengths, keys[0], rows=rows),
            computed(inputs, direction, shape, keys[1], rows=rows),
        ]

    @classmethod
    def read(cls, fields: Fields) -> tuple[Transform, TaskFinder]:
        if len(names := fields.several("to")) != 2:
            raise Unsuited("`to` has two names: that of the length g, and that of the direction v")
        each, rule = each_key(fields, names), Rule(fields.text("weight_norm"))

        def find(entries: Mapping[str, Any]) -> list[Task]:
            if any(found.get("") for _, found in rule.matches(entries)):
                raise Unsuited(f"{rule.source} is a module; name its weight")
            return each(entries)

        return cls(fields.integer("dim")), find


def weight_norm_dim(lengths: Shape, shape: Shape) -> int | None:
    """Return the `dim` with which weight norm gives g and v these shapes, or None if none does.

    As in torch, -1 means one norm over all dimensions.
    """
    if not lengths:
        return -1
    for dim in range(len(shape)):
        if lengths == tuple(size if axis == dim else 1 for axis, size in enumerate(shape)):
            return dim
    return None


def _norms(block: Any, shape: Shape, dim: int | None) -> tuple[Any, Any]:
    """Return the block and its norm for each index of `dim`, in shapes that broadcast."""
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

    return computed([v, g], weight, v.shape, key, rows=v.shape[0] if dim == 0 else 1)


def _pruned(inputs: Sequence[LazyTensor], key: str) -> LazyTensor:
    weight, mask = inputs
    need_floats(weight)
    if weight.shape != mask.shape or mask.dtype.kind not in ("float", "int", "bool"):
        raise Unsuited(f"a {mask.dtype.name} mask with shapes {shapes_text(inputs)} is no pruning")
    product = quietly(lambda blocks: next(blocks) * next(blocks))
    return elementwise(inputs, product, weight.dtype, key)
