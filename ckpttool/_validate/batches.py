"""The rule that turns a batch into a call, and ways to reach the tensors inside one."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ckpttool._core.errors import CheckpointError

HOST = torch.device("cpu")

Forward = Callable[[Any, Any], Any]


def default_forward(model: nn.Module, batch: Any) -> Any:
    """A mapping is keyword arguments; of a tuple or list, the first item is the input."""
    if isinstance(batch, Mapping):
        return model(**batch)
    if isinstance(batch, Tensor | PackedSequence):
        return model(batch)
    if isinstance(batch, tuple | list) and batch:
        return model(batch[0])
    what = "an empty" if isinstance(batch, tuple | list) else "a"
    raise CheckpointError(
        f"a batch is {what} {type(batch).__name__}, not a tensor, a tuple or a mapping",
        code="bad-batch",
        hint="give one loader, or say how to call the model with --forward (forward= in Python)",
    )


def labels_of(batch: Any) -> Tensor | None:
    """The batch's class labels, if it has any."""
    found = None
    if isinstance(batch, Mapping):
        found = batch.get("labels", batch.get("label"))
    elif isinstance(batch, tuple | list) and len(batch) > 1:
        found = batch[1]
    if isinstance(found, Tensor) and not (found.is_floating_point() or found.is_complex()):
        return found
    return None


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


def mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A copy of `value` in containers of the same types, with `change` applied to each tensor."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, PackedSequence):  # its batch sizes must stay on the CPU
        data, sizes, *orders = value
        return PackedSequence(change(data), sizes, *mapped(orders, change))
    if isinstance(value, MutableMapping):
        twin = copy.copy(value)
        for key, item in value.items():
            twin[key] = mapped(item, change)
        return twin
    if isinstance(value, Mapping):
        return {key: mapped(item, change) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(mapped(item, change) for item in value))
    if type(value) in (tuple, list):
        return type(value)(mapped(item, change) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                object.__setattr__(record, field.name, mapped(getattr(value, field.name), change))
        return record
    return value


def moved(batch: Any, device: torch.device) -> Any:
    return mapped(batch, lambda tensor: tensor.to(device))


def copied(batch: Any, device: torch.device) -> Any:
    """A batch that a model may overwrite, and that is no view of a whole dataset."""
    return mapped(batch, lambda tensor: tensor.detach().to(device, copy=True))
