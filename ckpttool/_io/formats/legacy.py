"""Reading the format before torch 1.6: five pickles, then the storages."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any

from ckpttool._base.errors import damaged, truncated
from ckpttool._base.text import byte_size
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.pickle import objects
from ckpttool._io.pickle.fast_path import refuse_a_flood_of_tensors
from ckpttool._io.pickle.reader import EndOfData, PickleReader
from ckpttool._io.pickle.tensors import TensorBuilder, storage_dtype
from ckpttool._io.registry import Format, Source
from ckpttool._tensor import dtypes
from ckpttool._tensor.distant import is_distant
from ckpttool._tensor.storage import Alias, DamagedData, Run, Storage
from ckpttool._tensor.tree import StorageRef

_MAGIC = 0x1950A86A20F9469CFC6C


def matches(head: bytes) -> bool:
    """Whether the first pickle is the magic number, in binary or in text."""
    return b"\x8a\x0a" + _MAGIC.to_bytes(10, "little") in head[:24] or head.startswith(
        b"L%d" % _MAGIC
    )


def read(given: Source) -> Checkpoint:
    """Read the five pickles at the start of the file, then note where each storage lies."""
    source, name = given.data, given.name
    refuse_a_flood_of_tensors(source, name)
    builder = _LegacyBuilder(name)
    reader = PickleReader(source, builder)
    try:
        for _ in ("magic number", "version", "system information"):
            reader.load()
        root = reader.load()
        keys = reader.load()
        if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
            raise damaged(name, "its list of storages is unreadable")
        if sorted(keys) != sorted(builder.storages):
            raise damaged(name, "its list of storages does not match its tensors")
        checks_later = is_distant(source)  # or looking at it would take a request for each
        for key in keys:
            storage, count = builder.storages[key]
            if checks_later:
                storage.declared = reader.skip(8), struct.pack("<q", count)
            elif struct.unpack("<q", reader.take(8))[0] != count:
                raise damaged(name, f"its storage {key[:40]} is not the size that it should be")
            storage.source = reader.skip(storage.nbytes)
    except EndOfData:
        raise truncated(name, f"it ends early, after {byte_size(source.nbytes)}") from None
    given.end = reader.position
    blockers = objects.blockers(builder.globals.values(), reader.protocol)
    return Checkpoint(name=name, format="torch-legacy", root=root, blockers=blockers)


def window(root: StorageRef, offset: Any, count: Any) -> StorageRef:
    """A storage view, which old torch had: `count` elements of `root` from `offset`."""
    if (
        type(offset) is not int
        or type(count) is not int
        or not 0 <= offset <= offset + count <= root.count
    ):
        raise ValueError("a storage view past the end of its storage")
    return StorageRef(root.dtype, root.storage, root.location, root.offset + offset, count)


class _Deferred(Alias):
    """Bytes whose place in the file is learnt only after the tensors that use them."""

    __slots__ = ("declared", "source")

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.source: Storage | None = None
        self.declared: tuple[Storage, bytes] | None = None  # its size field, and the right value

    @property
    def sources(self) -> Sequence[Storage]:
        return () if self.source is None else (self.source,)

    def runs(self, start: int, size: int) -> Iterator[Run]:
        if self.declared and not start:
            yield self.declared[0], 0, 8
        yield from super().runs(start, size)

    def verify(self) -> None:
        if self.declared and bytes(self.declared[0].read(0, 8)) != self.declared[1]:
            raise DamagedData(self, "is not the size that it should be")
        self.declared = None
        super().verify()


class _LegacyBuilder(TensorBuilder):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.storages: dict[str, tuple[_Deferred, int]] = {}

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
        storage, _ = self.storages.setdefault(key, (_Deferred(nbytes), count))
        if storage.nbytes != nbytes:
            raise ValueError("one storage with two sizes")
        root = StorageRef(dtype, storage, location, 0, count)
        return root if view is None else window(root, view[1], view[2])


FORMAT = Format("torch-legacy", "torch legacy format", lambda source: matches(source.head), read)
