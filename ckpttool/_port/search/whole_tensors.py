"""Candidates for a weight that is no matrix in both models: a norm's, a table, a lone bias.

Names only settle what is tried first. The next activation judges.
"""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import torch

from ckpttool._base.keys import leaf, pattern
from ckpttool._conventions.words import SYNONYMS
from ckpttool._port.search.regions import Axis, View, simplified
from ckpttool._port.search.stand_ins import Weights
from ckpttool._port.search.survey import Survey, Use
from ckpttool._port.search.watching import Role
from ckpttool._port.summary import Summary
from ckpttool._tensor.lazy import row_major

_NEARBY = 12  # uses on either side of the old model's present place
_MOST = 8

# Costs. The same operation on the same activation all but settles it.
_SAME_USE, _SAME_VALUES, _ZEROS, _OWN_BUFFER, _NOTHING, _TAKEN = -3.0, -1.0, 0.55, 1.2, 2.5, 3.0


class Pick(NamedTuple):
    """An old weight, named so that it suits every block alike."""

    family: str  # its key without the numbers; "" is no weight at all
    rank: int = 0  # among the candidates of that family
    arrangement: int = 0


class Candidate(NamedTuple):
    cost: float
    view: View | None  # in the order of the new weight's elements
    turn: int | None  # of its use, where that is the same as the new one's


class Need(NamedTuple):
    """A new weight as it is first used."""

    key: str
    role: Role
    input: Summary | None
    may_be_zero: bool = False  # it is the bias of a matrix that had none


def candidates(
    need: Need, new: Weights, old: Survey, place: int, taken: Collection[str], limit: float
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
        cost += 0.5 * _unlikeness(pattern(key), pattern(need.key))
        cost += 0.5 * (key in old.spoken_for and key not in turns)  # another layer will want it
        cost += 0.5 * ((key in old.weights.scales) != (need.key in new.scales))
        cost += 0.5 * ((key in old.weights.buffers) != (need.key in new.buffers))
        if key in turns:
            cost += _SAME_USE - 2 * (key in taken)
        elif need.key in new.buffers and key in old.weights.buffers and _equal(own, theirs):
            cost += _SAME_VALUES / 4 if key in old.weights.scales else _SAME_VALUES
        costs[key] = cost
    nothing = _OWN_BUFFER if need.key in new.buffers else _ZEROS if need.may_be_zero else _NOTHING
    found = {Pick(""): Candidate(nothing, None, None)}
    ranks: Counter[str] = Counter()
    for key in sorted(costs, key=costs.__getitem__)[:_MOST]:
        family, shape = pattern(key), tuple(old.weights.real[key].shape)
        for number, (more, axis) in enumerate(_arrangements(shape, tuple(own.shape))):
            one = Candidate(costs[key] + more, View(key, 0, (axis,)), turns.get(key))
            found[Pick(family, ranks[family], number)] = one
        ranks[family] += 1
    return dict(sorted(found.items(), key=lambda item: item[1].cost))


@functools.lru_cache(maxsize=4096)
def _unlikeness(a: str, b: str) -> float:
    """From 0 to 1, by the last words of two keys."""
    ends = (re.findall("[a-z]+", " ".join(key.lower().split(".")[-2:])) for key in (a, b))
    ours, theirs = ({SYNONYMS.get(word, word) for word in words} for words in ends)
    return (leaf(a) != leaf(b)) / 3 + 2 / 3 * len(ours ^ theirs) / max(len(ours | theirs), 1)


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
