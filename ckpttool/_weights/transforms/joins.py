"""Several tensors become one, or one becomes several. Only bytes move."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from ckpttool._tensor.assembled import joined, narrowed, reshaped
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.storage import Bytes, Storage
from ckpttool._weights.transforms.base import Transform, Unsuited, axis_of, need_floats, shapes_text

# The bias of zeros with which a layer computes what one without a bias does.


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


@dataclass(frozen=True)
class Concat(Transform):
    """Join along a dimension: `attn.{q,k,v}.weight` become `attn.qkv.weight`."""

    verb, reason = "concat", "joined"

    dim: int = 0

    def make(self, inputs: Sequence[LazyTensor], keys: Sequence[str]) -> list[LazyTensor]:
        dim = _own_axis(self.dim, inputs[0], keys[0])
        if len({(*one.shape[:dim], len(one.shape), *one.shape[dim + 1 :]) for one in inputs}) > 1:
            raise Unsuited(f"the shapes {shapes_text(inputs)} must agree outside dim {dim}")
        _need_one_dtype(inputs)
        return [joined(inputs, dim)]


@dataclass(frozen=True)
class Split(Transform):
    """Cut along a dimension, into parts of these `sizes` or else into equal ones."""

    verb, reason = "split", "split"

    dim: int = 0
    sizes: tuple[int, ...] | None = None

    def make(self, inputs: Sequence[LazyTensor], keys: Sequence[str]) -> list[LazyTensor]:
        (whole,) = inputs
        dim = _own_axis(self.dim, whole, keys[0])
        length = whole.shape[dim]
        sizes = self.sizes or (length // len(keys),) * len(keys)
        if len(sizes) != len(keys):
            raise Unsuited(f"there are {len(sizes)} sizes for {len(keys)} names")
        if sum(sizes) != length:
            parts = f"the sum of {list(sizes)}" if self.sizes else f"{len(keys)} equal parts"
            raise Unsuited(f"dim {dim} has size {length}, which is not {parts}")
        starts = accumulate(sizes, initial=0)
        return [narrowed(whole, dim, *span) for span in zip(starts, sizes, strict=False)]


@dataclass(frozen=True)
class Stack(Transform):
    """Join along a new dimension: `experts.{0..7}.weight` become `experts.weight`."""

    verb, reason = "stack", "joined"

    dim: int = 0

    def make(self, inputs: Sequence[LazyTensor], keys: Sequence[str]) -> list[LazyTensor]:
        shape = inputs[0].shape
        if any(one.shape != shape for one in inputs):
            raise Unsuited(f"the shapes {shapes_text(inputs)} must be equal")
        _need_one_dtype(inputs)
        dim = axis_of(self.dim, len(shape) + 1)
        return [joined([reshaped(one, (*shape[:dim], 1, *shape[dim:])) for one in inputs], dim)]


@dataclass(frozen=True)
class Unstack(Transform):
    """Give each index of a dimension a tensor of its own."""

    verb, reason = "unstack", "split"

    dim: int = 0

    def make(self, inputs: Sequence[LazyTensor], keys: Sequence[str]) -> list[LazyTensor]:
        (whole,) = inputs
        dim = axis_of(self.dim, len(whole.shape))
        shape = whole.shape[:dim] + whole.shape[dim + 1 :]
        return [reshaped(narrowed(whole, dim, index, 1), shape) for index in range(len(keys))]


def _own_axis(dim: int, tensor: LazyTensor, key: str) -> int:
    """A bias has one dimension, which belongs to the outputs, also for an (in, out) weight."""
    is_bias = dim == 1 and len(tensor.shape) == 1 and key.endswith("bias")
    return 0 if is_bias else axis_of(dim, len(tensor.shape))


def _need_one_dtype(inputs: Sequence[LazyTensor]) -> None:
    if len(names := sorted({one.dtype.name for one in inputs})) > 1:
        raise Unsuited(
            f"the dtypes differ ({', '.join(names)}); convert the file to one dtype first"
        )
