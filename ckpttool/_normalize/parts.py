"""Telling the parts of a training checkpoint apart by their structure."""

import re
from collections.abc import Iterator
from typing import Any

from ckpttool._core import dtypes
from ckpttool._core.keys import is_extra_state, leaf
from ckpttool._core.tensors import AnyTensor
from ckpttool._core.tree import Instance, is_torch_constant, name_text, saved_metadata
from ckpttool._core.weights import Metadata, Weights
from ckpttool._normalize.modules import is_module

_OPTIMIZER_SLOTS = frozenset(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg"}
)
_RNG_NAME = re.compile(r"rng|random", re.IGNORECASE)
_RNG_SIZES = (5056, 816, 16)  # the CPU generator, and old and new CUDA ones


def mapping_of(value: Any) -> dict[Any, Any] | None:
    """A dict, or the entries of a dict subclass."""
    if isinstance(value, Instance):
        return value.entries or None
    return value if isinstance(value, dict) else None


def training_state(value: Any) -> str | None:
    """What `value` is, if it is the state of an optimizer, a scheduler or a generator."""
    if is_module(value):
        return None
    fields = mapping_of(value) or (value.attributes if isinstance(value, Instance) else None)
    if not fields:
        return None
    if "param_groups" in fields and not isinstance(fields["param_groups"], AnyTensor):
        return "optimizer state"
    if "last_epoch" in fields and fields.keys() & {"base_lrs", "_last_lr", "_schedulers"}:
        return "scheduler state"
    kind = _state_by_tensors(fields)
    # With nested parts it is a container, however its own loose tensors look.
    if kind and not any(isinstance(item, (dict, Instance)) for item in fields.values()):
        return kind
    return None


def _state_by_tensors(fields: dict[Any, Any]) -> str | None:
    def tensors() -> Iterator[tuple[Any, Any]]:  # lazily: a model's first weight ends each test
        return ((key, item) for key, item in fields.items() if isinstance(item, AnyTensor))

    if not any(item.shape for _, item in tensors()):
        return None
    if all(not item.shape or leaf(name_text(key)) in _OPTIMIZER_SLOTS for key, item in tensors()):
        return "optimizer state"
    by_size = all(_is_bytes(item) and item.numel in _RNG_SIZES for _, item in tensors()) and any(
        item.shape == _RNG_SIZES[:1] for _, item in tensors()
    )
    if by_size or all(is_generator_state(key, item) for key, item in tensors()):
        return "random generator state"
    return None


def is_generator_state(key: Any, value: Any) -> bool:
    return _is_bytes(value) and "." not in name_text(key) and bool(_RNG_NAME.search(name_text(key)))


def _is_bytes(value: Any) -> bool:
    return (
        isinstance(value, AnyTensor) and value.dtype is dtypes.UINT8 and len(value.shape or ()) == 1
    )


def holds_tensors(value: Any) -> bool:
    """Whether `value` is a mapping with a named tensor directly in it."""
    items = (mapping_of(value) or {}).items()
    return any(isinstance(item, AnyTensor) and isinstance(key, str) for key, item in items)


def belongs_to_a_module(key: Any, value: Any) -> bool:
    """Whether a state dict could have this entry, unlike an `epoch` saved among the weights."""
    if not isinstance(key, str):
        return False
    if isinstance(value, AnyTensor) or "." in key or is_extra_state(key):
        return True
    return is_torch_constant(value) or key == "_packed_params"  # a quantized module at the top


def as_weights(value: Any) -> Weights:
    """A mapping that `holds_tensors`, as flat weights."""
    entries, strays = {}, {}
    mapping = mapping_of(value) or {}
    metadata = _metadata(saved_metadata(value))
    for key, item in mapping.items():
        if type(key) is str and "." in key:
            entries[key] = item
        elif not belongs_to_a_module(key, item):
            strays[name_text(key)] = item
        elif metadata is None and is_generator_state(key, item) and item.numel in _RNG_SIZES:
            strays[key] = item
        else:
            entries[str(key)] = item
    return Weights(entries=entries, metadata=metadata, strays=strays)


def _metadata(saved: Any) -> Metadata | None:
    if not isinstance(saved, dict):
        return None
    return {str(k): v for k, v in saved.items() if isinstance(k, str) and isinstance(v, dict)}
