"""The remains of torch's ZIP, found by going from one local header to the next.

torch writes the pickle first. A header has no size, and the descriptor after the data has both the
size and the CRC. So an entry is whole if its descriptor stands where the pickle says that it ends.
"""

import bisect
import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ckpttool._base import limits
from ckpttool._base.errors import damaged, truncated
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.deferred import Deferred, Lost
from ckpttool._io.formats.torch_zip import PICKLE, ZipBuilder, read_folder
from ckpttool._io.registry import Source
from ckpttool._io.zip.reader import IN_ZIP64_FIELD, SIGNATURE, Archive, Listing, last_save, widened
from ckpttool._tensor.distant import expecting, is_distant
from ckpttool._tensor.storage import BLOCK, MemoryStorage, Storage
from ckpttool._tensor.views import Slice

_HEADER = struct.Struct("<4s2xHH4xIIIHH")
_DESCRIPTOR, _DESCRIPTOR64 = struct.Struct("<4xIII"), struct.Struct("<4xIQQ")
_DESCRIPTOR_SIGNATURE, _DIRECTORY_SIGNATURE, _END_SIGNATURE = b"PK\7\10", b"PK\1\2", b"PK\5\6"
_END_SIZE = 22
_HAS_DESCRIPTOR = 0x8
_ALIGNMENT = 64
_MOST_BEFORE = 16  # entries before the storages: the pickle, and the format's few settings
_SHOW_THE_ORDER = 3  # storages: 0, 1 and 2, or where torch sorts their keys as text, 0, 1 and 10


def zip_remains(source: Source, *, skips: bool) -> tuple[Checkpoint, int] | None:
    """Return the checkpoint and how many storages are lost, or None for another kind of ZIP."""
    scan = _Scan(source.data, source.name)
    if (folder := scan.up_to_the_storages()) is None:
        return None
    head = scan.archive()
    builder = _DeferringBuilder(head, folder)
    checkpoint = read_folder(head, folder, builder)
    sizes = {path: storage.nbytes for path, storage in builder.deferred.items()}
    unseen = scan.through_the_storages(sizes, _alignment(head, folder), skips=skips)
    archive, lost = scan.archive(), 0
    late = archive.entries.keys() - head.entries.keys()
    if (path := f"{folder}byteorder") in late and archive.head(path, 6) != b"little":
        raise damaged(source.name, "its byte order is stated only after its tensors")
    for path, storage in builder.deferred.items():
        entry = archive.entries.get(path)
        if not storage.nbytes:
            storage.source = MemoryStorage(b"")
        elif path in unseen:
            storage.source = Slice(source.data, unseen[path], storage.nbytes)
        # `skip_data()` leaves holes, with a CRC of 0.
        elif entry and entry.size == storage.nbytes and (entry.crc or not archive.has_crcs):
            storage.source = archive.open(path)
        else:
            storage.source, lost = Lost(storage.nbytes), lost + 1
    source.end = scan.next_save()
    return checkpoint, lost


class _DeferringBuilder(ZipBuilder):
    def __init__(self, archive: Archive, folder: str) -> None:
        super().__init__(archive, folder)
        self.deferred: dict[str, Deferred] = {}

    def open(self, path: str, nbytes: int) -> Storage:
        return self.deferred.setdefault(path, Deferred(nbytes))


def _alignment(archive: Archive, folder: str) -> int:
    path = f"{folder}.storage_alignment"
    text = archive.head(path, 9) if path in archive.entries else b""
    return (text.isdigit() and int(text)) or _ALIGNMENT


class _Header(NamedTuple):
    path: str
    listing: Listing  # without a CRC or sizes, if a descriptor follows
    start: int  # of the data
    descriptor: struct.Struct


class _Foreseen(NamedTuple):
    """Where an entry's header and data lie, if the file is laid out as torch does it."""

    path: str
    header: int
    start: int


