"""Which files a run has, and the order in which they were saved."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.text import naturally
from ckpttool._base.values import path_of, several
from ckpttool._conventions.names import EPOCH, STEP
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.formats.model_folder import checkpoints_of_run
from ckpttool._io.opening import locate, open_path
from ckpttool._io.registry import opened
from ckpttool._ops.pipeline import source_of
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.tree import children, number_in

_HOLDERS = ("meta", "metadata", "extra_state", "state", "trainer", "app")
_NUMBER = r"[0-9]{1,15}(?:\.[0-9]+)?"
_IN_NAME = {
    EPOCH: r"(?i)(?<![a-z])(?:epoch|ep)[-_= ]?([0-9]{1,15})",
    STEP: r"(?i)(?:(?<![a-z])(?:steps?|iter(?:ation)?s?)[-_= ]?|^checkpoint-)([0-9]{1,15})",
}


class Counters(NamedTuple):
    """How far training had come when a checkpoint was saved."""

    epoch: float | None = None
    step: float | None = None


def counters_of(path: str, checkpoint: Checkpoint | None) -> Counters:
    """The epoch and the step that the file records, or else those in its name."""
    fields = list(_fields(checkpoint)) if checkpoint else []

    def recorded(pattern: str) -> float | None:
        numbers = (_number(value) for key, value in fields if re.fullmatch(pattern, key))
        return next((number for number in numbers if number is not None), None)

    def named(pattern: str) -> int | None:
        found = re.search(_IN_NAME[pattern], last_name(path))
        return int(found[1]) if found else None

    found = Counters(recorded(EPOCH), recorded(STEP))
    return Counters(named(EPOCH), named(STEP)) if found == Counters() else found


def last_name(path: str) -> str:
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def _fields(checkpoint: Checkpoint) -> Iterator[tuple[str, Any]]:
    holders = [checkpoint.root, checkpoint.header]
    holders += (value for key, value in children(checkpoint.root) if key in _HOLDERS)
    if checkpoint.beside.is_folder:
        holders.append(checkpoint.beside.settings_if_sound("trainer_state.json"))
    for holder in holders:
        yield from (
            item for item in children(holder) if isinstance(item[0], str) and not item[0][20:]
        )


def _number(value: Any) -> float | None:
    if isinstance(value, LazyTensor):
        value = number_in(value)
    if isinstance(value, str) and re.fullmatch(_NUMBER, value):
        value = float(value)
    if type(value) not in (int, float) or not abs(value) < 1e15:
        return None
    return int(value) if value == int(value) else round(float(value), 2)


def files_of(sources: Any) -> Sequence[str]:
    """The sources' paths. A run's folder that is given alone stands for its checkpoints."""
    if not (paths := [path_of(source_of(one)) for one in several(sources)]):
        raise bad_argument("no file was given", "check the pattern that lists them")
    if len(paths) > 1 or (place := locate(paths[0])).listing() is None:
        return paths
    with opened(place) as folder:
        found = checkpoints_of_run(folder)
    return sorted((one.name for one in found), key=naturally) or paths


def in_time_order(paths: Sequence[str]) -> list[str]:
    """Sort by name. One without a number, such as `best.pth`, is placed by the step it records."""
    paths = sorted(dict.fromkeys(paths), key=naturally)
    series = [path for path in paths if re.search("[0-9]", last_name(path))]
    named = {path: counters_of(path, None) for path in series}
    forms = {re.split("[^A-Za-z]", last_name(path))[0] for path in series}
    folders = {path.rstrip("/\\").removesuffix(last_name(path)) for path in series}
    if len(forms) == len(folders) == 1 and len(set(named.values())) == len(series) > 1:
        # As in loss_0.12_epoch_5.pth, whose first number says nothing of time.
        series.sort(key=lambda path: [number or 0 for number in named[path]])
    loose = [path for path in paths if path not in named]
    recorded = {path: _recorded(path) for path in paths} if loose else {}
    for path in loose:
        gaps = [(at, time_between(recorded[one], recorded[path])) for at, one in enumerate(series)]
        if known := [(at, gap) for at, gap in gaps if gap is not None]:
            place = max((at + 1 for at, gap in known if gap >= 0), default=known[0][0])
        elif re.search(r"(?i)last|latest|final", last_name(path)):
            place = len(series)
        else:
            place = sum(paths.index(one) < paths.index(path) for one in series)
        series.insert(place, path)
    return series


def _recorded(path: str) -> Counters:
    try:
        with open_path(path) as checkpoint:
            return counters_of(path, checkpoint)
    except (CheckpointError, FileNotFoundError):  # its row will say why
        return counters_of(path, None)


def time_between(before: Counters, after: Counters) -> float | None:
    """The steps between two files, or else the epochs. None if they have no counter in common."""
    for a, b in zip(before[::-1], after[::-1], strict=True):
        if a is not None and b is not None:
            return b - a
    return None
