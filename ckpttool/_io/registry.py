"""Telling a file's format from its content, and reading it."""

from ckpttool._base.errors import FETCH_AGAIN, CheckpointError, truncated, unsupported
from ckpttool._base.text import listed
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.formats import legacy, plain_pickle, refused, safetensors, torch_zip, torchscript
from ckpttool._io.pickle.early_limits import refuse_a_flood_of_tensors
from ckpttool._io.zip import reader
from ckpttool._tensor.storage import Storage


def matches(head: bytes) -> bool:
    """Whether bytes that start so are worth reading as a checkpoint."""
    is_pickle = head[:1] == b"\x80" and plain_pickle.matches(head)
    return is_pickle or head.startswith(reader.SIGNATURE) or safetensors.matches(head)


def read(source: Storage, name: str) -> Checkpoint:
    if not source.nbytes:
        hint = f"the save or the download never got going (a full disk?); {FETCH_AGAIN}"
        raise CheckpointError(f"{name} is empty", code="empty", hint=hint)
    head = bytes(source.read(0, min(source.nbytes, 512)))
    # safetensors goes first: its length field can spell any other signature.
    if safetensors.matches(head):
        return safetensors.read(source, name)
    if head.startswith(reader.SIGNATURE):
        return _read_zip(reader.Archive(source, name))
    if legacy.matches(head):
        refuse_a_flood_of_tensors(source, name)
        return legacy.read(source, name)
    if head[257:262] == b"ustar":
        from ckpttool._io.formats import tar  # tarfile is slow to import

        return tar.read(source, name)
    if plain_pickle.matches(head):
        refuse_a_flood_of_tensors(source, name)
        checkpoint = plain_pickle.read(source, name)
        refused.refuse_other_pickles(checkpoint.root, name)
        return checkpoint
    if reader.SIGNATURE.startswith(head):
        raise truncated(name, "it ends inside its first header")
    raise refused.refusal(head, name)


def _read_zip(archive: reader.Archive) -> Checkpoint:
    folders = torch_zip.find_folders(archive)
    refused.refuse_other_zips(archive.entries, archive.name, has_pickle=bool(folders))
    if len(folders) > 1:
        what = f"a ZIP of several unpacked checkpoints: {listed(folders)}"
        raise unsupported(archive.name, what, "unpack it, and zip each folder on its own")
    if f"{folders[0]}constants.pkl" in archive.entries:
        return torchscript.read(archive, folders[0])
    return torch_zip.read(archive, folders[0])
