"""Blocks of bytes as numpy values. Importing this costs numpy's import, so do it late."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpttool._tensor.blocks import float8
from ckpttool._tensor.dtypes import DType
from ckpttool._tensor.storage import Bytes

Array = NDArray[Any]

_QUANTIZED_INTEGERS = {"qint8": "i1", "quint8": "u1", "qint32": "i4"}


@functools.cache
def _numpy_type(dtype: DType) -> np.dtype[Any]:
    """The type of one element; of one component for complex32, and raw bits for opaque types."""
    if dtype.kind == "opaque":
        return np.dtype(_QUANTIZED_INTEGERS.get(dtype.name, f"u{dtype.itemsize}"))
    if dtype.name == "complex32":
        return np.dtype(np.float16)
    if dtype.name in float8.FORMATS:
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
    if dtype.name in float8.FORMATS:
        return float8.every_value(dtype.name)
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
        elif dtype.name in float8.FORMATS:
            narrow = float8.bits_of(wide, dtype.name)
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
