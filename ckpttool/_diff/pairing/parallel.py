"""Layers that lie side by side, as two heads or a pyramid's levels do. Order cannot pair those."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise

from ckpttool._conventions import words
from ckpttool._diff.pairing.layers import Layer, template
from ckpttool._diff.pairing.order import Pairs, by_names

Pair = tuple[Layer, Layer]

_FARTHEST = 64  # layers between two that are still looked at


def by_order_alone(pairs: Pairs, sides: Sequence[Sequence[Layer]]) -> list[Pair]:
    """The pairs of parallel layers that no word, and no number that stays, tells apart."""
    sequences = [_Sequence(layers) for layers in sides]
    alike: dict[Hashable, list[Pair]] = {}
    for x in sequences[0].layers:
        if x in pairs and pairs[x].path in sequences[1].places:
            alike.setdefault(x.shapes, []).append((x, pairs[x]))
    doubted: list[Pair] = []
    for group in alike.values():
        runs = [group[:1]]
        for first, second in pairwise(group):
            if not _are_parallel(first, second, sequences):
                runs.append([])
            runs[-1].append(second)
        for run in (run for run in runs if len(run) > 1):
            marks = list(_marks(run))
            counts = Counter(marks)
            doubted += (pair for pair, mark in zip(run, marks, strict=True) if counts[mark] > 1)
    return doubted


class _Sequence:
    """One side's layers that have a matrix, in the order in which they seem to come."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        own = [layer for layer in layers if len(layer.weight) > 1 and all(layer.weight)]
        if own and own[0].rank is None:
            own = by_names(own) or sorted(own, key=lambda layer: layer.natural)
        self.layers = own
        self.places = {layer.path: place for place, layer in enumerate(own)}

    def may_end_in_two(self, x: Layer, y: Layer) -> bool:
        """Whether these are among its last layers, under names that tell nothing of an order."""
        first = min(self.places[one.path] for one in (x, y))
        are_last = first > 0 and all(one.weight == x.weight for one in self.layers[first:])
        is_first = self.layers[0].weight == x.weight  # as in a plain stack of one width
        return (
            are_last
            and not is_first
            and not any(map(_tells_a_place, _parting(x, y)))
            and x.numbers == y.numbers
        )

    def may_lead(self, x: Layer, y: Layer) -> bool:
        """Whether the outputs of one could become the other's inputs, through those between."""
        outputs, inputs, *kernel = x.weight
        may_be_grouped = math.prod(kernel) > 1 and outputs % inputs == 0
        if outputs == inputs or may_be_grouped:
            return True
        start, end = sorted(self.places[one.path] for one in (x, y))
        between = [one.weight for one in self.layers[start + 1 : min(end, start + _FARTHEST)]]
        # In numbered blocks anything may take the outputs, as attention takes the keys.
        is_taken = x.numbers != y.numbers or any(outputs % shape[1] == 0 for shape in between)
        return is_taken and any(shape[0] == inputs for shape in between)


def _parting(x: Layer, y: Layer) -> tuple[frozenset[str], frozenset[str]]:
    """The words with which two paths part. An index has those of its list."""
    held: frozenset[str] = frozenset()
    for ours, theirs in zip(x.segments, y.segments, strict=False):
        if ours.text != theirs.text:
            return ours.words or held, theirs.words or held
        held = ours.words if ours.text.endswith("s") else frozenset()
    return frozenset(), frozenset()


def _tells_a_place(own: frozenset[str]) -> bool:
    places = words.FIRST.union(words.LAST, *words.RUNS, ["hidden", "mid"])
    return not own.isdisjoint(places)


def _are_parallel(first: Pair, second: Pair, sequences: Sequence[_Sequence]) -> bool:
    sides = list(zip(first, second, strict=True))
    for x, y in sides:
        ours, theirs = _parting(x, y)
        if ours & theirs & (words.BRANCHES | words.LEVELS):
            return True
        if ours != theirs and ours & words.ANY_ORDER and theirs & words.ANY_ORDER:
            return True
    if all(own.may_end_in_two(*side) for own, side in zip(sequences, sides, strict=True)):
        return True
    return not any(own.may_lead(*side) for own, side in zip(sequences, sides, strict=True))


def _marks(run: Sequence[Pair]) -> Iterator[Hashable]:
    """What the two names of each pair have in common: words, and the numbers that vary."""
    constant = [
        set.intersection(*({*enumerate(pair[side].numbers)} for pair in run)) for side in (0, 1)
    ]
    for pair in run:
        ours, theirs = (
            tuple(n for at, n in enumerate(layer.numbers) if (at, n) not in same)
            for layer, same in zip(pair, constant, strict=True)
        )
        yield (pair[0].words & pair[1].words) - words.GENERIC, ours if ours == theirs else ()


def levels_in_doubt(pairs: Pairs, layers: Sequence[Layer]) -> list[Pair]:
    """Where shapes show one list to be numbered the other way, lists of alike layers may be too.

    Then all of those lists are in doubt, since one with unchanged names would fit as it is.
    """
    lists: dict[Hashable, list[Pair]] = {}
    for x, y in sorted(pairs.items(), key=lambda pair: pair[0].natural):
        lists.setdefault((template(x.path), template(y.path)), []).append((x, y))
    turned = [
        own
        for own in lists.values()
        if own[1:] and own[0][0].has_matrix
        and all(first[1].natural > second[1].natural for first, second in pairwise(own))
    ]  # fmt: skip
    if not turned:
        return []
    longest = max(map(len, turned)) + 2  # a pyramid may have extra levels on top
    counts = Counter((template(one.path), one.shapes) for one in layers if one.has_matrix)
    alike = {name for (name, _), count in counts.items() if 1 < count <= longest}
    doubted = {template(own[0][0].path) for own in turned} | alike if alike else set()
    return [(x, y) for x, y in pairs.items() if template(x.path) in doubted]
