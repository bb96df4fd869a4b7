"""Blocks of bytes as numpy values. Importing this costs numpy's import, so do it late."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpttool._core.dtypes import DType
from ckpttool._core.storage import Bytes

Array = NDArray[Any]

_QUANTIZED_INTEGERS = {"qint8": "i1", "quint8": "u1", "qint32": "i4"}


@functools.cache
def numpy_type(dtype: DType) -> np.dtype[Any]:
    """The type of one element; of one component for complex32, and raw bits for opaque types."""
    if dtype.kind == "opaque":
        return np.dtype(_QUANTIZED_INTEGERS.get(dtype.name, f"u{dtype.itemsize}"))
    if dtype.name == "complex32":
        return np.dtype(np.float16)
    if dtype.name.startswith(("bfloat", "float8")):
        import ml_dtypes

        extension: type[np.generic] = getattr(ml_dtypes, dtype.name)
        return np.dtype(extension)
    return np.dtype(dtype.name)


def values(data: Bytes, dtype: DType) -> Array:
    """The exact values, in a type that numpy computes with at full speed."""
    stored = np.frombuffer(data, numpy_type(dtype))
    if dtype.kind == "bool":
        return stored.view(np.uint8)
    if dtype.kind not in ("float", "complex") or dtype.component_size >= 4:
        return stored
    # A table of every bit pattern is faster than numpy's own conversions of these types.
    if dtype.name == "bfloat16":
        wide = np.left_shift(stored.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    else:
        wide = _table(dtype).take(stored.view(f"u{dtype.component_size}"))
    return wide.view(np.complex64) if dtype.kind == "complex" else wide


@functools.cache
def _table(dtype: DType) -> Array:
    patterns = np.arange(256**dtype.component_size, dtype=f"u{dtype.component_size}")
    with np.errstate(all="ignore"):
        return patterns.view(numpy_type(dtype)).astype(np.float32)


def rounded(wide: Array, dtype: DType) -> Array:
    """Round to a floating or complex `dtype` as torch does: through float32, ties to even."""
    if dtype.name == "complex32":
        wide = wide.astype(np.complex64).view(np.float32)
    with np.errstate(all="ignore"):
        if dtype.component_size < 4:
            wide = wide.astype(np.float32, copy=False)
        return wide.astype(numpy_type(dtype))


def as_bytes(array: Array) -> memoryview:
    return array.view(np.uint8).data
