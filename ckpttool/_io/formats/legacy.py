"""Reading the format before torch 1.6: five pickles, then the storages."""

import struct
from typing import Any

from ckpttool._base.errors import CheckpointError, damaged, truncated
from ckpttool._base.text import byte_size
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.deferred import Deferred
from ckpttool._io.pickle import objects
from ckpttool._io.pickle.fast_path import refuse_a_flood_of_tensors
from ckpttool._io.pickle.reader import EndOfData, PickleReader
from ckpttool._io.pickle.tensors import TensorBuilder, storage_dtype
from ckpttool._io.registry import Format, Source
from ckpttool._tensor import dtypes
from ckpttool._tensor.distant import is_distant
from ckpttool._tensor.tree import StorageRef

_MAGIC = 0x1950A86A20F9469CFC6C


def matches(head: bytes) -> bool:
    """Whether the first pickle is the magic number, in binary or in text."""
    return b"\x8a\x0a" + _MAGIC.to_bytes(10, "little") in head[:24] or head.startswith(
        b"L%d" % _MAGIC
    )


def read(given: Source) -> Checkpoint:
    """Read the five pickles at the start of the file, then note where each storage lies."""
    checkpoint, reader, storages = read_pickles(given)
    checks_later = is_distant(given.data)  # or looking at it would take a request for each
    try:
        for key, (storage, size_field) in storages.items():
            if checks_later:
                storage.declared = reader.skip(8), size_field
            elif reader.take(8) != size_field:
                evidence = f"its storage {key[:40]} is not the size that it should be"
                raise damaged(given.name, evidence)
            storage.source = reader.skip(storage.nbytes)
    except EndOfData:
        raise _ends_early(given) from None
    given.end = reader.position
    return checkpoint


def read_pickles(
    given: Source,
) -> tuple[Checkpoint, PickleReader, dict[str, tuple[Deferred, bytes]]]:
    """Return the checkpoint, a reader at its first storage, and the storages, yet to be placed.

    They are in the file's order, each with the size field that must precede it.
    """
    source, name = given.data, given.name
    refuse_a_flood_of_tensors(source, name)
    builder = _LegacyBuilder(name)
    reader = PickleReader(source, builder)
    try:
        for _ in ("magic number", "version", "system information"):
            reader.load()
        root = reader.load()
        keys = reader.load()
    except EndOfData:
        raise _ends_early(given) from None
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise damaged(name, "its list of storages is unreadable")
    if sorted(keys) != sorted(builder.storages):
        raise damaged(name, "its list of storages does not match its tensors")
    blockers = objects.blockers(builder.globals.values(), reader.protocol)
    checkpoint = Checkpoint(name=name, format="torch-legacy", root=root, blockers=blockers)
    return checkpoint, reader, {key: builder.storages[key] for key in keys}


def _ends_early(given: Source) -> CheckpointError:
    return truncated(given.name, f"it ends early, after {byte_size(given.data.nbytes)}")


def window(root: StorageRef, offset: Any, count: Any) -> StorageRef:
    """A storage view, which old torch had: `count` elements of `root` from `offset`."""
    if (
        type(offset) is not int
        or type(count) is not int
        or not 0 <= offset <= offset + count <= root.count
    ):
        raise ValueError("a storage view past the end of its storage")
    return StorageRef(root.dtype, root.storage, root.location, root.offset + offset, count)


class _LegacyBuilder(TensorBuilder):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.storages: dict[str, tuple[Deferred, bytes]] = {}

    def persistent(self, identifier: Any) -> Any:
        if identifier[0] == "module":  # a class, with its source text
            return identifier[1]
        kind, cls, key, location, count, view = identifier
        if kind != "storage" or not isinstance(key, str) or not isinstance(location, str):
            raise ValueError("a persistent id that is no storage")
        if type(count) is not int or not 0 <= count < 1 << 63:
            raise ValueError("an impossible storage size")
        dtype = storage_dtype(cls)
        nbytes = count * (dtype or dtypes.UINT8).itemsize
        storage, _ = self.storages.setdefault(key, (Deferred(nbytes), struct.pack("<q", count)))
        if storage.nbytes != nbytes:
            raise ValueError("one storage with two sizes")
        root = StorageRef(dtype, storage, location, 0, count)
        return root if view is None else window(root, view[1], view[2])


FORMAT = Format("torch-legacy", "torch legacy format", lambda source: matches(source.head), read)
