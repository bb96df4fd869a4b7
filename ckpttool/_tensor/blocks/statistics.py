"""One pass over tensors' values, which counts NaN and infinity and measures the rest.

Importing this costs numpy's import, so do it late.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np

from ckpttool._base.progress import Progress
from ckpttool._tensor.blocks import numbers
from ckpttool._tensor.blocks.numbers import Array
from ckpttool._tensor.blocks.parallel import in_order
from ckpttool._tensor.distant import expecting
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.storage import shared_checks_last, spans
from ckpttool._tensor.views import check_expansion, in_storage_order, packed


class Statistics(NamedTuple):
    """The counts of NaN and infinity, and what was measured of the finite values."""

    nans: int = 0
    infinities: int = 0
    # From `value_range`; of magnitudes for complex numbers.
    finite: int = 0
    minimum: float | None = None
    maximum: float | None = None
    mean: float | None = None
    # From `norms`.
    norm: float = 0.0
    moved: float = 0.0  # the norm of the difference from the earlier tensor


def merged(parts: Iterable[Statistics]) -> Statistics:
    """The statistics of several blocks or tensors together."""
    parts = list(parts)
    finite = sum(part.finite for part in parts)
    return Statistics(
        sum(part.nans for part in parts),
        sum(part.infinities for part in parts),
        finite,
        min((part.minimum for part in parts if part.minimum is not None), default=None),
        max((part.maximum for part in parts if part.maximum is not None), default=None),
        math.fsum((part.mean or 0) * (part.finite / finite) for part in parts) if finite else None,
        math.hypot(*(part.norm for part in parts)),
        math.hypot(*(part.moved for part in parts)),
    )


def value_range(values: Array) -> Statistics:
    """Measure a block's minimum, maximum and mean."""
    counts, is_finite = _counted(values)
    if counts.nans or counts.infinities:
        values = values[is_finite]
    if not values.size:
        return counts
    if values.dtype.kind == "c":
        values = np.abs(values.astype(np.complex128))
    mean = float(values.mean(dtype=np.float64))
    if not math.isfinite(mean):  # the sum overflowed
        mean = float((values / values.size).sum())
    return Statistics(*counts[:2], values.size, values.min().item(), values.max().item(), mean)


def norms(now: Array, before: Array | None = None) -> Statistics:
    """Measure a block's norm, and that of its difference from the same block of another tensor."""
    norm, moved = _norm(now), 0.0 if before is None else _norm(now - before)
    if math.isfinite(norm + moved):  # then so is every element
        return Statistics(norm=norm, moved=moved)
    counts, is_finite = _counted(now)
    wide = now.astype(np.result_type(now, np.float64))
    step = wide[:0] if before is None else (wide - before)[is_finite & np.isfinite(before)]
    return counts._replace(norm=_norm_of_any_size(wide[is_finite]), moved=_norm_of_any_size(step))


def _counted(values: Array) -> tuple[Statistics, Array]:
    """The counts of NaN and infinity, and the mask of the finite values."""
    if (is_finite := np.isfinite(values)).all():
        return Statistics(), is_finite
    nans = int(np.isnan(values).sum())
    return Statistics(nans, values.size - int(is_finite.sum()) - nans), is_finite


def _norm(values: Array) -> float:
    return math.sqrt(abs(np.vdot(values, values)))


def _norm_of_any_size(values: Array) -> float:
    """Scales the values first, so that their squares cannot overflow."""
    largest = float(np.abs(values).max(initial=0))
    return largest * _norm(values / largest) if 0 < largest < math.inf else largest


class _Blocks:
    """Tensors of one shape, cut alike into blocks."""

    def __init__(self, tensors: Sequence[LazyTensor]) -> None:
        self.dtypes = [tensor.dtype for tensor in tensors]
        self.storages = [packed(tensor) for tensor in in_storage_order(*tensors)]
        block = max(storage.block_size for storage in self.storages)
        self.spans = list(spans(tensors[0].numel, block // max(d.itemsize for d in self.dtypes)))

    def measured(self, measure: Callable[..., Statistics], start: int, count: int) -> Statistics:
        blocks = [
            numbers.values(storage.read(start * dtype.itemsize, count * dtype.itemsize), dtype)
            for storage, dtype in zip(self.storages, self.dtypes, strict=True)
        ]
        with np.errstate(all="ignore"):
            return measure(*blocks)


def statistics_of(
    tensors: Mapping[str, Sequence[LazyTensor]],
    measure: Callable[..., Statistics],
    progress: Progress,
) -> dict[str, Statistics]:
    """Read and verify each key's tensors side by side, and `measure` them a block at a time."""
    check_expansion(own[0] for own in tensors.values())
    work = {key: _Blocks(own) for key, own in tensors.items()}

    def calls() -> Iterator[tuple[int, Callable[[], Statistics]]]:
        for one in work.values():
            for start, count in one.spans:
                yield count * one.dtypes[0].itemsize, partial(one.measured, measure, start, count)

    found = {}
    read = (one.storages for one in work.values())
    with expecting(read), shared_checks_last(), closing(in_order(calls())) as results:
        for key, one in work.items():
            blocks = []
            for _, count in one.spans:
                blocks.append(next(results))
                progress.advance(count * one.dtypes[0].itemsize)
            for storage in one.storages:
                storage.verify()
            found[key] = blocks[0] if len(blocks) == 1 else merged(blocks)
    return found
