"""Inputs of other shapes, for a mapping that the user's input leaves open.

A square image lets the tables for height and width swap, and a single token lets q and k.
"""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ckpttool._run.inputs.made_up import changed, tensors_of

Sizes = Mapping[tuple[int, int], int]  # a new size for each axis and old size
# From a size, and the count of later axes that have it too: halved, doubled, or a little shorter.
_OTHER_SIZES: tuple[Callable[[int, int], int], ...] = (
    operator.rshift,
    lambda size, later: size * (later + 1),
    operator.sub,
)


def what_is_needed(batch: Any, *, is_idle: bool) -> str | None:
    """Describe an input that would settle what this one cannot. None if this one is general."""
    if is_idle:
        return "an input with more than one position"
    if _equal_axes(batch):
        return "an input whose axes all have other lengths, such as an image that is not square"
    tensors = tensors_of(batch)
    has_twins = any(
        a.shape == b.shape and torch.equal(a.double(), b.double())
        for n, a in enumerate(tensors)
        for b in tensors[:n]
    )
    if has_twins or any(bool((one == one.flatten()[0]).all()) for one in tensors):
        return "an input in which no tensor is constant or equal to another"
    return None


def reshaped(batch: Any, *, first_axis: int = 0) -> Iterator[Any]:
    """Yield the batch in other shapes: equal axes made unequal, then axes of length 1 repeated.

    A few plain rows become many, since on one row a ReLU leaves half of the channels at zero.
    """
    if all(one.ndim == 2 and one.is_floating_point() for one in tensors_of(batch)):
        yield from with_more_rows(batch, 32)
    equal = _equal_axes(batch)
    spatial = {(axis, old): later for (axis, old), later in equal.items() if axis > 1}
    for chosen in filter(None, (equal, spatial if spatial != equal else None)):
        if lone := {(axis, 1): 3 + later for (axis, old), later in chosen.items() if old == 1}:
            yield resized(batch, {(max(lone)[0] + 1, 1): 3, **lone})
        for size in _OTHER_SIZES:
            sizes = {(axis, old): size(old, later) for (axis, old), later in chosen.items()}
            if min(sizes.values()) > 1:
                yield resized(batch, sizes)
    axes = {axis for one in tensors_of(batch) for axis, size in enumerate(one.shape) if size == 1}
    for axis in sorted(axes, key=lambda axis: axis or torch.inf):  # the first is mostly the batch
        yield from [resized(batch, {(axis, 1): 3})] * (axis >= first_axis)


def with_more_rows(batch: Any, count: int) -> list[Any]:
    """The batch repeated to so many samples; nothing if it has half as many already."""
    rows = {len(one) for one in tensors_of(batch) if one.ndim}
    is_few = len(rows) == 1 and min(rows) < count / 2
    return [resized(batch, {(0, min(rows)): count})] if is_few else []


def _equal_axes(batch: Any) -> dict[tuple[int, int], int]:
    """Count, for each axis after the batch's, the later axes that have the same size."""
    found = {}
    for tensor in tensors_of(batch):
        for axis, size in list(enumerate(tensor.shape))[1:]:
            if later := tensor.shape[axis + 1 :].count(size):
                found[axis, size] = later
    return found


def resized(batch: Any, sizes: Sizes) -> Any:
    """Cut or repeat the batch's tensors along their axes."""

    def of_new_sizes(tensor: Tensor) -> Tensor:
        for axis, old in enumerate(tensor.shape):
            places = torch.arange(sizes.get((axis, old), old), device=tensor.device)
            tensor = tensor.index_select(axis, places % old)
        return tensor

    return changed(batch, {id(tensor): of_new_sizes(tensor) for tensor in tensors_of(batch)})
