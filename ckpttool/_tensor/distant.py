"""Reading a distant file quickly, by fetching its ranges before they are needed."""

import bisect
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

from ckpttool._base import interrupts
from ckpttool._base.limits import MIB
from ckpttool._tensor.storage import Bytes, Storage, spans

Result = TypeVar("Result")


class Pending(Generic[Result]):
    """A call that one thread runs, and that others wait for.

    A `Future` would do, but Ctrl-C can leave its lock held, and then its worker hangs.
    """

    def __init__(self, function: Callable[[], Result]) -> None:
        self._function = function
        self._error: BaseException | None = None
        self._is_done = self._may_hang = False
        self._running = threading.Lock()
        self._running.acquire()

    def run(self) -> None:
        try:
            self._value = self._function()
        except BaseException as error:
            self._error = error
        self._is_done = True
        self._running.release()

    def start(self) -> "Pending[Result]":
        """Run it in a thread of its own, which nobody has to join, as a request may hang."""
        self._may_hang = True
        try:
            threading.Thread(target=self.run, daemon=True).start()
        except RuntimeError:  # Python is exiting, or the process may have no more threads
            self.run()
        return self

    def result(self, seconds: float = math.inf) -> Result:
        """Wait for the call to end, and return or raise what it did."""
        end = time.monotonic() + seconds
        while not self._is_done:
            # A signal that lands on another thread is handled only once the main one wakes.
            if self._running.acquire(timeout=0.1):
                self._running.release()
            elif self._may_hang and interrupts.has_arrived():  # only the main thread is told
                raise KeyboardInterrupt
            elif time.monotonic() > end:
                raise TimeoutError("timed out")
        if self._error is not None:
            raise self._error
        return self._value


# The ranges of one distant file that were fetched, or soon will be.

SMALLEST, LARGEST = 64 << 10, 8 * MIB  # request sizes; the first only for unforeseen reads
_AHEAD_BYTES, _AHEAD_REQUESTS = 48 * MIB, 12
_KEPT_BYTES = 2 * _AHEAD_BYTES + 2 * LARGEST  # for all files together

in_use: "weakref.WeakSet[Fetcher]" = weakref.WeakSet()
lock = threading.RLock()


class RangeRequest:
    """A range of a file. It is in `queue` at `place` if it was foreseen."""

    __slots__ = ("answer", "end", "fetcher", "place", "queue", "start", "was_sent")

    def __init__(self, fetcher: "Fetcher", start: int, end: int) -> None:
        self.fetcher, self.start, self.end = fetcher, start, end
        self.answer: Callable[[], Bytes] | None = None
        self.queue: Sequence[RangeRequest] = ()
        self.place = 0
        self.was_sent = False

    def send(self, *, is_read: bool = True) -> Callable[[], Bytes]:
        if self.answer is None:
            fetch, start, size = self.fetcher.fetch, self.start, self.end - self.start
            self.answer = Pending(lambda: fetch(start, size)).start().result
        self.was_sent = True
        answer = self.answer
        _keep(self, is_read=is_read)
        return answer

    def send_the_next(self) -> None:
        room = _AHEAD_BYTES
        for request in self.queue[self.place + 1 : self.place + 1 + _AHEAD_REQUESTS]:
            if (room := room - (request.end - request.start)) < 0:
                break
            if not request.was_sent:
                request.send(is_read=False)

    def drop(self) -> None:
        """Let go of the bytes. One that is foreseen stays listed, in case it is read again."""
        _read.discard(self)
        _unread.discard(self)
        self.answer = None
        if not self.queue:
            self.fetcher.remove(self)


class _Shelf:
    """Requests whose bytes are held, the least recently used first."""

    def __init__(self) -> None:
        self.requests: dict[RangeRequest, None] = {}
        self.nbytes = 0

    def add(self, request: RangeRequest) -> None:
        self.requests[request] = None
        self.nbytes += request.end - request.start

    def discard(self, request: RangeRequest) -> None:
        if request in self.requests:
            del self.requests[request]
            self.nbytes -= request.end - request.start


_read, _unread = _Shelf(), _Shelf()


def _keep(request: RangeRequest, *, is_read: bool) -> None:
    """Cache a request's bytes. What was read is evicted first, as the rest is still needed."""
    _read.discard(request)
    _unread.discard(request)
    (_read if is_read else _unread).add(request)
    while _read.nbytes + _unread.nbytes > _KEPT_BYTES:
        shelf = _read if _read.nbytes > _KEPT_BYTES // 4 else _unread
        next(iter(shelf.requests)).drop()


