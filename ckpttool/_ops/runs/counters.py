"""How far training had come when a checkpoint was saved."""

import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from ckpttool._conventions.names import EPOCH, STEP
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._tensor.equality import first_element
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.tree import children

_HOLDERS = ("meta", "metadata", "extra_state", "state", "trainer", "app")
_LAYOUTS = {"int64": "<q", "int32": "<i", "float32": "<f", "float64": "<d"}
_NUMBER = r"[0-9]{1,15}(?:\.[0-9]+)?"
_IN_NAME = {
    EPOCH: r"(?i)(?<![a-z])(?:epoch|ep)[-_= ]?([0-9]{1,15})",
    STEP: r"(?i)(?:(?<![a-z])(?:steps?|iter(?:ation)?s?)[-_= ]?|^checkpoint-)([0-9]{1,15})",
}


class Counters(NamedTuple):
    epoch: float | None = None
    step: float | None = None


def counters_of(path: str, checkpoint: Checkpoint | None) -> Counters:
    """What the file records; or else what its name says."""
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
    if isinstance(value, LazyTensor) and value.numel == 1 and value.dtype.name in _LAYOUTS:
        (value,) = struct.unpack(_LAYOUTS[value.dtype.name], first_element(value)[1])
    if isinstance(value, str) and re.fullmatch(_NUMBER, value):
        value = float(value)
    if type(value) not in (int, float) or not abs(value) < 1e15:
        return None
    return int(value) if value == int(value) else round(float(value), 2)
