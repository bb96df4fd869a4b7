"""Reading an adapter's file into peft's names and settings, ready to be merged."""

from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import command, phrase
from ckpttool._base.notes import Note, withdrawn
from ckpttool._base.options import Option
from ckpttool._base.text import clipped, listed
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._tensor.tree import same_value
from ckpttool._weights.finding import select
from ckpttool._weights.finding.passed_over import for_evaluation
from ckpttool._weights.lora import keys as peft
from ckpttool._weights.lora.settings import Settings, Stated
from ckpttool._weights.quantized import parts_of_quantized
from ckpttool._weights.spellings.placing import PlacedLora, needs_placing, place
from ckpttool._weights.spellings.scales import ScaledByLayer
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.wrappers.detect import unwrap


class ReadAdapter(NamedTuple):
    entries: Mapping[str, Any]
    keys: peft.AdapterKeys
    settings: Settings
    notes: list[Note]


def read_adapter(file: Checkpoint, name: str, stated: Stated, base: StateDict) -> ReadAdapter:
    """Read the adapter in `file`, which is to be merged into `base`."""
    entries, notes = _adapter_weights(file, name)
    # peft saves the base of an adapted head too. Its codes were frozen, and the base has them.
    frozen = {key for key in parts_of_quantized(entries) if ".base_layer." in key}
    entries = {key: value for key, value in entries.items() if key not in frozen}
    found = peft.sort_keys(entries)
    if needs_placing(entries, found, file, base):
        return _as_pefts(place(entries, file, name, stated, base), name, stated, notes)
    settings = Settings(file.adapter_settings(), stated, name, found.layers)
    return ReadAdapter(entries, found, settings, notes)


def _as_pefts(placed: PlacedLora, name: str, stated: Stated, notes: list[Note]) -> ReadAdapter:
    """Return a diffusion LoRA as the adapter that peft would have saved for the base."""
    updates = {one.component.path(one.module): one for one in placed.updates}
    entries = {key: x for path, one in updates.items() for key, x in one.entries(path).items()}
    scales = {path: one.scale for path, one in updates.items()}
    settings = ScaledByLayer(scales, placed.formulas, stated, name)
    renamed = ((str(one.layer), path) for path, one in updates.items() if str(one.layer) != path)
    for pair in islice(renamed, 1):
        old, new = (clipped(one, 120) for one in pair)
        notes = [*notes, Note("respelt", f"read the names in {name}, such as {old} as {new}")]
    return ReadAdapter(entries, peft.sort_keys(entries), settings, [*notes, *placed.notes])


def _adapter_weights(file: Checkpoint, name: str) -> tuple[Mapping[str, Any], list[Note]]:
    """Return the adapter's entries in the file, and the notes on reading them."""
    choices = {one.path: one for one in for_evaluation(select.choices(file, None), file)}
    sets = {path: unwrap(one.weights).weights.entries for path, one in choices.items()}
    own = [path for path in sets if peft.has_adapter(sets[path])]
    if own and all(same_value(sets[own[0]], sets[path]) for path in own[1:]):
        file.turn_to(own[0])
        notes = withdrawn(file.notes, "frozen-left-out")  # in the base
        return sets[own[0]], [*notes, *choices[own[0]].notes]
    if own:
        line = command("convert", name, "adapter/", options=[Option("select", (own[0],))])
        message = f"{name} holds several adapters: {listed(own)}"
        advice = phrase("take one out first, with its config: `{}`", line)
        raise CheckpointError(message, code="ambiguous-weights", hint=advice)
    Settings(file.adapter_settings(), Stated(1), name)  # names another kind
    hint = "name the folder that holds adapter_model.safetensors; the base model comes first"
    raise CheckpointError(f"{name} holds no LoRA", code="no-weights", hint=hint)
