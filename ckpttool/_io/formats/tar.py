"""Reading torch's oldest format: a tar of `storages`, `tensors` and `pickle`."""

import struct
from typing import Any

from ckpttool._base import limits
from ckpttool._base.errors import damaged
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.formats import legacy
from ckpttool._io.pickle.reader import MALFORMED, EndOfData, PickleReader
from ckpttool._io.pickle.tensors import TensorBuilder, storage_dtype
from ckpttool._io.registry import Format, Source
from ckpttool._tensor import dtypes
from ckpttool._tensor.storage import Storage
from ckpttool._tensor.tree import StorageRef


def _sniff(source: Source) -> bool:
    return source.tar is not None and {"storages", "pickle"} <= source.tar.keys()


def _read(source: Source) -> Checkpoint:
    name, members = source.name, source.tar or {}
    builder = _TarBuilder(name)
    try:
        builder.read_storages(members["storages"])
        if "tensors" in members:
            builder.read_tensors(members["tensors"])
        root = PickleReader(members["pickle"], builder).load()
    except EndOfData:
        raise damaged(name, "one of its members ends early") from None
    except MALFORMED:
        raise damaged(name, "its tables of storages and tensors are unreadable") from None
    return Checkpoint(name=name, format="torch-tar", root=root, blockers=["the tar format"])


class _TarBuilder(TensorBuilder):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._objects: dict[int, Any] = {}

    def read_storages(self, member: Storage) -> None:
        reader = PickleReader(member, self)
        for _ in range(self._count_in(reader)):
            key, location, cls = reader.load()
            dtype = storage_dtype(cls) or dtypes.UINT8
            (count,) = struct.unpack("<q", reader.take(8))
            data = reader.skip(count * dtype.itemsize)
            self._objects[_address(key)] = StorageRef(dtype, data, "" + location, 0, count)
        if reader.position < member.nbytes:
            for key, root, offset, count in reader.load():
                view = legacy.window(self._objects[_address(root)], offset, count)
                self._objects[_address(key)] = view

    def read_tensors(self, member: Storage) -> None:
        reader = PickleReader(member, self)
        for _ in range(self._count_in(reader)):
            key, storage_key, _ = reader.load()
            (rank,) = struct.unpack("<i4x", reader.take(8))
            *numbers, offset = struct.unpack(f"<{2 * rank + 1}q", reader.take(16 * rank + 8))
            storage = self._objects[_address(storage_key)]
            self._objects[_address(key)] = self.view(
                storage, offset, numbers[:rank], numbers[rank:]
            )

    def _count_in(self, reader: PickleReader) -> int:
        count: int = reader.load()
        limits.check_tensor_count(self.name, count)
        return count

    def persistent(self, identifier: Any) -> Any:
        if isinstance(identifier, tuple):  # a class, with its source text
            return identifier[0]
        return self._objects[_address(identifier)]

    def storage_of(self, reference: Any) -> StorageRef:
        # Some other writers of this format spell a storage as the ZIP format does, but inline.
        if type(reference) is tuple and reference[0] == "storage":
            reference = self._objects[_address(reference[2])]
        return super().storage_of(reference)


def _address(key: Any) -> int:
    """Keys are memory addresses, as numbers or as decimal text."""
    address = int(key)
    if not 0 <= address < 1 << 64:
        raise ValueError("an impossible key")
    return address


FORMAT = Format("torch-tar", "torch tar format", _sniff, _read)
