"""Pretend devices: a label on each storage says where it would be under `nn.DataParallel`."""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ckpttool._run.inputs.batches import tensors_in
from ckpttool._torch.operations import EagerDispatchMode


class Place(enum.Enum):
    HOST = enum.auto()
    ELSEWHERE = enum.auto()  # another GPU: that of the wrapped model, or of an earlier replica
    REPLICA = enum.auto()


_FIRST_INDEX = 100  # no real code names so high a device, so such an index came from us


def storage_key(tensor: Tensor) -> StorageWeakRef | None:
    try:
        return StorageWeakRef(tensor.untyped_storage())
    except (RuntimeError, NotImplementedError, ValueError):  # sparse, lazy or under vmap
        return None


class Places:
    """The label of each storage. One without a label is on the host."""

    def __init__(self) -> None:
        self._labels: dict[StorageWeakRef | None, Place] = {}
        self._replica_index = _FIRST_INDEX

    def next_replica(self) -> None:
        """Move on to a new device. What the last replica left in shared caches stays behind."""
        self._replica_index += 1
        for key, place in self._labels.items():
            if place is Place.REPLICA:
                self._labels[key] = Place.ELSEWHERE

    def index(self, place: Place) -> int:
        return self._replica_index if place is Place.REPLICA else _FIRST_INDEX

    def at(self, index: int | None) -> Place | None:
        """The place that a device index stands for, if it is one of ours."""
        if index is None or index < _FIRST_INDEX:
            return None
        return Place.REPLICA if index == self._replica_index else Place.ELSEWHERE

    def of(self, tensor: Tensor) -> Place:
        key = storage_key(tensor)
        # What cannot carry a label is given the benefit of the doubt.
        return Place.REPLICA if key is None else self._labels.get(key, Place.HOST)

    def put(self, value: Any, place: Place) -> None:
        for tensor in tensors_in(value):
            self._labels[storage_key(tensor)] = place

    def inherit(self, inputs: Any, outputs: Any) -> None:
        """New storages among `outputs` lie where their inputs do."""
        sources = list(tensors_in(inputs))
        found = {self.of(tensor) for tensor in sources}
        place = next((p for p in (Place.REPLICA, Place.ELSEWHERE) if p in found), None)
        if place is not None:
            old = {storage_key(tensor) for tensor in sources}
            for tensor in tensors_in(outputs):
                if (key := storage_key(tensor)) not in old:
                    self._labels.setdefault(key, place)


class Inheritance(EagerDispatchMode):
    """Carries labels through what Python never sees: TorchScript, extensions and autograd."""

    def __init__(self, places: Places) -> None:
        super().__init__()
        self._places = places

    def __torch_dispatch__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        with torch._C.DisableTorchFunction():
            result = func(*args, **(kwargs or {}))
            self._places.inherit((args, kwargs), result)
        return result
