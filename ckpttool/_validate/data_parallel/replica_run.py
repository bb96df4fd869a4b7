"""One call of one `nn.DataParallel` replica, under the simulation."""

import contextlib
import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.module import register_module_buffer_registration_hook

from ckpttool._base.keys import join
from ckpttool._base.notes import ignoring_warnings
from ckpttool._run.inputs.batches import HOST, copied, tensors_in
from ckpttool._run.inputs.sharding import reseed
from ckpttool._run.passes.failures import raise_unless_the_models_fault
from ckpttool._run.passes.layer_watch import LayerWatch
from ckpttool._run.passes.restoring import buffers_kept, wrappers_bypassed
from ckpttool._torch.recording import is_plain, same_values
from ckpttool._torch.usercode.specs import current_line, forward_line, one_line, raising_line
from ckpttool._validate.data_parallel.simulation import (
    Inheritance,
    Key,
    Places,
    PretendDevice,
    Simulation,
    storage_key,
)
from ckpttool._validate.results import Hazard


def _replica(model: nn.Module) -> nn.Module:
    """What torch's own `replicate` makes, with a clone standing in for the broadcast."""

    def clone(tensors: Sequence[Tensor], devices: Any, detach: bool = False) -> list[list[Tensor]]:
        return [[(tensor.detach() if detach else tensor).clone() for tensor in tensors]]

    # The package's attribute of this name is the function.
    module: Any = importlib.import_module("torch.nn.parallel.replicate")
    broadcast, module._broadcast_coalesced_reshape = module._broadcast_coalesced_reshape, clone
    try:
        return module.replicate(model, [0], detach=not model.training)[0]  # type: ignore[no-any-return]
    finally:
        module._broadcast_coalesced_reshape = broadcast


class ReplicaRun:
    """Calls a replica with `inputs`, its args and kwargs, and in training mode runs backward."""

    def __init__(
        self, model: nn.Module, inputs: Any, places: Places, seed: int, *, replicated: bool = True
    ) -> None:
        self.hazards: list[Hazard] = []
        self.error: BaseException | None = None
        self.updated: dict[str, tuple[Tensor, str | None]] = {}  # key -> value and source line
        self._model = model
        self._watch = LayerWatch(model)
        self._places = places
        places.next_replica()
        self._simulation = Simulation(self._places, _names(model), self._report, current_line)
        self._rebound_at: dict[tuple[int, str], str | None] = {}
        self._backward = False
        reseed(seed, "probe")  # the same for both, so that only their data can set them apart
        try:
            # Warnings would be about devices that don't exist.
            with torch.set_grad_enabled(model.training), ignoring_warnings(), buffers_kept(model):
                self._run(_replica(model) if replicated else model, copied(inputs, HOST))
        except (Exception, SystemExit) as error:
            raise_unless_the_models_fault(error)
            self.error = error
        model.zero_grad()

    def raised(self, error: BaseException) -> Hazard:
        return Hazard(
            code="replica-raises",
            module=self._watch.current or "",
            source=raising_line(error),
            evidence=f"runs alone, but as a replica raises {one_line(error)}",
        )

    def _run(self, replica: nn.Module, inputs: Any) -> None:
        places = self._places
        given = {name: dict(module._buffers) for name, module in replica.named_modules()}
        places.put([*self._model.parameters(), *self._model.buffers()], PretendDevice.ELSEWHERE)
        for module in replica.modules():
            weights = getattr(module, "_former_parameters", module._parameters)
            places.put(
                [*dict(weights).values(), *dict(module._buffers).values()], PretendDevice.REPLICA
            )
        places.put(inputs, PretendDevice.REPLICA)
        self._watch = LayerWatch(replica)
        with contextlib.ExitStack() as stack:
            stack.enter_context(wrappers_bypassed(replica))
            stack.enter_context(self._watch.watching())
            stack.enter_context(register_module_buffer_registration_hook(self._on_assignment))
            stack.enter_context(Inheritance(places))
            with self._simulation:
                output = replica(*inputs[0], **inputs[1])
            self._review_output(output)
            self._run_backward([t for t in tensors_in(output) if t.requires_grad and is_plain(t)])
        for name, module in replica.named_modules():
            self._review_buffers(name, module, given.get(name, {}))

    def _run_backward(self, outputs: list[Tensor]) -> None:
        if not outputs:
            return
        self._backward = True
        gradients = tuple(torch.randn_like(output) for output in outputs)
        # The public entry points would run with the simulation switched off.
        with self._simulation:
            torch.autograd.Variable._execution_engine.run_backward(
                tuple(outputs), gradients, False, False, (), True, True
            )

    def _review_output(self, output: Any) -> None:
        source = forward_line(self._model)
        for tensor in tensors_in(output):
            if self._places.of(tensor) is PretendDevice.HOST:
                code, evidence = "host-tensor", "returns a CPU tensor, which cannot be gathered"
            elif tensor.ndim == 0:
                code, evidence = "scalar-output", "returns a tensor with no dimensions"
            else:
                continue
            self.hazards.append(Hazard(code=code, module="", source=source, evidence=evidence))

    def _report(self, code: str, evidence: str) -> None:
        if self._backward:
            evidence += " during backward"
        module = self._watch.current or ""
        self.hazards.append(
            Hazard(code=code, module=module, source=current_line(), evidence=evidence)
        )

    def _on_assignment(self, module: nn.Module, name: str, buffer: Tensor) -> None:
        self._rebound_at[id(module), name] = current_line()

    def _review_buffers(self, path: str, module: nn.Module, given: dict[str, Any]) -> None:
        originals = dict(self._model.get_submodule(path)._buffers) if given else {}
        for name, now in dict(module._buffers).items():
            old = originals.get(name)
            if now is None or not is_plain(now) or (old is not None and same_values(now, old)):
                continue
            key = storage_key(now)
            if id(now) == id(given.get(name)):
                if not isinstance(module, _NormBase) and key not in self._simulation.normalizers:
                    line = self._simulation.written_at.get(key)
                    self.updated[join(path, name)] = now.detach(), line
            elif name not in module._non_persistent_buffers_set or (
                old is not None and old.shape == now.shape  # else a cache, which is rebuilt
            ):
                source = self._rebound_at.get((id(module), name))
                evidence = f"assigns a new tensor to its buffer {name}"
                self.hazards.append(
                    Hazard(code="buffer-rebound", module=path, source=source, evidence=evidence)
                )


def _names(model: nn.Module) -> dict[Key, str]:
    attributes = [
        (join(path, name), value)
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor)
    ]
    named = [*attributes, *model.named_buffers(), *model.named_parameters()]
    return {storage_key(tensor): name for name, tensor in named}
