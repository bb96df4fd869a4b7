"""Input files.

They are read, never mapped: a mapped file that shrinks kills the process with SIGBUS.
"""

import contextlib
import os
import stat
import threading
from collections.abc import Iterator

from ckpttool._core.errors import CheckpointError
from ckpttool._core.storage import Bytes, Storage

_HAS_PREAD = hasattr(os, "preadv")  # Windows has neither it nor os.pread
_READ_AHEAD = 32 << 10
_SMALL_READ = 4 << 10


class File(Storage):
    """An open input. It fails its check if it was written to since it was opened."""

    __slots__ = (
        "_ahead",
        "_file",
        "_is_checked",
        "_last_end",
        "_lock",
        "_stamp",
        "identity",
        "name",
    )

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
        self._ahead = 0, b""  # where the bytes that were read ahead start, and those bytes
        self._last_end = 0
        self._is_checked = False  # nothing was read from the system since the last check

    def read(self, start: int, size: int) -> Bytes:
        origin, ahead = self._ahead
        if origin <= start and start + size <= origin + len(ahead):
            return ahead[start - origin : start - origin + size]
        if size > _SMALL_READ or not -_SMALL_READ <= start - self._last_end <= _SMALL_READ:
            return self._fetch(start, size)
        # A run of small tensors would otherwise take three system calls each.
        ahead = bytes(self._fetch(start, max(size, min(_READ_AHEAD, self.nbytes - start))))
        self._ahead = start, ahead
        return ahead[:size]

    def _fetch(self, start: int, size: int) -> Bytes:
        self._last_end = start + size
        if _HAS_PREAD:
            try:
                data = os.pread(self._file.fileno(), size, start)
            except OSError as error:
                raise _unreadable(self.name, error) from None
            self._is_checked = False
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
            self._is_checked = False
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
        if self._is_checked:
            return
        self._is_checked = True  # first, so that a read during the check is not lost
        status = os.fstat(self._file.fileno())
        if (status.st_size, status.st_mtime_ns) != self._stamp:
            self._is_checked = False
            raise self._changed()

    def close(self) -> None:
        self._file.close()

    def _changed(self) -> CheckpointError:
        return CheckpointError(
            f"{self.name} changed while it was being read",
            code="input-changed",
            hint="wait until the job that writes it has finished saving, then try again",
        )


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
