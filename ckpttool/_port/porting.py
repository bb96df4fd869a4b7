"""A port from start to end: search, write the recipe, and prove it with the real weights."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckpttool._base.errors import CheckpointError
from ckpttool._base.globs import GlobSet, globs_for
from ckpttool._base.keys import folded
from ckpttool._base.notes import Note
from ckpttool._base.options import Option, either, on_command_line, phrase, spelt
from ckpttool._base.progress import Progress
from ckpttool._base.text import counted, listed
from ckpttool._port.compare.comparing import (
    accepting,
    check_outputs,
    compare_models,
    input_notes,
    unpaired_notes,
)
from ckpttool._port.outputs import (
    Outputs,
    coarsest,
    default_tolerance,
    has_nan,
    outputs_of,
    paired,
)
from ckpttool._port.recipe.composing import Composed, compose
from ckpttool._port.result import NotPorted, Ported
from ckpttool._port.running import Runner, prepared
from ckpttool._port.search.diagnosis import first_unexplained
from ckpttool._port.search.searching import Found, search
from ckpttool._port.search.stand_ins import Noise, Weights, real_values
from ckpttool._port.search.survey import Survey
from ckpttool._port.second_input import run_on_another
from ckpttool._torch.loading import load_state
from ckpttool._torch.materializing import state_dict_of
from ckpttool._torch.usercode.specs import is_out_of_memory
from ckpttool._weights.leftovers import reparametrized
from ckpttool._weights.recipes.replay import Replay
from ckpttool._weights.rules import Recipe
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.transforms.base import Unsuited

_PATIENCE, _PATIENCE_WITH_REAL = 500, 100  # runs, at one place


class Pair(NamedTuple):
    """The two models, and the input."""

    old: Runner
    new: Runner
    old_weights: Weights
    new_weights: Weights
    batch: Any


def port_models(
    old: Runner,
    new: Runner,
    batch: Any,
    *,
    tolerance: float | None,
    progress: Progress,
    second: Any = None,
    spared: Sequence[str] = (),
) -> Ported:
    """Load the old model's weights into the new one, or raise `NotPorted` and change nothing.

    New keys that match the `spared` globs may keep their values, if nothing else can be found.
    """
    with prepared(old, new):
        pair = Pair(old, new, Weights(old.model, old.name), Weights(new.model, new.name), batch)
        wanted = outputs_of(old.run(batch))
        check_outputs(old, wanted)
        if has_nan(wanted):
            hint = "look at its weights, and at the range of the input"
            raise NotPorted(f"the outputs of {old.name} hold NaN or infinity", hint=hint)
        other = run_on_another(old, batch, second)
        mapped = _mapping(pair, progress, is_lively=not _is_constant(wanted, other))
        composed = mapped.composed
        _refuse_unplaced(pair, composed, spared)
        progress.start("proving", None, "pass")
        values = _values(pair, composed.steps)
        proof = _prove(pair, composed, values, wanted, other, tolerance, mapped.is_sensitive)
    state = new.model.state_dict()
    state.update({pair.new_weights.spelling[key]: value for key, value in values.items()})
    load_state(new.model, state)
    notes = [*_notes(pair, composed, mapped.is_general), *proof.notes]
    return Ported(
        steps=composed.steps,
        proven=composed.proven,
        unproven=composed.unproven,
        kept=composed.kept,
        left_as_built=composed.unplaced,
        dropped=composed.dropped,
        max_abs=proof.max_abs,
        relative=proof.relative,
        tolerance=proof.tolerance,
        runs=mapped.runs,
        notes=notes,
    )


class _Mapped(NamedTuple):
    composed: Composed
    runs: int
    is_general: bool  # it was found with random weights, so it holds for any
    is_sensitive: bool  # with those, the outputs depend on the input


def _mapping(pair: Pair, progress: Progress, *, is_lively: bool) -> _Mapped:
    """Search with random weights. Some models work only with their own, so those come next."""
    noise = Noise([pair.old_weights, pair.new_weights])
    own = noise.values(pair.new_weights)
    try:
        new = Survey(pair.new, pair.new_weights, own, pair.batch)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        new = Survey(pair.new, pair.new_weights, real_values(pair.new_weights), pair.batch)
    check_outputs(pair.new, new.outputs)
    failed: list[tuple[Survey, Found]] = []
    for is_random in (True, False):
        values = noise.values(pair.old_weights) if is_random else real_values(pair.old_weights)
        try:
            old = Survey(pair.old, pair.old_weights, values, pair.batch)
        except Exception as error:
            if is_out_of_memory(error) or not is_random:
                raise
            continue
        if is_random and has_nan(old.outputs):
            continue
        patience = _PATIENCE_WITH_REAL if failed else _PATIENCE
        found = search(old, new, pair.batch, patience, progress)
        if found.trial.stuck is None:
            runs = found.runs + sum(one.runs for _, one in failed)
            is_sensitive = is_random and not is_lively and _depends_on_input(old, pair.batch)
            return _Mapped(_composed(pair, found), runs, is_random, is_sensitive)
        failed.append((old, found))
    old, found = max(failed, key=lambda one: len(one[1].trial.matched))
    raise _stuck(pair, old, new, found)


def _depends_on_input(old: Survey, batch: Any) -> bool:
    with old.weights.replaced(old.values, widened=True):
        return not _is_constant(old.outputs, run_on_another(old.runner, batch))


def _is_constant(outputs: Outputs, other: tuple[Any, Outputs] | None) -> bool:
    """Whether the first output is the same for the other input."""
    first = dict([next(iter(outputs.items()))])
    return any(note.level == "error" for note in input_notes(first, other and other[1], 0.0))


def _composed(pair: Pair, found: Found) -> Composed:
    placed = found.trial.placed
    copies = {key: placed.copies[key] for key in found.trial.matched if key in placed.copies}
    own = placed.own.intersection(found.trial.matched)
    try:
        return compose(copies, own, pair.old_weights, pair.new_weights)
    except Unsuited as error:
        raise NotPorted(f"a mapping exists, but no recipe can say it: {error}") from None


def _stuck(pair: Pair, old: Survey, new: Survey, found: Found) -> NotPorted:
    layer, matched = first_unexplained(old, new, pair.batch, found), found.trial.matched
    total = len(new.reached | {*matched})
    message = (
        f"no mapping makes {pair.new.name} compute what {pair.old.name} does: nothing explains "
        f"{layer.place}; {len(matched):,} of {counted(total, 'weight')} had matched"
    )
    if not found.is_exhausted:
        message += f", and the search gave up after {counted(found.runs, 'run')}"
    hint = (
        "compare the two models' code there: the activation, the number of heads, padding, the "
        "kind of norm, and the sizes that they are built with"
    )
    folds = [bool(reparametrized(w.state.entries)) for w in (pair.old_weights, pair.new_weights)]
    if folds[0] != folds[1]:
        hint = "one model has weight norm, spectral norm or pruning; build both with it or without"
    return NotPorted(message, hint=hint, layer=layer.layer, matched=len(matched), total=total)


def _refuse_unplaced(pair: Pair, composed: Composed, spared: Sequence[str]) -> None:
    is_spared = GlobSet(spared)
    if not (keys := [key for key in composed.unplaced if not is_spared(key)]):
        return
    left = f"; {pair.old.name} has left {listed(folded(composed.dropped))}" * bool(composed.dropped)
    globs = globs_for(keys, pair.new_weights.state.entries)
    flags = on_command_line(spelt([Option("exclude", (glob,)) for glob in globs]))
    advice = "build the two with the same parts, or give an input that reaches them"
    raise NotPorted(
        f"these weights of {pair.new.name} cannot be placed: {listed(folded(keys))}{left}",
        hint=either(advice, f"{advice}; to leave them at their initial values, add {flags}"),
        layer=keys[0].rpartition(".")[0],
        matched=len(composed.proven),
        total=len(composed.proven) + len(keys),
    )


def _values(pair: Pair, steps: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """What the recipe makes of the old weights. A tensor that is only renamed is not copied."""
    old, new = pair.old_weights, pair.new_weights
    replay = Replay(Recipe("the recipe", steps))
    replay.refuse(old.state)
    entries = replay.apply(old.state).state.entries
    known = {id(old.state.entries[key]): old.real[key] for key in old.parameters}
    made = StateDict(entries={k: v for k, v in entries.items() if id(v) not in known})
    values = {key: known.get(id(value)) for key, value in entries.items()} | state_dict_of(made)
    for key in new.real.keys() & values.keys():
        values[key] = _like(new.real[key], values[key])
    return values


def _like(own: Tensor, value: Tensor) -> Tensor:
    """With the strides of the new model's own tensor, on which its `view` calls may rely."""
    value = value.to(own.device, own.dtype)
    return value if value.stride() == own.stride() else torch.empty_like(own).copy_(value)


