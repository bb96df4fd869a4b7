"""Comparing two models: their outputs first, and then the way there."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import Words, option, phrase
from ckpttool._base.notes import Note
from ckpttool._base.text import listed
from ckpttool._compare.activations import (
    UNRELATED,
    Activation,
    Origin,
    Reference,
    Summary,
    Trace,
    merged,
)
from ckpttool._compare.result import Comparison, Growth, LayerGap
from ckpttool._run.inputs.made_up import on_other_inputs
from ckpttool._run.passes.runner import Runner
from ckpttool._run.verdict.judging import Side, judge
from ckpttool._run.verdict.outputs import Outputs, by_order, has_nan, outputs_of, partners
from ckpttool._run.verdict.records import Judged
from ckpttool._run.verdict.rounding import NARROW, coarsest, stored_in
from ckpttool._torch.recording import bare_name

# From the gap at each activation to the layer at which two models diverge.
#
# Many activations have no counterpart and are harmless, such as a convolution's output where the
# other model has folded its BatchNorm in. So what counts is the gap that lasts: the smallest one on
# the way to the outputs, along the way that keeps it largest.

_STEP = 10  # times the gap before it, for a step to be sudden
_SUMMARY_NOISE = 2e-5  # from adding float32 numbers in another order


class Parting(NamedTuple):
    layers: list[LayerGap]  # the activations that lead to an output, in order
    first: int | None  # in `layers`
    growth: Growth | None


def parting(
    own: Sequence[Activation],
    others: Sequence[Activation],
    ends: Mapping[int, float],
    *,
    rounding: float,
    tolerance: float,
    are_twins: bool,
) -> Parting:
    """Find where the models diverge. `ends` has each output's gap, and `rounding` a layer's."""
    gaps = _with_summaries(own, others, rounding)
    lasting = _lasting(own, gaps, ends)

    def jump(number: int, values: Mapping[int, float]) -> float:
        return values[number] / max([rounding, *(values[p] for p in own[number].parents)])

    jumps = {number: jump(number, lasting) for number in lasting}
    if are_twins:  # each has its counterpart, so a step counts even if a residual waters it down
        raw = dict(enumerate(gaps))
        jumps.update({n: max(size, jump(n, raw)) for n, size in jumps.items() if size > 1})
    steps = [number for number in lasting if jumps[number] >= _STEP]
    large = [number for number in lasting if lasting[number] > tolerance]
    growth: Growth = "sudden" if steps else "gradual"
    if steps:
        # An early, harmless step, such as another `eps`, is not blamed for a large gap.
        least = min(tolerance, max(lasting[number] for number in steps) / _STEP)
        first = next(number for number in steps if lasting[number] >= least)
    else:
        first = next(iter(large), -1)
    layers = [LayerGap(own[n].layer, own[n].is_input, gap) for n, gap in lasting.items()]
    if first < 0:
        return Parting(layers, None, None)
    return Parting(layers, list(lasting).index(first), growth)


def _lasting(
    own: Sequence[Activation], gaps: Sequence[float], ends: Mapping[int, float]
) -> dict[int, float]:
    onward, lasting = dict(ends), {}
    for number in reversed(range(len(own))):
        if number in onward:
            # An output's own gap is exact, while a sample may miss a few wrong elements.
            gap = ends[number] if number in ends else min(gaps[number], onward[number])
            lasting[number] = gap
            for parent in own[number].parents:
                onward[parent] = max(onward.get(parent, 0.0), gap)
    return dict(reversed(lasting.items()))


def _with_summaries(
    own: Sequence[Activation], others: Sequence[Activation], rounding: float
) -> list[float]:
    """Return each activation's gap, matching those that the other model reorders or fuses too."""
    known: dict[int, list[Summary]] = {}
    for _, summary in _runs(others):
        known.setdefault(summary.numel, []).append(summary)
    loose: dict[int, float] = {}
    for numbers, summary in _runs(own):
        gap = min(map(summary.gap, known.get(summary.numel, ())), default=1.0)
        loose.update({number: min(gap, loose.get(number, gap)) for number in numbers})
    gaps: list[float] = []
    levels: list[float] = []  # the gap so far, among the activations that were recognised
    for number, one in enumerate(own):
        level = max((levels[parent] for parent in one.parents), default=0.0)
        # Unrelated activations have similar summaries too, so only a close one is believed.
        is_close = loose.get(number, 1.0) <= min(max(4 * level, rounding, _SUMMARY_NOISE), 0.02)
        gaps.append(min(loose[number], max(level, rounding)) if is_close else min(one.gap, 1.0))
        levels.append(gaps[-1] if gaps[-1] < UNRELATED else level)
    return gaps


