"""torch's own quantized tensors, bare or in the state dicts of its quantized modules."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from ckpttool._base.keys import join, leaf, parent
from ckpttool._tensor.assembled import reshaped
from ckpttool._tensor.dtypes import BY_NAME, FLOAT32
from ckpttool._tensor.lazy import Composite, LazyTensor
from ckpttool._weights.dequantizing.stored import Packed, Stored
from ckpttool._weights.transforms.base import computed

METHOD = ""
KNOWN = ()

_INTEGERS = {"qint8": "int8", "quint8": "uint8", "qint32": "int32"}
_PACKED = r"(^|\.)_packed_params\._packed_(params|weight)$"  # a Linear's, or an Embedding's


def layers(stored: Stored) -> Iterator[Packed]:
    found = [layer for item in stored.entries.items() for layer in _layers_at(stored, *item)]
    yield from found
    # These say how activations were rounded, which a plain model does not do.
    pairs = (stored.present(one, ("scale", "zero_point")) for one in stored.ending_in("zero_point"))
    unused = [key for pair in pairs if pair[1:] for key in pair]
    unused += (k for k, value in stored.entries.items() if leaf(k) == "bias" and value is None)
    if found and unused:
        yield Packed("torch", tuple(unused), {})


def _layers_at(stored: Stored, key: str, value: Any) -> Iterator[Packed]:
    if re.search(_PACKED, key):
        module = parent(parent(key))
        weight, bias = value if type(value) is tuple and len(value) == 2 else (value, None)
        made = {join(module, "weight"): _plain(stored, key, weight), join(module, "bias"): bias}
        sources = key, *stored.present(parent(key), ["dtype"])
        scheme = f"torch {weight.dtype.name}"
        yield Packed(scheme, sources, {k: one for k, one in made.items() if one is not None})
    elif isinstance(value, Composite) and value.family == "quantized":
        yield Packed(f"torch {value.dtype.name}", (key,), {key: _plain(stored, key, value)})


def _plain(stored: Stored, key: str, value: Any) -> LazyTensor:
    if isinstance(value, LazyTensor):  # dynamic quantization to float16 keeps plain values
        return value
    if not isinstance(value, Composite) or value.dtype.name not in _INTEGERS or not value.numel:
        raise stored.not_understood(f"the packing of {key}")
    integers, *channels = value.parts
    codes = dataclasses.replace(integers, dtype=BY_NAME[_INTEGERS[value.dtype.name]])
    shape, axis = value.shape, value.settings[0] if channels else 0
    if channels and not (0 <= axis < len(shape) and all(x.numel == shape[axis] for x in channels)):
        raise stored.not_understood(f"scales that do not suit {key}")

    def compute(blocks: Iterator[Any]) -> Any:
        values = next(blocks).astype("float32")
        scale, zero = [one.astype("float32") for one in blocks] or value.settings
        if channels and axis:
            values = values.reshape(-1, *shape[1:])
            scale, zero = (one.reshape(-1, *[1] * len(shape[axis + 1 :])) for one in (scale, zero))
        return (values - zero) * scale

    tables = [reshaped(one, (one.numel,)) for one in channels]
    by_row, whole = ([], tables) if axis else (tables, [])
    rows = shape[0] if shape else 1
    return computed([codes, *by_row], compute, shape, key, rows=rows, dtype=FLOAT32, shared=whole)
