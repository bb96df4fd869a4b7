"""Opening whatever the user named: a file, an index or a folder."""

import re

from ckpttool._base.errors import CheckpointError, unsupported
from ckpttool._base.notes import Note
from ckpttool._io import registry
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.file_set import SHARD_NAME, FileSet
from ckpttool._io.local import LocalPath
from ckpttool._io.location import Location

PLACES: list[type[Location]] = [LocalPath]  # the first that claims a name opens it


def open_path(path: str, *, check_crcs: bool = True) -> Checkpoint:
    """Read the structure of the checkpoint at `path`. Tensor data stays where it is."""
    location = next((kind(path) for kind in PLACES if kind.claims(path)), None)
    if location is None:
        hint = "download it first (curl -LO, or `hf download` for a model), and pass the local path"
        raise unsupported(path, "a URL, and ckpttool reads only local files", hint)
    files = FileSet(check_crcs=check_crcs)
    try:
        source = registry.Source.at(location, files)
        checkpoint = registry.read(source)
    except BaseException as error:
        try:
            if isinstance(error, CheckpointError):
                for file in files.files:
                    file.verify()  # a file that is being rewritten only looks damaged
        finally:
            files.close()
        raise
    checkpoint.files = files.files
    if (
        source.listing is None
        and re.search(SHARD_NAME, location.basename)
        and "-of-00001." not in path
    ):
        message = f"{path} is named like one shard of a larger checkpoint"
        checkpoint.notes.append(Note("one-shard", message, "pass its folder for all of it"))
    if not check_crcs:
        message = f"the CRCs of {path} were not checked, so damage would go unnoticed"
        checkpoint.notes.append(Note("not-verified", message))
    return checkpoint
