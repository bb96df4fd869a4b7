"""The checks that weights are finite, that the model runs, and that it computes something."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ckpttool._base.hints import Words, phrase
from ckpttool._base.keys import layer_text, leaf, parent
from ckpttool._base.notes import Note
from ckpttool._base.spec import Spec
from ckpttool._base.text import counted, listed, shape_text
from ckpttool._conventions.norms import MEAN, VARIANCE
from ckpttool._run.inputs.batches import tensors_in
from ckpttool._run.inputs.made_up import on_other_inputs
from ckpttool._run.passes.failures import input_hint, raise_unless_the_models_fault
from ckpttool._run.passes.layer_watch import LayerWatch
from ckpttool._run.passes.runner import Runner, prepared
from ckpttool._run.verdict.judging import Side
from ckpttool._run.verdict.outputs import Outputs, differ_at_all, outputs_of
from ckpttool._torch.recording import is_plain, overwrite
from ckpttool._torch.usercode.specs import describe
from ckpttool._validate.results import Check

# Checks of the values that were loaded.

_BLOCK = 1 << 22  # elements; bounds the memory that a check of one huge tensor takes


def _blocks(tensor: Tensor) -> Iterator[Tensor]:
    """The floating elements of a tensor of any layout."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return
    tensor = tensor.detach()
    if tensor.is_nested:
        for part in tensor.unbind():
            yield from _blocks(part)
    elif tensor.is_quantized:
        yield from _blocks(tensor.dequantize())
    elif tensor.layout != torch.strided:
        yield from _blocks(tensor._values() if tensor.is_sparse else tensor.values())
    elif tensor.is_complex() or (tensor.is_floating_point() and "float4" not in str(tensor.dtype)):
        for block in tensor.reshape(-1).split(_BLOCK):
            yield block.float() if block.element_size() == 1 else block  # float8 has few kernels


def is_finite(tensor: Tensor) -> bool:
    # A finite sum settles it in one pass. One that is not may only have overflowed.
    return all(block.sum().isfinite() or block.isfinite().all() for block in _blocks(tensor))


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict(keep_vars=True)
    return {key: value for key, value in state.items() if isinstance(value, Tensor)}


def infinite_by_design(model: nn.Module) -> frozenset[str]:
    """The buffers in which the constructor itself puts infinity, such as attention masks."""
    return frozenset(
        name
        for name, buffer in model.named_buffers(remove_duplicate=False)
        if any(block.isinf().any() for block in _blocks(buffer))
    )


def check_finite(model: nn.Module, may_be_infinite: frozenset[str]) -> Check:
    tensors = _tensors(model)
    faults = {}
    for key, tensor in tensors.items():
        if not is_finite(tensor):
            nans = sum(int(block.isnan().sum()) for block in _blocks(tensor))
            infinities = sum(int(block.isinf().sum()) for block in _blocks(tensor))
            if nans:
                faults[key] = counted(nans, "NaN")
            elif key not in may_be_infinite:
                faults[key] = counted(infinities, "infinity", "infinities")
    if not faults:
        return Check("finite", "passed", f"no NaN or infinity in {counted(len(tensors), 'tensor')}")
    first = next(iter(faults))
    hint: Words = "training diverged, or a value overflowed this dtype; try an earlier checkpoint"
    if all(leaf(key) in (MEAN, VARIANCE) for key in faults):
        hint = _RECOMPUTE
    detail = f"{first} holds {faults[first]}{_others(len(faults))}"
    return Check("finite", "failed", detail, parent(first), hint=hint)


def check_variances(model: nn.Module) -> Check:
    variances = {key: tensor for key, tensor in _tensors(model).items() if leaf(key) == VARIANCE}
    if not variances:
        return Check("variances", "skipped", "the model keeps no running variances")
    negative = [key for key, tensor in variances.items() if (tensor < 0).any()]
    if not negative:
        return Check("variances", "passed", f"none negative in {counted(len(variances), 'layer')}")
    first = variances[negative[0]]
    detail = f"{negative[0]} holds {float(first[first < 0].min()):.3g}{_others(len(negative))}"
    return Check("variances", "failed", detail, parent(negative[0]), hint=_RECOMPUTE)


_RECOMPUTE = phrase("{update_bn} recomputes running statistics, from {data}")


def reset_broken_statistics(model: nn.Module) -> list[str]:
    """Give a harmless value to each statistic that cannot be one, and return their keys."""
    broken = {}
    for key, tensor in _tensors(model).items():
        if leaf(key) in (MEAN, VARIANCE) and is_plain(tensor):
            is_variance = leaf(key) == VARIANCE
            is_wrong = ~tensor.isfinite() | ((tensor < 0) & is_variance)
            if is_wrong.any():
                broken[key] = tensor, tensor.masked_fill(is_wrong, int(is_variance))
    for tensor, values in broken.values():  # only now, as a layer may have two names
        overwrite(tensor, values)
    return list(broken)


