"""Comparing two models: their outputs first, and then the way there."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from ckpttool._base.errors import CheckpointError
from ckpttool._base.notes import Note
from ckpttool._base.options import option, phrase
from ckpttool._base.text import listed
from ckpttool._port.compare.activations import Activation, Origin, Reference, Trace
from ckpttool._port.compare.parting import Parting, parting
from ckpttool._port.compare.result import Compared, LayerGap
from ckpttool._port.outputs import (
    Outputs,
    by_order,
    coarsest,
    default_tolerance,
    has_nan,
    outputs_of,
    paired,
    partners,
)
from ckpttool._port.running import Runner
from ckpttool._port.second_input import run_on_another
from ckpttool._torch.recording import bare_name
from ckpttool._torch.restoring import is_plain

_NARROW = (torch.bfloat16, torch.float16)


def recorded(runner: Runner, batch: Any, recorder: Reference | Trace) -> Outputs:
    """Run the model under the recorder."""
    watcher = recorder.tracing() if isinstance(recorder, Trace) else recorder.watching()
    outputs = outputs_of(runner.run(batch, [watcher]))
    check_outputs(runner, outputs)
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
    cast_to: Iterable[str] = (),
) -> Compared:
    """`second` is another input, if there is one. `cast_to` names dtypes of one file only."""
    are_twins = _layer_names(a.model) == _layer_names(b.model)
    reference = Reference(b.model, are_twins=are_twins)
    theirs = recorded(b, batch, reference)
    trace = Trace(a.model, reference)
    ours = recorded(a, batch, trace)
    pairs = paired(ours, theirs)
    given = (t.dtype for t in (*ours.values(), *theirs.values()))
    stored = (dtype for dtype in _NARROW if bare_name(dtype) in cast_to)
    dtype = coarsest([*a.dtypes, *b.dtypes, *given, *stored])
    limit = default_tolerance(dtype) if tolerance is None else tolerance
    found = Compared(
        a=a.name,
        b=b.name,
        verdict="same" if pairs.relative <= limit else "differs",
        max_abs=pairs.max_abs,
        relative=pairs.relative,
        tolerance=limit,
        outputs=pairs.gaps,
    )
    notes = pairing_notes(a, b, ours, theirs)
    for runner, outputs, recorder in ((a, ours, trace), (b, theirs, reference)):
        if has_nan(outputs):
            return _spoiled(found, runner, recorder.activations, is_a=runner is a)
    if found.verdict == "same":
        other = run_on_another(a, batch, second)
        compared = {gap.a: ours[gap.a] for gap in pairs.gaps}
        notes += input_notes(compared, other and other[1], limit)
        if any(note.level == "error" for note in notes):
            return dataclasses.replace(found, verdict="inconclusive", notes=notes)
    else:
        dtype = coarsest([dtype, *(_rounded_to(runner.model) for runner in (a, b))])
    ends = {n: gap.relative for gap in pairs.gaps for n in trace.behind(ours[gap.a])}
    where = parting(
        trace.activations,
        reference.activations,
        {number: min(gap, 1.0) for number, gap in ends.items()},
        rounding=rounding_of(dtype),
        tolerance=limit,
        are_twins=are_twins,
    )
    if found.verdict == "same":
        if where.growth == "sudden" and dtype in _NARROW:
            message = (
                f"the gap jumps at {where.layers[where.first or 0].place}, which rounding seldom "
                "does, though the outputs stay within the tolerance"
            )
            notes.append(Note("weak-evidence", message, "compare the two in float32 to be sure"))
        return dataclasses.replace(found, layers=where.layers, notes=notes)
    if where.first is None:  # the model has no layers to look at
        last = LayerGap("", False, pairs.relative)
        where = Parting([*where.layers, last], len(where.layers), "sudden")
    notes.insert(0, _parting_note(where, dtype, pairs.relative))
    return dataclasses.replace(found, **where._asdict(), notes=notes)


def rounding_of(dtype: torch.dtype) -> float:
    """The gap that one layer's rounding may leave. Long sums in float32 lose a few bits more."""
    return max(torch.finfo(dtype).eps / 2, 1e-6)


