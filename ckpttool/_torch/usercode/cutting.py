"""Seeing how a model's code cuts the outputs of a fused layer, by running the module around it."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ckpttool._base.keys import leaf, parent
from ckpttool._base.quiet import ignoring_warnings
from ckpttool._torch.dispatch_mode import EagerDispatchMode
from ckpttool._torch.model_copy import copy_of
from ckpttool._torch.recording import has_plain_storage, memory_of

_ATEN = torch.ops.aten
_COPIES = (_ATEN.clone.default, _ATEN._to_copy.default, _ATEN._unsafe_view.default)


def parts_used(model: nn.Module, key: str) -> list[list[int]]:
    """The outputs of this weight's layer that are used together, in the order of their use.

    There are none if the code cannot be run on a made-up input, or not followed.
    """
    holder = parent(parent(key)) if leaf(key) == "weight" else parent(key)
    with contextlib.suppress(Exception), ignoring_warnings(), torch.no_grad():
        # Only the layout matters, so the copy's memory is never filled.
        double = copy_of(model.get_submodule(holder), hollow=True)
        double = double.to("meta").float().to_empty(device="cpu").eval()
        weight = double.get_parameter(key[len(holder) :].removeprefix("."))
        for arguments in _arguments(double, weight):
            watch = _Watch(weight)
            with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]), watch:
                double.forward(*arguments)
            if watch.is_complete:
                return watch.parts
    return []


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
        self.parts: list[list[int]] = []
        self.is_complete = False
        self._weight, self._count = weight, 0
        self._seen: set[int] = set()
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
        used = [] if func.is_view else [x for x in tensors if memory_of(x) in self._numbered]
        used = [x.clone() for x in used]  # it may work in place
        result = func(*args, **(kwargs or {}))
        output = result[0] if isinstance(result, list | tuple) and result else result
        if func.is_view or not isinstance(output, torch.Tensor):
            return result
        if not self._numbered and memory_of(self._weight) in map(memory_of, tensors):
            self._number(output)
        elif used and func in _COPIES:
            self._follow(output, used[0].reshape(output.shape))
        else:
            for numbers in used:
                self._use(func, numbers, output)
        return result

    def _number(self, output: torch.Tensor) -> None:
        axis = 1 if self._weight.ndim > 2 else -1
        self._count = output.shape[axis]
        if self._count != max(self._weight.shape[:2]):
            raise _Stop  # the code cut the weight itself
        self._follow(output.movedim(axis, -1), torch.arange(self._count, device="cpu"))

    def _follow(self, tensor: torch.Tensor, numbers: torch.Tensor) -> None:
        self._numbered[memory_of(tensor)] = tensor.copy_(numbers)

    def _use(self, func: Any, numbers: torch.Tensor, output: torch.Tensor) -> None:
        part = numbers.unique().long().tolist()
        if len(part) < self._count:
            self.parts += [] if self._seen.issuperset(part) else [part]
            self._seen.update(part)
            self.is_complete = len(self._seen) == self._count
            if self.is_complete:
                raise _Stop
        elif torch.Tag.pointwise in func.tags and output.shape == numbers.shape:  # as for a bias
            self._follow(output, numbers)
        else:
            raise _Stop
