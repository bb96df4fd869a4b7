"""Recognising a file that is only a part of a checkpoint, though it reads like a whole one."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.keys import folded
from ckpttool._base.notes import Note
from ckpttool._base.text import listed, shell_word
from ckpttool._io import json_text, registry
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.folders.names import INDEX_SUFFIX, META_FILE
from ckpttool._io.location import Location
from ckpttool._io.registry import Source
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.tree import Instance, children

SLICE_OFFSETS = "DCP_SHARDING_INFO"  # in the header of torch's safetensors shards
# Where an optimizer file of ZeRO keeps its master weights: at stages 1 and 2, and at stage 3.
FLAT_GROUPS, STAGE_3_GROUPS = "single_partition_of_fp32_groups", "fp32_flat_groups"

_ONE_OF = r"(?i)([a-z]*)[-_.]?[0-9]+[-_]of[-_]0*([0-9]{1,7})(\.|$)"
_COUNTS_TIME = r"(?i)epochs?|ep|steps?|iter\w*|fold|round|run|trial|seed|stage|task"
_RANK = r"(?i)(?<![a-z])(?:rank|shard|part|stage|[tmpe]p)[-_.]?([0-9]{1,6})"
# Megatron's and NeMo's folders, fairseq's files, and DeepSpeed's pipeline and experts.
_CUT = r"(?i)(?<![a-z])([tmpe]p_rank_|model_part-|layer_[0-9]+(-model_|_expert_))[0-9]"
_CUT_SETTINGS = r"((tensor|pipeline|expert)_)?model_parallel_size"
_FLAT_PARAMETER = r"(.*\.)?_?flat_param(_[0-9]+)?"
_MATRIX = r"(.*\.)?(embed_tokens|word_embeddings|wte|lm_head|[a-z]+_proj|c_attn|qkv)"
_GATHER = "gather the whole model with the trainer's own code, and save that"


def part_notes(checkpoint: Checkpoint, source: Source) -> list[Note]:
    """The refusal for a file that was read alone, if it is one of several."""
    name, place, notes = checkpoint.name, source.location, []
    if place is None or checkpoint.is_archive or checkpoint.format in ("sharded", "dcp"):
        return []
    in_folder = f"pass its folder, {shell_word(place.parent().name)}, for the whole model"
    if what := _what_part(checkpoint, place):
        notes.append(Note("one-rank", f"{name} holds only one rank's {what}", in_folder))
    elif not checkpoint.shards and _is_shard(place):
        notes.append(Note("one-shard", f"{name} is one shard of a larger checkpoint", in_folder))
    else:
        notes += _cut_notes(checkpoint, place)
    return notes


def _is_shard(place: Location) -> bool:
    """Whether a file is one of several shards, by its name or by an index beside it."""
    if (match := re.search(_ONE_OF, place.basename)) and not re.fullmatch(_COUNTS_TIME, match[1]):
        return int(match[2]) > 1
    for name in _names_beside(place):
        if name.endswith(INDEX_SUFFIX):
            with (
                contextlib.suppress(CheckpointError, OSError),
                registry.opened(place.parent().child(name)) as index,
            ):
                shard_of = json_text.read_object(index.data, index.name, "index").get("weight_map")
                shards = {*map(str, shard_of.values())} if isinstance(shard_of, dict) else set()
                if place.basename in shards and len(shards) > 1:
                    return True
    return False


def _names_beside(place: Location) -> list[str]:
    """The names in a local file's folder. Empty for a remote file, to spare the request."""
    with contextlib.suppress(CheckpointError, OSError):
        return [] if place.is_distant else place.parent().listing() or []
    return []


def _what_part(checkpoint: Checkpoint, place: Location) -> str | None:
    """Which part the file holds, if it is of a layout that can be joined from its folder."""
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


