"""A view's elements as one run of bytes in row-major order."""

import dataclasses
import threading
from collections.abc import Iterable, Iterator, Sequence

from ckpttool._base import limits
from ckpttool._base.errors import CheckpointError
from ckpttool._base.text import byte_size
from ckpttool._tensor.blocks.scratch import Scratch
from ckpttool._tensor.dtypes import DType
from ckpttool._tensor.lazy import LazyTensor, Shape, column_major, extent, row_major
from ckpttool._tensor.storage import (
    BLOCK,
    Bytes,
    Derived,
    Run,
    Storage,
    Swapped,
    Widen,
    verify_shared,
)

_WHOLE_UP_TO = 8 * limits.MIB  # a strided view of this size is gathered in one read


def packed(tensor: LazyTensor) -> Storage:
    """The tensor's elements, whatever its offset and strides."""
    if not tensor.is_contiguous:
        check_expansion([tensor])
        return _Gathered(tensor)
    nbytes = tensor.nbytes
    if nbytes == tensor.storage.nbytes:
        return tensor.storage
    return Slice(tensor.storage, tensor.offset * tensor.dtype.itemsize, nbytes)


def numpy_layout(
    dtype: DType, shape: Shape, data: Storage, *, is_big_endian: bool, is_fortran: bool
) -> LazyTensor:
    """The tensor for a NumPy array's bytes, which may be big-endian or in column-major order."""
    if is_big_endian and dtype.component_size > 1:
        data = Swapped(data, dtype)
    stride = column_major(shape) if is_fortran else row_major(shape)
    return LazyTensor(dtype, shape, stride, 0, data)


def check_expansion(tensors: Iterable[LazyTensor]) -> None:
    """Refuse views that repeat a few stored bytes into a flood, as zero strides can."""
    added = sum(
        max(0, tensor.numel - extent(tensor.shape, tensor.stride)) * tensor.dtype.itemsize
        for tensor in tensors
        if not tensor.is_contiguous
    )
    if added > limits.EXPANSION_BYTES:
        most = byte_size(limits.EXPANSION_BYTES)
        raise limits.exceeded("the checkpoint", f"its views expand by more than {most}")


class Slice(Derived):
    """A part of another storage."""

    __slots__ = ("_start", "is_rounded")

    def __init__(self, source: Storage, start: int, nbytes: int) -> None:
        self.nbytes = nbytes
        self._source = source
        self._start = start
        self.is_rounded = source.is_rounded

    def widened(self, dtype: DType, to: DType, widen: Widen) -> Storage:
        start, nbytes = (at // dtype.itemsize * to.itemsize for at in (self._start, self.nbytes))
        return Slice(widen(self._source), start, nbytes)

    def runs(self, start: int, size: int) -> Iterator[Run]:
        yield self._source, self._start + start, size

    def read(self, start: int, size: int) -> Bytes:
        return self._source.read(self._start + start, size) if size else b""

    def read_into(self, start: int, buffer: memoryview) -> None:
        self._source.read_into(self._start + start, buffer)

    def verify(self) -> None:
        verify_shared(self._source)


class _Gathered(Storage):
    """A strided view in row-major order.

    Each block of a large transposed matrix has a few bytes in every stored row, so reading it
    block by block costs the square of its size. Such a view is first copied, tile by tile, into a
    temporary file, which goes once the reading is verified.
    """

    __slots__ = ("_copy", "_has_room", "_lock", "_tensor", "is_rounded")

    def __init__(self, tensor: LazyTensor) -> None:
        self.nbytes = tensor.nbytes
        self._tensor = tensor
        self._lock = threading.Lock() if _is_scattered(tensor) else None
        self._copy: Storage | None = None
        self._has_room = True
        self.is_rounded = tensor.storage.is_rounded

    def widened(self, dtype: DType, to: DType, widen: Widen) -> Storage:
        tensor = self._tensor
        return _Gathered(dataclasses.replace(tensor, dtype=to, storage=widen(tensor.storage)))

    @property
    def sources(self) -> Sequence[Storage]:
        return (self._tensor.storage,)

    def runs(self, start: int, size: int) -> Iterator[Run]:
        tensor = self._tensor
        width = tensor.dtype.itemsize
        span = extent(tensor.shape, tensor.stride) * width
        first, end = (at * span // self.nbytes for at in (start, start + size))
        yield tensor.storage, tensor.offset * width + first, end - first

    @property
    def block_size(self) -> int:
        return BLOCK if self._lock else _WHOLE_UP_TO

    def read(self, start: int, size: int) -> Bytes:
        from ckpttool._tensor import strides  # imports numpy

        tensor = self._tensor
        if self._lock:
            with self._lock:
                copy = self._copy = self._copy or self._reordered()
            if copy:
                return copy.read(start, size)
        return strides.read_rows(
            tensor.dtype, tensor.shape, [((0,) * len(tensor.shape), tensor)], start, size
        )

    def _reordered(self) -> Storage | None:
        """A row-major copy in a temporary file. None if there is no room; reading is then slow."""
        from ckpttool._tensor import strides

        copy = Scratch("reorder a transposed tensor")
        for runs in strides.tiles(self._tensor) if self._has_room else ():
            try:
                copy.write(runs)
            except CheckpointError:
                self._has_room = False
                break
        return copy if self._has_room else None

    def verify(self) -> None:
        self._copy = None
        super().verify()


def gathered_axes(storage: Storage) -> list[tuple[int, int]]:
    """The size and stride of each axis of the strided view that `packed` made this from, if any."""
    if not isinstance(storage, _Gathered):
        return []
    return list(zip(storage._tensor.shape, storage._tensor.stride, strict=True))


def _is_scattered(tensor: LazyTensor) -> bool:
    """Whether neighbouring blocks of the view interleave in its storage."""
    steps = [
        (size, step) for size, step in zip(tensor.shape, tensor.stride, strict=True) if size > 1
    ]
    nbytes = tensor.nbytes
    for axis, (size, step) in enumerate(steps):
        if nbytes <= _WHOLE_UP_TO:
            break
        if step and any(inner > step for _, inner in steps[axis + 1 :]):
            return True
        nbytes //= size
    return False


def in_storage_order(*tensors: LazyTensor) -> tuple[LazyTensor, ...]:
    """The tensors with their axes permuted alike, so that the first is read from start to end.

    For work such as a sum or a comparison, to which the order of the elements is no matter.
    """
    first = tensors[0]
    if first.is_contiguous:
        return tensors
    axes = sorted(range(len(first.shape)), key=lambda axis: -first.stride[axis])
    return tuple(
        dataclasses.replace(
            tensor,
            shape=tuple(tensor.shape[axis] for axis in axes),
            stride=tuple(tensor.stride[axis] for axis in axes),
        )
        for tensor in tensors
    )
