"""The refusal of a model's folder whose keys are not those of its config."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ckpttool._base.hints import Words, phrase, spelt
from ckpttool._base.notes import Note
from ckpttool._base.options import Option
from ckpttool._base.text import clipped
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.folders.companions import Companions, Saved
from ckpttool._io.folders.sub_models import prefix_of
from ckpttool._io.local import LocalPath
from ckpttool._io.location import Location
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._weights.config_keys import stated
from ckpttool._weights.config_keys.reference import against_the_reference
from ckpttool._weights.config_keys.stated import Config, Shapes


def other_keys_notes(
    entries: Mapping[str, Any], companions: Companions, source: Checkpoint
) -> list[Note]:
    config, folder, shapes = companions.config, companions.config_folder, _shapes(entries)
    if not (config and folder and shapes):
        return []
    if absent := [
        p for p in companions.parts if not any(k.startswith(prefix_of(p)) for k in shapes)
    ]:
        reason: str | None = f"its module {absent[0]} would have no weights"
        hint: Words = "convert the whole folder that sentence-transformers saved, or write a file"
    elif "peft_type" in config:
        reason = next(_against_peft(shapes), None)
        hint = "write a file, or save the adapter with save_pretrained"
    elif {"model_type", "_class_name"} & config.keys():
        reason = next(_doubts(shapes, config, companions.saved, source), None)
        hint = _hint(shapes, config, folder)
    else:
        return []
    message = f"the keys are not those of the model whose config is in {folder.name}"
    return [Note("other-keys", f"{message}: {clipped(reason, 300)}", hint)] if reason else []


def _hint(shapes: Shapes, config: Config, folder: Location) -> Words:
    if any(re.search(stated.UNMERGED, key) for key in shapes):
        return phrase("merge the LoRA layers first, with {fold}")
    if stated.METAS_EMBEDDING in shapes:  # renamed alone, they would load and be wrong
        return phrase("Meta's code also orders the rows of q and k otherwise; `{port}` maps both")
    if "model_type" not in config or "auto_map" in config or not isinstance(folder, LocalPath):
        return "write a file instead, or take the config of the right model"
    asking = spelt([Option("model", (f"hf:{folder.name}",)), Option("auto")])
    return phrase("{} asks the model itself, and writes only if the keys fit", asking)


def _against_peft(shapes: Shapes) -> Iterator[str]:
    """peft looks for `base_model.model.fc.lora_A.weight`, with no adapter's name in it."""
    for key in shapes:
        is_named = re.search(r"\.lora_[AB]\.[^.]+\.weight$", key)
        if is_named or (".lora" in key and not key.startswith("base_model.model.")):
            yield f"peft would pass over {key}"


def _doubts(shapes: Shapes, config: Config, saved: Saved, source: Checkpoint) -> Iterator[str]:
    yield from _evident_doubts(shapes, config)
    reference, is_source = _shapes(saved.entries), saved.is_source
    if is_source and reference == shapes:
        return
    was_quantized = "quantization_config" in (source.beside.settings_if_sound() or ())
    if was_quantized and "quantization_config" not in config:  # its codes and scales are gone
        reference = {}
    if reference and not any(_evident_doubts(reference, config)):  # else it is being mended
        yield from against_the_reference(shapes, reference, config, is_source=is_source)
    elif "model_type" in config:
        yield from stated.against_the_sizes(shapes, config)


def _evident_doubts(shapes: Shapes, config: Config) -> Iterator[str]:
    if "auto_map" not in config:  # a model's own code may name its modules as it likes
        yield from stated.foreign_keys(shapes)
    if "model_type" in config:
        yield from stated.against_the_family(shapes, config)
        yield from stated.without_a_head(shapes, config)


def _shapes(entries: Any) -> Shapes:
    pairs = entries.items() if isinstance(entries, Mapping) else ()
    return {k: v.shape for k, v in pairs if isinstance(k, str) and isinstance(v, LazyTensor)}
