"""Recognising the input of a matrix by two numbers for each of its channels.

They are blind to memory layout, to the order of tokens and to padding with zeros, which differ
between implementations. They do show the order of the channels, on which the weight depends.
"""

import functools
import itertools
import math
from typing import Any

import numpy as np
import torch

from ckpttool._port.search.regions import Factor
from ckpttool._port.search.watching import Product

Profile = Any  # a numpy array: each channel's sum, and then each channel's length


def profile_of(product: Product) -> Profile:
    values = product.input
    values = (values.abs() if values.is_complex() else values).float()
    others = [axis for axis in range(values.ndim) if axis not in product.channels]
    both = torch.stack([values.sum(others), values.square().sum(others).sqrt()])
    return both.flatten(1).cpu().double().numpy()


def distances(known: Any, profile: Profile) -> Any:
    """How far a profile is from each of a stack of them, relative to its size."""
    with np.errstate(all="ignore"):
        gaps, sizes = np.square(known - profile).sum(-1), np.square(profile).sum(-1) + 1e-60
        # After a norm layer the sums may cancel, so they are measured against the lengths too.
        squares = np.maximum(gaps[..., 0] / sizes.sum(), gaps[..., 1] / sizes[1])
        return np.sqrt(np.nan_to_num(squares, nan=math.inf))


def reordering(old: Profile, new: Profile, limit: float) -> tuple[Factor, ...] | None:
    """How to count through the old channels so that they are the new ones.

    Flattening (channels, height, width) in another order gives such a difference.
    """
    count = old.shape[1]
    if distances(np.sort(old), np.sort(new)) > limit:
        return None
    glance = np.random.default_rng(0).integers(count, size=64)
    for factors in _reorderings(count):
        sizes, strides = zip(*factors, strict=True)
        places = np.array(strides) @ np.array(np.unravel_index(glance, sizes))
        if distances(old[:, places], new[:, glance]) <= 10 * limit:
            places = np.array(strides) @ np.indices(sizes).reshape(len(sizes), -1)
            if distances(old[:, places], new) <= limit:
                return factors
    return None


@functools.lru_cache(maxsize=64)
def _reorderings(count: int) -> list[tuple[Factor, ...]]:
    """Each way to see so many channels as two or three axes, and to permute those."""
    found: list[tuple[Factor, ...]] = [((count // a, 1), (a, count // a)) for a in divisors(count)]
    for a in divisors(count):
        for b in divisors(count // a):
            axes = (a, count // a), (b, count // a // b), (count // a // b, 1)
            found += itertools.islice(itertools.permutations(axes), 1, None)
    return found


def divisors(number: int) -> list[int]:
    """All but 1 and the number itself."""
    small = [one for one in range(2, math.isqrt(number) + 1) if number % one == 0]
    return sorted({*small, *(number // one for one in small)})
