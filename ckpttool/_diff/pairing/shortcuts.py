"""The renames that need no search: equal bytes, another prefix, and shifted indices."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from ckpttool._base.keys import ancestors, is_index, join, leaf, parent
from ckpttool._diff.pairing.layers import are_opposed, layers_of, place_of, shape_of
from ckpttool._tensor.lazy import LazyTensor, without_ones
from ckpttool._tensor.storage import spans
from ckpttool._tensor.tree import same_tensor
from ckpttool._tensor.views import packed

_TOO_MANY_FOR_CHANCE = 2000


def equal_tensors(
    ours: Mapping[str, LazyTensor], theirs: Mapping[str, LazyTensor]
) -> dict[str, str]:
    """Pair the tensors whose bytes no other on either side has."""
    shapes = {t.shape for t in ours.values()} & {t.shape for t in theirs.values()}
    shapes = {shape for shape in shapes if math.prod(shape) > 1}  # scalars agree by chance
    holders: list[dict[Hashable, str | None]] = [{}, {}]
    for found, side in zip(holders, (ours, theirs), strict=True):
        for key, tensor in side.items():
            if tensor.shape in shapes:
                mark = _fingerprint(tensor)
                found[mark] = None if mark in found else key
    pairs = {
        old: new
        for mark, old in holders[0].items()
        if old is not None and (new := holders[1].get(mark)) is not None and new != old
    }
    if len(pairs) > _TOO_MANY_FOR_CHANCE:  # chance makes a pair or two of equal CRCs, not thousands
        return pairs
    return {old: new for old, new in pairs.items() if same_tensor(ours[old], theirs[new])}


def companions(
    moves: Mapping[str, str], a: Mapping[str, Any], b: Mapping[str, Any]
) -> dict[str, str]:
    """Move a module's other keys, such as a bias of zeros, to where its proven keys went."""
    if len(moves) == len(a):
        return {}
    went_to = {parent(old): parent(new) for old, new in moves.items() if leaf(old) == leaf(new)}
    found, taken = {}, set(moves.values())
    for old in a:
        if old not in moves and parent(old) in went_to:
            new = join(went_to[parent(old)], leaf(old))
            if new in b and new not in taken and shape_of(a[old]) == shape_of(b[new]):
                found[old] = new
                taken.add(new)
    return found


def _fingerprint(tensor: LazyTensor) -> Hashable:
    data = packed(tensor)
    crc = data.crc
    if crc is None:
        crc = 0
        for start, size in spans(data.nbytes, data.block_size):
            crc = zlib_ng.crc32(data.read(start, size), crc)
    return tensor.shape, tensor.dtype.name, crc


class LooseKeys(NamedTuple):
    entries: Mapping[str, Any]  # without those that have a partner already
    loose: Sequence[str]  # the keys that the other side lacks
    is_ordered: Callable[[], bool]  # whether the order of the entries is the model's
    spare: Collection[str] = ()  # keys that are tied to an earlier one


def has_namesakes(a: LooseKeys, b: LooseKeys) -> bool:
    """Whether one renamed layer has a sibling of its shape that keeps its name."""
    if not share_keys(a, b) or len(paths := {place_of(key)[0] for key in a.loose}) > 1:
        return False
    above, shapes = parent(min(paths)), {shape_of(a.entries[key]) for key in a.loose}
    kept = (key for key in a.entries if key in b.entries and shape_of(a.entries[key]) in shapes)
    return any(parent(place_of(key)[0]) == above for key in kept)


def share_keys(a: LooseKeys, b: LooseKeys) -> bool:
    return len(a.loose) < len(a.entries) and len(b.loose) < len(b.entries)


def under_other_indices(a: LooseKeys, b: LooseKeys) -> dict[str, str] | None:
    """Return the moves if the sides are the same, key for key, except for rising indices."""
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


def under_another_prefix(a: LooseKeys, b: LooseKeys) -> dict[str, str] | None:
    """Return the moves if the loose keys differ only in a prefix, as `old.` and `new.` do."""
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
    """Return the longest module path above all of the keys, with its dot."""
    first, last = min(keys), max(keys)
    return next((f"{path}." for path in ancestors(first) if last.startswith(f"{path}.")), "")
