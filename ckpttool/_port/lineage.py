"""Following what each tensor was computed from, as a model runs."""

import functools
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor


def memory_id(tensor: Tensor) -> Hashable:
    """Equal for a tensor and its views."""
    try:
        return int(tensor.untyped_storage()._cdata)
    except (RuntimeError, NotImplementedError):  # sparse, or on a device without storages
        return id(tensor)


def tensors_among(arguments: Iterable[Any]) -> Iterator[Tensor]:
    """The tensors in an operation's arguments or results, which nest one level at most."""
    for value in arguments:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from (item for item in value if isinstance(item, Tensor))


@functools.cache
def only_reshapes(operation: Any) -> bool:
    """Whether its results are views of its argument."""
    is_view = (
        getattr(operation, "is_view", False) or operation is torch.ops.aten._unsafe_view.default
    )
    return bool(is_view) and operation is not torch.ops.aten.lift_fresh.default


@functools.cache
def reads_no_values(operation: Any) -> bool:
    """Whether it takes only a shape or a dtype from its argument, as `zeros_like` does."""
    name = operation.__name__.partition(".")[0]
    return bool(name.startswith("new_") or name.endswith("_like"))


def bits_in(marks: int) -> Iterator[int]:
    """The numbers of the bits that are set, from the highest down."""
    while marks:
        yield (number := marks.bit_length() - 1)
        marks ^= 1 << number


class Lineage(dict[Hashable, int]):
    """A set of marks for each tensor's memory, as the bits of a number. Results inherit them."""

    def of(self, tensors: Iterable[Tensor]) -> int:
        marks = 0
        for tensor in tensors:
            marks |= self.get(memory_id(tensor), 0)
        return marks

    def give(self, result: Any, marks: int) -> list[Hashable]:
        """Mark an operation's results. Returns their memories."""
        memories = [memory_id(tensor) for tensor in tensors_among([result])]
        for memory in memories:
            self[memory] = marks
        return memories
