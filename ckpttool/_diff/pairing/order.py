"""What is known of the order of layers: from their numbers, from custom, and from the file."""

import functools
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from ckpttool._base.keys import leaf, parent
from ckpttool._conventions import words
from ckpttool._diff.pairing.layers import Layer, Segment, end_of

Pairs = dict[Layer, Layer]


class Relation(NamedTuple):
    sign: int  # -1 if the first comes first
    basis: Literal["index", "number", "custom"]


def relation(x: Layer, y: Layer) -> Relation | None:
    """Which of two layers of one side comes first, as far as their names tell."""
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
    """The layers in the order that their names give, if these give every place."""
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
    """Whether x is named for a role that models declare in any order, and y for something else.

    A numbered y follows the custom, but there is none for a gate and its partner.
    """
    roles = x.segments[-1].words & words.ANY_ORDER - y.words
    return "gate" in roles or bool(roles and not y.segments[-1].numbers)


def _place(position: int | None) -> int:
    return ~position if position and position < 0 else position or 0
