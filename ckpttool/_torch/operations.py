"""Torch's single operations: seeing each as it runs, and telling what it does."""

import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class EagerDispatchMode(TorchDispatchMode):
    """A dispatch mode that does not make torch import its compiler."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and importing dynamo takes seconds


def memory_id(tensor: Tensor) -> Hashable:
    """Return a value that is equal for a tensor and its views."""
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


@functools.cache
def name_of(operation: Any) -> str:
    """`add` for `aten.add_.Tensor`."""
    return str(operation.__name__.partition(".")[0].removesuffix("_"))


def written_by(operation: Any, args: Sequence[Any]) -> list[Tensor]:
    """The arguments that an operation changes in place."""
    places = _written_places(operation)
    return [*tensors_among(args[at] for at in places if at < len(args))] if places else []


@functools.cache
def _written_places(operation: Any) -> list[int]:
    arguments = operation._schema.arguments if hasattr(operation, "_schema") else ()
    return [at for at, one in enumerate(arguments) if one.alias_info and one.alias_info.is_write]
