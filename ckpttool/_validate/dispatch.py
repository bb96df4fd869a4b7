"""Deciding where the work runs: in this process, in new ones, or in a torchrun job.

Nothing here imports torch until it is known to be needed in this process.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

from ckpttool._core.errors import CheckpointError
from ckpttool._core.notes import Note
from ckpttool._core.progress import Progress
from ckpttool._validate import devices, launch
from ckpttool._validate.job import CPU, Device, Seat

if TYPE_CHECKING:
    from ckpttool._validate.team import Team

T = TypeVar("T")


def dispatch(
    task: Callable[[Device, Team, Progress], T],
    *,
    precheck: Callable[[], None],
    device: str,
    gpus: int | None,
    progress: Progress,
) -> tuple[T, Sequence[Note]]:
    """Run the picklable `task` on each device: its result, and notes on the choice of devices.

    `precheck` runs first, on the machine that will write, to refuse what is quick to refuse.
    """
    if seat := launch.torchrun_seat():
        from ckpttool._validate.team import join_torchrun

        team = join_torchrun()  # first, so that a refusal on one machine reaches the others
        with _announcing(team):
            if team.rank == 0:
                precheck()
            (own,), notes = devices.choose_for_rank(device, gpus, seat.local_rank, seat.local_size)
            os.environ["CUDA_VISIBLE_DEVICES"] = own.uuid or ""
            team.gather(None)
            return task(own, team, progress), notes
    precheck()
    chosen, notes = devices.choose(device, gpus)
    if list(chosen) == [CPU]:  # nothing to isolate, and the user's debugger keeps working
        from ckpttool._validate.team import Team

        return task(CPU, Team(), progress), notes
    return launch.run_workers(functools.partial(_seated, task), chosen, progress), notes


def _seated(
    task: Callable[[Device, Team, Progress], T], seat: Seat, device: Device, progress: Progress
) -> T:
    from ckpttool._validate.team import join

    return task(device, join(seat), progress)


@contextlib.contextmanager
def _announcing(team: Team) -> Iterator[None]:
    """No parent watches the ranks of a torchrun job, so they tell each other why they stop."""
    try:
        yield
    except CheckpointError as error:
        message = f"rank {team.rank}: {error.args[0]}"
        team.announce(CheckpointError(message, code=error.code, hint=error.hint))
        raise
    except BaseException as error:
        cause = f"{type(error).__name__}: {error}".removesuffix(": ")
        team.announce(CheckpointError(f"rank {team.rank} stopped: {cause}", code="worker-failed"))
        raise
