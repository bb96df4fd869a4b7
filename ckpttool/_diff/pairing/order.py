"""What is known of the order of layers: from their numbers, from custom, and from the file."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from ckpttool._base.keys import leaf, parent
from ckpttool._conventions import words
from ckpttool._diff.pairing.layers import Layer, Segment, end_of, template

Pairs = dict[Layer, Layer]


class Relation(NamedTuple):
    sign: int  # -1 if the first comes first
    basis: Literal["index", "number", "custom"]


def relation(x: Layer, y: Layer) -> Relation | None:
    """Tell which of two layers of one side comes first, as far as their names show."""
    for ours, theirs in zip(x.segments, y.segments, strict=False):
        if ours.text == theirs.text:
            continue
        if ours.stem == theirs.stem and ours.numbers != theirs.numbers:
            sign = -1 if ours.numbers < theirs.numbers else 1
            return Relation(sign, "index" if ours.stem == "#" else "number")
        return Relation(sign, "custom") if (sign := _by_custom(ours, theirs)) else None
    return None


def _by_custom(x: Segment, y: Segment) -> int:
    for run in words.RUNS:
        ours, theirs = ([at for at, word in enumerate(run) if word in one.words] for one in (x, y))
        if len(ours) == len(theirs) == 1 and ours != theirs:
            return -1 if ours < theirs else 1
    return (end_of(x) > end_of(y)) - (end_of(x) < end_of(y))


def by_names(layers: Sequence[Layer]) -> list[Layer] | None:
    """Sort the layers by what their names show. Returns None if that leaves a place open."""
    result = sorted(layers, key=lambda layer: layer.natural)
    if not _is_ascending(result):
        result.sort(key=functools.cmp_to_key(lambda x, y: (relation(x, y) or (0,))[0]))
        return result if _is_ascending(result) else None
    return result


def _is_ascending(layers: Sequence[Layer]) -> bool:
    return all((relation(x, y) or (0,))[0] < 0 for x, y in pairwise(layers))


def looks_ordered(entries: Mapping[str, Any]) -> bool:
    """Whether keys are as a model gave them. They may have been through a format that sorts."""
    by_dtype: dict[Any, list[str]] = {}
    for key, value in entries.items():
        by_dtype.setdefault(getattr(value, "dtype", None), []).append(key)
    if all(keys == sorted(keys) for keys in by_dtype.values()):
        return False
    votes = 0
    for first, second in pairwise(entries):  # torch puts a weight right before its bias
        if leaf(second) == "bias" and f"{parent(second)}.weight" in entries:
            votes += 1 if parent(first) == parent(second) else -1
    return votes >= 0


def mark_positions(sides: Sequence[Sequence[Layer]], are_ordered: Sequence[bool]) -> bool:
    """Number the layers of both sides, if their sequences of kinds and shapes agree throughout.

    A tensor that is a layer of its own has a sequence apart, as torch lists those before a module's
    children. The last layer may differ, as a new head does.
    """
    for side, is_ordered in zip(sides, are_ordered, strict=True):
        for rank, layer in enumerate(side if is_ordered else ()):
            layer.rank = rank
    agree = []
    for is_lone in (False, True):
        own = ([layer for layer in side if ("" in layer.keys) == is_lone] for side in sides)
        a, b = (s if known else by_names(s) for s, known in zip(own, are_ordered, strict=True))
        pairs = list(zip(a, b, strict=True)) if a and b and len(a) == len(b) else []
        agree.append(bool(pairs) and all(x.sizes == y.sizes for x, y in pairs[:-1]))
        for position, (x, y) in enumerate(pairs if agree[-1] else ()):
            x.position = y.position = ~position if is_lone else position
    return agree[0]


def in_sequence(ours: Sequence[Layer], theirs: Sequence[Layer]) -> Pairs | None:
    """Pair the first with the first, and so on; None unless that is the one order of both."""
    a, b = by_names(ours), by_names(theirs)
    named = dict(zip(a, b, strict=True)) if a and b else None
    places = {layer.position: layer for layer in theirs}
    if None in places or places.keys() != {layer.position for layer in ours}:
        return None if named and any(map(_may_count_down, named.items())) else named
    listed = {x: places[x.position] for x in sorted(ours, key=lambda x: _place(x.position))}
    if any(_may_count_down(pair) for pair in listed.items() if None in (one.rank for one in pair)):
        return None  # a side without an order got its positions from these very numbers
    if named:
        return named if named == listed else None
    paths = {layer.path for layer in theirs}
    for x, y in listed.items():
        if x.path != y.path and x.path in paths and all(s.stem != "#" for s in x.segments):
            return None  # `fc1` is `fc1`, wherever it is declared
        if _has_one_role(x, y) or _has_one_role(y, x):
            return None
    neighbours = (*pairwise(listed), *pairwise(listed.values()))
    return None if any((relation(*pair) or (0,))[0] > 0 for pair in neighbours) else listed


def _may_count_down(pair: tuple[Layer, Layer]) -> bool:
    ours, theirs = (
        [one.stem for one in layer.segments if one.numbers and one.words & words.MAY_COUNT_DOWN]
        for layer in pair
    )
    return ours != theirs


def _has_one_role(x: Layer, y: Layer) -> bool:
    """Whether x has a role that models declare in any order, and y's name lacks that role.

    A numbered y is taken to follow the usual order, but a gate and its partner have no usual order.
    """
    roles = x.segments[-1].words & words.ANY_ORDER - y.words
    return "gate" in roles or bool(roles and not y.segments[-1].numbers)


def _place(position: int | None) -> int:
    return ~position if position and position < 0 else position or 0


# Layers that lie side by side, as two heads or a pyramid's levels do. Order cannot pair those.

Pair = tuple[Layer, Layer]

_FARTHEST = 64  # layers between two that are still looked at


def by_order_alone(pairs: Pairs, sides: Sequence[Sequence[Layer]]) -> list[Pair]:
    """Return the pairs of parallel layers that neither a word nor a number tells apart."""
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


def parallel_among(layers: Sequence[Layer]) -> Callable[[Layer, Layer], bool]:
    """Return a test of whether two of these layers, of one shape, may lie side by side."""
    own = _Sequence(layers)
    return lambda x, y: (
        x.path in own.places and y.path in own.places and _are_parallel((x, x), (y, y), (own, own))
    )


class _Sequence:
    """One side's layers that have a matrix, in the order in which they seem to come."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        own = [layer for layer in layers if len(layer.weight) > 1 and all(layer.weight)]
        if own and own[0].rank is None:
            own = by_names(own) or sorted(own, key=lambda layer: layer.natural)
        self.layers = own
        self.places = {layer.path: place for place, layer in enumerate(own)}

    def may_end_in_two(self, x: Layer, y: Layer) -> bool:
        """Whether these two may be parallel heads: last layers whose names give no order."""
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
    """Return the words of the first segment in which two paths differ. An index has its list's."""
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
    """Yield what the two names of each pair have in common: words, and the numbers that vary."""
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
