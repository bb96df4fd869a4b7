"""The small files that lie beside the weights, such as `config.json`."""

import contextlib
import re
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._io import json_text
from ckpttool._io.location import FileSet, Location, OpenFile

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"

# Trainers give these names to a folder of weights, and keep the config above it.
_INNER_FOLDER = r"global_step[0-9]+|pytorch_model_fsdp_[0-9]+|sharded"


class Beside:
    """Finds the files beside the weights, only when asked. The checkpoint closes its `files`."""

    def __init__(
        self,
        place: Location | None = None,
        is_folder: bool = False,
        *,
        outer: "Beside | None" = None,
        given: Location | None = None,
        files: FileSet | None = None,
    ) -> None:
        self.is_folder = is_folder  # whether the user named a folder, which these files belong to
        self.given: Location | None = outer.given if outer else given  # is looked in first
        self.files: FileSet = outer.files if outer else files or FileSet()
        self._place, self._outer = place, outer
        self._archive: Beside | None = None
        self._parsed: dict[str, dict[str, Any] | None] = {}

    def belongs_to(self, archive: "Beside | None") -> None:
        """Say that these files lie inside an archive, which is what the user named."""
        if archive:
            self.given, self.files, self._archive = archive.given, archive.files, archive

    @property
    def named(self) -> str | None:
        """The path that the user gave."""
        if outer := self._archive or self._outer:
            return outer.named
        return self._place.name if self._place else None

    @property
    def file_name(self) -> str | None:
        """The name of the weights' file, without its folder."""
        return self._place.basename if self._place else None

    @property
    def own_folders(self) -> list[Location]:
        """The weights' own folder, and those that belong with it, nearest first."""
        if self._place is None:
            return []
        home = self._place if self.is_folder else self._place.parent()
        folders = [home, home.child("huggingface")]  # the second is verl's
        if self._outer:
            return folders + self._outer.own_folders
        if re.fullmatch(_INNER_FOLDER, home.without_last_slash().basename):
            folders.append(home.without_last_slash().parent())
        return folders

    def open_in(self, folder: Location, name: str) -> OpenFile | None:
        if folder.is_distant and "/" not in name and not folder.has_any([name]):
            return None
        try:
            return self.files.open(folder.child(name))
        except FileNotFoundError:
            return None

    def settings_in(self, folder: Location | None, name: str) -> dict[str, Any]:
        """The JSON object in the file `name` of this folder. Empty if it is absent or broken."""
        with contextlib.suppress(CheckpointError):
            if folder and (file := self.open_in(folder, name)):
                return json_text.read_object(file, file.name, "text")
        return {}

    def folder_with(self, *names: str) -> Location | None:
        """The first folder that has one of these files."""
        folders = [self.given] * bool(self.given) + self.own_folders
        if names == (ADAPTER_CONFIG,) and self.is_folder and self._place:
            folders.append(self._place.child("lora_adapter"))  # verl's
        return next((f for f in folders if f and f.has_any(names)), None)

    def settings(self, name: str = CONFIG) -> dict[str, Any] | None:
        """The JSON object in the nearest file `name`, or None. Raises if that file is broken."""
        if name not in self._parsed:
            folder = self.folder_with(name)
            file = folder and self.open_in(folder, name)
            self._parsed[name] = json_text.read_object(file, file.name, "text") if file else None
        return self._parsed[name]

    def settings_if_sound(self, name: str = CONFIG) -> dict[str, Any] | None:
        """As `settings`, but None for a broken file, and with no request beside a remote one."""
        is_lone = self._place and self._place.is_distant and not self.is_folder
        if is_lone and name not in self._parsed:
            return None
        try:
            return self.settings(name)
        except CheckpointError:
            return None
