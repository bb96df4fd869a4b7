"""A bounded pool of open files, so that any number of shards fits the process's limit."""

import io
import os
import threading
from collections.abc import Callable

_MOST_OPEN = 16


class Descriptor:
    """A file that the pool may close between reads. `with` gives it open, and holds it so."""

    __slots__ = ("_file", "_open", "_users")

    def __init__(self, open_file: Callable[[], io.FileIO]) -> None:
        self._open = open_file
        self._file: io.FileIO | None = None
        self._users = 0

    def __enter__(self) -> io.FileIO:
        with _lock:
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
        with _lock:
            self._users -= 1

    def close(self) -> None:
        with _lock:
            _open_now.pop(self, None)
            if self._file is not None:
                self._file.close()
                self._file = None


_lock = threading.RLock()
_open_now: dict[Descriptor, None] = {}  # the least recently used comes first


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # another thread may have held it


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
