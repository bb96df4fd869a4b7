"""Seeing how a model's code cuts the outputs of a fused layer, by running the module around it."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ckpttool._base.keys import leaf, parent
from ckpttool._base.notes import ignoring_warnings
from ckpttool._torch.model_copy import copy_of
from ckpttool._torch.operations import EagerDispatchMode, memory_id
from ckpttool._torch.recording import has_plain_storage

_ATEN = torch.ops.aten
_COPIES = (_ATEN.clone.default, _ATEN._to_copy.default, _ATEN._unsafe_view.default)


def parts_used(model: nn.Module, key: str) -> list[list[int]]:
    """The outputs of this weight's layer that are used together, in the order of their use.

    There are none if the code cannot be run on a made-up input, or not followed.
    """
    holder = parent(parent(key)) if leaf(key) == "weight" else parent(key)
    with contextlib.suppress(Exception), ignoring_warnings(), torch.no_grad():
        module = model.get_submodule(holder)
        if not all(map(has_plain_storage, module.parameters())):
            return []  # a sharded module would wait for the other ranks
        double = copy_of(module, hollow=True)._apply(_on_the_cpu).eval()
        weight = double.get_parameter(key[len(holder) :].removeprefix("."))
        if weight.ndim > 2 and leaf(key) != "weight":
            return []  # a stack of experts
        for arguments in _arguments(double, weight):
            watch = _Watch(weight)
            with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]), watch:
                double.forward(*arguments)
            # It may fail before it uses them, as for want of a rotary embedding.
            for parts in (watch.used, watch.cut):
                if parts and sum(map(len, parts)) == watch.count:
                    return parts
    return []


def _on_the_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """Return a CPU tensor with the same layout. The memory of a large one is never filled."""
    tensor = tensor.float() if tensor.is_floating_point() else tensor
    return torch.empty_like(tensor, device="cpu") if tensor.is_meta else tensor


def _arguments(module: nn.Module, weight: torch.Tensor) -> Iterator[list[Any]]:
    """Tokens or images for the first argument, and the same or None for other required ones."""
    parameters = inspect.signature(module.forward).parameters.values()
    count = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
    first, second, *kernel = weight.shape
    shapes = [(2, 4, second), (2, 4, first), (2, 4, 4, second), (2, second, 4, 4)]
    for shape in [(2, second, *[4] * len(kernel)), shapes[-1]] if kernel else shapes:
        x = torch.zeros(shape, dtype=torch.float32, device="cpu")
        for other in [None, x] if count > 1 else [None]:
            yield [x, *[other] * (count - 1)]


class _Stop(Exception):
    """Nothing more is to be learnt from this run."""


class _Watch(EagerDispatchMode):
    """Writes its own number into each output of a weight's layer, and notes where those go."""

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.count = 0  # of the outputs
        self.cut: list[list[int]] = []  # by views
        self.used: list[list[int]] = []  # by arithmetic
        self._weight = weight
        self._numbered: dict[Any, torch.Tensor] = {}  # by memory, which holding them keeps apart

    def __torch_dispatch__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        flat = (x for arg in args for x in (arg if isinstance(arg, list | tuple) else [arg]))
        tensors = [x for x in flat if isinstance(x, torch.Tensor) and has_plain_storage(x)]
        numbers = [x.clone() for x in tensors if memory_id(x) in self._numbered]  # it may overwrite
        is_copy = func in _COPIES
        operands = [] if func.is_view or is_copy else numbers
        wholes = [x for x in operands if not self._note(x, self.used)]
        if self.used and sum(map(len, self.used)) >= self.count:
            raise _Stop
        result = func(*args, **(kwargs or {}))
        outputs = result if isinstance(result, list | tuple) else [result]
        if func.is_view:
            for output in outputs if numbers else ():
                self._note(output, self.cut)
        elif not self._numbered and memory_id(self._weight) in map(memory_id, tensors):
            self._number(outputs[0])
        elif numbers and is_copy:
            self._follow(result, numbers[0].reshape(result.shape))
        elif wholes:
            if torch.Tag.pointwise not in func.tags or result.shape != wholes[0].shape:
                raise _Stop
            self._follow(result, wholes[0])  # as where a bias is added
        return result

    def _number(self, output: torch.Tensor) -> None:
        axis = 1 if self._weight.ndim > 2 else -1
        self.count = output.shape[axis]
        if self.count != max(self._weight.shape[:2]):
            raise _Stop  # the code cut the weight itself
        self._follow(output.movedim(axis, -1), torch.arange(self.count, device="cpu"))

    def _follow(self, tensor: torch.Tensor, numbers: torch.Tensor) -> None:
        self._numbered[memory_id(tensor)] = tensor.copy_(numbers)

    def _note(self, numbers: torch.Tensor, parts: list[list[int]]) -> bool:
        """Whether these are only some of the outputs. Unless they are known, they join `parts`."""
        part = numbers.unique().long().tolist()
        if len(part) < self.count and not set(part) <= {number for one in parts for number in one}:
            parts.append(part)
        return len(part) < self.count
