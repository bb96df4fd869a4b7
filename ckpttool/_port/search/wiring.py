"""The ways in which the rows of new matrices can be those of old ones with the same input.

A cost says how unusual a way is, and so how late the search tries it.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckpttool._port.search.regions import Copy, Factor, View, copy_between
from ckpttool._port.search.stand_ins import fused_place, may_be_padded, numbered
from ckpttool._port.search.survey import Matrix
from ckpttool._port.search.watching import Habits

MOST_PARTS = 4  # of one fused matrix
_RIVALS = 6  # of the matrices with one input, on either side
_UNSEEN = 2.0  # the cost of a cut that a model's code was not seen to make

Ranks = tuple[int, ...]
Rows = Sequence[tuple[int, Sequence[Factor]]]  # selections, one after the other: start and factors


class Wiring(NamedTuple):
    """How old matrices feed a new one, by their ranks and shares, so that it suits every block.

    A fused matrix has its parts in `groups` rounds, as in a `Cut`.
    """

    old: tuple[int, ...]  # several are joined, in this order
    new: tuple[int, ...] = (0,)  # several are cut from one, in this order
    old_groups: int = 1
    new_groups: int = 1
    shares: tuple[int, ...] = (1,)  # where both sides are fused, of each part in the old order
    order: tuple[int, ...] = ()  # and those parts in the new order
    transposed: int = 0  # the old rows are this many by so many, and the new ones the reverse
    is_padded: bool = False  # one has more rows, at its end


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


class MatrixPart(NamedTuple):
    old: Matrix
    new: Matrix
    old_rows: Rows
    new_rows: Rows
    size: int


def wirings(
    old: Sequence[Matrix], new: Sequence[Matrix], *, is_alone: bool
) -> Iterator[tuple[float, Wiring]]:
    """The plain ones first. `new[0]` is being placed, and the others follow it on its input."""
    rows = new[0].rows
    equal = [rank for rank, one in enumerate(old[:_RIVALS]) if one.rows == rows]
    own = fused_place(new[0].weight.key)
    equal.sort(
        key=lambda rank: own is not None and fused_place(old[rank].weight.key) not in (own, None)
    )
    yield from ((0.1 * place, Wiring((rank,))) for place, rank in enumerate(equal))
    fused: list[tuple[Ranks, Ranks]] = [(order, (0,)) for order in _sums(old, rows)]
    for rank, one in enumerate(old[:_RIVALS]):
        fused += (((rank,), order) for order in _sums(new, one.rows) if 0 in order)
    found = []
    for place, (olds, news) in enumerate(fused):
        is_joined = len(olds) > 1
        sizes = tuple(old[r].rows for r in olds) if is_joined else tuple(new[r].rows for r in news)
        for cost, groups in _rounds(sizes, (new[0] if is_joined else old[olds[0]]).habits):
            wiring = Wiring(olds, news, *((1, groups) if is_joined else (groups, 1)))
            found.append((cost + 0.3 * bool(equal) + min(0.02 * place, 0.2), wiring))
    yield from sorted(found, key=lambda one: one[0])
    if is_alone and len(old) == 1 and may_be_padded(old[0].rows, rows):
        yield 0.8, Wiring((0,), is_padded=True)
    for rank in equal[:2]:
        # One of several matrices on an input is seldom fused: its cuts are those of a `Rotary`.
        recuts = _recuts(rank, old[rank].habits, new[0].habits)
        yield from ((cost + 1.5 * (not is_alone), wiring) for cost, wiring in recuts)


def _sums(matrices: Sequence[Matrix], total: int) -> Iterator[Ranks]:
    """The ranks of several matrices with so many rows in all, in every order; the usual one first.

    A list of matrices, one for each head, counts as one part.
    """
    singles = [(rank,) for rank in range(min(len(matrices), _RIVALS))]
    lists: dict[str, list[int]] = {}
    for rank, one in enumerate(matrices):
        for name, _ in numbered(one.weight.key):
            lists.setdefault(name, []).append(rank)
    heads = [tuple(ranks) for ranks in lists.values() if len(ranks) > 1][:_RIVALS]
    for parts, least in ((heads, 1), (singles, 2)):
        for count in range(least, MOST_PARTS + 1):
            for chosen in itertools.combinations(parts, count):
                if sum(matrices[rank].rows for part in chosen for rank in part) == total:
                    usual = sorted(
                        chosen, key=lambda p: fused_place(matrices[p[0]].weight.key) or 0
                    )
                    yield from (sum(order, ()) for order in itertools.permutations(usual))


def _rounds(sizes: tuple[int, ...], habits: Habits) -> Iterator[tuple[float, int]]:
    """In how many rounds a fused matrix may hold parts of these sizes. Its own code mostly says."""
    most = math.gcd(*sizes)
    costs = {n: _UNSEEN + 0.5 for size in habits.sizes for n in (size, most // size or 1)}
    costs[1] = _UNSEEN / 2
    for cut in habits.cuts:
        ends, seen = (set(itertools.accumulate(one)) for one in (sizes, cut.sizes))
        if ends <= seen or seen <= ends:
            costs[cut.groups] = 0.0 if ends == seen else 0.4
    return ((cost, groups) for groups, cost in costs.items() if most % groups == 0)


def _recuts(rank: int, old: Habits, new: Habits) -> Iterator[tuple[float, Wiring]]:
    """Both sides are fused, but in another order or in other rounds."""
    rows = old.rows
    parts = {(rows // count,) * count for count in (2, 3) if rows % count == 0}
    parts.update(cut.sizes for cut in old.cuts if len(cut.sizes) <= MOST_PARTS)
    for cut in (cut for cut in new.cuts if len(cut.sizes) <= MOST_PARTS):
        parts.update(itertools.permutations(cut.sizes))
    for sizes in sorted(parts):
        shares = tuple(size // math.gcd(*sizes) for size in sizes)
        for place, order in enumerate(itertools.permutations(range(len(sizes)))):
            after = _rounds(tuple(sizes[number] for number in order), new)
            for (a, old_groups), (b, new_groups) in itertools.product(_rounds(sizes, old), after):
                # With three parts, even the same order lets a `Rotary` tell q and k from v.
                if place or old_groups != new_groups or len(sizes) == 3:
                    cost = 0.1 + a + b + 0.1 * bool(place)
                    yield cost, Wiring((rank,), (0,), old_groups, new_groups, shares, order)
    for size in sorted(old.sizes | new.sizes):
        if 1 < size < rows and rows % size == 0:
            yield _UNSEEN, Wiring((rank,), transposed=size)


def parts_of(
    wiring: Wiring, old: Sequence[Matrix], new: Sequence[Matrix]
) -> list[MatrixPart] | None:
    """The wiring's parts in the new order. None if it does not suit these matrices."""
    if max(wiring.old) >= len(old) or max(wiring.new) >= len(new):
        return None
    olds, news = [old[rank] for rank in wiring.old], [new[rank] for rank in wiring.new]
    if wiring.is_padded:
        first: Rows = [(0, [(size := min(olds[0].rows, news[0].rows), 1)])]
        is_uneven = olds[0].rows != news[0].rows and len(old) == len(new) == 1
        return [MatrixPart(olds[0], news[0], first, first, size)] if is_uneven else None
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
        MatrixPart(before[number][0], matrix, before[number][1], rows, sizes[number])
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


