"""Recognising a file that is only a part of a checkpoint, though it reads like a whole one."""

import re
from collections.abc import Mapping
from typing import Any

from ckpttool._base.notes import Note
from ckpttool._base.text import shell_word
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.file_set import SHARD_NAME
from ckpttool._io.folders.names import META_FILE
from ckpttool._io.location import Location

SLICE_OFFSETS = "DCP_SHARDING_INFO"  # in the header of torch's safetensors shards
# Where an optimizer file of ZeRO keeps its master weights: at stages 1 and 2, and at stage 3.
FLAT_GROUPS, STAGE_3_GROUPS = "single_partition_of_fp32_groups", "fp32_flat_groups"


def part_notes(checkpoint: Checkpoint, place: Location) -> list[Note]:
    """The warning for a file that the user named, if it is one of several."""
    name, notes = checkpoint.name, []
    if re.search(SHARD_NAME, place.basename) and "-of-00001." not in name:
        message = f"{name} is named like one shard of a larger checkpoint"
        notes.append(Note("one-shard", message, "pass its folder for all of it"))
    if what := _what_part(checkpoint, place):
        hint = f"pass its folder, {shell_word(place.parent().name)}, for the whole model"
        notes.append(Note("one-rank", f"{name} holds only one rank's {what}", hint))
    return notes


def _what_part(checkpoint: Checkpoint, place: Location) -> str | None:
    root = checkpoint.root
    # torch's writer also records offsets, all zero, in files of whole tensors with this name.
    if SLICE_OFFSETS in checkpoint.header and not re.match(r"model-\d+-of-", place.basename):
        return "slice of each tensor"
    if not isinstance(root, dict):
        return None
    if re.fullmatch(META_FILE, place.basename) and _is_meta_part(root, place):
        return "part of each matrix"
    if holds_master_weights(root):
        return "part of ZeRO's master weights"
    if "ds_version" in root and (place.basename.startswith("zero_pp_") or is_model_parallel(root)):
        return "part of the model"
    return None


def holds_master_weights(root: Any) -> bool:
    state = root.get("optimizer_state_dict") if isinstance(root, dict) else None
    return isinstance(state, dict) and (FLAT_GROUPS in state or STAGE_3_GROUPS in state)


def is_model_parallel(state: Mapping[Any, Any]) -> bool:
    """Whether DeepSpeed's model file is one of several that cut the layers among them."""
    ranks = state.get("mp_world_size")
    return isinstance(ranks, int) and ranks > 1


def _is_meta_part(state: Mapping[Any, Any], place: Location) -> bool:
    shape: Any = getattr(state.get("layers.0.attention.wq.weight"), "shape", None) or ()
    if len(shape) == 2 and 2 * shape[0] <= shape[1]:  # the whole matrix is about square
        return True
    names = place.parent().listing() or ()
    return len({match[1] for name in names if (match := re.fullmatch(META_FILE, name))}) > 1
