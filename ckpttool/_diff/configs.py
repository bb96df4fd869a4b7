"""Settings that make two models differ though their weights are equal, such as `rope_theta`."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from ckpttool._base.notes import Note
from ckpttool._base.text import clipped, listed
from ckpttool._io.folders.beside import ADAPTER_CONFIG, CONFIG, Beside

_VERSIONS = ("transformers_version", "peft_version", "_diffusers_version")
# These change no output, or the weights themselves show them.
_HARMLESS = frozenset(
    {*_VERSIONS, "_name_or_path", "dtype", "torch_dtype", "use_cache", "gradient_checkpointing",
     "initializer_range", "inference_mode", "lora_dropout", "base_model_name_or_path", "revision",
     "auto_mapping", "target_modules", "label2id", "_attn_implementation_autoset"}
)  # fmt: skip


def config_notes(a: Beside, b: Beside, names: tuple[str, str]) -> list[Note]:
    notes = []
    for file in (CONFIG, ADAPTER_CONFIG):
        ours = a.settings_if_sound(file)
        theirs = b.settings_if_sound(file) if ours else None
        is_a_models = ours and not ours.keys().isdisjoint(
            ("model_type", "peft_type", "_class_name")
        )
        is_theirs = is_a_models or (a.is_folder and b.is_folder)  # and not some run's settings
        if ours and theirs and is_theirs and (fields := _differing(ours, theirs)):
            message = f"the {file} of {names[0]} differs from that of {names[1]}: "
            hint = "with these, equal weights may give other outputs"
            notes.append(Note("configs-differ", message + listed(fields, 12), hint))
    return notes


def _differing(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[str]:
    ours, theirs = dict(_fields(a, "")), dict(_fields(b, ""))
    # Another version of the library writes other defaults, so there a lone field says little.
    is_one_version = all(a.get(name) == b.get(name) for name in _VERSIONS)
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
