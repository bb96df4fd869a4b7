"""Parts of weights, in any order, as offsets and strides. No index is kept for each element.

Every position counts in the row-major order of the whole weight.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Factor = tuple[int, int]  # a size and a stride
Axis = tuple[Factor, ...]  # outermost first: what one dimension was joined from


class View(NamedTuple):
    """Some elements of the weight `key`, arranged as a tensor."""

    key: str
    offset: int
    axes: tuple[Axis, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(length, self.axes))

    @property
    def factors(self) -> Axis:
        return simplified(factor for axis in self.axes for factor in axis)

    def taking(self, axis: int, start: int, factors: Sequence[Factor]) -> "View | None":
        """With only some indices of one axis: those that `factors` count through from `start`."""
        found = pick(self.axes[axis], start, factors)
        if found is None:
            return None
        new = simplified(factor for part in found[1] for factor in part)
        axes = (*self.axes[:axis], new, *self.axes[axis + 1 :])
        return View(self.key, self.offset + found[0], axes)


class Copy(NamedTuple):
    """Some elements of an old weight are some elements of a new one."""

    source: str
    source_offset: int
    target: str
    target_offset: int
    sizes: tuple[int, ...]
    source_strides: tuple[int, ...]
    target_strides: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)


def length(axis: Axis) -> int:
    return math.prod(size for size, _ in axis)


def reach(sizes: Iterable[int], strides: Iterable[int]) -> int:
    """From the first element to just past the last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def simplified(factors: Iterable[Factor]) -> Axis:
    """The same positions, in as few factors as can be."""
    result: list[Factor] = []
    for size, stride in factors:
        if result and result[-1][1] == size * stride:
            result[-1] = result[-1][0] * size, stride
        elif size != 1:
            result.append((size, stride))
    return tuple(result)


def pick(axis: Axis, start: int, dimensions: Sequence[Factor]) -> tuple[int, list[Axis]] | None:
    """Where a strided view of `axis` lies in the weight: an offset, and an axis per dimension.

    None if strides cannot say it, as when a slice ends in the middle of a factor.
    """
    if len(axis) <= 1:
        unit = axis[0][1] if axis else 1
        return start * unit, [simplified([(size, step * unit)]) for size, step in dimensions]
    units = [length(axis[place + 1 :]) for place in range(len(axis))]
    digits = [start // unit % size for unit, (size, _) in zip(units, axis, strict=True)]
    offset = sum(digit * stride for digit, (_, stride) in zip(digits, axis, strict=True))
    axes = []
    for size, step in dimensions:
        factors = [(size, 0)] * (step == 0)
        while step and size > 1:
            place = next(place for place, unit in enumerate(units) if unit <= step)
            skip, left = divmod(step, units[place])
            room = -(-axis[place][0] // skip)
            count = min(size, room)
            digits[place] += (count - 1) * skip
            overflows = size > room and (axis[place][0] % skip or size % room or not place)
            if left or overflows or digits[place] >= axis[place][0]:
                return None
            factors.insert(0, (count, axis[place][1] * skip))
            size, step = size // count, step * count
        axes.append(simplified(factors))
    return offset, axes


def copy_between(source: View, target: View) -> Copy | None:
    """The copy that makes the two views equal, element for element."""
    steps = aligned(source.factors, target.factors)
    if steps is None:
        return None
    steps = sorted((step for step in steps if step[2]), key=lambda step: -step[2])
    sizes, old, new = (tuple(step[field] for step in steps) for field in range(3))
    if 0 in old:
        return None
    return Copy(source.key, source.offset, target.key, target.offset, sizes, old, new)


def aligned(a: Axis, b: Axis) -> list[tuple[int, int, int]] | None:
    """Cut both into the same sizes: each with its stride in `a` and its stride in `b`."""
    left, right, steps = list(a), list(b), []
    while left and right:
        (size_a, stride_a), (size_b, stride_b) = left.pop(), right.pop()
        size = min(size_a, size_b)
        if size_a % size or size_b % size:
            return None
        steps.append((size, stride_a, stride_b))
        left += [(size_a // size, stride_a * size)] * (size_a > size)
        right += [(size_b // size, stride_b * size)] * (size_b > size)
    return None if left or right else steps[::-1]


def joined(copies: Sequence[Copy]) -> list[Copy]:
    """Copies into one weight as a single one, if they are alike and evenly spaced."""
    first, *others = ordered = sorted(copies, key=lambda copy: copy.target_offset)
    gaps = {
        (b.source_offset - a.source_offset, b.target_offset - a.target_offset)
        for a, b in itertools.pairwise(ordered)
    }
    if len(gaps) != 1 or any(
        (one.source, *one[4:]) != (first.source, *first[4:]) for one in others
    ):
        return list(copies)
    ((old, new),) = gaps
    whole = first._replace(
        sizes=(len(ordered), *first.sizes),
        source_strides=(old, *first.source_strides),
        target_strides=(new, *first.target_strides),
    )
    return [whole] if old > 0 and new > 0 else list(copies)
