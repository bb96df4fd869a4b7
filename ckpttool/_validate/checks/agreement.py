"""The agreement check: each GPU's output against the CPU's, which one worker computes for all."""

import dataclasses
import math
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ckpttool._base.keys import layer_text
from ckpttool._torch.batches import HOST, Forward, copied, mapped, needed_by, tensors_in
from ckpttool._torch.precision import full_precision
from ckpttool._torch.restoring import is_plain
from ckpttool._torch.usercode.specs import describe
from ckpttool._validate.checks.forward import Trace, sample, trace
from ckpttool._validate.results import Check

SAMPLES = 2  # of the first batch
_COMPARED = 1 << 18  # elements of each output


class Reference(NamedTuple):
    """A few samples, and what the CPU makes of them."""

    batch: Any
    trace: Trace


def reference_of(model: nn.Module, batch: Any, call: Forward) -> Reference | Check:
    """Run a model that is the CPU's alone. The result is a skipped check if that cannot be done.

    It runs in float32 where it can, since a CPU takes minutes over 16-bit convolutions.
    """
    whole = copied(needed_by(call, batch), HOST)
    batches = [few, whole] if (few := _first_samples(whole)) is not None else [whole]
    narrow = [(t, t.dtype) for t in (*model.parameters(), *model.buffers()) if _is_16_bit(t)]
    for is_widened in (True, False) if narrow else (False,):
        for tensor, dtype in narrow:
            tensor.data = tensor.data.to(torch.float32 if is_widened else dtype)
        for given in batches:
            with full_precision():
                found = trace(model, mapped(given, _widened) if is_widened else given, call, HOST)
            if found.check.status == "passed":
                return _shareable(Reference(given, _thinned(found)))
    return _skipped(f"on the CPU, {found.check.detail}")


def check_against(
    reference: Reference | Check, model: nn.Module, call: Forward, device: torch.device
) -> Check:
    if isinstance(reference, Check):
        return reference
    with full_precision():
        found = trace(model, reference.batch, call, device)
    return check_agreement(reference.trace, _thinned(found))


def _first_samples(batch: Any) -> Any:
    """The batch cut short; None if it is short already, or its tensors differ in length."""
    lengths = {len(tensor) for tensor in tensors_in(batch) if is_plain(tensor) and tensor.ndim}
    if len(lengths) != 1 or min(lengths) <= SAMPLES:
        return None
    return mapped(batch, lambda t: t[:SAMPLES].clone() if is_plain(t) and t.ndim else t)


def _is_16_bit(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.dtype in (torch.float16, torch.bfloat16)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if _is_16_bit(tensor) else tensor


def _thinned(found: Trace) -> Trace:
    outputs = [
        sample(tensor, _COMPARED) if tensor.numel() > _COMPARED else tensor.clone()
        for tensor in found.outputs
        if is_plain(tensor)
    ]
    return dataclasses.replace(found, outputs=outputs)


def _shareable(reference: Reference) -> Reference | Check:
    try:
        pickle.dumps(reference.batch)
    except Exception as error:
        return _skipped(f"a batch cannot be sent to the workers: {describe(error)}")
    return reference


def _skipped(why: str) -> Check:
    return Check("agreement", "skipped", why)


def check_agreement(reference: Trace, found: Trace) -> Check:
    """Compare a GPU's pass with the CPU's pass over the same batch."""
    if found.check.status != "passed":
        return _skipped(f"on the few samples that are compared, {found.check.detail}")
    if reference.random:
        return _skipped(
            "the model draws random numbers in eval mode, and devices draw different ones"
        )
    if not reference.outputs:
        return _skipped("the model returned no tensor to compare")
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
        if ours.shape != theirs.shape:
            return math.inf
        wide = torch.complex128 if ours.is_complex() else torch.float64
        ours, theirs = (tensor.to(wide).nan_to_num(0, 0, 0) for tensor in (ours, theirs))
        if not torch.equal(ours, theirs):
            scale = max(float(ours.abs().max()), float(theirs.abs().max()))
            worst = max(worst, float((ours - theirs).abs().max()) / scale)
    return worst
