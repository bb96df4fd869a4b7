"""A model's folder, of which one weights file or index is read."""

import re
from collections.abc import Sequence

from ckpttool._base.errors import CheckpointError
from ckpttool._base.notes import Note
from ckpttool._base.text import listed, shell_word
from ckpttool._io import registry
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.file_set import SHARD_NAME
from ckpttool._io.formats import shards
from ckpttool._io.location import Location
from ckpttool._io.registry import Format, Source

# The names that libraries give a folder's weights, in the order that they look for them.
_USUAL_NAMES = tuple(
    name + index
    for name in (
        "model.safetensors",
        "diffusion_pytorch_model.safetensors",
        "adapter_model.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.bin",
        "adapter_model.bin",
    )
    for index in ("", shards.INDEX_SUFFIX)
)
_WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt", ".ckpt", ".pth.tar")
_TRAINING_STATE = re.compile(r"optimizer|scheduler|scaler|rng_state|random_states|training_args")
_VARIANT_INDEX = re.compile(r"[^.].*\.index\.[^.]+\.json")  # model.safetensors.index.fp16.json
_SHARD = re.compile(SHARD_NAME)


def _read(folder: Source) -> Checkpoint:
    assert folder.location
    chosen, *others = _weights_files(folder.location, folder.listing or ())
    checkpoint = registry.read(Source.at(folder.location.child(chosen), folder.files))
    if others:
        message = f"read {chosen} from {folder.name}, which also holds {listed(others)}"
        checkpoint.notes.append(Note("folder-choice", message, "pass a file to read that one"))
    return checkpoint


def whole_files(names: Sequence[str]) -> list[str]:
    """The weights files and indexes among `names`. A variant's index counts if none else does."""
    return [
        name
        for name in names
        if name.endswith((shards.INDEX_SUFFIX, *_WEIGHTS_SUFFIXES))
        and not (name.startswith(".") or _SHARD.search(name) or _TRAINING_STATE.match(name))
    ] or list(filter(_VARIANT_INDEX.fullmatch, names))


def _weights_files(place: Location, names: Sequence[str]) -> list[str]:
    """The file to read, then the other weights files beside it."""
    folder, found = place.name, whole_files(names)
    indexes = [name for name in found if name.endswith(shards.INDEX_SUFFIX)]
    usual = [name for name in _USUAL_NAMES if name in found]
    # Published models often come as both safetensors and .bin, and every library prefers the
    # former. Two of one kind, though, are two different models.
    preferred = [name for name in usual if ".safetensors" in name] or usual
    if len(indexes) == 1 and not set(preferred) - set(indexes):
        return indexes
    if len(preferred) == 1 and len(usual) == len(found):
        return usual
    if len(found) == 1:
        return found
    if found:
        example = place.child((usual or found)[0]).name
        raise CheckpointError(
            f"{folder} holds {len(found)} weights files: {listed(found, 8)}",
            code="ambiguous-folder",
            hint=f"pass one of them, such as {shell_word(example)}",
        )
    if any(name.endswith(".distcp") or _SHARD.search(name) for name in names):
        raise CheckpointError(
            f"{folder} holds shards, but no index (*{shards.INDEX_SUFFIX} or .metadata)",
            code="bad-index",
            hint="copy the whole folder, hidden files too; a save that was cut short has no index",
        )
    raise CheckpointError(
        f"{folder} holds no weights file, shard index or distributed checkpoint",
        code="no-weights",
        hint="pass the checkpoint file, or the folder that directly holds it",
    )


FORMAT = Format("folder", "model folder", lambda source: source.listing is not None, _read)
