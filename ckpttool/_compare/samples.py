"""Samples of one model's activations, among which another's are found by their content."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_SAMPLED = 512  # elements of each activation
_GLANCE = 48  # of those, to choose among the known activations
_FOUND = 1e-3  # a gap below which there is no need to look on

Shape = tuple[int, ...]


class Samples:
    def __init__(self) -> None:
        self._known: dict[int, dict[Shape, list[Any]]] = {}  # by number of elements
        self._glances: dict[Shape, Any] = {}

    def add(self, tensor: Tensor, values: Any) -> None:
        """`values` is the tensor's sample."""
        shapes = self._known.setdefault(tensor.numel(), {})
        shapes.setdefault(_squeezed(tensor.shape), []).append(_tamed(values))

    def least_gap(self, tensor: Tensor, values: Any) -> float:
        """To the nearest known one, with the tensor's axes in any order that suits."""
        own, shapes = _squeezed(tensor.shape), self._known.get(tensor.numel(), {})
        best, samples = math.inf, {tuple(range(len(own))): _tamed(values)}
        for shape in sorted(shapes, key=own.__ne__):
            if shape not in self._glances:
                self._glances[shape] = np.stack([one[:_GLANCE] for one in shapes[shape]])
            for order in _orders(own, shape):
                if order not in samples:
                    samples[order] = _tamed(sampled(tensor.squeeze().permute(order)))
                gaps = np.abs(self._glances[shape] - samples[order][:_GLANCE]).sum(1)
                best = min(best, _relative(samples[order], shapes[shape][gaps.argmin()]))
                if best < _FOUND:
                    return best
        return best


@functools.lru_cache(maxsize=256)
def _places(numel: int, device: torch.device) -> Tensor:
    """The same scattered places for every tensor of this size."""
    random = np.random.default_rng(numel)
    places = (
        random.permutation(numel) if numel <= _SAMPLED else random.integers(numel, size=_SAMPLED)
    )
    return torch.from_numpy(places).to(device)


def sampled(tensor: Tensor) -> Any:
    """A few elements, as a numpy array."""
    places = _places(tensor.numel(), tensor.device)
    if tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous():
        return tensor.numpy(force=True).take(places.numpy()).astype(float)  # far quicker
    tensor = tensor if tensor.element_size() > 1 else tensor.float()
    return tensor.take(places).to("cpu", torch.float64).numpy(force=True)


def gap_between(a: Any, b: Any) -> float:
    """Of two samples from tensors of one size."""
    return _relative(_tamed(a), _tamed(b))


def _tamed(values: Any) -> Any:
    """Masks are minus infinity to some models, and merely very low to others."""
    return values if np.abs(values).max() < 1e30 else np.nan_to_num(values).clip(-1e30, 1e30)


def _relative(a: Any, b: Any) -> float:
    gap = a - b
    return math.sqrt(size / max(a @ a, b @ b)) if (size := gap @ gap) else 0.0


def _squeezed(shape: Sequence[int]) -> Shape:
    return tuple(size for size in shape if size != 1)


@functools.lru_cache(maxsize=4096)
def _orders(own: Shape, other: Shape) -> list[tuple[int, ...]]:
    """The orders of our axes, with one moved at most, that the other shape only joins or cuts."""
    plain = tuple(range(len(own)))
    orders = [plain]
    for axis, place in itertools.permutations(plain, 2):
        order = [one for one in plain if one != axis]
        order.insert(place, axis)
        ours = set(itertools.accumulate((own[one] for one in order), int.__mul__))
        theirs = set(itertools.accumulate(other, int.__mul__))
        if ours <= theirs or theirs <= ours:
            orders.append(tuple(order))
    return list(dict.fromkeys(orders))
