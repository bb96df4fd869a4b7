"""NumPy's `.npz`: a ZIP of arrays, each a short header and then its bytes."""

import math
import re

from ckpttool._base import limits
from ckpttool._base.errors import damaged
from ckpttool._base.notes import Note
from ckpttool._base.text import clipped, listed
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.registry import Format, Source
from ckpttool._io.zip.reader import Archive
from ckpttool._tensor import dtypes
from ckpttool._tensor.distant import expecting
from ckpttool._tensor.lazy import LazyTensor, row_major
from ckpttool._tensor.storage import Storage, Swapped
from ckpttool._tensor.tree import Label, Ordered
from ckpttool._tensor.views import Slice

_LONGEST_HEADER = 1024  # only arrays of records have longer ones


def _sniff(source: Source) -> bool:
    paths = source.archive.entries if source.archive else ()
    return bool(paths) and all(path.endswith(".npy") for path in paths)


def _read(source: Source) -> Checkpoint:
    archive, state = source.archive, Ordered()
    assert archive
    with expecting(map(archive.head_range, archive.entries)):
        for path in archive.entries:
            state[path.removesuffix(".npy")] = _array(archive, path)
    checkpoint = Checkpoint(
        name=source.name, format="npz", root=state, blockers=["the .npz format"]
    )
    if others := [key for key, array in state.items() if array is None]:
        checkpoint.root = Ordered({k: array for k, array in state.items() if array is not None})
        message = f"only arrays of numbers are read from {source.name}, and so not {listed(others)}"
        hint = (
            "if they hold weights, load the file in NumPy, and save each array under its own name"
        )
        heads = (archive.head(f"{key}.npy", _LONGEST_HEADER) for key in others)
        is_text = all(re.search(rb"descr['\"]: *['\"].?[SU][0-9]", head) for head in heads)
        note = Note("arrays-left-out", message, hint)
        checkpoint.notes.append(Note(note.code, message, level="info") if is_text else note)
        checkpoint.root = checkpoint.root or dict.fromkeys(others, Label("objects or text"))
    return checkpoint


def _array(archive: Archive, path: str) -> LazyTensor | None:
    """None for one that holds no plain numbers."""
    head, broken = archive.head(path, _LONGEST_HEADER), f"its array {clipped(path, 120)}"
    if not re.match(rb"(?s)\x93NUMPY[\x01-\x03]\x00..", head):
        raise damaged(archive.name, f"{broken} has no NumPy header")
    start = 10 if head[6] == 1 else 12
    end = start + int.from_bytes(head[8:start], "little")
    text = head[start:end].decode("latin-1").replace('"', "'")
    kind = re.search(r"'descr': *(?:'([<>|=]?)([a-zA-Z][^']*)'|\[)", text)
    dtype = kind and kind[2] and dtypes.of_numpy_code(kind[2])
    if kind and not dtype:
        return None
    order = re.search(r"'fortran_order': *(True|False)", text)
    sizes = re.search(r"'shape': *\(((?:[0-9]{1,14}L?(?:, *|(?=\))))*)\)", text)
    if not (kind and dtype and order and sizes):
        raise damaged(archive.name, f"{broken} has a broken header")
    shape, entry = tuple(map(int, re.findall("[0-9]+", sizes[1]))), archive.open(path)
    is_possible = len(shape) <= limits.DIMENSIONS and math.prod(filter(None, shape)) < 1 << 48
    if not is_possible or end + math.prod(shape) * dtype.itemsize != entry.nbytes:
        raise damaged(archive.name, f"{broken} has not the bytes that its shape needs")
    entry.starts_with(head[:end])
    data: Storage = Slice(entry, end, entry.nbytes - end)
    if kind[1] == ">" and dtype.component_size > 1:
        data = Swapped(data, dtype)
    stride = row_major(shape[::-1])[::-1] if order[1] == "True" else row_major(shape)
    return LazyTensor(dtype, shape, stride, 0, data)


FORMAT = Format("npz", "NumPy .npz", _sniff, _read)
