"""Making another input that a model will accept, from the one that the user gave."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ckpttool._run.inputs.batches import HOST, Arguments, copied, mapped, needed_by, tensors_in
from ckpttool._run.inputs.made_up import Lookups
from ckpttool._run.passes.failures import may_fail
from ckpttool._run.passes.runner import Runner
from ckpttool._run.verdict.outputs import Outputs, has_nan, outputs_of
from ckpttool._torch.values import is_plain


def on_other_inputs(runner: Runner, batch: Any, given: Any = None) -> Iterator[tuple[Any, Outputs]]:
    """Another input on which the model works, with its outputs, and then a bolder one.

    `given` is tried first. Nothing runs until it is asked for.
    """
    own = copied(needed_by(runner.call, batch), HOST)
    for inputs in (_others(own, given), _bolder(own)):
        yield from itertools.islice(working(runner, inputs), 1)


def working(runner: Runner, inputs: Iterable[Any]) -> Iterator[tuple[Any, Outputs]]:
    """Those of our own inputs on which the model gives finite outputs."""
    for other in inputs:
        outputs = None
        with may_fail():
            outputs = outputs_of(runner.run(other, [Lookups([])] * (runner.device != HOST)))
        if outputs is not None and not has_nan(outputs):
            yield other, outputs


def _bolder(batch: Any) -> Iterator[Any]:
    """To an image model all noise looks much alike. Sorted, it is a smooth ramp."""
    floats = [t for t in tensors_of(batch) if t.is_floating_point() and not _is_mask(t)]
    if floats:
        yield changed(batch, {id(t): t.flatten().sort()[0].view(t.shape) for t in floats[:1]})


def _others(batch: Any, given: Any) -> Iterator[Any]:
    """Ever gentler changes: lengths, masks and special tokens may not bear being redrawn."""
    if given is not None:
        yield given
    generator = torch.Generator().manual_seed(1)
    tensors = tensors_of(batch)
    named = batch.kwargs if isinstance(batch, Arguments) else batch
    masks = [v for k, v in named.items() if "mask" in str(k)] if isinstance(named, Mapping) else []
    tensors = [t for t in tensors if not any(t is mask for mask in masks)] or tensors
    data = [t for t in tensors if not _is_mask(t)] or tensors
    floats = [t for t in data if t.is_floating_point()]
    redrawn = partial(_redrawn, generator=generator)
    # A wrong index kills a GPU's context, so integers are left alone where floats can change.
    main = floats or data
    for chosen, change in ((main, redrawn), (main[:1], redrawn), (main[:1], _one_replaced)):
        if chosen:
            yield changed(batch, {id(tensor): change(tensor) for tensor in chosen})
    if floats and len(floats) < len(data):
        yield changed(batch, {id(tensor): redrawn(tensor) for tensor in data})


def tensors_of(batch: Any) -> list[Tensor]:
    """Those with values, also in an object such as PyG's batch of graphs, which has `apply`."""
    found = list(tensors_in(batch))

    def collect(tensor: Any) -> Any:
        found.extend(tensors_in(tensor))
        return tensor

    mapped(batch, lambda t: t, lambda value: hasattr(value, "apply") and value.apply(collect))
    return [tensor for tensor in found if is_plain(tensor) and tensor.numel()]


def changed(batch: Any, new: dict[int, Tensor]) -> Any:
    def change(tensor: Tensor) -> Tensor:
        return new.get(id(tensor), tensor)

    return mapped(batch, change, lambda v: copy.copy(v).apply(change) if hasattr(v, "apply") else v)


def _is_mask(tensor: Tensor) -> bool:
    """Whether it holds at most two values."""
    if tensor.is_complex() or tensor.dtype == torch.bool:
        return not tensor.is_complex()
    flat = tensor.flatten()
    return len(flat[:64].unique()) <= 2 and len(flat.unique()) <= 2


def _redrawn(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Its own values drawn anew, which keeps them in the range that the model expects."""
    picks = torch.randint(tensor.numel(), (tensor.numel(),), generator=generator, device=HOST)
    drawn = tensor.flatten().index_select(0, picks).view(tensor.shape)
    if not torch.equal(drawn, tensor):
        return drawn
    if tensor.is_floating_point():
        return tensor + torch.rand(tensor.shape, generator=generator, device=HOST).to(tensor.dtype)
    other = ~tensor if tensor.dtype == torch.bool else torch.where(tensor > 0, tensor - 1, 1)
    return torch.where(
        torch.arange(tensor.numel(), device=HOST).view(tensor.shape) % 3 == 0, other, tensor
    )


def _one_replaced(tensor: Tensor) -> Tensor:
    """The element in the middle takes the value of its neighbour."""
    flat = tensor.flatten().clone()
    flat[len(flat) // 2] = flat[len(flat) // 2 - 1]
    return flat.view(tensor.shape)