def _cut_notes(checkpoint: Checkpoint, place: Location) -> list[Note]:
    """The refusal for plain tensors that a trainer's own code cut, with no record of how."""
    name, sizes = checkpoint.name, _stated_ranks(checkpoint.root)
    if cut := [f"{setting} is {size:,}" for setting, size in sizes.items() if size > 1]:
        message = f"{name} holds only one rank's part of the model: its {listed(cut)}"
        return [Note("one-rank", message, _GATHER)]
    folder = place.parent().without_last_slash()
    for named, rest in ((place, None), (folder, place.basename)):
        for other in _other_ranks(named)[:1]:
            if _differs(checkpoint, other.child(rest) if rest else other):
                message = f"{name} may be only one rank's part: {other.name} has other weights"
                return [Note("one-rank", message, _GATHER)]
    if not sizes and any(re.search(_CUT, one.basename) for one in (place, folder)):
        message = f"{name} is named as one rank's part, and nothing says how many ranks there were"
        return [Note("last-rank-unknown", message, f"a model to fit settles it; or {_GATHER}")]
    return []


def _stated_ranks(root: Any) -> dict[str, int]:
    """Among how many ranks Megatron, fairseq or DeepSpeed says that it cut the layers."""
    if not isinstance(root, dict):
        return {}
    sizes = {"mp_world_size": root.get("mp_world_size")}
    if isinstance(settings := root.get("args"), (dict, Instance)):
        named = ((str(key), value) for key, value in children(settings))
        sizes.update((key, value) for key, value in named if re.fullmatch(_CUT_SETTINGS, key))
    return {name: size for name, size in sizes.items() if type(size) is int}


def _other_ranks(place: Location) -> list[Location]:
    """Its neighbours whose names differ only in the rank. Empty unless there is a rank 0."""
    if not re.search(_RANK, place.basename):
        return []

    def pattern(name: str) -> str:
        return re.sub(f"{_RANK}(_[0-9]{{3}})*", "#", name)

    family = [name for name in _names_beside(place) if pattern(name) == pattern(place.basename)]
    if not any(int(rank) == 0 for name in family for rank in re.findall(_RANK, name)):
        return []  # such as lora_rank8 beside lora_rank16
    return [place.parent().child(name) for name in family if name != place.basename]


def _differs(checkpoint: Checkpoint, other: Location) -> bool:
    """Whether another rank's file has other matrices. Under DDP, each has the whole model."""
    from ckpttool._io.ranks.joining import odd_copy

    def matrices(root: Any) -> dict[tuple[int, str], LazyTensor]:
        tables = enumerate(_tables(root))
        return {(n, k): v for n, table in tables for k, v in table.items() if k.endswith("weight")}

    with contextlib.suppress(CheckpointError, OSError), registry.opened(other) as source:
        ours, theirs = matrices(checkpoint.root), matrices(registry.read(source).root)
        return ours.keys() != theirs.keys() or any(
            odd_copy({"ours": ours[key], "theirs": theirs[key]}) for key in ours
        )
    return False


def _tables(root: Any) -> Iterator[dict[str, LazyTensor]]:
    """The named tensors of each dict near the top, where state dicts lie."""
    level, seen = [root], {id(root)}
    for _ in range(5):
        holders, level = [one for one in level if isinstance(one, dict)], []
        for holder in holders:
            table = {}
            for key, value in holder.items():
                if type(value) is LazyTensor and type(key) is str:
                    table[key] = value
                elif type(key) is str and id(value) not in seen:
                    seen.add(id(value))
                    level.append(value)
            if table:
                yield table


def flat_notes(checkpoint: Checkpoint) -> list[Note]:
    """The refusal for what FSDP leaves in a rank's parameters: flat slices, some of them empty."""
    for table in _tables(checkpoint.root):
        vectors = [key for key, value in table.items() if len(value.shape) == 1]
        if keys := [key for key in vectors if _is_flat_slice(key, table)]:
            what = f"flat or empty slices in place of {listed(folded(keys), 3)}"
            message = f"{checkpoint.name} holds {what}, as one rank of FSDP or ZeRO has them"
            return [Note("one-rank", message, _GATHER)]
    return []


def _is_flat_slice(key: str, table: Mapping[str, LazyTensor]) -> bool:
    tensor = table[key]
    if tensor.dtype.kind != "float":  # quantizers pack their codes flat
        return False
    if not key.endswith(".weight"):
        return "flat_param" in key and bool(re.fullmatch(_FLAT_PARAMETER, key))
    layer = key.removesuffix(".weight")
    if bias := table.get(f"{layer}.bias"):  # a norm's is as long as its weight
        return not tensor.numel or (len(bias.shape) == 1 and 1 != tensor.numel != bias.numel)
    return not tensor.numel or bool(re.fullmatch(_MATRIX, layer))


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