class _Proof(NamedTuple):
    max_abs: float
    relative: float
    tolerance: float
    notes: list[Note]


def _prove(
    pair: Pair,
    composed: Composed,
    values: Mapping[str, Any],
    wanted: Outputs,
    other: tuple[Any, Outputs] | None,
    tolerance: float | None,
    is_sensitive: bool,
) -> _Proof:
    """Run the new model as it is, with the recipe's weights, on the input and on another."""
    gaps = []
    with pair.new_weights.replaced(values):
        for batch, outputs in ((pair.batch, wanted), *([other] if other else [])):
            got = outputs_of(pair.new.run(batch))
            given = (tensor.dtype for tensor in (*got.values(), *outputs.values()))
            dtype = coarsest([*pair.old.dtypes, *pair.new.dtypes, *given])
            limit = default_tolerance(dtype) if tolerance is None else tolerance
            gaps.append(paired(got, outputs))
            if not gaps[-1].relative <= limit:
                raise _apart(pair, composed, batch, limit)
    compared = {gap.b: wanted[gap.b] for gap in gaps[0].gaps}
    notes = input_notes(compared, other and other[1], limit)
    if notes and notes[0].level == "error":
        if not is_sensitive:
            raise NotPorted(notes[0].message, hint=notes[0].hint)
        message = (
            "these weights give the same outputs for any input; random ones proved the mapping"
        )
        notes = [Note("weak-evidence", message)]
    notes += unpaired_notes(pair.new, gaps[0].only_a) + unpaired_notes(pair.old, gaps[0].only_b)
    return _Proof(max(g.max_abs for g in gaps), max(g.relative for g in gaps), limit, notes)


