"""`update_bn` inside the user's own process, and their own process group."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.notes import Note
from ckpttool._base.text import listed
from ckpttool._batchnorm.collector import has_own_forward
from ckpttool._batchnorm.recalibration import NOTHING_TO_UPDATE, Mixing, Recalibration
from ckpttool._batchnorm.report import METHODS, BatchNormReport
from ckpttool._run.inputs.batches import (
    HOST,
    Forward,
    copied,
    default_forward,
    lengths_on_host,
    moved,
    needed_by,
)
from ckpttool._torch.materializing import usable_device

# Having every rank run equally many batches, for a model whose forward pass communicates.
#
# `fully_shard` gathers weights in each pass, so a rank that stopped early would block the others.

_DONE, _BUSY, _FAILED = 0, 1, 2
_NOTHING = object()


def message_device(model_device: torch.device) -> torch.device:
    """Where a tensor must lie for the default process group to take it."""
    if "cpu:" in dist.get_backend_config():
        return HOST
    return torch.device("cuda") if model_device.type == "cpu" else model_device  # NCCL alone


class Lockstep:
    def __init__(self, model_device: torch.device) -> None:
        self._device = message_device(model_device)
        self._is_over = False

    def through(self, batches: Iterable[Any]) -> Iterator[tuple[Any, bool]]:
        """Yield (batch, whether it counts). A rank whose own have run out repeats its last."""
        iterator, spare = iter(batches), _NOTHING
        is_first = True
        while True:
            batch = next(iterator, _NOTHING)
            states = self._exchange(_DONE if batch is _NOTHING else _BUSY)
            if self._is_over:
                return
            if is_first and _DONE in states:  # a rank with an empty shard borrows a batch
                box = [None if batch is _NOTHING else copied(batch, HOST)]
                dist.broadcast_object_list(box, states.index(_BUSY), device=self._device)
                spare = box[0]
            is_first, spare = False, spare if batch is _NOTHING else batch
            yield spare, batch is not _NOTHING

    def stop(self) -> None:
        """Tell the other ranks that this one has failed."""
        if not self._is_over:
            self._exchange(_FAILED)

    def _exchange(self, state: int) -> list[int]:
        own = [state * (rank == dist.get_rank()) for rank in range(dist.get_world_size())]
        message = torch.tensor(own, device=self._device)
        dist.all_reduce(message)
        states: list[int] = message.tolist()
        self._is_over = _FAILED in states or _BUSY not in states
        return states


def update_in_place(
    loader: Iterable[Any],
    model: nn.Module,
    device: torch.device | str | int | None,
    *,
    method: str,
    distributed: bool | None,
    forward: Forward | None,
) -> tuple[BatchNormReport, list[Note]]:
    """Run the loader through the model and replace its BatchNorm statistics: all, or none."""
    _check_arguments(model, method, distributed)
    recalibration = Recalibration(model, method)
    if not recalibration.layers:
        return BatchNormReport(method=method), [NOTHING_TO_UPDATE]
    call = forward or default_forward
    batches, failure = 0, None
    home = next(recalibration.layers[0].module.buffers()).device
    steps = Lockstep(home) if distributed and _communicates(model, recalibration) else None
    try:
        target = _only_device(model) if device is None else usable_device(device)
        with recalibration.measuring() as collector, lengths_on_host(model, target):
            own = (needed_by(call, batch) for batch in _batches_of(loader, recalibration.mixing))
            for batch, counts in steps.through(own) if steps else zip(own, itertools.repeat(True)):
                placed = batch if target is None else moved(batch, target)
                with contextlib.nullcontext() if counts else collector.paused(model), collector:
                    call(model, placed)
                batches += counts
    except Exception as error:
        if not distributed:
            raise
        failure = error  # the other ranks are on their way to the all-reduce, and must be told
        if steps:
            steps.stop()

    def total(sums: Tensor) -> Tensor:
        if not distributed:
            return sums
        return _all_reduce(sums, failure, home)

    update = recalibration.conclude(batches, total)
    recalibration.apply(update)
    notes = recalibration.notes(update.report)
    if distributed is None and _ranks() > 1:
        message = f"update_bn used only this rank's data, so the {_ranks()} ranks now differ"
        hint = "pass distributed=True on every rank, or distributed=False if this is intended"
        notes.append(Note("local-statistics", message, hint))
    return update.report, notes


def _communicates(model: nn.Module, recalibration: Recalibration) -> bool:
    """Whether a forward pass may wait for the other ranks: for shards, or in a custom norm."""
    is_sharded = any(
        base.__name__ in ("FSDPModule", "FullyShardedDataParallel")
        for module in model.modules()
        for base in type(module).__mro__
    )
    return is_sharded or any(has_own_forward(x.module) for x in recalibration.layers)


def _check_arguments(model: object, method: str, distributed: bool | None) -> None:
    if not isinstance(model, nn.Module):
        raise bad_argument(
            f"the model is a {type(model).__name__}, not an nn.Module",
            "the order is update_bn(loader, model), as in torch",
        )
    if method not in METHODS:
        raise bad_argument(f"there is no method {method!r}", "choose 'pooled' or 'torch'")
    if distributed and not _ranks():
        raise bad_argument(
            "distributed=True needs a process group, and there is none",
            "call torch.distributed.init_process_group first, or leave distributed out",
        )


def _batches_of(loader: Iterable[Any], mixing: Mixing) -> Iterator[Any]:
    if isinstance(loader, Tensor):  # its rows would pass for batches, one dimension short
        raise bad_argument("the loader is one tensor", "cut it into batches with tensor.split(64)")
    for batch in loader:
        mixing.see(batch)
        yield batch


def _ranks() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0


def _only_device(model: nn.Module) -> torch.device | None:
    devices = {tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())}
    return devices.pop() if len(devices) == 1 else None


def _all_reduce(sums: Tensor, failure: Exception | None, device: torch.device) -> Tensor:
    """Add up every rank's sums, or raise on every rank if one of them failed."""
    failed = sums.new_zeros(_ranks())
    failed[dist.get_rank()] = failure is not None
    message = torch.cat([failed, sums])
    message = message.to(message_device(device))
    dist.all_reduce(message)
    if failure is not None:
        raise failure
    message = message.cpu()
    failed, total = message[: len(failed)], message[len(failed) :]
    if failed.any():
        ranks = [str(rank) for rank in failed.nonzero().flatten().tolist()]
        raise CheckpointError(
            f"update_bn failed on rank {listed(ranks)}, so no rank changed its statistics",
            code="worker-failed",
            hint="the cause was raised there",
        )
    return total
