"""Telling a file's format from its content, and reading it."""

from ckpttool._core.checkpoint import Checkpoint
from ckpttool._core.errors import FETCH_AGAIN, CheckpointError, truncated, unsupported
from ckpttool._core.storage import Storage
from ckpttool._core.text import listed
from ckpttool._formats import (
    legacy,
    other_formats,
    plain_pickle,
    safetensors_reader,
    torch_zip,
    torchscript,
    zip_reader,
)
from ckpttool._formats.pickle_limits import refuse_a_flood_of_tensors


def matches(head: bytes) -> bool:
    """Whether bytes that start so are worth reading as a checkpoint."""
    is_pickle = head[:1] == b"\x80" and plain_pickle.matches(head)
    return is_pickle or head.startswith(zip_reader.SIGNATURE) or safetensors_reader.matches(head)


def read(source: Storage, name: str) -> Checkpoint:
    if not source.nbytes:
        hint = f"the save or the download never got going (a full disk?); {FETCH_AGAIN}"
        raise CheckpointError(f"{name} is empty", code="empty", hint=hint)
    head = bytes(source.read(0, min(source.nbytes, 512)))
    # safetensors goes first: its length field can spell any other signature.
    if safetensors_reader.matches(head):
        return safetensors_reader.read(source, name)
    if head.startswith(zip_reader.SIGNATURE):
        return _read_zip(zip_reader.Archive(source, name))
    if legacy.matches(head):
        refuse_a_flood_of_tensors(source, name)
        return legacy.read(source, name)
    if head[257:262] == b"ustar":
        from ckpttool._formats import tar  # tarfile is slow to import

        return tar.read(source, name)
    if plain_pickle.matches(head):
        refuse_a_flood_of_tensors(source, name)
        checkpoint = plain_pickle.read(source, name)
        other_formats.refuse_other_pickles(checkpoint.root, name)
        return checkpoint
    if zip_reader.SIGNATURE.startswith(head):
        raise truncated(name, "it ends inside its first header")
    raise other_formats.refusal(head, name)


def _read_zip(archive: zip_reader.Archive) -> Checkpoint:
    folders = torch_zip.find_folders(archive)
    other_formats.refuse_other_zips(archive.entries, archive.name, has_pickle=bool(folders))
    if len(folders) > 1:
        what = f"a ZIP of several unpacked checkpoints: {listed(folders)}"
        raise unsupported(archive.name, what, "unpack it, and zip each folder on its own")
    if f"{folders[0]}constants.pkl" in archive.entries:
        return torchscript.read(archive, folders[0])
    return torch_zip.read(archive, folders[0])
