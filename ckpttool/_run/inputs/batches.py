"""The rule that turns a batch into a call, and ways to reach the tensors inside one."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import Words, phrase

HOST = torch.device("cpu")

Forward = Callable[[Any, Any], Any]


@dataclasses.dataclass
class Arguments:
    """A batch of several inputs, of which some go by position."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __getitem__(self, which: int | str) -> Any:
        return self.kwargs[which] if isinstance(which, str) else self.args[which]


def default_forward(model: nn.Module, batch: Any) -> Any:
    """A mapping is keyword arguments; of a tuple or list, the first item is the input."""
    if isinstance(batch, Arguments):
        return model(*batch.args, **batch.kwargs)
    if isinstance(batch, Mapping):
        return model(**batch)
    if isinstance(batch, tuple | list) and batch and not isinstance(batch, PackedSequence):
        return model(batch[0])
    if _moves_itself(batch):
        return model(batch)
    what = "an empty" if isinstance(batch, tuple | list) else "a"
    raise CheckpointError(
        f"a batch is {what} {type(batch).__name__}, not a tensor, a tuple or a mapping",
        code="bad-batch",
        hint=phrase(
            "data is one loader, and a batch one item of it, with tensors and no numpy arrays; "
            "or say how to call the model with {forward}"
        ),
    )


def _moves_itself(value: Any) -> bool:
    """Whether it has a `to` method, as a tensor does, or PyG's batch of graphs."""
    return callable(getattr(type(value), "to", None)) and not isinstance(value, nn.Module)


def needed_by(call: Forward, batch: Any) -> Any:
    """The batch without the labels that the default rule never passes on."""
    is_pair = isinstance(batch, tuple | list) and not isinstance(batch, PackedSequence)
    return tuple(batch[:1]) if is_pair and call is default_forward else batch


def no_batches(data: Words = "the data") -> CheckpointError:
    return CheckpointError(
        phrase("{} has no batches, so nothing was changed", data),
        code="no-data",
        hint="look for an empty dataset, a used-up iterator, or drop_last=True on too few samples",
    )


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        for item in value.values():
            yield from tensors_in(item)
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from tensors_in(getattr(value, field.name, None))


def mapped(
    value: Any, change: Callable[[Tensor], Tensor], other: Callable[[Any], Any] | None = None
) -> Any:
    """A copy of `value` in containers of the same types, with `change` applied to each tensor.

    `other` is applied to each object that has a `to` method of its own, and is no mapping.
    """

    def inner(item: Any) -> Any:
        return mapped(item, change, other)

    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, PackedSequence):  # its batch sizes must stay on the CPU
        data, sizes, *orders = value
        return PackedSequence(change(data), sizes, *inner(orders))
    if isinstance(value, MutableMapping):
        twin = copy.copy(value)
        for key, item in value.items():
            twin[key] = inner(item)
        return twin
    if isinstance(value, Mapping):
        return {key: inner(item) for key, item in value.items()}
    if other and _moves_itself(value):
        return other(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(inner, value))
    if type(value) in (tuple, list):
        return type(value)(map(inner, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                object.__setattr__(record, field.name, inner(getattr(value, field.name)))
        return record
    return value


def moved(batch: Any, device: torch.device) -> Any:
    def move(value: Any) -> Any:
        result = value.to(device)
        return value if result is None else result  # some objects move in place

    return mapped(batch, move, move)


def copied(batch: Any, device: torch.device) -> Any:
    """A batch that a model may overwrite, and that is no view of a whole dataset."""
    return mapped(
        batch,
        lambda tensor: tensor.detach().to(device, copy=True),
        lambda value: moved(copy.deepcopy(value), device),
    )


def lengths_on_host(
    model: nn.Module, device: torch.device | None
) -> contextlib.AbstractContextManager[Any]:
    """The whole batch is moved, but `pack_padded_sequence` takes its lengths only from the CPU."""
    is_needed = device not in (None, HOST) and is_recurrent(model)
    return _HostLengths() if is_needed else contextlib.nullcontext()


def is_recurrent(model: nn.Module) -> bool:
    return any(isinstance(module, nn.RNNBase) for module in model.modules())


class _HostLengths(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._pack_padded_sequence:
            args = args[0], args[1].cpu(), *args[2:]
        return func(*args, **(kwargs or {}))
