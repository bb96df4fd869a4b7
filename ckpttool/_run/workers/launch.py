"""Running work where it belongs: in this process, in one for each device, or in a torchrun job."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from ckpttool._base.errors import CheckpointError, bad_argument, restated
from ckpttool._base.notes import Note
from ckpttool._base.progress import Progress
from ckpttool._base.values import several
from ckpttool._run.job import CPU, Device, Membership
from ckpttool._run.workers import devices

if TYPE_CHECKING:
    from ckpttool._run.workers.group import WorkerGroup

# Starting a process for each device, and leaving none behind. This module imports no torch.

T = TypeVar("T")

GRACE_SECONDS = 2.0  # for a worker to clean up before it is killed

# `-m` would put the working directory ahead of the libraries that this process found.
_BOOT = "import sys; sys.path[:] = sys.argv[1:]; import ckpttool._run.workers.child as c; c.main()"


class TorchrunRank(NamedTuple):
    rank: int
    local_rank: int
    local_size: int


def torchrun_rank() -> TorchrunRank | None:
    """This process's place in a torchrun job, if it is part of one."""
    names = ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    if "TORCHELASTIC_RUN_ID" in os.environ and all(os.environ.get(n, "").isdigit() for n in names):
        return TorchrunRank(*(int(os.environ[name]) for name in names))
    return None


def run_workers(
    task: Callable[[Membership, Device, Progress], T], devices: Sequence[Device], progress: Progress
) -> T:
    """Run the picklable `task` in a process for each device, and return rank 0's result."""
    inbox: queue.Queue[tuple[int, str, Any]] = queue.Queue()
    workers: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="ckpttool-", ignore_cleanup_errors=True) as folder:
        try:
            for rank, device in enumerate(devices):
                workers.append(_start(device, len(devices)))
                member = Membership(rank, len(devices), os.path.join(folder, "store"))
                order = pickle.dumps((task, member, device))
                threading.Thread(
                    target=_converse, args=(workers[-1], order, rank, inbox), daemon=True
                ).start()
            result: T = _supervise(workers, devices, inbox, progress)
            _release(workers)
            return result
        finally:
            _stop(workers)


