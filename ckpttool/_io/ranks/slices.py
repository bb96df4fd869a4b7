"""The safetensors files that torch's `HuggingFaceStorageWriter` writes, a few for each rank."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.notes import Note
from ckpttool._base.text import clipped, shape_text
from ckpttool._io import json_text
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.folders import config
from ckpttool._io.folders.names import SLICES_FILE, has_only
from ckpttool._io.pickle.tensors import shape_of
from ckpttool._io.ranks import joining
from ckpttool._io.ranks.lone_part import SLICE_OFFSETS
from ckpttool._io.registry import Format, Source
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.storage import MemoryStorage
from ckpttool._tensor.tree import Ordered


def _name(rank: int, number: int, count: int) -> str:
    return f"shard-{rank:05}-model-{number:05}-of-{count:05}.safetensors"


def _read(folder: Source) -> Checkpoint:
    files = [match for name in folder.listing or () if (match := re.fullmatch(SLICES_FILE, name))]
    folder.taken.update(match[0] for match in files)
    ranks, count = _checked_numbers(folder.name, files)
    pieces: dict[str, list[joining.Piece]] = {}
    for match in files:
        file = joining.read_file(folder, match[0])
        with joining.laid_out_as("torch's safetensors shards are", file.name):
            text = MemoryStorage(file.header[SLICE_OFFSETS].encode())
            offsets = json_text.read_object(text, file.name, SLICE_OFFSETS)
            for key, tensor in file.root.items():
                origin = shape_of(offsets[key]["saved_offsets"])
                if len(origin) != len(tensor.shape):
                    raise ValueError
                pieces.setdefault(key, []).append(joining.Piece(file.name, origin, tensor))
    root = Ordered((key, _joined(folder.name, key, own, files)) for key, own in pieces.items())
    checkpoint = Checkpoint(name=folder.name, format=FORMAT.name, root=root)
    split = {key for key, own in pieces.items() if own[1:] or ranks == 1}
    settings = folder.beside and folder.beside.settings_if_sound()
    is_whole = _is_confirmed(root, split, settings or {}, folder.name, _name(ranks + 1, 1, count))
    if not (is_whole or any(_needs_no_more(root[key], pieces[key], ranks) for key in split)):
        message = (
            f"the files in {folder.name} do not say how many ranks saved them; if there were more "
            f"than {ranks}, the end of each tensor is missing"
        )
        hint = "a config.json beside them, or a model to fit, settles it"
        checkpoint.notes.append(Note("last-rank-unknown", message, hint))
    return checkpoint


def _checked_numbers(folder: str, files: Sequence[re.Match[str]]) -> tuple[int, int]:
    """The last rank, counted from 1, and the files that a rank may write."""
    joining.check_agree({match[0]: int(match[3]) for match in files}, "number of files")
    ranks, numbers = ({int(match[group]) for match in files} for group in (1, 2))
    count = int(files[0][3])
    # A rank writes only the files that it has something for.
    absent = [_name(rank, 1, count) for rank in _gaps(ranks, max(ranks))]
    if absent := absent or [_name(1, number, count) for number in _gaps(numbers, count)]:
        raise joining.missing(folder, absent)
    return max(ranks), count


def _gaps(held: Collection[int], last: int) -> list[int]:
    return [number for number in range(1, min(last, len(held) + 100) + 1) if number not in held]


def _joined(
    folder: str, key: str, pieces: Sequence[joining.Piece], files: Sequence[re.Match[str]]
) -> LazyTensor:
    joining.check_agree({p.file: len(p.origin) for p in pieces}, f"rank of {clipped(key, 120)}")
    # A rank without a share may record any offset.
    held = [piece for piece in pieces if piece.tensor.numel] or pieces[:1]
    ends = (map(sum, zip(piece.origin, piece.tensor.shape, strict=True)) for piece in held)
    try:
        return joining.joined(folder, key, tuple(map(max, zip(*ends, strict=True))), pieces)
    except CheckpointError:
        # The hole may be where one of a rank's several files would have gone.
        names = {match[0] for match in files}
        own = next(match for match in files if pieces[0].file.endswith(match[0]))
        wanted = (_name(int(match[1]), int(own[2]), int(own[3])) for match in files)
        if absent := sorted(set(wanted) - names):
            raise joining.missing(folder, absent, f"{clipped(key, 120)} has a hole") from None
        raise


def _needs_no_more(whole: LazyTensor, pieces: Sequence[joining.Piece], ranks: int) -> bool:
    """Whether a shorter last piece shows that there was no further rank.

    Each rank gets `ceil(size / ranks)` rows while they last, so a shorter piece gives the size:
    37 rows lie as 13, 13, 11 on three ranks only. But 5 lie as 2, 2, 1 on three or on four.
    """
    for axis, size in enumerate(whole.shape):
        rows = [piece.tensor.shape[axis] for piece in pieces]
        is_cut_here = len(pieces) == ranks and sum(rows) == size
        if is_cut_here and min(rows) < max(rows) == -(-size // ranks) > -(-size // (ranks + 1)):
            return True
    return False


def _is_confirmed(
    state: Mapping[str, LazyTensor],
    split: Collection[str],
    settings: Mapping[str, Any],
    folder: str,
    next_file: str,
) -> bool:
    """Whether a tensor in pieces has the size that the config gives. Raises if one falls short."""
    is_confirmed = False
    for key, wanted in config.stated_shapes(settings, state).items():
        shape = state[key].shape
        if len(shape) != len(wanted):
            continue
        if any(size < least for size, least in zip(shape, wanted, strict=True)):
            evidence = f"{key} is {shape_text(shape)}, and the config says {shape_text(wanted)}"
            raise joining.missing(folder, [next_file], evidence)
        is_confirmed |= key in split and shape == wanted
    return is_confirmed


FORMAT = Format(
    "rank-slices",
    "safetensors slices of each rank",
    lambda source: has_only(SLICES_FILE, source.listing or ()),
    _read,
    keeps_order=False,
)
