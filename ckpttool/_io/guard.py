"""What a command reads, and so must never replace."""

import contextlib
import functools
import os
from collections.abc import Hashable, Iterable, Iterator, Sequence

from ckpttool._base.errors import CheckpointError
from ckpttool._base.spec import Spec
from ckpttool._base.urls import is_url
from ckpttool._base.values import working_folder
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.folders.beside import CONFIG, Beside
from ckpttool._io.local import LocalPath, identity_of


class Guard:
    """Protects inputs from being replaced. It knows them by device and inode, so under any name.

    A source that is a folder is protected with all that is in it, and a file with the config and
    the tokenizer beside it. `models` are folders that lend a config; their model's files are
    protected. The disk is not looked at until there is an output to check.
    """

    def __init__(
        self,
        sources: Iterable[str | None] = (),
        specs: Iterable[Spec | None] = (),
        *,
        models: Iterable[str] = (),
        identities: Iterable[Hashable] = (),
        start: str | None = None,
    ) -> None:
        start = working_folder() if start is None else start
        paths = [
            *filter(None, sources),
            *(_file_of(spec) for spec in specs if spec and spec.live is None),
        ]
        self._sources, self._models = (
            [os.path.join(start, path) for path in named if not is_url(path)]
            for named in (paths, models)
        )
        self._opened = set(identities)

    @classmethod
    def of_checkpoints(cls, checkpoints: Sequence[Checkpoint], start: str) -> "Guard":
        """A guard for checkpoints, their adapters and recipes, whose paths start from `start`."""
        every = [*checkpoints, *(a for one in checkpoints for a in one.adapters.values())]
        files = [file.identity for one in checkpoints for file in one.every_file()]
        return cls(
            (one.beside.named for one in every),
            models=(one.beside.given.name for one in every if one.beside.given),
            identities=[*files, *(other for one in checkpoints for other in one.companions)],
            start=start,
        )

    def refuse(self, path: str, within: Iterable[str] = ()) -> None:
        """Raise if an input would be hurt by replacing `path`, or these files `within` it."""
        if not os.path.lexists(path):
            return
        if not self._folders.isdisjoint(map(identity_of, _upwards(path))):
            raise CheckpointError(
                f"{path} is an input's folder, or lies in one, where nothing is ever replaced",
                code="output-is-input",
                hint="choose another name for the output, or delete that one yourself",
            )
        for one in (path, *(os.path.join(path, name) for name in within)):
            if identity_of(one) in self._files:
                raise CheckpointError(
                    f"{one} is the input, or a part of it, and inputs are never replaced",
                    code="output-is-input",
                    hint="choose another name for the output",
                )

    def is_source_folder(self, path: str) -> bool:
        return identity_of(path) in self._folders

    @functools.cached_property
    def _folders(self) -> set[Hashable]:
        return {identity_of(path) for path in self._sources if os.path.isdir(path)}

    @functools.cached_property
    def _files(self) -> set[Hashable]:
        from ckpttool._io.folders.old_model import SETTINGS, present_in

        paths, homes = list(self._sources), set[str]()
        for source in self._sources:
            if is_folder := os.path.isdir(source):  # its files may be links, as in the Hub's cache
                with contextlib.suppress(OSError):
                    paths += (os.path.join(source, name) for name in os.listdir(source))
            homes.update(home.name for home in Beside(LocalPath(source), is_folder).own_folders)
        paths += (os.path.join(home, name) for home in homes for name in SETTINGS)
        for folder in self._models:
            with contextlib.suppress(OSError):
                paths += (os.path.join(folder, name) for name in present_in(folder).model)
        return {*self._opened, *map(identity_of, paths)} - {None}


def _file_of(spec: Spec) -> str:
    """The file that a SPEC names, if it names one."""
    if spec.text.startswith("hf:"):
        path = os.path.join(spec.named_in, os.path.expanduser(spec.text[3:]))
        return os.path.join(path, CONFIG) if os.path.isdir(path) else path
    location = spec.text if spec.text.endswith(".py") else spec.text.rpartition(":")[0]
    file = location if location.endswith(".py") else location.replace(".", os.sep) + ".py"
    return os.path.join(spec.named_in, file)


def _upwards(path: str) -> Iterator[str]:
    """The path and the folders above it, both as it is spelt and where its links lead."""
    whole, (folder, name) = os.path.join(working_folder(), path), os.path.split(path)
    for place in (os.path.normpath(whole), os.path.join(os.path.realpath(folder), name)):
        yield place
        while place != (place := os.path.dirname(place)):
            yield place
