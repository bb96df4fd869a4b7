"""Which of a local folder's files are known to be its model's.

What is listed here is deleted when the folder is replaced, so a file in doubt is left out.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ckpttool._base.errors import CheckpointError
from ckpttool._io import json_text
from ckpttool._io.folders import companions, own_code
from ckpttool._io.folders.beside import ADAPTER_CONFIG, CONFIG, Beside
from ckpttool._io.folders.names import MODULES, PIPELINE_INDEX, PIPELINES, components_named
from ckpttool._io.local import LocalPath

# `model.fp16.safetensors` is the same model; `model.best.safetensors` may be any other.
_VARIANT = r"(\.(b?fp?16|fp32|fp8\w*|b?float(16|32)|half|(non_?)?ema))?"
_SHARD = rf"{_VARIANT}(-\d+-of-\d+(\.[0-9a-f]{{8}})?)?{_VARIANT}"
_WEIGHTS = re.compile(
    rf"(model{_SHARD}\.safetensors|((diffusion_)?pytorch|adapter)_model{_SHARD}\.(safetensors|bin)"
    rf"|(tf|(diffusion_)?flax|rust)_model{_SHARD}\.(h5|msgpack|ot))"
    rf"(?P<index>\.index{_VARIANT}\.json)?"
)
SETTINGS = frozenset({
    CONFIG, ADAPTER_CONFIG, *PIPELINES, *companions.TOKENIZER, *companions.TEMPLATES,
    *companions.SETTINGS, *companions.QUANTIZERS, *companions.OF_MODULES, "scheduler_config.json",
})  # fmt: skip
_SUB_MODEL = r"[0-9]_(Transformer|Pooling|Dense|Normalize|LayerNorm|Dropout)"


class Present(NamedTuple):
    """What a folder holds, as paths within it."""

    weights: list[str]  # with their indexes
    settings: list[str]  # the model's configs, tokenizers and code
    kept: list[str]  # all else; a folder stands for all that is in it

    @property
    def model(self) -> list[str]:
        return [*self.weights, *self.settings]


def is_a_models_name(path: str) -> bool:
    name = os.path.basename(path)
    return name in SETTINGS or bool(_WEIGHTS.fullmatch(name))


def present_in(folder: str) -> Present:
    """Sort the files into the model's, with its sub-models', and the rest. Follows no link."""
    found = Present([], [], [])
    with os.scandir(folder) as entries:
        is_folder = {entry.name: entry.is_dir(follow_symlinks=False) for entry in entries}
    with contextlib.closing((home := Beside()).files):
        named = _Named(home, LocalPath(folder), is_folder)
        weights, code, sub_models = set(named.weights()), set(named.code()), set(named.sub_models())
    for name in sorted(is_folder):
        is_sub_model = name in sub_models or re.fullmatch(_SUB_MODEL, name)
        path = os.path.join(folder, name)
        if not is_folder[name]:
            if name in weights or _WEIGHTS.fullmatch(name):
                found.weights.append(name)
            elif name in SETTINGS or name in code or (is_sub_model and os.path.islink(path)):
                found.settings.append(name)
            else:
                found.kept.append(name)
        elif is_sub_model:
            for paths, inner in zip(found, present_in(path), strict=True):
                paths += (f"{name}/{one}" for one in inner)
        elif name == companions.MORE_TEMPLATES or any(c.startswith(f"{name}/") for c in code):
            for one in files_under(folder, name):
                is_own = one in code or one.endswith(".jinja")
                (found.settings if is_own else found.kept).append(one)
        else:
            found.kept.append(name)
    return found


def files_under(folder: str, within: str = "") -> Iterator[str]:
    """Every path within `folder` that is not itself a folder. A link counts as a file."""
    with os.scandir(os.path.join(folder, within)) as entries:
        inner = [(entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries]
    for name, is_folder in inner:
        path = f"{within}/{name}" if within else name
        yield from files_under(folder, path) if is_folder else [path]


class _Named:
    """The files that the model's own JSON files name. A broken JSON file is ignored."""

    def __init__(self, home: Beside, place: LocalPath, names: dict[str, bool]) -> None:
        self._home, self._place, self._names = home, place, names

    def _parsed(self, name: str) -> Any:
        with contextlib.suppress(CheckpointError):
            if name in self._names and (file := self._home.open_in(self._place, name)):
                return json_text.read(file, name, "text")
        return None

    def _fields(self, name: str) -> dict[str, Any]:
        return parsed if isinstance(parsed := self._parsed(name), dict) else {}

    def weights(self) -> Iterator[str]:
        matches = filter(None, map(_WEIGHTS.fullmatch, self._names))
        indexes = [match[0] for match in matches if match["index"]]
        if isinstance(own := self._fields(CONFIG).get("transformers_weights"), str):
            yield own
            indexes += [own] * own.endswith(".json")
        for index in indexes:
            if isinstance(shard_of := self._fields(index).get("weight_map"), dict):
                yield from map(str, shard_of.values())

    def code(self) -> Iterator[str]:
        for name in own_code.NAMING_CODE:
            with contextlib.suppress(CheckpointError):
                modules = own_code.named_modules(self._fields(name))
                yield from own_code.with_imports(self._home, self._place, modules)

    def sub_models(self) -> Iterator[str]:
        yield from components_named(self._fields(PIPELINE_INDEX), self._names)
        if isinstance(modules := self._parsed(MODULES), list):
            yield from (str(one.get("path")) for one in modules if isinstance(one, dict))
