"""Spreading block-sized work over a few threads, in order and in bounded memory."""

import functools
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, TypeVar

from ckpttool._base.limits import MIB
from ckpttool._base.progress import Progress
from ckpttool._tensor.distant import Pending, expecting
from ckpttool._tensor.storage import SMALL, Bytes, Storage, shared_checks_last, spans

Result = TypeVar("Result")

# Reads, CRCs and numpy release the GIL. Past a few threads, memory bandwidth is the limit.
_THREADS = min(4, os.cpu_count() or 1)
_INLINE_BELOW = 128 << 10  # a hand-over between threads costs more than such a call
_IN_FLIGHT = 12 * MIB


def in_order(
    calls: Iterable[tuple[int, Callable[[], Result]]], *, in_flight: int = _IN_FLIGHT
) -> Generator[Result, None, None]:
    """Run each (bytes, function) call, and yield the results in the order of the calls.

    No call is still running once the generator is exhausted or closed.
    """
    _keep_freed_blocks()
    pool = _Pool()
    pending: deque[tuple[int, Callable[[], Result]]] = deque()
    load = 0

    def oldest() -> Result:
        nonlocal load
        size, result = pending.popleft()
        load -= size
        return result()

    try:
        for size, function in calls:
            if size < _INLINE_BELOW and not pending:
                yield function()
                continue
            pending.append((size, function if size < _INLINE_BELOW else pool.submit(function)))
            load += size
            while pending and (load > in_flight or len(pending) > 1024):
                yield oldest()
        while pending:
            yield oldest()
    finally:
        pool.close()


class _Pool:
    """A few threads, which are started as calls come.

    `ThreadPoolExecutor` takes no work once the main thread has ended, and can hang after Ctrl-C.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Pending[Any] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._room = _THREADS
        self._is_closed = False

    def submit(self, function: Callable[[], Result]) -> Callable[[], Result]:
        """Start `function`, and return another that waits for its result."""
        if self._room:
            self._room -= 1
            thread = threading.Thread(target=self._work, daemon=True)
            try:
                thread.start()
                self._threads.append(thread)
            except RuntimeError:  # Python is exiting, or the process may have no more threads
                self._room = 0
        if not self._threads:
            return function
        call = Pending(function)
        self._calls.put(call)
        return call.result

    def _work(self) -> None:
        while (call := self._calls.get()) and not self._is_closed:
            call.run()
            del call  # its result must not outlive its use

    def close(self) -> None:
        self._is_closed = True
        for _ in range(_THREADS):
            self._calls.put(None)
        for thread in self._threads:
            thread.join()


@functools.cache
def _keep_freed_blocks() -> None:
    """Spare each block its page faults, which are a quarter of the time of a diff.

    glibc hands freed memory back to the system once there is more than twice the largest
    allocation that it has seen freed. This one is never touched, so it costs nothing.
    """
    bytes(_IN_FLIGHT)


@contextmanager
def streamed(
    storages: Sequence[Storage], progress: Progress
) -> Iterator[Iterator[tuple[Storage, Iterable[Bytes]]]]:
    """Give each storage with its blocks, which other threads read ahead. Consume them in order.

    Trust the blocks only after the `with` exits, when checksums are verified.
    """

    def calls() -> Iterable[tuple[int, Callable[[], Bytes]]]:
        for storage in storages:
            if storage.nbytes > SMALL:
                for start, size in spans(storage.nbytes, storage.block_size):
                    yield size, partial(storage.read, start, size)

    def whole(storage: Storage) -> Iterable[Bytes]:
        progress.advance(storage.nbytes)
        return (storage.read_all(),)

    def blocks_of(storage: Storage) -> Iterator[Bytes]:
        left = storage.nbytes
        while left:
            block = next(results)
            left -= len(block)
            yield block
            progress.advance(len(block))
        storage.verify()

    with expecting(storages), shared_checks_last(), closing(in_order(calls())) as results:
        yield ((s, blocks_of(s) if s.nbytes > SMALL else whole(s)) for s in storages)
