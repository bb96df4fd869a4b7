"""What the names in a folder say about which file holds the weights."""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ckpttool._io import json_text, suffixes
from ckpttool._io.folders.beside import Beside
from ckpttool._io.folders.variants import variants_in
from ckpttool._io.location import SHARD_NAME, Location, check_inside

INDEX_SUFFIX = ".index.json"
MODULES = "modules.json"  # sentence-transformers' list of a model's parts
PIPELINE_INDEX = "model_index.json"  # and diffusers'
PIPELINES = (PIPELINE_INDEX, "modular_model_index.json")
KERAS_WEIGHTS = "model.weights.h5"  # in a `.keras`, zipped or not
LATEST = "latest"  # DeepSpeed's file, which names the folder of its last save

# Regular expressions for whole names, with the rank first.
DEEPSPEED_FILE = r".*[-_](model|optim)_states\.pt"
META_FILE = r"consolidated\.([0-9]{2,4})\.(pth|pt|safetensors)"
SLICES_FILE = r"shard-([0-9]{1,7})-model-([0-9]{1,7})-of-([0-9]{1,7})\.safetensors"
RANK = r"(?i)rank[-_.]?[0-9]"  # anywhere in a name

# The names that libraries give a folder's weights, in the order that they look for them.
USUAL_NAMES = tuple(
    name + index
    for name in (
        "model.safetensors",
        "diffusion_pytorch_model.safetensors",
        "adapter_model.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.bin",
        "adapter_model.bin",
        "pytorch_lora_weights.safetensors",
    )
    for index in ("", INDEX_SUFFIX)
)
TRAINING_STATE = (
    r"optimizer|scheduler|scaler|rng_state|random_states|training_args|sampler|dl_state_dict"
    r"|custom_checkpoint"
)
NOT_THE_MODEL = (  # anywhere in the name of a rank's file
    r"(?i:(?<![a-z])(optim(izer)?|extra_state|rng|data(loader)?|scheduler)(?![a-z]))"
)
# Logs, settings, code and pictures, which hold no weights even when they are empty.
NO_WEIGHTS = rf"(?i)^\.|tfevents|{suffixes.any_of(suffixes.NO_WEIGHTS)}$|(?<!\.index)\.jsonl?$"
ANY_INDEX = r"\.index(\.[^.]+)?\.json$"  # a variant's too: model.safetensors.index.fp16.json
# Files with the same weights for another framework, and their indexes.
OTHER_WEIGHTS = (
    rf"{suffixes.any_of(suffixes.OTHER_WEIGHTS)}($|{ANY_INDEX})"
    r"|^(openvino_|ggml|rust_model)"
)
_COPIES = r"_fsdp(_[0-9]+)?\.bin$|\.(h5|msgpack)\.index\.json$"  # FSDP's, TensorFlow's, Flax's


def whole_files(names: Sequence[str]) -> list[str]:
    """The weights files and indexes among `names`. A variant's index is the last resort."""
    return [
        name
        for name in names
        if name.endswith((INDEX_SUFFIX, *suffixes.WEIGHTS))
        and not (name[0] == "." or re.search(SHARD_NAME, name) or re.match(TRAINING_STATE, name))
    ] or [name for name in names if name[0] != "." and _is_variant_index(name)]


def _is_variant_index(name: str) -> bool:
    return bool(re.search(ANY_INDEX, name)) and not name.endswith(INDEX_SUFFIX)


def evident_files(names: Sequence[str]) -> list[str]:
    """The file to read, then the other weights files beside it. Empty if no one file is evident."""
    found = whole_files(names)
    if any(name in USUAL_NAMES for name in found):
        found = [name for name in found if not re.search(_COPIES, name)]
    indexes = [name for name in found if name.endswith(INDEX_SUFFIX)]
    usual = [name for name in USUAL_NAMES if name in found]
    # Published models often come as both safetensors and .bin, and every library prefers the
    # former. Two of one kind, though, are two different models.
    preferred = [name for name in usual if ".safetensors" in name] or usual
    if len(indexes) == 1 and not set(preferred) - set(indexes):
        return indexes
    if len(preferred) == 1 and len(usual) == len(found):
        return usual
    return found if len(found) == 1 else []


def library_file(names: Sequence[str], config: Mapping[str, Any]) -> str | None:
    """The file that `from_pretrained` reads in a folder with this config, if one is there."""
    if isinstance(own := config.get("transformers_weights"), str):
        return own
    if "peft_type" in config:
        stem = "adapter_"
    elif "_class_name" in config:
        stem = "diffusion_"
    else:
        stem = "model. pytorch_model." * ("model_type" in config)
    found = [name for name in USUAL_NAMES if name in names and name.startswith((*stem.split(),))]
    if found and stem == "diffusion_" and found[0] + INDEX_SUFFIX in found:
        return found[0] + INDEX_SUFFIX  # diffusers asks for the index first
    return next(iter(found), None)


