"""Leaving out the bytes of a shared storage that no kept tensor uses.

A view of a flat buffer would otherwise take the whole buffer along, excluded values and all.
"""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ckpttool._tensor.lazy import LazyTensor, extent, row_major
from ckpttool._tensor.storage import Bytes, Derived, MemoryStorage, Storage
from ckpttool._tensor.views import Slice, in_storage_order, packed

# Finding whether strided views interleave or overlap takes memory for each of their runs.
_MOST_RUNS = 1 << 20


class Trimming:
    """Gives each of some tensors a storage with only the bytes that they use.

    Tied tensors stay tied, views that overlap stay views of one storage, and a storage that is
    used in full stays as it is.
    """

    def __init__(self, tensors: Iterable[LazyTensor]) -> None:
        tensors = list(tensors)
        whole = {t.storage for t in tensors if t.nbytes == t.storage.nbytes and t.is_contiguous}
        views: dict[Storage, dict[Hashable, LazyTensor]] = {}
        for tensor in tensors:
            if tensor.storage not in whole:
                views.setdefault(tensor.storage, {})[_view(tensor)] = tensor
        self._new: dict[Hashable, LazyTensor] = {}
        for storage, distinct in views.items():
            for old, new in _trimmed(storage, list(distinct.values())):
                self._new[_view(old)] = new

    def __bool__(self) -> bool:
        return bool(self._new)

    def __call__(self, tensor: LazyTensor) -> LazyTensor:
        new = self._new.get(_view(tensor)) if self._new else None
        if new is None:
            return tensor
        return dataclasses.replace(
            tensor, storage=new.storage, offset=new.offset, stride=new.stride
        )


def _view(tensor: LazyTensor) -> Hashable:
    return id(tensor.storage), tensor.dtype.name, tensor.offset, tensor.shape, tensor.stride


def _trimmed(
    storage: Storage, views: Sequence[LazyTensor]
) -> Iterator[tuple[LazyTensor, LazyTensor]]:
    """(old, new) for each view that changes."""
    for view in views:
        if not view.numel and storage.nbytes:
            yield view, dataclasses.replace(view, storage=MemoryStorage(b""), offset=0)
    for start, end, group in _groups([view for view in views if view.numel]):
        runs = _runs(group)
        if runs and runs.has_gaps and (len(group) == 1 or not runs.overlap):
            yield from ((view, _without_gaps(view)) for view in group)
            continue
        start -= start % max(view.dtype.itemsize for view in group)
        part = storage if end - start == storage.nbytes else Slice(storage, start, end - start)
        if runs and runs.has_gaps:
            part = _Masked(part, runs.starts - start, runs.ends - start)
        if part is not storage:
            for view in group:
                offset = view.offset - start // view.dtype.itemsize
                yield view, dataclasses.replace(view, storage=part, offset=offset)


def _span(view: LazyTensor) -> tuple[int, int]:
    size = view.dtype.itemsize
    return view.offset * size, (view.offset + extent(view.shape, view.stride)) * size


def _groups(views: Sequence[LazyTensor]) -> list[tuple[int, int, list[LazyTensor]]]:
    """The views whose spans of bytes overlap or touch, with the start and end of each group."""
    groups: list[tuple[int, int, list[LazyTensor]]] = []
    for view in sorted(views, key=_span):
        start, end = _span(view)
        if groups and start <= groups[-1][1]:
            groups[-1][2].append(view)
            groups[-1] = groups[-1][0], max(end, groups[-1][1]), groups[-1][2]
        else:
            groups.append((start, end, [view]))
    return groups


def _distinct_elements(view: LazyTensor) -> LazyTensor:
    """The view without the repeats that `expand` makes."""
    shape = tuple(size if step else 1 for size, step in zip(view.shape, view.stride, strict=True))
    return dataclasses.replace(view, shape=shape)


def _layout(view: LazyTensor) -> tuple[int, list[int], list[int]]:
    """The length of the view's unbroken runs, and the shape and stride in which they repeat."""
    length = 1
    shape: list[int] = []
    stride: list[int] = []
    for step, size in sorted(zip(view.stride, view.shape, strict=True)):
        if step <= length and not shape:
            length += (size - 1) * step
        elif size > 1:
            shape.append(size)
            stride.append(step)
    return length, shape, stride


class _Runs(NamedTuple):
    """The bytes that a group of views uses, as numpy arrays in order."""

    starts: Any
    ends: Any  # of everything that starts no later
    overlap: bool
    has_gaps: bool


def _runs(group: Sequence[LazyTensor]) -> _Runs | None:
    """The runs of bytes that a group uses. None if it has no gaps, or too many runs to tell."""
    layouts = [_layout(view) for view in group]
    count = sum(math.prod(shape) for _, shape, _ in layouts)
    if count == len(group):
        return None
    if len(group) == 1:  # packing it is a gain unless it overlaps itself
        (view,) = group
        is_gain = _distinct_elements(view).numel < extent(view.shape, view.stride)
        return _Runs(None, None, False, True) if is_gain else None
    if count > _MOST_RUNS:
        return None
    import numpy as np

    from ckpttool._tensor.strides import run_starts

    starts, ends = [], []
    for view, (length, shape, stride) in zip(group, layouts, strict=True):
        starts.append(run_starts(view.offset, shape, stride) * view.dtype.itemsize)
        ends.append(starts[-1] + length * view.dtype.itemsize)
    first, last = np.concatenate(starts), np.concatenate(ends)
    order = np.argsort(first)
    first, last = first[order], np.maximum.accumulate(last[order])
    steps = first[1:] - last[:-1]
    return _Runs(first, last, bool((steps < 0).any()), bool((steps > 0).any()))


def _without_gaps(view: LazyTensor) -> LazyTensor:
    """The same elements in a storage of their own, with the axes in the same order in memory."""
    distinct = _distinct_elements(view)
    axes = sorted(range(len(view.shape)), key=lambda axis: -view.stride[axis])
    steps = dict(zip(axes, row_major(tuple(distinct.shape[axis] for axis in axes)), strict=True))
    stride = tuple(steps[axis] if step else 0 for axis, step in enumerate(view.stride))
    storage = packed(in_storage_order(distinct)[0])
    return dataclasses.replace(view, storage=storage, offset=0, stride=stride)


class _Masked(Derived):
    """A storage with zeros outside some runs, for views that overlap and also leave gaps."""

    __slots__ = ("_ends", "_starts")

    def __init__(self, source: Storage, starts: Any, ends: Any) -> None:
        super().__init__(source)
        is_gap = starts[1:] > ends[:-1]
        self._starts, self._ends = ends[:-1][is_gap], starts[1:][is_gap]  # of the gaps

    def read(self, start: int, size: int) -> Bytes:
        data = bytearray(self._source.read(start, size))
        here = slice(self._ends.searchsorted(start), self._starts.searchsorted(start + size))
        gaps = (
            (edges[here] - start).clip(0, size).tolist() for edges in (self._starts, self._ends)
        )
        for low, high in zip(*gaps, strict=True):
            data[low:high] = bytes(high - low)
        return memoryview(data)
