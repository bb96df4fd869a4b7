"""Reading a checkpoint's data for `inspect --stats`."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from ckpttool._base.progress import Progress
from ckpttool._tensor.blocks.parallel import in_order
from ckpttool._tensor.distant.schedule import expecting
from ckpttool._tensor.lazy import Composite, LazyTensor
from ckpttool._tensor.storage import Storage, spans
from ckpttool._tensor.tree import plain_tensors
from ckpttool._tensor.views import check_expansion, in_storage_order, packed


class Statistics(NamedTuple):
    """Range and mean are of the finite values, and of magnitudes for complex numbers."""

    finite: int = 0
    minimum: float | None = None
    maximum: float | None = None
    mean: float | None = None
    nans: int = 0
    infinities: int = 0


def merged(parts: Iterable[Statistics]) -> Statistics:
    parts = list(parts)
    finite = sum(part.finite for part in parts)
    return Statistics(
        finite,
        min((part.minimum for part in parts if part.minimum is not None), default=None),
        max((part.maximum for part in parts if part.maximum is not None), default=None),
        math.fsum((part.mean or 0) * (part.finite / finite) for part in parts) if finite else None,
        sum(part.nans for part in parts),
        sum(part.infinities for part in parts),
    )


def statistics_of(entries: Mapping[str, Any], progress: Progress) -> dict[str, Statistics]:
    """For each tensor that has arithmetic."""
    values = {
        k: v.parts[-1] if isinstance(v, Composite) and v.family == "sparse" else v
        for k, v in entries.items()
    }
    tensors = {
        k: v for k, v in values.items() if isinstance(v, LazyTensor) and v.dtype.kind != "opaque"
    }
    check_expansion(tensors.values())
    storages = {key: packed(*in_storage_order(tensor)) for key, tensor in tensors.items()}

    def jobs() -> Iterator[tuple[int, Callable[[], Statistics]]]:
        for key, storage in storages.items():
            for start, size in spans(storage.nbytes, storage.block_size):
                yield size, partial(_of_block, tensors[key], storage, start, size)

    found = {}
    progress.start("reading", sum(storage.nbytes for storage in storages.values()))
    with expecting(storages.values()), closing(in_order(jobs())) as results:
        for key, storage in storages.items():
            blocks = []
            for _, size in spans(storage.nbytes, storage.block_size):
                blocks.append(next(results))
                progress.advance(size)
            storage.verify()
            if (zeros := entries[key].numel - tensors[key].numel) > 0:  # a sparse one omits them
                blocks.append(Statistics(zeros, 0, 0, 0.0))
            found[key] = merged(blocks)
    return found


def _of_block(tensor: LazyTensor, storage: Storage, start: int, size: int) -> Statistics:
    import numpy as np

    from ckpttool._tensor.blocks import numbers

    values = numbers.values(storage.read(start, size), tensor.dtype)
    with np.errstate(all="ignore"):
        nans = infinities = 0
        if not (is_finite := np.isfinite(values)).all():
            nans = int(np.isnan(values).sum())
            infinities = values.size - int(is_finite.sum()) - nans
            values = values[is_finite]
        if not values.size:
            return Statistics(nans=nans, infinities=infinities)
        if tensor.dtype.kind == "complex":
            values = np.abs(values.astype(np.complex128))
        mean = float(values.mean(dtype=np.float64))
        if not math.isfinite(mean):  # the sum overflowed
            mean = float((values / values.size).sum())
        return Statistics(
            values.size, values.min().item(), values.max().item(), mean, nans, infinities
        )


def check_everything(root: Any, progress: Progress) -> int:
    """Verify every storage under `root`, the optimizer's too. Returns how many have a CRC."""
    storages = {id(tensor.storage): tensor.storage for tensor in plain_tensors(root)}
    progress.start("checking", sum(storage.nbytes for storage in storages.values()))
    for storage in storages.values():
        storage.verify()
        progress.advance(storage.nbytes)
    return sum(map(_has_crc, storages.values()))


def _has_crc(storage: Storage) -> bool:
    return storage.crc is not None or any(map(_has_crc, storage.sources))
