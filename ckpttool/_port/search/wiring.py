"""The ways in which the rows of new matrices can be those of old ones with the same input.

A cost says how unusual a way is, and so how late the search tries it.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ckpttool._port.search.regions import Copy, Factor, View, copy_between
from ckpttool._port.search.survey import Matrix

MOST_PARTS = 4  # of one fused matrix

Ranks = tuple[int, ...]
Rows = Sequence[tuple[int, Sequence[Factor]]]  # selections, one after the other: start and factors


class Wiring(NamedTuple):
    """It names matrices by their rank and parts by their shares, so it suits every block alike.

    A fused matrix has its parts in `groups` rounds: 1 for `q k v`, or one for each head.
    """

    old: tuple[int, ...]  # several are joined, in this order
    new: tuple[int, ...] = (0,)  # several are cut from one, in this order
    old_groups: int = 1
    new_groups: int = 1
    shares: tuple[int, ...] = (1,)  # where both sides are fused, of each part in the old order
    order: tuple[int, ...] = ()  # and those parts in the new order
    transposed: int = 0  # the old rows are this many by so many, and the new ones the reverse


class Rotary(NamedTuple):
    """q and k pair other channels: neighbours on one side, and i with i + d/2 on the other."""

    head: int
    width: int  # how many of a head's channels are turned
    to_halves: bool
    spared: int  # which of the parts is v

    def pieces(self, rows: int) -> list[tuple[Rows, Rows]]:
        """For each piece of q or k, its old rows and its new ones."""
        heads, half = (rows // self.head, self.head), self.width // 2
        old = [(2, 1), (half, 2)] if self.to_halves else [(half, 1), (2, half)]
        rest: Rows = [(self.width, [heads, (self.head - self.width, 1)])]
        turned: tuple[Rows, Rows] = [(0, [heads, *old])], [(0, [heads, (self.width, 1)])]
        return [turned, (rest, rest)] if self.width < self.head else [turned]


class Part(NamedTuple):
    old: Matrix
    new: Matrix
    old_rows: Rows
    new_rows: Rows
    size: int


def wirings(old: Sequence[Matrix], new: Sequence[Matrix]) -> Iterator[tuple[float, Wiring]]:
    """The plain ones first. `new[0]` is being placed, and the others follow it on its input."""
    rows, seen = new[0].rows, {size for one in (*old, *new) for size in one.sizes}
    equal = [rank for rank, one in enumerate(old) if one.rows == rows]
    yield from ((0.1 * place, Wiring((rank,))) for place, rank in enumerate(equal))
    fused: list[tuple[Ranks, Ranks]] = [
        (order, (0,)) for order in _sums([one.rows for one in old], rows)
    ]
    for rank, one in enumerate(old):
        fused += (((rank,), o) for o in _sums([n.rows for n in new], one.rows) if 0 in o)
    costs = [bool(equal) + 0.05 * place for place in range(len(fused))]
    yield from ((cost, Wiring(*pair)) for cost, pair in zip(costs, fused, strict=True))
    for cost, (olds, news) in zip(costs, fused, strict=True):
        is_joined = len(olds) > 1
        sizes = [old[rank].rows for rank in olds] if is_joined else [new[r].rows for r in news]
        for more, groups in _groups(sizes, new[0].sizes if is_joined else old[olds[0]].sizes, seen):
            yield cost + more, Wiring(olds, news, *((1, groups) if is_joined else (groups, 1)))
    for rank in equal[:2]:
        yield from _recuts(rank, old[rank], new[0], seen)


def _sums(sizes: Sequence[int], total: int) -> Iterator[tuple[int, ...]]:
    """The ranks of several sizes that add up to the total, in every order."""
    for count in range(2, MOST_PARTS + 1):
        for ranks in itertools.combinations(range(len(sizes)), count):
            if sum(sizes[rank] for rank in ranks) == total:
                yield from itertools.permutations(ranks)


def _groups(
    sizes: Sequence[int], own: Collection[int], seen: Collection[int]
) -> Iterator[tuple[float, int]]:
    """The numbers of rounds, above 1, that the shapes in the fused side's code suggest."""
    most = math.gcd(*sizes)
    for groups in sorted({most, *seen, *(most // size for size in seen if size)} - {0, 1}):
        if most % groups == 0:
            signs = (groups in own) + (most // groups in own or sum(sizes) // groups in own)
            yield 2.0 - 0.6 * signs, groups


def _recuts(
    rank: int, old: Matrix, new: Matrix, seen: Collection[int]
) -> Iterator[tuple[float, Wiring]]:
    """Both sides are fused, but in another order or in other rounds."""
    rows = old.rows
    cuts = [(1,) * count for count in range(2, MOST_PARTS + 1) if rows % count == 0]
    narrow = {
        *seen,
        *(a * b for a in old.sizes & new.sizes for b in seen),
    }  # k and v, for few heads
    cuts += [(rows // k - 2, 1, 1) for k in sorted(narrow) if 1 < k < rows / 3 and rows % k == 0]
    for shares in cuts:
        unit = rows // sum(shares)
        sizes = [share * unit for share in shares]
        is_seen = unit in seen or (len(shares) in seen and max(shares) == 1)
        base = 1.5 - is_seen + 0.7 * (len(shares) > 3) + 0.3 * (sizes[0] not in seen)
        before, after = ([(0.0, 1), *_groups(sizes, one.sizes, seen)] for one in (old, new))
        orders = list(itertools.permutations(range(len(shares))))
        for (a, old_groups), (b, new_groups), order in itertools.product(before, after, orders):
            is_same = old_groups == new_groups and order == orders[0]
            if not is_same or len(shares) == 3:  # which lets a `Rotary` tell q and k from v
                cost = base + a + b + 0.5 * (order != orders[0])
                yield cost, Wiring((rank,), (0,), old_groups, new_groups, shares, order)
    for size in sorted(seen):
        if 1 < size < rows and rows % size == 0:
            yield 2.0, Wiring((rank,), transposed=size)


def parts_of(wiring: Wiring, old: Sequence[Matrix], new: Sequence[Matrix]) -> list[Part] | None:
    """The wiring's parts in the new order. None if it does not suit these matrices."""
    if max(wiring.old) >= len(old) or max(wiring.new) >= len(new):
        return None
    olds, news = [old[rank] for rank in wiring.old], [new[rank] for rank in wiring.new]
    total = sum(one.rows for one in olds)
    sizes = [one.rows for one in max(olds, news, key=len)]
    if len(sizes) == 1:
        sizes = [total // sum(wiring.shares) * share for share in wiring.shares]
    rounds = math.lcm(wiring.old_groups, wiring.new_groups, wiring.transposed or 1)
    if not total == sum(sizes) == sum(one.rows for one in news) or math.gcd(*sizes) % rounds:
        return None
    order = wiring.order or range(len(sizes))
    before = _cut(olds, sizes, wiring.old_groups)
    if count := wiring.transposed:
        before = [(olds[0], [(0, [(total // count, 1), (count, total // count)])])]
    after = _cut(news, [sizes[number] for number in order], wiring.new_groups)
    return [
        Part(before[number][0], matrix, before[number][1], rows, sizes[number])
        for number, (matrix, rows) in zip(order, after, strict=True)
    ]


def _cut(
    matrices: Sequence[Matrix], sizes: Sequence[int], groups: int
) -> list[tuple[Matrix, Rows]]:
    if len(matrices) == len(sizes):
        return [(matrix, []) for matrix in matrices]
    spans = zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)
    each = groups, sum(sizes) // groups
    return [
        (matrices[0], [(start // groups, [each, (size // groups, 1)])]) for start, size in spans
    ]


def rotaries(parts: Sequence[Part]) -> Iterator[tuple[float, Rotary]]:
    """The pairings of channels that could differ, among the parts that share one input."""
    if len(parts) not in (2, 3):
        return
    old, new = parts[0].old.sizes, parts[0].new.sizes
    seen = {size for size in old | new if size >= 4 and size % 2 == 0}
    for spared in (2, 1, 0) if len(parts) == 3 else (2,):
        most = math.gcd(*(part.size for n, part in enumerate(parts) if n != spared))
        for head, width, to_halves in itertools.product(sorted(seen), sorted(seen), (True, False)):
            if most % head == 0 and width <= head:
                doubts = (head not in old & new) + (width // 2 not in old | new) + (head == most)
                cost = 0.6 + 0.5 * doubts + 0.7 * (width < head) + 0.2 * (spared != 2)
                yield cost, Rotary(head, width, to_halves, spared)


def copies_of(
    part: Part, old: View | None, new: View | None, rotary: Rotary | None
) -> list[Copy] | None:
    """The copies for a part's weight or bias. None if strides cannot say them."""
    copies = []
    for old_rows, new_rows in rotary.pieces(part.size) if rotary else [((), ())]:
        source = selected(old, [*part.old_rows, *old_rows])
        target = selected(new, [*part.new_rows, *new_rows])
        copy = source and target and copy_between(source, target)
        if not copy:
            return None
        copies.append(copy)
    return copies


def selected(view: View | None, rows: Rows) -> View | None:
    for start, factors in rows:
        view = view and view.taking(0, start, factors)
    return view
