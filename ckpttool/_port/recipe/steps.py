"""From copies between weights to steps: cut the old ones, turn the pieces, join and rename."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from ckpttool._base.keys import join, leaf, parent
from ckpttool._port.search.regions import Copy, aligned, reach, simplified
from ckpttool._tensor.lazy import Shape, row_major
from ckpttool._weights.steps.base import Step, Unsuited
from ckpttool._weights.steps.complete import FillTies
from ckpttool._weights.steps.keys import Drop, Move
from ckpttool._weights.steps.rebuild import rebuilds
from ckpttool._weights.transforms.base import Task, Transform
from ckpttool._weights.transforms.joins import Concat, Split, Stack, Unstack
from ckpttool._weights.transforms.rearrange import Rearrange, axis_names

# Cutting a tensor into the pieces that some copies take, or give, with a recipe's own steps.

_STACKED = 4  # slices of a first dimension, from which on they are a stack rather than parts


class Box(NamedTuple):
    """One side of a copy."""

    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]


class CopiedTensor(NamedTuple):
    """A tensor that is just what one copy covers."""

    shape: Shape
    number: int  # of the copy
    strides: tuple[int, ...]  # of the copy, within the piece


class Splitting(NamedTuple):
    """A tensor is rearranged, and then split. A part that no copy covers is None."""

    first: list[Rearrange]
    undone: list[Rearrange]  # the way back
    dim: int
    sizes: tuple[int, ...]
    is_stack: bool  # the parts lose the dimension
    parts: list["Splitting | CopiedTensor | None"]


def cut(shape: Shape, boxes: Mapping[int, Box]) -> Splitting | CopiedTensor | None:
    """Return how to cut a tensor into these boxes.

    Returns None if they overlap, or cross each other in a way that no splits can part.
    """
    numel = math.prod(shape)
    (number, box), *others = boxes.items()
    if not others and math.prod(box.sizes) == numel:
        return CopiedTensor(shape, number, box.strides)
    periods = {numel, *(stride for box in boxes.values() for stride in box.strides)}
    for period in sorted((one for one in periods if numel % one == 0), reverse=True):
        if len(bounds := _bounds(boxes, period)) > 2:
            return _cut_at(shape, boxes, period, bounds)
    return None


def _span(box: Box, period: int) -> tuple[int, int] | None:
    """Return where the box lies within each period, or None if it runs over a period's end."""
    factors = list(zip(box.sizes, box.strides, strict=True))
    if any(stride % period for _, stride in factors if stride >= period):
        return None
    inner = [factor for factor in factors if factor[1] < period]
    start = box.offset % period
    end = start + reach((size for size, _ in inner), (stride for _, stride in inner))
    return (start, end) if end <= period else None


def _bounds(boxes: Mapping[int, Box], period: int) -> list[int]:
    """Return the places within a period at which a cut would go through no box."""
    spans = [span for box in boxes.values() if (span := _span(box, period))]
    if len(spans) < len(boxes):
        return []
    bounds, far = {0, period}, 0
    for start, end in sorted(spans):
        bounds.update((far, start) if start >= far else ())
        far = max(far, end)
    return sorted({*bounds, far})


def _cut_at(
    shape: Shape, boxes: Mapping[int, Box], period: int, bounds: list[int]
) -> Splitting | None:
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
    parts: list[Splitting | CopiedTensor | None] = []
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
    return Splitting(first, undone, dim, sizes, is_stack, parts)


