"""The remains of the legacy format and of safetensors, which have no checksums.

A save goes from the first byte to the last, so a byte that is not zero shows that all before it
were written. Zeros at the end show nothing: the space may only have been allocated.
"""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ckpttool._base.notes import Note
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.deferred import Deferred, Lost
from ckpttool._io.formats import legacy, safetensors
from ckpttool._io.registry import Source
from ckpttool._tensor.distant import SMALLEST, expecting
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.storage import Storage
from ckpttool._tensor.tree import plain_tensors
from ckpttool._tensor.views import Slice

_USUAL_ZEROS = 64  # bytes at the end of a tensor of integers, whose high bytes are mostly zero


class _Place(NamedTuple):
    """A legacy storage, the bytes where its size should stand, and what they should be."""

    storage: Deferred
    field: Storage
    size: bytes
    end: int

    def found(self) -> bytes:
        return bytes(self.field.read(0, self.field.nbytes))

    def was_begun(self) -> bool:
        return self.found() == self.size


def legacy_remains(source: Source, *, skips: bool) -> tuple[Checkpoint, int]:
    """Return the checkpoint, and how many of its storages are lost."""
    checkpoint, reader, storages = legacy.read_pickles(source)
    data, end, places = source.data, reader.position, []
    for storage, size in storages.values():
        field, storage.source = _part(data, end, 8), Slice(data, end + 8, storage.nbytes)
        end += 8 + storage.nbytes
        if storage.nbytes:  # an empty one cannot be lost, and its size is no evidence
            places.append(_Place(storage, field, size, end))
    if skips:
        begun = bisect.bisect(places, False, key=lambda place: not place.was_begun())
    else:
        with expecting(place.field for place in places):
            begun = len(list(itertools.takewhile(_Place.was_begun, places)))
    is_last_whole = begun and _was_finished(places[begun - 1 : begun + 1], data, checkpoint)
    lost = places[begun if is_last_whole else max(begun - 1, 0) :]
    for place in lost:
        place.storage.source = Lost(place.storage.nbytes)
    source.end = None if lost else end
    checkpoint.notes.append(_unchecked_note(source.name))
    return checkpoint, len(lost)


def _was_finished(places: Sequence[_Place], data: Storage, checkpoint: Checkpoint) -> bool:
    """Whether the last storage that was begun is whole. `places` has it, and the next if any."""
    last, *following = places
    if last.end > data.nbytes:
        return False
    if not following:
        tensors = [one for one in plain_tensors(checkpoint.root) if one.storage is last.storage]
        return not _unwritten(tensors[:1], is_broken=False)
    # Other bytes than the start of the next size mean that the damage began somewhere before.
    start = following[0].found().rstrip(b"\0")
    return following[0].size.startswith(start) and bool(start or any(data.read(last.end - 1, 1)))


def safetensors_remains(source: Source) -> tuple[Checkpoint, int]:
    """Return the checkpoint, and how many of its tensors are lost."""
    checkpoint, origin, ranges = safetensors.read_header(source)
    data, state = source.data, checkpoint.root
    keys = sorted((key for key in ranges if state[key].nbytes), key=ranges.__getitem__)
    ends = [origin, *(origin + ranges[key][1] for key in keys)]
    inside = bisect.bisect(ends, data.nbytes) - 1
    tensors = [state[key] for key in keys]
    lost, after = tensors[inside:], _part(data, ends[inside], SMALLEST)
    if _zeros_at_end(after) == after.nbytes:
        lost += _unwritten(tensors[:inside], is_broken=ends[-1] != data.nbytes)
    for tensor in lost:
        tensor.storage = Lost(tensor.nbytes)
    source.end = ends[-1]
    checkpoint.notes.append(_unchecked_note(source.name))
    return checkpoint, len(lost)


def _unchecked_note(name: str) -> Note:
    return Note("no-crc", f"{name} has no CRCs, so other damage to its data cannot be detected")


def _part(data: Storage, start: int, size: int) -> Storage:
    """As much of a range as the file has."""
    return Slice(data, start, max(0, min(size, data.nbytes - start)))


def _unwritten(tensors: Sequence[LazyTensor], *, is_broken: bool) -> list[LazyTensor]:
    """Of the tensors with which a file ends, return those that its last zeros reach into.

    Unless the file `is_broken` in another way, zeros where sound weights often have them pass.
    """
    reached = []
    for tensor in reversed(tensors):
        if zeros := _zeros_at_end(tensor.storage):
            reached.append(tensor)
            is_broken = is_broken or not _are_usual(zeros, tensor)
        if zeros < tensor.storage.nbytes:
            break
    return reached if is_broken else []


def _are_usual(zeros: int, tensor: LazyTensor) -> bool:
    """Whether it is a mask, a vector of nothing but zeros, or has integers with few at the end."""
    kind = tensor.dtype.kind
    if kind == "bool" or (zeros == tensor.storage.nbytes and len(tensor.shape) < 2):
        return True
    return kind not in ("float", "complex") and zeros < _USUAL_ZEROS


def _zeros_at_end(storage: Storage) -> int:
    end = storage.nbytes
    while end:
        start = max(0, end - SMALLEST)
        if written := len(bytes(storage.read(start, end - start)).rstrip(b"\0")):
            return storage.nbytes - start - written
        end = start
    return storage.nbytes
