"""Reading a sharded checkpoint from its `*.index.json`."""

import re
from typing import Any

from ckpttool._base import limits
from ckpttool._base.errors import CheckpointError, unsupported
from ckpttool._base.text import listed
from ckpttool._io import json_text
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.folders.names import INDEX_SUFFIX
from ckpttool._io.formats import safetensors
from ckpttool._io.registry import Format, Source, read_bytes, refusal
from ckpttool._tensor.tree import Ordered, name_text, saved_metadata

_OTHER_INDEXES = r"\.(weights|(h5|msgpack)\.index)\.json$"


def _sniff(source: Source) -> bool:
    """Whether a file opens as a JSON object, in UTF-8 or UTF-16, or is a broken one by its name."""
    if source.location is None:
        return False
    if source.head.translate(None, b"\0\xef\xbb\xbf\xff\xfe \t\r\n").startswith((b'{"', b"{}")):
        return True
    is_unknown = refusal(source.head, source.name).code == "unknown-format"
    return is_unknown and source.name.endswith(INDEX_SUFFIX)


def weight_map(index: Source) -> tuple[dict[str, str], dict[str, Any]]:
    """The index's shard for each key, and its metadata."""
    parsed = json_text.read_object(index.data, index.name, "index")
    shard_of, metadata = parsed.get("weight_map"), parsed.get("metadata")
    if not isinstance(shard_of, dict) or not all(isinstance(v, str) for v in shard_of.values()):
        raise CheckpointError(
            f"{index.name} is JSON, but not a shard index: it has no weight_map of file names",
            code="bad-index",
            hint=f"pass the model's folder, its weights file or its *{INDEX_SUFFIX}",
        )
    limits.check_tensor_count(index.name, len(shard_of))
    return shard_of, metadata if isinstance(metadata, dict) else {}


def _read(index: Source) -> Checkpoint:
    assert index.location
    if re.search(_OTHER_INDEXES, index.location.basename):
        what = "the index of Keras' or Flax's shards, which ckpttool does not read"
        raise unsupported(index.name, what, "load it in its own framework, and save it as one file")
    shard_of, metadata = weight_map(index)
    keys_in: dict[str, set[str]] = {}
    for key, shard in shard_of.items():
        keys_in.setdefault(shard, set()).add(key)
    whole = Checkpoint(name=index.name, format="sharded", root=Ordered(), shards=[*keys_in])
    versions: dict[Any, Any] = {}
    # Keys come in the shards' order, since editors and `json.dump` reorder the index.
    for shard in sorted(keys_in):
        file = index.files.member(index.location, shard)
        part = read_bytes(file, file.name)
        _check_keys(part, keys_in[shard], index.name)
        whole.root.update(part.root)
        whole.header.update(part.header)
        whole.blockers = sorted({*whole.blockers, *part.blockers})
        if part.format != safetensors.FORMAT.name:  # its notes, on ties, are made below for all
            whole.notes += part.notes
        saved = saved_metadata(part.root)
        versions.update(saved if isinstance(saved, dict) else {})
    if versions:
        whole.root.attributes = {"_metadata": versions}
    whole.notes += safetensors.dropped_ties({**metadata, **whole.header}, whole.root)
    return whole


def _check_keys(shard: Checkpoint, expected: set[str], index: str) -> None:
    held = set(shard.root) if isinstance(shard.root, dict) else set()
    if held == expected:
        return
    if expected - held:
        evidence = f"lacks {listed(sorted(expected - held))}"
    else:
        evidence = f"also holds {listed(sorted(map(name_text, held - expected)))}"
    raise CheckpointError(
        f"the shard {shard.name} does not match {index}: it {evidence}",
        code="wrong-shard",
        hint="the folder mixes files from different saves; download or copy it again",
    )


FORMAT = Format("sharded", "sharded checkpoint", _sniff, _read, keeps_order=False)
