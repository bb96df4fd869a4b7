"""A storage as a file object, for the standard library's ZIP and tar directory readers."""

import io
from collections.abc import Callable

from ckpttool._core.storage import Storage


class Stream(io.RawIOBase):
    """`guard` sees the place and size of each read first, and may refuse it."""

    def __init__(self, storage: Storage, guard: Callable[[int, int], None]) -> None:
        self._storage = storage
        self._guard = guard
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._storage.nbytes)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._storage.nbytes - self._position)
        size = left if size is None or size < 0 else min(size, left)
        if not size:
            return b""
        self._guard(self._position, size)
        data = bytes(self._storage.read(self._position, size))
        self._position += size
        return data
