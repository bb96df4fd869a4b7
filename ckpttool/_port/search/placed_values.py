"""The new model's weights as far as they are placed, and their values."""

import torch
from torch import Tensor

from ckpttool._port.search.regions import Copy, reach
from ckpttool._port.search.survey import Survey
from ckpttool._port.search.watching import Held

ZEROS = "\0"  # ends the key of a matrix, to name the bias that it lacks


class Placed:
    """Values are built for one operation at a time, as views of the old ones if possible."""

    def __init__(self, old: Survey, new: Survey) -> None:
        self._old, self._new = old.values, new.values
        self.copies: dict[str, list[Copy]] = {}
        self.own: set[str] = set()  # buffers that keep the new model's values
        # For a new bias, the copies from biases of zeros that the old matrices do not have.
        self.zeros: dict[str, list[Copy]] = {}
        self.marks: dict[str, int] = {}  # for each key that was met, the choices behind it
        self.taken: dict[str, set[int]] = {}  # old keys, and the offsets of their parts in use
        self._filled: dict[str, int] = {}

    def add(self, copies: list[Copy], marks: int) -> None:
        for copy in copies:
            self.copies.setdefault(copy.target, []).append(copy)
            self._filled[copy.target] = self._filled.get(copy.target, 0) + copy.numel
            self.marks[copy.target] = self.marks.get(copy.target, 0) | marks
            self.taken.setdefault(copy.source, set()).add(copy.source_offset)

    def copies_for(self, key: str) -> list[Copy]:
        """With zeros for what is left of a bias."""
        return self.copies.get(key, []) + ([] if self.is_full(key) else self.zeros.get(key, []))

    def is_full(self, key: str) -> bool:
        return key in self.own or self._filled.get(key, 0) >= self._new[key].numel()

    def instead_of(self, tensor: Tensor, held: Held) -> Tensor:
        """What a view of a stand-in would hold, if the weight had its placed values."""
        if held.key in self.own:
            return tensor
        start = int(tensor.storage_offset())
        if held.claim is None:
            memory = self._flat(held.key, start, start + reach(tensor.shape, tensor.stride()))
        else:
            memory = self.memory_of(held)
        memory = memory.to(tensor)
        return memory.as_strided(tensor.shape, tensor.stride(), memory.storage_offset() + start)

    def memory_of(self, held: Held) -> Tensor:
        """All that the storage would hold."""
        sizes, strides = [size for size, _ in held.axis], [stride for _, stride in held.axis]
        flat = self._flat(held.key, held.offset, held.offset + reach(sizes, strides))
        return flat.as_strided(sizes, strides, flat.storage_offset() + held.offset).reshape(-1)

    def _flat(self, key: str, start: int, end: int) -> Tensor:
        """The weight's elements in a row, right from `start` to `end`. What is unplaced is 0."""
        own, copies = self._new[key], self.copies.get(key, [])
        if key in self.own:
            return own.view(-1)
        if len(copies) == 1 and copies[0].numel == own.numel():
            (copy,) = copies
            if copy.source_strides == copy.target_strides:
                flat = self._old[copy.source].view(-1)[copy.source_offset :][: copy.numel]
                return flat.clone() if own.ndim == 1 else flat  # a norm may update its buffers
        flat = torch.empty(own.numel(), dtype=own.dtype, device=own.device)
        if not self.is_full(key):
            flat[start:end] = 0
        for copy in copies:
            first = copy.target_offset
            if first < end and first + reach(copy.sizes, copy.target_strides) > start:
                old = self._old[copy.source]
                values = old.as_strided(copy.sizes, copy.source_strides, copy.source_offset)
                flat.as_strided(copy.sizes, copy.target_strides, first).copy_(values)
        return flat
