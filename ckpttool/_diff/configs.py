"""Settings that make two models differ though their weights are equal, such as `rope_theta`."""

import contextlib
import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.limits import MIB
from ckpttool._base.notes import Note
from ckpttool._base.text import clipped, listed
from ckpttool._io.checkpoint import ADAPTER_HEADER, Checkpoint
from ckpttool._io.folders.beside import ADAPTER_CONFIG, CONFIG, Beside
from ckpttool._io.folders.config import QUANTIZER_SETTINGS, special_tokens
from ckpttool._io.folders.names import MODULES, PIPELINE_INDEX, components_named
from ckpttool._io.location import Location

_MARKS = frozenset({"model_type", "peft_type", "_class_name", "lora_alpha"})  # of a model's config
_SENTENCES = ("sentence_bert_config.json", "config_sentence_transformers.json")
_VERSIONS = ("transformers_version", "peft_version", "_diffusers_version")
# These change no output, or the weights themselves show them.
_HARMLESS = frozenset(
    {*_VERSIONS, "_name_or_path", "dtype", "torch_dtype", "use_cache", "gradient_checkpointing",
     "initializer_range", "inference_mode", "lora_dropout", "base_model_name_or_path", "revision",
     "auto_mapping", "target_modules", "label2id", "_attn_implementation_autoset",
     "_from_model_config", "transformers_weights", "__version__", "_use_default_values"}
)  # fmt: skip


def config_notes(
    a: Checkpoint, b: Checkpoint, names: tuple[str, str], *, are_dequantized: bool
) -> list[Note]:
    """Return a note for each config file that differs in a way that could change the outputs."""
    ours = _settings_of(a)
    theirs = _settings_of(b) if ours else {}
    are_folders = a.beside.is_folder and b.beside.is_folder
    is_a_models = any(not _MARKS.isdisjoint(settings) for settings in ours.values())
    if ADAPTER_HEADER in a.header or ADAPTER_HEADER in b.header:
        ours, theirs = ({ADAPTER_HEADER: _lora_settings(one)} for one in (a, b))
        is_a_models = True
    notes = []
    for file in ours if is_a_models or are_folders else ():  # and not some run's settings
        if file not in theirs:
            continue
        gone = dict.fromkeys(QUANTIZER_SETTINGS if are_dequantized else ())
        if fields := _differing({**ours[file], **gone}, {**theirs[file], **gone}, file):
            message = f"the {file} of {names[0]} differs from that of {names[1]}: "
            hint = "with these, equal weights may give other outputs"
            notes.append(Note("configs-differ", message + listed(fields, 12), hint))
    return notes


def _settings_of(checkpoint: Checkpoint) -> dict[str, Mapping[str, Any]]:
    """Return the settings that lie beside the weights, by the name of their file."""
    if checkpoint.chosen_part.components:
        return _of_pipeline(checkpoint.chosen_part)
    beside = checkpoint.beside
    config, adapter = beside.settings_if_sound(), checkpoint.adapter_settings(must_be_sound=False)
    found: dict[str, Any] = {CONFIG: config, ADAPTER_CONFIG: adapter}
    if beside.is_folder and (config or adapter):
        from ckpttool._io.folders import companions
        from ckpttool._io.folders.names import module_folders

        found |= {
            name: beside.settings_if_sound(name) for name in (*companions.SETTINGS, *_SENTENCES)
        }
        found |= _of_tokenizer("tokenizer", beside, beside.folder_with(*companions.TOKENIZER))
        with contextlib.suppress(CheckpointError):
            if root := beside.folder_with(MODULES):
                paths = module_folders(beside, root)
                found[MODULES] = {"modules": paths}
                inner = (f"{path}/{CONFIG}" for path in paths if path)
                found |= {name: beside.settings_in(root, name) for name in inner}
    return {name: settings for name, settings in found.items() if settings}


