"""Files and folders on this machine.

They are read, never mapped: a mapped file that shrinks kills the process with SIGBUS.
"""

import contextlib
import io
import os
import stat
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, BinaryIO

from ckpttool._base.errors import CheckpointError
from ckpttool._base.values import working_folder
from ckpttool._io.location import Location, OpenFile
from ckpttool._tensor.storage import Bytes

_HAS_PREAD = hasattr(os, "preadv")  # Windows has neither it nor os.pread
_READ_AHEAD = 32 << 10
_SMALL_READ = 4 << 10
_MOST_OPEN = 16


class LocalPath(Location):
    def open(self) -> "File":
        return File(self.name)

    def listing(self) -> list[str] | None:
        if not os.path.isdir(self.name):
            return None
        with _reading(self.name):
            return sorted(os.listdir(self.name))

    def without_last_slash(self) -> "LocalPath":
        return LocalPath(self.name.rstrip("/" + os.sep) or self.name)

    @property
    def basename(self) -> str:
        return os.path.basename(self.name)

    def child(self, name: str) -> "LocalPath":
        # An index spells its names in UTF-8, whatever the locale.
        return LocalPath(
            os.path.join(self.name, os.fsdecode(name.encode(errors="surrogateescape")))
        )

    def parent(self) -> "LocalPath":
        return LocalPath(os.path.dirname(self.name) or ".")


class Stream(Location):
    """A binary file that the caller has open, such as a `BytesIO`. Nothing lies beside it."""

    def __init__(self, name: str, file: BinaryIO | None = None) -> None:
        super().__init__(name)
        self._file = file

    def open(self) -> OpenFile:
        if self._file is None:
            raise FileNotFoundError(self.name)
        return _OpenStream(self.name, self._file)

    def listing(self) -> None:
        return None


class _OpenStream(OpenFile):
    """It is read from its first byte, and left open at the position that it had."""

    __slots__ = ("_file", "_lock", "_position")

    def __init__(self, name: str, file: BinaryIO) -> None:
        with _reading(name):
            self._file, self._lock, self._position = file, threading.Lock(), file.tell()
            file.seek(0, os.SEEK_END)
            super().__init__(name, file.tell(), _identity_behind(file) or id(file))

    def read(self, start: int, size: int) -> Bytes:
        with self._lock, _reading(self.name):
            self._file.seek(start)
            data = self._file.read(size)
            while len(data) < size and (more := self._file.read(size - len(data))):
                data += more
        if len(data) != size:
            raise self.changed()
        return data

    def close(self) -> None:
        with self._lock, contextlib.suppress(OSError, ValueError):
            self._file.seek(self._position)


def identity_of(path: str) -> Hashable:
    """The device and the inode, which are the same under every name. None if nothing is there."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _identity_behind(file: Any) -> Hashable:
    """That of the file on disk which an open file reads, also through a ZIP's or a tar's member."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        status = os.stat(file.fileno())
        return status.st_dev, status.st_ino
    inner = (getattr(file, name, None) for name in ("_fileobj", "_file", "raw", "fileobj"))
    return next((_identity_behind(one) for one in inner if one not in (None, file)), None)


def path_behind(file: Any) -> str | None:
    """The path of an ordinary open file, so that the config beside it is found and protected."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        is_ordinary = type(getattr(file, "raw", file)) is io.FileIO and isinstance(file.name, str)
        if is_ordinary and os.path.samestat(os.stat(file.name), os.fstat(file.fileno())):
            file.flush()
            return str(file.name)
    return None


class File(OpenFile):
    """An open input. It fails its check if it was written to since it was opened."""

    __slots__ = ("_ahead", "_descriptor", "_is_checked", "_last_end", "_lock", "_stamp")

    def __init__(self, path: str) -> None:
        with _reading(path):
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):  # opening a pipe would block
                raise CheckpointError(
                    f"{path} is not a regular file",
                    code="unreadable",
                    hint="checkpoints are read out of order; save it to a file first",
                )
            # The working directory may have changed by the time that it is opened again.
            whole_path = os.path.join(working_folder(), path)
            self._stamp: tuple[int, int] | None = None
            self._descriptor = _Descriptor(lambda: self._open(whole_path))
            with self._descriptor as file:
                status = os.fstat(file.fileno())
        super().__init__(path, status.st_size, (status.st_dev, status.st_ino))
        self._stamp = _stamp(status)
        self._lock = threading.Lock()
        self._ahead = 0, b""  # where the bytes that were read ahead start, and those bytes
        self._last_end = 0
        self._is_checked = False  # nothing was read from the system since the last check

    def _open(self, path: str) -> io.FileIO:
        """Open the file, which must still be the one that was opened first."""
        file = io.FileIO(path)
        status = os.fstat(file.fileno())
        found = (status.st_dev, status.st_ino), _stamp(status)
        if self._stamp is not None and found != (self.identity, self._stamp):
            file.close()
            raise self.changed()
        return file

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
                with self._descriptor as file:
                    data = os.pread(file.fileno(), size, start)
            except OSError as error:
                raise self._failed(error) from None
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
                raise self._failed(error) from None
            self._is_checked = False
            if not count:  # every range was checked against the size at opening
                raise self.changed()
            start, buffer = start + count, buffer[count:]

    def _read_some(self, start: int, buffer: memoryview) -> int:
        with self._descriptor as file:
            if _HAS_PREAD:
                return os.preadv(file.fileno(), [buffer], start)
            with self._lock:
                file.seek(start)
                return file.readinto(buffer) or 0

    def verify(self) -> None:
        if self._is_checked:
            return
        self._is_checked = True  # first, so that a read during the check is not lost
        try:
            with self._descriptor as file:
                is_same = _stamp(os.fstat(file.fileno())) == self._stamp
        except (OSError, CheckpointError):
            is_same = False
        if not is_same:
            self._is_checked = False
            raise self.changed()

    def close(self) -> None:
        self._descriptor.close()

    def _failed(self, error: OSError) -> CheckpointError:
        is_gone = isinstance(error, FileNotFoundError)
        return self.changed() if is_gone else _unreadable(self.name, error)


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


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


class _Descriptor:
    """A file that may be closed between reads, so that any number of shards fits the limit.

    `with` gives it open, and holds it so.
    """

    __slots__ = ("_file", "_open", "_users")

    def __init__(self, open_file: Callable[[], io.FileIO]) -> None:
        self._open = open_file
        self._file: io.FileIO | None = None
        self._users = 0

    def __enter__(self) -> io.FileIO:
        with _pool_lock:
            if self._file is None:
                idle = [other for other in _open_now if not other._users]
                for other in idle[: max(0, len(_open_now) + 1 - _MOST_OPEN)]:
                    other.close()
                self._file = self._open()
            _open_now.pop(self, None)
            _open_now[self] = None
            self._users += 1
            return self._file

    def __exit__(self, *_: object) -> None:
        with _pool_lock:
            self._users -= 1

    def close(self) -> None:
        with _pool_lock:
            _open_now.pop(self, None)
            if self._file is not None:
                self._file.close()
                self._file = None


_pool_lock = threading.RLock()
_open_now: dict[_Descriptor, None] = {}  # the least recently used comes first


def _after_fork() -> None:
    global _pool_lock
    _pool_lock = threading.RLock()  # another thread may have held it


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
