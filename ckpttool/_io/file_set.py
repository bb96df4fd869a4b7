"""The files of a checkpoint that is spread over a folder."""

import re
from collections.abc import Callable

from ckpttool._base.errors import CheckpointError
from ckpttool._base.text import clipped
from ckpttool._io.location import Location, OpenFile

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
        self.guard = guard  # raises if a file that was just opened may be of another checkpoint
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