def variant_file(files: Mapping[str, str], config: Mapping[str, Any]) -> str | None:
    """Of one variant's `files`, by their plain names, the one that `from_pretrained` reads."""
    order = library_file([*files], config) or "", *USUAL_NAMES
    return next((files[name] for name in order if name in files), None)


def components_named(index: Mapping[str, Any], names: Collection[str]) -> dict[str, str]:
    """The class of each component that a pipeline's index names. `names` are those beside it."""
    found = {}
    for name, value in index.items():
        is_pair = type(value) is list and len(value) > 1 and not name.startswith("_")
        if not (is_pair and type(value[0]) is type(kind := value[1]) is str):
            continue
        if name in names or not kind.islower():  # else it is a setting, such as ["en", "fr"]
            found[name] = kind
        if kind.startswith("Multi"):  # further ControlNets lie in `controlnet_1`, and so on
            more = (f"{name}_{number}" for number in itertools.count(1))
            found |= dict.fromkeys(itertools.takewhile(names.__contains__, more), kind)
    return found


def is_unzipped(names: Sequence[str]) -> bool:
    """Whether these are the files of torch's ZIP, which an archive tool has unpacked."""
    return "data.pkl" in names and not {"version", "byteorder", ".data"}.isdisjoint(names)


def is_hub_cache(names: Sequence[str]) -> bool:
    """Whether these are in a repository's folder of Hugging Face's cache."""
    return "blobs" in names and "snapshots" in names


def has_shards(names: Sequence[str]) -> bool:
    return any(name.endswith(".distcp") or re.search(SHARD_NAME, name) for name in names)


def holds_a_checkpoint(names: Sequence[str]) -> bool:
    """Whether a folder with these names in it holds a checkpoint."""
    is_named = LATEST in names or PIPELINE_INDEX in names
    return is_named or has_shards(names) or is_unzipped(names) or bool(whole_files(names))


def has_only(pattern: str, names: Sequence[str]) -> bool:
    """Whether some names match, and no other file is evidently the folder's weights."""
    return any(re.fullmatch(pattern, name) for name in evident_files(names)[:1] or names)


# sentence-transformers' modules, which lie in subfolders and are part of the model.
#
# Their weights are read under the folder's name, as `2_Dense.linear.weight`, and written back
# there.

_MODULE_FOLDER = r"(\w+_)?[0-9]+_[A-Z]\w*"  # a router keeps its own as `query_0_Transformer`
_DEEPEST = 3


def module_folders(beside: Beside, folder: Location) -> list[str]:
    """The paths of all modules within `folder`, in their order. "" is the folder itself."""
    if not (file := beside.open_in(folder, MODULES)):
        return []
    modules = json_text.read(file, file.name, "text")
    entries = (one for one in modules if isinstance(one, dict)) if type(modules) is list else ()
    paths = [one["path"].strip("/") for one in entries if isinstance(one.get("path"), str)]
    for path in paths:
        check_inside(file.name, path)
    for path in paths:  # it grows
        names = _names_in(folder, path) if path.count("/") < _DEEPEST else ()
        own = (f"{path}/{name}".lstrip("/") for name in names if re.fullmatch(_MODULE_FOLDER, name))
        paths += [one for one in own if one not in paths]
    return list(dict.fromkeys(paths))


def weights_files(beside: Beside, folder: Location, variant: str | None = None) -> dict[str, str]:
    """For each module that has weights, their file's name. The first is the main model."""
    found = {}
    for path in module_folders(beside, folder):
        names = _names_in(folder, path)
        variants = {own: variant_file(files, {}) for own, files in variants_in(names).items()}
        choices = variants.get(variant or ""), *USUAL_NAMES, *variants.values()
        if name := next((name for name in choices if name in names), None):
            found[path] = name
    return found


def _names_in(folder: Location, path: str) -> Sequence[str]:
    return (folder.child(path) if path else folder).listing() or ()


def prefix_of(path: str) -> str:
    return path.replace("/", ".") + "."


def keys_under(path: str, entries: Mapping[str, Any]) -> dict[str, Any]:
    """A subfolder's entries, as its file has them: `unet.conv.bias` gives `conv.bias`."""
    start = prefix_of(path)
    return {key[len(start) :]: value for key, value in entries.items() if key.startswith(start)}
