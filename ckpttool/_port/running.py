"""Running someone's model in eval mode, many times over, so that no run leaves a trace."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.text import listed
from ckpttool._torch.batches import HOST, Forward, copied, default_forward, mapped, needed_by
from ckpttool._torch.precision import full_precision
from ckpttool._torch.restoring import (
    is_plain,
    modes_kept,
    put_back,
    same_values,
    wrappers_bypassed,
)
from ckpttool._torch.usercode.specs import is_out_of_memory

_HOOK_TABLES = frozenset(name for name in vars(nn.Module()) if "hook" in name)

Explain = Callable[[str, Any, BaseException], CheckpointError]  # from a name, a batch and an error


class Runner:
    """A model, and how to call it. Use it inside `prepared`."""

    def __init__(
        self, model: Any, call: Forward | None, name: str, explain: Explain | None = None
    ) -> None:
        """Without `explain`, an exception from the model passes through."""
        if not isinstance(model, nn.Module):
            hint = "build the model, and load its weights with load_into"
            raise bad_argument(f"{name} is a {type(model).__name__}, not an nn.Module", hint)
        self._parameters = dict(model.named_parameters())
        tensors = {**self._parameters, **dict(model.named_buffers())}
        if hollow := [key for key, t in tensors.items() if nn.parameter.is_lazy(t) or t.is_meta]:
            raise CheckpointError(
                f"{name} is lazy or on the meta device, and cannot run: {listed(hollow, 3)}",
                code="meta-model",
                hint="build it on a real device, and run a lazy one once",
            )
        self.model, self.call, self.name = model, call or default_forward, name
        self._explain = explain
        self._state = _State(model)
        self.device = next((tensor.device for tensor in tensors.values()), HOST)

    @property
    def dtypes(self) -> list[torch.dtype]:
        """Those that its parameters compute in, with the first parameter's first."""
        floats = (p for p in self._parameters.values() if p.is_floating_point())
        return list(dict.fromkeys(p.dtype for p in floats if p.element_size() > 1))

    def run(self, batch: Any, watchers: Sequence[AbstractContextManager[Any]] = ()) -> Any:
        """The output. Every run draws the same random numbers, and caches are forgotten."""
        dtypes = self.dtypes

        def cast(tensor: Tensor) -> Tensor:
            is_foreign = tensor.is_floating_point() and dtypes and tensor.dtype not in dtypes
            return tensor.to(dtypes[0]) if is_foreign else tensor

        given = mapped(copied(needed_by(self.call, batch), self.device), cast)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._state.kept())
            stack.enter_context(_seeded(self.device))
            for watcher in watchers:
                stack.enter_context(watcher)
            try:
                return self.call(self.model, given)
            except (Exception, SystemExit) as error:
                if (
                    not self._explain
                    or isinstance(error, CheckpointError)
                    or is_out_of_memory(error)
                ):
                    raise
                raise self._explain(self.name, given, error) from error


@contextlib.contextmanager
def prepared(*runners: Runner) -> Iterator[None]:
    """Eval mode, full precision and no gradients. The models get their modes back afterwards."""
    with contextlib.ExitStack() as stack:
        # In inference mode, torch would show its operations before it has broken them down.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(full_precision())
        # Attention's fused kernels hide the layers inside them.
        fast = torch.backends.mha.get_fastpath_enabled()
        stack.callback(torch.backends.mha.set_fastpath_enabled, fast)
        torch.backends.mha.set_fastpath_enabled(False)
        for runner in runners:
            stack.enter_context(wrappers_bypassed(runner.model))
            if any(module.training for module in runner.model.modules()):
                stack.enter_context(modes_kept(runner.model))
                runner.model.eval()
        for runner in runners:
            runner._state.note()
        yield


@contextlib.contextmanager
def _seeded(device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(0)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(0)
        yield


class _State:
    """What a run may change: buffers, every module's attributes, and its dicts and lists.

    A layer may keep what it computed from its weights, and the search runs it on other weights.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._buffers: list[Tensor] = []
        self._empty: list[Any] = []
        self._filled: list[tuple[Any, list[Any], list[Any]]] = []  # each with its keys and values

    def note(self) -> None:
        """Take the attributes as they are now for those to go back to."""
        modules = list(self._model.modules())
        tables = [vars(module) for module in modules]
        held = [
            value
            for table in tables
            for name, value in table.items()
            if name not in _HOOK_TABLES and isinstance(value, dict | list)
        ]
        self._empty = [one for one in held if not one]
        self._filled = [(one, list(one), list(_values(one))) for one in (*tables, *held) if one]
        own = (b for module in modules for b in module._buffers.values() if b is not None)
        # An embedding with `max_norm` shortens its rows as it looks them up.
        rows: list[Any] = [
            m.weight for m in modules if vars(m).get("max_norm") and "weight" in m._parameters
        ]
        self._buffers = list(filter(is_plain, (*own, *rows)))

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        # A hundred statistics are copied, and compared, much faster as one vector.
        kinds: dict[Any, list[Tensor]] = {}
        for buffer in self._buffers:
            kinds.setdefault(
                (buffer.dtype, buffer.device, buffer.shape[1:], buffer.ndim), []
            ).append(buffer)
        copies = [(own, [b.shape for b in own], _joined(own)) for own in kinds.values()]
        try:
            yield
        finally:
            for container in filter(None, self._empty):
                container.clear()
            for container, keys, own in self._filled:
                if len(container) != len(own) or not all(map(is_, _values(container), own)):
                    container.clear()
                    if isinstance(container, dict):
                        container.update(zip(keys, own, strict=True))
                    else:
                        container += own
            for buffers, shapes, before in copies:
                if [b.shape for b in buffers] != shapes or not same_values(
                    _joined(buffers), before
                ):
                    parts = before.flatten().split([shape.numel() for shape in shapes])
                    old = (part.view(shape) for part, shape in zip(parts, shapes, strict=True))
                    put_back(zip(buffers, old, strict=True))


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors) if tensors[0].ndim else torch.stack(tensors)


def _values(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container
