"""The numbers behind a value change, for one block."""

import math

import numpy as np

from ckpttool._tensor.blocks import numbers
from ckpttool._tensor.blocks.numbers import Array
from ckpttool._tensor.dtypes import DType
from ckpttool._tensor.storage import Bytes

Measures = tuple[bool, float, float, float]

# Between these, float32 squares and their sums neither overflow nor vanish.
_SAFE_LOW, _SAFE_HIGH = 1e-24, 1e36
_RUN = 2048


def gap(
    a_data: Bytes, a_dtype: DType, b_data: Bytes, b_dtype: DType, rtol: float, atol: float
) -> Measures:
    """Return whether an element exceeds the tolerance, the largest gap, `||a - b||` and `||b||`."""
    a, b = numbers.values(a_data, a_dtype), numbers.values(b_data, b_dtype)
    if a.dtype == b.dtype == np.float32 and not rtol and not atol:
        with np.errstate(all="ignore"):
            difference = a - b
            squares, reference = _sum_of_squares(difference), _sum_of_squares(b)
        if _SAFE_LOW < squares < _SAFE_HIGH and _SAFE_LOW < reference < _SAFE_HIGH:
            largest = float(max(difference.max(), -difference.min()))
            return True, largest, math.sqrt(squares), math.sqrt(reference)
    return gaps(a, b, [0], rtol, atol)[0]


def gaps(a: Array, b: Array, starts: list[int], rtol: float, atol: float) -> list[Measures]:
    """Return the measures of `gap`, computed exactly, for each run from one start to the next."""
    with np.errstate(all="ignore"):
        sizes, reference_sizes = _exact_gaps(a, b), _finite_sizes(b)
        beyond = sizes > (atol + rtol * reference_sizes if rtol or atol else 0)
        largest = np.maximum.reduceat(sizes, starts)
        columns = (
            np.logical_or.reduceat(beyond, starts),
            largest if sizes.dtype.kind == "u" else largest.astype(np.float64),
            _norms(sizes.astype(np.float64, copy=False), starts),
            _norms(reference_sizes, starts),
        )
    return list(zip(*(column.tolist() for column in columns), strict=True))


def norm_of(data: Bytes, dtype: DType) -> float:
    with np.errstate(all="ignore"):
        return float(_norms(_finite_sizes(numbers.values(data, dtype)), [0])[0])


def _sum_of_squares(values: Array) -> float:
    """Sum the squares in short float32 runs, which has BLAS's speed with little rounding."""
    whole = len(values) - len(values) % _RUN
    rest = values[whole:]
    if not whole:
        return float(rest.dot(rest))
    runs = values[:whole].reshape(-1, 1, _RUN)
    return float((runs @ runs.transpose(0, 2, 1)).sum(dtype=np.float64) + rest.dot(rest))


def _exact_gaps(a: Array, b: Array) -> Array:
    """Return `|a - b|`: 0 where both are NaN or the same infinity, and infinite where one is."""
    if a.dtype == b.dtype and a.dtype.kind in "iu":  # float64 would lose a 64-bit integer's end
        return np.asarray(np.maximum(a, b) - np.minimum(a, b)).view(f"u{a.itemsize}")
    wide = np.result_type(a, b, np.float64)
    if any(array.dtype.kind in "iu" and array.itemsize == 8 for array in (a, b)):
        wide = np.result_type(wide, np.longdouble)
    a, b = a.astype(wide, copy=False), b.astype(wide, copy=False)
    gaps: Array = np.abs(a - b)
    if (unclear := ~np.isfinite(gaps)).any():
        a, b = a[unclear], b[unclear]
        same = _same(a.real, b.real) & _same(a.imag, b.imag)
        gaps[unclear] = np.where(same, 0, np.inf)
    return gaps


def _same(a: Array, b: Array) -> Array:
    same: Array = (a == b) | (np.isnan(a) & np.isnan(b))
    return same


def _finite_sizes(values: Array) -> Array:
    sizes: Array = np.abs(values.astype(np.result_type(values, np.float64), copy=False))
    sizes[~np.isfinite(sizes)] = 0
    return sizes


def _norms(sizes: Array, starts: list[int]) -> Array:
    """Return each run's L2 norm. Runs are scaled first, as float64's extremes cannot be squared."""
    largest = np.maximum.reduceat(sizes, starts)
    scales = np.where((largest > 0) & np.isfinite(largest), largest, 1)
    scaled = sizes / np.repeat(scales, np.diff([*starts, len(sizes)]))
    norms: Array = scales * np.sqrt(np.add.reduceat(scaled * scaled, starts))
    return norms
