"""Recognising a tensor's rows and columns wherever they went. Importing this imports numpy.

A line's hash is the sum of its elements' hashes, so it stays the same in any order of them.
"""

import math
from typing import Any

import numpy as np

from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.storage import BLOCK, spans
from ckpttool._tensor.views import packed
from ckpttool._weights.transforms.rearrange import Rearrange

_NAMES = "abcdefgh"


def line_hashes(tensor: LazyTensor) -> list[Any]:
    """Return the hashes of the rows, and for a matrix those of the columns too."""
    rows, width = tensor.shape[0], tensor.dtype.itemsize
    data, row = packed(tensor), tensor.nbytes // rows
    is_matrix = len(tensor.shape) == 2 and width <= 8
    across, down = [], np.zeros(tensor.shape[1] if is_matrix else 0, np.uint64)
    for span in spans(data.nbytes, row * max(1, BLOCK // 4 // row)):
        bits = np.frombuffer(data.read(*span), f"u{min(width, 8)}").astype(np.uint64)
        bits *= np.uint64(0x9E3779B97F4A7C15)
        bits ^= bits >> np.uint64(29)
        bits = bits.reshape(span[1] // row, -1)
        across.append(bits.sum(1))
        if is_matrix:
            down += bits.sum(0)
    return [np.concatenate(across), down][: 1 + is_matrix]


def places_of(lines: Any, among: Any) -> Any | None:
    """Return where each of the `lines` is `among` the others, or None if they are not the same."""
    ours, theirs = (np.argsort(side, kind="stable") for side in (lines, among))
    if len(lines) != len(among) or (lines[ours] != among[theirs]).any():
        return None
    places = np.empty_like(ours)
    places[ours] = theirs
    return places


def as_pattern(places: Any) -> Rearrange | None:
    """The rearrangement of the first axis whose row i is the old row `places[i]`, if there is one.

    Such a permutation counts through some digits of the old row's number in another order.
    """
    digits: list[tuple[int, int]] = []  # (step in the old rows, size), the fastest first
    done = 1
    while done < len(places) and len(digits) < len(_NAMES):
        run = places[::done]
        breaks = np.flatnonzero(run != np.arange(len(run)) * run[1])
        size = int(breaks[0]) if len(breaks) else len(run)
        if size < 2:
            return None
        digits.append((int(run[1]), size))
        done *= size
    old = sorted(digits, reverse=True)
    if math.prod(size for _, size in old) != len(places):
        return None
    counted = np.arange(len(places)).reshape([size for _, size in old])
    if (counted.transpose([old.index(digit) for digit in digits[::-1]]).ravel() != places).any():
        return None
    names = dict(zip(old, _NAMES, strict=False))
    before, after = (" ".join(names[digit] for digit in side) for side in (old, digits[::-1]))
    # The slowest digit is left to the shape, so that one pattern suits any number of heads.
    return Rearrange(f"({before}) ... -> ({after}) ...", tuple((names[d], d[1]) for d in old[1:]))
