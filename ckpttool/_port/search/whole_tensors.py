"""Candidates for a weight that is no matrix in both models: a norm's, a table, a lone bias.

Names only settle what is tried first. The next activation judges.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch

from ckpttool._base.keys import pattern
from ckpttool._port.search.names import numbered, unlikeness
from ckpttool._port.search.regions import Axis, View, simplified
from ckpttool._port.search.stand_ins import Weights
from ckpttool._port.search.survey import Survey, Use
from ckpttool._port.search.watching import Role
from ckpttool._port.summary import Summary
from ckpttool._tensor.lazy import Shape, row_major

_NEARBY = 12  # uses on either side of the old model's present place
_MOST = 8

# Costs. The same operation on the same activation all but settles it.
_SAME_USE, _SAME_VALUES, _ZEROS, _OWN_BUFFER, _NOTHING, _TAKEN = -3.0, -1.0, 0.55, 1.2, 2.5, 3.0
_STACKED = 0.4

_Made = tuple[str, float, tuple[View, ...]]  # a family, a cost, and old parts


class Pick(NamedTuple):
    """An old weight, named so that it suits every block alike."""

    family: str  # its key without the numbers; "" is no weight at all
    rank: int = 0  # among the candidates of that family
    arrangement: int = 0


class Candidate(NamedTuple):
    cost: float
    views: tuple[View, ...]  # one after the other, in the order of the new weight's elements
    turn: int | None  # of its use, where that is the same as the new one's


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
) -> dict[Pick, Candidate]:
    """The cheapest first. The old model has come as far as the turn `place`."""
    own = new.real[need.key]

    def is_same(use: Use) -> bool:
        mine, theirs = need.input, use.input
        if use.role != need.role or not mine or not theirs or mine.numel != theirs.numel:
            return False
        return mine.gap(theirs) <= limit

    uses = old.uses_around(own.numel(), place, _NEARBY)
    same = list(filter(is_same, uses))
    if not same and need.input:
        same = list(filter(is_same, old.uses_around(own.numel(), place, None)))
    turns = {use.key: use.turn for use in reversed(same)}
    nearest = sorted((*same, *uses), key=lambda use: abs(use.turn - place - 1))
    costs: dict[str, float] = {}
    for key in dict.fromkeys(use.key for use in nearest):
        theirs = old.weights.real[key]
        if theirs.is_floating_point() != own.is_floating_point():
            continue
        cost = 0.1 * sum(other not in taken for other in costs) + _TAKEN * (key in taken)
        cost += 0.5 * unlikeness(pattern(key), pattern(need.key))
        cost += 0.5 * (key in old.spoken_for and key not in turns)  # another layer will want it
        cost += 0.5 * ((key in old.weights.scales) != (need.key in new.scales))
        cost += 0.5 * ((key in old.weights.buffers) != (need.key in new.buffers))
        if key in turns:
            cost += _SAME_USE - 2 * (key in taken)
        elif need.key in new.buffers and key in old.weights.buffers and _equal(own, theirs):
            cost += _SAME_VALUES / 4 if key in old.weights.scales else _SAME_VALUES
        costs[key] = cost
    nothing = _OWN_BUFFER if need.key in new.buffers else _ZEROS if need.may_be_zero else _NOTHING
    found = {Pick(""): Candidate(nothing, (), None)}
    ranks: Counter[str] = Counter()
    for key in sorted(costs, key=costs.__getitem__)[:_MOST]:
        family, shape = pattern(key), tuple(old.weights.real[key].shape)
        for number, (more, axis) in enumerate(_arrangements(shape, tuple(own.shape))):
            one = Candidate(costs[key] + more, (View(key, 0, (axis,)),), turns.get(key))
            found[Pick(family, ranks[family], number)] = one
        ranks[family] += 1
    for family, cost, views in (
        *in_stacks(need.key, new, old, place),
        *_slices(need, new, old, place),
    ):
        if views[0].offset not in taken.get(views[0].key, ()):
            found[Pick(family, ranks[family])] = Candidate(cost, views, None)
        ranks[family] += 1
    return dict(sorted(found.items(), key=lambda item: item[1].cost))


def in_stacks(key: str, new: Weights, old: Survey, place: int) -> Iterator[_Made]:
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
            if count > 1 and real[stack].ndim > 1 and len(real[stack]) == count:
                found.append(([(stack, number * numel)], tuple(real[stack].shape[1:]), shape))
    for rank, (parts, own, wanted) in enumerate(found[:_MOST]):
        first = parts[0][0]
        for more, axis in _arrangements(own, wanted):
            views = tuple(View(one, offset, (axis,)) for one, offset in parts)
            cost = _STACKED + 0.1 * rank + more + 0.5 * unlikeness(first, key)
            yield f"stack {pattern(first)}", cost, views


def _slices(need: Need, new: Weights, old: Survey, place: int) -> Iterator[_Made]:
    """Vectors that the model joins into one bias, against the parts of an old, fused one."""
    size = new.real[need.key].numel()
    for count in (2, 3) if need.role[0] == "cat" and new.real[need.key].ndim == 1 else ():
        keys = (use.key for use in _nearest(old, size * count, place) if use.turn >= place)
        for key in itertools.islice((key for key in keys if old.values[key].ndim == 1), 1):
            for part in range(count):
                view = View(key, part * size, (((size, 1),),))
                yield f"part {pattern(key)}", 0.3 * (part != need.role[1]), (view,)


def _nearest(old: Survey, numel: int, place: int) -> list[Use]:
    return sorted(old.uses_around(numel, place, _NEARBY), key=lambda use: abs(use.turn - place - 1))


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Equal, and so a constant of the code. Fresh statistics are equal too, but uniform."""
    a, b = a.flatten(), b.flatten().to(a)
    return torch.equal(a, b) and bool((a != a[0]).any())


@functools.lru_cache(maxsize=1024)
def _arrangements(old: tuple[int, ...], new: tuple[int, ...]) -> list[tuple[float, Axis]]:
    """The orders of the old axes that give the new shape, and then those that reshape to it."""
    factors = [factor for factor in zip(old, row_major(old), strict=True) if factor[0] != 1]
    wanted = [size for size in new if size != 1]
    orders = list(itertools.islice(itertools.permutations(factors), 120))
    exact = [order for order in orders if [size for size, _ in order] == wanted]
    if exact:
        return [(0.5 * place, simplified(order)) for place, order in enumerate(exact[:6])]
    # (7, 7, C) and (C, 49) may be one table, while (4, 6) and (3, 8) are not.
    ends = set(itertools.accumulate(wanted, int.__mul__))
    nested = []
    for order in orders:
        own = set(itertools.accumulate((size for size, _ in order), int.__mul__))
        if own <= ends or ends <= own:
            nested.append(simplified(order))
    return [(0.7 + 0.5 * place, axis) for place, axis in enumerate(nested[:6])]
