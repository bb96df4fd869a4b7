"""Storages that are other storages' bytes, end to end."""

import abc
import bisect
from collections.abc import Iterator, Sequence
from itertools import accumulate

from ckpttool._tensor.dtypes import DType
from ckpttool._tensor.storage import Bytes, Run, Storage, Widen, verify_shared
from ckpttool._tensor.views import Slice


class _Runs(Storage):
    __slots__ = ("_sources",)

    _sources: Sequence[Storage]

    @abc.abstractmethod
    def runs(self, start: int, size: int) -> Iterator[Run]:
        """Exactly where these bytes lie."""

    @property
    def sources(self) -> Sequence[Storage]:
        return self._sources

    def read(self, start: int, size: int) -> Bytes:
        parts = [source.read(at, length) for source, at, length in self.runs(start, size)]
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def read_into(self, start: int, buffer: memoryview) -> None:
        for source, at, length in self.runs(start, len(buffer)):
            source.read_into(at, buffer[:length])
            buffer = buffer[length:]


class Chain(_Runs):
    """All of each storage, one after another."""

    __slots__ = ("_starts", "is_rounded")

    def __init__(self, sources: Sequence[Storage]) -> None:
        self._sources = sources
        self._starts = list(accumulate((source.nbytes for source in sources), initial=0))
        self.nbytes = self._starts[-1]
        self.is_rounded = any(source.is_rounded for source in sources)

    def widened(self, dtype: DType, to: DType, widen: Widen) -> Storage:
        return Chain(list(map(widen, self._sources)))

    def runs(self, start: int, size: int) -> Iterator[Run]:
        end = start + size
        while start < end:
            number = bisect.bisect(self._starts, start) - 1
            stop = min(end, self._starts[number + 1])
            yield self._sources[number], start - self._starts[number], stop - start
            start = stop

    def part(self, start: int, size: int) -> Storage:
        """Some of these bytes, as a storage that reads and checks only those that hold them."""
        return Chain([Slice(*run) for run in self.runs(start, size)])


class Stripes(_Runs):
    """`width` bytes from `start` in each storage, one after another, cut off at `nbytes`."""

    __slots__ = ("_start", "_width")

    def __init__(self, sources: Sequence[Storage], start: int, width: int, nbytes: int) -> None:
        self._sources, self._start, self._width, self.nbytes = sources, start, width, nbytes

    def runs(self, start: int, size: int) -> Iterator[Run]:
        while size:
            number, within = divmod(start, self._width)
            length = min(size, self._width - within)
            yield self._sources[number], self._start + within, length
            start, size = start + length, size - length

    def verify(self) -> None:
        for source in self._sources:
            verify_shared(source)
