"""Running a replica on the CPU as though it were on a second GPU, and noticing what would fail."""

import enum
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from ckpttool._base.text import shape_text
from ckpttool._run.inputs.batches import tensors_in
from ckpttool._torch.operations import EagerDispatchMode

# Pretend devices: a label on each storage says where it would be under `nn.DataParallel`.


class PretendDevice(enum.Enum):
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
        self._labels: dict[StorageWeakRef | None, PretendDevice] = {}
        self._replica_index = _FIRST_INDEX

    def next_replica(self) -> None:
        """Move on to a new device. What the last replica left in shared caches stays behind."""
        self._replica_index += 1
        for key, place in self._labels.items():
            if place is PretendDevice.REPLICA:
                self._labels[key] = PretendDevice.ELSEWHERE

    def index(self, place: PretendDevice) -> int:
        return self._replica_index if place is PretendDevice.REPLICA else _FIRST_INDEX

    def at(self, index: int | None) -> PretendDevice | None:
        """The place that a device index stands for, if it is one of ours."""
        if index is None or index < _FIRST_INDEX:
            return None
        return PretendDevice.REPLICA if index == self._replica_index else PretendDevice.ELSEWHERE

    def of(self, tensor: Tensor) -> PretendDevice:
        key = storage_key(tensor)
        # What cannot carry a label is given the benefit of the doubt.
        return PretendDevice.REPLICA if key is None else self._labels.get(key, PretendDevice.HOST)

    def put(self, value: Any, place: PretendDevice) -> None:
        for tensor in tensors_in(value):
            self._labels[storage_key(tensor)] = place

    def inherit(self, inputs: Any, outputs: Any) -> None:
        """New storages among `outputs` lie where their inputs do."""
        sources = list(tensors_in(inputs))
        found = {self.of(tensor) for tensor in sources}
        place = next(
            (p for p in (PretendDevice.REPLICA, PretendDevice.ELSEWHERE) if p in found), None
        )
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


Key = StorageWeakRef | None

# fmt: off
# CUDA takes tensors from any device here, or reads only their shape.
_ANY_DEVICE = frozenset({
    "copy_", "expand_as", "view_as", "reshape_as", "resize_as_", "is_same_size", "new_tensor",
    "tensor_split", "__set__", "_has_compatible_shallow_copy_type",
})
# Here it takes integers from the host: indices, lengths and batch sizes.
_HOST_INTEGERS = frozenset({
    "__getitem__", "index_put", "index_put_", "ctc_loss", "lstm", "gru", "rnn_tanh", "rnn_relu",
    "_pack_padded_sequence", "_pad_packed_sequence",
})
# fmt: on
_PLACEMENT = frozenset({"device", "is_cuda", "is_cpu"})


class _OwnType(str):
    """What `tensor.type()` returned for a tensor on a GPU."""

    place: PretendDevice


