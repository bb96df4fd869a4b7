"""What `update_bn` returns. This module imports no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckpttool._base.keys import folded
from ckpttool._base.notes import Note
from ckpttool._base.results import Result
from ckpttool._base.text import counted, listed
from ckpttool._base.values import bad_value

METHODS = ("pooled", "torch")


class Drift(NamedTuple):
    """How far a layer's old statistics were from its new ones, in the worst channel."""

    mean: float  # in new standard deviations
    variance: float  # as a share of the new variance


@dataclass(frozen=True, kw_only=True)
class BatchNormReport(Result):
    """What `update_bn` did. `str()` gives a summary.

    Attributes:
        method: ``"pooled"`` or ``"torch"``.
        batches: How many batches were read, by all ranks together.
        updated: For the name of each updated layer, how far its old statistics were off in the
            worst channel: ``.mean`` in standard deviations and ``.variance`` as a share of the
            new variance.
        kept: The names of the layers that keep their old statistics, because no batch reached
            them or because the model's own ``train()`` keeps them frozen.
        notes: The doubts, each of which was also a warning.
    """

    method: str
    batches: int = 0
    updated: Mapping[str, Drift] = field(default_factory=dict)
    kept: tuple[str, ...] = ()
    notes: Sequence[Note] = field(default=(), repr=False, compare=False)

    @property
    def ok(self) -> bool:
        return True  # a pass that fails raises

    def _lines(self) -> list[str]:
        if not self.updated and not self.kept:
            return ["the model has no BatchNorm statistics, so there is nothing to update"]
        text = (
            f"updated {counted(len(self.updated), 'BatchNorm layer')} "
            f"from {counted(self.batches, 'batch', 'batches')} ({self.method})"
        )
        if self.updated:
            text += f"; means moved by up to {largest_drift(self):.3g} standard deviations"
        if self.kept:
            text += f"; left as they were: {listed(folded(self.kept))}"
        return [text]

    def _json(self) -> dict[str, Any]:
        return {
            "method": self.method,
            "batches": self.batches,
            "layers": [
                {"name": name, "mean_drift": drift.mean, "variance_drift": drift.variance}
                for name, drift in self.updated.items()
            ],
            "kept": list(self.kept),
        }


def largest_drift(report: BatchNormReport) -> float:
    return max((drift.mean for drift in report.updated.values()), default=0.0)


def method_of(given: str | None) -> str:
    """From the value of the option `bn_method`."""
    if given not in (None, *METHODS):
        raise bad_value("bn_method", given, " or ".join(METHODS))
    return given or METHODS[0]
