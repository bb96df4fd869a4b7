"""The agreement check: each GPU's output against the CPU's, which one worker computes for all."""

import pickle
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ckpttool._base.hints import Words
from ckpttool._base.keys import layer_text
from ckpttool._run.inputs.batches import HOST, Forward, copied, mapped, needed_by, tensors_in
from ckpttool._run.passes.runner import Runner, prepared
from ckpttool._run.verdict.judging import Side, judge
from ckpttool._run.verdict.outputs import Outputs, gaps_of, is_discrete, outputs_of
from ckpttool._run.verdict.rounding import NARROW, step_of
from ckpttool._torch.recording import is_plain
from ckpttool._torch.usercode.specs import describe
from ckpttool._validate.checks.soundness import ForwardPass, LayerCall, trace
from ckpttool._validate.results import Check

SAMPLES = 2  # of the first batch
_COMPARED = 1 << 20  # elements of each output
_STEPS = 16  # of rounding, from which on a layer is named as the first that differs


class CpuPass(NamedTuple):
    """A few samples, and what the CPU makes of them."""

    batch: Any
    trace: ForwardPass


def reference_of(model: nn.Module, batch: Any, call: Forward) -> CpuPass | Check:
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
            with prepared(runner := _runner(model, call, HOST)):
                found = trace(runner, mapped(given, _widened) if is_widened else given)
            if found.check.status == "passed":
                return _shareable(CpuPass(given, found))
    return _skipped("on the CPU, " + found.check.detail)


def check_against(
    reference: CpuPass | Check, model: nn.Module, call: Forward, device: torch.device
) -> Check:
    """Compare the model's pass, on the device, with the CPU's over the same batch."""
    if isinstance(reference, Check):
        return reference
    batch, theirs = reference
    if theirs.random:
        return _skipped(
            "the model draws random numbers in eval mode, and devices draw different ones"
        )
    if not theirs.outputs:
        return _skipped("the model returned no tensor to compare")
    with prepared(runner := _runner(model, call, device)):
        ours = trace(runner, batch)
        if ours.check.status != "passed":
            return _skipped("on the few samples that are compared, " + ours.check.detail)
        own = Side.just_run(runner, ours.outputs)
        judged = judge(own, Side(theirs.outputs, theirs.dtype), batch)
    if judged.verdict == "same":
        detail = f"{judged.relative:.1e} from the CPU's output, {judged.bound}"
        return Check("agreement", "passed", detail)
    limit = min(_STEPS * step_of(own.dtype), judged.share / 2)
    steps = zip(ours.steps, theirs.steps, strict=False)
    layer = next((a.layer for a, b in steps if _are_apart(a, b, limit)), "")
    detail = (
        f"{judged.fault} is off from the CPU's by {judged.share:.1e}, {judged.bound}, "
        f"from {layer_text(layer)}"
    )
    hint = "look there for a branch on the device, a custom kernel, or ties in a sort"
    return Check("agreement", "failed", detail, layer, hint=hint)


def _are_apart(a: LayerCall, b: LayerCall, limit: float) -> bool:
    if a.layer != b.layer or len(a.sample) != len(b.sample):
        return True
    pairs = (pair for pair in zip(a.sample, b.sample, strict=True) if not is_discrete(*pair))
    return any(gaps_of({"": ours}, {"": theirs})[0].relative > limit for ours, theirs in pairs)


def _runner(model: nn.Module, call: Forward, device: torch.device) -> Runner:
    def thinned(model: nn.Module, batch: Any) -> Outputs:
        return {name: _thinned(one) for name, one in outputs_of(call(model, batch)).items()}

    return Runner(model, thinned, as_in_use=True, device=device)


def _thinned(tensor: Tensor) -> Tensor:
    """Small enough to send to every worker, and with all of its axes."""
    while tensor.numel() > _COMPARED:
        longest = tensor.shape.index(max(tensor.shape))
        tensor = tensor[(*[slice(None)] * longest, slice(None, None, 3))]
    return tensor.clone()


def _first_samples(batch: Any) -> Any:
    """The batch cut short; None if it is short already, or its tensors differ in length."""
    lengths = {len(tensor) for tensor in tensors_in(batch) if is_plain(tensor) and tensor.ndim}
    if len(lengths) != 1 or min(lengths) <= SAMPLES:
        return None
    return mapped(batch, lambda t: t[:SAMPLES].clone() if is_plain(t) and t.ndim else t)


def _is_16_bit(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.dtype in NARROW


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if _is_16_bit(tensor) else tensor


def _shareable(reference: CpuPass) -> CpuPass | Check:
    try:
        pickle.dumps(reference.batch)
    except Exception as error:
        return _skipped(f"a batch cannot be sent to the workers: {describe(error)}")
    return reference


def _skipped(why: Words) -> Check:
    return Check("agreement", "skipped", why)
