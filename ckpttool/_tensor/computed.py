"""Storages computed from others a block at a time: swapped, negated, cast or averaged."""

from collections.abc import Sequence

from ckpttool._base.errors import CheckpointError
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


class Cast(_Elementwise):
    """Floating elements in another floating dtype. `key` names them if one overflows."""

    __slots__ = ("_key", "_to")

    def __init__(self, source: Storage, dtype: DType, to: DType, key: str) -> None:
        super().__init__(source, dtype)
        self.nbytes = source.nbytes // dtype.itemsize * to.itemsize
        self._to = to
        self._key = key

    @property
    def block_size(self) -> int:
        return (
            self._source.block_size
            * self._to.itemsize
            // max(self._dtype.itemsize, self._to.itemsize)
        )

    def read(self, start: int, size: int) -> Bytes:
        import numpy as np

        from ckpttool._tensor.blocks import numbers

        old, new = self._dtype.itemsize, self._to.itemsize
        wide = numbers.values(self._source.read(start // new * old, size // new * old), self._dtype)
        # Rounding keeps order, so if the two extremes stay finite then everything does.
        extremes = np.array([wide.min(initial=0), wide.max(initial=0)])
        narrow = numbers.rounded(wide, self._to)
        if not np.isfinite(numbers.values(numbers.rounded(extremes, self._to), self._to)).all():
            after = numbers.values(narrow, self._to)
            lost = wide[~np.isnan(wide) & ~np.isfinite(after) & (after != wide)]
            if lost.size:
                self._source.verify()  # a flipped exponent bit is damage, not overflow
                raise CheckpointError(
                    f"{self._key} holds {lost[0]:.6g}, which overflows {self._to.name}",
                    code="overflow",
                    hint="choose a dtype with a wider range, such as bfloat16 or float32",
                )
        return narrow


class Mean(Storage):
    """The weighted mean of several runs of floating elements, summed in float64."""

    __slots__ = ("_dtype", "_sources", "_weights", "is_finite")

    def __init__(self, sources: Sequence[Storage], dtype: DType, weights: Sequence[float]) -> None:
        self.nbytes = sources[0].nbytes
        self._sources = sources
        self._dtype = dtype
        self._weights = weights
        self.is_finite = True  # as far as it has been read

    @property
    def sources(self) -> Sequence[Storage]:
        return self._sources

    def read(self, start: int, size: int) -> Bytes:
        import numpy as np

        from ckpttool._tensor.blocks import numbers

        def term(source: Storage, weight: float) -> numbers.Array:
            block = numbers.values(source.read(start, size), self._dtype)
            parts = block.view(block.real.dtype)  # a complex number's halves average separately
            return parts if weight == 1 else np.multiply(parts, weight, dtype=np.float64)

        # An input of weight 0 is left out, or its infinities would become NaN.
        terms = (term(s, w) for s, w in zip(self._sources, self._weights, strict=True) if w)
        with np.errstate(all="ignore"):
            total = next(terms).astype(np.float64)
            for block in terms:
                total += block
            total /= sum(self._weights)
        if not np.isfinite(total).all():
            self.is_finite = False
        if self._dtype.kind == "complex":
            total = total.view(np.complex128)
        return numbers.rounded(total, self._dtype)
