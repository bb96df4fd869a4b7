"""The entries of a ZIP archive, as storages."""

import abc
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from zlib_ng import zlib_ng

from ckpttool._base import limits
from ckpttool._base.errors import CheckpointError, damaged, truncated, unsupported
from ckpttool._base.hints import command, phrase
from ckpttool._base.options import Option
from ckpttool._base.text import byte_size
from ckpttool._io.inflation import allowance_for
from ckpttool._tensor.blocks.scratch import Scratch
from ckpttool._tensor.distant import expecting
from ckpttool._tensor.storage import BLOCK, Bytes, DamagedData, MemoryStorage, Run, Storage, spans
from ckpttool._tensor.views import Slice

# A ZIP's central directory.
#
# `zipfile` takes five times as long, a tenth of the whole of `fix` on a file of many tensors, and
# builds every entry before anyone can object to their number.

_END = struct.Struct("<10xHIIH")
_END64 = struct.Struct("<4s28xQQQ")
_LOCATOR_SIZE = 20
_ENTRY = struct.Struct("<4s4xHH4xIIIHHH8xI")
_LONGEST_COMMENT = 0xFFFF
IN_ZIP64_FIELD = 0xFFFFFFFF
_OTHER_ENTRIES = 10_000  # room for entries that hold no tensor


class Listing(NamedTuple):
    flags: int
    method: int
    crc: int
    compressed_size: int
    size: int
    header_offset: int


def read(source: Storage, name: str) -> tuple[dict[str, Listing], int]:
    """The entries, and where the archive ends. If several were appended, the first is read."""
    try:
        count, size, start, origin, end = _locate(source, name, source.nbytes)
        for _ in range(limits.SAVES):
            if origin <= 0:
                break
            try:
                count, size, start, origin, end = _locate(source, name, origin)
            except CheckpointError:
                raise damaged(name, "an unfinished save lies before its ZIP directory") from None
        else:
            raise limits.exceeded(name, f"it holds over {limits.SAVES:,} saves")
        limits.check_tensor_count(name, count - _OTHER_ENTRIES)
        if size > limits.DIRECTORY_BYTES:
            raise limits.exceeded(name, f"its ZIP directory takes {byte_size(size)}")
        if start + size > source.nbytes:
            raise damaged(name, "its ZIP directory lies outside the file")
        return _entries(bytes(source.read(start, size)), count), end
    except (struct.error, ValueError):
        raise damaged(name, "its ZIP directory is unreadable") from None


def last_save(source: Storage, name: str) -> int | None:
    """Return where the archive starts with which the bytes end, if they end with one."""
    try:
        *_, origin, end = _locate(source, name, source.nbytes)
    except (CheckpointError, ValueError):
        return None
    return origin if end == source.nbytes else None


def _locate(source: Storage, name: str, limit: int) -> tuple[int, int, int, int, int]:
    """Find the last archive that ends before `limit`.

    Returns its directory's number of entries, size and start, then the archive's start and end.
    """
    # Only a comment can push the end record back, so the short look nearly always suffices.
    for reach in (_END.size, _END.size + _LONGEST_COMMENT):
        length = min(limit, reach + _LOCATOR_SIZE + _END64.size)
        tail = bytes(source.read(limit - length, length))
        end = tail.rfind(b"PK\x05\x06", max(0, length - reach), max(0, length - _END.size + 4))
        if end >= 0:
            break
    else:
        evidence = f"it ends after {byte_size(source.nbytes)}, without its ZIP directory"
        raise truncated(name, evidence)
    count, size, start, comment = _END.unpack_from(tail, end)
    after, end64 = end + _END.size + comment, end - _LOCATOR_SIZE - _END64.size
    if end64 >= 0 and tail.startswith(b"PK\x06\x07", end - _LOCATOR_SIZE):
        signature, count, size, start = _END64.unpack_from(tail, end64)
        if signature != b"PK\x06\x06":
            raise ValueError
        end = end64
    # Offsets count from the archive's own start, and its directory ends at the end record.
    return count, size, start, limit - length + end - size - start, limit - length + after


