"""The files of a checkpoint that is spread over a folder."""

import os
from pathlib import PurePosixPath, PureWindowsPath

from ckpttool._base.errors import CheckpointError
from ckpttool._base.text import clipped
from ckpttool._io.local import File


class FileSet:
    """Every file that one checkpoint has open."""

    def __init__(self, *, check_crcs: bool = True) -> None:
        self._check_crcs = check_crcs
        self.files: list[File] = []
        self._members: dict[str, File] = {}

    def file(self, path: str) -> File:
        self.files.append(File(path, check_crcs=self._check_crcs))
        return self.files[-1]

    def member(self, index: str, relative: str) -> File:
        """A file that `index` names. It may be a link, as in the Hugging Face cache."""
        name = os.fsdecode(relative.encode(errors="replace"))  # UTF-8, whatever the locale
        path = os.path.join(os.path.dirname(index), name)
        if path in self._members:
            return self._members[path]
        for spelling in (PurePosixPath(relative), PureWindowsPath(relative)):
            if spelling.anchor or ".." in spelling.parts:
                raise CheckpointError(
                    f"{index} points outside its folder, at {clipped(relative, 200)}",
                    code="bad-index",
                    hint="an index may only name files in its own folder",
                )
        try:
            self._members[path] = self.file(path)
        except FileNotFoundError:
            raise CheckpointError(
                f"the shard {clipped(relative, 200)} is missing; {index} lists it",
                code="missing-shard",
                hint="download or copy the whole folder",
            ) from None
        return self._members[path]

    def close(self) -> None:
        for file in self.files:
            file.close()
