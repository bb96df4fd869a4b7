"""The workers of one validation, joined over gloo.

The group is never made torch's default one. The user's code then sees a single process, and does
not shard its data a second time or synchronize layers of its own accord.
"""

import atexit
import contextlib
import os
import pickle
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ckpttool._base.errors import CheckpointError
from ckpttool._run.job import Membership
from ckpttool._torch.usercode.specs import describe

T = TypeVar("T")

_c10d: Any = dist  # its stores are public, but its type hints do not export them

_JOINING = timedelta(minutes=5)
_CONNECTING = timedelta(seconds=30)  # once all have arrived
_STRAGGLING = timedelta(hours=2)  # how far the slowest worker may fall behind
_REPORTING = timedelta(seconds=30)
_WATCH_SECONDS = 0.5
_LARGEST_VALUE = 4 << 20  # torchrun's store refuses 8 MiB


class WorkerGroup:
    """A group of one, and the interface of a larger one."""

    rank = 0
    size = 1

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """The sum of every worker's `values`."""
        return values

    def gather(self, value: T) -> list[T]:
        """Every worker's `value`, in the order of their ranks."""
        return [value]

    def watch(self) -> None:
        """Raise what another worker failed with, if one did. Cheap enough for every batch."""

    def announce(self, error: CheckpointError) -> None:
        """Tell the others why this worker stops."""


class GlooGroup(WorkerGroup):
    """The sums are small, so they travel over gloo even between GPUs, which may then be shared."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._store = store
        self._round = 0
        self._watched = 0.0
        store.set(f"here/{rank}", "")
        everyone = [f"here/{other}" for other in range(size)]
        if not _poll(lambda: store.check(everyone), _JOINING):
            raise TimeoutError(f"not all {size} workers arrived within {_JOINING}")
        self._group = self._connect()

    def _connect(self) -> Any:
        """Connect in another thread, which can be given up on.

        Gloo's own call hears no signal, and has one timeout for connecting and for all later waits.
        """
        outcome: list[Any] = []

        def connect() -> None:
            try:
                outcome.append(
                    dist.ProcessGroupGloo(self._store, self.rank, self.size, _STRAGGLING)
                )
            except RuntimeError as error:
                outcome.append(error)

        threading.Thread(target=connect, daemon=True).start()
        if not _poll(lambda: bool(outcome), _CONNECTING):
            raise TimeoutError(f"no connection within {_CONNECTING.total_seconds():.0f} s")
        if isinstance(outcome[0], RuntimeError):
            raise outcome[0]
        return outcome[0]

    def total(self, values: torch.Tensor) -> torch.Tensor:
        def finished() -> bool:
            if self._is_time():
                self._raise_announced()
            return bool(work.is_completed())

        with self._contact():
            work = self._group.allreduce([values])
            _poll(finished, _STRAGGLING)  # a blocking wait would be deaf to signals and failures
            work.wait()
        return values

    def gather(self, value: T) -> list[T]:
        self._round += 1
        keys = [f"round/{self._round}/{rank}" for rank in range(self.size)]
        with self._contact():
            data = pickle.dumps(value)
            starts = range(0, len(data), _LARGEST_VALUE)
            for number, start in enumerate(starts):
                self._store.set(f"{keys[self.rank]}/{number}", data[start : start + _LARGEST_VALUE])
            self._store.set(keys[self.rank], str(len(starts)))
            self._meet()
            values = [pickle.loads(b"".join(self._pieces(key))) for key in keys]
            self._meet()  # the store may go with rank 0, so nobody leaves before all have read
        return values

    def watch(self) -> None:
        if self._is_time():
            with self._contact():
                self._raise_announced()
                # A killed worker announces nothing, but listening to it raises at once.
                self._group.recv([torch.zeros(1, device="cpu")], (self.rank + 1) % self.size, 0)

    def announce(self, error: CheckpointError) -> None:
        with contextlib.suppress(RuntimeError):
            if self._store.add("failures", 1) == 1:  # later ones are only consequences
                self._store.set("failure", pickle.dumps(error))

    def leave_last(self) -> None:
        """Outlive rank 0's report: torchrun kills every rank once one exits with an error."""
        with contextlib.suppress(RuntimeError, OSError, ValueError, KeyboardInterrupt):
            if self.rank == 0:
                sys.stdout.flush()
                self._store.set("reported", "")
                _poll(lambda: self._store.add("left", 0) == self.size - 1, timedelta(seconds=2))
            else:
                _poll(lambda: self._store.check(["reported"]), _REPORTING)
                self._store.add("left", 1)

    def _pieces(self, key: str) -> Iterator[bytes]:
        return (self._store.get(f"{key}/{number}") for number in range(int(self._store.get(key))))

    def _is_time(self) -> bool:
        due = time.monotonic() - self._watched > _WATCH_SECONDS
        if due:
            self._watched = time.monotonic()
        return due

    def _meet(self) -> None:
        self.total(torch.zeros(1, device="cpu"))

    def _raise_announced(self) -> None:
        if self._store.check(["failure"]):
            raise pickle.loads(self._store.get("failure"))

    @contextlib.contextmanager
    def _contact(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            with contextlib.suppress(RuntimeError):
                self._raise_announced()
            raise _lost(error) from None


def join(member: Membership) -> WorkerGroup:
    """Join the workers that this command started."""
    if member.size == 1:
        return WorkerGroup()
    with _joining():
        return GlooGroup(_c10d.FileStore(member.store, member.size), member.rank, member.size)


def join_torchrun() -> WorkerGroup:
    with _joining():
        store, rank, size = next(_c10d.rendezvous("env://", timeout=_JOINING))
        # The launcher's store outlives a restart, and with it the keys of the last attempt.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        peers = GlooGroup(_c10d.PrefixStore(f"ckpttool/{attempt}", store), rank, size)
    atexit.register(peers.leave_last)
    return peers


@contextlib.contextmanager
def _joining() -> Iterator[None]:
    if not dist.is_available() or not dist.is_gloo_available():
        raise CheckpointError(
            "this build of torch has no gloo, which several workers need",
            code="worker-failed",
            hint="use one device",
        )
    try:
        yield
    except (RuntimeError, OSError, ValueError) as error:
        raise CheckpointError(
            f"the workers could not meet: {describe(error)}",
            code="worker-lost",
            hint="run the same command on every machine, with GLOO_SOCKET_IFNAME set to the "
            "interface that links them. Without it, each offers the address of its host name, "
            "which Debian's /etc/hosts makes 127.0.1.1",
        ) from None


def _lost(error: RuntimeError) -> CheckpointError:
    # Without gloo's file and advice.
    cause = re.sub(r"^\[.*?\] ", "", str(error)).partition(". ")[0]
    return CheckpointError(
        f"lost contact with another worker: {cause}",
        code="worker-lost",
        hint="it was probably killed; see its machine's output and free memory",
    )


def _poll(done: Callable[[], bool], patience: timedelta) -> bool:
    deadline, pause = time.monotonic() + patience.total_seconds(), 0.0005
    while not done():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, 0.02)
    return True