def check_outputs(runner: Runner, outputs: Outputs) -> None:
    if not any(tensor.numel() for tensor in outputs.values()):
        raise CheckpointError(
            f"{runner.name} returns no tensor with values, so there is nothing to compare",
            code="no-outputs",
            hint=phrase("{forward} can pick the tensors out of its result"),
        )


def pairing_notes(a: Runner, b: Runner, ours: Outputs, theirs: Outputs) -> list[Note]:
    """Doubts about which output is which."""
    pairs, hint, notes = partners(ours, theirs), phrase("{forward} can choose the outputs"), []
    for runner, outputs, used in ((a, ours, pairs), (b, theirs, pairs.values())):
        if names := [name for name in outputs if name not in used]:
            message = f"only {runner.name} returns these outputs, which were not compared"
            notes.append(Note("unpaired-outputs", f"{message}: {listed(names)}", hint))
    if doubted := [" with ".join(pair) for pair in by_order(ours, theirs)]:
        message = f"outputs of one shape were paired by their order: {listed(doubted)}"
        notes.append(Note("outputs-by-order", message, hint))
    return notes


def input_notes(first: Outputs, second: Outputs | None, tolerance: float) -> list[Note]:
    """Outputs that agree prove little, or nothing, unless another input changes them."""
    if second is None:
        message = "no second input could be made to show that the outputs depend on the input"
        return [Note("weak-evidence", message)]
    change = paired({name: second[name] for name in first if name in second}, first).relative
    if change <= 2 * torch.finfo(torch.float32).eps:
        message = "the outputs are the same for another input, so their agreeing proves nothing"
        hint = "look for a layer that is all zeros or dead, or give input like the training data"
        return [Note("constant-outputs", message, hint)]
    if change <= tolerance:
        message = (
            f"another input changes the outputs by only {change:.2g}, which is within the "
            "tolerance, so a wrong early layer might not show"
        )
        return [Note("weak-evidence", message, "give input like the training data")]
    return []


def _spoiled(
    found: Compared, runner: Runner, activations: Sequence[Activation], *, is_a: bool
) -> Compared:
    bad = (one for one in activations if not one.is_finite)
    first = next((LayerGap(one.layer, one.is_input, math.nan) for one in bad), None)
    start = f", first seen at {first.place}" if first else ""
    message = f"the outputs of {runner.name} hold NaN or infinity{start}"
    hint = "look at the weights there, and at the range of the input"
    found = dataclasses.replace(found, layers=[first], first=0) if first and is_a else found
    notes = [Note("nan-outputs", message, hint)]
    return dataclasses.replace(found, verdict="inconclusive", notes=notes)


def _parting_note(where: Parting, dtype: torch.dtype, relative: float) -> Note:
    place = where.layers[where.first or 0].place
    if where.growth == "sudden":
        hint = "look there for other weights or another setting, and at the code just before it"
        return Note("sudden-gap", f"they part at {place}, in one step", hint)
    message = f"the gap grows slowly, with no step, and passes the tolerance at {place}"
    if relative > max(2 * default_tolerance(dtype), 0.02):
        hint = "that is more than rounding explains: many layers differ a little, as between epochs"
        if dtype in _NARROW:
            hint = "that is more than rounding usually gives, and 16 bits hide steps; use float32"
        return Note("gradual-gap", message, hint)
    hint = phrase(
        "rounding to {} looks like this, and so do small changes to every weight; {} accepts it",
        bare_name(dtype),
        accepting(relative),
    )
    return Note("gradual-gap", message, hint)


def accepting(relative: float) -> str:
    """The option that lets a gap of this size pass, with room for another input."""
    return option("tolerance", f"{2 * relative:.1g}")


def _layer_names(model: nn.Module) -> list[str]:
    return [name for name, _ in model.named_modules()]


def _rounded_to(model: nn.Module) -> torch.dtype:
    """The narrowest dtype that holds the largest weight exactly, as after a cast and back."""
    weights = (p for p in model.parameters() if is_plain(p) and p.dtype == torch.float32)
    largest = max(weights, key=torch.numel, default=torch.zeros(0))
    values = largest.detach().flatten()[:256].cpu()
    exact = (dtype for dtype in _NARROW if torch.equal(values.to(dtype).float(), values))
    return next(exact, torch.float32) if len(values.unique()) > 8 else torch.float64
