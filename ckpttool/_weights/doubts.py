"""Warnings about weights that load, but may not be what the user wants."""

import struct
from collections.abc import Iterable, Mapping
from typing import Any

from ckpttool._base.keys import folded, join, parent
from ckpttool._base.limits import MIB
from ckpttool._base.notes import Note
from ckpttool._base.options import SOME_DATA, SOME_MODEL, Option, either, flag, words
from ckpttool._base.text import counted, listed, shell_line
from ckpttool._conventions.norms import MEAN, VARIANCE
from ckpttool._io.folders.beside import ADAPTER_CONFIG
from ckpttool._tensor.distant.schedule import expecting, is_distant
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.views import packed
from ckpttool._weights.lora.keys import is_adapter
from ckpttool._weights.state_dict import StateDict

_ONE = {
    "float64": struct.pack("<d", 1),
    "float32": struct.pack("<f", 1),
    "float16": struct.pack("<e", 1),
    "bfloat16": struct.pack("<f", 1)[2:],
}


def update_bn_hint(file: str, options: Iterable[Option] = ()) -> str:
    specs = Option("model", (SOME_MODEL,)), Option("data", (SOME_DATA,)), Option("update_bn", ())
    line = shell_line(["ckpttool", "validate", file, *words([*options, *specs])])
    return either("ckpttool.update_bn(loader, model)", line)


def statistics_notes(entries: Mapping[str, Any], counters: Iterable[Any], hint: str) -> list[Note]:
    """Doubts about BatchNorm statistics, and about the AveragedModel that `counters` belong to.

    This reads the few small tensors that it judges.
    """
    notes, counters = [], list(counters)
    if any(_is_filled_with(counter, bytes(8)) for counter in counters):
        message = (
            "n_averaged is 0: nothing was averaged, so these are the weights from before SWA began"
        )
        notes.append(Note("never-averaged", message, "call update_parameters during training"))
    layers = [parent(key) for key in entries if key.endswith(MEAN)]
    fresh = _fresh_among(entries, layers)
    if fresh:
        message = (
            f"BatchNorm statistics were never updated (mean 0, variance 1) in {len(fresh)} of "
            f"{counted(len(layers), 'layer')}: {listed(folded(fresh), 3)}"
        )
        notes.append(Note("bn-never-updated", message, hint))
    elif layers and counters:
        message = (
            "averaged weights need new BatchNorm statistics, "
            "and the file cannot show whether update_bn ran"
        )
        notes.append(Note("bn-unknown", message, hint))
    return notes


def _fresh_among(entries: Mapping[str, Any], layers: list[str]) -> list[str]:
    """Each layer of a remote file takes a request, so there the first or the last must be fresh."""
    found = (entries.get(join(layer, name)) for layer in layers for name in (MEAN, VARIANCE))
    tensors = [one for one in found if isinstance(one, LazyTensor) and one.nbytes <= MIB]
    is_remote = bool(tensors) and is_distant(tensors[0].storage)
    if is_remote and not any(_is_fresh(entries, layer) for layer in (layers[0], layers[-1])):
        return []
    with expecting(map(packed, tensors)):
        return [layer for layer in layers if _is_fresh(entries, layer)]


def _is_fresh(entries: Mapping[str, Any], layer: str) -> bool:
    mean, variance = (entries.get(join(layer, name)) for name in (MEAN, VARIANCE))
    if not isinstance(variance, LazyTensor) or variance.dtype.name not in _ONE:
        return False
    return _is_filled_with(mean, b"\0") and _is_filled_with(variance, _ONE[variance.dtype.name])


def _is_filled_with(value: Any, element: bytes) -> bool:
    if not isinstance(value, LazyTensor) or not 0 < value.nbytes <= MIB:
        return False
    # Unverified, as checking a small view would mean reading all of the storage behind it.
    return packed(value).read(0, value.nbytes) == element * (value.nbytes // len(element))


def adapter_notes(state: StateDict) -> list[Note]:
    if not is_adapter(state.entries):
        return []
    return [
        Note("adapter", "these weights are a LoRA adapter, not a full model", how_to_use(state))
    ]


def how_to_use(adapter: StateDict) -> str:
    """The hint for an adapter that was taken for a model."""
    from ckpttool._weights.lora.settings import base_of

    origin = adapter.origin
    config = origin.beside.settings_if_sound(ADAPTER_CONFIG) if origin else None
    path = origin.beside.named if origin and origin.beside.named else "ADAPTER"
    command = shell_line(["ckpttool", "convert", "BASE", "merged/", flag("lora"), path])
    alpha = "" if config else f" {flag('lora_alpha')} ALPHA"
    return f"`{command}{alpha}` merges it into its base model{base_of(config)}"


def unproven(subject: str) -> Note:
    """The warning for a result that rests on `likely` steps."""
    message = f"{subject} is unproven: it rests on names, shapes and conventions, not on values"
    hint = either(
        "ckpttool.compare(new_model, old_model, batch) proves it by outputs",
        "`ckpttool compare` proves it, by running the old and the new model on one input",
    )
    return Note("unproven", message, hint)
