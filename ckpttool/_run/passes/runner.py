"""Running someone's model in eval mode, many times over, so that no run leaves a trace."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.keys import join
from ckpttool._base.text import listed
from ckpttool._base.values import bad_value, is_path
from ckpttool._run.inputs.batches import (
    HOST,
    Forward,
    copied,
    default_forward,
    lengths_on_host,
    mapped,
    needed_by,
)
from ckpttool._run.inputs.sharding import reseed
from ckpttool._run.passes.failures import raise_unless_the_models_fault
from ckpttool._run.passes.restoring import (
    Snapshot,
    attention_in_steps,
    full_precision,
    modes_kept,
    wrappers_bypassed,
)
from ckpttool._torch.operations import (
    EagerDispatchMode,
    memory_id,
    name_of,
    tensors_among,
    written_by,
)
from ckpttool._torch.recording import overwrite

# Undoing what a pass writes to the weights, and giving it random numbers of its own.

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution")
_WITHOUT_GENERATOR = ("native_dropout", "rand_like", "randn_like", "randint_like")  # in some torch


class WeightKeeper(EagerDispatchMode):
    """Watches this thread's operations, and copies a weight just before one writes to it."""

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


Explain = Callable[[str, Any, BaseException], CheckpointError]  # from a name, a batch and an error
Watchers = Sequence[AbstractContextManager[Any]]


class Runner:
    """A model, and how to call it. Use it inside `prepared`."""

    def __init__(
        self,
        model: nn.Module,
        call: Forward | None,
        name: str = "the model",
        explain: Explain | None = None,
        *,
        as_in_use: bool = False,
        device: torch.device | None = None,
        seed: int | None = None,
    ) -> None:
        """Without `explain`, an exception from the model passes through.

        To be compared, a model gets its input in its own dtype, and the same random numbers in
        every run. `as_in_use`, it gets the batch as it is, and draws from the global generators.
        In a process of ours, a `seed` sets numpy's and Python's generators before each run.
        """
        if call is not None and not callable(call):
            raise bad_value("forward", call, "a function here")
        self.model, self.call, self.name = model, call or default_forward, name
        self._explain, self._as_in_use, self._seed = explain, as_in_use, seed
        self._snapshot: Snapshot | None = None
        self._parameters = list(model.parameters())
        held = (value for module in model.modules() for value in vars(module).values())
        self._watched = [*self._parameters, *(one for one in held if issubclass(type(one), Tensor))]
        own = (one.device for one in itertools.chain(self._parameters, model.buffers()))
        self.device = device or next(own, HOST)
        self.computed_in: set[torch.dtype] = set()  # in the last run
        self._is_tame: bool | None = None  # whether no pass has written weights or drawn numbers

    @property
    def dtypes(self) -> list[torch.dtype]:
        """The floating dtypes of the model's parameters, in the order of their first use."""
        floats = (p for p in self._parameters if p.is_floating_point())
        return list(dict.fromkeys(p.dtype for p in floats if p.element_size() > 1))

    def run(self, batch: Any, watchers: Watchers = (), *, is_repeat: bool = False) -> Any:
        """The output. What the model writes to its weights, buffers and attributes is undone.

        A `WeightKeeper` takes time. So a model that has not needed it goes without in a pass
        that `is_repeat`, and over a whole data set.
        """
        assert self._snapshot, "the runner is not prepared"
        given = copied(needed_by(self.call, batch), self.device)
        given = given if self._as_in_use else self._in_own_dtype(given)
        is_spared = self._is_tame and (is_repeat or self._as_in_use)
        keeper = None if is_spared else WeightKeeper(self._watched, own_numbers=not self._as_in_use)
        if self._seed is not None:
            reseed(self._seed, "forward")
        torch.clear_autocast_cache()  # type: ignore[attr-defined,unused-ignore]
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._snapshot.kept())
            stack.enter_context(lengths_on_host(self.model, self.device))
            if keeper:
                stack.callback(keeper.put_back)
            for watcher in (*watchers, *filter(None, [keeper])):  # it need not see their own work
                stack.enter_context(watcher)
            try:
                output = self.call(self.model, given)
            except (Exception, SystemExit) as error:
                if not self._explain:
                    raise
                raise_unless_the_models_fault(error)
                raise self._explain(self.name, given, error) from error
        if keeper:
            self.computed_in = keeper.dtypes
            self._is_tame = self._is_tame is not False and not keeper.was_needed
        return output

    def _in_own_dtype(self, batch: Any) -> Any:
        dtypes = self.dtypes

        def cast(tensor: Tensor) -> Tensor:
            is_foreign = tensor.is_floating_point() and dtypes and tensor.dtype not in dtypes
            return tensor.to(dtypes[0]) if is_foreign else tensor

        return mapped(batch, cast)


def runnable(model: Any, name: str) -> nn.Module:
    """The model, if it has all of its values."""
    if not isinstance(model, nn.Module):
        hint = "build the model, and load its weights with load_into"
        if is_path(model) and str(model).endswith(".onnx"):
            hint = "on the command line, `compare` and `port` run an ONNX file"
        raise bad_argument(f"{name} is a {type(model).__name__}, not an nn.Module", hint)
    hollow = [
        join(path, name)
        for path, module in model.named_modules()
        for name, one in (*module._parameters.items(), *module._buffers.items())
        if one is not None and (nn.parameter.is_lazy(one) or one.is_meta)
    ]
    if hollow:
        raise CheckpointError(
            f"{name} is lazy or on the meta device, and cannot run: {listed(hollow, 3)}",
            code="meta-model",
            hint="build it on a real device, and run a lazy one once",
        )
    return model


@contextlib.contextmanager
def prepared(*runners: Runner, is_exact: bool = True) -> Iterator[None]:
    """Eval mode and no gradients; if `is_exact`, no shortcuts. All is put back afterwards."""
    with contextlib.ExitStack() as stack:
        # In inference mode, torch would show its operations before it has broken them down.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        if is_exact:
            stack.enter_context(full_precision())
            stack.enter_context(attention_in_steps)
        for runner in runners:
            stack.enter_context(wrappers_bypassed(runner.model))
            if any(module.training for module in runner.model.modules()):
                stack.enter_context(modes_kept(runner.model))
                runner.model.eval()
        for runner in runners:
            stack.callback(setattr, runner, "_snapshot", runner._snapshot)
            runner._snapshot = Snapshot(runner.model)
        yield
