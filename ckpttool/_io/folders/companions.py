"""The files that go into a model's folder with the weights: its config and its tokenizer."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool._base.notes import Note
from ckpttool._base.options import flag
from ckpttool._base.text import listed, shell_line
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.folders import config
from ckpttool._io.folders.beside import ADAPTER_CONFIG, CONFIG, Beside
from ckpttool._io.location import Location
from ckpttool._tensor.storage import MemoryStorage, Storage

# Only these names are ever copied, so no code and nothing of the optimizer is.
_TOKENIZER = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "vocab.json", "vocab.txt", "merges.txt", "bpe.codes", "normalizer.json", "tekken.json",
    "tokenizer.model", "tiktoken.model", "qwen.tiktoken", "spiece.model", "spm.model",
    "sentencepiece.bpe.model", "source.spm", "target.spm",
)  # fmt: skip
_TEMPLATES = ("chat_template.jinja", "chat_template.json")
_MORE_TEMPLATES = "additional_chat_templates"
_SETTINGS = (
    "generation_config.json", "preprocessor_config.json", "processor_config.json",
    "video_preprocessor_config.json",
)  # fmt: skip
# Meta's names, and peft's or a LightningModule's prefix.
_NOT_TRANSFORMERS = r"tok_embeddings\.|base_model\.model\.|model\.model\.embed_tokens\."


class Companions(NamedTuple):
    files: Mapping[str, Storage] = {}  # by name
    stem: str = "model"  # of the weights' own files
    notes: Sequence[Note] = ()


def companions_of(
    source: Checkpoint, entries: Mapping[str, Any], *, is_adapter: bool
) -> Companions:
    """What lies beside the source, with a config that is true of these `entries`."""
    beside, name = source.beside, ADAPTER_CONFIG if is_adapter else CONFIG
    places: dict[str, Location] = {}
    files: dict[str, Storage] = {}

    def take(home: Beside, folder: Location | None, names: Sequence[str]) -> None:
        for one in names if folder else ():
            if folder and one not in files and (file := home.open_in(folder, one)):
                files[one], places[one] = file, folder

    settings, notes = beside.settings(name), []
    changes: list[str] = []
    take(beside, beside.folder_with(name), [name])
    if settings is None:
        notes.append(_no_config(source.name, name))
    elif not is_adapter:
        true, changes = config.made_true(settings, entries, _task_of(source))
        if changes:
            files[name] = MemoryStorage(json.dumps(true, indent=2).encode() + b"\n")
            notes.append(Note("config-changed", f"in {name}, {listed(changes, 8)}"))
        notes += _doubts(settings, entries, source.name, places[name].name)
    # An adapter's tokenizer is the one that it was trained with, and may have more tokens.
    homes = [*(adapter.beside for adapter in reversed(source.adapters.values())), beside]
    if beside.given and not any(change.startswith("vocab_size") for change in changes):
        homes.insert(0, Beside(given=beside.given, files=beside.files))
    for home in homes:
        if folder := home.folder_with(*_TOKENIZER):
            more = folder.child(_MORE_TEMPLATES).listing() or ()
            more = [f"{_MORE_TEMPLATES}/{one}" for one in more if one.endswith(".jinja")]
            take(home, folder, [*_TOKENIZER, *_TEMPLATES, *more])
            break
    else:
        take(beside, beside.folder_with(*_TEMPLATES), _TEMPLATES)
    for one in _SETTINGS:
        take(beside, beside.folder_with(one), [one])
    for folder_name in dict.fromkeys(place.name for place in places.values()):
        own = [one for one, place in places.items() if place.name == folder_name]
        notes.insert(0, Note("copied", f"copied {listed(own, 8)} from {folder_name}"))
    is_diffusers = settings is not None and "_diffusers_version" in settings
    stem = "adapter_model" if is_adapter else "diffusion_pytorch_model" if is_diffusers else "model"
    return Companions(files, stem, notes)


def _task_of(source: Checkpoint) -> Any:
    """What the last adapter was trained for, by its config."""
    last = [*source.adapters.values()][-1:] or [source]
    return (last[0].beside.settings_if_sound(ADAPTER_CONFIG) or {}).get("task_type")


def _no_config(source: str, name: str) -> Note:
    message = f"no {name} is beside {source}, and from_pretrained needs one"
    hint = f"`ckpttool convert {flag('config_from')} FOLDER` takes that of the base model"
    return Note("no-config", message, hint if name == CONFIG else "copy it from the adapter")


def _doubts(
    settings: Mapping[str, Any], entries: Mapping[str, Any], source: str, folder: str
) -> list[Note]:
    notes = []
    if "auto_map" in settings:
        message = "the config names the model's own code (auto_map), and no code is copied"
        notes.append(Note("code-not-copied", message, f"if you trust it, copy it from {folder}"))
    odd = next((key for key in entries if re.match(_NOT_TRANSFORMERS, key)), None)
    unmerged = next((key for key in entries if ".lora_A." in key), None)
    if (odd := unmerged or odd) and "model_type" in settings:
        message = f"transformers has no key {odd}, so from_pretrained would leave random weights"
        words = ["ckpttool", "fix", source, flag("model"), f"hf:{folder}", flag("auto")]
        hint = f"`{shell_line(words)} -o fitted/` writes a folder only if the keys fit"
        hint = f"merge the LoRA layers first, with {flag('fold')}" if unmerged else hint
        notes.append(Note("other-keys", message, hint))
    return notes


def stale_notes(folder: Location, companions: Companions) -> list[Note]:
    """Warn of a config or tokenizer that was in the output before, and that nothing replaced."""
    ours = {CONFIG, ADAPTER_CONFIG, *_TOKENIZER, *_TEMPLATES, *_SETTINGS} - set(companions.files)
    if not (stale := sorted(ours.intersection(folder.listing() or ()))):
        return []
    message = f"{folder.name} still holds {listed(stale)} from before"
    return [Note("stale-files", message, "delete them unless they are this model's")]
