"""Joining, cutting and permuting lazy tensors. Each result has a storage of its own."""

import dataclasses
import math
from collections.abc import Sequence

from ckpttool._tensor.assembled import assembled
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._tensor.views import packed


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
