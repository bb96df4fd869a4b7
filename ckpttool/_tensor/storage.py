"""Byte ranges that are read on demand.

A file, a ZIP entry, a cast and an average are all a `Storage`, so readers, writers and the diff
engine each deal with one interface, a block at a time and from any thread.
"""

import abc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from ckpttool._base.errors import FETCH_AGAIN, CheckpointError
from ckpttool._base.hints import Words
from ckpttool._base.limits import MIB
from ckpttool._tensor.dtypes import DType

Bytes = bytes | memoryview
Run = tuple["Storage", int, int]  # a storage, a start in it, and a size
Widen = Callable[["Storage"], "Storage"]

BLOCK = MIB  # large enough to hide a call's cost, small enough to stay in cache
SMALL = 32 << 10  # up to this size, a storage is best taken whole with `read_all`


class Storage(abc.ABC):
    """A run of `nbytes` bytes. Trust what `read` returned only after `verify` has passed."""

    __slots__ = ("nbytes",)

    nbytes: int
    is_rounded = False  # whether some values were computed, and lost precision to their dtype

    @abc.abstractmethod
    def read(self, start: int, size: int) -> Bytes:
        """Exactly `size` bytes. Computed storages need both numbers on element boundaries."""

    def read_into(self, start: int, buffer: memoryview) -> None:
        buffer[:] = self.read(start, len(buffer))

    @property
    def sources(self) -> Sequence["Storage"]:
        """The storages that this one is computed from."""
        return ()

    def widened(self, dtype: DType, to: DType, widen: "Widen") -> "Storage":
        """The same elements as `to`, if it `is_rounded`. `widen` does that for a source."""
        raise NotImplementedError

    def runs(self, start: int, size: int) -> Iterator[Run]:
        """Roughly which ranges of its sources a read would touch, for fetching them ahead."""
        for source in self.sources:
            first, end = (at * source.nbytes // self.nbytes for at in (start, start + size))
            yield source, first, end - first

    @property
    def block_size(self) -> int:
        """The most economical size for one read; a power of two."""
        return max((source.block_size for source in self.sources), default=BLOCK)

    @property
    def crc(self) -> int | None:
        """The CRC-32 that the file declares for these bytes, and that `verify` enforces."""
        return None

    @property
    def wants_crcs(self) -> bool:
        """Whether CRCs that these bytes declare are to be checked; false under `--no-verify`."""
        return all(source.wants_crcs for source in self.sources)

    def verify(self) -> None:
        """Raise if the bytes are not those that were saved, reading what is still unread."""
        for source in self.sources:
            source.verify()

    def read_all(self) -> bytes:
        """All the bytes, verified. For storages known to be small."""
        data = bytes(self.read(0, self.nbytes))
        self.verify()
        return data


class MemoryStorage(Storage):
    __slots__ = ("_data",)

    def __init__(self, data: bytes) -> None:
        self.nbytes = len(data)
        self._data = data

    def read(self, start: int, size: int) -> Bytes:
        return self._data[start : start + size]


class Derived(Storage):
    """Bytes that are made from one other storage's."""

    __slots__ = ("_source",)

    def __init__(self, source: Storage) -> None:
        self.nbytes = source.nbytes
        self._source = source

    @property
    def sources(self) -> Sequence[Storage]:
        return (self._source,)


class Alias(Storage):
    """The very bytes of its one source, which a subclass may find only when it is asked."""

    __slots__ = ()

    @property
    def crc(self) -> int | None:
        return self.sources[0].crc

    def read(self, start: int, size: int) -> Bytes:
        return self.sources[0].read(start, size)

    def read_into(self, start: int, buffer: memoryview) -> None:
        self.sources[0].read_into(start, buffer)


class DamagedData(CheckpointError):
    """A storage failed its check. The checkpoint that owns it adds the tensor's name."""

    def __init__(self, storage: Storage, evidence: str, hint: Words = FETCH_AGAIN) -> None:
        super().__init__(evidence, code="damaged", hint=hint)
        self.storage = storage


def spans(nbytes: int, block_size: int = BLOCK) -> Iterator[tuple[int, int]]:
    """Cut `nbytes` into (start, size) blocks."""
    for start in range(0, nbytes, block_size):
        yield start, min(block_size, nbytes - start)


def reads_from(storage: Storage, source: Storage) -> bool:
    return storage is source or any(reads_from(inner, source) for inner in storage.sources)


_put_off: ContextVar[dict[Storage, None] | None] = ContextVar("put_off", default=None)


def verify_shared(source: Storage) -> None:
    """Verify a storage of which only a part was read: now, or as `shared_checks_last` ends."""
    later = _put_off.get()
    if later is None or source.crc is None:
        source.verify()
    else:
        later[source] = None


@contextmanager
def shared_checks_last() -> Iterator[None]:
    """Check the storages that several tensors share only once all of those have been read.

    One CRC covers a whole flat buffer, so checking it after its first tensor would read it twice.
    """
    if _put_off.get() is not None:  # the outer block ends later still
        yield
        return
    later: dict[Storage, None] = {}
    token, failure = _put_off.set(later), None
    try:
        yield
    except CheckpointError as error:
        if error.code != "overflow":  # which may be a flipped bit
            raise
        failure = error
    finally:
        _put_off.reset(token)
    for source in later:
        source.verify()
    if failure:
        raise failure


class Swapped(Derived):
    """Big-endian elements, made little-endian."""

    __slots__ = ("_dtype",)

    def __init__(self, source: Storage, dtype: DType) -> None:
        super().__init__(source)
        self._dtype = dtype

    def read(self, start: int, size: int) -> Bytes:
        import numpy as np

        data, width = self._source.read(start, size), self._dtype.component_size
        swapped = np.frombuffer(data, f"u{width}", size // width).byteswap()
        return swapped.tobytes() + bytes(data[swapped.nbytes :])


class Negated(Derived):
    """Elements with a pending negation, or conjugation, carried out."""

    __slots__ = ("_dtype", "_imaginary", "_real")

    def __init__(self, source: Storage, dtype: DType, *, neg: bool, conj: bool) -> None:
        super().__init__(source)
        self._dtype = dtype
        self._real = neg
        self._imaginary = neg != conj

    def read(self, start: int, size: int) -> Bytes:
        import numpy as np

        data, dtype = self._source.read(start, size), self._dtype
        width, whole = dtype.component_size, size - size % dtype.itemsize
        bits = np.frombuffer(data, f"u{width}", whole // width).copy()
        sign = bits.dtype.type(1 << (8 * width - 1))
        if dtype.kind == "complex":
            bits[0::2] ^= sign * self._real
            bits[1::2] ^= sign * self._imaginary
        elif self._real:
            bits = bits ^ sign if dtype.kind == "float" else -bits
        return bits.tobytes() + bytes(data[whole:])
