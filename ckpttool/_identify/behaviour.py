"""What may change a built model's outputs, besides its weights: its modules and their settings."""

import enum
import functools
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

import torch
from torch import nn

_EVERY_MODULES = frozenset(vars(nn.Module()))
_IDLE_IN_EVAL = re.compile(r"(?i)drop|stochastic_?depth|^Identity$")
_NOT_RUNNING = re.compile(
    r"init|reset|_step$|optimizer|repr|^(get|set|on|from|load|save|fuse|prune)_|weight_decay"
    r"|matcher|loader|^_"
)
_MOST_DEPTH = 4


def is_dropout(name: str, value: Any) -> bool:
    """`drop_rate` is, but not a switch such as `drop_last`, or a count."""
    is_count = isinstance(value, int) and (type(value) is bool or value > 0)
    return "dropout" in name.lower() or (bool(_IDLE_IN_EVAL.search(name)) and not is_count)


def behaviour_of(model: nn.Module, numbers: Sequence[Any]) -> dict[str, str]:
    """A text for each setting, by its place. `numbers` went into the tensors without values."""
    read, found, seen = _names_read(model), {}, set[int]()

    def note(place: str, value: Any, depth: int) -> None:
        if isinstance(value, torch.Tensor):
            found[place] = _tensor_text(value, numbers)
        elif value is None or isinstance(value, bool | int | float | str | enum.Enum | type):
            found[place] = repr(value)
        elif isinstance(value, nn.Module) or depth > _MOST_DEPTH:
            found[place] = type(value).__name__
        elif isinstance(value, list | tuple):
            for at, one in enumerate(value[:256]):
                note(f"{place}.{at}", one, depth + 1)
        elif id(value) not in seen:
            seen.add(id(value))
            found[place] = getattr(value, "__qualname__", type(value).__name__)
            for name, one in _parts(value, read):
                note(f"{place}.{name}", one, depth + 1)

    for path, module in model.named_modules():
        if _IDLE_IN_EVAL.search(type(module).__name__):
            continue
        hooks = len(module._forward_hooks) + len(module._forward_pre_hooks)
        found[path] = f"{type(module).__qualname__} {hooks}"
        unsaved = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
        for name, value in (vars(module) | unsaved).items():
            is_used = name in read or (path and not name.startswith("_"))
            if is_used and name not in _EVERY_MODULES and not is_dropout(name, value):
                note(f"{path}:{name}", value, 0)
    return found


def _tensor_text(tensor: torch.Tensor, numbers: Sequence[Any]) -> str:
    if nn.parameter.is_lazy(tensor) or isinstance(tensor, nn.Parameter):
        return "a weight"
    if tensor.is_meta or tensor.layout != torch.strided:
        return f"{tuple(tensor.shape)} from {hash(tuple(map(repr, numbers)))}"
    data = tensor.detach().reshape(-1).contiguous().view(torch.uint8)
    return f"{tuple(tensor.shape)} {hash(data.numpy().tobytes())}"


def _parts(value: Any, read: frozenset[str]) -> Iterator[tuple[Any, Any]]:
    """What a function closes over; or the fields of a config or a dict that running code names."""
    if isinstance(value, functools.partial):
        yield from (("func", value.func), ("args", value.args), *value.keywords.items())
    elif inspect.isfunction(value):
        yield from (("line", value.__code__.co_firstlineno), ("defaults", value.__defaults__))
        yield from inspect.getclosurevars(value).nonlocals.items()
    elif not inspect.isroutine(value) and not inspect.ismodule(value):
        fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        aliases = getattr(value, "attribute_map", None) or {}
        named = read | {aliases[name] for name in aliases if name in read}
        for name, one in list(fields.items())[:256]:
            if name in named and not is_dropout(name, one) and not name.startswith("_"):
                yield name, one


def _names_read(model: nn.Module) -> frozenset[str]:
    kinds = {type(module) for module in model.modules()}
    helpers = (one for module in model.modules() for one in vars(module).values())
    kinds |= {type(one) for one in helpers if callable(one) and not inspect.isroutine(one)}
    top: type = type(model)
    return _names_reached(top, frozenset(kinds - {type}))


@functools.lru_cache(64)
def _names_reached(top: type, kinds: frozenset[type]) -> frozenset[str]:
    """The names and the strings in all code that the model's own methods may call."""
    methods: dict[str, list[Any]] = {}
    for kind in {base for own in kinds for base in own.__mro__} - {nn.Module, object}:
        for name, one in vars(kind).items():
            methods.setdefault(name, []).append(getattr(one, "fget", getattr(one, "__func__", one)))
    own = [one for one in top.__mro__ if one is top or "forward" in vars(one)]
    public = (name for one in own if one is not nn.Module for name in vars(one))
    names = {"forward", "__call__", *(name for name in public if not _NOT_RUNNING.search(name))}
    pending, done = [one for name in names for one in methods.get(name, ())], set()
    while pending:
        function = pending.pop()
        if not inspect.isfunction(function) or (function := inspect.unwrap(function)) in done:
            continue
        done.add(function)
        for name in _names_in(getattr(function, "__code__", None)):
            helper = function.__globals__.get(name)
            if inspect.isfunction(helper) and not helper.__module__.startswith("torch."):
                pending.append(helper)
            if name not in names and name != "__init__":
                pending += methods.get(name, ())
            names.add(name)
    return frozenset(names)


def _names_in(code: CodeType | None) -> Iterable[str]:
    if code:
        yield from code.co_names
        for one in code.co_consts:
            yield from _names_in(one) if isinstance(one, CodeType) else [one] * isinstance(one, str)
