"""The bias of zeros with which a layer computes what one without a bias does."""

from collections.abc import Sequence
from dataclasses import dataclass

from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.storage import Bytes, Storage
from ckpttool._weights.transforms.base import Transform, need_floats


@dataclass(frozen=True)
class Zeros(Transform):
    """Keep a tensor, and add a vector of zeros in its dtype: the bias that it does not have."""

    verb, reason = "zeros", "bias-added"

    size: int

    def make(self, inputs: Sequence[LazyTensor], keys: Sequence[str]) -> list[LazyTensor]:
        (tensor,) = inputs
        need_floats(tensor)
        return [
            tensor,
            LazyTensor.dense(tensor.dtype, (self.size,), _Zeros(self.size * tensor.dtype.itemsize)),
        ]


class _Zeros(Storage):
    __slots__ = ()

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes

    def read(self, start: int, size: int) -> Bytes:
        return bytes(size)
