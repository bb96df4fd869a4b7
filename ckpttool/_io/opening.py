"""Opening whatever the user named: a file, an index or a folder."""

import os
import re
from collections.abc import Callable
from typing import Literal

from ckpttool._base import urls
from ckpttool._base.errors import CheckpointError, bad_argument, changed
from ckpttool._base.hints import phrase
from ckpttool._base.notes import Note
from ckpttool._base.values import working_folder
from ckpttool._io import accounting, registry
from ckpttool._io.checkpoint import Checkpoint, damage_in
from ckpttool._io.folders.beside import CONFIG
from ckpttool._io.local import LocalPath, identity_of
from ckpttool._io.location import FileSet, Location
from ckpttool._io.ranks.lone_part import flat_notes
from ckpttool._tensor.storage import DamagedData

# What becomes of a file that is cut short. A `glance` gives its remains too, but reads little, and
# serves only to word the error.
IfBroken = Literal["refuse", "glance", "salvage"]


def locate(path: str) -> Location:
    """The place that a path or a URL names. The code for remote ones is imported only for those."""
    if not urls.is_url(name := urls.hidden(path)):
        return LocalPath(name)
    if urls.has_lost_its_secret(name):
        message = f"{name} has {urls.HIDDEN} where its password or its query was"
        raise bad_argument(message, "reports never show those; put them back")
    if match := re.fullmatch(r"(?is)file://(?:localhost)?(/.*)", urls.whole(name)):
        from urllib.request import url2pathname

        return LocalPath(url2pathname(match[1]))
    if re.match(r"(?i)https?://", name):
        from ckpttool._io.remote.web import WebPlace

        return WebPlace(name)
    if name.startswith("hf://") and not name.startswith("hf://buckets/"):
        from ckpttool._io.remote.hub import HubPlace

        return HubPlace(name)
    from ckpttool._io.remote.drivers import DriverPlace

    return DriverPlace(name)


def open_path(
    path: str | Location,
    *,
    check_crcs: bool = True,
    config_from: str | None = None,
    wanted: str | None = None,
    variant: str | None = None,
    if_broken: IfBroken = "refuse",
) -> Checkpoint:
    """Read the structure of the checkpoint at `path`. Tensor data stays where it is."""
    location, source = locate(path) if isinstance(path, str) else path, None
    path, files = location.name, FileSet(check_crcs=check_crcs, guard=_guard_for(location))
    given = None if config_from is None else folder_with_config(config_from)
    try:
        source = registry.Source.at(location, files, given=given)
        assert source.beside
        source.wanted, source.variant, source.beside.files.guard = wanted, variant, files.guard
        checkpoint = _read(source, if_broken)
    except BaseException as error:
        try:
            if isinstance(error, CheckpointError):
                for file in files.files:
                    file.verify()  # a file that is being rewritten only looks damaged
            if isinstance(error, DamagedData):
                raise damage_in(files.files, error, "a tensor", path) from None
        finally:
            files.close()
            if source and source.beside:
                source.beside.files.close()
        raise
    checkpoint.files = files.files
    if noted := [file for file in files.files if file.notes]:  # the shards' would all be alike
        checkpoint.notes += max(noted, key=lambda file: file.nbytes).notes
    checkpoint.notes += flat_notes(checkpoint)
    if not check_crcs:
        message = f"the CRCs of {path} were not checked, so damage would go unnoticed"
        checkpoint.notes.append(Note("not-verified", message))
    return checkpoint


def _read(source: registry.Source, if_broken: IfBroken) -> Checkpoint:
    try:
        checkpoint = accounting.read(source)
    except CheckpointError as error:
        if if_broken == "refuse" or error.code not in ("truncated", "damaged"):
            raise
        from ckpttool._io.salvage.remains import remains_of

        return remains_of(source, error, is_a_glance=if_broken == "glance")
    if if_broken != "salvage":
        return checkpoint
    from ckpttool._io.salvage.remains import without_a_zero_tail

    return without_a_zero_tail(checkpoint, source)


def _guard_for(location: Location) -> Callable[[], None] | None:
    """A check that raises if the folder was swapped for another, so that two are never mixed."""
    if not isinstance(location, LocalPath):
        return None
    path = os.path.join(working_folder(), location.name)

    first = identity_of(path)

    def guard() -> None:
        if identity_of(path) != first:
            raise changed(location.name)

    return guard


def folder_with_config(path: str) -> Location:
    place = locate(path)
    place = place.parent() if place.basename == CONFIG else place
    if not place.has_any([CONFIG]):
        path = urls.hidden(path)
        message = phrase("{config_from} needs a folder with a {}, and {} is none", CONFIG, path)
        raise CheckpointError(message, code="not-found", hint="name the model's own folder")
    return place
