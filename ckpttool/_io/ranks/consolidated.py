"""Meta's `consolidated.NN.pth`: plain state dicts, each with a part of every matrix."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ckpttool._base.errors import unsupported
from ckpttool._base.text import clipped
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.folders.names import META_FILE, has_only
from ckpttool._io.ranks import joining
from ckpttool._io.ranks.lone_part import part_notes
from ckpttool._io.registry import Format, Source
from ckpttool._tensor.assembled import joined
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.tree import Ordered, name_text
from ckpttool._tensor.views import packed

# Nothing in the files says how they were cut, so this goes by the names of Llama's layers.
_SPLIT = r"layers\.[0-9]+\.(?:attention\.(w[qkvo])|feed_forward\.(w[123]))\.weight|(output)\.weight"
_BY_COLUMNS = ("wo", "w2")
_EMBEDDING, _QUERY = "tok_embeddings.weight", "layers.0.attention.wq.weight"
_WHAT = "Meta's files are"


def _read(folder: Source) -> Checkpoint:
    assert folder.location and folder.beside
    matches = [m for name in folder.listing or () if (m := re.fullmatch(META_FILE, name))]
    folder.taken.update(match[0] for match in matches)
    suffix = min(match[2] for match in matches)  # the same files may be there in two formats
    held = {int(match[1]): match[0] for match in matches if match[2] == suffix}

    def absent(count: int) -> list[str]:
        return [f"consolidated.{rank:02}.{suffix}" for rank in range(count) if rank not in held]

    if gaps := absent(max(held)):
        raise joining.missing(folder.name, gaps)
    files = [joining.read_file(folder, name) for _, name in sorted(held.items())]
    settings = folder.beside.settings("params.json") or {}
    with joining.laid_out_as(_WHAT, files[0].name):
        query = files[0].root.get(_QUERY) if isinstance(files[0].root, dict) else None
        if isinstance(query, LazyTensor) and (settings or files[1:]):
            rows, width = query.shape
            wanted = settings["n_heads"] * settings["head_dim"] if "head_dim" in settings else width
            evidence = f"{_QUERY} has {rows * len(files):,} of its {wanted:,} rows"
            if rows * len(files) < wanted:
                raise joining.missing(folder.name, absent(min(-(-wanted // rows), 100)), evidence)
            if rows * len(files) > wanted:
                raise joining.does_not_belong(files[-1].name, f"with it, {evidence}")
    if len(files) == 1:
        files[0].notes += part_notes(files[0], folder.inner(held[0]))
        return files[0]
    states = {}
    for file in files:
        with joining.laid_out_as(_WHAT, file.name):
            states[file.name] = {name_text(key): value for key, value in file.root.items()}
    joining.check_same_keys({file: list(state) for file, state in states.items()})
    root, first = Ordered(), states[files[0].name]
    for key in first:
        with joining.laid_out_as(_WHAT, files[0].name):
            parts = {file: state[key] for file, state in states.items()}
            root[key] = _whole(folder.name, key, parts, first, settings)
    notes = [note for file in files for note in file.notes]
    if isinstance(query, LazyTensor):
        notes += joining.twice_notes({file: [packed(one[_QUERY])] for file, one in states.items()})
    return Checkpoint(name=folder.name, format=FORMAT.name, root=root, notes=notes)


def _whole(
    folder: str,
    key: str,
    parts: Mapping[str, Any],
    first: Mapping[str, Any],
    settings: Mapping[str, Any],
) -> Any:
    match = re.fullmatch(_SPLIT, key)
    if not match and key != _EMBEDDING:
        if len(getattr(first[key], "shape", None) or ()) > 1 and joining.odd_copy(parts):
            what = f"in parts, and how {clipped(key, 120)} was cut is not known"
            raise unsupported(
                folder, what, "only Llama's layers are; use the model's own converter"
            )
        joining.check_copies(key, parts)
        return first[key]
    layouts = {file: (part.dtype.name, *part.shape) for file, part in parts.items()}
    joining.check_agree(layouts, clipped(key, 120))
    pieces: Sequence[Any] = list(parts.values())
    if not all(isinstance(piece, LazyTensor) and len(piece.shape) == 2 for piece in pieces):
        raise TypeError
    if not match:  # Llama 1 and 2 cut it by columns, and Llama 3 by rows
        return joined(pieces, int(pieces[0].shape[1] != first[_QUERY].shape[1]))
    if match[1] in ("wk", "wv"):
        pieces = _without_repeats(key, parts, settings, first[_QUERY].shape[1])
    return joined(pieces, int(match[match.lastindex or 0] in _BY_COLUMNS))


def _without_repeats(
    key: str, parts: Mapping[str, LazyTensor], settings: Mapping[str, Any], width: int
) -> Sequence[LazyTensor]:
    """Each head once. With more ranks than key and value heads, neighbours hold the same one."""
    files, pieces = list(parts), list(parts.values())
    if not settings.get("n_kv_heads"):
        return pieces
    rows = settings["n_kv_heads"] * settings.get("head_dim", width // settings["n_heads"])
    repeats = max(1, len(pieces) * pieces[0].shape[0] // rows)
    for start in range(0, len(files), repeats):
        joining.check_copies(key, {file: parts[file] for file in files[start : start + repeats]})
    return pieces[::repeats]


FORMAT = Format(
    "consolidated",
    "Meta's consolidated files",
    lambda source: has_only(META_FILE, source.listing or ()),
    _read,
)
