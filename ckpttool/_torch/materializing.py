"""Records as live tensors, which own their memory."""

import collections
import ctypes
import mmap
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing
from functools import cache, partial
from typing import Any

import torch

from ckpttool._base import limits
from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.text import clipped
from ckpttool._tensor.blocks.parallel import in_order
from ckpttool._tensor.distant import expecting
from ckpttool._tensor.dtypes import DType
from ckpttool._tensor.lazy import Composite, LazyTensor, row_major
from ckpttool._tensor.storage import Storage, shared_checks_last, spans
from ckpttool._tensor.tree import (
    ByteString,
    Foreign,
    Global,
    Instance,
    Ordered,
    Size,
    plain_tensors,
)
from ckpttool._tensor.trimming import Trimming
from ckpttool._torch.recording import STORAGE_DEVICES
from ckpttool._weights.state_dict import StateDict

TorchState = collections.OrderedDict[str, Any]


def usable_device(name: Any) -> torch.device:
    try:
        device = torch.device(name)
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = clipped(str(error).partition("\n")[0], 200)
        raise bad_argument(
            f"cannot use the device {name!r}: {cause}", 'pass device="cpu"'
        ) from None
    return device


def state_dict_of(
    weights: StateDict, device: torch.device | str = "cpu", *, hollow_above: int | None = None
) -> TorchState:
    """Read and check every value. Tensors of over `hollow_above` elements go to `meta` unread."""
    state: TorchState = collections.OrderedDict()
    builder = _Builder(torch.device(device))
    read = {
        key: value
        for key, value in weights.entries.items()
        if hollow_above is None or not isinstance(value, LazyTensor) or value.numel <= hollow_above
    }
    builder.read(plain_tensors([read, weights.metadata]))
    for key, value in weights.entries.items():
        try:
            if key in read:
                state[key] = builder.build(value)
            else:
                state[key] = torch.empty(value.shape, dtype=_dtype(value.dtype), device="meta")
        except (RuntimeError, TypeError, ValueError, LookupError, AttributeError) as error:
            cause = clipped(str(error).partition("\n")[0], 200)
            message = f"torch cannot build {key}: {cause}"
            raise CheckpointError(
                message, code="unsupported-value", hint="exclude that key"
            ) from None
    if weights.metadata is not None:
        state._metadata = builder.build(Ordered(weights.metadata))  # type: ignore[attr-defined]
    return state


