"""Pairing the tensors that hold the same bytes under different keys."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

from zlib_ng import zlib_ng

from ckpttool._base.keys import join, leaf, parent
from ckpttool._diff.pairing.layers import shape_of
from ckpttool._tensor.equality import same_tensor
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.storage import spans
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
    """A module's other keys, such as a bias of zeros, go where its proven ones went."""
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
