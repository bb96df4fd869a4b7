"""The forward check, and the comparison of a GPU's results with the CPU's."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ckpttool._core.errors import CheckpointError
from ckpttool._core.text import listed, shape_text
from ckpttool._torch.records import bare_name
from ckpttool._torch.usercode import describe
from ckpttool._validate.batches import Forward, copied, tensors_in
from ckpttool._validate.borrowing import borrowed, is_plain
from ckpttool._validate.layers import LayerWatch
from ckpttool._validate.results import Check, layer_text
from ckpttool._validate.values import is_finite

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
    step = tensor.numel() // _SAMPLED | 1  # odd, so that it does not keep to one column
    return tensor.detach().reshape(-1)[::step].to("cpu", copy=True)


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU allocator, and CUDA outside torch's allocator, raise a plain RuntimeError.
    signs = ("DefaultCPUAllocator", "CUDA error: out of memory")
    return isinstance(error, MemoryError | torch.cuda.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


def raise_unless_the_models_fault(error: BaseException) -> None:
    """A malformed batch or a full device stops the run, and is no verdict on the checkpoint."""
    if isinstance(error, CheckpointError) or is_out_of_memory(error):
        raise error


def trace(model: nn.Module, batch: Any, call: Forward, device: torch.device) -> Trace:
    tracer, generator = _Tracer(model), torch.get_rng_state()
    try:
        with torch.no_grad(), borrowed(model), tracer.watching():
            model.eval()
            outputs = [tensor.cpu() for tensor in tensors_in(call(model, copied(batch, device)))]
    except (Exception, SystemExit) as error:
        raise_unless_the_models_fault(error)
        layer = tracer.current
        where = "the call" if layer is None else layer_text(layer)
        given = [
            f"{bare_name(tensor.dtype)} {shape_text(tensor.shape)}"
            for tensor in tensors_in(batch)
            if is_plain(tensor)
        ]
        hint = (
            f"the batch held {listed(given, 3) or 'no tensor'}; --input-dtype sets a random "
            "input's dtype, and --forward how to call the model"
        )
        detail = f"{where} raised {describe(error)}"
        return Trace(check=Check("forward", "failed", detail, layer, hint=hint))
    if not all(map(is_finite, outputs)):
        detail = f"NaN or infinity in the output, first from {layer_text(tracer.spoiled or '')}"
        hint = "look at that layer's weights, and at the range of its input"
        if not all(map(is_finite, tensors_in(batch))):
            hint = "the input itself holds NaN or infinity"
        return Trace(check=Check("forward", "failed", detail, tracer.spoiled, hint=hint))
    shapes = [shape_text(None if tensor.is_nested else tensor.shape) for tensor in outputs]
    detail = f"finite output {listed(shapes, 3)}" if outputs else "ran, and returned no tensor"
    return Trace(
        check=Check("forward", "passed", detail),
        outputs=outputs,
        steps=tracer.steps,
        random=not torch.equal(generator, torch.get_rng_state()),
    )


def check_agreement(reference: Trace, found: Trace) -> Check:
    """Compare a GPU's pass with the CPU's pass over the same batch."""
    if found.check.status != "passed":
        return Check("agreement", "skipped", "the forward pass failed")
    if reference.check.status != "passed":
        return Check("agreement", "skipped", f"on the CPU, {reference.check.detail}")
    if reference.random:
        detail = "the model draws random numbers in eval mode, and devices draw different ones"
        return Check("agreement", "skipped", detail)
    if not any(map(is_plain, reference.outputs)):
        return Check("agreement", "skipped", "the model returned no tensor to compare")
    # The output can be no more precise than the coarsest layer, as under autocast.
    seen = [*found.outputs, *(tensor for step in found.steps for tensor in step.sample)]
    halved = any(tensor.is_floating_point() and tensor.element_size() < 4 for tensor in seen)
    tolerance = 5e-2 if halved else 1e-3
    gap = _gap(reference.outputs, found.outputs)
    if gap <= tolerance:
        return Check("agreement", "passed", f"within {gap:.1e} of the CPU's output")
    layer = next(
        (
            ours.layer
            for ours, theirs in zip(reference.steps, found.steps, strict=False)
            if ours.layer != theirs.layer or _gap(ours.sample, theirs.sample) > tolerance
        ),
        "",
    )
    detail = f"differs from the CPU by {gap:.1e} (limit {tolerance:.0e}), from {layer_text(layer)}"
    hint = "look there for a branch on the device, a custom kernel, or ties in a sort"
    return Check("agreement", "failed", detail, layer, hint=hint)


def _gap(reference: Sequence[Tensor], found: Sequence[Tensor]) -> float:
    """The largest difference, as a share of the largest value in its tensor."""
    if len(reference) != len(found):
        return math.inf
    worst = 0.0
    for ours, theirs in zip(reference, found, strict=True):
        if not is_plain(ours) or not is_plain(theirs):
            continue
        if ours.shape != theirs.shape:
            return math.inf
        wide = torch.complex128 if ours.is_complex() else torch.float64
        ours, theirs = (tensor.to(wide).nan_to_num(0, 0, 0) for tensor in (ours, theirs))
        if not torch.equal(ours, theirs):
            scale = max(float(ours.abs().max()), float(theirs.abs().max()))
            worst = max(worst, float((ours - theirs).abs().max()) / scale)
    return worst


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """TF32 keeps ten bits of mantissa, which would hide real differences from the CPU."""
    backends: Any = torch.backends
    owners, name, off = [backends.cuda.matmul, backends.cudnn], "allow_tf32", False
    try:
        before = [getattr(owner, name) for owner in owners]
        value: object = off
    except RuntimeError:  # the user's code chose torch's newer settings, and the two don't mix
        owners = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
        name, value = "fp32_precision", "ieee"
        before = [getattr(owner, name) for owner in owners]
    try:
        for owner in owners:
            setattr(owner, name, value)
        yield
    finally:
        for owner, old in zip(owners, before, strict=True):
            setattr(owner, name, old)
