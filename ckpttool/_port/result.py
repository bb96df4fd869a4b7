"""What `port` finds. This module imports no torch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import Words
from ckpttool._base.notes import Note
from ckpttool._run.verdict.records import Judged


class Ported(NamedTuple):
    steps: list[dict[str, Any]]  # the recipe
    # Keys of the new model:
    proven: Sequence[str]  # which the equal outputs depend on
    unproven: Sequence[str]  # paired without that evidence
    kept: Sequence[str]  # buffers that it makes for itself
    left_as_built: Sequence[str]  # weights that the user excluded
    padded: Sequence[str]  # tables that got rows of zeros
    dropped: Sequence[str]  # keys of the old model that nothing needs
    judged: Judged  # on the input with the largest gap
    runs: int  # of the new model, most of them cut short
    remarks: Sequence[Note]
    doubts: Sequence[Note]  # why the weights could be wrong on another input
    limits: Sequence[Note]  # why the recipe could be wrong for other weights

    @property
    def notes(self) -> list[Note]:
        return [*self.limits, *self.doubts, *self.remarks]


class NotPorted(CheckpointError):
    """No mapping was found that makes the outputs equal."""

    def __init__(
        self,
        message: Words,
        *,
        hint: Words | None = None,
        layer: str | None = None,
        matched: int = 0,
        total: int = 0,
    ) -> None:
        super().__init__(message, code="not-equivalent", hint=hint)
        self.layer, self.matched, self.total = layer, matched, total
