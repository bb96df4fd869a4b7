"""A port from start to end: search, write the recipe, and prove it with the real weights."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from ckpttool._base.errors import bad_argument
from ckpttool._base.globs import GlobSet, globs_for
from ckpttool._base.keys import folded
from ckpttool._base.notes import Note
from ckpttool._base.options import Option, either, on_command_line, phrase, spelt
from ckpttool._base.progress import Progress
from ckpttool._base.text import listed
from ckpttool._compare.comparing import (
    check_outputs,
)
from ckpttool._port.finding import Case, Mapped, Pair, find_mapping
from ckpttool._port.proof import Proof, prove, values_from
from ckpttool._port.recipe.composing import Composed
from ckpttool._port.result import NotPorted, Ported
from ckpttool._port.search.stand_ins import Weights
from ckpttool._port.settling import reshaped, what_is_needed
from ckpttool._run.inputs.another import on_other_inputs
from ckpttool._run.inputs.batches import HOST, copied, is_recurrent, needed_by
from ckpttool._run.passes.failures import may_fail
from ckpttool._run.passes.runner import Runner, prepared
from ckpttool._run.passes.settings import recurrence_in_steps
from ckpttool._run.verdict.judging import Side
from ckpttool._run.verdict.outputs import (
    has_nan,
    outputs_of,
)
from ckpttool._torch.loading import load_state
from ckpttool._torch.values import overwrite, same_values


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
        pair = Pair(old, new, Weights(old.model, old.name), Weights(new.model, new.name), batch)
        wanted = outputs_of(old.run(batch))
        check_outputs(old, wanted)
        if has_nan(wanted):
            hint = "look at its weights, and at the range of the input"
            raise NotPorted(f"the outputs of {old.name} hold NaN or infinity", hint=hint)
        cases = [Case(batch, Side.just_run(old, wanted)), *_another(old, batch, second)]
        mapped, values, proof, needed = _found_and_proven(pair, cases, tolerance, spared, progress)
    composed = mapped.composed
    if needed and must_settle:
        keys = listed(folded([k for k in composed.unproven if k in mapped.swappable | mapped.idle]))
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
    notes = [
        *_notes(pair, composed, mapped.is_general, needed),
        *proof.notes,
        *_insist(pair, values),
    ]
    return Ported(
        steps=composed.steps,
        proven=composed.proven,
        unproven=composed.unproven,
        kept=composed.kept,
        left_as_built=composed.unplaced,
        dropped=composed.dropped,
        judged=proof.judged,
        runs=mapped.runs,
        notes=notes,
    )


def _another(old: Runner, batch: Any, given: Any = None) -> list[Case]:
    found = itertools.islice(on_other_inputs(old, batch, given), 1)
    return [Case(other, Side.just_run(old, outputs)) for other, outputs in found]


def _found_and_proven(
    pair: Pair,
    cases: Sequence[Case],
    tolerance: float | None,
    spared: Sequence[str],
    progress: Progress,
) -> tuple[Mapped, dict[str, Any], Proof, str | None]:
    """Search on the second input, which is never all ones, say; and then on the user's own.

    On a few equal tokens a wrong mapping may pass the search, and fail the proof. The last of
    the results is the input that would be needed to settle the mapping, if one is.
    """
    failures: list[NotPorted] = []
    for case in reversed(cases):
        try:
            mapped = find_mapping(pair._replace(batch=case.batch), case.wanted.outputs, progress)
        except NotPorted as error:
            raise (*failures, error)[0] from None
        mapped, more, needed = _settled(pair, mapped, case, progress)
        _refuse_unplaced(pair, mapped.composed, spared)
        progress.start("proving", None, "pass")
        values = values_from(pair, mapped.composed.steps)
        try:
            return mapped, values, prove(pair, mapped, values, [*cases, *more], tolerance), needed
        except NotPorted as error:
            if mapped.failure:  # which tells more, since real weights can hide a difference
                raise mapped.failure from None
            failures.append(error)
            if not mapped.is_exact:  # the search itself saw the difference
                break
    raise failures[0]


def _settled(
    pair: Pair, mapped: Mapped, case: Case, progress: Progress
) -> tuple[Mapped, list[Case], str | None]:
    """Search again on inputs of other shapes, while those leave fewer weights open.

    Returns the mapping, those inputs, and words on the input that is still needed. Weights that
    swap places on an input without any coincidence, as two factors do, do so on every input.
    """
    more: list[Case] = []
    while open_keys := (mapped.swappable | mapped.idle) & {*mapped.composed.unproven}:
        batch = copied(needed_by(pair.old.call, case.batch), HOST)
        needed = what_is_needed(batch, is_idle=not open_keys.isdisjoint(mapped.idle))
        for case in (one for other in reshaped(batch) for one in _another(pair.old, other)):
            again = None
            with may_fail():
                again = find_mapping(pair._replace(batch=case.batch), case.wanted.outputs, progress)
            if again and again.is_general >= mapped.is_general:
                is_plain = not what_is_needed(case.batch, is_idle=bool(again.idle))
                if is_plain or len(again.swappable | again.idle) < len(open_keys):
                    mapped = again._replace(runs=mapped.runs + again.runs)
                    more.append(case)
                    break
        else:
            return mapped, more, needed
        if is_plain:
            break
    return mapped, more, None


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


def _notes(pair: Pair, composed: Composed, is_general: bool, needed: str | None) -> list[Note]:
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
        hint = f"give {needed}" if needed else hint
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
