"""The files that go into a model's folder with the weights: its config, tokenizer and code."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool._base.errors import CheckpointError
from ckpttool._base.notes import Note
from ckpttool._base.options import flag
from ckpttool._base.text import listed
from ckpttool._io import json_text
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.folders import config, own_code
from ckpttool._io.folders.beside import ADAPTER_CONFIG, CONFIG, Beside
from ckpttool._io.location import Location
from ckpttool._tensor.storage import MemoryStorage, Storage

# Only these names are copied, and the code that they name; so nothing of the optimizer is.
TOKENIZER = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "vocab.json", "vocab.txt", "merges.txt", "bpe.codes", "normalizer.json", "tekken.json",
    "tokenizer.model", "tiktoken.model", "qwen.tiktoken", "spiece.model", "spm.model",
    "sentencepiece.bpe.model", "source.spm", "target.spm",
)  # fmt: skip
TEMPLATES = ("chat_template.jinja", "chat_template.json")
MORE_TEMPLATES = "additional_chat_templates"
SETTINGS = (
    "generation_config.json", "preprocessor_config.json", "processor_config.json",
    "video_preprocessor_config.json",
)  # fmt: skip


class Companions(NamedTuple):
    files: Mapping[str, Storage] = {}  # by name
    stem: str = "model"  # of the weights' own files
    notes: Sequence[Note] = ()
    config: Mapping[str, Any] | None = None  # as it is written
    config_folder: Location | None = None  # from which that comes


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
        settings, changes = config.made_true(settings, entries, _task_of(source))
        if changes:
            files[name] = MemoryStorage(json.dumps(settings, indent=2).encode() + b"\n")
            notes.append(Note("config-changed", f"in {name}, {listed(changes, 8)}"))
    # An adapter's tokenizer is the one that it was trained with, and may have more tokens.
    homes = [*(adapter.beside for adapter in reversed(source.adapters.values())), beside]
    if beside.given and not any(change.startswith("vocab_size") for change in changes):
        homes.insert(0, Beside(given=beside.given, files=beside.files))
    for home in homes:
        if folder := home.folder_with(*TOKENIZER):
            more = folder.child(MORE_TEMPLATES).listing() or ()
            more = [f"{MORE_TEMPLATES}/{one}" for one in more if one.endswith(".jinja")]
            take(home, folder, [*TOKENIZER, *TEMPLATES, *more])
            break
    else:
        take(beside, beside.folder_with(*TEMPLATES), TEMPLATES)
    for one in SETTINGS:
        take(beside, beside.folder_with(one), [one])
    modules = _named_code(files)
    for folder in {place.name: place for place in [*places.values(), *beside.own_folders]}.values():
        wanted = [one for one in modules if one not in files]
        for one, file in own_code.with_imports(beside, folder, wanted).items():
            if one not in files:
                files[one], places[one] = file, folder
    if absent := [one for one in modules if one not in files]:
        message = f"the config names the model's own code, but no {listed(absent)} is beside it"
        notes.append(Note("code-not-copied", message, "copy it from the base model's folder"))
    for folder_name in dict.fromkeys(place.name for place in places.values()):
        own = [one for one, place in places.items() if place.name == folder_name]
        notes.insert(0, Note("copied", f"copied {listed(own, 8)} from {folder_name}"))
    is_diffusers = settings is not None and "_diffusers_version" in settings
    stem = "adapter_model" if is_adapter else "diffusion_pytorch_model" if is_diffusers else "model"
    return Companions(files, stem, notes, settings, places.get(name))


def _task_of(source: Checkpoint) -> Any:
    """What the last adapter was trained for, by its config."""
    last = [*source.adapters.values()][-1:] or [source]
    return (last[0].beside.settings_if_sound(ADAPTER_CONFIG) or {}).get("task_type")


def _no_config(source: str, name: str) -> Note:
    message = f"no {name} is beside {source}, and from_pretrained needs one"
    hint = f"`ckpttool convert {flag('config_from')} FOLDER` takes that of the base model"
    return Note("no-config", message, hint if name == CONFIG else "copy it from the adapter")


def _named_code(files: Mapping[str, Storage]) -> list[str]:
    modules: list[str] = []
    for name in own_code.NAMING_CODE:
        with contextlib.suppress(KeyError, CheckpointError):  # it is copied as it is
            modules += own_code.named_modules(json_text.read_object(files[name], name, "text"))
    return list(dict.fromkeys(modules))
