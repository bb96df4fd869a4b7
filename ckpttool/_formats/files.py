"""Input files and the checksummed byte ranges inside them.

Files are read, never mapped: a mapped file that shrinks kills the process with SIGBUS.
"""

import contextlib
import os
import stat
import threading
from collections.abc import Iterator, Sequence

from zlib_ng import zlib_ng

from ckpttool._core.errors import CheckpointError
from ckpttool._core.storage import Bytes, DamagedData, Storage, spans

_HAS_PREAD = hasattr(os, "preadv")  # Windows has neither it nor os.pread
_SMALLEST_TRACKED_READ = 64 << 10


class File(Storage):
    """An open input. It fails its check if it was written to since it was opened."""

    __slots__ = ("_file", "_lock", "_stamp", "identity", "name")

    def __init__(self, path: str) -> None:
        self.name = path
        with _reading(path):
            if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would block
                raise CheckpointError(
                    f"{path} is not a regular file",
                    code="unreadable",
                    hint="checkpoints are read out of order; save it to a file first",
                )
            self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        _keep_descriptors_spare(self._file.fileno())
        status = os.fstat(self._file.fileno())
        self.nbytes = status.st_size
        self.identity = status.st_dev, status.st_ino
        self._stamp = status.st_size, status.st_mtime_ns
        self._lock = threading.Lock()

    def read(self, start: int, size: int) -> Bytes:
        if _HAS_PREAD:
            try:
                data = os.pread(self._file.fileno(), size, start)
            except OSError as error:
                raise _unreadable(self.name, error) from None
            if len(data) == size:
                return data
        buffer = memoryview(bytearray(size))
        self.read_into(start, buffer)
        return buffer

    def read_into(self, start: int, buffer: memoryview) -> None:
        while buffer:
            try:
                count = self._read_some(start, buffer)
            except OSError as error:
                raise _unreadable(self.name, error) from None
            if not count:  # every range was checked against the size at opening
                raise self._changed()
            start, buffer = start + count, buffer[count:]

    def _read_some(self, start: int, buffer: memoryview) -> int:
        if _HAS_PREAD:
            return os.preadv(self._file.fileno(), [buffer], start)
        with self._lock:
            self._file.seek(start)
            return self._file.readinto(buffer) or 0

    def verify(self) -> None:
        status = os.fstat(self._file.fileno())
        if (status.st_size, status.st_mtime_ns) != self._stamp:
            raise self._changed()

    def close(self) -> None:
        self._file.close()

    def _changed(self) -> CheckpointError:
        return CheckpointError(
            f"{self.name} changed while it was being read",
            code="input-changed",
            hint="wait until the job that writes it has finished saving, then try again",
        )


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

    def locate(self) -> tuple[Storage, int]:
        """The storage that holds these bytes, and where they start in it."""
        raise NotImplementedError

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

    def mismatch(self) -> DamagedData:
        return DamagedData(self, "fails its CRC check")

    def _computed_crc(self, pieces: dict[int, tuple[int, int]]) -> int:
        crc = position = 0
        for start, (size, piece) in [*sorted(pieces.items()), (self.nbytes, (0, 0))]:
            if start < position:
                continue
            for offset, gap in spans(start - position):
                source, origin = self.locate()
                crc = zlib_ng.crc32(source.read(origin + position + offset, gap), crc)
            if size:
                crc = zlib_ng.crc32_combine(crc, piece, size) if start else piece
            position = start + size
        return crc


class Deferred(Storage):
    """Bytes whose place in the file is learnt only after the tensors that use them."""

    __slots__ = ("source",)

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.source: Storage | None = None

    @property
    def sources(self) -> Sequence[Storage]:
        return () if self.source is None else (self.source,)

    def read(self, start: int, size: int) -> Bytes:
        return self.sources[0].read(start, size)

    def read_into(self, start: int, buffer: memoryview) -> None:
        self.sources[0].read_into(start, buffer)


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise
    except (OSError, ValueError) as error:
        raise _unreadable(path, error) from None


def _unreadable(path: str, error: Exception) -> CheckpointError:
    cause = getattr(error, "strerror", None) or error
    hint = "check the path, its permissions and the disk"
    return CheckpointError(f"cannot read {path}: {cause}", code="unreadable", hint=hint)


def _keep_descriptors_spare(newest: int) -> None:
    """Every shard stays open, and a large job writes more than the default limit allows."""
    with contextlib.suppress(ImportError, OSError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 < soft < newest + 32:
            wanted = soft * 4 if hard == resource.RLIM_INFINITY else min(soft * 4, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
