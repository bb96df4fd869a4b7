"""A nameless temporary file, for bytes that cannot be read in the order that is needed."""

import contextlib
import threading
from collections.abc import Iterable
from typing import IO

from ckpttool._base.errors import CheckpointError
from ckpttool._tensor.storage import Bytes, Storage


class Scratch(Storage):
    """The file is made at the first write. `purpose` completes "cannot ..." in an error."""

    def __init__(self, purpose: str) -> None:
        self.nbytes = 0
        self.lock = threading.RLock()
        self._purpose = purpose
        self._file: IO[bytes] | None = None

    def append(self, blocks: Iterable[Bytes]) -> int:
        """Write the blocks at the end, and return where they start."""
        with self.lock:
            start = self.nbytes
            for block in blocks:
                self.write([(self.nbytes, block)])
            return start

    def write(self, pieces: Iterable[tuple[int, Bytes]]) -> None:
        """Write each (position, bytes) piece."""
        import tempfile

        with self.lock:
            try:
                file = self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
                for start, data in pieces:
                    file.seek(start)
                    self.nbytes = max(self.nbytes, start + file.write(data))
                file.flush()
            except OSError as error:
                raise CheckpointError(
                    f"cannot {self._purpose} in a temporary file: {error.strerror}",
                    code="unreadable",
                    hint="set TMPDIR to a folder with more room",
                ) from None

    def read(self, start: int, size: int) -> Bytes:
        with self.lock:
            assert self._file is not None
            self._file.seek(start)
            return self._file.read(size)

    def __del__(self) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._file.close()
