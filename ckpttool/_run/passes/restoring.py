"""Running someone's model and handing it back as it was."""

import contextlib
from collections.abc import Iterable, Iterator
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parallel import DataParallel, DistributedDataParallel

from ckpttool._conventions.wrappers import COMPILED
from ckpttool._torch.recording import STORAGE_DEVICES, has_plain_storage
from ckpttool._torch.values import is_plain, overwrite, same_values

_HOOK_TABLES = frozenset(name for name in vars(nn.Module()) if "hook" in name)
_CONTAINERS = (dict, list)


@contextlib.contextmanager
def restored_afterwards(model: nn.Module) -> Iterator[None]:
    """Let the model run on one device with no communication, then restore modes and buffers."""
    with modes_kept(model), buffers_kept(model), wrappers_bypassed(model):
        yield


def train_alone(model: nn.Module) -> None:
    """Training mode, but for SyncBatchNorm, which would wait for other ranks."""
    model.train()
    for module in model.modules():
        if isinstance(module, nn.SyncBatchNorm):
            module.training = False


@contextlib.contextmanager
def modes_kept(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    trainable = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        yield
    finally:
        # An overridden train() may do more than set flags: LoRA layers merge weights in it.
        model.train(modes[0][1])
        for module, training in modes:
            if module.training != training:
                module.train(training)
                module.training = training
        for parameter, wanted in trainable:
            if parameter.requires_grad != wanted:
                parameter.requires_grad = wanted


def buffers_kept(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """For a model in training code, whose other state may be FSDP's or DDP's."""
    return Snapshot(model, only_buffers=True).kept()


class Snapshot:
    """What a pass may change: buffers, every module's attributes, dicts, lists and generators.

    A layer may keep what it computed from its weights, and the next pass may have other weights.
    What is written into a parameter is left to a `Guard`, which needs no copy of the model.
    """

    def __init__(self, model: nn.Module, *, only_buffers: bool = False) -> None:
        # A lazy layer must stay what its first pass makes it.
        modules = [one for one in model.modules() if not isinstance(one, LazyModuleMixin)]
        tables = [] if only_buffers else [vars(module) for module in modules]
        own = [value for table in tables for value in map(table.get, table.keys() - _HOOK_TABLES)]
        held = [value for value in own if isinstance(value, _CONTAINERS)]
        self._generators = [(one, one.get_state()) for one in own if type(one) is torch.Generator]
        self._empty = [one for one in held if not one]
        self._filled = [(one, list(one), list(_values(one))) for one in (*tables, *held) if one]
        self._buffer_tables = [(one, dict(one._buffers)) for one in modules if only_buffers]
        self._buffers = [buffer for buffer in model.buffers() if is_plain(buffer)]
        weights = () if only_buffers else model.parameters()
        self._parameters = [one for one in weights if _has_memory(one)]

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        # A hundred statistics are copied, and compared, much faster as one vector.
        kinds: dict[Any, list[Tensor]] = {}
        for buffer in self._buffers:
            kind = buffer.dtype, buffer.device, buffer.shape[1:], buffer.ndim, type(buffer)
            kinds.setdefault(kind, []).append(buffer)
        copies = [(own, [b.shape for b in own], _joined(own)) for own in kinds.values()]
        memories = [parameter.data for parameter in self._parameters]
        try:
            yield
        finally:
            self._put_back_tables()
            for parameter, memory in zip(self._parameters, memories, strict=True):
                if parameter.data_ptr() != memory.data_ptr() or parameter.shape != memory.shape:
                    parameter.data = memory
            for buffers, shapes, before in copies:
                _put_back(buffers, shapes, before)

    def _put_back_tables(self) -> None:
        for generator, state in self._generators:
            generator.set_state(state)
        for container in filter(None, self._empty):
            container.clear()
        for container, keys, own in self._filled:
            if len(container) != len(own) or not all(map(is_, _values(container), own)):
                container.clear()
                if isinstance(container, dict):
                    container.update(zip(keys, own, strict=True))
                else:
                    container += own
        for module, table in self._buffer_tables:
            for name, buffer in table.items():
                # A cache that grew stays, since plain attributes may describe its new size.
                if name not in module._non_persistent_buffers_set or _alike(module, name, buffer):
                    module._buffers[name] = buffer


def _has_memory(tensor: Tensor) -> bool:
    return has_plain_storage(tensor) and tensor.device.type in STORAGE_DEVICES


def _joined(tensors: list[Tensor]) -> Tensor:
    return (torch.cat(tensors) if tensors[0].ndim else torch.stack(tensors)).detach()


def _values(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def _put_back(buffers: list[Tensor], shapes: list[torch.Size], before: Tensor) -> None:
    """Give each buffer its part of the values that were joined."""
    if [buffer.shape for buffer in buffers] == shapes and same_values(_joined(buffers), before):
        return
    parts = before.flatten().split([shape.numel() for shape in shapes])
    for buffer, part, shape in zip(buffers, parts, shapes, strict=True):
        old = part.view(shape)
        if buffer.shape != shape or buffer.dtype != old.dtype:
            buffer.data = old.clone()
        elif not same_values(buffer.cpu(), old.cpu()):
            overwrite(buffer, old)


@contextlib.contextmanager
def attributes_kept(module: nn.Module) -> Iterator[None]:
    """Put the module's own plain attributes back afterwards."""
    attributes = dict(vars(module))
    try:
        yield
    finally:
        vars(module).update(attributes)
        for name in vars(module).keys() - attributes.keys():
            del vars(module)[name]


def _alike(module: nn.Module, name: str, old: Tensor | None) -> bool:
    new = module._buffers.get(name)
    return old is not None and new is not None and old.shape == new.shape


@contextlib.contextmanager
def wrappers_bypassed(model: nn.Module) -> Iterator[None]:
    """Make each parallel or compiled wrapper simply call the module inside it.

    DDP's forward broadcasts buffers, so it blocks on uneven shards. DataParallel runs copies of
    the layers, and compiled code hides their calls.
    """
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            if isinstance(module, DataParallel | DistributedDataParallel):
                undo.enter_context(_shadowed(module, "forward", module.module))
            elif COMPILED in module._modules:
                undo.enter_context(_shadowed(module, "forward", module._modules[COMPILED]))
            if vars(module).get("_compiled_call_impl") is not None:
                undo.enter_context(_shadowed(module, "_compiled_call_impl", None))
        yield


@contextlib.contextmanager
def _shadowed(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    attributes = vars(module)  # setattr would register a module as a child
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
