"""Torch's rebuild functions, answered with tensor records."""

import dataclasses
import functools
import math
import struct
from collections.abc import Callable
from typing import Any

from ckpttool._base import limits
from ckpttool._base.errors import damaged
from ckpttool._io.pickle.objects import Builder
from ckpttool._tensor import dtypes
from ckpttool._tensor.dtypes import DType
from ckpttool._tensor.lazy import (
    AnyTensor,
    Composite,
    Hollow,
    LazyTensor,
    Shape,
    column_major,
    extent,
    lazy_parameter,
    meta_tensor,
    partial_tensor,
    row_major,
    subclass_tensor,
)
from ckpttool._tensor.storage import MemoryStorage, Negated, Storage, Swapped
from ckpttool._tensor.tree import ByteString, Global, Instance, StorageRef, describe

_REBUILD = "torch._utils._rebuild_"
_SPARSE_PARTS = {
    "sparse_coo": 2,
    "sparse_csr": 3,
    "sparse_csc": 3,
    "sparse_bsr": 3,
    "sparse_bsc": 3,
}


class TensorBuilder(Builder):
    """Builds tensors. Each format's subclass says where the storages are."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._count = 0
        self._adjusted: dict[tuple[Any, ...], Storage] = {}

    def maker_of(self, name: str) -> Callable[..., Any] | None:
        """The function that makes a record in place of torch's rebuilder `name`, if we know it."""
        # Makers of things that a plain tensor record cannot wholly describe.
        dressed: dict[str, Callable[..., Any]] = {
            f"{_REBUILD}parameter": _inner_tensor,
            f"{_REBUILD}parameter_with_state": _inner_tensor,
            "torch.nn.parameter.Parameter": _inner_tensor,
            f"{_REBUILD}device_tensor_from_cpu_tensor": _device_tensor,
            f"{_REBUILD}device_tensor_from_numpy": self._from_numpy,
            f"{_REBUILD}qtensor": self._quantized,
            f"{_REBUILD}sparse_tensor": _sparse,
            f"{_REBUILD}sparse_csr_tensor": _sparse,
            f"{_REBUILD}nested_tensor": _nested,
            "torch.nested._internal.nested_tensor._rebuild_njt": _jagged,
            f"{_REBUILD}meta_tensor_no_storage": _meta,
            f"{_REBUILD}wrapper_subclass": _wrapper_subclass,
            "torch._tensor._rebuild_from_type": self._from_type,
            "torch._tensor._rebuild_from_type_v2": self._from_type,
            "torch.nn.parameter.UninitializedParameter": lambda *_: lazy_parameter(),
            "torch.nn.parameter.UninitializedBuffer": lambda *_: lazy_parameter(),
        }
        if name in dressed:
            return lambda *arguments: _dressed(dressed[name](*arguments), name, arguments)
        plain: dict[str, Callable[..., Any]] = {
            f"{_REBUILD}tensor": self.view,
            f"{_REBUILD}tensor_v2": self._tensor_v2,
            f"{_REBUILD}tensor_v3": self._tensor_v3,
        }
        return plain.get(name) or super().maker_of(name)

    def set_state(self, target: Any, state: Any) -> None:
        if isinstance(target, AnyTensor) and target.pickled_as is not None:
            target.pickled_as.state = state
        else:
            super().set_state(target, state)

    def storage_of(self, reference: Any) -> StorageRef:
        if type(reference) is not StorageRef:
            raise TypeError("a tensor without a storage")
        return reference

    def view(
        self, reference: Any, offset: Any, size: Any, stride: Any, dtype: DType | None = None
    ) -> LazyTensor:
        self._count += 1
        if self._count > limits.TENSORS:
            limits.check_tensor_count(self.name, self._count)
        source = self.storage_of(reference)
        stored = source.dtype or dtypes.UINT8
        dtype = dtype or stored
        shape, stride, span = _geometry(_integers(size), _integers(stride))
        if type(offset) is not int or not 0 <= offset < 1 << 63:
            raise ValueError("an impossible offset")
        if span and (offset + span) * dtype.itemsize > source.count * stored.itemsize:
            raise damaged(self.name, "a tensor reaches past the end of its storage")
        storage = source.storage
        if source.big_endian and dtype.component_size > 1:
            storage = self._once(("swapped", id(storage), dtype), Swapped(storage, dtype))
        offset += source.offset * stored.itemsize // dtype.itemsize
        return LazyTensor(dtype, shape, stride, offset, storage, source.location)

    def _once(self, key: tuple[Any, ...], storage: Storage) -> Storage:
        """One object per adjusted storage, so that ties survive."""
        return self._adjusted.setdefault(key, storage)

    def _tensor_v2(
        self, source: Any, offset: Any, size: Any, stride: Any, grad: Any, _: Any, flags: Any = None
    ) -> LazyTensor:
        tensor = self.view(source, offset, size, stride)
        return self._flagged(tensor, grad, flags) if grad or flags else tensor

    def _tensor_v3(self, *arguments: Any) -> LazyTensor:
        source, offset, size, stride, grad, _, dtype, *flags = arguments
        tensor = self.view(source, offset, size, stride, dtype_of(dtype))
        return self._flagged(tensor, grad, flags[0] if flags else None)

    def _flagged(self, tensor: LazyTensor, grad: Any, flags: Any) -> LazyTensor:
        if flags:
            neg, conj = bool(flags.get("neg")), bool(flags.get("conj"))
            negated = Negated(tensor.storage, tensor.dtype, neg=neg, conj=conj)
            tensor.storage = self._once((neg, conj, id(tensor.storage), tensor.dtype), negated)
        tensor.requires_grad = bool(grad)
        return tensor

    def _quantized(self, reference: Any, offset: Any, size: Any, stride: Any, *rest: Any) -> Any:
        dtype, shape = self.storage_of(reference).dtype, shape_of(size)
        scheme, *quantizer = rest[0]
        if dtype is None or not dtype.name.startswith("q"):
            raise TypeError("a quantized tensor over a plain storage")
        if per_byte := dtypes.ELEMENTS_PER_BYTE.get(dtype.name):
            size, stride = (-(-math.prod(shape) // per_byte),), (1,)
        integers = self.view(reference, offset, size, stride)
        if scheme.name == "per_tensor_affine":
            scale, zero_point = quantizer
            return Composite(scheme.name, dtype, shape, (integers,), (scale + 0.0, zero_point + 0))
        if scheme.name not in ("per_channel_affine", "per_channel_affine_float_qparams"):
            return NotImplemented
        scales, zero_points, axis = quantizer
        parts = integers, self._from_list(scales), self._from_list(zero_points)
        if axis < 0 or not parts[1].numel == parts[2].numel == shape[axis]:
            raise ValueError("scales that do not match their axis")
        return Composite(scheme.name, dtype, shape, parts, (axis,))

    def _from_list(self, values: Any) -> LazyTensor:
        """Per-channel settings as a tensor. Early files hold them as lists."""
        if isinstance(values, LazyTensor):
            return values
        whole = all(type(value) is int for value in self._copying(values))
        data = struct.pack(f"<{len(values)}{'q' if whole else 'd'}", *values)
        dtype = dtypes.INT64 if whole else dtypes.FLOAT64
        return LazyTensor.dense(dtype, (len(values),), MemoryStorage(data))

    def _from_numpy(self, array: Any, dtype: Any, device: Any, *_: Any) -> Any:
        """A tensor from a device without storages (XLA), as a numpy array inside the pickle."""
        _, shape, element, is_fortran, data = array.state
        if isinstance(data, ByteString):
            data = data.raw
        if (stored := dtypes.of_numpy_code(element.arguments[0])) is None:
            raise TypeError("an array of no numbers")
        source = StorageRef(
            stored, MemoryStorage(data), str(device), 0, len(data) // stored.itemsize
        )
        source.big_endian = element.state[1] == ">"
        shape = shape_of(shape)
        stride = column_major(shape) if is_fortran else row_major(shape)
        tensor, wanted = self.view(source, 0, shape, stride), dtype_of(dtype)
        if wanted is not stored:  # bfloat16 travels as float32
            if not stored.kind == wanted.kind == "float":
                return NotImplemented
            from ckpttool._tensor.computed import cast_storage

            tensor.storage = cast_storage(tensor.storage, stored, wanted, "a tensor")
            tensor.dtype = wanted
        return tensor

    def _from_type(self, function: Any, cls: Any, arguments: Any, state: Any) -> Any:
        """A subclass, or an ordinary tensor with attributes."""
        inner = self.call(function, arguments)
        name = cls.name if isinstance(cls, Global) else ""
        if name == "ShardedTensor":
            return partial_tensor(getattr(inner, "dtype", None), getattr(inner, "shape", None))
        if name == "NestedTensor" and isinstance(inner, Instance):  # as torch 2.4 saves one
            fields = Instance(cls, (), state=state).attributes
            values, offsets = inner.arguments
            lengths = fields.get("_lengths")
            return _jagged({**fields, "values": values, "offsets": offsets, "lengths": lengths})
        if name == "DTensor" and isinstance(inner, Hollow):
            return _whole_dtensor(inner, Instance(cls, (), state=state).attributes)
        return _inner_tensor(inner)


def shape_of(size: Any) -> Shape:
    shape = _integers(size)
    return _geometry(shape, (0,) * len(shape))[0]


def _integers(numbers: Any) -> Shape:
    if len(numbers) > limits.DIMENSIONS:
        raise ValueError(f"more than {limits.DIMENSIONS} dimensions")
    for number in numbers:
        if type(number) is not int:
            raise TypeError("a size or stride that is no integer")
    return tuple(numbers)


@functools.lru_cache(maxsize=4096)  # a model has few distinct shapes
def _geometry(shape: Shape, stride: Shape) -> tuple[Shape, Shape, int]:
    """The checked shape and stride, and the elements that they span."""
    if not all(0 <= number < 1 << 63 for number in shape + stride):
        raise ValueError("an impossible size or stride")
    if math.prod(filter(None, shape)) >= 1 << 63:
        raise ValueError("an impossible shape")
    return shape, stride, extent(shape, stride)


def dtype_of(named: Any) -> DType:
    if not isinstance(named, Global) or named.name not in dtypes.BY_NAME:
        raise TypeError(f"unknown dtype {describe(named)}")
    return dtypes.BY_NAME[named.name]


def storage_dtype(named: Any) -> DType | None:
    """The dtype of a storage class; None for an untyped one."""
    if not isinstance(named, Global):
        raise TypeError("a storage type that is no class")
    if named.name in ("UntypedStorage", "_UntypedStorage"):
        return None
    return dtypes.BY_STORAGE_CLASS[named.name]


def _dressed(made: Any, name: str, arguments: tuple[Any, ...]) -> Any:
    if made is NotImplemented:
        return made
    module, _, function = name.rpartition(".")
    return dataclasses.replace(made, pickled_as=Instance(Global(module, function), arguments))


def _inner_tensor(inner: Any = None, *_: Any) -> Any:
    return inner if isinstance(inner, AnyTensor) else NotImplemented


def _device_tensor(inner: Any, dtype: Any, device: Any, *_: Any) -> Any:
    if not isinstance(inner, LazyTensor) or inner.dtype is not dtype_of(dtype):
        return NotImplemented
    return dataclasses.replace(inner, location=device if isinstance(device, str) else "cpu")


def _tensors(parts: Any) -> tuple[LazyTensor, ...]:
    if not all(isinstance(part, LazyTensor) for part in parts):
        raise TypeError("a part that is no tensor")
    return tuple(parts)


def _sparse(layout: Any, data: Any) -> Composite:
    name = (layout.name if isinstance(layout, Global) else layout.arguments[0]).removeprefix(
        "torch."
    )
    count = _SPARSE_PARTS[name]
    parts = _tensors(data[:count])
    coalesced = tuple(flag and bool(flag) for flag in data[count + 1 : count + 2])
    return Composite(name, parts[-1].dtype, shape_of(data[count]), parts, coalesced)


def _nested(buffer: Any, sizes: Any, strides: Any, offsets: Any) -> Composite:
    parts = _tensors((buffer, sizes, strides, offsets))
    return Composite("nested", parts[0].dtype, parts[0].shape, parts)


def _jagged(fields: Any) -> Composite:
    lengths = [] if fields.get("lengths") is None else [fields["lengths"]]
    parts = _tensors((fields["values"], fields["offsets"], *lengths))
    ragged = _integers([fields.get("_ragged_idx", 1)])
    return Composite("jagged", parts[0].dtype, parts[0].shape, parts, ragged)


def _meta(dtype: Any, size: Any, *_: Any) -> Hollow:
    return meta_tensor(dtype_of(dtype), shape_of(size))


def _wrapper_subclass(cls: Any, dtype: Any, size: Any, *_: Any) -> Hollow:
    return subclass_tensor(describe(cls), dtype_of(dtype), shape_of(size))


def _whole_dtensor(declared: Hollow, attributes: dict[Any, Any]) -> AnyTensor:
    local, spec = attributes.get("_local_tensor"), attributes.get("_spec")
    placements = spec.attributes.get("placements", ()) if isinstance(spec, Instance) else ()
    # A Partial placement has the full shape, but still awaits a sum over the ranks.
    pending = any("Partial" in describe(placement) for placement in placements[:64])
    if isinstance(local, LazyTensor) and local.shape == declared.shape and not pending:
        return local
    return partial_tensor(declared.dtype, declared.shape)
