"""NumPy arrays as weights, where the file, or its selected part, has no tensors."""

import math
from typing import Any

from ckpttool._base import limits
from ckpttool._base.errors import damaged
from ckpttool._base.notes import Note
from ckpttool._base.text import counted
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._tensor import dtypes
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.storage import MemoryStorage, Storage
from ckpttool._tensor.tree import ByteString, Foreign, Instance, Unread, walk
from ckpttool._tensor.views import numpy_layout
from ckpttool._weights.finding import parts
from ckpttool._weights.steps import paddle


def read_arrays(checkpoint: Checkpoint, root: Any) -> None:
    """Replace each array that a dict under `root` holds by name with a tensor."""
    made: dict[int, LazyTensor | None] = {}
    count = 0
    mappings = [mapping for value in walk(root) if (mapping := parts.mapping_of(value))]
    originals = [list(mapping.items()) for mapping in mappings]  # held, so that ids stay apart
    for mapping, items in zip(mappings, originals, strict=True):
        for key, value in items:
            if isinstance(key, str) and isinstance(value, (Instance, Foreign)):
                if id(value) not in made:
                    made[id(value)] = array_as_tensor(value, key, checkpoint.name)
                # A lone number is a score, unless it is named as a module's counter is.
                if (tensor := made[id(value)]) and (tensor.shape or "." in key):
                    mapping[key], count = tensor, count + 1
    if count:
        for mapping in mappings:
            checkpoint.in_out.update(paddle.matrices(mapping, checkpoint.name))
        limits.check_tensor_count(checkpoint.name, count)
        message = f"read {counted(count, 'NumPy array')} as tensors"
        checkpoint.notes.append(Note("numpy-arrays", message))


def array_as_tensor(array: Instance | Foreign, key: str, name: str) -> LazyTensor | None:
    """The array as a tensor. None for anything but an array of numbers."""
    try:
        code, order, shape, is_fortran, data = _fields(array)
        dtype = dtypes.of_numpy_code(code)
        storage = _storage(data)
        if (
            dtype is None
            or len(shape) > limits.DIMENSIONS
            or any(type(n) is not int or not 0 <= n < 1 << 48 for n in shape)
        ):
            return None
    except (TypeError, ValueError, LookupError, AttributeError):
        return None
    shape = tuple(shape)
    if math.prod(shape) * dtype.itemsize != storage.nbytes:
        raise damaged(name, f"the array {key} has not the bytes that its shape needs")
    return numpy_layout(dtype, shape, storage, is_big_endian=order == ">", is_fortran=is_fortran)


def _fields(array: Instance | Foreign) -> tuple[str, str, Any, Any, Any]:
    """The type's code, the byte order, the shape, whether columns come first, and the data."""
    if isinstance(array, Foreign):
        live = array.value
        if type(live).__module__ != "numpy":
            raise TypeError
        return live.dtype.str[1:], live.dtype.str[0], live.shape, False, live.tobytes()
    module, _, maker = array.class_name.rpartition(".")
    if not module.startswith("numpy."):
        raise TypeError
    shape: Any
    if maker == "_frombuffer":  # protocol 5
        data, element, shape, order = array.arguments
        is_fortran = order == "F"
    elif maker == "scalar":
        (element, data), shape, is_fortran = array.arguments, (), False
    else:
        _, shape, element, is_fortran, data = array.state
    return element.arguments[0], element.state[1], shape, is_fortran, data


def _storage(data: Any) -> Storage:
    if isinstance(data, Unread):
        return data.storage
    if isinstance(data, str):  # Python 2's bytes
        data = data.raw if isinstance(data, ByteString) else data.encode("ascii")
    if not isinstance(data, (bytes, bytearray)):
        raise TypeError
    return MemoryStorage(bytes(data))
