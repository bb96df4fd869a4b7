"""One pass over tensors that counts NaN and infinity, and measures how far each has moved."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np

from ckpttool._base.progress import Progress
from ckpttool._tensor.blocks import numbers
from ckpttool._tensor.blocks.numbers import Array
from ckpttool._tensor.blocks.parallel import in_order
from ckpttool._tensor.distant.schedule import expecting
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.storage import shared_checks_last, spans
from ckpttool._tensor.views import check_expansion, in_storage_order, packed


class Measured(NamedTuple):
    """The norms are of the finite elements."""

    nans: int = 0
    infinities: int = 0
    norm: float = 0.0
    moved: float = 0.0  # the norm of the difference from the earlier tensor


class _Work:
    def __init__(self, *tensors: LazyTensor) -> None:
        """A tensor, and perhaps the earlier one."""
        self.dtypes = [tensor.dtype for tensor in tensors]
        self.storages = [packed(tensor) for tensor in in_storage_order(*tensors)]
        block = max(storage.block_size for storage in self.storages)
        self.blocks = list(spans(tensors[0].numel, block // max(d.itemsize for d in self.dtypes)))

    def measure(self, start: int, count: int) -> Measured:
        now, *before = (
            numbers.values(storage.read(start * dtype.itemsize, count * dtype.itemsize), dtype)
            for storage, dtype in zip(self.storages, self.dtypes, strict=True)
        )
        with np.errstate(all="ignore"):
            found = Measured(0, 0, _norm(now), _norm(now - before[0]) if before else 0.0)
            if math.isfinite(found.norm + found.moved):  # which settles it for every element
                return found
            is_finite, nans = np.isfinite(now), int(np.isnan(now).sum())
            wide = now.astype(np.result_type(now, np.float64))
            step = (wide - before[0])[is_finite & np.isfinite(before[0])] if before else wide[:0]
            infinities = now.size - int(is_finite.sum()) - nans
            return Measured(nans, infinities, _careful_norm(wide[is_finite]), _careful_norm(step))


def _norm(values: Array) -> float:
    return math.sqrt(abs(np.vdot(values, values)))


def _careful_norm(values: Array) -> float:
    largest = float(np.abs(values).max(initial=0))
    return largest * _norm(values / largest) if 0 < largest < math.inf else largest


def measure(
    tensors: Mapping[str, LazyTensor], earlier: Mapping[str, LazyTensor], progress: Progress
) -> dict[str, Measured]:
    """For each floating tensor; tied ones under their first key alone."""
    check_expansion(tensors.values())
    first_keys: dict[Hashable, str] = {}
    work = {
        key: _Work(tensor, *([earlier[key]] if key in earlier else []))
        for key, tensor in tensors.items()
        if first_keys.setdefault(tensor.view, key) == key
    }

    def jobs() -> Iterator[tuple[int, Callable[[], Measured]]]:
        for one in work.values():
            for start, count in one.blocks:
                yield count * one.dtypes[0].itemsize, partial(one.measure, start, count)

    found = {}
    read = (one.storages for one in work.values())
    with expecting(read), shared_checks_last(), closing(in_order(jobs())) as results:
        for key, one in work.items():
            blocks = [next(results) for _ in one.blocks]
            nans, infinities, norms, steps = zip(Measured(), *blocks, strict=True)
            found[key] = Measured(
                sum(nans), sum(infinities), math.hypot(*norms), math.hypot(*steps)
            )
            for storage in one.storages:
                storage.verify()
            progress.advance(one.storages[0].nbytes)
    return found
