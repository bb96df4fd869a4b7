"""Building a model for its keys and shapes alone: quickly, quietly, and within bounds."""

import contextlib
import ctypes
import io
import logging
import math
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ckpttool._base.notes import ignoring_warnings
from ckpttool._torch.usercode.configs import call_with
from ckpttool._torch.usercode.libraries import offline

# Constructors compute with small tensors, so those are real. Larger ones are on the meta device.
_SMALL = 1024
_META = torch.device("meta")
_FILLED = ("zeros", "ones", "rand", "randn", "full")
_RANGES = ("arange", "linspace", "logspace", "eye", "randperm", "randint", "hann_window")
_RESHAPING = (
    "unsqueeze_", "squeeze_", "transpose_", "t_", "resize_", "resize_as_", "set_", "detach_",
    "requires_grad_", "as_strided_",
)  # fmt: skip
_IN_PLACE = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__")
_MOVING = ("to", "cpu", "cuda", "half", "float", "bfloat16", "double", "type")
_SCALING = ("mul", "div", "add", "sub", "__rmul__", "__radd__", "__rsub__", "clone", "tril", "triu")


class OutOfBounds(BaseException):
    """A build was too large, too slow, or went online. A constructor's `except` lets it pass."""


class Hollowing(TorchFunctionMode):
    """Gives large tensors no memory, and skips initializers, which are slow even without it."""

    def __init__(self, most_tensors: int) -> None:
        super().__init__()
        self._most = most_tensors
        self.tensors = 0  # made so far
        self.numbers: list[Any] = []  # that went into tensors without values

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            return func(*args)
        first = args[0] if args else kwargs.get("tensor")
        if not isinstance(first, Tensor):
            return self._on_no_tensor(func, name, args, kwargs)
        if nn.parameter.is_lazy(first):
            return func(*args, **kwargs)
        is_hollow = first.is_meta
        if (name[-1:] == "_" != name[-2:-1] and name not in _RESHAPING) or name in _IN_PLACE:
            is_weight = isinstance(first, nn.Parameter) or first.numel() > _SMALL
            if is_hollow or is_weight or _has_hollow(args):
                return first
        elif is_hollow and name in _MOVING and (args[1:] or kwargs or name != "type"):
            return first
        elif is_hollow and name in _SCALING and not any(map(torch.is_tensor, args[1:])):
            self.numbers += args[1:]
            return self._hollow(first.shape, first.dtype)
        elif is_hollow and name in ("item", "__float__"):
            return 1.0
        elif name == "__set__" and getattr(args[1], "shape", None) == first.shape:
            return None  # `weight.data = ...`
        return self._together(func, args, kwargs)

    def _on_no_tensor(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name == "empty" or name in _FILLED:
            sizes = args[0] if args and not isinstance(args[0], int) else args or kwargs["size"]
            if name == "empty" or math.prod(sizes) > _SMALL:
                return self._hollow(sizes, kwargs.get("dtype"))
        elif name in _RANGES and math.prod(abs(n) or 1 for n in args if type(n) is int) > _SMALL:
            if (hollow := func(*args, **kwargs | {"device": _META})).numel() > _SMALL:
                self.numbers += args
                return hollow
        elif name == "tensor" and args and isinstance(args[0], list) and not args[0]:
            return self._hollow((0,), None)  # by which transformers asks whether to initialize
        self._count()
        return self._together(
            func, args, kwargs | ({"device": "cpu"} if "device" in kwargs else {})
        )

    def _together(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The operation, on the meta device if any of its tensors is there."""
        if _has_hollow(args):
            self.numbers += (one for one in args if isinstance(one, float))
            args = _emptied(args)
        return func(*args, **kwargs)

    def _hollow(self, sizes: Any, dtype: torch.dtype | None) -> Tensor:
        made = torch.empty(sizes, dtype=dtype, device=_META)
        self._count()
        return made

    def _count(self) -> None:
        self.tensors += 1
        if self.tensors > self._most:
            raise OutOfBounds("it makes too many tensors")


def _has_hollow(values: Any) -> bool:
    if type(values) in (list, tuple):
        return any(map(_has_hollow, values))
    return isinstance(values, Tensor) and values.is_meta


def _emptied(values: Any) -> Any:
    if type(values) in (list, tuple):
        return type(values)(map(_emptied, values))
    return values.to(_META) if isinstance(values, Tensor) and values.ndim else values


@contextlib.contextmanager
def unnoticed() -> Iterator[None]:
    """Hundreds of builds must print nothing, and leave the caller's random numbers alone."""
    level, sink = logging.root.manager.disable, io.StringIO()
    if is_logging := level < logging.CRITICAL:  # a change visits every logger
        logging.disable()
    try:
        with (
            contextlib.redirect_stdout(sink),
            contextlib.redirect_stderr(sink),
            ignoring_warnings(),
            torch.random.fork_rng(devices=[]),
        ):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        if is_logging:
            logging.disable(level)


@contextlib.contextmanager
def without_network() -> Iterator[None]:
    """Another name of a backbone must start no download. What the Hub's cache has is still read."""
    real, thread = socket.getaddrinfo, threading.get_ident()

    def refuse(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            raise OutOfBounds("it would download something")
        return real(*args, **kwargs)

    socket.getaddrinfo = refuse
    try:
        with offline() if "huggingface_hub" in sys.modules else contextlib.nullcontext():
            yield
    finally:
        socket.getaddrinfo = real


def within(seconds: float, work: Callable[[], Any]) -> Any:
    """Do the work, but raise `OutOfBounds` in it once it has taken so long."""
    worker, done = threading.get_ident(), threading.Event()

    def watch() -> None:
        while not done.wait(seconds):
            frames = [one for one, _ in traceback.walk_stack(sys._current_frames()[worker])]
            # An import that is cut off would leave its library broken.
            is_importing = any("importlib" in one.f_code.co_filename for one in frames)
            if not is_importing and not done.is_set():
                error = ctypes.py_object(OutOfBounds)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(worker), error)

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        return work()
    finally:
        done.set()
        watcher.join()  # so that nothing is raised later


def hollow_model(function: Callable[..., Any], arguments: Mapping[str, Any]) -> nn.Module:
    """A model that is known to build."""
    with unnoticed(), without_network(), Hollowing(sys.maxsize):
        model: nn.Module = call_with(function, arguments)
    return model
