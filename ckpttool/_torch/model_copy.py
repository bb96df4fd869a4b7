"""Copying a module to the CPU, or to no memory, so that nothing done to the copy reaches it."""

import copy
import functools
from collections.abc import Collection, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from ckpttool._tensor.lazy import extent
from ckpttool._torch.recording import STORAGE_DEVICES, has_plain_storage

SMALL = 16 << 10  # elements. A hollow copy has real values up to this size, for hooks that look.

_HOOK_TABLES = (
    "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks",
    "_forward_pre_hooks", "_forward_hooks",
)  # fmt: skip


def own_tensors(module: nn.Module) -> Iterator[torch.Tensor]:
    """The ordinary tensors of a module and its children, plain attributes included."""
    for part in module.modules():
        for value in (*part._parameters.values(), *part._buffers.values(), *vars(part).values()):
            if isinstance(value, torch.Tensor) and _is_ordinary(value):
                yield value


def _is_ordinary(tensor: torch.Tensor) -> bool:
    return has_plain_storage(tensor) and not tensor.is_quantized


def apart_from(first: nn.Module, model: nn.Module) -> nn.Module:
    """The model, or a copy if its factory hands out one model, or one backbone, each time."""
    used = {*map(id, first.modules()), *map(id, own_tensors(first))}
    is_shared = any(id(part) in used for part in (*model.modules(), *own_tensors(model)))
    return copy_of(model) if is_shared else model


def copy_of(module: nn.Module, *, within: Collection[int] = (), hollow: bool = False) -> nn.Module:
    """A deep copy on the CPU, with its large tensors on the meta device if it is `hollow`.

    `copy.deepcopy` shares functions, so a hook that is a closure would still act on the original.
    Here each function is made anew, and where it names a module or a tensor of the original, or
    one whose id is `within` the model around it, it gets that one's copy.
    """
    known = {*map(id, module.modules()), *map(id, own_tensors(module))}
    memo: dict[int, Any] = {}
    links: list[tuple[Any, Any]] = []  # a setter, and the original of what it is to be given
    pending: list[Any] = [module]
    seen = {id(module)}

    def is_ours(value: Any) -> bool:
        items = value[:64] if type(value) in (list, tuple) else [value]
        owners = (item.__self__ if isinstance(item, MethodType) else item for item in items)
        return any(id(owner) in known or id(owner) in within for owner in owners)

    def look_at(value: Any) -> None:
        if id(value) not in seen:
            seen.add(id(value))
            pending.append(value)

    while pending:
        value = pending.pop()
        if isinstance(value, torch.Tensor):
            if _is_ordinary(value):
                memo[id(value)] = _stand_in(value, hollow)
        elif isinstance(value, FunctionType):
            memo[id(value)], names = _relinked(value, is_ours)
            links += names
            for _, original in names:
                look_at(original)
        else:
            for inner in _inside(value):
                look_at(inner)
    double = copy.deepcopy(module, memo)
    for give, original in links:
        give(copy.deepcopy(original, memo))
    return double


def _inside(value: Any) -> list[Any]:
    """What `value` holds that may be, or lead to, a tensor or a function."""
    if isinstance(value, nn.Module):
        own = (
            item
            for item in vars(value).values()
            if isinstance(item, torch.Tensor) or callable(item)
        )
        tables = ("_parameters", "_buffers", "_modules", *_HOOK_TABLES)
        return [*own, *(item for name in tables for item in getattr(value, name).values())]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if type(value) in (list, tuple):
        return list(value)
    if type(value).__name__ == "_WrappedHook":  # torch's holder of a load hook
        return [value.hook]
    return []


def _relinked(function: FunctionType, is_ours: Any) -> tuple[FunctionType, list[tuple[Any, Any]]]:
    """A twin of the function, and a (setter, original) for each thing of ours that it names."""
    links: list[tuple[Any, Any]] = []
    cells = []
    for cell in function.__closure__ or ():
        try:
            held = cell.cell_contents
        except ValueError:  # a variable that was never set
            cells.append(CellType())
            continue
        cells.append(CellType(held))
        if is_ours(held) or (isinstance(held, FunctionType) and held.__closure__):
            links.append((functools.partial(setattr, cells[-1], "cell_contents"), held))
    scope = function.__globals__
    if names := [name for name in function.__code__.co_names if is_ours(scope.get(name))]:
        scope = dict(scope)
        links += ((functools.partial(scope.__setitem__, name), scope[name]) for name in names)
    twin = FunctionType(
        function.__code__, scope, function.__name__, function.__defaults__, tuple(cells)
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    vars(twin).update(vars(function))
    if is_ours(function.__defaults__):
        links.append((functools.partial(setattr, twin, "__defaults__"), function.__defaults__))
    return twin, links


def _stand_in(tensor: torch.Tensor, hollow: bool) -> torch.Tensor:
    """Copy a tensor with its strides, since an expanded one cannot be loaded into."""
    source = tensor.detach()
    is_expanded = source.device.type in STORAGE_DEVICES and 0 in source.stride() and source.numel()
    if is_expanded:
        source = source.as_strided((extent(source.shape, source.stride()),), (1,))
    if hollow and tensor.numel() > SMALL:
        blank = torch.empty_like(source, device="meta")
    elif source.is_meta:
        blank = torch.ones_like(source, device="cpu")
    else:
        blank = source.to("cpu", copy=True)
    if is_expanded:
        blank = blank.as_strided(tensor.shape, tensor.stride())
    return nn.Parameter(blank, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else blank
