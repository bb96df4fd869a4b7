"""What the verdict on two models' outputs holds. This module imports no torch."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from ckpttool._base.notes import Note

Verdict = Literal["same", "differs", "inconclusive"]


class OutputGap(NamedTuple):
    a: str  # its path in the model's result
    b: str
    shape_a: tuple[int, ...]
    shape_b: tuple[int, ...]
    max_abs: float
    relative: float  # to the largest of b's values
    predictions: int = 0  # where it may hold scores
    changed: int = 0


class Fault(NamedTuple):
    """The part of an output that is furthest beyond the rounding."""

    output: str  # its path in the result of a
    share: float  # the gap there against the values there, or the share of integers that differ
    axis: int | None = None  # None is the whole output
    channel: int | None = None

    def __str__(self) -> str:
        name = f"output {self.output}" if self.output else "the output"
        return (
            name if self.axis is None else f"channel {self.channel} on axis {self.axis} of {name}"
        )


class Judged(NamedTuple):
    verdict: Verdict
    outputs: Sequence[OutputGap]
    tolerance: float  # as given, or else the `relative` that rounding explains for such a gap
    dtypes: tuple[str, str]  # in which a and b ran
    rounding: str | None = None  # the dtype whose rounding was allowed for, without a tolerance
    fault: Fault | None = None
    notes: Sequence[Note] = ()  # on why it is inconclusive

    @property
    def relative(self) -> float:
        return largest(gap.relative for gap in self.outputs)

    @property
    def max_abs(self) -> float:
        return largest(gap.max_abs for gap in self.outputs)

    @property
    def bound(self) -> str:
        """A phrase that says what the gap was compared with."""
        where = "beyond" if self.verdict == "differs" else "within"
        if self.rounding:
            return f"{where} the rounding of {self.rounding}"
        return f"{where} the tolerance of {self.tolerance:g}"

    @property
    def share(self) -> float:
        """The gap where it matters, which a mask or a large channel does not hide."""
        return max(self.relative, self.fault.share if self.fault else 0.0)


def largest(numbers: Iterable[float]) -> float:
    return max(numbers, key=lambda number: (math.isnan(number), number), default=math.nan)
