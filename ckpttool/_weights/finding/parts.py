"""Telling the parts of a training checkpoint apart by their structure."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

from ckpttool._base.keys import first_segments, is_extra_state, leaf, parent
from ckpttool._conventions import names
from ckpttool._tensor import dtypes
from ckpttool._tensor.lazy import AnyTensor, LazyTensor
from ckpttool._tensor.tree import Instance, is_torch_constant, name_text, saved_metadata, walk
from ckpttool._weights.finding.pickled_modules import is_pickled_module
from ckpttool._weights.state_dict import Metadata, StateDict


def mapping_of(value: Any) -> dict[Any, Any] | None:
    """A dict, or the entries of a dict subclass."""
    if isinstance(value, Instance):
        return value.entries or None
    return value if isinstance(value, dict) else None


def training_state(value: Any) -> str | None:
    """What `value` is, if it is the state of an optimizer, a scheduler or a generator."""
    if is_pickled_module(value):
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
    if all(
        not item.shape or leaf(name_text(key)) in names.OPTIMIZER_SLOTS for key, item in tensors()
    ):
        return "optimizer state"
    by_size = all(
        _is_bytes(item) and item.numel in names.GENERATOR_SIZES for _, item in tensors()
    ) and any(item.shape == names.GENERATOR_SIZES[:1] for _, item in tensors())
    if by_size or all(is_generator_state(key, item) for key, item in tensors()):
        return "random generator state"
    return None


def is_generator_state(key: Any, value: Any) -> bool:
    return (
        _is_bytes(value)
        and "." not in name_text(key)
        and bool(re.search(names.GENERATOR, name_text(key)))
    )


def _is_bytes(value: Any) -> bool:
    return (
        isinstance(value, AnyTensor) and value.dtype is dtypes.UINT8 and len(value.shape or ()) == 1
    )


def holds_tensors(value: Any) -> bool:
    """Whether `value` is a mapping with a named tensor directly in it."""
    items = (mapping_of(value) or {}).items()
    return any(isinstance(item, AnyTensor) and isinstance(key, str) for key, item in items)


def looks_like_weights(value: Any) -> bool:
    """Whether `value` is a pickled module, or holds a tensor that is named as a parameter is."""
    for item in walk(value):
        if is_pickled_module(item):
            return True
        tensors = (k for k, v in (mapping_of(item) or {}).items() if isinstance(v, AnyTensor))
        if any(isinstance(key, str) and re.search(names.PARAMETER, key) for key in tensors):
            return True
    return False


def as_weights(value: Any) -> StateDict:
    """A mapping that `holds_tensors`, as flat weights. What belongs to no module is a stray."""
    entries, strays = {}, {}
    mapping = mapping_of(value) or {}
    metadata = _metadata(saved_metadata(value))

    @functools.cache
    def modules() -> set[str]:
        """The first segments of the paths that are known to be modules."""
        tensors = (k for k, v in mapping.items() if isinstance(v, AnyTensor) and v.shape != ())
        paths = (*(parent(key) for key in tensors if isinstance(key, str)), *(metadata or ()))
        return set(first_segments(paths)) - {""}

    for key, item in mapping.items():
        if type(key) is str and "." in key and type(item) is LazyTensor:
            entries[key] = item
        elif not isinstance(key, str) or not _belongs_to_a_module(key, item, modules):
            strays[name_text(key)] = item
        elif (
            metadata is None
            and is_generator_state(key, item)
            and item.numel in names.GENERATOR_SIZES
        ):
            strays[key] = item
        else:
            entries[str(key)] = item
    return StateDict(entries=entries, metadata=metadata, strays=strays)


def _belongs_to_a_module(key: str, value: Any, modules: Callable[[], set[str]]) -> bool:
    """Whether a state dict could have this entry, unlike an `epoch` saved among the weights."""
    if isinstance(value, AnyTensor) or is_extra_state(key) or is_torch_constant(value):
        return True
    if leaf(key) == "_packed_params":  # a quantized module's
        return True
    if "." not in key:
        return False
    # A dot proves little, since `teacher_0.999` may be a set of weights and `mAP_0.5` a score.
    if not leaf(key).isidentifier() and not isinstance(value, (tuple, list)):
        return False
    if key.partition(".")[0] in modules() or not (mapping_of(value) or is_pickled_module(value)):
        return True
    return bool(modules()) and not looks_like_weights(value)


def _metadata(saved: Any) -> Metadata | None:
    if not isinstance(saved, dict):
        return None
    return {str(k): v for k, v in saved.items() if isinstance(k, str) and isinstance(v, dict)}
