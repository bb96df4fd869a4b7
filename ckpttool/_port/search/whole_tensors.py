"""Candidates for a weight that is no matrix in both models: a norm's, a table, a lone bias.

Names only settle what is tried first. The next activation judges.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from ckpttool._base.keys import pattern
from ckpttool._compare.activations import Summary
from ckpttool._port.search.regions import Axis, simplified
from ckpttool._port.search.stand_ins import (
    Weights,
    fused_place,
    may_be_padded,
    numbered,
    unlikeness,
)
from ckpttool._port.search.survey import Survey, Use
from ckpttool._port.search.watching import Role
from ckpttool._tensor.lazy import Shape, row_major, without_ones

ZEROS = "\0"  # ends an old key, to name the bias that its layer lacks
_NEARBY = 12  # uses on either side of the old model's present place
_MOST = 8

# Costs. The same operation on the same activation all but settles it.
_SAME_USE, _SAME_VALUES, _ZEROS, _OWN_BUFFER, _NOTHING, _TAKEN = -3.0, -1.0, 0.55, 1.2, 2.5, 3.0
_STACKED, _OTHER_ROWS = 0.4, 0.9


class Pick(NamedTuple):
    """An old weight, named so that it suits every block alike."""

    family: str  # its key without the numbers; "" is no weight at all
    rank: int = 0  # among the candidates of that family


class OtherRows(NamedTuple):
    """Two tables differ in their number of rows, along this dimension of the new one."""

    dim: int
    is_last: bool  # whether the shorter is the end of the longer, and not its start


class WholeTensorWay(NamedTuple):
    cost: float
    parts: Sequence[tuple[str, int]] = ()  # old keys and offsets, to be put one after the other
    orders: Sequence[Axis] = ()  # in which each part's elements may go; the likeliest first
    turn: int | None = None  # of its use, where that is the same as the new one's
    rows: OtherRows | None = None


class Need(NamedTuple):
    """A new weight as it is first used."""

    key: str
    role: Role
    input: Summary | None
    may_be_zero: bool = False  # it is the bias of a matrix that had none


def candidates(
    need: Need,
    new: Weights,
    old: Survey,
    place: int,
    taken: Mapping[str, Collection[int]],
    limit: float,
) -> dict[Pick, WholeTensorWay]:
    """The cheapest first. The old model has come as far as the turn `place`."""
    nothing = _OWN_BUFFER if need.key in new.buffers else _ZEROS if need.may_be_zero else _NOTHING
    parted = (*in_stacks(need.key, new, old, place), *_slices(need, new, old, place))
    parted += (*_joined(need, new, old, place, taken), *_with_other_rows(need, new, old, place))
    free = (one for one in parted if one.parts[0][1] not in taken.get(one.parts[0][0], ()))
    found, ranks = {}, Counter[str]()
    everyone = WholeTensorWay(nothing), *_wholes(need, new, old, place, taken, limit), *free
    for one in sorted(everyone, key=lambda one: one.cost):
        family = pattern(one.parts[0][0]) if one.parts else ""
        if one.orders or one.rows or not one.parts:
            found[Pick(family, ranks[family])] = one
            ranks[family] += 1
    return found


def _wholes(
    need: Need, new: Weights, old: Survey, place: int, taken: Collection[str], limit: float
) -> Iterator[WholeTensorWay]:
    own = new.real[need.key]

    def is_same(use: Use) -> bool:
        mine, theirs = need.input, use.input
        if use.role != need.role or not mine or not theirs or mine.numel != theirs.numel:
            return False
        return mine.gap(theirs) <= limit

    same = list(filter(is_same, old.uses_around(own.numel(), place, _NEARBY)))
    if not same and need.input:
        same = list(filter(is_same, old.uses_around(own.numel(), place, None)))
    turns = {use.key: use.turn for use in reversed(same)}
    costs: dict[str, float] = {}
    for rank, key in enumerate(sorted(turns, key=lambda key: (key in taken, turns[key]))):
        costs[key] = _SAME_USE + 0.1 * rank + (key in taken)
    nearer = 0  # of those that are still free
    for key in dict.fromkeys(use.key for use in _nearest(old, own.numel(), place)):
        theirs = old.weights.real[key]
        if key in turns or theirs.is_floating_point() != own.is_floating_point():
            continue
        cost = 0.1 * nearer + _TAKEN * (key in taken)
        nearer += key not in taken
        cost += 0.5 * ((key in old.weights.scales) != (need.key in new.scales))
        cost += 0.5 * ((key in old.weights.buffers) != (need.key in new.buffers))
        if need.key in new.buffers and key in old.weights.buffers and _equal(own, theirs):
            cost += _SAME_VALUES
        elif key in old.spoken_for and need.role[0] != "cat":  # another layer will want it
            cost += 0.5
        costs[key] = cost
    costs = {key: cost + unlikeness(pattern(key), pattern(need.key)) for key, cost in costs.items()}
    for key in sorted(costs, key=costs.__getitem__)[:_MOST]:
        more, orders = _orders(tuple(old.weights.real[key].shape), tuple(own.shape))
        yield WholeTensorWay(costs[key] + more, [(key, 0)], orders, turns.get(key))


def in_stacks(key: str, new: Weights, old: Survey, place: int) -> Iterator[WholeTensorWay]:
    """For a stack of experts, old lists of them; for one of a list, its slice of an old stack."""
    shape, numel, real = tuple(new.real[key].shape), new.real[key].numel(), old.weights.real
    # The old parts with their offsets, the shape of one, and the shape that it must take.
    found: list[tuple[list[tuple[str, int]], Shape, Shape]] = []
    if len(shape) > 1 and shape[0] > 1:
        uses = _nearest(old, numel // shape[0], place)
        for name in dict.fromkeys(name for use in uses for name, _ in numbered(use.key)):
            keys = old.weights.lists[name]
            if len(keys) == shape[0] and len({real[one].shape for one in keys}) == 1:
                found.append(([(one, 0) for one in keys], tuple(real[keys[0]].shape), shape[1:]))
    for name, number in numbered(key):
        count = len(new.lists[name])
        for stack in dict.fromkeys(use.key for use in _nearest(old, numel * count, place)):
            is_stack = real[stack].ndim > 1 + (stack in old.spoken_for)  # and no plain matrix
            if count > 1 and is_stack and len(real[stack]) == count:
                found.append(([(stack, number * numel)], tuple(real[stack].shape[1:]), shape))
    for rank, (parts, own, wanted) in enumerate(found[:_MOST]):
        more, orders = _orders(own, wanted)
        cost = _STACKED + 0.1 * rank + more + unlikeness(pattern(parts[0][0]), pattern(key))
        yield from [WholeTensorWay(cost, parts, orders)] * bool(orders)


def _slices(need: Need, new: Weights, old: Survey, place: int) -> Iterator[WholeTensorWay]:
    """Vectors that the model joins into one bias, against the parts of an old, fused one."""
    size = new.real[need.key].numel()
    for count in (2, 3) if need.role[0] == "cat" and new.real[need.key].ndim == 1 else ():
        keys = (use.key for use in _nearest(old, size * count, place) if use.turn >= place)
        for key in itertools.islice((key for key in keys if old.values[key].ndim == 1), 1):
            for part in range(count):
                cost = 0.1 + 0.3 * (part != need.role[1]) + 0.2 * (key in old.weights.scales)
                yield WholeTensorWay(cost, [(key, part * size)], [((size, 1),)])


def _joined(
    need: Need, new: Weights, old: Survey, place: int, taken: Collection[str]
) -> Iterator[WholeTensorWay]:
    """The reverse: the biases of q and v, and k's or else zeros, against a new, fused one."""
    size, rest = divmod(new.real[need.key].numel(), 3)
    if rest or new.real[need.key].ndim != 1 or "norm" in need.role[0]:
        return
    parts: dict[int | None, str] = {}
    for use in old.uses_around(size, place, _NEARBY):
        if use.key not in taken and old.values[use.key].ndim == 1 and "norm" not in use.role[0]:
            parts.setdefault(use.role[1] if use.role[0] == "cat" else fused_place(use.key), use.key)
    if 0 in parts and 2 in parts:
        keys = (parts.get(number, parts[0] + ZEROS) for number in range(3))
        yield WholeTensorWay(_STACKED, [(key, 0) for key in keys], [((size, 1),)])


