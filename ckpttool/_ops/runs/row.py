"""What `history` finds in one file."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ckpttool._base.errors import CheckpointError
from ckpttool._ops.runs.counters import Counters
from ckpttool._ops.runs.movement import Measured


@dataclass(slots=True, kw_only=True)
class Row:
    path: str
    counters: Counters
    error: CheckpointError | None = None
    is_passed_over: bool = False  # the error only says that it holds no such weights
    moved: float | None = None  # since the last file that could be read, as a share of its norm
    layer: str | None = None  # the one that moved most, by its own norm
    layer_moved: float | None = None
    statistics_moved: tuple[str, float] = ("", 0.0)  # likewise for running statistics
    is_jump: bool = False
    not_finite: Mapping[str, Measured] = field(default_factory=dict)  # by key, or by slash path
    first_layer: str | None = None  # of those

    @property
    def is_sound(self) -> bool | None:
        return None if self.is_passed_over else not (self.error or self.not_finite)
