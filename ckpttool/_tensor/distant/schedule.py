"""Telling distant files what is about to be read, so that they fetch just that, ahead of time."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from ckpttool._base.limits import MIB
from ckpttool._tensor.distant.fetcher import LARGEST, Distant, Fetcher, Request, in_use, lock
from ckpttool._tensor.storage import Storage, spans

_BATCH = 32 * MIB  # within this much reading, ranges are put in the file's order and joined
_GAP = 16 << 10  # fetching this much for nothing is cheaper than another request


@contextmanager
def expecting(storages: Iterable[Storage | Sequence[Storage]]) -> Iterator[None]:
    """Inside, these are read in this order; those in one sequence side by side.

    It changes no result, and without a distant file it does not even look at them.
    """
    if not in_use:
        yield
        return
    queue: list[Request] = []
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


def _add_requests(batch: dict[Fetcher, list[tuple[int, int]]], queue: list[Request]) -> None:
    """Files that are read side by side take turns in the queue."""
    turns: list[tuple[float, Request]] = []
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
