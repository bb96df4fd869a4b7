"""A view's elements as one run of bytes in row-major order."""

from collections.abc import Iterable, Sequence

from ckpttool._core import limits
from ckpttool._core.storage import Bytes, Storage
from ckpttool._core.tensors import Tensor, extent
from ckpttool._core.text import byte_size

# Each block of a transposed matrix takes a read per stored row, so such blocks are made large.
_SCATTERED_BLOCK = 8 * limits.MIB


def packed(tensor: Tensor) -> Storage:
    """The tensor's elements, whatever its offset and strides."""
    if not tensor.is_contiguous:
        check_expansion([tensor])
        return _Gathered(tensor)
    nbytes = tensor.nbytes
    if nbytes == tensor.storage.nbytes:
        return tensor.storage
    return Slice(tensor.storage, tensor.offset * tensor.dtype.itemsize, nbytes)


def check_expansion(tensors: Iterable[Tensor]) -> None:
    """Refuse views that repeat a few stored bytes into a flood, as zero strides can."""
    added = sum(
        max(0, tensor.numel - extent(tensor.shape, tensor.stride)) * tensor.dtype.itemsize
        for tensor in tensors
        if not tensor.is_contiguous
    )
    if added > limits.EXPANSION_BYTES:
        most = byte_size(limits.EXPANSION_BYTES)
        raise limits.exceeded("the checkpoint", f"its views expand by more than {most}")


class Slice(Storage):
    """A part of another storage."""

    __slots__ = ("_source", "_start")

    def __init__(self, source: Storage, start: int, nbytes: int) -> None:
        self.nbytes = nbytes
        self._source = source
        self._start = start

    @property
    def sources(self) -> Sequence[Storage]:
        return (self._source,)

    def read(self, start: int, size: int) -> Bytes:
        return self._source.read(self._start + start, size) if size else b""

    def read_into(self, start: int, buffer: memoryview) -> None:
        self._source.read_into(self._start + start, buffer)


class _Gathered(Storage):
    __slots__ = ("_tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self.nbytes = tensor.nbytes
        self._tensor = tensor

    @property
    def sources(self) -> Sequence[Storage]:
        return (self._tensor.storage,)

    @property
    def block_size(self) -> int:
        return _SCATTERED_BLOCK

    def read(self, start: int, size: int) -> Bytes:
        from ckpttool._core import strides  # imports numpy

        tensor = self._tensor
        return strides.read_rows(
            tensor.dtype, tensor.shape, [((0,) * len(tensor.shape), tensor)], start, size
        )
