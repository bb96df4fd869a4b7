"""Following what each tensor was computed from, as a model runs."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from torch import Tensor

from ckpttool._torch.operations import memory_id, tensors_among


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
