"""Live objects as records, so that a mapping or a model is matched just as a file is."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ckpttool._base import limits
from ckpttool._base.errors import CheckpointError
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._tensor import dtypes
from ckpttool._tensor.dtypes import DType
from ckpttool._tensor.lazy import (
    AnyTensor,
    Composite,
    LazyTensor,
    lazy_parameter,
    meta_tensor,
    partial_tensor,
    row_major,
    subclass_tensor,
)
from ckpttool._tensor.storage import Bytes, Storage
from ckpttool._tensor.tree import SCALARS, Foreign, Global, Instance, Ordered, Size
from ckpttool._torch.operations import memory_id

STORAGE_DEVICES = ("cpu", "cuda", "mps", "xpu", "meta")  # where a tensor is a view of a storage


def checkpoint_of(source: Mapping[str, Any] | nn.Module, name: str) -> Checkpoint:
    recorder = Recorder(name)
    checkpoint = Checkpoint(name=name, format="memory", root=recorder.record(source))
    for layer in source.modules() if isinstance(source, nn.Module) else ():
        scales = getattr(layer, "scaling", None)
        for path, factor in layer.named_parameters() if isinstance(scales, dict) else ():
            role, _, adapter = path.removesuffix(".weight").partition(".")
            record = recorder.record(factor) if role.endswith("_A") else None
            if isinstance(record, LazyTensor) and scales and adapter in scales:
                is_merged = adapter in getattr(layer, "merged_adapters", ())
                checkpoint.lora_scales[record.view] = 0 if is_merged else scales[adapter]
    return checkpoint


def bare_name(constant: object) -> str:
    """`float32` for `torch.float32`; likewise for layouts and quantization schemes."""
    return str(constant).removeprefix("torch.")


def has_plain_storage(tensor: torch.Tensor) -> bool:
    wraps_others = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and not wraps_others and not nn.parameter.is_lazy(tensor)


class _LiveStorage(Storage):
    __slots__ = ("_bytes",)

    def __init__(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        self.nbytes = storage.nbytes()
        self._bytes = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)

    def read(self, start: int, size: int) -> Bytes:
        return self._bytes[start : start + size].cpu().numpy().data


class _FetchedStorage(Storage):
    """The elements of a tensor on a device without storages, in row-major order."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.nbytes = tensor.numel() * tensor.element_size()
        self._tensor = tensor

    def read(self, start: int, size: int) -> Bytes:
        width = self._tensor.element_size()
        block = self._tensor.reshape(-1)[start // width : (start + size) // width]
        return block.cpu().contiguous().view(torch.uint8).numpy().data


class Recorder:
    """Makes records of one tree. What it is given is never changed."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._storages: dict[Hashable, Storage] = {}
        self._done: dict[int, tuple[Any, Any]] = {}  # the original is held, so its id stays its own

    def record(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, SCALARS):
            return value
        if id(value) not in self._done:
            limits.check_nesting(self._name, depth)
            self._done[id(value)] = value, self._record(value, depth + 1)
        return self._done[id(value)][1]

    def _record(self, value: Any, depth: int) -> Any:
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, nn.Module):
            return self.record(value.state_dict(), depth)
        if isinstance(value, Mapping):
            mapping = {} if type(value) is dict else Ordered()
            self._done[id(value)] = value, mapping
            mapping.update((key, self.record(item, depth)) for key, item in value.items())
            if isinstance(mapping, Ordered) and hasattr(value, "_metadata"):
                mapping.attributes = {"_metadata": self.record(value._metadata, depth)}
            return mapping
        if type(value) in (list, tuple):
            return type(value)(self.record(item, depth) for item in value)
        if isinstance(value, torch.Size):
            return Size(value)
        if isinstance(value, (torch.dtype, torch.qscheme)):
            return Global("torch", bare_name(value))
        if isinstance(value, torch.device):
            where = (value.type,) if value.index is None else (value.type, value.index)
            return Instance(Global("torch", "device"), where)
        return set(value) if type(value) is set else Foreign(value)

    def _tensor(self, tensor: torch.Tensor) -> AnyTensor:
        """Describe a live tensor with the record that reading it from a file would give."""
        if nn.parameter.is_lazy(tensor):
            return lazy_parameter()
        dtype = _dtype(tensor)
        if tensor.is_nested and tensor.layout == torch.strided:
            parts: Any = (
                tensor.values(),
                tensor._nested_tensor_size(),
                tensor._nested_tensor_strides(),
                tensor._nested_tensor_storage_offsets(),
            )
            return Composite("nested", dtype, tuple(parts[0].shape), tuple(map(self._view, parts)))
        if tensor.is_nested:
            jagged: Any = tensor.detach()
            held = (jagged._values, jagged._offsets, jagged._lengths)
            views = tuple(self._view(part) for part in held if part is not None)
            return Composite("jagged", dtype, views[0].shape, views, (jagged._ragged_idx,))
        shape = tuple(tensor.shape)
        if tensor.is_meta:
            return meta_tensor(dtype, shape)
        if hasattr(tensor, "placements"):  # a DTensor
            local = tensor.to_local()  # type: ignore[attr-defined]
            whole = local.shape == shape and not any(p.is_partial() for p in tensor.placements)
            return self._tensor(local) if whole else partial_tensor(dtype, shape)
        if tensor.is_quantized:
            return self._quantized(tensor)
        if "sparse" in str(tensor.layout):
            return self._sparse(tensor.detach())
        if not has_plain_storage(tensor):
            return subclass_tensor(type(tensor).__name__, dtype, shape)
        if tensor.device.type not in STORAGE_DEVICES:
            storage = _FetchedStorage(tensor.detach())
            return LazyTensor(dtype, shape, row_major(shape), 0, storage, str(tensor.device))
        return self._view(tensor.detach().resolve_conj().resolve_neg())

    def _view(self, tensor: torch.Tensor) -> LazyTensor:
        memory = memory_id(tensor)
        if memory not in self._storages:
            self._storages[memory] = _LiveStorage(tensor)
        view = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return LazyTensor(_dtype(tensor), *view, self._storages[memory], str(tensor.device))

    def _quantized(self, tensor: torch.Tensor) -> Composite:
        integers, shape = self._view(tensor), tuple(tensor.shape)
        if per_byte := dtypes.ELEMENTS_PER_BYTE.get(integers.dtype.name):
            integers.shape, integers.stride = (-(-tensor.numel() // per_byte),), (1,)
        layout = bare_name(tensor.qscheme())
        if layout == "per_tensor_affine":
            settings = tensor.q_scale(), tensor.q_zero_point()
            return Composite(layout, integers.dtype, shape, (integers,), settings)
        channels = map(
            self._view, (tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points())
        )
        # Torch saves both per-channel schemes under this name.
        axis = (tensor.q_per_channel_axis(),)
        return Composite("per_channel_affine", integers.dtype, shape, (integers, *channels), axis)

    def _sparse(self, tensor: torch.Tensor) -> Composite:
        layout = bare_name(tensor.layout)
        settings: tuple[Any, ...] = ()
        if layout == "sparse_coo":
            parts, settings = [tensor._indices(), tensor._values()], (tensor.is_coalesced(),)
        elif layout.endswith("r"):
            parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
        else:
            parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
        views = tuple(map(self._view, parts))
        return Composite(layout, _dtype(tensor), tuple(tensor.shape), views, settings)


def _dtype(tensor: torch.Tensor) -> DType:
    name = bare_name(tensor.dtype)
    if name not in dtypes.BY_NAME:
        message = f"a tensor has the dtype {name}, which checkpoints cannot hold"
        raise CheckpointError(message, code="unsupported-value", hint="cast it to a wider dtype")
    return dtypes.BY_NAME[name]


# Looking at a live tensor's values, and writing them.


def is_plain(tensor: Tensor) -> bool:
    """Whether it has ordinary elements in an ordinary storage."""
    if nn.parameter.is_lazy(tensor):
        return False
    special = tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return tensor.layout == torch.strided and not special


def same_values(a: Tensor, b: Tensor) -> bool:
    """Equality under which NaN equals itself."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.is_floating_point() and a.element_size() == 1:  # float8 has few kernels
        return torch.equal(a.view(torch.uint8), b.view(torch.uint8))
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def overwrite(buffer: Tensor, value: Tensor) -> None:
    """Write a buffer's values, also one that was made in inference mode."""
    is_special = buffer.is_inference() or buffer.requires_grad
    (buffer.data if is_special or buffer.device.type in STORAGE_DEVICES else buffer).copy_(value)