def check_recomputed(broken: Sequence[str], renewed: Collection[str]) -> list[Check]:
    """Nothing, unless some statistics were reset. All of those must have been recomputed."""
    if left := [key for key in broken if key not in renewed]:
        detail = f"{left[0]} is negative or not finite, and was not recomputed{_others(len(left))}"
        return [Check("statistics", "failed", detail, parent(left[0]))]
    detail = f"{listed(broken, 2)}: was negative or not finite, and is recomputed"
    return [Check("statistics", "passed", detail)] * bool(broken)


def _others(count: int) -> str:
    return f" (the first of {count:,} such tensors)" if count > 1 else ""


# The forward check: one pass in eval mode, with a sample of each layer's output.

_SAMPLED = 1024  # elements kept of each layer's output


class LayerCall(NamedTuple):
    layer: str
    sample: Sequence[Tensor]


@dataclass(frozen=True, slots=True, kw_only=True)
class ForwardPass:
    """One forward pass in eval mode."""

    check: Check
    outputs: Outputs = field(default_factory=dict)  # on the CPU
    dtype: torch.dtype = torch.float32  # in which it ran
    steps: Sequence[LayerCall] = ()  # in the order in which the layers returned
    random: bool = False  # whether it drew from the CPU's generator
    overflowed: bool = False  # it ran, but gave NaN or infinity


class _Tracer(LayerWatch):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.steps: list[LayerCall] = []
        self.spoiled: str | None = None  # where the values that are not finite began

    def left(self, name: str, args: Any, output: Any) -> None:
        tensors = list(tensors_in(output))
        self.steps.append(
            LayerCall(name, [_sample(tensor) for tensor in tensors if is_plain(tensor)])
        )
        if not all(map(is_finite, tensors)):
            self.spoiled = name if self.spoiled is None else self.spoiled
        elif self.spoiled is not None and not all(map(is_finite, tensors_in(args))):
            self.spoiled = None  # it was a mask, and this layer used it up


def _sample(tensor: Tensor) -> Tensor:
    """Evenly spread elements of the tensor, on the CPU."""
    step = tensor.numel() // _SAMPLED | 1  # odd, so that it does not keep to one column
    return tensor.detach().reshape(-1)[::step].to("cpu", copy=True)


def trace(runner: Runner, batch: Any) -> ForwardPass:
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
        return ForwardPass(check=Check("forward", "failed", detail, layer, hint=hint))
    outputs = list(tensors_in(output))
    if not all(map(is_finite, outputs)):
        detail = f"NaN or infinity in the output, first from {layer_text(tracer.spoiled or '')}"
        hint = "look at that layer's weights, and at the range of its input"
        if not all(map(is_finite, tensors_in(batch))):
            hint = "the input itself holds NaN or infinity"
        return ForwardPass(
            check=Check("forward", "failed", detail, tracer.spoiled, hint=hint), overflowed=True
        )
    shapes = [shape_text(None if tensor.is_nested else tensor.shape) for tensor in outputs]
    detail = f"finite output {listed(shapes, 3)}" if outputs else "ran, and returned no tensor"
    side = Side.just_run(runner, {name: one.cpu() for name, one in outputs_of(output).items()})
    return ForwardPass(
        check=Check("forward", "passed", detail),
        outputs=side.outputs,
        dtype=side.dtype,
        steps=tracer.steps,
        random=not torch.equal(generator, torch.get_rng_state()),
    )


# The checks that a model computes something, and the same in every process.


def check_weights(model: nn.Module) -> list[Check]:
    """Nothing, unless it fails. One layer of zeros may be meant, as at the end of a branch."""
    weights = [one for one in model.parameters() if is_plain(one) and one.element_size() > 1]
    matrices = [one for one in weights if one.ndim > 1] or weights
    if not matrices or any(bool(one.any()) for one in matrices):
        return []
    hint = "a converter or a sharded trainer may have written placeholders; save the model again"
    return [Check("weights", "failed", "the weights are all zero", hint=hint)]


def check_response(runner: Runner, batch: Any) -> Check:
    """Check that another input moves the floating outputs. Classes may well stay the same."""
    with prepared(runner, is_exact=False):
        found = outputs_of(runner.run(batch)).items()
        own = {name: one for name, one in found if one.is_floating_point() and one.numel()}
        if not own:
            return Check("response", "skipped", "the output is empty, or holds only integers")
        was_tried = False
        for _, other in on_other_inputs(runner, batch):
            if differ_at_all(own, other):
                return Check("response", "passed", "another input gives another output")
            was_tried = True
    if not was_tried:
        return Check("response", "skipped", "no second input could be made")
    hint = "look for a layer that is all zeros or dead, or give input like the training data"
    return Check("response", "failed", "the output is the same for another input", hint=hint)


def check_saved(unsaved: Note | None, model: Spec) -> list[Check]:
    """Nothing, unless it fails or cannot be made."""
    if unsaved is None and isinstance(model.live, nn.Module):
        return [
            Check("saved", "skipped", "it builds the model again, so it needs a class or a SPEC")
        ]
    if unsaved is None or unsaved.level != "error":
        return []
    return [Check("saved", "failed", "the file lacks random values that the outputs depend on")]
