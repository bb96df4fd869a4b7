"""Storages whose place in the file is learnt after the pickle, and those that have none."""

from collections.abc import Iterator, Sequence

from ckpttool._tensor.storage import Alias, Bytes, DamagedData, Run, Storage


class Deferred(Alias):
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


class LostData(DamagedData):
    """Something read a storage that is `Lost`."""

    def __init__(self, storage: Storage) -> None:
        super().__init__(storage, "is not all there")


class Lost(Storage):
    """Bytes that a save did not get to write in full. None of them can be read."""

    __slots__ = ()

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes

    def read(self, start: int, size: int) -> Bytes:
        raise LostData(self)

    def verify(self) -> None:
        raise LostData(self)


def is_lost(storage: Storage) -> bool:
    """Whether it is `Lost`, or is computed from a storage that is."""
    return isinstance(storage, Lost) or any(map(is_lost, storage.sources))
