"""Tensors as records: a dtype, a shape and a byte range."""

import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool._base.hints import Words
from ckpttool._tensor.dtypes import DType
from ckpttool._tensor.storage import Storage

Shape = tuple[int, ...]


# The records are treated as frozen. They are not declared so, because a frozen dataclass takes
# three times as long to make, and a file may hold a million.
@dataclass(slots=True, eq=False)
class LazyTensor:
    """A strided view of a little-endian storage. Offset and strides count elements."""

    dtype: DType
    shape: Shape
    stride: Shape
    offset: int
    storage: Storage
    location: str = "cpu"  # the device tag that it was saved with
    requires_grad: bool = False
    # The pickled call, where it says more than this record does: a Parameter, a subclass.
    pickled_as: Any = None

    @classmethod
    def dense(cls, dtype: DType, shape: Shape, storage: Storage) -> "LazyTensor":
        return cls(dtype, shape, row_major(shape), 0, storage)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        if self.stride == row_major(self.shape):
            return True
        expected = 1
        for size, step in zip(self.shape[::-1], self.stride[::-1], strict=True):
            if size != 1 and step != expected:
                return 0 in self.shape
            expected *= size
        return True

    @property
    def view(self) -> Hashable:
        """Equal for tied tensors: the same elements of the same storage."""
        if 0 in self.shape:  # empty tensors have nothing to share
            return object()
        return id(self.storage), self.dtype.name, self.offset, self.shape, self.stride


@dataclass(slots=True, eq=False)
class Composite:
    """A quantized, sparse or nested tensor, made of plain ones.

    | layout | parts | settings |
    |---|---|---|
    | `per_tensor_affine` | integers | scale, zero point |
    | `per_channel_affine...` | integers, scales, zero points | axis |
    | `sparse_coo` | indices, values | coalesced |
    | `sparse_csr` and its kin | compressed indices, plain indices, values | |
    | `nested` | buffer, sizes, strides, offsets | |
    | `jagged` | values, offsets, and perhaps lengths | the ragged dimension |
    """

    layout: str
    dtype: DType
    shape: Shape
    parts: tuple[LazyTensor, ...]
    settings: tuple[Any, ...] = ()
    pickled_as: Any = None

    @property
    def family(self) -> str:
        """`quantized`, `sparse`, `nested` or `jagged`."""
        return "quantized" if self.layout.startswith("per_") else self.layout.partition("_")[0]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)


@dataclass(slots=True, eq=False)
class Hollow:
    """A tensor whose values are not (all) here: a meta tensor, or one rank's part."""

    reason: str  # completes "<key> is ..."
    remedy: Words
    dtype: DType | None = None
    shape: Shape | None = None  # None for a lazy parameter, which takes any shape
    pickled_as: Any = None
    code: str = "no-values"  # of the error for using it

    @property
    def numel(self) -> int:
        return 0 if self.shape is None else math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return 0


def meta_tensor(dtype: DType, shape: Shape) -> Hollow:
    remedy = "save the model after its weights are loaded or initialised"
    return Hollow("a meta tensor, which has no values", remedy, dtype, shape)


def lazy_parameter() -> Hollow:
    remedy = "run one batch through the model before saving it"
    return Hollow("an uninitialized lazy parameter", remedy)


def partial_tensor(dtype: DType | None, shape: Shape | None) -> Hollow:
    remedy = "pass the folder that holds every rank's file, and no file of another step"
    return Hollow("only one rank's part of a sharded tensor", remedy, dtype, shape)


def subclass_tensor(name: str, dtype: DType, shape: Shape) -> Hollow:
    remedy = "turn it into a plain tensor before saving"
    return Hollow(f"a {name}, whose values only its own code knows", remedy, dtype, shape)


AnyTensor = LazyTensor | Composite | Hollow


def without_ones(shape: Iterable[int] | None) -> Shape:
    """Return the shape without its axes of length 1."""
    return tuple(size for size in shape or () if size != 1)


@functools.lru_cache(maxsize=4096)
def row_major(shape: Shape) -> Shape:
    stride, step = [], 1
    for size in reversed(shape):
        stride.append(step)
        step *= size or 1
    return tuple(reversed(stride))


def column_major(shape: Shape) -> Shape:
    """Return the strides of an array in Fortran's order."""
    return row_major(shape[::-1])[::-1]


def extent(shape: Sequence[int], stride: Sequence[int]) -> int:
    """How many elements of storage a view spans, from its first to its last."""
    last = 0
    for size, step in zip(shape, stride, strict=True):
        if size == 0:
            return 0
        last += (size - 1) * step
    return last + 1
