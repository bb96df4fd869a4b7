"""A port from start to end: search, write the recipe, and prove it with the real weights."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from ckpttool._base.errors import bad_argument
from ckpttool._base.hints import phrase
from ckpttool._base.keys import folded, leaf
from ckpttool._base.notes import Note
from ckpttool._base.progress import Progress
from ckpttool._base.text import listed
from ckpttool._compare.comparing import check_outputs
from ckpttool._conventions.norms import COUNTER
from ckpttool._port.attempts import found_and_proven
from ckpttool._port.coincidences import Coincidences
from ckpttool._port.finding import Case, Mapped, Pair
from ckpttool._port.recipe.composing import Composed
from ckpttool._port.result import NotPorted, Ported
from ckpttool._port.search.stand_ins import Weights
from ckpttool._run.inputs.batches import is_recurrent
from ckpttool._run.passes.restoring import recurrence_in_steps
from ckpttool._run.passes.runner import Runner, prepared
from ckpttool._run.verdict.judging import Side
from ckpttool._run.verdict.outputs import has_nan, outputs_of
from ckpttool._torch.loading import load_state
from ckpttool._torch.recording import overwrite, same_values


def port_models(
    old: Runner,
    new: Runner,
    batch: Any,
    *,
    tolerance: float | None,
    progress: Progress,
    second: Any = None,
    spared: Sequence[str] = (),
    must_settle: bool = False,
) -> Ported:
    """Load the old model's weights into the new one, or raise `NotPorted` and change nothing.

    New keys that match the `spared` globs may keep their values, if nothing else can be found.
    Unless it `must_settle` them, weights that the input lets swap places only get a note.
    """
    has_rnn = is_recurrent(old.model) or is_recurrent(new.model)
    with prepared(old, new), recurrence_in_steps if has_rnn else contextlib.nullcontext():
        weights = Weights(old.model, old.name), Weights(new.model, new.name)
        pair = Pair(old, new, *weights, batch, set())
        wanted = outputs_of(old.run(batch))
        check_outputs(old, wanted)
        if has_nan(wanted):
            hint = "look at its weights, and at the range of the input"
            raise NotPorted(f"the outputs of {old.name} hold NaN or infinity", hint=hint)
        own = Case(batch, Side.just_run(old, wanted))
        found = found_and_proven(pair, own, second, tolerance, spared, progress)
        mapped, values, proof, needed, is_shape_bound = found
        composed = mapped.composed
        further = Coincidences(pair, composed, values, tolerance)
        further.refuse_tables()
        further.refuse_orders()
        is_shape_bound |= further.refuse_factors()
    if is_shape_bound and composed.unproven:
        needed = "an input of the kind that the models are used on, with no axis of length 1"
    if needed and must_settle:
        keys = listed(folded(composed.unproven))
        raise NotPorted(
            f"more than one mapping fits on this input, so it cannot settle {keys}",
            hint=f"give {needed}",
            matched=len(composed.proven),
            total=len(composed.proven) + len(composed.unproven),
        )
    _refuse_to_change_the_old(pair, values)
    state = new.model.state_dict()
    state.update({pair.new_weights.spelling[key]: value for key, value in values.items()})
    load_state(new.model, state)
    doubts = [*_unproven(composed, needed), *proof.doubts, *_insist(pair, values)]
    notes = [*_remarks(pair, mapped), *proof.notes]
    if is_shape_bound:
        message = "both models also take an input of another shape, on which no mapping fits"
        notes.append(Note("this-shape-only", message, "compare them at each size that you use"))
    return Ported(
        steps=composed.steps,
        proven=composed.proven,
        unproven=composed.unproven,
        kept=composed.kept,
        left_as_built=composed.unplaced,
        padded=composed.padded,
        dropped=composed.dropped,
        judged=proof.judged,
        runs=mapped.runs,
        remarks=notes,
        doubts=doubts,
        limits=_limits(pair, mapped),
    )


def _refuse_to_change_the_old(pair: Pair, values: Mapping[str, Any]) -> None:
    old = {(t.device, t.data_ptr()) for t in pair.old_weights.real.values()}
    for key, own in pair.new_weights.real.items():
        is_shared = (own.device, own.data_ptr()) in old
        if is_shared and key in values and not same_values(own, values[key]):
            message = f"the two models share {key}, so loading it would change the old one"
            raise bad_argument(message, "give a copy.deepcopy of the new model")


def _insist(pair: Pair, values: Mapping[str, Any]) -> list[Note]:
    """Put the proven values in, where the model's own loading code has changed them."""
    own = pair.new_weights.real
    changed = [k for k in own if k in values and not same_values(own[k], values[k])]
    for key in changed:
        overwrite(own[key], values[key])
    message = (
        f"the loading code of {pair.new.name} changes {listed(folded(changed))}, so a file with "
        "the ported weights will not load as they were proven"
    )
    return [Note("loaded-by-code", message)] * bool(changed)


def _names(keys: Sequence[str]) -> str:
    return listed(folded(keys), 6)


def _limits(pair: Pair, mapped: Mapped) -> list[Note]:
    notes, composed = [], mapped.composed
    if mapped.baked_in:
        message = f"the mapping rests on the present values of {_names(mapped.baked_in)}"
        notes.append(Note("these-weights-only", message, "port each fine-tune by itself"))
    if not mapped.is_general:
        message = "the mapping was found with these very weights, and not with random ones"
        notes.append(Note("these-weights-only", message, "compare the outputs of each fine-tune"))
    if composed.misreads_saved:
        message = (
            f"save_pretrained changes the values of {pair.old.name} in a way that no step can "
            "undo, so the recipe is only for its state_dict()"
        )
        notes.append(Note("these-weights-only", message))
    return notes


def _unproven(composed: Composed, needed: str | None) -> list[Note]:
    keys = _names(composed.unproven)
    message = f"this input cannot settle these, so they go by their names and neighbours: {keys}"
    hint = phrase("give a longer or less regular input, or a {forward} that reaches them")
    return [Note("unproven", message, f"give {needed}" if needed else hint)] if keys else []


def _remarks(pair: Pair, mapped: Mapped) -> list[Note]:
    notes, composed = [], mapped.composed
    if composed.unplaced:
        message = f"these keep their initial values, and need training: {_names(composed.unplaced)}"
        notes.append(Note("left-as-built", message))
    if composed.neutral_norms:
        message = (
            f"{pair.old.name} has {_names(composed.neutral_norms)} folded in, so they now only add "
            "a bias, and their statistics are not the original ones"
        )
        hint = "keep them in eval mode, also while the rest trains; else the outputs change"
        notes.append(Note("neutral-norms", message, hint))
    ends = ((composed.padded, "got rows of zeros"), (composed.cut, "lost rows"))
    if changes := [f"{_names(keys)} {words}" for keys, words in ends if keys]:
        message = f"{', and '.join(changes)}, so the models agree only on the rows that both have"
        notes.append(Note("other-rows", message))
    if kept := [key for key in composed.kept if leaf(key) != COUNTER]:
        message = f"{pair.new.name} keeps its own values of {_names(kept)}"
        notes.append(Note("own-buffers", message))
    needless = pair.old_weights.parameters.difference(mapped.baked_in)
    if dropped := [key for key in composed.dropped if key in needless]:
        message = (
            f"{pair.new.name} has no place for {_names(dropped)}, which the outputs do not need"
        )
        notes.append(Note("weights-dropped", message))
    return notes
