"""What every transform has in common."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

from ckpttool._base.text import shape_text
from ckpttool._tensor.lazy import LazyTensor


class Unsuited(Exception):
    """A step cannot be read or applied. Whoever catches this says which step it was."""


class Transform(abc.ABC):
    """Makes lazy tensors from others. It is a frozen dataclass, with a recipe's field names."""

    verb: ClassVar[str]  # in a recipe
    reason: ClassVar[str]  # in JSON's `edits`

    @abc.abstractmethod
    def make(self, inputs: Sequence[LazyTensor], keys: Sequence[str]) -> list[LazyTensor]:
        """A tensor for each of the new `keys`. It reads no data, and may raise `Unsuited`."""

    def settings(self) -> dict[str, Any]:
        """The fields that a recipe must state."""
        record: Any = self
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(record)}
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in values.items()
            if value is not None
        }


def axis_of(dim: int, rank: int) -> int:
    """`dim` counted from the front."""
    if not -rank <= dim < rank:
        raise Unsuited(f"dim is {dim}, but there are only {rank} dimensions")
    return dim % rank


def need_floats(*tensors: LazyTensor) -> None:
    for tensor in tensors:
        if tensor.dtype.kind != "float" or not tensor.numel:
            found = f"{tensor.dtype.name} {shape_text(tensor.shape)}"
            raise Unsuited(f"it needs floating values, and got {found}")


def shapes_text(tensors: Sequence[LazyTensor]) -> str:
    return ", ".join(list(dict.fromkeys(shape_text(tensor.shape) for tensor in tensors))[:4])
