"""Undoing what a pass writes to the weights, and giving it random numbers of its own."""

import functools
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from ckpttool._torch.operations import (
    EagerDispatchMode,
    memory_id,
    name_of,
    tensors_among,
    written_by,
)
from ckpttool._torch.values import overwrite

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution")
_WITHOUT_GENERATOR = ("native_dropout", "rand_like", "randn_like", "randint_like")  # in some torch


class Guard(EagerDispatchMode):
    """It sees only this thread's operations. A weight is copied just before it is written to."""

    supports_higher_order_operators = True

    def __init__(self, weights: Iterable[Tensor], *, own_numbers: bool) -> None:
        """With `own_numbers`, every pass draws the same ones, and no global generator moves."""
        super().__init__()
        self.dtypes: set[torch.dtype] = set()  # of the products, which autocast may narrow
        self._weights = set(map(memory_id, weights))
        self._own_numbers = own_numbers
        self._before: dict[Hashable, tuple[Tensor, Tensor]] = {}
        self._generators: dict[torch.device, torch.Generator] = {}

    @property
    def was_needed(self) -> bool:
        return bool(self._before or self._generators)

    def put_back(self) -> None:
        for tensor, values in reversed(self._before.values()):
            overwrite(tensor, values)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_harmless(func):
            return func(*args, **kwargs)
        for tensor in (*written_by(func, args), *tensors_among([kwargs.get("out")])):
            if (memory := memory_id(tensor)) in self._weights:
                part = memory, tensor.storage_offset(), tensor.shape, tensor.stride()
                if part not in self._before:
                    with torch._C._DisableTorchDispatch():  # which no watcher may see
                        self._before[part] = tensor.detach(), tensor.clone()
        if self._own_numbers and _draws(func):
            return self._drawn(func, args, kwargs)
        result = func(*args, **kwargs)
        if name_of(func) in _PRODUCTS:
            self.dtypes.add(result.dtype)
        return result

    def _drawn(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
            return func(*args, **kwargs)
        own = (tensor.device for tensor in tensors_among(args))
        device = torch.device(kwargs.get("device") or next(own, "cpu"))
        if device.type not in ("cpu", "cuda", "mps", "xpu"):
            return func(*args, **kwargs)
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(0)
        generator = self._generators[device]
        if _takes_generator(func):
            return func.overloadpacket(*args, **{**kwargs, "generator": generator})
        first = args[0]
        like = {"dtype": kwargs.get("dtype") or first.dtype, "device": device}
        if name_of(func) == "native_dropout":
            kept = torch.rand(first.shape, generator=generator, device=device) >= args[1]
            return (first * kept / (1 - args[1]), kept) if args[2] else func(*args, **kwargs)
        draw = getattr(torch, name_of(func).removesuffix("_like"))
        return draw(*args[1:], first.shape, generator=generator, **like)


@functools.cache
def _is_harmless(operation: Any) -> bool:
    writes = hasattr(operation, "_schema") and operation._schema.is_mutable
    return not (writes or _draws(operation) or name_of(operation) in _PRODUCTS)


@functools.cache
def _draws(operation: Any) -> bool:
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(operation, "tags", ())
    return is_tagged and (_takes_generator(operation) or name_of(operation) in _WITHOUT_GENERATOR)


@functools.cache
def _takes_generator(operation: Any) -> bool:
    family = operation.overloadpacket
    schemas = (getattr(family, name)._schema for name in family.overloads())
    return any(argument.name == "generator" for schema in schemas for argument in schema.arguments)
