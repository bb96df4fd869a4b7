"""Finding a schedule-free optimizer, in a checkpoint or in the trainer's file beside it."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.location import Location
from ckpttool._io.opening import open_path
from ckpttool._tensor.tree import walk
from ckpttool._weights.finding.candidates import Candidate

_OPTIMIZER_FILES = ("optimizer.pt", "optimizer.bin", "optimizer.pth")
_TRAINERS_WEIGHTS = r"(^|[/\\])(pytorch_|adapter_)?model\.(safetensors|bin|pth?)$"


def for_evaluation(candidates: list[Candidate], checkpoint: Checkpoint) -> list[Candidate]:
    """The candidates as `optimizer.eval()` leaves them. Other optimizers change nothing."""
    is_bare = not any(one.steps or one.prefix or one.weights.strays for one in candidates)
    inside = [] if is_bare else _schedule_free(checkpoint.root)
    for optimizer in inside or _beside(checkpoint):
        from ckpttool._weights.resuming import schedule_free

        candidates = schedule_free.for_evaluation(candidates, optimizer, checkpoint)
    return candidates


def optimizer_file(checkpoint: Checkpoint) -> Location | None:
    """The file in which a trainer keeps the optimizer of these weights."""
    beside = checkpoint.beside
    is_trainers = beside.is_folder or re.search(_TRAINERS_WEIGHTS, checkpoint.name)
    folders = beside.own_folders if is_trainers and not checkpoint.is_archive else ()
    found = (f.child(name) for f in folders for name in _OPTIMIZER_FILES if f.has_any([name]))
    return next(found, None)


def _beside(checkpoint: Checkpoint) -> Sequence[dict[Any, Any]]:
    beside = checkpoint.beside
    if not beside.is_folder and any(folder.is_distant for folder in beside.own_folders):
        return []  # nothing is asked for beside a remote file that was named alone
    if not (path := optimizer_file(checkpoint)):
        return []
    # The weights are sound without it, so a file that cannot be read does not stop them.
    with contextlib.suppress(CheckpointError, OSError), contextlib.ExitStack() as stack:
        file = stack.enter_context(open_path(path))
        if found := _schedule_free(file.root):
            checkpoint.files = [*checkpoint.files, *file.every_file()]
            stack.pop_all()
        return found
    return []


def _schedule_free(root: Any) -> Sequence[dict[Any, Any]]:
    return [
        value
        for value in walk(root)
        if isinstance(value, dict)
        and type(groups := value.get("param_groups")) is list
        and any(
            isinstance(one, dict) and one.keys() & {"train_mode", "weight_sum"} for one in groups
        )
    ]
