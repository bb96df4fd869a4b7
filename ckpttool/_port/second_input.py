"""Making another input that a model will accept, from the one that the user gave."""

import copy
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ckpttool._port.outputs import Outputs, has_nan, outputs_of
from ckpttool._port.running import Runner
from ckpttool._torch.batches import HOST, Arguments, copied, mapped, needed_by, tensors_in
from ckpttool._torch.restoring import is_plain


def run_on_another(runner: Runner, batch: Any, given: Any = None) -> tuple[Any, Outputs] | None:
    """The first other input on which the model works, and its outputs. `given` is tried first."""
    for other in _others(copied(needed_by(runner.call, batch), HOST), given):
        try:
            outputs = outputs_of(runner.run(other))
        except Exception:  # the input is ours, so the error is not the user's to see
            continue
        if not has_nan(outputs):
            return other, outputs
    return None


def _others(batch: Any, given: Any) -> Iterator[Any]:
    """Ever gentler changes: lengths, masks and special tokens may not bear being redrawn."""
    if given is not None:
        yield given
    generator = torch.Generator().manual_seed(1)
    tensors = [t for t in _tensors(batch) if is_plain(t) and t.numel()]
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
            yield _changed(batch, {id(tensor): change(tensor) for tensor in chosen})
    if floats and len(floats) < len(data):
        yield _changed(batch, {id(tensor): redrawn(tensor) for tensor in data})


def _tensors(batch: Any) -> list[Tensor]:
    """Also those of an object such as PyG's batch of graphs, which has `apply`."""
    found = list(tensors_in(batch))

    def collect(tensor: Any) -> Any:
        found.extend(tensors_in(tensor))
        return tensor

    mapped(batch, lambda t: t, lambda value: hasattr(value, "apply") and value.apply(collect))
    return found


def _changed(batch: Any, new: dict[int, Tensor]) -> Any:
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
