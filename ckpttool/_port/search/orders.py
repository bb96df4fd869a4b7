"""Channels in another order, where strides cannot say it: finding that order, and applying it."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ckpttool._port.search.regions import View
from ckpttool._port.search.survey import Profile, distances
from ckpttool._tensor.lazy import Shape
from ckpttool._weights.transforms.arithmetic import Reordering


def permutation(old: Profile, new: Profile, limit: float) -> list[int] | None:
    """For each new channel the old one that it is. Runs go on through equal ones, as dead ones.

    None if that leaves live channels open, which this input cannot tell apart.
    """
    if old.shape != new.shape or distances(np.sort(old), np.sort(new)) > limit:
        return None
    by_length, count = np.argsort(old[1], kind="stable"), old.shape[1]
    places = np.searchsorted(old[1][by_length], new[1])
    slack = limit * (abs(new).sum(0) + 0.01 * abs(new).sum(0).mean())
    index, is_free = [-1] * count, np.ones(count, bool)

    def gaps(channel: int, among: Any) -> Any:
        return abs(old[:, among] - new[:, channel : channel + 1]).sum(0)

    for channel in range(count):  # first those that only one old channel is like
        near = by_length[max(places[channel] - 8, 0) : places[channel] + 8]
        own = gaps(channel, near)
        if (own <= 4 * own.min() + 1e-3 * slack[channel]).sum() == 1:
            index[channel] = int(near[own.argmin()])
    is_free[[one for one in index if one >= 0]] = False
    for direction, step in itertools.product((1, -1), repeat=2):
        for channel in range(count)[::step][1:]:
            following = index[channel - step] + step * direction
            is_open = index[channel] < 0 <= index[channel - step] and 0 <= following < count
            if is_open and is_free[following] and gaps(channel, [following]) <= slack[channel]:
                index[channel], is_free[following] = following, False
    if np.count_nonzero(old[1][is_free]) > 1:
        return None
    left = iter(np.flatnonzero(is_free).tolist())
    index = [one if one >= 0 else next(left, -1) for one in index]
    is_whole = sorted(index) == list(range(count)) != index
    return index if is_whole and distances(old[:, index], new) <= limit else None


def reordering_of(view: View, axis: int, index: Sequence[int], shape: Shape) -> Reordering | None:
    """The step on a weight of this shape that takes the items of its view's axis by `index`.

    An item is several elements if the axis is longer, as a channel is with its kernel.
    """
    places: Any = np.full(1, view.offset)
    for size, stride in view.axes[axis]:
        places = (places[:, None] + stride * np.arange(size)).reshape(-1)
    if len(places) % len(index):
        return None
    places = places.reshape(len(index), -1)
    to, source = (
        np.array(np.unravel_index(x.reshape(-1), shape)) for x in (places, places[list(index)])
    )
    dims = np.flatnonzero((to != source).any(1))
    if len(dims) != 1:
        return None
    order = np.arange(shape[dim := int(dims[0])])
    order[to[dim]] = source[dim]
    return (
        Reordering.by_index(order.tolist(), dim) if (order[to[dim]] == source[dim]).all() else None
    )
