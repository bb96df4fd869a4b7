"""The two usual renames, which need no search: another prefix, and other indices."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool._base.keys import ancestors, is_index, parent
from ckpttool._diff.pairing.layers import (
    are_opposed,
    layers_of,
    place_of,
    shape_of,
    without_ones,
)


class Side(NamedTuple):
    entries: Mapping[str, Any]  # without those that have a partner already
    loose: Sequence[str]  # the keys that the other side lacks
    is_ordered: Callable[[], bool]  # whether the order of the entries is the model's
    spare: Collection[str] = ()  # keys that are tied to an earlier one


def has_namesakes(a: Side, b: Side) -> bool:
    """Whether one renamed layer has a sibling of its shape that keeps its name."""
    if not share_keys(a, b) or len(paths := {place_of(key)[0] for key in a.loose}) > 1:
        return False
    above, shapes = parent(min(paths)), {shape_of(a.entries[key]) for key in a.loose}
    kept = (key for key in a.entries if key in b.entries and shape_of(a.entries[key]) in shapes)
    return any(parent(place_of(key)[0]) == above for key in kept)


def share_keys(a: Side, b: Side) -> bool:
    return len(a.loose) < len(a.entries) and len(b.loose) < len(b.entries)


def under_other_indices(a: Side, b: Side) -> dict[str, str] | None:
    """A shift needs no search if the sides are the same, key for key, but for rising indices."""
    if len(a.entries) != len(b.entries) or not share_keys(a, b):
        return None
    moves = {}
    places: dict[str, tuple[int, int]] = {}  # the last pair of indices in each list
    for (old, ours), (new, theirs) in zip(a.entries.items(), b.entries.items(), strict=True):
        x, y = old.split("."), new.split(".")
        if len(x) != len(y) or shape_of(ours) != shape_of(theirs):
            return None
        for at, pair in enumerate(zip(x, y, strict=True)):
            if is_index(pair[0]) and is_index(pair[1]):
                here, holder = (int(pair[0]), int(pair[1])), ".".join(x[:at])
                last = places.get(holder, here)
                if here != last and (here[0] <= last[0] or here[1] <= last[1]):
                    return None
                places[holder] = here
            elif pair[0] != pair[1]:
                return None
        if old != new:
            moves[old] = new
    return moves


def under_another_prefix(a: Side, b: Side) -> dict[str, str] | None:
    """The usual case, which needs no search: the same names, with `old.` for `new.`."""
    if len(a.loose) != len(b.loose):
        return None
    old, new = (_common_prefix(side.loose) for side in (a, b))
    moves = {key: new + key[len(old) :] for key in a.loose}
    if set(moves.values()) != set(b.loose):
        return None
    shapes = [(shape_of(a.entries[o]), shape_of(b.entries[n])) for o, n in moves.items()]
    same = len(shapes) - sum(
        sorted(without_ones(x)) != sorted(without_ones(y)) for x, y in shapes if x != y
    )
    x, y = (
        layers_of([key], s.entries)[0] for key, s in zip(min(moves.items()), (a, b), strict=True)
    )
    return moves if 2 * same > len(moves) and not are_opposed(x, y) else None


def _common_prefix(keys: Sequence[str]) -> str:
    """With its dot."""
    first, last = min(keys), max(keys)
    return next((f"{path}." for path in ancestors(first) if last.startswith(f"{path}.")), "")
