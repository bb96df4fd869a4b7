"""Writing a ZIP as torch does: stored entries, each aligned so that `mmap=True` works."""

import struct
from collections.abc import Iterable
from typing import Any

from zlib_ng import zlib_ng

from ckpttool._base.progress import Progress
from ckpttool._io.atomic import Sink
from ckpttool._io.pickle.objects import blockers
from ckpttool._io.pickle.writer import PickleWriter
from ckpttool._tensor.blocks.parallel import streamed
from ckpttool._tensor.storage import Bytes
from ckpttool._tensor.trimming import Trimming

_ALIGNMENT = 64
_ZIP64_FROM = 0xFFFFFFFF
_UTF8, _HAS_DESCRIPTOR = 0x0800, 0x0008
_DATE = 0x21  # 1980-01-01, so that equal weights give equal files

_LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_END64 = struct.Struct("<4sQ2H2I4Q")
_LOCATOR = struct.Struct("<4sIQI")
_END = struct.Struct("<4s4H2IH")


class TorchZip:
    """A tree, pickled and ready to be written."""

    def __init__(self, root: Any, *, faithful: bool = False) -> None:
        writer = PickleWriter(faithful=faithful)
        self._pickle = writer.dump(root)
        if trimming := Trimming(writer.tensors):
            writer = PickleWriter(faithful=faithful, trimming=trimming)
            self._pickle = writer.dump(root)
        self._storages = writer.storages
        self.nbytes = sum(storage.nbytes for storage in writer.storages)
        self.blockers = blockers(writer.globals) + sorted(writer.oddities)

    def write(self, sink: Sink, progress: Progress) -> None:
        # There is no `.format_version` entry: with one, torch may compute offsets rather than
        # read them, and a re-zipped copy would then load wrong values in silence.
        archive = _ZipWriter(sink)
        archive.add("data.pkl", len(self._pickle), [self._pickle])
        archive.add("byteorder", 6, [b"little"])
        with streamed(self._storages, progress) as storages:
            for key, (storage, blocks) in enumerate(storages):
                archive.add(f"data/{key}", storage.nbytes, blocks, storage.crc)
        archive.add("version", 2, [b"3\n"])
        archive.finish()


class _ZipWriter:
    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._directory = bytearray()
        self._count = 0

    def add(self, path: str, size: int, blocks: Iterable[Bytes], crc: int | None = None) -> None:
        """Write an entry. A `crc` that is passed in must be one that the blocks are checked by."""
        sink, name = self._sink, b"archive/" + path.encode()
        offset, flags = sink.position, _UTF8 | (_HAS_DESCRIPTOR if size else 0)
        wide = [number for number in (size, size, offset) if number >= _ZIP64_FROM]
        version = 45 if wide else 20
        # With a descriptor the local sizes are zero, and the ZIP64 field only announces its width.
        extra = struct.pack("<2H2Q", 1, 16, 0, 0) if size >= _ZIP64_FROM else b""
        padding = -(offset + _LOCAL.size + len(name) + len(extra) + 4) % _ALIGNMENT
        extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
        fields = version, flags, 0, 0, _DATE
        sink.write(
            _LOCAL.pack(b"PK\x03\x04", *fields, 0, 0, 0, len(name), len(extra)) + name + extra
        )
        computed = 0
        for block in blocks:
            sink.write(block)
            if crc is None:
                computed = zlib_ng.crc32(block, computed)
        crc = computed if crc is None else crc
        if size:
            layout = "<4sI2Q" if size >= _ZIP64_FROM else "<4s3I"
            sink.write(struct.pack(layout, b"PK\x07\x08", crc, size, size))
        extra = struct.pack(f"<2H{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
        size, offset = min(size, _ZIP64_FROM), min(offset, _ZIP64_FROM)
        lengths, unused = (len(name), len(extra)), (0, 0, 0, 0)  # comment, disk and attributes
        self._directory += _CENTRAL.pack(
            b"PK\x01\x02", version, *fields, crc, size, size, *lengths, *unused, offset
        )
        self._directory += name + extra
        self._count += 1

    def finish(self) -> None:
        sink, count = self._sink, self._count
        start, size = sink.position, len(self._directory)
        sink.write(memoryview(self._directory))
        sink.write(_END64.pack(b"PK\x06\x06", 44, 45, 45, 0, 0, count, count, size, start))
        sink.write(_LOCATOR.pack(b"PK\x06\x07", 0, start + size, 1))
        count, size, start = min(count, 0xFFFF), min(size, _ZIP64_FROM), min(start, _ZIP64_FROM)
        sink.write(_END.pack(b"PK\x05\x06", 0, 0, count, count, size, start, 0))
