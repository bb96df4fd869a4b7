"""Checking that a peft model scales an adapter as its training did, which no tensor shows."""

import math

from torch import nn

from ckpttool._base.errors import CheckpointError
from ckpttool._base.keys import folded
from ckpttool._base.notes import Note
from ckpttool._base.text import listed
from ckpttool._weights.lora.keys import sort_keys
from ckpttool._weights.lora.settings import Settings, Stated
from ckpttool._weights.state_dict import StateDict


def scale_notes(model: nn.Module, adapter: StateDict) -> list[Note]:
    """`adapter` has the model's own keys. Without its config, nothing can be said."""
    origin = adapter.origin
    if not origin or not (config := origin.adapter_settings(must_be_sound=False)):
        return []
    found, modules, odd = sort_keys(adapter.entries), dict(model.named_modules()), {}
    try:
        settings = Settings(config, Stated(), origin.name, found.layers)
    except CheckpointError:  # a variant, whose scale follows rules of its own
        return []
    for module, layer in found.layers.items():
        key = layer.get("down") or layer.get("embedding down") or ""
        scales = getattr(modules.get(key.partition(".lora_")[0]), "scaling", None)
        if isinstance(scales, dict) and (rank := adapter.entries[key].shape[0]):
            wanted = settings.stated_scale(module, rank)
            own = next((scales[name] for name in found.names if name in scales), wanted)
            if not math.isclose(own, wanted):
                odd[module] = own, wanted
    if not odd:
        return []
    ours, theirs = next(iter(odd.values()))
    message = (
        f"the model scales the LoRA by {ours:g}, and the config of {origin.name} by "
        f"{theirs:g}, in {listed(folded(odd), 2)}"
    )
    return [Note("adapter-setting", message, "build the model with that lora_alpha and use_rslora")]
