"""What one file may unpack to, shared by all the archives inside it."""

import io
import math
from collections.abc import Sequence
from typing import Any

from ckpttool._base import limits
from ckpttool._base.text import byte_size
from ckpttool._io.location import OpenFile
from ckpttool._tensor.storage import Alias, Storage, verify_shared


class Allowance:
    """One budget of bytes and members for a file, so that nested archives cannot multiply it."""

    def __init__(self, nbytes: int) -> None:
        self._most = max(limits.FREE_INFLATION_BYTES, limits.INFLATION_RATIO * nbytes)
        self._inflated = self._opened = 0

    def spend(self, name: str, nbytes: int) -> None:
        self._inflated += nbytes
        if self._inflated > self._most:
            raise limits.exceeded(name, f"it inflates to more than {byte_size(self._most)}")

    def has_room_for_another(self) -> bool:
        self._opened += 1
        return self._opened <= limits.ARCHIVE_CHECKPOINTS


class Unpacked(OpenFile, Alias):
    """A file inside an archive."""

    def __init__(self, name: str, data: Storage, archive: Storage, allowance: Allowance) -> None:
        super().__init__(name, data.nbytes, name)
        self.check_crcs = archive.wants_crcs
        self.allowance = allowance
        self.depth: int = 1 + (outer.depth if (outer := _unpacked_behind(archive)) else 0)
        if self.depth > limits.ARCHIVE_DEPTH:
            raise limits.exceeded(name, f"it lies inside more than {limits.ARCHIVE_DEPTH} archives")
        self.is_checked_later = False  # while only its structure is being read
        self._data = data

    @property
    def sources(self) -> Sequence[Storage]:
        return (self._data,)

    def verify(self) -> None:
        if not self.is_checked_later:
            verify_shared(self._data)


def allowance_for(archive: Storage) -> Allowance:
    outer = _unpacked_behind(archive)
    return outer.allowance if outer else Allowance(archive.nbytes)


def _unpacked_behind(storage: Storage) -> Unpacked | None:
    while not isinstance(storage, Unpacked):
        if not storage.sources:
            return None
        storage = storage.sources[0]
    return storage


class AsFile(io.RawIOBase):
    """A storage as a file object, for `tarfile` and gzip.

    `tarfile` reads a header of any size whole, so a read of over `most_bytes` raises ValueError.
    """

    def __init__(self, storage: Storage, most_bytes: float = math.inf) -> None:
        self._storage, self._most_bytes = storage, most_bytes
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._storage.nbytes)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        if not 0 <= size <= self._most_bytes:
            raise ValueError("an enormous header")
        size = min(size, self._storage.nbytes - self._position)
        data = bytes(self._storage.read(self._position, size)) if size > 0 else b""
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
