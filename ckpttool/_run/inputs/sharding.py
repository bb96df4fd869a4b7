"""Dealing whole batches of one fixed sequence to the workers.

Each step reseeds from the batch's number, so a batch is the same whichever worker gets it and
whatever that worker did before.
"""

import contextlib
import hashlib
import itertools
import random
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.hints import Text, phrase
from ckpttool._base.spec import Spec
from ckpttool._run.job import Job
from ckpttool._torch.usercode import specs

BATCH_SIZE = 32  # for a bare Dataset

Numbered = tuple[int, Any]


def reseed(seed: int, step: str, number: int = 0, *, cuda: bool = False) -> None:
    """Give one step of one batch its own randomness, in torch, numpy and Python."""
    digest = hashlib.blake2b(f"{seed} {step} {number}".encode(), digest_size=4).digest()
    value = int.from_bytes(digest, "little")
    random.seed(value)
    np.random.seed(value)
    torch.default_generator.manual_seed(value)
    if cuda:
        torch.cuda.manual_seed(value)


@contextlib.contextmanager
def generators_kept(gpu: str | None) -> Iterator[None]:
    """Give the caller back the random numbers that `reseed` replaces. `gpu` is made current."""
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if gpu and torch.cuda.is_available():
            undo.enter_context(torch.cuda.device(gpu))
            undo.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state())
        yield


class Shard:
    """One worker's batches, each with its number in the whole sequence."""

    def __init__(self, job: Job, spec: Spec, rank: int, workers: int) -> None:
        self._job, self._spec, self._rank, self._workers = job, spec, rank, workers
        self._length = 0
        self._indices = hashlib.blake2b()
        reseed(job.seed, "data")
        source = specs.call(spec)
        is_spared = isinstance(source, DataLoader | list) and (job.bn_data or job.test_data)
        self._source = _batched(source, spec, None if is_spared else job.batch_size)

    @property
    def label(self) -> Text:
        return self._spec.label

    @property
    def is_single_use(self) -> bool:
        """Whether another pass needs the user's callable to be called again."""
        return not isinstance(self._source, Sized) or isinstance(self._source, Iterator)

    @property
    def expected(self) -> int | None:
        """How many batches all workers will read together, where the source knows."""
        try:
            length = len(self._source)
        except Exception:  # only a progress bar depends on it
            return self._job.batches
        return min(length, self._job.batches or length)

    @property
    def fingerprint(self) -> tuple[int, str]:
        """A value that is equal in all workers that went through the same sequence of batches."""
        return self._length, self._indices.hexdigest()

    def __iter__(self) -> Iterator[Numbered]:
        self._length, self._indices = 0, hashlib.blake2b()
        with specs.blamed(self._spec):
            if _is_indexed(self._source):
                yield from self._fetched(self._source)
            else:
                yield from self._own(self._source)

    def _own(self, items: Iterable[Any], *, indices: bool = False) -> Iterator[Numbered]:
        reseed(self._job.seed, "start")
        iterator = iter(items)
        for number in itertools.islice(itertools.count(), self._job.batches):
            reseed(self._job.seed, "draw", number)
            try:
                item = next(iterator)
            except StopIteration:
                return
            self._length += 1
            if indices and isinstance(item, list):
                self._indices.update(repr([i for i in item if isinstance(i, int)]).encode())
            if number % self._workers == self._rank:
                yield number, item

    def _fetched(self, loader: DataLoader[Any]) -> Iterable[Numbered]:
        """Deal out the indices, so that no worker loads another's samples."""
        sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        return DataLoader(
            _Fetcher(loader, self._job.seed),
            batch_size=None,
            sampler=self._own(sampler, indices=True),
            collate_fn=_unchanged,
            num_workers=loader.num_workers,
            timeout=loader.timeout,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
            prefetch_factor=loader.prefetch_factor,
            pin_memory=loader.pin_memory and torch.cuda.is_available(),
        )


class _Fetcher(Dataset[Numbered]):
    """A loader's dataset, indexed by whole numbered batches."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        self._dataset = loader.dataset
        self._collate = loader.collate_fn
        self._batched = loader.batch_sampler is not None
        self._seed = seed

    def __getattr__(self, name: str) -> Any:
        # A worker_init_fn expects the user's dataset behind get_worker_info().
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self._dataset, name, value)

    def __getitem__(self, index: Numbered) -> Numbered:
        number, indices = index
        reseed(self._seed, "load", number)
        if not self._batched:
            samples = self._dataset[indices]
        elif many := getattr(self._dataset, "__getitems__", None):
            samples = many(indices)
        else:
            samples = [self._dataset[position] for position in indices]
        return number, self._collate(samples)


def _unchanged(item: Any) -> Any:
    return item


def _is_indexed(source: Any) -> bool:
    # A subclass with its own __iter__ may do anything to the batches, so it is only iterated.
    return (
        isinstance(source, DataLoader)
        and type(source).__iter__ is DataLoader.__iter__
        and not isinstance(source.dataset, IterableDataset)
    )


def _batched(source: Any, spec: Spec, batch_size: int | None) -> Any:
    """What `--data` returned, as an iterable of batches."""
    kind = type(source).__name__
    if isinstance(source, IterableDataset):
        return DataLoader(source, batch_size or BATCH_SIZE)
    indexable = isinstance(source, Sized) and hasattr(source, "__getitem__")
    if isinstance(source, torch.Tensor | np.ndarray | Mapping | str | bytes) or not (
        indexable or isinstance(source, Iterable)
    ):
        raise CheckpointError(
            phrase("{} gives a {}, not batches", spec.label, kind),
            code="bad-data",
            hint="return a DataLoader, a Dataset with a length, or an iterable of batches",
        )
    # Datasets of other libraries are iterable too; --batch-size says that they hold samples.
    foreign = batch_size is not None and not isinstance(source, list | tuple)
    if indexable and (isinstance(source, Dataset) or foreign or not isinstance(source, Iterable)):
        with specs.blamed(spec):
            # Sorted data gives batches unlike those of training, and so wrong statistics.
            return DataLoader(source, batch_size or BATCH_SIZE, shuffle=len(source) > 0)
    if batch_size is not None:
        raise bad_argument(
            phrase("{batch_size} is for a bare Dataset, but {} gives a {}", spec.label, kind),
            "leave it out, and set the size where the batches are made",
        )
    return source