class _Builder:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Other devices, such as XLA's, have no storages to make views of.
        self._home = device if device.type in STORAGE_DEVICES else torch.device("cpu")
        self._trimmed = Trimming(())
        self._moved: dict[Hashable, torch.Tensor] = {}
        self._memory: dict[int, torch.UntypedStorage] = {}
        self._built: dict[int, tuple[Any, Any]] = {}

    def read(self, tensors: list[LazyTensor]) -> None:
        """Read straight into torch's memory. A storage moves to the device once checked."""
        self._trimmed = Trimming(tensors)
        storages = [self._trimmed(tensor).storage for tensor in tensors]

        def calls() -> Iterator[tuple[int, Callable[[], Any]]]:
            for storage in {id(storage): storage for storage in storages}.values():
                memory = torch.empty(storage.nbytes, dtype=torch.uint8, device="cpu")
                _ask_for_large_pages(memory)
                buffer = memory.numpy().data
                for start, size in spans(storage.nbytes, 2 * storage.block_size):
                    yield size, partial(storage.read_into, start, buffer[start : start + size])
                yield 0, partial(finish, storage, memory)  # small calls wait for all before them

        def finish(storage: Storage, memory: torch.Tensor) -> None:
            storage.verify()
            self._memory[id(storage)] = memory.to(self._home).untyped_storage()

        results = in_order(calls(), in_flight=64 * limits.MIB)
        with expecting(storages), shared_checks_last(), closing(results) as done:
            collections.deque(done, maxlen=0)

    def build(self, value: Any, depth: int = 0) -> Any:
        if id(value) not in self._built:
            limits.check_nesting("an entry of the checkpoint", depth)
            self._built[id(value)] = value, self._build(value, depth + 1)
        return self._built[id(value)][1]

    def _build(self, value: Any, depth: int) -> Any:
        """Turn a record into its torch object, and a container into one that holds such objects."""
        if isinstance(value, LazyTensor):
            return self._tensor(self._trimmed(value))
        if isinstance(value, Composite):
            return self._composite(value)
        if isinstance(value, dict):
            mapping: dict[Any, Any] = (
                collections.OrderedDict() if isinstance(value, Ordered) else {}
            )
            self._built[id(value)] = value, mapping  # before its contents, which may refer to it
            mapping.update((self.build(k, depth), self.build(v, depth)) for k, v in value.items())
            return mapping
        if isinstance(value, list):
            items: list[Any] = []
            self._built[id(value)] = value, items
            items += (self.build(item, depth) for item in value)
            return items
        if isinstance(value, Size):
            return torch.Size(value)
        if type(value) in (tuple, set):
            return type(value)(self.build(item, depth) for item in value)
        if isinstance(value, Global):  # normalizing has refused all but dtypes and schemes
            return getattr(torch, value.name)
        if isinstance(value, Instance):
            return _PLAIN_MAKERS[value.class_name](*self.build(value.arguments, depth))
        if isinstance(value, Foreign):
            return value.value
        return str(value) if isinstance(value, ByteString) else value

    def _tensor(self, value: LazyTensor) -> torch.Tensor:
        tensor = torch.empty(0, dtype=_dtype(value.dtype), device=self._home)
        tensor.set_(self._memory[id(value.storage)], value.offset, value.shape, value.stride)
        if self._home == self._device:
            return tensor
        return self._moved.setdefault(value.view, tensor.to(self._device))  # ties stay

    def _composite(self, value: Composite) -> torch.Tensor:
        """Put a quantized, nested or sparse tensor together from its plain parts."""
        if value.family == "quantized":
            integers, channels = self._trimmed(value.parts[0]), value.parts[1:]
            storage = torch.TypedStorage(
                wrap_storage=self._memory[id(integers.storage)],
                dtype=_dtype(value.dtype),
                _internal=True,
            )
            stride = integers.stride if integers.shape == value.shape else row_major(value.shape)
            quantizer = getattr(torch, value.layout), *map(self.build, channels), *value.settings
            view = storage, integers.offset, value.shape, stride
            return torch._utils._rebuild_qtensor(*view, quantizer, False, collections.OrderedDict())  # type: ignore[no-any-return]
        parts = [self.build(part) for part in value.parts]
        if value.layout == "nested":
            return torch._nested_view_from_buffer(parts[0], *(part.cpu() for part in parts[1:]))
        if value.layout == "jagged":
            return _jagged(value.settings[0], *parts)
        # Unchecked indices from a file would let later operations write out of bounds.
        if value.layout == "sparse_coo":
            coalesced = value.settings[0] if value.settings else None
            return torch.sparse_coo_tensor(
                parts[0], parts[1], value.shape, is_coalesced=coalesced, check_invariants=True
            )
        return torch.sparse_compressed_tensor(
            parts[0],
            parts[1],
            parts[2],
            value.shape,
            layout=getattr(torch, value.layout),
            device=self._device,
            check_invariants=True,
        )


@cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _ask_for_large_pages(memory: torch.Tensor) -> None:
    """Ask for large pages, as numpy does: faulting small ones in takes longer than reading."""
    if memory.numel() >= 4 * limits.MIB and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -memory.data_ptr() % mmap.PAGESIZE
        start, size = memory.data_ptr() + skipped, memory.numel() - skipped
        _c_library().madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)


def _jagged(
    ragged: int, values: torch.Tensor, offsets: torch.Tensor, lengths: torch.Tensor | None = None
) -> torch.Tensor:
    starts = offsets[:-1]
    ends = offsets[1:] if lengths is None else starts + lengths
    if ragged < 1 or ((starts < 0) | (ends < starts) | (ends > values.shape[ragged - 1])).any():
        raise ValueError("its offsets lie outside its values")
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths, jagged_dim=ragged)


def _dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype | None = getattr(torch, dtype.name, None)
    if found is None:
        raise TypeError(f"torch {torch.__version__} has no {dtype.name}")
    return found


_PLAIN_MAKERS: dict[str, Callable[..., Any]] = {
    "torch.device": torch.device,
    "collections.Counter": collections.Counter,
    "torch.serialization._get_layout": torch.serialization._get_layout,
}
