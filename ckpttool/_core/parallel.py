"""Spreading block-sized work over a few threads, in order and in bounded memory."""

import functools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from ckpttool._core.limits import MIB

Result = TypeVar("Result")

# Reads, CRCs and numpy release the GIL. Past a few threads, memory bandwidth is the limit.
_THREADS = min(4, os.cpu_count() or 1)
_INLINE_BELOW = 128 << 10  # a hand-over between threads costs more than such a job
_IN_FLIGHT = 12 * MIB


def in_order(
    jobs: Iterable[tuple[int, Callable[[], Result]]], *, in_flight: int = _IN_FLIGHT
) -> Generator[Result, None, None]:
    """Run each (bytes, function) job, and yield the results in the order of the jobs.

    No job is still running once the generator is exhausted or closed.
    """
    _keep_freed_blocks()
    pool = ThreadPoolExecutor(_THREADS)
    pending: deque[tuple[int, Future[Result] | Callable[[], Result]]] = deque()
    load = 0

    def oldest() -> Result:
        nonlocal load
        size, job = pending.popleft()
        load -= size
        return job.result() if isinstance(job, Future) else job()

    try:
        for size, function in jobs:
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
        pool.shutdown(cancel_futures=True)


@functools.cache
def _keep_freed_blocks() -> None:
    """Spare each block its page faults, which are a quarter of the time of a diff.

    glibc hands freed memory back to the system once there is more than twice the largest
    allocation that it has seen freed. This one is never touched, so it costs nothing.
    """
    bytes(_IN_FLIGHT)