def _runs(activations: Sequence[Activation]) -> Iterator[tuple[list[int], Summary]]:
    """Yield each summary, and that of each two or three layers in a row with the same input."""
    siblings: dict[tuple[int, ...], list[tuple[int, Summary]]] = {}
    for number, one in enumerate(activations):
        if one.summary:
            row = siblings.setdefault(tuple(one.parents), [])
            row.append((number, one.summary))
            for length in range(1, min(len(row), 3) + 1):
                numbers, summaries = zip(*row[-length:], strict=True)
                yield list(numbers), merged(summaries)


_CHOOSE = phrase("{forward} can choose the outputs")


def recorded(runner: Runner, batch: Any, recorder: Reference | Trace) -> Outputs:
    """Run the model under the recorder."""
    watcher = recorder.tracing() if isinstance(recorder, Trace) else recorder.watching()
    outputs = outputs_of(runner.run(batch, [watcher]))
    for tensor in outputs.values():  # the user's `forward` may have computed more
        recorder.record(tensor, Origin())
    return outputs


def compare_models(
    a: Runner,
    b: Runner,
    batch: Any,
    *,
    tolerance: float | None,
    second: Any = None,
    same_weights: bool = False,
) -> Comparison:
    """Run both models on `batch`, and judge them. `second` is another input, if there is one."""

    def side(runner: Runner, recorder: Reference | Trace) -> Side:
        others = on_other_inputs(runner, batch, second)
        return Side.just_run(runner, recorded(runner, batch, recorder), (one for _, one in others))

    are_twins = _layer_names(a.model) == _layer_names(b.model)
    theirs = side(b, reference := Reference(b.model, are_twins=are_twins))
    ours = side(a, trace := Trace(a.model, reference))
    for runner, own, other in ((b, theirs, ours), (a, ours, theirs)):
        if not own.outputs or not any(one.numel() for one in other.outputs.values()):
            check_outputs(runner, own.outputs)  # else one model found nothing, which differs
    judged = judge(ours, theirs, batch, tolerance=tolerance, same_weights=same_weights)
    notes = unpaired_notes(a, b, ours.outputs, theirs.outputs)
    notes += [*order_notes(ours.outputs, theirs.outputs), *judged.notes]
    found = Comparison(a=a.name, b=b.name, judged=judged, on_outputs=notes)
    for runner, own, recorder in ((a, ours, trace), (b, theirs, reference)):
        if has_nan(own.outputs):
            return _spoiled(found, runner, recorder.activations, is_a=runner is a)
    if judged.verdict == "inconclusive":
        return found
    dtype = coarsest([ours.dtype, theirs.dtype, getattr(torch, judged.rounding or "float32")])
    if judged.verdict == "differs" and not judged.rounding:
        dtype = coarsest([dtype, stored_in(a.model, b.model)])
    ends = {
        number: min(
            judged.share if judged.fault and judged.fault.output == gap.a else gap.relative, 1
        )
        for gap in judged.outputs
        for number in trace.behind(ours.outputs[gap.a])
    }
    scale = judged.share / judged.relative if 0 < judged.relative < math.inf else 1.0
    where = parting(
        trace.activations,
        reference.activations,
        ends,
        rounding=rounding_of(dtype),
        tolerance=judged.tolerance * scale or rounding_of(dtype),
        are_twins=are_twins,
    )
    if judged.verdict == "same":
        return dataclasses.replace(found, layers=where.layers)
    if where.first is None:  # the model has no layers to look at
        last = LayerGap("", False, judged.share)
        where = Parting([*where.layers, last], len(where.layers), "sudden")
    notes.insert(0, _parting_note(where, dtype, judged))
    return dataclasses.replace(found, **where._asdict(), on_outputs=notes)


