"""Checks of the values that were loaded."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ckpttool._base.keys import leaf, parent
from ckpttool._base.text import counted
from ckpttool._conventions.norms import MEAN, VARIANCE
from ckpttool._validate.results import Check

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
    hint = "training diverged, or a value overflowed this dtype; try an earlier checkpoint"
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


_RECOMPUTE = "running statistics can be recomputed: see ckpttool.update_bn in Python"


def _others(count: int) -> str:
    return f" (the first of {count:,} such tensors)" if count > 1 else ""
