"""Where a checkpoint's bytes come from: a file or a folder, and the files that it has open."""

import abc
import re
from collections.abc import Callable, Hashable, Sequence

from ckpttool._base.errors import CheckpointError, changed
from ckpttool._base.notes import Note
from ckpttool._base.text import clipped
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


SHARD_NAME = r"-\d+-of-\d+\."


def check_inside(index: str, relative: str) -> None:
    """Refuse a name from the file `index` that leads out of its folder."""
    # The rules of POSIX and of Windows alike: no root, drive or URL, and no step upwards.
    if re.match(r"[/\\]|.:|.*://", relative) or ".." in re.split(r"[/\\]", relative):
        raise CheckpointError(
            f"{index} points outside its folder, at {clipped(relative, 200)}",
            code="bad-index",
            hint="an index may only name files in its own folder",
        )


class FileSet:
    """Every file that one checkpoint has open."""

    def __init__(self, *, check_crcs: bool = True, guard: Callable[[], None] | None = None) -> None:
        self.guard = guard  # raises if the folder was swapped for another meanwhile
        self._check_crcs = check_crcs
        self.files: list[OpenFile] = []
        self._by_name: dict[str, OpenFile] = {}

    def open(self, location: Location) -> OpenFile:
        if location.name not in self._by_name:
            file = self._by_name[location.name] = location.open()
            file.check_crcs = self._check_crcs
            self.files.append(file)
            if self.guard:
                self.guard()
        return self._by_name[location.name]

    def member(self, index: Location, relative: str) -> OpenFile:
        """A file that `index` names. It may be a link, as in the Hugging Face cache."""
        check_inside(index.name, relative)
        try:
            return self.open(index.parent().child(relative.encode(errors="replace").decode()))
        except FileNotFoundError:
            raise CheckpointError(
                f"the shard {clipped(relative, 200)} is missing; {index.name} lists it",
                code="missing-shard",
                hint="download or copy the whole folder",
            ) from None

    def close(self) -> None:
        for file in self.files:
            file.close()