def _with_other_rows(need: Need, new: Weights, old: Survey, place: int) -> Iterator[WholeTensorWay]:
    """A padded vocabulary, or positions with and without that of a class token."""
    own = new.real[need.key]
    shape = without_ones(own.shape)
    if len(shape) != 2 or need.role[0] not in ("embedding", "add", "index", "index_select"):
        return
    for key, turn in old.tables.get(shape[1], {}).items():
        rows = old.values[key].numel() // shape[1]
        if may_be_padded(rows, shape[0]) and abs(turn - place) <= _NEARBY:
            is_a_position = abs(rows - shape[0]) <= 8 and (need.role[0] == "add" or "pos" in key)
            for is_last in (False, True):
                cost = (
                    _OTHER_ROWS
                    + 0.3 * (is_last != is_a_position)
                    + unlikeness(pattern(key), pattern(need.key))
                )
                other = OtherRows(list(own.shape).index(shape[0]), is_last)
                yield WholeTensorWay(cost, [(key, 0)], rows=other)


def _nearest(old: Survey, numel: int, place: int) -> list[Use]:
    return sorted(old.uses_around(numel, place, _NEARBY), key=lambda use: abs(use.turn - place - 1))


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Equal, and so a constant of the code. Fresh statistics are equal too, but uniform."""
    a, b = a.flatten(), b.flatten().to(a)
    return torch.equal(a, b) and bool((a != a[0]).any())


@functools.lru_cache(maxsize=1024)
def _orders(old: Shape, new: Shape) -> tuple[float, list[Axis]]:
    """A cost, and the orders of the old axes that give the new shape, or else reshape to it."""
    factors = [factor for factor in zip(old, row_major(old), strict=True) if factor[0] != 1]
    wanted = list(without_ones(new))
    orders = list(itertools.islice(itertools.permutations(factors), 120))
    exact = [order for order in orders if [size for size, _ in order] == wanted]
    if exact:
        return 0.0, [simplified(order) for order in exact[:6]]
    # (7, 7, C) and (C, 49) may be one table, while (4, 6) and (3, 8) are not.
    ends = set(itertools.accumulate(wanted, int.__mul__))
    nested = []
    for order in orders:
        own = set(itertools.accumulate((size for size, _ in order), int.__mul__))
        if own <= ends or ends <= own:
            nested.append(simplified(order))
    return 0.7, nested[:6]
