"""Refusing weights that cannot be written or loaded."""

from collections.abc import Mapping
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.keys import leaf
from ckpttool._base.options import phrase
from ckpttool._base.text import counted
from ckpttool._tensor.lazy import AnyTensor, Hollow, LazyTensor
from ckpttool._tensor.storage import Storage
from ckpttool._tensor.tree import (
    PLAIN_CLASSES,
    Global,
    Instance,
    StorageRef,
    Unread,
    describe,
    is_torch_constant,
    walk,
)
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.exclude import how_to_exclude


def check_usable(weights: StateDict, name: str) -> None:
    if not weights.entries:
        hint = phrase("narrow the {exclude} globs")
        raise CheckpointError(f"every key of {name} is excluded", code="bad-rule", hint=hint)
    refuse_absent_values(weights.entries, name)
    refuse_objects(weights, name)


def refuse_absent_values(entries: Mapping[str, Any], name: str) -> None:
    """Refuse tensors whose values are somewhere else."""
    hollow = [key for key, value in entries.items() if isinstance(value, Hollow)]
    if hollow:
        first, others = entries[hollow[0]], len(hollow) - 1
        more = f" ({counted(others, 'other key')} too)" if others else ""
        hint = first.remedy
        if others < 4:
            hint = phrase("{}, or leave it out with {}", hint, how_to_exclude(hollow, entries))
        message = f"{hollow[0]} in {name} is {first.reason}{more}"
        raise CheckpointError(message, code="no-values", hint=hint)
    tensors = {key: value for key, value in entries.items() if isinstance(value, LazyTensor)}
    empty = [key for key, value in tensors.items() if value.shape == (0,)]
    if len(empty) > 1 and (
        len(empty) == len(tensors)
        or (
            any("weight" in leaf(key) for key in empty)
            and not any("weight" in leaf(k) and len(v.shape) > 1 for k, v in tensors.items())
        )
    ):
        raise CheckpointError(
            f"{name} holds ZeRO-3 placeholders: {counted(len(empty), 'weight')} of shape [0]",
            code="zero-placeholders",
            hint="run DeepSpeed's zero_to_fp32.py on the checkpoint folder, and use its output",
        )


def refuse_objects(weights: StateDict, name: str) -> None:
    """Refuse entries that only their own class could rebuild."""
    values = {
        key: value for key, value in weights.entries.items() if not isinstance(value, AnyTensor)
    }
    if _first_object(values) is not None:
        # Entries that share one large structure are not each worth a walk.
        found = {key: _first_object(value) for key, value in list(values.items())[:1000]}
        keys = [key for key, item in found.items() if item is not None] or list(values)[1000:]
        raise CheckpointError(
            f"{keys[0]} in {name} holds {describe(found.get(keys[0]))}, "
            "which cannot be loaded without running the file's code",
            code="unsupported-value",
            hint=phrase(
                "if the model can do without, use {}", how_to_exclude(keys, weights.entries)
            ),
        )
    unusual = [entry for entry in (weights.metadata or {}).values() if entry != {"version": 1}]
    if (item := _first_object(unusual)) is not None:
        raise CheckpointError(
            f"the _metadata in {name} holds {describe(item)}, which is not plain data",
            code="unsupported-value",
            hint="save dict(model.state_dict()) instead, which has no _metadata",
        )


def _first_object(root: Any) -> Any:
    for value in walk(root):
        if isinstance(value, Instance):
            if value.class_name not in PLAIN_CLASSES or value.is_new or value.state is not None:
                return value
        elif isinstance(value, Global):
            if not is_torch_constant(value):
                return value
        elif isinstance(value, int):
            if value.bit_length() > 2030:  # needs an opcode that weights_only lacks
                return value
        elif isinstance(value, (frozenset, Hollow, StorageRef, Storage, Unread)):
            return value
    return None