def _lora_settings(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """Return a LoRA's settings, by component if it has several. Without any, its scale is 1."""
    from ckpttool._weights.spellings.scales import header_configs

    with contextlib.suppress(CheckpointError):
        if len(configs := header_configs(checkpoint)) > 1:
            return configs
    return checkpoint.adapter_settings(must_be_sound=False) or {}


def _of_pipeline(pipeline: Checkpoint) -> dict[str, Mapping[str, Any]]:
    """Return the settings of the index and of every component, by their paths."""
    beside, home = pipeline.beside, pipeline.beside.own_folders[0]
    index = beside.settings_in(home, PIPELINE_INDEX)
    # Only the classes count: a library's name may be spelt in several ways, and `Fast` is no other.
    classes = {k: v.removesuffix("Fast") for k, v in components_named(index, ()).items()}
    present = {name: value for name, value in index.items() if value != [None, None]}
    found: dict[str, Mapping[str, Any]] = {PIPELINE_INDEX: present | classes}
    for name, part in pipeline.members.items():
        found |= {f"{name}/{file}": settings for file, settings in _settings_of(part).items()}
    for name in pipeline.without_weights:
        folder = home.child(name)
        for file in (one for one in folder.listing() or () if one.endswith(CONFIG)):
            settings = beside.settings_in(folder, file)
            if file == "tokenizer_config.json":  # prompts are padded to this length
                length = settings.get("model_max_length")
                found |= _of_tokenizer(name, beside, folder, model_max_length=length)
            else:
                found[f"{name}/{file}"] = settings
    return found


def _of_tokenizer(
    name: str, beside: Beside, folder: Location | None, **more: Any
) -> dict[str, Mapping[str, Any]]:
    """Return its special tokens, chat template and vocabulary, from whichever files have them."""
    if not folder:
        return {}
    holders = (
        beside.settings_in(folder, n) for n in ("tokenizer_config.json", "chat_template.json")
    )
    template = next(filter(None, (one.get("chat_template") for one in holders)), None)
    with contextlib.suppress(CheckpointError):
        if file := beside.open_in(folder, "chat_template.jinja"):
            template = bytes(file.read(0, min(file.nbytes, MIB))).decode(errors="replace")
    tokens = {f"{role}_token": text for role, text in special_tokens(beside, folder).items()}
    return {
        name: {**tokens, "chat_template": template, **more},
        f"vocabulary of the {name}": _vocabulary(beside, folder),
    }


def _vocabulary(beside: Beside, folder: Location) -> dict[str, Any]:
    """Return the added tokens by number, and a checksum of the others."""
    whole = beside.settings_in(folder, "tokenizer.json")
    try:
        words = whole["model"]["vocab"]
        added = {f"token {one['id']}": one["content"] for one in whole["added_tokens"]}
    except (KeyError, TypeError):
        words = beside.settings_in(folder, "vocab.json")
        added = {
            f"token {n}": k for k, n in beside.settings_in(folder, "added_tokens.json").items()
        }
    checksum = zlib.crc32(json.dumps(words, sort_keys=True).encode())
    return {"checksum": checksum, **added} if words else {}


def _differing(a: Mapping[str, Any], b: Mapping[str, Any], file: str) -> list[str]:
    ours, theirs = dict(_fields(a, "")), dict(_fields(b, ""))
    # Another version of the library writes other defaults, so there a lone field says little.
    is_one_version = "generation" in file or all(a.get(name) == b.get(name) for name in _VERSIONS)
    return [
        f"{name} ({_shown(ours.get(name))} against {_shown(theirs.get(name))})"
        for name in {**ours, **theirs}
        if ours.get(name) != theirs.get(name)
        and (is_one_version or (name in ours and name in theirs) or _always_counts(name))
        and (ours.get(name) or theirs.get(name))
    ]


def _always_counts(name: str) -> bool:
    return any(word in name for word in ("rope_scaling", "alpha", "rslora"))


def _fields(config: Mapping[str, Any], above: str) -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if name in ("rope_parameters", "rope_scaling") and isinstance(value, dict):
            # transformers 5 moved `rope_theta` and `rope_scaling` into one table.
            scaling = {"rope_type" if k == "type" else k: v for k, v in value.items()}
            if "rope_theta" in scaling:
                yield f"{above}rope_theta", scaling.pop("rope_theta")
            if scaling.get("rope_type") != "default":
                yield from _fields(scaling, f"{above}rope_scaling.")
        elif isinstance(value, dict) and "pattern" not in name and above.count(".") < 8:
            yield from () if name in _HARMLESS else _fields(value, f"{above}{name}.")
        elif name not in _HARMLESS:
            yield above + name, value


def _shown(value: Any) -> str:
    return "none" if value is None else clipped(json.dumps(value), 40)
