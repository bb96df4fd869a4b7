"""A model's folder, of which one weights file, one index or one folder within is read."""

import contextlib
import re
from collections.abc import Sequence

from ckpttool._base.errors import CheckpointError
from ckpttool._base.notes import Note
from ckpttool._base.text import listed, shell_word
from ckpttool._io import registry
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.file_set import SHARD_NAME
from ckpttool._io.folders import names as rules
from ckpttool._io.location import Location
from ckpttool._io.ranks.deepspeed import latest_tag
from ckpttool._io.registry import Format, Source


def _read(folder: Source) -> Checkpoint:
    assert folder.location
    place, names = folder.location, folder.listing or ()
    if not (files := rules.evident_files(names)):
        return _read_further_in(folder, place, names)
    checkpoint = registry.read(folder.inner(files[0]))
    start = f"read {files[0]} from {folder.name}, which also holds"
    if others := files[1:]:
        message = f"{start} {listed(others)}"
        checkpoint.notes.append(Note("folder-choice", message, "pass a file to read that one"))
    with contextlib.suppress(CheckpointError):  # it may have been deleted, to save room
        if tag := latest_tag(folder):
            hint = f"for their float32 master weights, pass {shell_word(place.child(tag).name)}"
            checkpoint.notes.append(Note("folder-choice", f"{start} DeepSpeed's files", hint))
    return checkpoint


def _read_further_in(folder: Source, place: Location, names: Sequence[str]) -> Checkpoint:
    if tag := latest_tag(folder):
        return registry.read(folder.inner(tag))
    if found := rules.whole_files(names):
        usual = [name for name in rules.USUAL_NAMES if name in found]
        raise _several(place, "weights files", found, (usual or found)[0])
    if has_shards(names):
        raise CheckpointError(
            f"{place.name} holds shards, but no index (*{rules.INDEX_SUFFIX} or .metadata)",
            code="bad-index",
            hint="copy the whole folder, hidden files too; a save that was cut short has no index",
        )
    inner = rules.in_natural_order([name for name in names if _is_checkpoint(place, name)])
    if len(inner) > 1:
        raise _several(place, "checkpoints", inner, inner[-1])
    if not inner:
        raise CheckpointError(
            f"{place.name} holds no weights file, shard index or distributed checkpoint",
            code="no-weights",
            hint="pass the checkpoint file, or the folder that directly holds it",
        )
    checkpoint = registry.read(folder.inner(inner[0]))
    message = f"read {inner[0]}, the only checkpoint in {place.name}"
    checkpoint.notes.append(Note("folder-choice", message))
    return checkpoint


def checkpoints_of_run(folder: Source) -> list[Location]:
    """Those in a folder that holds several, or in the only such folder within it; else none."""
    place, names = folder.location, folder.listing
    if not place or names is None or registry.is_one_checkpoint(folder):
        return []
    inner = [name for name in names if _is_checkpoint(place, name)]
    if inner and not inner[1:] and not rules.whole_files(names):  # as Lightning's `checkpoints`
        return checkpoints_of_run(folder.inner(inner[0]))
    files = [] if rules.evident_files(names) else rules.whole_files(names)
    return [place.child(name) for name in files or (inner if inner[1:] else [])]


def has_shards(names: Sequence[str]) -> bool:
    return any(name.endswith(".distcp") or re.search(SHARD_NAME, name) for name in names)


def _is_checkpoint(place: Location, name: str) -> bool:
    if name.startswith(".") or re.match(rules.TRAINING_STATE, name):
        return False
    try:
        names = place.child(name).listing() or ()
    except CheckpointError:  # such as lost+found
        return False
    return rules.LATEST in names or has_shards(names) or bool(rules.whole_files(names))


def _several(place: Location, what: str, found: Sequence[str], example: str) -> CheckpointError:
    hint = f"pass one of them, such as {shell_word(place.child(example).name)}"
    if found[2:]:
        hint += f"; `ckpttool history {shell_word(place.name)}` reads them all"
    if any(re.search(rules.RANK, name) for name in found):
        hint = (
            "they are named like ranks, but do not record how the model was cut, so each may hold "
            "only a part; gather it with the trainer's own code, unless every rank had all of it"
        )
    message = f"{place.name} holds {len(found)} {what}: {listed(found, 8)}"
    return CheckpointError(message, code="ambiguous-folder", hint=hint)


FORMAT = Format("folder", "model folder", lambda source: source.listing is not None, _read)
