"""What makes a set of weights unusable, and what only looks wrong."""

import struct
from collections.abc import Iterable, Mapping
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.keys import folded, join, leaf, parent
from ckpttool._base.limits import MIB
from ckpttool._base.notes import Note
from ckpttool._base.text import counted, listed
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
from ckpttool._tensor.views import packed
from ckpttool._weights.rules import exclude_flags
from ckpttool._weights.state_dict import StateDict, Target, saved_version

UPDATE_BN_HINT = "ckpttool validate FILE --model SPEC --data SPEC --update-bn"

_ONE = {
    "float64": struct.pack("<d", 1),
    "float32": struct.pack("<f", 1),
    "float16": struct.pack("<e", 1),
    "bfloat16": struct.pack("<f", 1)[2:],
}
_NORM_LEAVES = {"weight", "bias", "running_mean", "running_var", "num_batches_tracked"}


def refuse_absent_values(entries: Mapping[str, Any], name: str) -> None:
    """Refuse tensors whose values are somewhere else."""
    hollow = [key for key, value in entries.items() if isinstance(value, Hollow)]
    if hollow:
        first, others = entries[hollow[0]], len(hollow) - 1
        more = f" ({counted(others, 'other key')} too)" if others else ""
        way_out = f", or leave it out with {exclude_flags(hollow, entries)}" if others < 4 else ""
        message = f"{hollow[0]} in {name} is {first.reason}{more}"
        raise CheckpointError(message, code="no-values", hint=first.remedy + way_out)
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
            hint=f"if the model can do without, use {exclude_flags(keys, weights.entries)}",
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


def statistics_notes(entries: Mapping[str, Any], counters: Iterable[Any]) -> list[Note]:
    """Doubts about BatchNorm statistics, and about the AveragedModel that `counters` belong to."""
    notes, counters = [], list(counters)
    if any(_is_filled_with(counter, bytes(8)) for counter in counters):
        message = (
            "n_averaged is 0: nothing was averaged, so these are the weights from before SWA began"
        )
        notes.append(
            Note("never-averaged", message, "warning", "call update_parameters during training")
        )
    layers = [parent(key) for key in entries if key.endswith("running_mean")]
    fresh = [layer for layer in layers if _is_fresh(entries, layer)]
    if fresh:
        message = (
            f"BatchNorm statistics were never updated (mean 0, variance 1) in {len(fresh)} of "
            f"{counted(len(layers), 'layer')}: {listed(folded(fresh), 3)}"
        )
        notes.append(Note("bn-never-updated", message, "warning", UPDATE_BN_HINT))
    elif layers and counters:
        message = (
            "averaged weights need new BatchNorm statistics, "
            "and the file cannot show whether update_bn ran"
        )
        notes.append(Note("bn-unknown", message, hint=UPDATE_BN_HINT))
    return notes


def _is_fresh(entries: Mapping[str, Any], layer: str) -> bool:
    mean, variance = (entries.get(join(layer, name)) for name in ("running_mean", "running_var"))
    if not isinstance(variance, LazyTensor) or variance.dtype.name not in _ONE:
        return False
    return _is_filled_with(mean, b"\0") and _is_filled_with(variance, _ONE[variance.dtype.name])


def _is_filled_with(value: Any, element: bytes) -> bool:
    if not isinstance(value, LazyTensor) or not 0 < value.nbytes <= MIB:
        return False
    # Unverified, as checking a small view would mean reading all of the storage behind it.
    return packed(value).read(0, value.nbytes) == element * (value.nbytes // len(element))


def adapter_notes(entries: Mapping[str, Any]) -> list[Note]:
    if 2 * sum("lora_" in key for key in entries) <= len(entries):
        return []
    hint = "load it with peft onto its base model; merge_and_unload() then gives a full one"
    return [Note("adapter", "these weights are a LoRA adapter, not a full model", "warning", hint)]


def versioned_paths(weights: StateDict, exempt: frozenset[str] | None = None) -> list[str]:
    """Modules that would take weights without a version for old ones, and upgrade them wrongly."""
    paths = [
        path for path in weights.metadata or () if (saved_version(weights.metadata, path) or 1) > 1
    ]
    if exempt is not None or not paths:
        return [path for path in paths if path not in (exempt or ())]
    # Without classes, a norm layer is one at version 2 with nothing but a norm layer's vectors.
    others = {parent(path) for path in weights.metadata or () if path} | {
        parent(key)
        for key, value in weights.entries.items()
        if leaf(key) not in _NORM_LEAVES or len(getattr(value, "shape", None) or ()) > 1
    }
    return [path for path in paths if path in others or saved_version(weights.metadata, path) != 2]


def dropped_version_notes(weights: StateDict) -> list[Note]:
    """For output in a format without `_metadata`."""
    if not (paths := versioned_paths(weights)):
        return []
    message = f"safetensors drops module versions, so {listed(folded(paths))} may load wrongly"
    return [Note("version-dropped", message, "warning", "write a .pth file to keep them")]


def missing_version_notes(weights: StateDict, target: Target) -> list[Note]:
    paths = versioned_paths(target.weights, target.exempt)
    if not (unknown := [path for path in paths if saved_version(weights.metadata, path) is None]):
        return []
    message = (
        "the weights carry no module versions, so these modules may take them for an old format "
        f"and change them: {listed(folded(unknown))}"
    )
    return [
        Note(
            "version-missing",
            message,
            "warning",
            "use a state dict from torch.save if there is one",
        )
    ]
