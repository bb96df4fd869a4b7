"""Writing a picture to a file, which replaces an earlier picture of ours and nothing else."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from ckpttool._base.errors import restated
from ckpttool._base.limits import MIB
from ckpttool._base.values import bad_value
from ckpttool._io import atomic
from ckpttool._io.output import Destination, check_apart, check_file, check_local
from ckpttool._plot.sheet import need_matplotlib

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Our mark in the metadata ends with a checksum of the file. A name alone would also be found in
# a picture that someone has edited since, and in a paper that includes one.
_BLANK = "ckpttool 00000000"
_MARK = re.compile(rb"ckpttool ([0-9a-f]{8})")
_METADATA: dict[str, dict[str, str | None]] = {
    "png": {"Software": _BLANK},
    "svg": {"Creator": _BLANK, "Date": None},
    "pdf": {"Creator": _BLANK, "CreationDate": None},
}
_LARGEST = 32 * MIB


class Drawable(Protocol):
    def plot(self) -> Figure: ...


class PictureOutput:
    """The file that a command draws to. It is checked before the work, and again after it."""

    def __init__(self, destination: Destination, other_outputs: Sequence[Destination]) -> None:
        self._destination, path = destination, destination.path
        self._kind = os.path.splitext(path)[1][1:].lower()
        if self._kind not in _METADATA or "\0" in path:
            raise bad_value("plot", path, "a name that ends in .png, .svg or .pdf")
        check_local(path)
        check_apart([destination, *other_outputs])
        self._check_place()
        need_matplotlib()

    def _check_place(self) -> bool:
        """Refuse to replace an input, or anybody's own file. Returns whether a picture is there."""
        path, place = self._destination.path, self._destination.place
        check_file(self._destination, [], force=True)
        with atomic.writing(path):
            if (is_there := os.path.lexists(place)) and not _is_ours(place):
                message = "{}, and is not a picture just as ckpttool drew it"
                raise restated(atomic.exists(path), message, "delete it, or choose another name")
        return is_there

    def write(self, result: Drawable) -> str:
        """Draw the result, and return the report's line on that."""
        from ckpttool._plot.figure import rendered

        data = _marked(rendered(result.plot(), self._kind, _METADATA[self._kind]), self._kind)
        with atomic.atomic_file(self._destination.place, force=self._check_place()) as sink:
            sink.write(data)
        return f"wrote {self._destination.path} (a picture)"


def _checksum(data: bytes, mark: re.Match[bytes]) -> bytes:
    """Leaves out the mark's digits and the next four bytes, where PNG has a CRC of the mark."""
    return b"%08x" % zlib.crc32(data[: mark.start(1)] + data[mark.end() + 4 :])


def _marked(data: bytes, kind: str) -> bytes:
    """Fill in the checksum. No length changes, so PDF's table of offsets stays true."""
    mark = _MARK.search(data)
    assert mark
    head, tail = data[: mark.start(1)] + _checksum(data, mark), data[mark.end() :]
    if kind == "png":
        tail = zlib.crc32(head[head.rindex(b"tEXt") :]).to_bytes(4, "big") + tail[4:]
    return head + tail


def _is_ours(place: str) -> bool:
    if os.path.islink(place) or os.path.getsize(place) > _LARGEST:
        return False
    with open(place, "rb") as file:
        data = file.read()
    mark = _MARK.search(data)
    return mark is not None and mark[1] == _checksum(data, mark)