def _start(device: Device, count: int) -> subprocess.Popen[bytes]:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    own = {"OMP_NUM_THREADS": str(max(cores // count, 1)), **os.environ, **_as_one_process()}
    environment = {name: value for name, value in own.items() if value is not None}
    environment["CUDA_VISIBLE_DEVICES"] = device.uuid or ""  # no other card can be touched
    if loopback := _loopback():  # the workers share a machine, so no port faces outward
        environment["GLOO_SOCKET_IFNAME"] = loopback
    return subprocess.Popen(
        [sys.executable, *["-B"] * sys.dont_write_bytecode, "-c", _BOOT, *sys.path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        start_new_session=True,  # its own process group, which takes in its DataLoader's workers
    )


def _loopback() -> str | None:
    try:
        names = [name for _, name in socket.if_nameindex()]
    except OSError:  # some sandboxes do not list their interfaces
        names = ["lo"] if sys.platform == "linux" else []
    return next((name for name in names if name in ("lo", "lo0")), None)


def _converse(
    worker: subprocess.Popen[bytes], order: bytes, rank: int, inbox: queue.Queue[Any]
) -> None:
    """Send the order, then pass on what comes back. The worker's stdin stays open as a lifeline."""
    orders, replies = cast(IO[bytes], worker.stdin), cast(IO[bytes], worker.stdout)
    with replies, contextlib.suppress(EOFError, OSError, ValueError, pickle.UnpicklingError):
        orders.write(order)
        orders.flush()
        while True:
            inbox.put((rank, *pickle.load(replies)))


def _supervise(
    workers: Sequence[subprocess.Popen[bytes]],
    devices: Sequence[Device],
    inbox: queue.Queue[tuple[int, str, Any]],
    progress: Progress,
) -> Any:
    """Wait for rank 0's result or the first cause of failure.

    A worker that has replied waits to be released, so one that exits has died.
    """
    replied: set[int] = set()
    lost: tuple[float, CheckpointError] | None = None
    while True:
        with contextlib.suppress(queue.Empty):
            rank, kind, content = inbox.get(timeout=0.05)
            if kind == "start":
                progress.start(*content)
            elif kind == "advance":
                progress.advance(content)
            elif kind == "result":
                if rank == 0:
                    return content
                replied.add(rank)
            elif content.code != "worker-lost":
                raise content
            elif lost is None:  # most likely a death, which is about to show and says more
                lost = time.monotonic() + GRACE_SECONDS, content
        for rank, worker in enumerate(workers):
            if rank not in replied and worker.poll() is not None:
                raise _died(rank, devices[rank], worker.returncode)
        if lost and time.monotonic() > lost[0]:
            raise lost[1]


def _died(rank: int, device: Device, status: int) -> CheckpointError:
    how, hint = f"exited with status {status}", "its last output, if any, is above"
    if status < 0:
        names = {int(number): number.name for number in signal.Signals}
        how = f"was killed by {names.get(-status, f'signal {-status}')}"
        if status == -signal.SIGKILL:
            hint = "the system does that when memory runs out; try fewer workers or smaller batches"
    message = f"worker {rank} ({device.label}) {how}"
    return CheckpointError(message, code="worker-failed", hint=hint)


def _release(workers: Sequence[subprocess.Popen[bytes]]) -> None:
    """Let the workers exit as programs do, so that the user's own clean-up runs."""
    for worker in workers:
        with contextlib.suppress(OSError):
            os.write(cast(IO[bytes], worker.stdin).fileno(), b".")
    _wait_a_little(workers)


def _stop(workers: Sequence[subprocess.Popen[bytes]]) -> None:
    try:
        for worker in workers:
            signal_group(worker.pid, kill=False)
        _wait_a_little(workers)
    finally:
        for worker in workers:
            signal_group(worker.pid, kill=True)
        for worker in workers:
            worker.wait()
            with contextlib.suppress(OSError):
                cast(IO[bytes], worker.stdin).close()


def _wait_a_little(workers: Sequence[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + GRACE_SECONDS
    for worker in workers:
        with contextlib.suppress(subprocess.TimeoutExpired):
            worker.wait(max(deadline - time.monotonic(), 0))


def signal_group(leader: int, *, kill: bool) -> None:
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            os.kill(leader, signal.SIGTERM)
        else:
            os.killpg(leader, signal.SIGKILL if kill else signal.SIGTERM)


@contextlib.contextmanager
def cleaning_up() -> Iterator[None]:
    """SIGTERM ends a worker on the spot. In this block it raises, so that files get removed."""
    on_the_spot = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if not on_the_spot or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


# Deciding where the work runs: in this process, in new ones, or in a torchrun job.
#
# Nothing here imports torch until it is known to be needed in this process.

# What torchrun, Slurm and MPI would tell the only process of a job.
_ALONE = {
    **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "NODE_RANK"), "0"),
    **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"), "1"),
    **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "PMI_RANK"), "0"),
    **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NNODES", "PMI_SIZE"), "1"),
    **dict.fromkeys(("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"), "0"),
    **dict.fromkeys(("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"), "1"),
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "0",  # any free one, should that code start a process group of its own
}


def dispatch(
    task: Callable[[Device, WorkerGroup, Progress], T],
    *,
    precheck: Callable[[], None],
    device: Any,
    gpus: int | None,
    progress: Progress,
    joins_torchrun: bool,
    live: str | None = None,
) -> tuple[T, Sequence[Note]]:
    """Run the `task` on each device: its result, and notes on the choice of devices.

    `precheck` runs first, on the machine that will write, to refuse what is quick to refuse.
    `live` names a part of the task that cannot be sent to another process, if it has one.
    """
    device = "auto" if device is None else ",".join(map(str, several(device)))
    if joins_torchrun and (member := torchrun_rank()):
        from ckpttool._run.workers.group import join_torchrun

        peers = join_torchrun()  # first, so that a refusal on one machine reaches the others
        with _environment(_as_one_process()), _announcing(peers):
            if peers.rank == 0:
                precheck()
            (own,), notes = devices.choose_for_rank(
                device, gpus, member.local_rank, member.local_size
            )
            peers.gather(None)
            with _environment({"CUDA_VISIBLE_DEVICES": own.uuid or ""}):
                return _in_this_process(task, own, peers, progress), notes
    precheck()
    chosen, notes = devices.choose(device, gpus)
    if live and len(chosen) > 1:
        message = f"several devices need worker processes, which cannot be given a live {live}"
        raise bad_argument(message, "give a SPEC or a path in its place, or name one device")
    if not live and list(chosen) != [CPU]:
        return run_workers(functools.partial(_joined, task), chosen, progress), notes
    with _environment(_as_one_process() if joins_torchrun else {}):
        from ckpttool._run.workers.group import WorkerGroup  # the user's debugger keeps working

        own = dataclasses.replace(chosen[0], inside=chosen[0].label)
        return _in_this_process(task, own, WorkerGroup(), progress), notes


def _in_this_process(
    task: Callable[[Device, WorkerGroup, Progress], T],
    device: Device,
    peers: WorkerGroup,
    progress: Progress,
) -> T:
    from ckpttool._run.inputs.sharding import generators_kept

    with generators_kept(device.inside if device.uuid else None):
        return task(device, peers, progress)


def _as_one_process() -> dict[str, str | None]:
    """Return the variables that hide the job, or data that goes by rank would be split twice."""
    hidden = (name for name in os.environ if name in _ALONE or name.startswith("TORCHELASTIC_"))
    return {name: _ALONE.get(name) for name in hidden}


@contextlib.contextmanager
def _environment(values: Mapping[str, str | None]) -> Iterator[None]:
    """Set these variables for the block. None takes one away."""

    def put(new: Mapping[str, str | None]) -> None:
        for name, value in new.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in values}
    put(values)
    try:
        yield
    finally:
        put(before)


def _joined(
    task: Callable[[Device, WorkerGroup, Progress], T],
    member: Membership,
    device: Device,
    progress: Progress,
) -> T:
    from ckpttool._run.workers.group import join

    return task(device, join(member), progress)


@contextlib.contextmanager
def _announcing(peers: WorkerGroup) -> Iterator[None]:
    """Tell the other ranks why this one stops, since no parent watches a torchrun job."""
    try:
        yield
    except CheckpointError as error:
        peers.announce(restated(error, f"rank {peers.rank}: {{}}"))
        raise
    except BaseException as error:
        cause = f"{type(error).__name__}: {error}".removesuffix(": ")
        peers.announce(CheckpointError(f"rank {peers.rank} stopped: {cause}", code="worker-failed"))
        raise
