"""The forward check: one pass in eval mode, with a sample of each layer's output."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ckpttool._base.keys import layer_text
from ckpttool._base.text import listed, shape_text
from ckpttool._run.inputs.batches import tensors_in
from ckpttool._run.passes.failures import input_hint, raise_unless_the_models_fault
from ckpttool._run.passes.layer_watch import LayerWatch
from ckpttool._run.passes.runner import Runner, prepared
from ckpttool._run.verdict.judging import Side
from ckpttool._run.verdict.outputs import Outputs, outputs_of
from ckpttool._torch.usercode.specs import describe
from ckpttool._torch.values import is_plain
from ckpttool._validate.checks.finite import is_finite
from ckpttool._validate.results import Check

_SAMPLED = 1024  # elements kept of each layer's output


class Step(NamedTuple):
    layer: str
    sample: Sequence[Tensor]


@dataclass(frozen=True, slots=True, kw_only=True)
class Trace:
    """One forward pass in eval mode."""

    check: Check
    outputs: Outputs = field(default_factory=dict)  # on the CPU
    dtype: torch.dtype = torch.float32  # in which it ran
    steps: Sequence[Step] = ()  # in the order in which the layers returned
    random: bool = False  # whether it drew from the CPU's generator
    overflowed: bool = False  # it ran, but gave NaN or infinity


class _Tracer(LayerWatch):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.steps: list[Step] = []
        self.spoiled: str | None = None  # where the values that are not finite began

    def left(self, name: str, args: Any, output: Any) -> None:
        tensors = list(tensors_in(output))
        self.steps.append(Step(name, [_sample(tensor) for tensor in tensors if is_plain(tensor)]))
        if not all(map(is_finite, tensors)):
            self.spoiled = name if self.spoiled is None else self.spoiled
        elif self.spoiled is not None and not all(map(is_finite, tensors_in(args))):
            self.spoiled = None  # it was a mask, and this layer used it up


def _sample(tensor: Tensor) -> Tensor:
    """Evenly spread elements of the tensor, on the CPU."""
    step = tensor.numel() // _SAMPLED | 1  # odd, so that it does not keep to one column
    return tensor.detach().reshape(-1)[::step].to("cpu", copy=True)


def trace(runner: Runner, batch: Any) -> Trace:
    """Run one batch in eval mode. Give its outputs, or the layer that raised or made a NaN."""
    tracer, generator = _Tracer(runner.model), torch.get_rng_state()
    try:
        with prepared(runner, is_exact=False):
            output = runner.run(batch, [tracer.watching()])
    except (Exception, SystemExit) as error:
        raise_unless_the_models_fault(error)
        layer = tracer.current
        where = "the call" if layer is None else layer_text(layer)
        hint = input_hint(batch)
        detail = f"{where} raised {describe(error)}"
        return Trace(check=Check("forward", "failed", detail, layer, hint=hint))
    outputs = list(tensors_in(output))
    if not all(map(is_finite, outputs)):
        detail = f"NaN or infinity in the output, first from {layer_text(tracer.spoiled or '')}"
        hint = "look at that layer's weights, and at the range of its input"
        if not all(map(is_finite, tensors_in(batch))):
            hint = "the input itself holds NaN or infinity"
        return Trace(
            check=Check("forward", "failed", detail, tracer.spoiled, hint=hint), overflowed=True
        )
    shapes = [shape_text(None if tensor.is_nested else tensor.shape) for tensor in outputs]
    detail = f"finite output {listed(shapes, 3)}" if outputs else "ran, and returned no tensor"
    side = Side.just_run(runner, {name: one.cpu() for name, one in outputs_of(output).items()})
    return Trace(
        check=Check("forward", "passed", detail),
        outputs=side.outputs,
        dtype=side.dtype,
        steps=tracer.steps,
        random=not torch.equal(generator, torch.get_rng_state()),
    )
