"""Refusing weights that cannot be written or loaded."""

from collections.abc import Mapping
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import phrase
from ckpttool._base.keys import folded, leaf, parent
from ckpttool._base.notes import Note
from ckpttool._base.text import counted, listed
from ckpttool._conventions import norms
from ckpttool._tensor.lazy import AnyTensor, Hollow, LazyTensor
from ckpttool._tensor.storage import Storage
from ckpttool._tensor.tree import (
    PLAIN_CLASSES,
    Global,
    Instance,
    Label,
    StorageRef,
    Unread,
    describe,
    is_torch_constant,
    walk,
)
from ckpttool._weights.state_dict import StateDict, saved_version
from ckpttool._weights.steps.keys import how_to_exclude


def versioned_paths(weights: StateDict, exempt: frozenset[str] | None = None) -> list[str]:
    """Return the modules that need their version in `_metadata`.

    Without it they would take the weights for old ones, and upgrade them wrongly.
    """
    paths = [
        path for path in weights.metadata or () if (saved_version(weights.metadata, path) or 1) > 1
    ]
    if exempt is not None or not paths:
        return [path for path in paths if path not in (exempt or ())]
    # Without classes, a norm layer is one at version 2 with nothing but a norm layer's vectors.
    others = {parent(path) for path in weights.metadata or () if path} | {
        parent(key)
        for key, value in weights.entries.items()
        if leaf(key) not in norms.TENSORS or len(getattr(value, "shape", None) or ()) > 1
    }
    return [path for path in paths if path in others or saved_version(weights.metadata, path) != 2]


def dropped_version_notes(weights: StateDict) -> list[Note]:
    """Warn of the module versions that are lost in a format without `_metadata`."""
    if not (paths := versioned_paths(weights)):
        return []
    message = f"this format drops module versions, so {listed(folded(paths))} may load wrongly"
    return [Note("version-dropped", message, "write a .pth file to keep them")]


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
        first = entries[hollow[0]]
        alike = [key for key in hollow[1:] if entries[key].reason == first.reason]
        more = f"; so {'are' if alike[1:] else 'is'} {listed(folded(alike), 12)}" if alike else ""
        hint, them = first.remedy, "them" if hollow[1:] else "it"
        # Leaving out most of a model is no remedy for having one rank's part of it.
        if len(hollow) < 5 or (first.shape is None and len(hollow) < len(entries)):
            hint = phrase(
                "{}, or leave {} out with {}", hint, them, how_to_exclude(hollow, entries)
            )
        message = f"{hollow[0]} in {name} is {first.reason}{more}"
        raise CheckpointError(message, code=first.code, hint=hint)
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
            hint="the weights are in DeepSpeed's *_optim_states.pt files; pass the folder that "
            "holds those, which is usually named global_stepN",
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
        elif isinstance(value, Label):  # it was never read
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
