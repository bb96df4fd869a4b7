"""Which dtype's rounding lies between two models, and a pass that shows what it does to them."""

import functools
import itertools
import random
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ckpttool._tensor.lazy import row_major
from ckpttool._torch.operations import (
    EagerDispatchMode,
    memory_id,
    name_of,
    only_reshapes,
    reads_no_values,
    written_by,
)
from ckpttool._torch.recording import has_plain_storage

NARROW = (torch.bfloat16, torch.float16)  # the coarser first
_FLOAT32_ROOM = 16  # for other kernels, which lose a few bits more
_JITTER = 0.6  # of a step, at most
_SAMPLED = 256  # elements of each weight
_NEAR = 0.1  # of a matrix's values; one that is further off may only be in another order
_MOST_BEYOND = 0.15  # of its elements that merging in a narrow dtype moves by over a step
_POOL = 262_139  # random numbers: a prime, so that no two rows of a matrix get the same


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """Return the dtype with the fewest digits, and float32 at best, as float64 models use it."""
    found = set(dtypes)
    return next((dtype for dtype in NARROW if dtype in found), torch.float32)


def step_of(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps * (1 if dtype in NARROW else _FLOAT32_ROOM)


def stored_in(a: nn.Module, b: nn.Module) -> torch.dtype:
    """Return the coarsest dtype to which weights were rounded, as by a cast and back.

    It holds all matrices of a model, or far more of one model's than of the other's. Two models
    with the very same values have no such rounding between them, nor has a model and its fine-tune.
    """
    ours, theirs = _Sample(a), _Sample(b)
    for dtype in NARROW:
        low, high = sorted(sample.share_held(dtype) for sample in (ours, theirs))
        if high - low > 0.5 or (high == 1 and _digest(a) != _digest(b)):
            return torch.float32 if ours.is_tuned_from(theirs, dtype) else dtype
    return torch.float32


def _is_float(tensor: Tensor) -> bool:
    is_wide = tensor.is_floating_point() and tensor.element_size() > 1
    return is_wide and has_plain_storage(tensor) and tensor.numel() > 0


class _Sample:
    """A few values of each of a model's matrices, end to end."""

    def __init__(self, model: nn.Module) -> None:
        weights = [one for one in model.parameters() if _is_float(one)]
        weights = [one for one in weights if one.ndim > 1] or weights
        parts = [one.detach().reshape(-1)[:: one.numel() // _SAMPLED | 1].cpu() for one in weights]
        self._shapes = [one.shape for one in weights]
        self._values = torch.cat(parts).float() if parts else torch.zeros(0, device="cpu")
        self._counts = np.array([len(part) for part in parts], dtype=int)

    def _mean_in_each(self, values: Tensor) -> Any:
        starts = self._counts.cumsum() - self._counts
        return np.add.reduceat(values.double().numpy(), starts) / self._counts

    def share_held(self, dtype: torch.dtype) -> float:
        """Return the share of the matrices, by size, whose values this dtype holds exactly."""
        values = self._values
        is_telling = self._mean_in_each((values * 8).frac() == 0) < 1  # any dtype holds the others
        sizes = np.array([shape.numel() for shape in self._shapes]) * is_telling
        is_held = self._mean_in_each(values.to(dtype).float() == values) == 1
        return float(sizes[is_held].sum() / max(sizes.sum(), 1))

    def is_tuned_from(self, other: "_Sample", dtype: torch.dtype) -> bool:
        """Whether most matrices that differ a little do so by more than a cast could move them."""
        if self._shapes != other._shapes:
            return False
        gaps, sizes = (self._values - other._values).abs(), self._values.abs()
        mean_gaps, info = self._mean_in_each(gaps), torch.finfo(dtype)
        is_near = (mean_gaps > 0) & (mean_gaps < _NEAR * self._mean_in_each(sizes))
        beyond = self._mean_in_each(gaps > info.eps * sizes.clamp(min=info.tiny))
        return bool(2 * (beyond[is_near] > _MOST_BEYOND).sum() > is_near.sum())


def _digest(model: nn.Module) -> int:
    """Return a sum of the weights' bits, which is equal for the same values in any layout."""
    parts = (one.detach().reshape(-1).split(_POOL) for one in model.parameters() if _is_float(one))
    bits = (part.float().view(torch.int32).sum() for part in itertools.chain.from_iterable(parts))
    return sum(map(int, bits))


class Jitter(EagerDispatchMode):
    """Gives each operation its weights times `1 + u`, for a small random `u`.

    The model itself is never written to, and only the weights in use are copied.
    """

    supports_higher_order_operators = True

    def __init__(self, model: nn.Module, dtype: torch.dtype, seed: int, gain: float = 1.0) -> None:
        super().__init__()
        self._size = gain * _JITTER * step_of(dtype)
        weights = filter(_is_float, (*model.parameters(), *_rounded_buffers(model)))
        draw = random.Random(seed).randrange
        # A weight gets the same change at each use, as it does from rounding.
        self._starts: dict[Hashable, int] = {memory_id(one): draw(_POOL) for one in weights}
        # One large weight at a time gets the same memory, since fresh pages cost more than the sum.
        self._spare, self._is_spare_free = torch.empty(0), False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if only_reshapes(func) or reads_no_values(func):
            return func(*args, **kwargs)
        if name_of(func) == "embedding" and (memory := memory_id(args[0])) in self._starts:
            self._is_spare_free = False
            return self._shaken(func(*args, **kwargs), memory)  # no copy of the whole table
        written, self._is_spare_free = written_by(func, args), True

        def given(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [given(item) for item in value]
            if not isinstance(value, Tensor) or (memory := memory_id(value)) not in self._starts:
                return value
            is_fixed = not _is_float(value) or any(value is one for one in written)
            return value if is_fixed else self._shaken(value, memory)

        return func(*map(given, args), **kwargs)

    def _shaken(self, weight: Tensor, memory: Hashable) -> Tensor:
        start = (self._starts[memory] + int(weight.storage_offset())) % _POOL
        noise, count = _pool(weight.dtype, weight.device), weight.numel()
        if count <= _POOL:
            own = noise.as_strided(weight.shape, row_major(tuple(weight.shape)), start)
            return torch.addcmul(weight, weight, own, value=self._size)
        if torch.empty_like(weight, device="meta").stride() != weight.stride():
            weight = weight.contiguous()  # it had holes, or repeated itself
        flat, shaken = weight.as_strided((count,), (1,)), self._memory_for(weight)
        for old, new in zip(flat.split(_POOL), shaken.split(_POOL), strict=True):
            torch.addcmul(old, old, noise[start : start + len(old)], value=self._size, out=new)
        return shaken.as_strided(weight.shape, weight.stride())

    def _memory_for(self, weight: Tensor) -> Tensor:
        if not self._is_spare_free:
            return weight.new_empty(weight.numel())
        spare, self._is_spare_free = self._spare, False
        if len(spare) < weight.numel() or (spare.dtype, spare.device) != (
            weight.dtype,
            weight.device,
        ):
            self._spare = weight.new_empty(weight.numel())
        return self._spare[: weight.numel()]


def _rounded_buffers(model: nn.Module) -> Iterable[Tensor]:
    """Yield the buffers that a cast could have rounded, without masks and tables of indices."""
    for module in model.modules():
        unsaved = getattr(module, "_non_persistent_buffers_set", ())
        for name, buffer in module._buffers.items():
            if buffer is None:
                continue
            is_rounded = _is_float(buffer) and (name not in unsaved or buffer.dtype in NARROW)
            if is_rounded and not torch.equal(buffer, buffer.round()):
                yield buffer


@functools.lru_cache(maxsize=4)
def _pool(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the random numbers twice over, so that a slice can start anywhere."""
    generator = torch.Generator().manual_seed(0)
    numbers = torch.rand(_POOL, generator=generator, dtype=torch.float32, device="cpu")
    return (2 * numbers - 1).repeat(2).to(device, dtype)