class Fetcher:
    """Serves reads from requests, which never overlap. `fetch(start, size)` makes one."""

    def __init__(self, nbytes: int, fetch: Callable[[int, int], Bytes], head: bytes = b"") -> None:
        self.nbytes, self.fetch = nbytes, fetch
        self.schedules = 0  # how many are under way
        self._requests: list[RangeRequest] = []  # by start
        with lock:
            in_use.add(self)
            if head:
                first = self.add(0, len(head))
                first.answer = lambda: head
                first.send()

    def read(self, start: int, size: int) -> Bytes:
        parts, end = [], start + size
        while start < end:
            with lock:
                request = self._request_for(start, end)
                answer = request.send()
                request.send_the_next()
            stop = min(end, request.end)
            parts.append(memoryview(answer())[start - request.start : stop - request.start])
            start = stop
        # A small view would keep all of its request in memory.
        return parts[0].toreadonly() if len(parts) == 1 and size >= SMALLEST else b"".join(parts)

    def _request_for(self, start: int, end: int) -> RangeRequest:
        at = self._after(start)
        before = self._requests[at - 1] if at else None
        if before and start < before.end:
            if before.answer or not before.was_sent or end - start >= SMALLEST:
                return before
            self.remove(before)  # a few bytes of one that was let go are not worth all of it
            return self._request_for(start, end)
        low = before.end if before else 0
        high = self._requests[at].start if at < len(self._requests) else self.nbytes
        size = max(end - start, SMALLEST)
        if before and low == start and not before.queue:  # a reader that goes on gets more
            size = max(size, 2 * (before.end - before.start))
        first = max(low, min(start, self.nbytes - SMALLEST))  # a ZIP is read backwards
        return self.add(first, min(start + min(size, LARGEST), high))

    def _after(self, position: int) -> int:
        return bisect.bisect(self._requests, position, key=lambda request: request.start)

    def add(self, start: int, end: int) -> RangeRequest:
        request = RangeRequest(self, start, end)
        self._requests.insert(self._after(start), request)
        return request

    def remove(self, request: RangeRequest) -> None:
        at = self._after(request.start) - 1
        if at >= 0 and self._requests[at] is request:
            del self._requests[at]

    def lacking(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """The parts of a range that no request covers. Small requests inside it are dropped."""
        for request in self._requests[max(self._after(start) - 1, 0) : self._after(end - 1)]:
            is_inside = start < request.start and request.end < end
            if is_inside and not request.queue and request.end - request.start <= SMALLEST:
                request.drop()
                continue
            if start < request.start:
                yield start, request.start
            start = max(start, request.end)
        if start < end:
            yield start, end

    def close(self) -> None:
        with lock:
            in_use.discard(self)
            for request in reversed(self._requests.copy()):
                request.queue = ()
                request.drop()


class Distant(Storage):
    """A file that is read through a `Fetcher`."""

    __slots__ = ()

    fetcher: Fetcher


# Telling distant files what is about to be read, so that they fetch just that, ahead of time.

_BATCH = 32 * MIB  # within this much reading, ranges are put in the file's order and joined
_GAP = 16 << 10  # fetching this much for nothing is cheaper than another request


@contextmanager
def expecting(storages: Iterable[Storage | Sequence[Storage]]) -> Iterator[None]:
    """Announce that the block will read these storages in order, so that they are fetched ahead.

    Storages in one sequence are read side by side. This changes no result, and does nothing
    unless a distant file is open.
    """
    if not in_use:
        yield
        return
    queue: list[RangeRequest] = []
    files: dict[Fetcher, Distant] = {}
    batch: dict[Fetcher, list[tuple[int, int]]] = {}
    load = 0
    for file, start, size in (run for one in storages for run in _ranges(one)):
        files[file.fetcher] = file
        batch.setdefault(file.fetcher, []).append((start, min(start + size, file.nbytes)))
        if (load := load + size) >= _BATCH:
            _add_requests(batch, queue)
            batch, load = {}, 0
    _add_requests(batch, queue)
    for fetcher in files:
        fetcher.schedules += 1
    try:
        yield
    finally:
        with lock:
            for fetcher in files:
                fetcher.schedules -= 1
            for request in reversed(queue):
                request.queue = ()
                if request.answer is None:
                    request.drop()
    for file in files.values():
        file.verify()


def is_distant(storage: Storage) -> bool:
    return bool(in_use) and any(_in_files(storage, 0, min(storage.nbytes, 1)))


def _ranges(group: Storage | Sequence[Storage]) -> Iterator[tuple[Distant, int, int]]:
    storages = [group] if isinstance(group, Storage) else group
    steps = -(-max((storage.nbytes for storage in storages), default=0) // LARGEST)
    for step in range(steps):
        for storage in storages:
            start, end = (storage.nbytes * at // steps for at in (step, step + 1))
            yield from _in_files(storage, start, end - start)


def _in_files(storage: Storage, start: int, size: int) -> Iterator[tuple[Distant, int, int]]:
    if isinstance(storage, Distant):
        yield from ((storage, start + at, length) for at, length in spans(size, LARGEST))
    elif size:
        for run in storage.runs(start, size):
            yield from _in_files(*run)


def _add_requests(batch: dict[Fetcher, list[tuple[int, int]]], queue: list[RangeRequest]) -> None:
    """Queue requests for these ranges. Files that are read side by side take turns."""
    turns: list[tuple[float, RangeRequest]] = []
    with lock:
        for fetcher, ranges in batch.items():
            wanted = [gap for joined in _joined(ranges) for gap in fetcher.lacking(*joined)]
            pieces = [
                (start + at, start + at + size)
                for start, end in wanted
                for at, size in spans(end - start, LARGEST)
            ]
            turns += ((n / len(pieces), fetcher.add(*piece)) for n, piece in enumerate(pieces))
        for _, request in sorted(turns, key=lambda turn: turn[0]):
            request.queue, request.place = queue, len(queue)
            queue.append(request)


def _joined(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if joined and start <= joined[-1][1] + _GAP:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        elif start < end:
            joined.append((start, end))
    return joined
