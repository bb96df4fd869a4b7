"""Having every rank run equally many batches, for a model whose forward pass communicates.

`fully_shard` gathers weights in each pass, so a rank that stopped early would block the others.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from ckpttool._run.inputs.batches import HOST, copied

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
