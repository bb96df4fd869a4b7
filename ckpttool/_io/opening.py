"""Opening whatever path the user gave: a file, an index or a folder."""

import os
import re

from ckpttool._base.errors import CheckpointError, unsupported
from ckpttool._base.notes import Note
from ckpttool._base.text import listed, shell_word
from ckpttool._io import registry
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.file_set import FileSet
from ckpttool._io.formats import dcp, shards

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
_SHARD = re.compile(r"-\d+-of-\d+\.")


def open_path(path: str, *, check_crcs: bool = True) -> Checkpoint:
    """Read the structure of the checkpoint at `path`. Tensor data stays on disk."""
    if re.match(r"\w{2,}://", path) and not os.path.exists(path):
        hint = "download it first (curl -LO, or `hf download` for a model), and pass the local path"
        raise unsupported(path, "a URL, and ckpttool reads only local files", hint)
    opened = FileSet(check_crcs=check_crcs)
    try:
        checkpoint = _read_folder(path, opened) if os.path.isdir(path) else _read_file(path, opened)
    except BaseException as error:
        try:
            if isinstance(error, CheckpointError):
                for file in opened.files:
                    file.verify()  # a file that is being rewritten only looks damaged
        finally:
            opened.close()
        raise
    checkpoint.files = opened.files
    if not check_crcs:
        message = f"the CRCs of {path} were not checked, so damage would go unnoticed"
        checkpoint.notes.append(Note("not-verified", message, "warning"))
    return checkpoint


def _read_file(path: str, opened: FileSet) -> Checkpoint:
    file = opened.file(path)
    if os.path.basename(path) == dcp.METADATA:
        return dcp.read([file], opened, path)
    if dcp.is_metadata(os.path.basename(path)):  # one rank's, which may not describe all
        return _read_folder(os.path.dirname(path) or ".", opened)
    if path.endswith(".distcp"):  # it would read as its last chunk alone
        raise unsupported(path, "one part of a distributed checkpoint", "pass its folder")
    if shards.matches(bytes(file.read(0, min(file.nbytes, 512)))):
        return shards.read(file, opened, path)
    try:
        checkpoint = registry.read(file, path)
    except CheckpointError as error:
        if error.code == "unknown-format" and path.endswith(shards.INDEX_SUFFIX):
            shards.weight_map(file)  # says where the JSON breaks
        raise
    if _SHARD.search(os.path.basename(path)) and "-of-00001." not in path:
        message = f"{path} is named like one shard of a larger checkpoint"
        checkpoint.notes.append(
            Note("one-shard", message, "warning", "pass its folder for all of it")
        )
    return checkpoint


def _read_folder(folder: str, opened: FileSet) -> Checkpoint:
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise CheckpointError(
            f"cannot read {folder}: {error.strerror}", code="unreadable"
        ) from None
    # A folder with one rank's metadata and a gathered file beside it is read as that file.
    is_dcp = dcp.METADATA in names or not _whole_files(names)
    if is_dcp and (metadata := dcp.metadata_names(folder, names)):
        files = [opened.file(os.path.join(folder, name)) for name in metadata]
        return dcp.read(files, opened, folder)
    chosen, *others = _weights_files(folder, names)
    checkpoint = _read_file(os.path.join(folder, chosen), opened)
    if others:
        message = f"read {chosen} from {folder}, which also holds {listed(others)}"
        checkpoint.notes.append(Note("folder-choice", message, hint="pass a file to read that one"))
    return checkpoint


def _whole_files(names: list[str]) -> list[str]:
    """The weights files and indexes among `names`. A variant's index counts if none else does."""
    return [
        name
        for name in names
        if name.endswith((shards.INDEX_SUFFIX, *_WEIGHTS_SUFFIXES))
        and not (name.startswith(".") or _SHARD.search(name) or _TRAINING_STATE.match(name))
    ] or list(filter(_VARIANT_INDEX.fullmatch, names))


def _weights_files(folder: str, names: list[str]) -> list[str]:
    """The file to read, then the other weights files beside it."""
    found = _whole_files(names)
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
        example = os.path.join(folder, (usual or found)[0])
        raise CheckpointError(
            f"{folder} holds {len(found)} weights files: {listed(found, 8)}",
            code="ambiguous-folder",
            hint=f"pass one of them, such as {shell_word(example)}",
        )
    if any(name.endswith(".distcp") or _SHARD.search(name) for name in names):
        raise CheckpointError(
            f"{folder} holds shards, but no index (*{shards.INDEX_SUFFIX} or {dcp.METADATA})",
            code="bad-index",
            hint="copy the whole folder, hidden files too; a save that was cut short has no index",
        )
    raise CheckpointError(
        f"{folder} holds no weights file, shard index or distributed checkpoint",
        code="no-weights",
        hint="pass the checkpoint file, or the folder that directly holds it",
    )
