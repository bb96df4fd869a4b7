"""Which metric was asked for, and the scores that it gave. This module imports no torch."""

from typing import Any, NamedTuple

from ckpttool._base.errors import bad_argument
from ckpttool._base.hints import option, phrase
from ckpttool._base.spec import Spec
from ckpttool._base.values import need

ACCURACY, LOSS = "accuracy", "loss"


class MetricChoice(NamedTuple):
    """The metric as the user named it. With no name, it is whichever suits the labels."""

    name: str | None = None
    spec: Spec | None = None  # unless it is one of ours
    is_lower_better: bool | None = None  # None leaves that to the metric

    @classmethod
    def of(cls, metric: Any, lower_is_better: bool | None) -> "MetricChoice":
        """From the values of the options of these names."""
        need(phrase("{metric}"), metric is not None, lower_is_better=lower_is_better)
        name = metric.strip().lower() if isinstance(metric, str) else None
        if name not in (ACCURACY, LOSS):
            spec = Spec.of("metric", metric)
            return cls(spec.text.rpartition(":")[2] if spec else None, spec, lower_is_better)
        if lower_is_better is not None and bool(lower_is_better) != (name == LOSS):
            message = phrase("{lower_is_better} contradicts {}", option("metric", name))
            raise bad_argument(message, "leave it out")
        return cls(name)


class Estimate(NamedTuple):
    """A number that was measured on a sample, with its standard error where that can be told."""

    value: float
    error: float | None


class Scale(NamedTuple):
    """What a metric's numbers mean."""

    name: str
    is_lower_better: bool
    is_share: bool = False

    def merit(self, value: float) -> float:
        """Turn a score, or a difference of two, so that more is better."""
        return -value if self.is_lower_better else value

    def text(self, value: float, sign: str = "") -> str:
        return f"{value:{sign}.2%}" if self.is_share else f"{value:{sign}.4g}"

    def error_text(self, error: float | None) -> str:
        if error is None:
            return "?"
        return self.text(error) if self.is_share else f"{error:.2g}"

    def with_error(self, found: Estimate, sign: str = "") -> str:
        """`91.40% +- 1.25%`."""
        error = "" if found.error is None else f" +- {self.error_text(found.error)}"
        return self.text(found.value, sign) + error

    def fields(self) -> dict[str, Any]:
        """The metric in JSON."""
        return {"name": self.name, "lower_is_better": self.is_lower_better}


ACCURACY_SCALE = Scale(ACCURACY, is_lower_better=False, is_share=True)


class TwoScores(NamedTuple):
    """Two models' scores on the same data."""

    scale: Scale
    first: Estimate
    second: Estimate
    gain: Estimate  # of the first over the second; more is better

    @property
    def is_clear(self) -> bool:
        """Whether the two are further apart than the choice of samples explains."""
        if self.first.error is None or self.gain.error is None:
            return False
        return abs(self.gain.value) > max(self.first.error, 2 * self.gain.error)

    def gain_text(self) -> str:
        """`+1.20%, which is within the sampling error`."""
        text = self.scale.text(self.gain.value, "+")
        if self.gain.error is None:
            return f"{text}; the data has too few batches to tell the sampling error"
        return text + ", which is within the sampling error" * (not self.is_clear)

    def fields(self, first: str, second: str) -> dict[str, Any]:
        """The two in JSON, under these names."""
        return {
            "metric": self.scale.fields(),
            first: self.first.value,
            f"{first}_error": self.first.error,
            second: self.second.value,
            f"{second}_error": self.second.error,
            "gain": self.gain.value,
            "gain_error": self.gain.error,
            "clear": self.is_clear,
        }