def _entries(data: bytes, count: int) -> dict[str, Listing]:
    entries, at = {}, 0
    for _ in range(count):
        signature, flags, method, crc, stored, size, name, extra, comment, offset = (
            _ENTRY.unpack_from(data, at)
        )
        if signature != b"PK\x01\x02":
            raise ValueError
        at += _ENTRY.size + name
        if IN_ZIP64_FIELD in (size, stored, offset):
            size, stored, offset = widened(data[at : at + extra], [size, stored, offset])
        path = data[at - name : at].decode("utf-8", "surrogateescape")
        entries[path] = Listing(flags, method, crc, stored, size, offset)
        at += extra + comment
    if at != len(data):
        raise ValueError
    return entries


def widened(extra: bytes, numbers: list[int]) -> list[int]:
    """Replace each saturated number with the next one from the ZIP64 field."""
    at = 0
    while (field := struct.unpack_from("<HH", extra, at))[0] != 1:
        at += 4 + field[1]
    wide = [index for index, number in enumerate(numbers) if number == IN_ZIP64_FIELD]
    for index, number in zip(
        wide, struct.unpack_from(f"<{len(wide)}Q", extra, at + 4), strict=True
    ):
        numbers[index] = number
    return numbers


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
        """Check the CRC in one step, which is quicker for a file of many small tensors."""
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


SIGNATURE = b"PK\x03\x04"

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_USUAL_HEADER = 512  # a local header with its name and padding is seldom longer
_FIRST_READ = 2048  # of an entry whose head is wanted
_ENCRYPTED = 0x1
_STORED, _DEFLATED = 0, 8
_OTHER_METHODS = {9: "deflate64", 12: "bzip2", 14: "LZMA", 93: "zstd"}


class Entries(Protocol):
    """The named parts of torch's format, zipped or not."""

    name: str
    has_crcs: bool

    @property
    def entries(self) -> Mapping[str, object]: ...

    def open(self, path: str) -> Storage: ...

    def open_document(self, path: str, most_bytes: float = ...) -> Storage:
        """Open an entry that will be parsed. It is verified first, and limited in size."""


class Archive:
    """A ZIP's directory. No entry is read until its bytes are asked for."""

    def __init__(
        self, source: Storage, name: str, found: tuple[dict[str, Listing], int] | None = None
    ) -> None:
        """`found` stands in for a directory that is lost: the entries, and where they end."""
        self.source = source
        self.name = name
        self.spill = Scratch("inflate a compressed checkpoint")
        self.entries, self.end = found or read(source, name)
        # `set_crc32_options(False)` writes zero for every entry.
        self.has_crcs = any(entry.crc for entry in self.entries.values())
        self.checks_crcs = self.has_crcs and source.wants_crcs
        self.allowance = allowance_for(source)
        self._check_sizes()

    def _check_sizes(self) -> None:
        size, entries = self.source.nbytes, self.entries.values()
        if sum(entry.compressed_size for entry in entries) > size or any(
            entry.header_offset > size - _LOCAL_HEADER.size - entry.compressed_size
            for entry in entries
        ):
            raise damaged(self.name, "its ZIP directory lists more bytes than the file holds")
        inflated = sum(entry.size for entry in entries if entry.method != _STORED)
        self.allowance.spend(self.name, inflated)

    def open(self, path: str, *, checked: bool = True) -> "_Entry":
        entry = self.entries.get(path)
        if entry is None:
            raise damaged(self.name, f"its entry {path} is missing")
        if entry.flags & _ENCRYPTED or entry.method not in (_STORED, _DEFLATED):
            method = _OTHER_METHODS.get(entry.method, "an unknown method")
            what = "with a password" if entry.flags & _ENCRYPTED else f"compressed with {method}"
            hint = "unpack it; if it holds a data.pkl, zip that folder again with `zip -r -0`"
            raise unsupported(self.name, f"a ZIP {what}, which torch cannot read either", hint)
        if entry.method == _STORED and entry.compressed_size != entry.size:
            raise damaged(self.name, f"its entry {path} has two different sizes")
        return _Entry(self, entry, checked and self.checks_crcs)

    def head(self, path: str, size: int) -> bytes:
        """The first bytes of an entry, unchecked, without inflating the rest."""
        try:
            return self.open(path).head(size)
        except DamagedData as error:
            raise damaged(self.name, f"its entry {path} {error.args[0]}") from None

    def head_range(self, path: str) -> Storage:
        """Roughly what `head` reads."""
        start = self.entries[path].header_offset
        return Slice(
            self.source, start, min(_FIRST_READ + _USUAL_HEADER, self.source.nbytes - start)
        )

    def open_document(self, path: str, most_bytes: float = limits.PICKLE_BYTES) -> Storage:
        storage, entry = self.open(path), self.entries[path]
        most = max(
            limits.FREE_PICKLE_INFLATION_BYTES, limits.INFLATION_RATIO * entry.compressed_size
        )
        if storage.nbytes > min(most, most_bytes):
            raise limits.exceeded(self.name, f"its entry {path} takes {byte_size(storage.nbytes)}")
        try:
            storage.verify()
        except DamagedData as error:
            raise damaged(self.name, f"its entry {path} {error.args[0]}") from None
        return storage


