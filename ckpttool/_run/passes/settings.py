"""Torch's settings for the whole process, which are changed while a model runs."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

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
    with _put_back(_PRODUCTS):
        older = _older(torch.get_float32_matmul_precision, _PRODUCTS)
        try:
            torch.set_float32_matmul_precision("highest")
            _set(_PRODUCTS, "ieee")
            yield
        finally:
            torch.set_float32_matmul_precision(older)


@_Shared
def _exact_cudnn() -> Iterator[None]:
    with _put_back(_CUDNN):
        older = _older(lambda: torch.backends.cudnn.allow_tf32, _CUDNN)
        try:
            torch.backends.cudnn.allow_tf32 = False
            _set(_CUDNN, "ieee")
            yield
        finally:
            torch.backends.cudnn.allow_tf32 = older


@contextlib.contextmanager
def _put_back(settings: Sequence[_Setting]) -> Iterator[None]:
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
    """One of torch's older settings, which can be read only while the newer ones agree with it."""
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
