"""The entries of a ZIP archive, as storages."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from zlib_ng import zlib_ng

from ckpttool._base import limits
from ckpttool._base.errors import damaged, unsupported
from ckpttool._base.text import byte_size
from ckpttool._io.inflation import allowance_for
from ckpttool._io.zip import directory
from ckpttool._io.zip.checksums import Checksummed
from ckpttool._tensor.blocks.scratch import Scratch
from ckpttool._tensor.distant.schedule import expecting
from ckpttool._tensor.storage import BLOCK, DamagedData, MemoryStorage, Run, Storage, spans
from ckpttool._tensor.views import Slice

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
        """An entry that is parsed rather than copied, so checked first and limited in size."""


class Archive:
    """A ZIP's directory. No entry is read until its bytes are asked for."""

    def __init__(self, source: Storage, name: str) -> None:
        self.source = source
        self.name = name
        self.spill = Scratch("inflate a compressed checkpoint")
        self.entries, self.end = directory.read(source, name)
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

    def __init__(self, archive: Archive, entry: directory.Listing, checked: bool) -> None:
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
