"""Reading a source so that all of it is accounted for.

A format reads what it recognises. This module looks at whatever else the file or the folder holds,
and adds a refusal if that could be the model, or a part of it.
"""

import re
from collections.abc import Iterator
from typing import Any

from ckpttool._base import codes, limits
from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import Words, phrase
from ckpttool._base.notes import Note
from ckpttool._base.text import listed, shell_word
from ckpttool._io import registry, suffixes
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.folders import names as rules
from ckpttool._io.local import LocalPath
from ckpttool._io.location import SHARD_NAME, Location
from ckpttool._io.ranks.lone_part import part_notes
from ckpttool._io.registry import Source
from ckpttool._tensor.lazy import AnyTensor
from ckpttool._tensor.tree import Instance, walk
from ckpttool._tensor.views import Slice

# What a published model's folder has beside its weights: copies of them in other forms.
_SAME_MODEL = (
    rf"{SHARD_NAME}|{rules.ANY_INDEX}|^(consolidated|openvino_|ggml|rust_model|pytorch_model_fsdp)"
    r"|^(diffusion_)?(pytorch_|adapter_)?model(\.[\w-]+)?\.(safetensors|bin)$"
)
# verl's `lora_adapter` repeats the LoRA that lies inside its model.
_TRAINERS_OWN = rf"^({rules.TRAINING_STATE}|lora_adapter$)|{rules.NOT_THE_MODEL}"
_DEEPEST = 3  # folders within folders that are searched for weights
_MOST_LOOKS = 64  # at names of no known kind in one folder, which may be a data set's


def read(source: Source) -> Checkpoint:
    """The checkpoint, with a note for each sign that it is not the whole of its source."""
    return accounted_for(registry.read(source), source)


def accounted_for(checkpoint: Checkpoint, source: Source) -> Checkpoint:
    """Add those notes to a checkpoint that was read from `source`."""
    if source.listing is not None:
        checkpoint.notes += _unread_notes(source, checkpoint)
    else:
        checkpoint.notes += _later_saves_notes(source) + part_notes(checkpoint, source)
    return checkpoint


def _later_saves_notes(source: Source) -> list[Note]:
    """The refusal for a file with several saves, as when it stayed open or was appended to."""
    start, starts = source.end, []
    for _ in range(limits.SAVES):
        if start is None or start >= source.data.nbytes:
            break
        rest = Source(
            source.name, Slice(source.data, start, source.data.nbytes - start), is_packed=True
        )
        starts += [start] * _may_be_weights(rest)
        start = rest.end and start + rest.end
    if not starts:
        return []
    message = f"{source.name} holds {len(starts) + 1:,} saves, one after another"
    hint: Words = phrase("unpack or download it; `{inspect}` then shows how to take the last")
    if isinstance(source.location, LocalPath):
        hint = (
            f"`tail -c +{starts[-1] + 1} {shell_word(source.name)} > last-save.pth` takes the last"
        )
    return [Note("several-saves", f"{message}; only the first is read", hint)]


def _may_be_weights(source: Source, *, of_any_format: bool = True) -> bool:
    """Whether it holds tensors, or is a checkpoint that cannot be read."""
    try:
        if registry.is_foreign(source):
            return of_any_format
        root = registry.read(source).root
    except CheckpointError as error:
        if error.code == "unsupported-format":
            return of_any_format
        return error.code not in (*codes.NO_CHECKPOINT, "empty")
    return any(
        (isinstance(value, AnyTensor) and value.shape != ())
        or (isinstance(value, Instance) and value.class_name.endswith("._reconstruct"))  # NumPy's
        for value in walk(root)
    )


def holds_weights(place: Location, *, of_any_format: bool = True) -> bool:
    """Whether a file's content may be weights. `of_any_format` includes formats such as ONNX."""
    try:
        with registry.opened(place) as source:
            return _may_be_weights(source, of_any_format=of_any_format)
    except (FileNotFoundError, CheckpointError):  # a link to nothing, a pipe, no permission
        return place.basename.endswith(suffixes.WEIGHTS)


def _unread_notes(folder: Source, checkpoint: Checkpoint) -> list[Note]:
    """The refusal for a folder with weights that were not read.

    In a library's or a trainer's layout the names say which files are the model. In any other
    folder, every file and subfolder is looked at.
    """
    assert folder.location
    names, place = folder.listing or (), folder.location
    is_evident = not folder.is_a_guess
    others = [name for name in names if name not in folder.taken]
    if is_evident:
        is_adapter = any(name.startswith("adapter_") for name in folder.taken)
        alike = (name for name in others if name.startswith("adapter_") == is_adapter)
        copies = {name for name in alike if re.search(_SAME_MODEL, name)}
        others = [n for n in others if n not in copies and n.endswith(suffixes.WEIGHTS)]
    unread = list(_with_weights(place, others, folder.is_a_guess, 0 if is_evident else _DEEPEST))
    if folder.has_library_config:
        unread = [one for one in unread if _may_be_a_part(one, checkpoint)]
    if not unread:
        return []
    names_text = listed([one.basename for one in unread])
    message = f"{folder.name} also holds weights that were not read: {names_text}"
    hint = f"pass what is the model, such as {shell_word(unread[0].name)}"
    if checkpoint.name != folder.name:
        hint += f" or {shell_word(checkpoint.name)}"
    return [Note("unread-weights", message, hint)]


def _may_be_a_part(place: Location, model: Checkpoint) -> bool:
    """Whether a file may be a part of the model, as a head is. A copy or a saved output is not."""
    try:
        with registry.opened(place) as source:
            root = registry.read(source).root
    except (FileNotFoundError, CheckpointError):
        return True
    keys, own = _key_ends(root), _key_ends(model.root)
    return bool(keys) and 2 * len(keys & own) <= len(keys)


def _key_ends(root: Any) -> set[tuple[str, ...]]:
    """The last segments of the tensors' keys, which a wrapper's prefix leaves as they are."""
    pairs = (pair for value in walk(root) if isinstance(value, dict) for pair in value.items())
    return {(*str(key).split(".")[-3:],) for key, value in pairs if isinstance(value, AnyTensor)}


def _with_weights(
    folder: Location, names: list[str], of_any_format: bool, depth: int
) -> Iterator[Location]:
    """Those of a folder's files that may hold weights, and the folders that hold such files."""
    names = [name for name in names if not re.search(rules.NO_WEIGHTS, name)]
    names = [name for name in names if not re.search(_TRAINERS_OWN, name)]
    names.sort(key=lambda name: not name.endswith(suffixes.WEIGHTS))
    for place in map(folder.child, names[:_MOST_LOOKS]):
        try:
            inside = place.listing()
        except CheckpointError:  # such as lost+found
            continue
        if inside is None:
            if holds_weights(place, of_any_format=of_any_format):
                yield place
        elif depth and any(_with_weights(place, inside, of_any_format, depth - 1)):
            yield place