def _within(box: Box, period: int, start: int, width: int) -> Box:
    """Return the box as it lies in the part that has `width` of each period's elements."""
    strides = tuple(s // period * width if s >= period else s for s in box.strides)
    return Box(box.offset // period * width + box.offset % period - start, box.sizes, strides)


def pieces(tree: Splitting | CopiedTensor | None) -> Iterator[CopiedTensor | None]:
    if isinstance(tree, Splitting):
        for part in tree.parts:
            yield from pieces(part)
    else:
        yield tree


def rearranging(old: Shape, new: Shape, steps: Sequence[tuple[int, int, int]]) -> list[Rearrange]:
    """Return the rearrangements from one shape to another.

    Each of the `steps` is an axis: its size, its old stride and its new stride.
    """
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
    """Return the axes within each dimension, outermost first."""
    ranked = sorted(axes, key=lambda axis: -axis[field])
    spans = zip(shape, row_major(shape), strict=True)
    return [[axis for axis in ranked if unit <= axis[field] < unit * size] for size, unit in spans]


_Work = defaultdict[int, list[tuple[Task, Transform]]]  # by the round in which it is done


def is_covered(shape: Shape, copies: Sequence[Copy]) -> bool:
    """Whether the copies make up a new weight, once over, in a way that steps can say."""
    return bool(copies) and None not in pieces(cut(shape, _new_boxes(dict(enumerate(copies)))))


def steps_for(
    copies: Sequence[Copy],
    old: Mapping[str, Shape],
    new: Mapping[str, Shape],
    others: Collection[str],
) -> list[Step]:
    """Return the steps that make the new weights by these copies.

    The `others` among the old keys stay, under `unused.` if a new key has their name.
    """
    return _Writer(copies, old, new, others).steps()


def _new_boxes(copies: Mapping[int, Copy]) -> dict[int, Box]:
    return {n: Box(c.target_offset, c.sizes, c.target_strides) for n, c in copies.items()}


def _old_boxes(copies: Mapping[int, Copy]) -> dict[int, Box]:
    return {n: Box(c.source_offset, c.sizes, c.source_strides) for n, c in copies.items()}


class _Writer:
    def __init__(
        self,
        copies: Sequence[Copy],
        old: Mapping[str, Shape],
        new: Mapping[str, Shape],
        others: Collection[str],
    ) -> None:
        self._copies = copies
        by_source: dict[str, dict[int, Copy]] = {}
        by_target: dict[str, dict[int, Copy]] = {}
        for number, copy in enumerate(copies):
            by_source.setdefault(copy.source, {})[number] = copy
            by_target.setdefault(copy.target, {})[number] = copy
        self._names = {*by_source, *others}  # every name that is, or has been, in use
        self._targets = {key: cut(new[key], _new_boxes(own)) for key, own in by_target.items()}
        self._twins: dict[str, str] = {}
        self._sources: dict[str, Splitting | CopiedTensor] = {}
        for key, own in by_source.items():
            self._add_source(key, old[key], own)
        self._pieces: dict[int, tuple[str, CopiedTensor]] = {}  # for each copy, as it is once cut
        self._unwanted: list[str] = []
        self._numbered: dict[str, str] = {}  # pieces that must be named as a stack's parts
        self._cuts, self._turns, self._joins = (_Work(list) for _ in range(3))
        self._others = {k: self._free(join("unused", k)) if k in by_target else k for k in others}

    def _add_source(self, key: str, shape: Shape, copies: Mapping[int, Copy]) -> None:
        """Plan the cuts of an old weight. It is duplicated if two copies overlap."""
        if tree := cut(shape, _old_boxes(copies)):
            self._sources[key] = tree
            return
        for place, (number, copy) in enumerate(copies.items()):
            if not (tree := cut(shape, _old_boxes({number: copy}))):
                raise Unsuited(f"no splits give the part of {key} that {copy.target} needs")
            name = self._free(self._wanted(number) or key) if place else key
            self._sources[name] = tree
            self._twins.update({name: key} if place else {})

    def steps(self) -> list[Step]:
        for key, tree in self._sources.items():
            self._cut(key, tree, 0)
        self._names -= {key for key, tree in self._sources.items() if isinstance(tree, Splitting)}
        moves = {self._built(key, tree, 0): key for key, tree in self._targets.items() if tree}
        moves = {old: new for old, new in {**moves, **self._others}.items() if old != new}
        steps: list[Step] = [FillTies(self._twins)]
        steps += (step for turn in sorted(self._cuts) for step in rebuilds(self._cuts[turn]))
        steps.append(Drop(tuple(self._unwanted)))
        steps += (step for turn in sorted(self._turns) for step in rebuilds(self._turns[turn]))
        steps.append(Move(self._numbered))
        steps += (step for turn in sorted(self._joins) for step in rebuilds(self._joins[turn]))
        return [*steps, Move(moves)]

    def _free(self, name: str) -> str:
        while name in self._names:
            name = join("ported", name)
        self._names.add(name)
        return name

    def _wanted(self, number: int) -> str | None:
        """Return the copy's new key, if the copy is all of that weight."""
        target = self._copies[number].target
        return target if isinstance(self._targets[target], CopiedTensor) else None

    def _cut(self, name: str, tree: Splitting | CopiedTensor | None, depth: int) -> None:
        if not isinstance(tree, Splitting):
            self._pieces.update({tree.number: (name, tree)} if tree else {})
            self._unwanted += [] if tree else [name]
            return
        for turn, transform in enumerate(tree.first):
            self._cuts[4 * depth + turn].append((Task((name,), (name,)), transform))
        wanted = [
            self._wanted(p.number) if isinstance(p, CopiedTensor) else None for p in tree.parts
        ]
        names = [w or own for w, own in zip(wanted, _part_names(name, tree), strict=True)]
        if tree.is_stack and not (_are_numbered(names) and self._names.isdisjoint(names)):
            names = _part_names(self._free(join("parts", name)), tree)
        names = list(map(self._free, names))
        parting = Unstack(tree.dim) if tree.is_stack else Split.into(tree.sizes, tree.dim)
        self._cuts[4 * depth + 3].append((Task((name,), tuple(names)), parting))
        for own, part in zip(names, tree.parts, strict=True):
            self._cut(own, part, depth + 1)

    def _built(self, wanted: str, tree: Splitting | CopiedTensor | None, depth: int) -> str:
        """Plan the work that makes this part of a new weight. Returns the name that it then has."""
        assert tree, "only weights that are covered get here"
        if isinstance(tree, CopiedTensor):
            (name, piece), sizes = self._pieces[tree.number], self._copies[tree.number].sizes
            steps = list(zip(sizes, piece.strides, tree.strides, strict=True))
            for turn, transform in enumerate(rearranging(piece.shape, tree.shape, steps)):
                self._turns[turn].append((Task((name,), (name,)), transform))
            return name
        own = _part_names(join("parts", wanted) if tree.is_stack else wanted, tree)
        names = [self._built(n, part, depth + 1) for n, part in zip(own, tree.parts, strict=True)]
        if tree.is_stack and not _are_numbered(names):
            for place, part in enumerate(tree.parts):
                if isinstance(part, CopiedTensor):
                    old_name, names[place] = names[place], self._free(own[place])
                    self._numbered[old_name] = names[place]
        name = self._free(wanted)
        joining = Stack(tree.dim) if tree.is_stack else Concat(tree.dim)
        self._joins[-4 * depth].append((Task(tuple(names), (name,)), joining))
        for turn, transform in enumerate(tree.undone, 1):
            self._joins[turn - 4 * depth].append((Task((name,), (name,)), transform))
        return name


def _part_names(key: str, tree: Splitting) -> list[str]:
    """Name the parts of a key: `qkv.weight` has `qkv.part_a.weight`, `qkv.part_b.weight`.

    With the leaf last, one step serves both the weight and the bias.
    """
    if tree.is_stack:
        return [join(key, str(number)) for number in range(len(tree.parts))]
    letters = axis_names(len(tree.parts))
    return [join(join(parent(key), f"part_{letter}"), leaf(key)) for letter in letters]


def _are_numbered(names: Sequence[str]) -> bool:
    """Whether they differ only in one number, which counts from 0."""
    first, second = names[:2]
    at = next(
        (at for at, pair in enumerate(zip(first, second, strict=False)) if len({*pair}) > 1), 0
    )
    return all(name == f"{first[:at]}{n}{first[at + 1 :]}" for n, name in enumerate(names))
