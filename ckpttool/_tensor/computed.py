"""Tensors that are computed from others as they are read, a block of rows at a time."""

import copy
import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._tensor.dtypes import FLOAT32, FLOAT64, DType
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._tensor.storage import Bytes, Storage, Widen
from ckpttool._tensor.views import packed

# From each input's block, a numpy array with a row for each row of the result, to that result.
Compute = Callable[[Iterator[Any]], Any]


class Computed(Storage):
    """The floating values that `compute` makes of the `inputs`, rounded to `dtype`.

    `rows` says how finely the work can be cut: row i of the result needs only row i of each
    input. It is the number of elements for elementwise work, and 1 where the maths needs the whole.
    Every block also gets all of the small `shared` inputs, after the others. `key` names the tensor
    if a value overflows. An input that is itself computed comes as it was before its rounding.
    """

    __slots__ = ("_compute", "_dtype", "_held", "_inputs", "_key", "_rows", "_shared", "_whole")

    is_rounded = True

    def __init__(
        self,
        inputs: Sequence[LazyTensor],
        compute: Compute,
        *,
        dtype: DType,
        shape: Shape,
        rows: int,
        key: str,
        shared: Sequence[LazyTensor] = (),
    ) -> None:
        self.nbytes = math.prod(shape) * dtype.itemsize
        inputs, shared = ([unrounded(tensor) for tensor in some] for some in (inputs, shared))
        self._inputs = [(packed(tensor), tensor.dtype) for tensor in inputs]
        self._compute, self._dtype, self._rows, self._key = compute, dtype, max(rows, 1), key
        self._whole: Bytes | None = None  # where there is one row, until the reading is verified
        self._shared = [(packed(tensor), tensor) for tensor in shared]
        self._held: list[Any] | None = None  # their values, likewise

    def in_dtype(self, dtype: DType) -> "Computed":
        """The same work, rounded to another dtype."""
        other = copy.copy(self)
        other.nbytes, other._dtype = self.nbytes // self._dtype.itemsize * dtype.itemsize, dtype
        other._whole = None
        return other

    def widened(self, dtype: DType, to: DType, widen: Widen) -> Storage:
        return self.in_dtype(to)

    @property
    def sources(self) -> Sequence[Storage]:
        return [storage for storage, _ in (*self._inputs, *self._shared)]

    @property
    def block_size(self) -> int:
        """Small enough for the widest input's block to be of the usual size, but at least a row."""
        widest = max(self._dtype.itemsize, *(dtype.itemsize for _, dtype in self._inputs))
        usual = super().block_size * self._dtype.itemsize // widest
        return max(usual, 1 << (self.nbytes // self._rows - 1).bit_length())

    def read(self, start: int, size: int) -> Bytes:
        if not size:
            return b""
        if whole := self._whole:
            return whole[start : start + size]
        from ckpttool._tensor.blocks import numbers  # imports numpy

        row = self.nbytes // self._rows
        first, end = start // row, -(-(start + size) // row)

        def block(storage: Storage, dtype: DType) -> Any:
            width = storage.nbytes // self._rows
            data = storage.read(first * width, (end - first) * width)
            return numbers.values(data, dtype).reshape(end - first, -1)

        held = self._held = self._held or [
            numbers.values(storage.read(0, storage.nbytes), tensor.dtype).reshape(tensor.shape)
            for storage, tensor in self._shared
        ]
        blocks = itertools.chain((block(*source) for source in self._inputs), held)
        wide = self._compute(blocks).reshape(-1)
        narrow = numbers.rounded(wide, self._dtype)
        self._check_range(wide, narrow)
        if self._rows == 1 and size < self.nbytes:
            self._whole = narrow
        return narrow[start - first * row :][:size]

    def verify(self) -> None:
        self._whole = self._held = None
        super().verify()

    def _check_range(self, wide: Any, narrow: Bytes) -> None:
        import numpy as np

        from ckpttool._tensor.blocks import numbers

        if self._dtype.kind == "complex":
            return
        # Rounding keeps order, so if the two extremes stay finite then everything does.
        extremes = np.array([wide.min(), wide.max()])
        if np.isfinite(numbers.values(numbers.rounded(extremes, self._dtype), self._dtype)).all():
            return
        after = numbers.values(narrow, self._dtype)
        lost = wide[~np.isnan(wide) & ~np.isfinite(after) & (after != wide)]
        if lost.size:
            self.verify()  # a flipped exponent bit is damage, not overflow
            raise CheckpointError(
                f"{self._key} holds {lost[0]:.6g}, which overflows {self._dtype.name}",
                code="overflow",
                hint="choose a dtype with a wider range, such as bfloat16 or float32",
            )


def elementwise(
    inputs: Sequence[LazyTensor], compute: Compute, dtype: DType, key: str
) -> LazyTensor:
    """A tensor of the inputs' shape, each element of which comes from theirs at its place."""
    shape = inputs[0].shape
    storage = Computed(inputs, compute, dtype=dtype, shape=shape, rows=inputs[0].numel, key=key)
    return LazyTensor.dense(dtype, shape, storage)


def cast_storage(storage: Storage, dtype: DType, to: DType, key: str) -> Storage:
    """A whole storage in another floating dtype, so that every view of it stays a view."""
    flat = LazyTensor.dense(dtype, (storage.nbytes // dtype.itemsize,), storage)
    return cast(flat, to, key).storage


def cast(tensor: LazyTensor, to: DType, key: str) -> LazyTensor:
    """The tensor in another floating dtype. Computed values are rounded only once, to this one."""
    if tensor.dtype is to:
        return tensor
    storage = packed(tensor)
    if isinstance(storage, Computed):
        return LazyTensor.dense(to, tensor.shape, storage.in_dtype(to))
    return elementwise([unrounded(tensor, FLOAT64) if to is FLOAT64 else tensor], next, to, key)


def unrounded(tensor: LazyTensor, to: DType = FLOAT32) -> LazyTensor:
    """The tensor in the wider dtype `to` if steps computed some of its values, else as it is.

    Those values then skip their rounding, even if they were joined, cut or rearranged since.
    """
    dtype = tensor.dtype
    if not tensor.storage.is_rounded or dtype.kind != "float" or dtype.itemsize >= to.itemsize:
        return tensor

    def widen(storage: Storage) -> Storage:
        if storage.is_rounded:
            return storage.widened(dtype, to, widen)
        return cast_storage(storage, dtype, to, "a tensor")  # widening cannot overflow

    return dataclasses.replace(tensor, dtype=to, storage=widen(tensor.storage))


def quietly(compute: Compute) -> Compute:
    """`compute` without numpy's warnings, so that 0 / 0 is silently NaN, as in torch."""

    def without_warnings(blocks: Iterator[Any]) -> Any:
        import numpy as np

        with np.errstate(all="ignore"):
            return compute(blocks)

    return without_warnings


def keeping_ties(
    inputs: Mapping[str, Sequence[LazyTensor]],
    make: Callable[[str, Sequence[LazyTensor]], LazyTensor],
) -> dict[str, LazyTensor]:
    """`make(key, its inputs)` for each key. Keys whose inputs are all tied share one result."""
    made: dict[Hashable, LazyTensor] = {}
    result = {}
    for key, tensors in inputs.items():
        views = tuple(tensor.view for tensor in tensors)
        result[key] = made[views] = made.get(views) or make(key, tensors)
    return result
