"""The metric that the user chose, ready to score one pass after another."""

import inspect
from typing import Any

from ckpttool._base.errors import bad_argument
from ckpttool._base.hints import phrase
from ckpttool._base.notes import Note
from ckpttool._run.metrics.built_in import AccuracyMeter, LossMeter
from ckpttool._run.metrics.meters import (
    NOT_A_NUMBER,
    FunctionMeter,
    Gather,
    Measured,
    ScoreMeter,
    Way,
)
from ckpttool._run.metrics.score import ACCURACY, LOSS, MetricChoice, Scale
from ckpttool._run.metrics.stateful import StatefulMeter, is_stateful
from ckpttool._run.scores import scores_in
from ckpttool._run.verdict.outputs import has_nan
from ckpttool._torch.usercode import specs


class Metric:
    """Call `begin`, `add` each batch, and `conclude`. All passes score the same labels."""

    def __init__(self, choice: MetricChoice) -> None:
        self._spec = choice.spec
        self._way: Way | None = None
        self._own: Any = None
        if self._spec:
            self._own = specs.resolve(self._spec)
            if _is_factory(self._own):
                with specs.blamed(self._spec):
                    self._own = self._own()
        name, is_lower_better = choice.name or ACCURACY, choice.is_lower_better
        is_higher_better = getattr(self._own, "higher_is_better", None) if self._spec else None
        if is_lower_better is None and not self._spec:
            is_lower_better = name == LOSS
        elif is_lower_better is None and is_higher_better is not None:
            is_lower_better = not is_higher_better
        elif is_higher_better is not None and bool(is_higher_better) == bool(is_lower_better):
            raise bad_argument(phrase("{lower_is_better} contradicts {}", name), "leave it out")
        self.has_direction = is_lower_better is not None  # else more is only assumed to be better
        self.scale = Scale(name, bool(is_lower_better), not self._spec and name == ACCURACY)
        self.has_scored = False
        self.begin()

    @property
    def notes(self) -> list[Note]:
        """Say which loss was taken."""
        if not self._way or self.scale.name != LOSS:
            return []
        reading, formula = self._way
        return [Note("loss-chosen", f"the loss is {formula}" + f", of {reading}" * bool(reading))]

    def begin(self) -> None:
        self._is_spoiled = False
        self._meter = self._new_meter(self._way)

    def _new_meter(self, way: Way | None) -> ScoreMeter:
        if self._spec:
            kind = StatefulMeter if is_stateful(self._own) else FunctionMeter
            return kind(self._own, self._spec)
        return AccuracyMeter(way) if self.scale.name == ACCURACY else LossMeter(way)

    def add(self, number: int, output: Any, batch: Any) -> None:
        self._is_spoiled = self._is_spoiled or has_nan(scores_in(output))
        if not self._is_spoiled:
            self._meter.add(number, output, batch)

    def conclude(self, gather: Gather) -> Measured:
        """The score over all workers' batches. It is NaN if an output held NaN or infinity."""
        if any(gather(self._is_spoiled)):
            return NOT_A_NUMBER
        found = self._meter.conclude(gather)
        self._way, self.has_scored = self._meter.way, True
        return found

    def on_one_batch(self, output: Any, batch: Any) -> Measured:
        self.begin()
        self.add(0, output, batch)
        return self.conclude(lambda value: [value])


def _is_factory(given: Any) -> bool:
    """Whether it is a class, or a function that needs no arguments."""
    if isinstance(given, type) or is_stateful(given):
        return isinstance(given, type)
    try:
        parameters = inspect.signature(given).parameters.values()
    except ValueError:  # one of torch's own, written in C
        return False
    return all(one.default is not one.empty for one in parameters)
