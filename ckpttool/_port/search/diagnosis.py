"""Naming the layer at which a search got stuck, which may be one without weights."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ckpttool._base.keys import parent
from ckpttool._base.text import listed, shape_text
from ckpttool._compare.activations import Origin, Reference, Trace
from ckpttool._compare.comparing import recorded
from ckpttool._compare.parting import parting
from ckpttool._compare.result import LayerGap
from ckpttool._port.search.searching import Found
from ckpttool._port.search.survey import Survey
from ckpttool._port.search.trial import Stuck, Trial
from ckpttool._run.passes.failures import may_fail
from ckpttool._run.verdict.gaps import gaps_of
from ckpttool._run.verdict.outputs import outputs_of

_ROUNDING = 1e-5  # small differences that the search let pass are not the cause


def first_unexplained(old: Survey, new: Survey, batch: Any, found: Found) -> LayerGap:
    """Run the best trial again, and compare all activations up to where it ends."""
    reference = Reference(old.runner.model, are_twins=False)
    with old.weights.replaced(old.values, widened=True):
        recorded(old.runner, batch, reference)
    trial, trace = Trial(old, new, found.pins), Trace(new.runner.model, reference)
    ends: dict[int, float] = {}
    with new.weights.replaced(new.values, widened=True), contextlib.suppress(Stuck), may_fail():
        outputs = outputs_of(new.runner.run(batch, [trial, trace.tracing()]))
        for gap in gaps_of(outputs, old.outputs):
            trace.record(outputs[gap.a], Origin())
            ends.update(dict.fromkeys(trace.behind(outputs[gap.a]), min(gap.relative, 1.0)))
    if trial.stuck_input is not None:
        trace.record(trial.stuck_input, Origin(trace.current or "", is_input=True))
        last = trace.behind(trial.stuck_input)
        ends = {number: min(trace.activations[number].gap, 1.0) for number in last}
    where = parting(
        trace.activations,
        reference.activations,
        ends,
        rounding=_ROUNDING,
        tolerance=1e-3,
        are_twins=False,
    )
    if where.first is not None:
        return where.layers[where.first]
    stuck = found.trial.stuck
    return LayerGap(trace.current or parent(stuck.key if stuck else ""), False, 1.0)


def clues(old: Survey, new: Survey, trial: Trial) -> Iterator[str]:
    """What the trial raised, and the weights that had no counterpart up to where it got stuck."""
    placed = trial.placed
    if trial.error:
        yield f"the run ended with {trial.error}"
    lacking = [key for key in placed.marks if not placed.copies_for(key) and key not in placed.own]
    left = [key for key in old.reached(trial.turn) if key not in placed.taken]
    for keys, survey, words in (
        (lacking, new, "no old weight fits"),
        (left, old, "the old model has also used"),
    ):
        if keys:
            shapes = [f"{key} {shape_text(survey.values[key].shape)}" for key in keys]
            yield f"{words} {listed(shapes, 3)}"
