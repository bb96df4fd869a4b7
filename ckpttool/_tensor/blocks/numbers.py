"""Blocks of bytes as numpy values. Importing this costs numpy's import, so do it late."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckpttool._tensor.dtypes import DType
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.storage import Bytes
from ckpttool._tensor.views import packed

# The 8-bit floating types, which numpy lacks.
#
# ml_dtypes has them, but installing it replaces the numpy of many training environments.


class _Format(NamedTuple):
    mantissa_bits: int
    bias: int
    largest: int  # the bits of the largest finite value
    nan: int
    infinity: int | None = None


FORMATS = {
    "float8_e4m3fn": _Format(3, 7, 0x7E, nan=0x7F),
    "float8_e4m3fnuz": _Format(3, 8, 0x7F, nan=0x80),  # NaN takes the place of -0
    "float8_e5m2": _Format(2, 15, 0x7B, nan=0x7F, infinity=0x7C),
    "float8_e5m2fnuz": _Format(2, 16, 0x7F, nan=0x80),
    "float8_e8m0fnu": _Format(0, 127, 0xFE, nan=0xFF),  # powers of two: no sign and no zero
}


def every_value(name: str) -> NDArray[np.float32]:
    """The value of each of the 256 bit patterns."""
    form = FORMATS[name]
    values = np.full(256, np.nan)
    values[: form.largest + 1] = _magnitudes(form)[:-1]
    if form.infinity:
        values[form.infinity] = np.inf
    if form.mantissa_bits:
        values[128:] = -values[:128]
    values[form.nan] = np.nan
    return values.astype(np.float32)


def bits_of(wide: NDArray[np.float32], name: str) -> NDArray[np.uint8]:
    """The nearest bit patterns. What is too large becomes infinity, or else NaN."""
    bits = wide.view(np.uint32)
    # The upper half decides, once its last bit also says whether any lower bit is set.
    upper = (bits | ((bits & 0xFFFF) + 0xFFFF)) >> 16
    return _rounding_table(name).take(upper)


def _magnitudes(form: _Format) -> NDArray[Any]:
    """The finite values from the smallest up, and then the first that is too large."""
    exponent, mantissa = np.divmod(np.arange(form.largest + 2), 1 << form.mantissa_bits)
    fraction = mantissa / (1 << form.mantissa_bits)
    is_normal = (exponent > 0) | (form.mantissa_bits == 0)
    scale = 2.0 ** (np.where(is_normal, exponent, 1) - form.bias)
    return np.asarray((is_normal + fraction) * scale)


@functools.cache
def _rounding_table(name: str) -> NDArray[np.uint8]:
    """The result for each value that the upper half of a float32 can have."""
    form = FORMATS[name]
    with np.errstate(all="ignore"):
        values = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32).astype(np.float64)
    magnitudes = _magnitudes(form)
    middles = (magnitudes[:-1] + magnitudes[1:]) / 2
    down, up = (np.searchsorted(middles, abs(values), side) for side in ("left", "right"))
    # Ties go to the even pattern; without a mantissa they go up.
    bits = np.where(down % 2 == 0, down, up) if form.mantissa_bits else up
    is_nan = np.isnan(values) | ((bits > form.largest) & (form.infinity is None))
    if form.mantissa_bits:
        has_sign = np.signbit(values) & ((bits > 0) | (form.nan != 0x80))
        bits = bits | has_sign << 7
    return np.where(is_nan, form.nan, bits).astype(np.uint8)


Array = NDArray[Any]

_QUANTIZED_INTEGERS = {"qint8": "i1", "quint8": "u1", "qint32": "i4"}


@functools.cache
def _numpy_type(dtype: DType) -> np.dtype[Any]:
    """The type of one element; of one component for complex32, and raw bits for opaque types."""
    if dtype.kind == "opaque":
        return np.dtype(_QUANTIZED_INTEGERS.get(dtype.name, f"u{dtype.itemsize}"))
    if dtype.name == "complex32":
        return np.dtype(np.float16)
    if dtype.name in FORMATS:
        return np.dtype(np.uint8)
    return np.dtype(dtype.name)


def values(data: Bytes, dtype: DType) -> Array:
    """The exact values, in a type that numpy computes with at full speed."""
    if dtype.name == "bfloat16":  # the upper half of a float32
        return np.left_shift(np.frombuffer(data, np.uint16), 16, dtype=np.uint32).view(np.float32)
    stored = np.frombuffer(data, _numpy_type(dtype))
    if dtype.kind == "bool":
        return stored.view(np.uint8)
    if dtype.kind not in ("float", "complex") or dtype.component_size >= 4:
        return stored
    # A table of every bit pattern is faster than numpy's own conversions of these types.
    wide = _table(dtype).take(stored.view(f"u{dtype.component_size}"))
    return wide.view(np.complex64) if dtype.kind == "complex" else wide


@functools.cache
def _table(dtype: DType) -> Array:
    if dtype.name in FORMATS:
        return every_value(dtype.name)
    patterns = np.arange(256**dtype.component_size, dtype=f"u{dtype.component_size}")
    with np.errstate(all="ignore"):
        return patterns.view(_numpy_type(dtype)).astype(np.float32)


def rounded(wide: Array, dtype: DType) -> memoryview:
    """The bytes of `wide` in `dtype`, rounded as torch does: through float32, ties to even."""
    with np.errstate(all="ignore"):
        if dtype.name == "complex32":
            wide = wide.astype(np.complex64).view(np.float32)
        if dtype.kind != "int" and dtype.component_size < 4:
            wide = wide.astype(np.float32, copy=False)
        if dtype.name == "bfloat16":
            narrow = _bfloat16_bits(wide)
        elif dtype.name == "float16" and wide.dtype == np.float32:
            narrow = _float16_bits(wide)
        elif dtype.name in FORMATS:
            narrow = bits_of(wide, dtype.name)
        else:
            narrow = wide.astype(_numpy_type(dtype))
    return narrow.view(np.uint8).data


def _bfloat16_bits(wide: Array) -> Array:
    bits = wide.view(np.uint32)
    upper: Array = bits >> 16
    upper &= 1  # the last bit that is kept decides a tie
    upper += bits
    upper += 0x7FFF
    upper >>= 16
    if np.isnan(wide.max(initial=0)):  # the carry could turn a NaN into anything
        upper[np.isnan(wide)] = 0x7FC0
    return upper.astype(np.uint16)


def _float16_bits(wide: Array) -> Array:
    """Twice as fast as numpy's own conversion, which takes one value at a time."""
    bits = wide.view(np.uint32)
    size: Array = bits & 0x7FFFFFFF
    if size.max(initial=0) >= 0x477FF000:  # some value becomes infinite, or is NaN
        return wide.astype(np.float16)
    # Adding a power of two, 2**13 times the value's own, rounds away the 13 bits that must go.
    power = np.maximum(size & 0x7F800000, 0x38800000)  # at least the smallest normal value's
    power += 13 << 23
    np.add(size.view(np.float32), power.view(np.float32), out=size.view(np.float32))
    size -= power
    size += (power >> 13) - (126 << 10)  # the exponent, as float16 counts it
    size |= (bits >> 16) & 0x8000
    return size.astype(np.uint16)


def first_values(tensor: LazyTensor, most: int = 4096) -> Array:
    """The first values in row-major order, as float64. Unverified, as that would read them all."""
    data = packed(tensor).read(0, min(most, tensor.numel) * tensor.dtype.itemsize)
    return values(data, tensor.dtype).real.astype(np.float64)
