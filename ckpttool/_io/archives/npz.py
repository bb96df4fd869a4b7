"""NumPy's `.npz`: a ZIP of arrays, each a short header and then its bytes."""

import io
import math
import re
from typing import NamedTuple

from ckpttool._base import limits
from ckpttool._base.errors import damaged
from ckpttool._base.notes import Note, ignoring_warnings
from ckpttool._base.text import clipped, listed
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.registry import Format, Source
from ckpttool._io.zip.reader import Archive
from ckpttool._tensor import dtypes
from ckpttool._tensor.distant import expecting
from ckpttool._tensor.dtypes import DType
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._tensor.tree import Label, Ordered
from ckpttool._tensor.views import Slice, numpy_layout

_USUAL_HEADER = 1024  # only arrays of records have longer ones
_LONGEST_HEADER = 1 << 18


def _sniff(source: Source) -> bool:
    paths = source.archive.entries if source.archive else ()
    return bool(paths) and all(path.endswith(".npy") for path in paths)


def _read(source: Source) -> Checkpoint:
    archive, state = source.archive, Ordered()
    assert archive
    others = {}  # NumPy's letter for the kind of each array that is not read
    with expecting(map(archive.head_range, archive.entries)):
        for path in archive.entries:
            key, header = path.removesuffix(".npy"), _header(archive, path)
            if dtype := dtypes.of_numpy_code(header.code[1:]):
                state[key] = _tensor(archive, path, header, dtype)
            else:
                others[key] = header.code[1]
    root = state or dict.fromkeys(others, Label("objects or text"))
    checkpoint = Checkpoint(name=source.name, format="npz", root=root, blockers=["the .npz format"])
    if others:
        names = listed(list(others))
        message = f"only arrays of numbers are read from {source.name}, and so not {names}"
        hint = (
            "if they hold weights, load the file in NumPy, and save each array under its own name"
        )
        note = Note("arrays-left-out", message, hint)
        is_text = set(others.values()) <= {"S", "U"}
        checkpoint.notes.append(Note(note.code, message, level="info") if is_text else note)
    return checkpoint


class _Header(NamedTuple):
    data: bytes
    shape: Shape
    is_fortran: bool
    code: str  # the byte order and the type, as in `<f4`


def _header(archive: Archive, path: str) -> _Header:
    """Parse an array's header. NumPy reads it as a literal, and so runs no code."""
    from numpy.lib import format as npy  # not at the top, as every other ZIP is sniffed here too

    head, array = archive.head(path, _USUAL_HEADER), f"its array {clipped(path, 120)}"
    if not re.match(rb"(?s)\x93NUMPY[\x01-\x03]\x00..", head):
        raise damaged(archive.name, f"{array} has no NumPy header")
    if b"\n" not in head[12:]:  # which ends a header
        head = archive.head(path, _LONGEST_HEADER)
    # Version 3 differs from 2 only in how it encodes the names of a record's fields.
    parse = npy.read_array_header_1_0 if head[6] == 1 else npy.read_array_header_2_0
    file = io.BytesIO(head)
    file.seek(npy.MAGIC_LEN)
    try:
        with ignoring_warnings():  # on headers that Python 2 wrote
            shape, is_fortran, dtype = parse(file, max_header_size=_LONGEST_HEADER)
    except Exception:  # Python's parser and tokenizer raise many kinds
        raise damaged(archive.name, f"{array} has a broken header") from None
    return _Header(head[: file.tell()], tuple(map(int, shape)), is_fortran, dtype.str)


def _tensor(archive: Archive, path: str, header: _Header, dtype: DType) -> LazyTensor:
    entry, shape, start = archive.open(path), header.shape, len(header.data)
    is_possible = len(shape) <= limits.DIMENSIONS and min(shape, default=0) >= 0
    is_possible = is_possible and math.prod(filter(None, shape)) < 1 << 48
    if not is_possible or start + math.prod(shape) * dtype.itemsize != entry.nbytes:
        evidence = f"its array {clipped(path, 120)} has not the bytes that its shape needs"
        raise damaged(archive.name, evidence)
    entry.starts_with(header.data)
    data, is_big = Slice(entry, start, entry.nbytes - start), header.code[0] == ">"
    return numpy_layout(dtype, shape, data, is_big_endian=is_big, is_fortran=header.is_fortran)


FORMAT = Format("npz", "NumPy .npz", _sniff, _read)
