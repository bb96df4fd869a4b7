"""A port from start to end: search, write the recipe, and prove it with the real weights."""

from collections.abc import Mapping, Sequence
from typing import Any

from ckpttool._base.errors import bad_argument
from ckpttool._base.globs import GlobSet, globs_for
from ckpttool._base.keys import folded
from ckpttool._base.notes import Note
from ckpttool._base.options import Option, either, on_command_line, phrase, spelt
from ckpttool._base.progress import Progress
from ckpttool._base.text import listed
from ckpttool._port.compare.comparing import (
    check_outputs,
)
from ckpttool._port.finding import Mapped, Pair, find_mapping, is_constant
from ckpttool._port.outputs import (
    Outputs,
    has_nan,
    outputs_of,
)
from ckpttool._port.proof import Proof, prove, values_from
from ckpttool._port.recipe.composing import Composed
from ckpttool._port.result import NotPorted, Ported
from ckpttool._port.running import Runner, prepared
from ckpttool._port.search.stand_ins import Weights
from ckpttool._port.second_input import run_on_another
from ckpttool._torch.loading import load_state
from ckpttool._torch.restoring import overwrite, same_values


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
        mapped, values, proof = _found_and_proven(pair, wanted, other, tolerance, spared, progress)
    composed = mapped.composed
    _refuse_to_change_the_old(pair, values)
    state = new.model.state_dict()
    state.update({pair.new_weights.spelling[key]: value for key, value in values.items()})
    load_state(new.model, state)
    notes = [*_notes(pair, composed, mapped.is_general), *proof.notes, *_insist(pair, values)]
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


def _found_and_proven(
    pair: Pair,
    wanted: Outputs,
    other: tuple[Any, Outputs] | None,
    tolerance: float | None,
    spared: Sequence[str],
    progress: Progress,
) -> tuple[Mapped, dict[str, Any], Proof]:
    """Search on the second input, which is never all ones, say; and then on the user's own.

    On a few equal tokens a wrong mapping may pass the search, and fail the proof.
    """
    failures: list[NotPorted] = []
    is_lively = not is_constant(wanted, other)
    for batch in (other[0], pair.batch) if other else (pair.batch,):
        try:
            mapped = find_mapping(pair._replace(batch=batch), wanted, progress, is_lively=is_lively)
        except NotPorted as error:
            raise (*failures, error)[0] from None
        _refuse_unplaced(pair, mapped.composed, spared)
        progress.start("proving", None, "pass")
        values = values_from(pair, mapped.composed.steps)
        try:
            proof = prove(
                pair, mapped.composed, values, wanted, other, tolerance, mapped.is_sensitive
            )
            return mapped, values, proof
        except NotPorted as error:
            if mapped.failure:  # which tells more, since real weights can hide a difference
                raise mapped.failure from None
            failures.append(error)
            if not mapped.is_exact:  # the search itself saw the difference
                break
    raise failures[0]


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


def _notes(pair: Pair, composed: Composed, is_general: bool) -> list[Note]:
    def names(keys: Sequence[str]) -> str:
        return listed(folded(keys), 6)

    notes = []
    if not is_general:
        message = "the mapping was found with these very weights, and not with random ones"
        notes.append(Note("these-weights-only", message, "compare the outputs of each fine-tune"))
    if composed.misreads_saved:
        message = (
            f"save_pretrained changes the values of {pair.old.name} in a way that no step can "
            "undo, so the recipe is only for its state_dict()"
        )
        notes.append(Note("these-weights-only", message))
    if unproven := composed.unproven:
        message = (
            f"this input cannot settle these, so order and names paired them: {names(unproven)}"
        )
        hint = phrase("give a longer or less regular input, or a {forward} that reaches them")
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
