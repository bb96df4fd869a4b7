"""Where a checkpoint's bytes come from. `opening.locate` picks the kind for a name."""

import abc
from collections.abc import Hashable, Sequence

from ckpttool._base.errors import CheckpointError, changed
from ckpttool._base.notes import Note
from ckpttool._tensor.storage import Storage


class OpenFile(Storage):
    """A file's bytes. `verify` raises if it has changed since it was opened."""

    __slots__ = ("check_crcs", "identity", "name")

    def __init__(self, name: str, nbytes: int, identity: Hashable) -> None:
        self.name = name
        self.nbytes = nbytes
        self.identity = identity  # the same under every name, so that no output replaces it
        self.check_crcs = True

    @property
    def wants_crcs(self) -> bool:
        return self.check_crcs

    @property
    def notes(self) -> Sequence[Note]:
        """What is worth saying of how it is read."""
        return ()

    def changed(self) -> CheckpointError:
        return changed(self.name)

    def close(self) -> None:
        """Let go of whatever reading holds."""


class Location(abc.ABC):
    """A file or a folder. The `block_size` of its open file is the best size for a read."""

    is_distant = False  # whether a look at it takes a request

    def __init__(self, name: str) -> None:
        self.name = name  # as the user wrote it, and as messages show it

    @abc.abstractmethod
    def open(self) -> OpenFile:
        """Raises FileNotFoundError if there is nothing here."""

    @abc.abstractmethod
    def listing(self) -> list[str] | None:
        """The sorted names in this folder; None if it is no folder."""

    def has_any(self, names: Sequence[str]) -> bool:
        return not set(names).isdisjoint(self.listing() or ())

    def without_last_slash(self) -> "Location":
        return self

    @property
    def basename(self) -> str:
        return self.name.rpartition("/")[2]

    def child(self, name: str) -> "Location":
        return type(self)(f"{self.name.removesuffix('/')}/{name}")

    def parent(self) -> "Location":
        return type(self)(self.name.rpartition("/")[0])
