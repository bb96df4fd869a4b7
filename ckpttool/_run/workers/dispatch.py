"""Deciding where the work runs: in this process, in new ones, or in a torchrun job.

Nothing here imports torch until it is known to be needed in this process.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

from ckpttool._base.errors import CheckpointError, bad_argument, restated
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
    joins_torchrun: bool,
    live: str | None = None,
) -> tuple[T, Sequence[Note]]:
    """Run the `task` on each device: its result, and notes on the choice of devices.

    `precheck` runs first, on the machine that will write, to refuse what is quick to refuse.
    `live` names a part of the task that cannot be sent to another process, if it has one.
    """
    if joins_torchrun and (member := launch.torchrun_rank()):
        from ckpttool._run.workers.group import join_torchrun

        peers = join_torchrun()  # first, so that a refusal on one machine reaches the others
        with _like_one_process(), _announcing(peers):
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
    with _like_one_process():
        if not live and list(chosen) != [CPU]:
            return launch.run_workers(functools.partial(_joined, task), chosen, progress), notes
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


def _like_one_process() -> contextlib.AbstractContextManager[None]:
    """Hide the job from the user's code, or data that goes by rank would be split twice."""
    hidden = (name for name in os.environ if name in _ALONE or name.startswith("TORCHELASTIC_"))
    return _environment({name: _ALONE.get(name) for name in hidden})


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