def rotaries(parts: Sequence[MatrixPart]) -> Iterator[tuple[float, Rotary]]:
    """The pairings of channels that could differ, among the parts that share one input."""
    if len(parts) not in (2, 3):
        return
    for spared in (2, 1, 0) if len(parts) == 3 else (2,):
        turned = [part for number, part in enumerate(parts) if number != spared]
        old = {size for part in turned for size in part.old.habits.sizes}
        new = {size for part in turned for size in part.new.habits.sizes}
        seen = sorted(size for size in old | new if size >= 4 and size % 2 == 0)
        most = math.gcd(*(part.size for part in turned))
        for head, width, to_halves in itertools.product(seen, seen, (True, False)):
            if most % head == 0 and width <= head:
                # Either pairing shows as an axis of half the width, in q and in k.
                sides = (one.habits for part in turned for one in (part.old, part.new))
                cost = 0.4 * sum(width // 2 not in habits.sizes for habits in sides)
                cost += 0.6 * (head not in old & new) + 0.2 * (width < head)
                cost += 0.6 * (head == turned[0].size == turned[1].size)  # a single head is rare
                yield cost + 0.1 * (spared != 2), Rotary(head, width, to_halves, spared)


def copies_of(
    part: MatrixPart, old: View | None, new: View | None, rotary: Rotary | None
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
