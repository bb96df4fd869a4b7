"""The arithmetic that the layouts share, as tensors that are computed a block of rows at a time."""

import array
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from ckpttool._tensor.dtypes import INT64, UINT8, DType
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.storage import Bytes, Storage
from ckpttool._tensor.views import packed
from ckpttool._weights.transforms.base import computed

Array = Any  # numpy's, which is imported only once values are read

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def transposed(matrix: LazyTensor) -> LazyTensor:
    return dataclasses.replace(matrix, shape=matrix.shape[::-1], stride=matrix.stride[::-1])


def as_bytes(tensor: LazyTensor) -> LazyTensor:
    return LazyTensor.dense(UINT8, (tensor.nbytes,), packed(tensor))


def words_for(count: int, bits: int) -> int:
    """How many int32 hold so many codes."""
    return -(-count * bits // 32)


def unpacked(words: Array, bits: int, count: int) -> Array:
    """The first `count` codes in each row of int32, which fill from the lowest bit, as float32."""
    import numpy as np

    data = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        return looked_up(data, _codes_by_byte(bits))[:, :count]
    flags = np.unpackbits(data, axis=1, count=count * bits, bitorder="little")  # they straddle
    codes = np.packbits(flags.reshape(len(data), count, bits), axis=2, bitorder="little")
    return codes[..., 0].astype(np.float32)


def codes_at(words: Array, bits: int, columns: slice, *, added: int = 0) -> Array:
    """Just these columns of what `unpacked` gives, after a number is `added` to each word."""
    import numpy as np

    first = columns.start // 32  # every 32 codes begin a word
    own = words[:, first * bits : words_for(columns.stop, bits)].view(np.uint32) + np.uint32(added)
    return unpacked(own, bits, columns.stop - first * 32)[:, columns.start % 32 :]


def looked_up(data: Array, table: Array) -> Array:
    """Rows of bytes, with each byte replaced by its row of the table."""
    return table.take(data, axis=0, mode="wrap").reshape(len(data), -1)  # that mode checks nothing


@functools.cache
def _codes_by_byte(bits: int) -> Array:
    import numpy as np

    codes = np.arange(256)[:, None] >> np.arange(0, 8, bits) & ((1 << bits) - 1)
    return codes.astype(np.float32)


def pairs_of(table: Array, *, high_first: bool) -> Array:
    """For each byte, the two values that its nibbles stand for."""
    nibbles = _codes_by_byte(4).astype(int)
    return table[nibbles[:, ::-1] if high_first else nibbles]


@functools.cache
def e2m1_pairs() -> Array:
    """Likewise for 4-bit floats, of which the highest bit is the sign."""
    import numpy as np

    magnitudes = np.array(_E2M1, np.float32)
    return pairs_of(np.concatenate([magnitudes, -magnitudes]), high_first=False)


def powers_of_two(exponents: Array) -> Array:
    """From MX's scales, in which 127 stands for 1."""
    import numpy as np

    return np.ldexp(np.float32(1), exponents.astype(np.int32) - 127)


def scaled(values: Array, scales: Array, zeros: Array | None, groups: Array | int) -> Array:
    """`(values - zeros) * scales`, in place. `groups` is their width, or each column's group."""
    import numpy as np

    rows, columns = values.shape
    if isinstance(groups, int) and columns == groups * scales.shape[1]:
        values = values.reshape(rows, -1, groups)
        scales, zeros = scales[..., None], None if zeros is None else zeros[..., None]
    else:
        at = np.arange(columns) // groups if isinstance(groups, int) else groups
        scales, zeros = scales.take(at, 1), None if zeros is None else zeros.take(at, 1)
    if zeros is not None:
        values -= zeros
    values *= scales
    return values


def by_rows(
    codes: LazyTensor,
    tables: list[LazyTensor],
    compute: Callable[..., Array],
    like: tuple[DType, tuple[int, ...], str],
) -> LazyTensor:
    """The tensor of this dtype, shape and key, from `compute(rows, codes of those rows, *tables)`.

    `rows` is a slice of the first axis of `codes`. The small `tables` are passed whole.
    """
    count, (dtype, shape, key) = codes.shape[0], like
    numbers = LazyTensor.dense(INT64, (count,), _Counting(count))

    def block(blocks: Iterator[Array]) -> Array:
        own = next(blocks)
        return compute(slice(int(own[0, 0]), int(own[-1, 0]) + 1), *blocks)

    return computed([numbers, codes], block, shape, key, rows=count, dtype=dtype, shared=tables)


class _Counting(Storage):
    """The numbers from 0 up, as int64, by which a block knows its rows."""

    def __init__(self, count: int) -> None:
        self.nbytes = count * INT64.itemsize

    def read(self, start: int, size: int) -> Bytes:
        return array.array("q", range(start // 8, (start + size) // 8)).tobytes()