class _Scan:
    """The whole entries at the start of a ZIP. It stops at the first that is not."""

    def __init__(self, data: Storage, name: str) -> None:
        self._data, self._name = data, name
        self._entries: dict[str, Listing] = {}
        self._folder: str | None = None  # of the pickle, once that is taken
        self._position = 0  # of the next header

    def archive(self) -> Archive:
        return Archive(self._data, self._name, (dict(self._entries), self._position))

    def up_to_the_storages(self) -> str | None:
        """Take the pickle and the entries around it, and return their folder.

        None is for another kind of ZIP, such as TorchScript, whose storages come first.
        """
        while (header := self._header_at(self._position)) and len(self._entries) < _MOST_BEFORE:
            name = header.path.rpartition("/")[2]
            if not name.startswith(".") and name not in ("", PICKLE, "byteorder", "version"):
                return self._folder
            if not self._take(header, None):
                break
        if self._folder is None:
            raise truncated(self._name, "it ends inside its pickle")
        return self._folder

    def through_the_storages(
        self, sizes: Mapping[str, int], alignment: int, *, skips: bool
    ) -> dict[str, int]:
        """Take the entries that are left. Returns where the data of those that it `skips` starts.

        Each header of a distant file takes a request, so those are fetched ahead, or skipped.
        """
        for _ in range(_SHOW_THE_ORDER):
            self._take_next(sizes)
        ahead = list(self._foreseen(sizes, alignment)) if is_distant(self._data) else []
        skipped = []
        if skips and ahead:
            # Unless zeros follow the cut, the last one is there, and no search is needed.
            found = self._is_there(ahead[-1]) and len(ahead)
            found = found or bisect.bisect(ahead, False, key=lambda one: not self._is_there(one))
            *skipped, last = ahead[: max(found, 1)]
            self._position, ahead = last.header, []
        starts = (one.header - _DESCRIPTOR64.size for one in ahead)
        with expecting(Slice(self._data, start, 512) for start in starts):
            while self._take_next(sizes):
                limits.check_tensor_count(self._name, len(self._entries) - len(sizes))
        return {one.path: one.start for one in skipped}

    def next_save(self) -> int | None:
        """Return where another save may start, which was appended to this one."""
        at = self._position
        if self._read(at, 4) == _DIRECTORY_SIGNATURE:
            end = next(self._find(_END_SIGNATURE, at, limits.DIRECTORY_BYTES), None)
            return None if end is None else end + _END_SIZE
        for start in (at, last_save(self._data, self._name) or 0):
            if start >= at and (header := self._header_at(start)) and header.path.endswith(PICKLE):
                return start
        return None

    def _foreseen(self, sizes: Mapping[str, int], alignment: int) -> Iterator[_Foreseen]:
        taken, paths = [path for path in self._entries if path in sizes], sorted(sizes)
        at = self._position
        for path in (paths if paths[: len(taken)] == taken else list(sizes))[len(taken) :]:
            size = sizes[path]
            wide = 16 * (size >= IN_ZIP64_FIELD) + 8 * (at >= IN_ZIP64_FIELD)
            # The ZIP64 field and the padding each have 4 bytes of their own in front.
            start = at + _HEADER.size + len(path.encode(errors="replace")) + (wide and 4 + wide) + 4
            start += -start % alignment
            if start > self._data.nbytes:
                return
            yield _Foreseen(path, at, start)
            at = start + size + (size and (_DESCRIPTOR64 if wide else _DESCRIPTOR).size)

    def _is_there(self, entry: _Foreseen) -> bool:
        header = self._header_at(entry.header)
        return header is not None and header.path == entry.path

    def _take_next(self, sizes: Mapping[str, int]) -> bool:
        header = self._header_at(self._position)
        return header is not None and self._take(header, sizes.get(header.path))

    def _take(self, header: _Header, size: int | None) -> bool:
        """List an entry and go past it, if it is whole. `size` is its data's, if that is known."""
        listing, start = header.listing, header.start
        is_pickle = header.path.rpartition("/")[2] == PICKLE
        if header.path in self._entries or (is_pickle and self._folder is not None):
            return False
        if listing.flags & _HAS_DESCRIPTOR:
            is_known = size is not None and not listing.method
            ends = [start + (size or 0)] if is_known else self._find(_DESCRIPTOR_SIGNATURE, start)
            described = (found for end in ends if (found := self._described(header, end)))
            if (found := next(described, None)) is None:
                return False
            listing, end = found, start + found.compressed_size + header.descriptor.size
        else:  # as other tools zip it; only the next record shows that zeros did not follow a cut
            end = start + listing.compressed_size
            if end > self._data.nbytes or self._read(end, 1) not in (b"", SIGNATURE[:1]):
                return False
        self._entries[header.path], self._position = listing, end
        if is_pickle:
            self._folder = header.path.removesuffix(PICKLE)
        return True

    def _described(self, header: _Header, end: int) -> Listing | None:
        """Return the entry's listing, if its own descriptor stands at `end`."""
        data = self._read(end, header.descriptor.size)
        if len(data) < header.descriptor.size or not data.startswith(_DESCRIPTOR_SIGNATURE):
            return None
        crc, stored, size = header.descriptor.unpack(data)
        if stored != end - header.start:
            return None
        size = size if header.listing.method else stored
        return header.listing._replace(crc=crc, compressed_size=stored, size=size)

    def _header_at(self, at: int) -> _Header | None:
        try:
            signature, flags, method, crc, stored, size, name, extra = _HEADER.unpack(
                self._read(at, _HEADER.size)
            )
            start = at + _HEADER.size + name + extra
            if signature != SIGNATURE or not name or start > self._data.nbytes:
                return None
            rest = self._read(at + _HEADER.size, name + extra)
            if IN_ZIP64_FIELD in (size, stored):
                size, stored = widened(rest[name:], [size, stored])
        except struct.error:
            return None
        path = rest[:name].decode("utf-8", "surrogateescape")
        if "\0" in path:  # the zeros began inside it
            return None
        descriptor = _DESCRIPTOR64 if rest.startswith(b"\1\0", name) else _DESCRIPTOR
        return _Header(path, Listing(flags, method, crc, stored, size, at), start, descriptor)

    def _find(self, signature: bytes, start: int, most_bytes: int | None = None) -> Iterator[int]:
        """Yield each place of a signature from `start` on, reading little where one is near."""
        size, end = 4096, self._data.nbytes if most_bytes is None else start + most_bytes
        while start < end and (block := self._read(start, size + len(signature) - 1)):
            at = -1
            while (at := block.find(signature, at + 1)) >= 0:
                yield start + at
            start, size = start + size, min(2 * size, BLOCK)

    def _read(self, start: int, size: int) -> bytes:
        """As much of a range as the file has."""
        size = min(size, self._data.nbytes - start)
        return bytes(self._data.read(start, size)) if size > 0 else b""
