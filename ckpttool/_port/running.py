"""Running someone's model in eval mode, many times over, so that no run leaves a trace."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.text import listed
from ckpttool._torch.batches import HOST, Forward, copied, default_forward, mapped, needed_by
from ckpttool._torch.precision import full_precision
from ckpttool._torch.restoring import buffers_kept, restored_afterwards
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
        tensors = dict((*model.named_parameters(), *model.named_buffers()))
        if hollow := [key for key, t in tensors.items() if nn.parameter.is_lazy(t) or t.is_meta]:
            raise CheckpointError(
                f"{name} is lazy or on the meta device, and cannot run: {listed(hollow, 3)}",
                code="meta-model",
                hint="build it on a real device, and run a lazy one once",
            )
        self.model, self.call, self.name = model, call or default_forward, name
        self._explain = explain
        self.device = next((tensor.device for tensor in tensors.values()), HOST)

    @property
    def dtypes(self) -> list[torch.dtype]:
        """Those that its parameters compute in, with the first parameter's first."""
        floats = (p for p in self.model.parameters() if p.is_floating_point())
        return list(dict.fromkeys(p.dtype for p in floats if p.element_size() > 1))

    def run(self, batch: Any, watchers: Sequence[AbstractContextManager[Any]] = ()) -> Any:
        """The output. Every run draws the same random numbers, and caches are forgotten."""
        dtypes = self.dtypes

        def cast(tensor: Tensor) -> Tensor:
            is_foreign = tensor.is_floating_point() and dtypes and tensor.dtype not in dtypes
            return tensor.to(dtypes[0]) if is_foreign else tensor

        given = mapped(copied(needed_by(self.call, batch), self.device), cast)
        with contextlib.ExitStack() as stack:
            stack.enter_context(buffers_kept(self.model))
            stack.enter_context(_caches_forgotten(self.model))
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
            stack.enter_context(restored_afterwards(runner.model))
        for runner in runners:
            runner.model.eval()
        yield


@contextlib.contextmanager
def _seeded(device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(0)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(0)
        yield


@contextlib.contextmanager
def _caches_forgotten(model: nn.Module) -> Iterator[None]:
    """Put every module's attributes back, and what its dicts and lists held.

    A layer may keep what it computed from its weights, and the search runs it on other weights.
    """
    tables = [vars(module) for module in model.modules()]
    held = [
        value
        for table in tables
        for name, value in table.items()
        if isinstance(value, dict | list) and name not in _HOOK_TABLES
    ]
    saved: list[tuple[Any, Any]] = [
        (one, dict(one) if isinstance(one, dict) else list(one)) for one in (*tables, *held)
    ]
    try:
        yield
    finally:
        for container, before in saved:
            if isinstance(before, list):
                container[:] = before
            elif len(container) != len(before) or any(
                container.get(key) is not value for key, value in before.items()
            ):
                container.clear()
                container.update(before)