def rounding_of(dtype: torch.dtype) -> float:
    """The gap that one layer's rounding may leave. Long sums in float32 lose a few bits more."""
    return max(torch.finfo(dtype).eps / 2, 1e-6)


def check_outputs(runner: Runner, outputs: Outputs) -> None:
    if not any(tensor.numel() for tensor in outputs.values()):
        raise CheckpointError(
            f"{runner.name} returns no tensor with values, so there is nothing to compare",
            code="no-outputs",
            hint=phrase(
                "{forward} can pick the tensors out of its result; a detector needs real images"
            ),
        )


def unpaired_notes(a: Runner, b: Runner, ours: Outputs, theirs: Outputs) -> list[Note]:
    """Name the outputs that only one of the models has."""
    pairs, notes = partners(ours, theirs), []
    for runner, outputs, used in ((a, ours, pairs), (b, theirs, pairs.values())):
        if names := [name for name in outputs if name not in used]:
            message = f"only {runner.name} returns these outputs, which were not compared"
            notes.append(Note("unpaired-outputs", f"{message}: {listed(names)}", _CHOOSE))
    return notes


def order_notes(ours: Outputs, theirs: Outputs) -> list[Note]:
    """Name the outputs that nothing but their order has paired."""
    doubted = [" with ".join(pair) for pair in by_order(ours, theirs)]
    message = f"outputs of one shape were paired by their order: {listed(doubted)}"
    return [Note("outputs-by-order", message, _CHOOSE)] if doubted else []


def _spoiled(
    found: Comparison, runner: Runner, activations: Sequence[Activation], *, is_a: bool
) -> Comparison:
    bad = (one for one in activations if not one.is_finite)
    first = next((LayerGap(one.layer, one.is_input, math.nan) for one in bad), None)
    start = f", first seen at {first.place}" if first else ""
    message = f"the outputs of {runner.name} hold NaN or infinity{start}"
    hint = "look at the weights there, and at the range of the input"
    found = dataclasses.replace(found, layers=[first], first=0) if first and is_a else found
    notes = [Note("nan-outputs", message, hint)]
    return unproven(found, notes)


def unproven(found: Comparison, why: Sequence[Note]) -> Comparison:
    judged = found.judged._replace(verdict="inconclusive", fault=None)
    return dataclasses.replace(found, judged=judged, on_outputs=why)


def _parting_note(where: Parting, dtype: torch.dtype, judged: Judged) -> Note:
    place = where.layers[where.first or 0].place
    if where.growth == "sudden":
        hint = "look there for other weights or another setting, and at the code just before it"
        return Note("sudden-gap", f"they diverge at {place}, in one step", hint)
    message = f"the gap grows slowly, with no step, and is too large from {place} on"
    hint = "many layers differ a little, as between epochs"
    if not judged.rounding:
        hint = f"rounding to {bare_name(dtype)} looks like this, as do small changes to all weights"
    elif dtype in NARROW:
        hint += ", or 16 bits hide a step, which float32 would show"
    is_small = judged.share < (0.02 if judged.rounding else 0.1)
    return Note("gradual-gap", message, accepting(hint, judged) if is_small else hint)


def accepting(hint: Words, judged: Judged) -> Words:
    """Add to the hint the tolerance that lets this gap pass, with room for another input.

    None is named where a large value would make it let far larger gaps pass too.
    """
    if not judged.share < 20 * judged.relative:
        return hint
    tolerance = option("tolerance", f"{2 * judged.relative:.1g}")
    return phrase("{}; if that is as meant, {} accepts it", hint, tolerance)


def _layer_names(model: nn.Module) -> list[str]:
    return [name for name, _ in model.named_modules()]
