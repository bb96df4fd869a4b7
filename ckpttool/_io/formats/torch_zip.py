"""The ZIP that `torch.save` makes. `zip/writer.py` has the code that writes it."""

import math
import re
from typing import Any

from ckpttool._base import limits
from ckpttool._base.errors import damaged, unsupported
from ckpttool._base.notes import Note
from ckpttool._base.text import listed
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.pickle.fast_path import fetched_slots, refuse_a_flood_of_tensors
from ckpttool._io.pickle.objects import blockers
from ckpttool._io.pickle.reader import EndOfData, PickleReader
from ckpttool._io.pickle.tensors import TensorBuilder, storage_dtype
from ckpttool._io.registry import PACKAGE, Contents, Format, Layout, Source
from ckpttool._io.zip.reader import Entries
from ckpttool._tensor import dtypes
from ckpttool._tensor.storage import Storage
from ckpttool._tensor.tree import Ordered, StorageRef

PICKLE = "data.pkl"
DCP_PART = r"__([0-9]{1,7})_[0-9]+\.distcp"


def find_folders(archive: Entries) -> list[str]:
    """The folders that hold a `data.pkl`, each with its slash. A re-zipped file may have none."""
    return [
        path.removesuffix(PICKLE)
        for path in archive.entries
        if path.endswith(PICKLE) and path.rpartition("/")[2] == PICKLE
    ]


def is_torchs(archive: Entries) -> bool:
    """Whether a `data.pkl` in it is torch's, and not a pickle that was zipped with other files."""
    marks = ("version", ".data/version", "byteorder", "constants.pkl")
    return any(
        len(archive.entries) == 1
        or any(folder + mark in archive.entries for mark in marks)
        or any(path.startswith(f"{folder}data/") for path in archive.entries)
        for folder in find_folders(archive)[:8]
    )


def _sniff(source: Source) -> bool:
    """A ZIP from `torch.save`; not TorchScript, nor a part of a distributed checkpoint."""
    is_part = source.location and re.fullmatch(DCP_PART, source.location.basename)
    archive = None if is_part else source.entries
    return archive is not None and is_torchs(archive) and not is_torchscript(archive)


def is_torchscript(archive: Entries) -> bool:
    names = (path for path in archive.entries if path.endswith("constants.pkl"))
    return any(path.removesuffix("constants.pkl") + PICKLE in archive.entries for path in names)


def _read(source: Source) -> Checkpoint:
    assert source.entries
    return read_folder(source.entries, only_folder(source.entries))


def only_folder(archive: Entries) -> str:
    """The folder that holds the checkpoint."""
    folders = find_folders(archive)
    if any(path.endswith("/extern_modules") for path in archive.entries):
        raise unsupported(archive.name, f"{PACKAGE[0]}, which ckpttool does not read", PACKAGE[1])
    if len(folders) > 1:
        what = f"a ZIP of several unpacked checkpoints: {listed(folders)}"
        raise unsupported(archive.name, what, "unpack it, and zip each folder on its own")
    return folders[0]


def read_folder(archive: Entries, folder: str, builder: "ZipBuilder | None" = None) -> Checkpoint:
    builder = builder or ZipBuilder(archive, folder)
    pickled = archive.open_document(folder + PICKLE, most_bytes=math.inf)
    refuse_a_flood_of_tensors(pickled, archive.name)
    is_huge = pickled.nbytes > limits.PICKLE_BYTES
    reader = PickleReader(pickled, builder, None if is_huge else fetched_slots(pickled), is_huge)
    try:
        root = reader.load()
    except EndOfData:
        raise damaged(archive.name, "its pickle ends early") from None
    checkpoint = Checkpoint(
        name=archive.name,
        format="torch-zip",
        root=root,
        blockers=blockers(builder.globals.values(), reader.protocol),
    )
    if not archive.has_crcs:
        message = f"{archive.name} has no CRCs, so damage to its data cannot be detected"
        checkpoint.notes.append(Note("no-crc", message))
    return checkpoint


class ZipBuilder(TensorBuilder):
    def __init__(self, archive: Entries, folder: str) -> None:
        super().__init__(archive.name)
        self._archive = archive
        self._folder = folder
        self._storages: dict[str, Storage] = {}
        order = b"little"
        if f"{folder}byteorder" in archive.entries:
            order = archive.open_document(f"{folder}byteorder").read_all()
        if order not in (b"little", b"big"):
            raise damaged(archive.name, "its byte order is neither little nor big")
        self._big_endian = order == b"big"

    def persistent(self, identifier: Any) -> StorageRef:
        kind, cls, key, location, count, *view = identifier
        if view and view != [None]:  # TorchScript had the legacy format's sixth field until 2020
            raise ValueError("a storage view in a ZIP")
        if kind != "storage" or not isinstance(key, str) or not isinstance(location, str):
            raise ValueError("a persistent id that is no storage")
        if type(count) is not int or count < 0:
            raise ValueError("an impossible storage size")
        dtype = storage_dtype(cls)
        nbytes = count * (dtype or dtypes.UINT8).itemsize
        storage = self._storages.get(key)
        if storage is None:
            storage = self._storages[key] = self.open(f"{self._folder}data/{key}", nbytes)
        if storage.nbytes != nbytes:
            raise damaged(self.name, f"its entry data/{key[:40]} is not the size that it should be")
        return StorageRef(dtype, storage, location, 0, count, self._big_endian)

    def open(self, path: str, nbytes: int) -> Storage:
        """Return the storage in an entry, to which the pickle gives this size."""
        return self._archive.open(path)


def _write(contents: Contents) -> Layout:
    from ckpttool._io.zip.writer import TorchZip

    state = Ordered(contents.entries)
    if contents.metadata is not None:
        state.attributes = {"_metadata": Ordered(contents.metadata)}
    return TorchZip(state)


FORMAT = Format(
    "torch-zip",
    "torch ZIP",
    sniff=_sniff,
    read=_read,
    write=_write,
    keeps_ties=True,
    keeps_versions=True,
)
