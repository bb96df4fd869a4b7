"""An open file whose bytes are fetched by ranges."""

import abc

from ckpttool._io.location import OpenFile
from ckpttool._tensor.distant.fetcher import Distant, Fetcher
from ckpttool._tensor.storage import Bytes


class RemoteFile(OpenFile, Distant):
    def __init__(self, name: str, nbytes: int, head: bytes = b"") -> None:
        """`head` is the first bytes, where learning the size has brought them along."""
        super().__init__(name, nbytes, name)
        self.fetcher = Fetcher(nbytes, self.fetch, head)

    @abc.abstractmethod
    def fetch(self, start: int, size: int) -> Bytes:
        """Exactly these bytes. Several threads call it at once."""

    def read(self, start: int, size: int) -> Bytes:
        return self.fetcher.read(start, size)

    def close(self) -> None:
        self.fetcher.close()
