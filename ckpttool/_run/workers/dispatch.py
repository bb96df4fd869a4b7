"""Deciding where the work runs: in this process, in new ones, or in a torchrun job.

Nothing here imports torch until it is known to be needed in this process.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

from ckpttool._base.errors import CheckpointError, restated
from ckpttool._base.notes import Note
from ckpttool._base.progress import Progress
from ckpttool._run.job import CPU, Device, Membership
from ckpttool._run.workers import devices, launch

if TYPE_CHECKING:
    from ckpttool._run.workers.group import WorkerGroup

T = TypeVar("T")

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
    device: str,
    gpus: int | None,
    progress: Progress,
) -> tuple[T, Sequence[Note]]:
    """Run the picklable `task` on each device: its result, and notes on the choice of devices.

    `precheck` runs first, on the machine that will write, to refuse what is quick to refuse.
    """
    if member := launch.torchrun_rank():
        from ckpttool._run.workers.group import join_torchrun

        peers = join_torchrun()  # first, so that a refusal on one machine reaches the others
        _look_like_one_process()
        with _announcing(peers):
            if peers.rank == 0:
                precheck()
            (own,), notes = devices.choose_for_rank(
                device, gpus, member.local_rank, member.local_size
            )
            os.environ["CUDA_VISIBLE_DEVICES"] = own.uuid or ""
            peers.gather(None)
            return task(own, peers, progress), notes
    precheck()
    _look_like_one_process()
    chosen, notes = devices.choose(device, gpus)
    if list(chosen) == [CPU]:  # nothing to isolate, and the user's debugger keeps working
        from ckpttool._run.workers.group import WorkerGroup

        return task(CPU, WorkerGroup(), progress), notes
    return launch.run_workers(functools.partial(_joined, task), chosen, progress), notes


def _look_like_one_process() -> None:
    """Hide the job from the user's code, or data that goes by rank would be split twice."""
    for name in list(os.environ):
        if name in _ALONE:
            os.environ[name] = _ALONE[name]
        elif name.startswith("TORCHELASTIC_"):
            del os.environ[name]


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
    """No parent watches the ranks of a torchrun job, so they tell each other why they stop."""
    try:
        yield
    except CheckpointError as error:
        peers.announce(restated(error, f"rank {peers.rank}: {{}}"))
        raise
    except BaseException as error:
        cause = f"{type(error).__name__}: {error}".removesuffix(": ")
        peers.announce(CheckpointError(f"rank {peers.rank} stopped: {cause}", code="worker-failed"))
        raise
