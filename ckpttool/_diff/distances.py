"""Comparing tensors' values in streamed blocks: bytes first, numbers only where bytes differ."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from ckpttool._base.hints import phrase, spelt
from ckpttool._base.notes import Note
from ckpttool._base.options import Option
from ckpttool._base.progress import Progress
from ckpttool._base.text import counted
from ckpttool._diff.changes import Change, has_numbers
from ckpttool._tensor.blocks.parallel import in_order
from ckpttool._tensor.distant import expecting
from ckpttool._tensor.dtypes import DType
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.storage import SMALL, spans
from ckpttool._tensor.views import check_expansion, in_storage_order, packed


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


class Distance(NamedTuple):
    """How far two tensors are apart. Both fields are None for dtypes without arithmetic."""

    max_abs: float | None
    rel_l2: float | None


class _Pair:
    __slots__ = ("a", "b", "blocks", "packed_a", "packed_b")

    def __init__(self, a: LazyTensor, b: LazyTensor) -> None:
        self.a, self.b = a, b = in_storage_order(a, b)
        self.packed_a, self.packed_b = packed(a), packed(b)
        block_size = max(self.packed_a.block_size, self.packed_b.block_size)
        self.blocks = list(spans(a.numel, block_size // max(a.dtype.itemsize, b.dtype.itemsize)))

    def gap(self, start: int, count: int, tolerance: Tolerance) -> Gap | None:
        """Measure one block. Returns None if its bytes are equal."""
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
        return Distance(max(gap.max_abs for gap in found), _relative(norm, reference))


def distances(
    pairs: Mapping[str, tuple[LazyTensor, LazyTensor]], tolerance: Tolerance, progress: Progress
) -> dict[str, Distance]:
    """Return the distance of each pair whose values disagree. A pair's shapes must be equal."""
    check_expansion(a for a, _ in pairs.values())
    large = {
        key: _Pair(a, b)
        for key, (a, b) in pairs.items()
        if a.nbytes > SMALL or "opaque" in (a.dtype.kind, b.dtype.kind)
    }
    small = {key: pair for key, pair in pairs.items() if key not in large}
    found: dict[str, Distance] = {}
    with expecting((packed(a), packed(b)) for a, b in small.values()):
        for dtypes, batch in _batches(small, progress):
            found.update(_measured(batch, dtypes, tolerance))
    return found | _streamed(large, tolerance, progress)


_Batch = list[tuple[str, bytes, bytes]]  # keys, each with its data in a and in b


def _batches(
    pairs: Mapping[str, tuple[LazyTensor, LazyTensor]], progress: Progress
) -> Iterator[tuple[tuple[DType, DType], _Batch]]:
    """Read small tensors, and group those that differ. One at a time would be all call overhead."""
    waiting: dict[tuple[DType, DType], _Batch] = {}
    nbytes = 0
    for key, (a, b) in pairs.items():
        ours, theirs = packed(a).read_all(), packed(b).read_all()
        progress.advance(len(ours))
        if ours and (ours != theirs or a.dtype is not b.dtype):
            waiting.setdefault((a.dtype, b.dtype), []).append((key, ours, theirs))
            nbytes += len(ours)
        if nbytes > 8 * SMALL:
            yield from waiting.items()
            waiting, nbytes = {}, 0
    yield from waiting.items()


def _measured(
    batch: _Batch, dtypes: tuple[DType, DType], tolerance: Tolerance
) -> Iterator[tuple[str, Distance]]:
    from ckpttool._diff import arithmetic
    from ckpttool._tensor.blocks import numbers

    keys, ours, theirs = zip(*batch, strict=True)
    a, b = map(numbers.values, (b"".join(ours), b"".join(theirs)), dtypes)
    *starts, _ = accumulate((len(data) // dtypes[0].itemsize for data in ours), initial=0)
    gaps = arithmetic.gaps(a, b, starts, *tolerance)
    for key, (exceeds, max_abs, norm, reference) in zip(keys, gaps, strict=True):
        if exceeds:
            yield key, Distance(max_abs, _relative(norm, reference))


def _relative(norm: float, reference: float) -> float:
    return norm / reference if 0 < reference < math.inf else math.inf


def _streamed(
    work: Mapping[str, _Pair], tolerance: Tolerance, progress: Progress
) -> dict[str, Distance]:
    def calls() -> Iterator[tuple[int, Callable[[], Gap | None]]]:
        for pair in work.values():
            for start, count in pair.blocks:
                yield count * pair.a.dtype.itemsize, partial(pair.gap, start, count, tolerance)

    found = {}
    both = ((pair.packed_a, pair.packed_b) for pair in work.values())
    with expecting(both), closing(in_order(calls())) as results:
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


# The most that rounding to each moves a value, widest first.
_ROUNDING = {
    "float32": Tolerance(6e-8, 1e-45),
    "float16": Tolerance(5e-4, 3e-8),
    "bfloat16": Tolerance(4e-3, 1e-40),
    "float8_e4m3fn": Tolerance(0.07, 1e-3),
    "float8_e5m2": Tolerance(0.13, 8e-6),
}


def judge_by_values(
    a: Mapping[str, Any], b: Mapping[str, Any], changes: dict[str, Change], given: Tolerance | None
) -> list[Note]:
    """Apply `ignore_dtype`: drop changes of dtype whose values agree, and call the rest `value`."""
    others = [
        change
        for key, change in changes.items()
        if change.kind == "dtype" and (given is None or all(map(has_numbers, (a[key], b[key]))))
    ]
    for change in others:
        if change.max_abs is None:
            del changes[change.key]
        else:
            changes[change.key] = dataclasses.replace(change, kind="value")
    if not others:
        return []
    hint = None
    if given == Tolerance() and (own := rounding_options(c for c in others if c.key in changes)):
        hint = phrase("values must still be equal; {} allows for a cast's rounding", spelt(own))
    message = f"the dtypes of {counted(len(others), 'tensor')} differ, and were ignored"
    return [Note("dtypes-ignored", message, hint)]


def rounding_options(changes: Iterable[Change]) -> list[Option]:
    """Return the `rtol` and `atol` that allow for a cast between the dtypes of these changes."""
    names = {(side or {}).get("dtype") for change in changes for side in (change.a, change.b)}
    if not (found := [rounding for name, rounding in _ROUNDING.items() if name in names]):
        return []
    rtol, atol = map(max, zip(*found, strict=True))
    return [Option("rtol", (f"{rtol:g}",)), Option("atol", (f"{atol:g}",))]