class Simulation(TorchFunctionMode):
    """Answers questions about devices from the labels, and reports each operation that mixes them.

    `report(code, evidence)` receives the hazards. `where()` gives the user's current line.
    """

    def __init__(
        self,
        places: Places,
        names: Mapping[Key, str],
        report: Callable[[str, str], None],
        where: Callable[[], str | None],
    ) -> None:
        super().__init__()
        self._places, self._names, self._report, self._where = places, names, report, where
        self._made_at: dict[Key, str | None] = {}
        self.written_at: dict[Key, str | None] = {}
        self.normalizers: set[Key] = set()  # running statistics, which every model leaves to differ
        self.asked_is_cuda = False

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        """Run a torch call on the real device, and track the GPU that its tensors would be on."""
        args, kwargs = list(args), dict(kwargs or {})
        name = getattr(func, "__name__", "")
        if name == "__get__":
            attribute = getattr(getattr(func, "__self__", None), "__name__", "")
            # Checkpointing compares devices that it read inside an operation and outside one.
            honest = sys._getframe(1).f_globals.get("__name__") == "torch.utils.checkpoint"
            if attribute in _PLACEMENT and not honest:
                return self._answer(attribute, args[0])
            return func(*args)
        if args and isinstance(args[0], Tensor):
            here = self._places.of(args[0])
            if name == "get_device" and here is not PretendDevice.HOST:
                return self._places.index(here)
            if name == "type" and len(args) == 1 and not kwargs and here is not PretendDevice.HOST:
                own = _OwnType(func(*args))
                own.place = here
                return own
            if name in ("to", "cuda", "cpu", "type", "type_as"):
                return self._move(name, func, args, kwargs)
        if kwargs.get("device") is not None:
            place, kwargs["device"] = self._destination(kwargs["device"])
            return self._placed(func(*args, **kwargs), place, args)
        self._inspect(name, args, kwargs)
        result = func(*args, **kwargs)
        self._places.inherit((args, kwargs), result)
        if name in ("_pack_padded_sequence", "_pad_packed_sequence"):
            self._places.put(result[1], PretendDevice.HOST)
        self._note_origin(result)
        return result

    def _answer(self, attribute: str, tensor: Tensor) -> Any:
        place = self._places.of(tensor)
        if place is PretendDevice.HOST:
            return getattr(tensor, attribute)
        if attribute == "device":
            return torch.device("cpu", self._places.index(place))
        self.asked_is_cuda = True
        return attribute == "is_cuda"

    def _move(self, name: str, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Answer `to`, `cuda`, `cpu` and `type`: change a tensor's pretended place, not its own."""
        tensor = args[0]
        place: PretendDevice | None = None
        target = args[1] if len(args) > 1 else next(iter(kwargs.values()), None)
        if name == "cpu":
            return self._placed(func(*args, **kwargs), PretendDevice.HOST, args)
        if name == "cuda":
            device = args[1] if len(args) > 1 else kwargs.get("device")
            return self._placed(
                tensor, self._destination("cuda" if device is None else device)[0], args
            )
        if isinstance(target, Tensor):
            place = self._places.of(target)
        elif isinstance(target, _OwnType):
            place = target.place
        elif name == "type" and isinstance(target, str | type):
            text = target if isinstance(target, str) else f"{target.__module__}.{target.__name__}"
            place = self._destination("cuda")[0] if ".cuda." in text else PretendDevice.HOST
            args, kwargs = [tensor, text.replace(".cuda.", ".")], {}
        elif kwargs.get("device") is not None:
            place, kwargs["device"] = self._destination(kwargs["device"])
        elif len(args) > 1 and isinstance(target, torch.device | str | int):
            place, args[1] = self._destination(target)
        return self._placed(func(*args, **kwargs), place or self._places.of(tensor), args)

    def _destination(self, device: torch.device | str | int) -> tuple[PretendDevice, torch.device]:
        """Where a tensor sent to `device` would be, and the real device to use instead."""
        if isinstance(device, int):
            device = torch.device("cuda", device) if device >= 0 else "cpu"
        device, cpu = torch.device(device), torch.device("cpu")
        if place := self._places.at(device.index):
            return place, cpu
        if device.type != "cuda":
            return PretendDevice.HOST, device
        if device.index is not None:
            self._report("fixed-device", f"sends a tensor to {device} in every replica")
        elif not self.asked_is_cuda:
            self._report("needs-cuda", "sends a tensor to CUDA whatever device the model is on")
        return PretendDevice.REPLICA, cpu  # so that one mistake gives one finding

    def _placed(self, result: Any, place: PretendDevice, sources: Any) -> Any:
        if isinstance(result, Tensor) and self._places.of(result) is not place:
            if storage_key(result) in {storage_key(source) for source in tensors_in(sources)}:
                result = result.clone()  # a real move copies
            self._places.put(result, place)
        self._note_origin(result)
        return result

    def _note_origin(self, result: Any) -> None:
        for tensor in tensors_in(result):
            key = storage_key(tensor)
            if self._places.of(tensor) is PretendDevice.HOST and key not in self._made_at:
                self._made_at[key] = self._where()

    def _inspect(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> None:
        tensors = list(tensors_in((args, kwargs)))
        if not tensors:
            return
        in_place = name.endswith("_") and not name.endswith("__")
        if in_place or name in ("__setitem__", "__set__") or "out" in kwargs:
            written = kwargs["out"] if isinstance(kwargs.get("out"), Tensor) else tensors[0]
            self.written_at[storage_key(written)] = self._where()
        if name in ("batch_norm", "instance_norm"):
            self.normalizers.update(map(storage_key, tensors[1:]))
        if name in _ANY_DEVICE:
            return
        first, *rest = tensors
        if name == "__setitem__":  # the value is copied across
            rest = list(tensors_in(args[1]))
        if name in _HOST_INTEGERS or name == "__setitem__":
            rest = [
                t
                for t in rest
                if t.is_floating_point() or self._places.of(t) is not PretendDevice.HOST
            ]
        self._compare([first, *rest], name.strip("_"))

    def _compare(self, tensors: Sequence[Tensor], operation: str) -> None:
        placed = [(tensor, self._places.of(tensor)) for tensor in tensors]
        if all(place is not PretendDevice.REPLICA for _, place in placed):
            return
        for tensor, place in placed:
            name = self._names.get(storage_key(tensor))
            if place is PretendDevice.ELSEWHERE:
                what = f"the original {name}" if name else "a tensor from another copy of the model"
                self._report("stale-reference", f"passes {what} to {operation} in a replica")
            elif place is PretendDevice.HOST and isinstance(tensor, nn.Parameter):
                self._report("stale-reference", f"passes an unregistered Parameter to {operation}")
            elif place is PretendDevice.HOST and tensor.ndim:  # CUDA takes a host scalar anywhere
                self._report("host-tensor", f"passes {self.host_text(tensor)} to {operation}")
            else:
                continue
            return

    def host_text(self, tensor: Tensor) -> str:
        key = storage_key(tensor)
        if key in self._names:
            return f"the plain attribute {self._names[key]}, a CPU tensor,"
        made = self._made_at.get(key)
        origin = f" made at {made}" if made and made != self._where() else ""
        return f"a CPU tensor {shape_text(tensor.shape)}{origin}"
