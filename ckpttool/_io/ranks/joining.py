"""What all per-rank layouts share: reading the files, joining pieces, and naming the odd file."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ckpttool._base.errors import CheckpointError, damaged
from ckpttool._base.keys import folded, leaf
from ckpttool._base.notes import Note
from ckpttool._base.text import clipped, listed, shape_text
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.pickle.reader import MALFORMED
from ckpttool._io.registry import Source, read_bytes
from ckpttool._tensor.assembled import assembled, cover_exactly
from ckpttool._tensor.distant import expecting
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._tensor.storage import Storage
from ckpttool._tensor.tree import same_bytes, same_value
from ckpttool._tensor.views import Slice, check_expansion

ONE_STEP = "the folder mixes files from different saves; keep only those of one step in it"
PER_RANK = ("running_mean", "running_var")  # FSDP does not keep BatchNorm's statistics in step
_MARK_BYTES = 2048


class Piece(NamedTuple):
    """One file's part of a tensor."""

    file: str
    origin: Shape
    tensor: LazyTensor


def read_file(folder: Source, name: str) -> Checkpoint:
    assert folder.location
    try:
        file = folder.files.open(folder.location.child(name))
    except FileNotFoundError:  # a link to nothing
        raise missing(folder.name, [name]) from None
    return read_bytes(file, file.name)


@contextmanager
def laid_out_as(what: str, name: str) -> Iterator[None]:
    """Blame the file for whatever goes wrong while its fields are taken apart."""
    try:
        yield
    except (*MALFORMED, ZeroDivisionError):
        raise damaged(name, f"it is not laid out as {what}") from None


def missing(folder: str, names: Sequence[str], evidence: str = "") -> CheckpointError:
    return CheckpointError(
        f"{folder} lacks {listed(names)}{evidence and f': {evidence}'}",
        code="missing-shard",
        hint="copy the files of every rank into the one folder; each node may have kept its own",
    )


def does_not_belong(file: str, evidence: str) -> CheckpointError:
    message = f"{file} does not belong with the other files: {evidence}"
    return CheckpointError(message, code="wrong-shard", hint=ONE_STEP)


def odd_one_out(values: Mapping[str, Hashable]) -> tuple[str, str] | None:
    """A file whose value is not the usual one, and a file whose value is. None if all agree."""
    counts = Counter(values.values())
    if len(counts) < 2:
        return None
    usual = counts.most_common(1)[0][0]
    odd = next(file for file, value in values.items() if value != usual)
    return odd, next(file for file, value in values.items() if value == usual)


def check_agree(values: Mapping[str, Any], what: str, show: Callable[[Any], str] = str) -> None:
    """Refuse files that differ in something that every rank saves alike."""
    if found := odd_one_out(values):
        ours, theirs = (clipped(show(values[file]), 80) for file in found)
        raise does_not_belong(found[0], f"its {what} is {ours}, and that of {found[1]} is {theirs}")


def check_same_keys(keys: Mapping[str, Sequence[str]]) -> None:
    if found := odd_one_out({file: frozenset(own) for file, own in keys.items()}):
        differing = sorted(set(keys[found[0]]) ^ set(keys[found[1]]))
        raise does_not_belong(found[0], f"only one of it and {found[1]} has {listed(differing)}")


def odd_copy(copies: Mapping[str, Any]) -> tuple[str, str] | None:
    """As `odd_one_out`, for tensors. Those that declare one CRC are equal without being read."""
    first = next(iter(copies.values()))
    return odd_one_out({file: _is_copy(first, value) for file, value in copies.items()})


def _is_copy(a: Any, b: Any) -> bool:
    if isinstance(a, LazyTensor) and isinstance(b, LazyTensor) and a.storage.crc is not None:
        ours, theirs = ((t.storage.crc, t.dtype, t.offset, t.shape, t.stride) for t in (a, b))
        if ours == theirs:
            return True
    return same_value(a, b)


def check_copies(key: str, copies: Mapping[str, Any]) -> None:
    if found := odd_copy(copies):
        raise does_not_belong(found[0], f"its copy of {clipped(key, 120)} is not {found[1]}'s")


def disputed_notes(keys: Collection[str]) -> list[Note]:
    """The note on keys whose copies differ. Only BatchNorm's statistics may, as under DDP."""
    if not keys:
        return []
    others = [key for key in keys if leaf(key) not in PER_RANK]
    message = f"the ranks saved different values for {listed(folded(others or list(keys)))}"
    if not others:
        return [Note("ranks-differ", f"{message}; the first rank's are taken", level="info")]
    return [Note("ranks-differ", f"{message}; only the first rank's are read", ONE_STEP)]


def twice_notes(parts: Mapping[str, Sequence[Storage]]) -> list[Note]:
    """Refuse two files with the same bytes, where each should have its own part of the weights."""
    marks = {file: [*map(_mark, own)] for file, own in parts.items()}
    with expecting(mark for own in marks.values() for mark in own if isinstance(mark, Storage)):
        alike: dict[Hashable, list[str]] = {}
        for file, own in marks.items():
            seen = (bytes(m.read(0, m.nbytes)) if isinstance(m, Storage) else m for m in own)
            alike.setdefault((*seen, *(part.nbytes for part in parts[file])), []).append(file)
    for first, second in (pair for files in alike.values() for pair in itertools.pairwise(files)):
        pairs = list(zip(parts[first], parts[second], strict=True))
        if any(a.nbytes for a, _ in pairs) and all(same_bytes(a, b) for a, b in pairs):
            message = f"{second} holds the same weights as {first}, and not its own rank's part"
            return [Note("rank-twice", message, "copy that rank's own file into the folder")]
    return []


def _mark(data: Storage) -> int | Storage:
    """A cheap fingerprint of the data: its CRC, or else some bytes from its middle."""
    middle = data.nbytes // 2
    return Slice(data, middle, min(_MARK_BYTES, middle)) if data.crc is None else data.crc


def joined(folder: str, key: str, shape: Shape, pieces: Sequence[Piece]) -> LazyTensor:
    """The tensor that the pieces tile. Pieces at one place are replicas, and must agree."""
    check_agree({piece.file: piece.tensor.dtype.name for piece in pieces}, f"dtype of {key}")
    places: dict[tuple[Shape, Shape], dict[str, LazyTensor]] = {}
    for file, origin, tensor in pieces:
        if tensor.numel:
            places.setdefault((origin, tensor.shape), {})[file] = tensor
    for copies in places.values():
        if len(copies) > 1:
            check_copies(key, copies)
    tiles = [(origin, next(iter(copies.values()))) for (origin, _), copies in places.items()]
    if not pieces or not cover_exactly(shape, tiles):
        raise CheckpointError(
            f"the pieces of {clipped(key, 120)} in {folder} overlap, or leave a hole in "
            f"{shape_text(shape)}; they are from {listed([piece.file for piece in pieces])}",
            code="wrong-shard",
            hint=f"a rank's file is missing, or {ONE_STEP}",
        )
    check_expansion(tensor for _, tensor in tiles)
    return assembled(pieces[0].tensor.dtype, shape, tiles)
