"""Storages whose file asks for a change to each element: of byte order, or of sign."""

from collections.abc import Sequence

from ckpttool._tensor.dtypes import DType
from ckpttool._tensor.storage import Bytes, Storage


class _Elementwise(Storage):
    __slots__ = ("_dtype", "_source")

    def __init__(self, source: Storage, dtype: DType) -> None:
        self.nbytes = source.nbytes
        self._source = source
        self._dtype = dtype

    @property
    def sources(self) -> Sequence[Storage]:
        return (self._source,)


class Swapped(_Elementwise):
    """Big-endian elements, made little-endian."""

    __slots__ = ()

    def read(self, start: int, size: int) -> Bytes:
        import numpy as np

        data, width = self._source.read(start, size), self._dtype.component_size
        swapped = np.frombuffer(data, f"u{width}", size // width).byteswap()
        return swapped.tobytes() + bytes(data[swapped.nbytes :])


class Negated(_Elementwise):
    """Elements with a pending negation, or conjugation, carried out."""

    __slots__ = ("_imaginary", "_real")

    def __init__(self, source: Storage, dtype: DType, *, neg: bool, conj: bool) -> None:
        super().__init__(source, dtype)
        self._real = neg
        self._imaginary = neg != conj

    def read(self, start: int, size: int) -> Bytes:
        import numpy as np

        data, dtype = self._source.read(start, size), self._dtype
        width, whole = dtype.component_size, size - size % dtype.itemsize
        bits = np.frombuffer(data, f"u{width}", whole // width).copy()
        sign = bits.dtype.type(1 << (8 * width - 1))
        if dtype.kind == "complex":
            bits[0::2] ^= sign * self._real
            bits[1::2] ^= sign * self._imaginary
        elif self._real:
            bits = bits ^ sign if dtype.kind == "float" else -bits
        return bits.tobytes() + bytes(data[whole:])
