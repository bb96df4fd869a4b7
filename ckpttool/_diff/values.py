"""Comparing tensors' values in streamed blocks: bytes first, numbers only where bytes differ."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ckpttool._core.packing import check_expansion, packed
from ckpttool._core.parallel import in_order
from ckpttool._core.progress import Progress
from ckpttool._core.storage import spans
from ckpttool._core.tensors import Tensor


class Tolerance(NamedTuple):
    """Elements agree where `|a - b| <= atol + rtol * |b|`."""

    rtol: float = 0.0
    atol: float = 0.0


class Gap(NamedTuple):
    """How two blocks differ."""

    exceeds: bool  # the tolerance
    max_abs: float
    norm: float  # of the difference
    reference_norm: float


@dataclass(frozen=True, slots=True)
class Distance:
    """Both are None for dtypes without arithmetic."""

    max_abs: float | None
    rel_l2: float | None


class _Pair:
    __slots__ = ("a", "b", "blocks", "packed_a", "packed_b")

    def __init__(self, a: Tensor, b: Tensor) -> None:
        self.a, self.b = a, b
        self.packed_a, self.packed_b = packed(a), packed(b)
        block_size = max(self.packed_a.block_size, self.packed_b.block_size)
        self.blocks = list(spans(a.numel, block_size // max(a.dtype.itemsize, b.dtype.itemsize)))

    def gap(self, start: int, count: int, tolerance: Tolerance) -> Gap | None:
        """None for equal bytes."""
        ours, theirs = self.a.dtype, self.b.dtype
        a = self.packed_a.read(start * ours.itemsize, count * ours.itemsize)
        b = self.packed_b.read(start * theirs.itemsize, count * theirs.itemsize)
        if ours is theirs and bytes(a) == bytes(b):  # memoryviews compare slowly
            return None
        if "opaque" in (ours.kind, theirs.kind):
            return Gap(True, math.nan, math.nan, math.nan)
        from ckpttool._diff import arithmetic  # imports numpy, which equal files never need

        return Gap(*arithmetic.gap(a, ours, b, theirs, *tolerance))

    def reference_norm(self, start: int, count: int) -> float:
        from ckpttool._diff import arithmetic

        size = self.b.dtype.itemsize
        return arithmetic.norm_of(self.packed_b.read(start * size, count * size), self.b.dtype)

    def distance(self, gaps: list[Gap | None]) -> Distance | None:
        found = [gap for gap in gaps if gap]
        if not any(gap.exceeds for gap in found):
            return None
        if math.isnan(found[0].max_abs):
            return Distance(None, None)
        blocks = zip(gaps, self.blocks, strict=True)
        reference = math.hypot(
            *(g.reference_norm if g else self.reference_norm(*at) for g, at in blocks)
        )
        norm = math.hypot(*(gap.norm for gap in found))
        relative = norm / reference if 0 < reference < math.inf else math.inf
        return Distance(max(gap.max_abs for gap in found), relative)


def distances(
    pairs: Mapping[str, tuple[Tensor, Tensor]], tolerance: Tolerance, progress: Progress
) -> dict[str, Distance]:
    """For each pair of one shape that does not agree, by how much."""
    check_expansion(a for a, _ in pairs.values())
    work = {key: _Pair(a, b) for key, (a, b) in pairs.items()}

    def jobs() -> Iterator[tuple[int, Callable[[], Gap | None]]]:
        for pair in work.values():
            for start, count in pair.blocks:
                yield count * pair.a.dtype.itemsize, partial(pair.gap, start, count, tolerance)

    found = {}
    with closing(in_order(jobs())) as results:
        for key, pair in work.items():
            gaps = []
            for _, count in pair.blocks:
                gaps.append(next(results))
                progress.advance(count * pair.a.dtype.itemsize)
            if distance := pair.distance(gaps):
                found[key] = distance
            pair.packed_a.verify()
            pair.packed_b.verify()
    return found
