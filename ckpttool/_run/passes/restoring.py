"""Handing back the model, and torch's settings, as they were before a run."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parallel import DataParallel, DistributedDataParallel

from ckpttool._conventions.names import COMPILED
from ckpttool._torch.recording import (
    STORAGE_DEVICES,
    has_plain_storage,
    is_plain,
    overwrite,
    same_values,
)

# Torch's settings for the whole process, which are changed while a model runs.

_Setting = tuple[str, str]  # a backend, and an operation
_CORE: Any = torch._C
# Since torch 2.9 each operation has a precision, or takes its backend's, or that of all backends.
_HAS_EACH = hasattr(_CORE, "_get_fp32_precision_getter")
_PARENTS = [("generic", "all"), ("cuda", "all"), ("mkldnn", "all")] * _HAS_EACH
_PRODUCTS = [("cuda", "matmul"), *(("mkldnn", op) for op in ("matmul", "conv", "rnn"))] * _HAS_EACH
_CUDNN = [("cuda", "conv"), ("cuda", "rnn")] * _HAS_EACH


class _Shared:
    """A change that the first thread to come makes, and the last to leave undoes."""

    _lock = threading.Lock()

    def __init__(self, change: Callable[[], Iterator[None]]) -> None:
        self._change, self._users = contextlib.contextmanager(change), 0
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo.enter_context(self._change())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Compute without TF32 on GPUs, or bfloat16 on CPUs, which would hide real differences.

    cuDNN's first setting cannot be given back, so it is left alone unless CUDA is in use.
    """
    with _exact_products, _exact_cudnn if torch.cuda.is_initialized() else contextlib.nullcontext():
        yield


@_Shared
def _exact_products() -> Iterator[None]:
    with _precisions_kept(_PRODUCTS):
        older = _older(torch.get_float32_matmul_precision, _PRODUCTS)
        try:
            torch.set_float32_matmul_precision("highest")
            _set(_PRODUCTS, "ieee")
            yield
        finally:
            torch.set_float32_matmul_precision(older)


@_Shared
def _exact_cudnn() -> Iterator[None]:
    with _precisions_kept(_CUDNN):
        older = _older(lambda: torch.backends.cudnn.allow_tf32, _CUDNN)
        try:
            torch.backends.cudnn.allow_tf32 = False
            _set(_CUDNN, "ieee")
            yield
        finally:
            torch.backends.cudnn.allow_tf32 = older


@contextlib.contextmanager
def _precisions_kept(settings: Sequence[_Setting]) -> Iterator[None]:
    """Torch tells only the value in force, so an own one shows once the parents have none."""
    read: Any = getattr(_CORE, "_get_fp32_precision_getter", None)
    in_force = [read(*setting) for setting in settings]
    with contextlib.ExitStack() as parents:
        for parent in _PARENTS:
            parents.callback(_set, [parent], read(*parent))
            _set([parent], "none")
        own = [read(*setting) for setting in settings]
    try:
        yield
    finally:
        for setting, value, shown in zip(settings, own, in_force, strict=True):
            _set([setting], value if value == shown else "none")


def _set(settings: Sequence[_Setting], value: str) -> None:
    for setting in settings:
        _CORE._set_fp32_precision_setter(*setting, value)


def _older(read: Callable[[], Any], settings: Sequence[_Setting]) -> Any:
    """Read one of torch's older settings, which works only while the newer ones agree with it."""
    for cuda, cpu in (("ieee", "ieee"), ("tf32", "tf32"), ("tf32", "bf16")):
        for setting in settings:
            _set([setting], cuda if setting[0] == "cuda" else cpu)
        with contextlib.suppress(RuntimeError):
            return read()
    raise AssertionError("no setting of the operations agrees with the older one")


@_Shared
def attention_in_steps() -> Iterator[None]:
    """Attention's fused kernels hide the layers inside them."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


@_Shared
def recurrence_in_steps() -> Iterator[None]:
    """cuDNN and oneDNN run a whole RNN as one operation, which hides how it uses its weights."""
    with contextlib.ExitStack() as undo:
        for backend in (torch.backends.cudnn, torch.backends.mkldnn):
            undo.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False  # type: ignore[attr-defined]
        yield


# Running someone's model and handing it back as it was.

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
    """Restore only the buffers afterwards, since the model's other state may be FSDP's or DDP's."""
    return Snapshot(model, only_buffers=True).kept()


class Snapshot:
    """What a pass may change: buffers, every module's attributes, dicts, lists and generators.

    A layer may keep what it computed from its weights, and the next pass may have other weights.
    What is written into a parameter is left to a `WeightKeeper`, which needs no copy of the model.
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
