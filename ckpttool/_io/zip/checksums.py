"""Checking a declared CRC-32 while the bytes are read for their real purpose."""

import abc

from zlib_ng import zlib_ng

from ckpttool._base.hints import command, phrase
from ckpttool._base.options import Option
from ckpttool._tensor.distant.schedule import expecting
from ckpttool._tensor.storage import Bytes, DamagedData, Storage, spans
from ckpttool._tensor.views import Slice

_SMALLEST_TRACKED_READ = 64 << 10


class Checksummed(Storage):
    """Bytes with a declared CRC-32.

    Each large read leaves its own CRC behind, so checking costs no second pass, whatever the
    order of the reads and however many threads make them.
    """

    __slots__ = ("_crc", "_pieces")

    def __init__(self, nbytes: int, crc: int | None) -> None:
        self.nbytes = nbytes
        self._crc = crc
        # start -> (size, CRC); None once there is nothing left to check
        self._pieces: dict[int, tuple[int, int]] | None = None if crc is None else {}

    @abc.abstractmethod
    def locate(self) -> tuple[Storage, int]:
        """The storage that holds these bytes, and where they start in it."""

    @property
    def crc(self) -> int | None:
        return self._crc

    def read(self, start: int, size: int) -> Bytes:
        source, origin = self.locate()
        data = source.read(origin + start, size)
        self._track(start, data)
        return data

    def read_into(self, start: int, buffer: memoryview) -> None:
        source, origin = self.locate()
        source.read_into(origin + start, buffer)
        self._track(start, buffer)

    def starts_with(self, head: bytes) -> None:
        """Take note of bytes that were read another way, so that `verify` need not go back."""
        if self._pieces is not None:
            self._pieces[0] = len(head), zlib_ng.crc32(head)

    def _track(self, start: int, data: Bytes) -> None:
        size, pieces = len(data), self._pieces
        is_worth_it = size >= _SMALLEST_TRACKED_READ or start + size == self.nbytes
        if pieces is not None and size and is_worth_it:
            pieces[start] = size, zlib_ng.crc32(data)

    def verify(self) -> None:
        if self._pieces is not None:
            if self._computed_crc(self._pieces) != self._crc:
                raise self.mismatch()
            self._pieces = None
        for source in self.sources:
            source.verify()

    def read_all(self) -> bytes:
        source, origin = self.locate()
        data = bytes(source.read(origin, self.nbytes))
        if self._crc is not None and zlib_ng.crc32(data) != self._crc:
            raise self.mismatch()
        self._pieces = None
        self.verify()
        return data

    def mismatch(self) -> DamagedData:
        hint = phrase(
            "download or copy it again; if it was edited in place on purpose, as through mmap, "
            "`{}` writes a copy with new CRCs",
            command("fix", options=[Option("no_verify")]),
        )
        return DamagedData(self, "fails its CRC check", hint)

    def _computed_crc(self, pieces: dict[int, tuple[int, int]]) -> int:
        crc = position = 0
        for start, (size, piece) in [*sorted(pieces.items()), (self.nbytes, (0, 0))]:
            if start < position:
                continue
            if start > position:
                crc = self._crc_of_unread(position, start - position, crc)
            if size:
                crc = zlib_ng.crc32_combine(crc, piece, size) if start else piece
            position = start + size
        return crc

    def _crc_of_unread(self, start: int, size: int, crc: int) -> int:
        source, origin = self.locate()
        unread = Slice(source, origin + start, size)
        with expecting([unread]):
            for offset, length in spans(size):
                crc = zlib_ng.crc32(unread.read(offset, length), crc)
        return crc