def _apart(pair: Pair, composed: Composed, batch: Any, limit: float) -> CheckpointError:
    found = compare_models(pair.new, pair.old, batch, tolerance=limit)
    where = "" if found.first is None else f", from {found.layers[found.first].place} on"
    count = len(composed.proven)
    message = (
        f"all {counted(count, 'weight')} that the input reaches were paired, but the outputs are "
        f"apart by {found.relative:.2g} (tolerance {limit:g}){where}"
    )
    hint = "look there for another activation or eps, an approximate GELU, or another constant"
    if found.relative < 0.1:
        hint = phrase("{}; if that is as meant, {} accepts it", hint, accepting(found.relative))
    return NotPorted(message, hint=hint, layer=found.first_layer, matched=count, total=count)


def _notes(pair: Pair, composed: Composed, is_general: bool) -> list[Note]:
    def names(keys: Sequence[str]) -> str:
        return listed(folded(keys), 6)

    notes = []
    if not is_general:
        message = "the mapping was found with these very weights, and not with random ones"
        notes.append(Note("these-weights-only", message, "compare the outputs of each fine-tune"))
    if unproven := composed.unproven:
        message = f"the outputs do not depend on these, so names paired them: {names(unproven)}"
        hint = phrase("an input or a {forward} that reaches them would prove them")
        notes.append(Note("unproven", message, hint))
    if composed.unplaced:
        message = f"these keep their initial values, and need training: {names(composed.unplaced)}"
        notes.append(Note("left-as-built", message))
    if composed.kept:
        message = f"{pair.new.name} keeps its own values of {names(composed.kept)}"
        notes.append(Note("own-buffers", message))
    if dropped := [key for key in composed.dropped if key in pair.old_weights.parameters]:
        message = (
            f"{pair.new.name} has no place for {names(dropped)}, which the outputs do not need"
        )
        notes.append(Note("weights-dropped", message))
    return notes
