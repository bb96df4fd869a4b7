"""The `average` command: weight averaging after the fact."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from ckpttool._base.errors import CheckpointError, bad_argument, restated
from ckpttool._base.notes import Note, refuse_unless_allowed
from ckpttool._base.options import phrase, words
from ckpttool._base.progress import Progress
from ckpttool._base.text import counted, listed, shell_line
from ckpttool._conventions import norms
from ckpttool._diff import compare, structure
from ckpttool._diff.configs import config_notes
from ckpttool._diff.result import MismatchError, public
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.output import Destination, Output, check_destination
from ckpttool._ops.pipeline import admit, check_rules, open_source, plan_for
from ckpttool._ops.writing import write
from ckpttool._weights import averaging
from ckpttool._weights.doubts import vectors_found
from ckpttool._weights.plan import TOP, Plan
from ckpttool._weights.rules import KeyRules
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.averaged import Average


@dataclass(frozen=True, slots=True, kw_only=True)
class Averaged:
    output: Output
    weights: Sequence[float]  # each input's share; they sum to 1
    averaged: int  # keys
    copied: Sequence[str]  # keys that have no mean
    copied_from: str  # the last input that has a share
    has_batchnorm: bool
    notes: Sequence[Note]


def average(
    paths: Sequence[str],
    destination: Destination,
    rules: KeyRules,
    weights: Sequence[float] | None,
    progress: Progress,
) -> Averaged:
    """Bring each file to bare keys, check that they match, and write their weighted mean."""
    shares = _checked_weights(weights, len(paths))
    with ExitStack() as stack:
        inputs = [stack.enter_context(open_source(path, rules)) for path in paths]
        check_destination(destination, inputs)
        plans = [_plan(checkpoint, rules) for checkpoint in inputs]
        check_rules(rules, plans)
        for path, plan in zip(paths, plans, strict=True):
            admit(plan, path, rules)
            _refuse_mismatch((plan, plans[0]), (path, paths[0]))
        # An input whose share is 0 is left out, or its infinities would become NaN.
        used = [at for at, share in enumerate(shares) if share]
        states, names = [plans[at].weights for at in used], [paths[at] for at in used]
        spoiled: dict[str, list[Note]] = {}

        def on_not_finite(key: str) -> None:
            """Stops the writing, whose own reading finds out, before the output is in place."""
            if key not in spoiled:
                spoiled[key] = averaging.not_finite_notes(states, names, key)
            refuse_unless_allowed(spoiled[key], rules.allow)

        mean = _mean(states, names, [shares[at] for at in used], on_not_finite)
        for other, path in zip(inputs[1:], paths[1:], strict=True):  # the first one's is written
            mean = mean.noting(*config_notes(other, inputs[0], (path, paths[0])))
        output, format_notes = write(mean, destination, inputs, progress)
    entries = mean.weights.entries
    means = {key for edit in mean.edits for key in edit.destinations}
    notes = [*mean.notes, *[note for key in entries for note in spoiled.get(key, ())][:3]]
    return Averaged(
        output=output,
        weights=[share / sum(shares) for share in shares],
        averaged=len(means),
        copied=[key for key in entries if key not in means],
        copied_from=names[-1],
        has_batchnorm=any(key.endswith(norms.MEAN) for key in entries),
        notes=_input_notes(paths, plans) + notes + format_notes,
    )


def _mean(
    states: Sequence[StateDict],
    names: Sequence[str],
    shares: Sequence[float],
    on_not_finite: Callable[[str], None],
) -> Plan:
    """The plan that averages the states, with notes on what would make the mean a poor model."""
    averaging.refuse_factors(states, names)
    averaging.refuse_packed_weights(states)
    masks, vectors = averaging.differing_masks(states), averaging.vectors_to_find(states)
    step = Average(states[1:], shares, set(masks), list(vectors.values()), on_not_finite)
    notes = averaging.mask_notes(masks) + averaging.unrelated_notes(states, names)
    notes += [vectors_found(vectors)] if vectors else []
    return Plan.of(states[0], TOP).then([step]).noting(*notes)


def _checked_weights(weights: Sequence[float] | None, count: int) -> list[float]:
    if count < 2:
        hint = "name each file, as in run/epoch*.pth; `ckpttool convert` takes a single one"
        raise bad_argument("averaging needs at least two inputs", hint)
    if weights is None:
        return [1.0] * count
    if len(weights) != count:
        message = phrase("{weights} has {} for {} inputs", counted(len(weights), "number"), count)
        raise bad_argument(message, "give one number for each input")
    if not all(weight >= 0 for weight in weights) or not 0 < sum(weights) < math.inf:
        raise bad_argument(phrase("{weights} must be finite, not negative, and not all zero"))
    # Scaling by a power of two changes no digit, and keeps the products in range.
    return [math.ldexp(weight, 1 - math.frexp(max(weights))[1]) for weight in weights]


def _plan(checkpoint: Checkpoint, rules: KeyRules) -> Plan:
    try:
        return plan_for(checkpoint, rules)
    except CheckpointError as error:
        if error.code != "no-such-path":
            raise
        hint = phrase(
            "{select} applies to every input; where they differ, `ckpttool fix` each one first"
        )
        raise restated(error, hint=hint) from None


def _refuse_mismatch(plans: tuple[Plan, Plan], names: tuple[str, str]) -> None:
    if not structure.changes_between(*(plan.weights.entries for plan in plans), loading=True):
        return
    found = compare.compare_plans(plans, names, None)
    hint = "inputs need the same keys, shapes and dtypes"
    if any(change.kind == "dtype" for change in found.changes):
        hint += "; `ckpttool convert --dtype` casts one"
    renames = words(o for cause in found.causes for o in cause.options if o.name == "rename")
    if renames:  # here a rename would apply to every input, and move the other side's keys too
        hint = f"rename one input first: {shell_line(['ckpttool', 'fix', names[0], *renames])}"
    causes = [
        dataclasses.replace(cause, remedy=(), steps=(), options=() if renames else cause.options)
        for cause in found.causes
    ]
    diff = public(dataclasses.replace(found, ok=False, causes=causes))
    raise MismatchError(f"{names[0]} does not match {names[1]}", diff=diff, hint=hint)


def _input_notes(paths: Sequence[str], plans: Sequence[Plan]) -> list[Note]:
    """Each note once, with the inputs that it is about."""
    about: dict[Note, list[str]] = {}
    for path, plan in zip(paths, plans, strict=True):
        for note in plan.notes:
            # The result needs update_bn in any case, and has new vectors.
            if note.code not in ("bn-unknown", "spectral-norm-stale"):
                about.setdefault(note, []).append(path)
    return [note.about(listed(who, 2)) for note, who in about.items()]