class _Entry(Checksummed):
    __slots__ = ("_archive", "_compressed_size", "_header", "_is_deflated", "_place")

    def __init__(self, archive: Archive, entry: Listing, checked: bool) -> None:
        super().__init__(entry.size, entry.crc if checked else None)
        self._archive = archive
        self._header = entry.header_offset
        self._compressed_size = entry.compressed_size
        self._is_deflated = entry.method == _DEFLATED
        self._place: tuple[Storage, int] | None = None

    @property
    def sources(self) -> Sequence[Storage]:
        return (self._archive.source,)

    @property
    def block_size(self) -> int:
        return BLOCK

    def runs(self, start: int, size: int) -> Iterator[Run]:
        source = self._archive.source
        if self._is_deflated:  # its first read inflates all of it
            if start or self._place:
                return
            size = self._compressed_size
        start += self._header
        yield source, start, min(size + _USUAL_HEADER, source.nbytes - start)

    def locate(self) -> tuple[Storage, int]:
        if self._place is None:
            if not self._is_deflated:
                self._place = self._archive.source, self._data_start()
            elif self.nbytes <= 4096:
                return MemoryStorage(b"".join(self._inflated())), 0
            else:
                spill = self._archive.spill  # deflate allows no random access
                with spill.lock, expecting([self]):
                    self._place = self._place or (spill, spill.append(self._inflated()))
        return self._place

    def head(self, size: int) -> bytes:
        size, data = min(size, self.nbytes), b""
        if not self._is_deflated:
            return bytes(self.read(0, size))
        blocks = self._inflated(_FIRST_READ)
        while len(data) < size:
            data += next(blocks)
        return data[:size]

    def mismatch(self) -> DamagedData:
        if self.crc != 0:
            return super().mismatch()
        hint = "save it again outside torch.serialization.skip_data()"
        return DamagedData(self, "was never written: its CRC is 0, as skip_data() leaves it", hint)

    def _data_start(self) -> int:
        # The padding before the data is recorded in the local header alone.
        source = self._archive.source
        signature, name, extra = _LOCAL_HEADER.unpack(source.read(self._header, _LOCAL_HEADER.size))
        start: int = self._header + _LOCAL_HEADER.size + name + extra
        if signature != SIGNATURE or start + self._compressed_size > source.nbytes:
            raise DamagedData(self, "has a broken ZIP header")
        return start

    def _inflated(self, step: int = BLOCK) -> Iterator[bytes]:
        inflater, origin, left = zlib_ng.decompressobj(-15), self._data_start(), self.nbytes
        try:
            for start, size in spans(self._compressed_size, step):
                data = self._archive.source.read(origin + start, size)
                while left and (block := inflater.decompress(data, min(left, step))):
                    data, left = inflater.unconsumed_tail, left - len(block)
                    yield block
        except zlib_ng.error:  # type: ignore[misc]
            raise DamagedData(self, "cannot be inflated") from None
        if left:
            raise DamagedData(self, "inflates to fewer bytes than it declares")
