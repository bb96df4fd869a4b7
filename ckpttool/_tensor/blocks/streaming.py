"""Reading many storages from start to end, ahead of their consumer and checked."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial

from ckpttool._base.progress import Progress
from ckpttool._tensor.distant.schedule import expecting
from ckpttool._tensor.storage import SMALL, Bytes, Storage, shared_checks_last, spans


@contextmanager
def streamed(
    storages: Sequence[Storage], progress: Progress
) -> Iterator[Iterator[tuple[Storage, Iterable[Bytes]]]]:
    """Each storage with its blocks, which must be consumed in turn. They count once this ends."""

    def jobs() -> Iterable[tuple[int, Callable[[], Bytes]]]:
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

    if all(storage.nbytes <= SMALL for storage in storages):  # spares a small file the threads
        with expecting(storages):
            yield ((storage, whole(storage)) for storage in storages)
        return
    from ckpttool._tensor.blocks.parallel import in_order

    with expecting(storages), shared_checks_last(), closing(in_order(jobs())) as results:
        yield ((s, blocks_of(s) if s.nbytes > SMALL else whole(s)) for s in storages)
