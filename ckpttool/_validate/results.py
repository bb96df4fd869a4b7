"""What a validation finds, as plain data that crosses processes. This module imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ckpttool._base.hints import Words
from ckpttool._base.notes import Note
from ckpttool._batchnorm.report import BatchNormReport
from ckpttool._run.metrics.score import Estimate, Scale

Status = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    status: Status
    detail: Words
    layer: str | None = None  # the first one at fault; "" is the model itself
    device: str | None = None  # None holds for every device
    hint: Words | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class DeviceUse:
    """One worker's share of the work."""

    device: str
    name: str | None  # the card's product name
    batches: int  # those that it gave to the BatchNorm pass
    peak_bytes: int | None  # tensors on a GPU; the whole process on the CPU


@dataclass(frozen=True, slots=True)
class Predictions:
    """Counts of class predictions on a sample, with the old statistics and with the new."""

    total: int = 0
    changed: int = 0
    labelled: int = 0
    right_before: int = 0
    right_after: int = 0

    def __add__(self, other: "Predictions") -> "Predictions":
        return Predictions(
            self.total + other.total,
            self.changed + other.changed,
            self.labelled + other.labelled,
            self.right_before + other.right_before,
            self.right_after + other.right_after,
        )


@dataclass(frozen=True, slots=True)
class Accuracy:
    """The counts of right predictions over all batches."""

    right: int
    labelled: int  # predictions whose label is not one to ignore
    beyond: int  # those of them whose label is past the model's last class
    total: int
    batches: int
    spoiled: int  # batches whose scores hold NaN

    @property
    def share(self) -> float:
        return self.right / self.labelled


@dataclass(frozen=True, slots=True, kw_only=True)
class Hazard:
    """Something that `nn.DataParallel` would break or lose."""

    code: str
    module: str
    source: str | None  # file:line
    evidence: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Saved:
    """What one layer, or all layers of one type, keep for the backward pass."""

    name: str
    type: str
    layers: int
    tensors: int
    nbytes: int
    input_bytes: int
    operations: tuple[str, ...]  # those that saved the most come first


@dataclass(frozen=True, slots=True, kw_only=True)
class Activations:
    by_layer: Sequence[Saved]  # in the order in which they ran
    by_type: Sequence[Saved]  # largest first

    @property
    def nbytes(self) -> int:
        return sum(row.nbytes for row in self.by_layer)


@dataclass(frozen=True, slots=True, kw_only=True)
class Validation:
    checks: Sequence[Check]
    devices: Sequence[DeviceUse] = ()
    batchnorm: BatchNormReport | None = None
    predictions: Predictions | None = None
    accuracy: Accuracy | None = None
    score: tuple[Scale, Estimate] | None = None
    hazards: Sequence[Hazard] = ()
    activations: Activations | None = None
    notes: Sequence[Note] = ()

    @property
    def ok(self) -> bool:
        return all(check.status != "failed" for check in self.checks)
