"""Reading torch's oldest format: a tar of `storages`, `tensors` and `pickle`."""

import io
import struct
from typing import Any

from ckpttool._base import limits
from ckpttool._base.errors import damaged, truncated, unsupported
from ckpttool._base.text import listed
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.formats import legacy
from ckpttool._io.pickle.reader import MALFORMED, EndOfData, PickleReader
from ckpttool._io.pickle.tensors import TensorBuilder, storage_dtype
from ckpttool._io.registry import Format, Source
from ckpttool._tensor import dtypes
from ckpttool._tensor.storage import Storage
from ckpttool._tensor.tree import StorageRef
from ckpttool._tensor.views import Slice

_MOST_MEMBERS = 16  # torch writes four
_LARGEST_HEADER = 8192


def _read(source: Source) -> Checkpoint:
    name, members = source.name, _members(source.data, source.name)
    if not {"storages", "pickle"} <= members.keys():
        what = f"a tar archive of {listed(list(members)) or 'other files'}, not a checkpoint"
        raise unsupported(name, what, "unpack it with `tar -xf`, and pass the checkpoint inside")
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


def _members(source: Storage, name: str) -> dict[str, Storage]:
    import tarfile  # slow to import, and such files are rare

    members: dict[str, Storage] = {}
    try:
        with tarfile.open(fileobj=_Headers(source), mode="r:") as archive:
            for _, member in zip(range(_MOST_MEMBERS), archive, strict=False):
                if member.offset_data + member.size > source.nbytes:
                    raise truncated(name, f"it ends inside its member {member.name}")
                if member.isreg() and member.size >= 0:
                    members[member.name] = Slice(source, member.offset_data, member.size)
    except (tarfile.TarError, OSError, *MALFORMED) as error:
        raise damaged(name, f"its tar headers are unreadable ({error})") from None
    return members


class _Headers(io.RawIOBase):
    """A storage as a file object for `tarfile`, which is only ever to read headers from it."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._storage.nbytes)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        if not 0 <= size <= _LARGEST_HEADER:
            raise ValueError("an enormous header")
        size = min(size, self._storage.nbytes - self._position)
        data = bytes(self._storage.read(self._position, size)) if size > 0 else b""
        self._position += len(data)
        return data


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


FORMAT = Format("torch-tar", "torch tar format", lambda s: s.head[257:262] == b"ustar", _read)
