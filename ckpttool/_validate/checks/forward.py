"""The forward check: one pass in eval mode, with a sample of each layer's output."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ckpttool._base.errors import CheckpointError
from ckpttool._base.keys import layer_text
from ckpttool._base.options import phrase
from ckpttool._base.text import listed, shape_text
from ckpttool._torch.batches import Forward, copied, tensors_in
from ckpttool._torch.layer_watch import LayerWatch
from ckpttool._torch.recording import bare_name
from ckpttool._torch.restoring import is_plain, restored_afterwards
from ckpttool._torch.usercode.specs import describe, is_out_of_memory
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
    outputs: Sequence[Tensor] = ()  # on the CPU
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
        self.steps.append(Step(name, [sample(tensor) for tensor in tensors if is_plain(tensor)]))
        if not all(map(is_finite, tensors)):
            self.spoiled = name if self.spoiled is None else self.spoiled
        elif self.spoiled is not None and not all(map(is_finite, tensors_in(args))):
            self.spoiled = None  # it was a mask, and this layer used it up


def sample(tensor: Tensor, about: int = _SAMPLED) -> Tensor:
    """Evenly spread elements of the tensor, on the CPU."""
    step = tensor.numel() // about | 1  # odd, so that it does not keep to one column
    return tensor.detach().reshape(-1)[::step].to("cpu", copy=True)


def raise_unless_the_models_fault(error: BaseException) -> None:
    """A malformed batch or a full device stops the run, and is no verdict on the checkpoint."""
    if isinstance(error, CheckpointError) or is_out_of_memory(error):
        raise error


def input_hint(batch: Any) -> str:
    """For a model that raised on this batch."""
    tensors = filter(is_plain, tensors_in(batch))
    given = [f"{bare_name(tensor.dtype)} {shape_text(tensor.shape)}" for tensor in tensors]
    return phrase(
        "the batch held {}; {input_dtype} sets a random input's dtype, {input_shape} may be "
        "repeated with names, as in input_ids=2,16:int64, and {forward} says how to call the model",
        listed(given, 3) or "no tensor",
    )


def trace(model: nn.Module, batch: Any, call: Forward, device: torch.device) -> Trace:
    """Run one batch in eval mode. Give its outputs, or the layer that raised or made a NaN."""
    tracer, generator = _Tracer(model), torch.get_rng_state()
    try:
        with torch.no_grad(), restored_afterwards(model), tracer.watching():
            model.eval()
            outputs = [tensor.cpu() for tensor in tensors_in(call(model, copied(batch, device)))]
    except (Exception, SystemExit) as error:
        raise_unless_the_models_fault(error)
        layer = tracer.current
        where = "the call" if layer is None else layer_text(layer)
        hint = input_hint(batch)
        detail = f"{where} raised {describe(error)}"
        return Trace(check=Check("forward", "failed", detail, layer, hint=hint))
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
    return Trace(
        check=Check("forward", "passed", detail),
        outputs=outputs,
        steps=tracer.steps,
        random=not torch.equal(generator, torch.get_rng_state()),
    )
