"""Cutting a tensor into the pieces that some copies take, or give, with a recipe's own steps."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ckpttool._port.search.regions import aligned, reach, simplified
from ckpttool._tensor.lazy import Shape, row_major
from ckpttool._weights.transforms.rearrange import Rearrange, axis_names

_STACKED = 4  # slices of a first dimension, from which on they are a stack rather than parts


class Box(NamedTuple):
    """One side of a copy."""

    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]


class Piece(NamedTuple):
    """A tensor that is just what one copy covers."""

    shape: Shape
    number: int  # of the copy
    strides: tuple[int, ...]  # of the copy, within the piece


class Cut(NamedTuple):
    """A tensor is rearranged, and then split. A part that no copy covers is None."""

    first: list[Rearrange]
    undone: list[Rearrange]  # the way back
    dim: int
    sizes: tuple[int, ...]
    is_stack: bool  # the parts lose the dimension
    parts: list["Cut | Piece | None"]


def cut(shape: Shape, boxes: Mapping[int, Box]) -> Cut | Piece | None:
    """None if the boxes overlap, or cross each other in a way that no splits can part."""
    numel = math.prod(shape)
    (number, box), *others = boxes.items()
    if not others and math.prod(box.sizes) == numel:
        return Piece(shape, number, box.strides)
    periods = {numel, *(stride for box in boxes.values() for stride in box.strides)}
    for period in sorted((one for one in periods if numel % one == 0), reverse=True):
        if len(bounds := _bounds(boxes, period)) > 2:
            return _cut_at(shape, boxes, period, bounds)
    return None


def _span(box: Box, period: int) -> tuple[int, int] | None:
    """Where it lies within each period."""
    factors = list(zip(box.sizes, box.strides, strict=True))
    if any(stride % period for _, stride in factors if stride >= period):
        return None
    inner = [factor for factor in factors if factor[1] < period]
    start = box.offset % period
    end = start + reach((size for size, _ in inner), (stride for _, stride in inner))
    return (start, end) if end <= period else None


def _bounds(boxes: Mapping[int, Box], period: int) -> list[int]:
    """The places within a period that are inside no box."""
    spans = [span for box in boxes.values() if (span := _span(box, period))]
    if len(spans) < len(boxes):
        return []
    bounds, far = {0, period}, 0
    for start, end in sorted(spans):
        bounds.update((far, start) if start >= far else ())
        far = max(far, end)
    return sorted({*bounds, far})


def _cut_at(shape: Shape, boxes: Mapping[int, Box], period: int, bounds: list[int]) -> Cut | None:
    spans, units = list(itertools.pairwise(bounds)), row_major(shape)
    numel = math.prod(shape)
    fitting = (
        dim
        for dim, unit in enumerate(units)
        if shape[dim] * unit % period == 0 and all(bound % unit == 0 for bound in bounds)
    )
    dim = next(fitting, None)
    spread, steps = shape, [(numel, 1, 1)]  # the shape that is split, and the way to it
    if dim is None:
        spread, dim, unit, scale = (numel // period, period), 1, 1, 1
    else:
        unit = units[dim]
        rounds = scale = shape[dim] * unit // period
        if rounds > 1 and len({end - start for start, end in spans}) == 1:
            part, whole = bounds[1], rounds * period  # (round part) becomes (part round)
            steps = [(numel // whole, whole, whole), (len(spans), part, rounds * part)]
            steps += [(rounds, period, part), (part, 1, 1)]
        elif rounds > 1:
            spread = (*shape[:dim], rounds, period // unit, *shape[dim + 1 :])
            dim, scale = dim + 1, 1
    sizes = tuple((end - start) // unit * scale for start, end in spans)
    is_stack = dim == 0 and len(spread) > 1 and len(sizes) >= _STACKED and max(sizes) == 1
    parts: list[Cut | Piece | None] = []
    for (start, end), size in zip(spans, sizes, strict=True):
        own = {
            number: _within(box, period, start, end - start)
            for number, box in boxes.items()
            if start <= box.offset % period < end
        }
        part_shape = spread[1:] if is_stack else (*spread[:dim], size, *spread[dim + 1 :])
        parts.append(cut(part_shape, own) if own else None)
        if own and parts[-1] is None:
            return None
    back = [(size, new, old) for size, old, new in steps]
    first, undone = rearranging(shape, spread, steps), rearranging(spread, shape, back)
    return Cut(first, undone, dim, sizes, is_stack, parts)


def _within(box: Box, period: int, start: int, width: int) -> Box:
    """The box in the part that has `width` of each period's elements."""
    strides = tuple(s // period * width if s >= period else s for s in box.strides)
    return Box(box.offset // period * width + box.offset % period - start, box.sizes, strides)


def pieces(tree: Cut | Piece | None) -> Iterator[Piece | None]:
    if isinstance(tree, Cut):
        for part in tree.parts:
            yield from pieces(part)
    else:
        yield tree


def rearranging(old: Shape, new: Shape, steps: Sequence[tuple[int, int, int]]) -> list[Rearrange]:
    """From one shape to another. Each step is a size, with its old and its new stride."""
    by_new = sorted((step for step in steps if step[0] != 1), key=lambda step: -step[2])
    order = simplified((size, stride) for size, stride, _ in by_new)
    if old == new and len(order) <= 1:
        return []
    numel = math.prod(old)
    axes = aligned(order, ((numel, 1),) * (numel > 1)) or []
    finer = _at_dimensions(_at_dimensions(axes, old, 1), new, 2)
    if finer is None:  # as from (2, 3) to (3, 2), which share no factors
        flat, same = (numel,), [(numel, 1, 1)]
        stages = (old, flat, same), (flat, flat, axes), (flat, new, same)
        return [one for stage in stages for one in rearranging(*stage)]
    ranked = sorted(finer, key=lambda axis: -axis[1])
    names = dict(zip(ranked, axis_names(len(ranked)), strict=True))
    left, right = _grouped(finer, old, 1), _grouped(finer, new, 2)
    known = {names[axis]: axis[0] for group in left for axis in group[1:]}

    def side(groups: Sequence[Sequence[tuple[int, int, int]]]) -> str:
        words = (" ".join(names[axis] for axis in group) or "1" for group in groups)
        return " ".join(f"({word})" if " " in word else word for word in words)

    return [Rearrange(f"{side(left)} -> {side(right)}".strip(), tuple(known.items()))]


def _at_dimensions(
    axes: Sequence[tuple[int, int, int]] | None, shape: Shape, field: int
) -> list[tuple[int, int, int]] | None:
    """Cut each axis that runs over the end of one of the shape's dimensions."""
    for unit in row_major(shape):
        finer = []
        for axis in axes or ():
            size, old, new = axis
            if not axis[field] < unit < axis[field] * size:
                finer.append(axis)
            elif unit % axis[field] or size % (inner := unit // axis[field]):
                return None
            else:
                finer += [(size // inner, old * inner, new * inner), (inner, old, new)]
        axes = None if axes is None else finer
    return None if axes is None else list(axes)


def _grouped(
    axes: Sequence[tuple[int, int, int]], shape: Shape, field: int
) -> list[list[tuple[int, int, int]]]:
    """The axes in each dimension, outermost first."""
    ranked = sorted(axes, key=lambda axis: -axis[field])
    spans = zip(shape, row_major(shape), strict=True)
    return [[axis for axis in ranked if unit <= axis[field] < unit * size] for size, unit in spans]
