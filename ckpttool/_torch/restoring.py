"""Running someone's model and handing it back as it was."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from ckpttool._conventions.wrappers import COMPILED
from ckpttool._torch.recording import STORAGE_DEVICES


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


@contextlib.contextmanager
def buffers_kept(model: nn.Module) -> Iterator[None]:
    tables = [(module, dict(module._buffers)) for module in model.modules()]
    values = [(buffer, buffer.detach().clone()) for buffer in model.buffers() if is_plain(buffer)]
    try:
        yield
    finally:
        for module, table in tables:
            for name, buffer in table.items():
                # A cache that grew stays, since plain attributes may describe its new size.
                if name not in module._non_persistent_buffers_set or _alike(module, name, buffer):
                    module._buffers[name] = buffer
        put_back(values)


def put_back(values: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Give each buffer the values of its earlier copy."""
    for buffer, value in values:
        if buffer.shape != value.shape or buffer.dtype != value.dtype:
            buffer.data = value
        elif not same_values(buffer, value):
            overwrite(buffer, value)


def overwrite(buffer: Tensor, value: Tensor) -> None:
    """Write a buffer's values, also one that was made in inference mode."""
    is_special = buffer.is_inference() or buffer.requires_grad
    (buffer.data if is_special or buffer.device.type in STORAGE_DEVICES else buffer).copy_(value)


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


def is_plain(tensor: Tensor) -> bool:
    """Whether it has ordinary elements in an ordinary storage."""
    if nn.parameter.is_lazy(tensor):
        return False
    special = tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return tensor.layout == torch.strided and not special


def same_values(a: Tensor, b: Tensor) -> bool:
    """Equality under which NaN equals itself."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.is_floating_point() and a.element_size() == 1:  # float8 has few kernels
        return torch.equal(a.view(torch.uint8), b.view(torch.uint8))
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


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
