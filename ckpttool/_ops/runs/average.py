"""`average`: weight averaging after the fact."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ckpttool._base.errors import CheckpointError, bad_argument, restated
from ckpttool._base.hints import Words, command, phrase
from ckpttool._base.keys import folded
from ckpttool._base.notes import Note, lines_of, refuse_unless_allowed, withdrawn
from ckpttool._base.options import Option
from ckpttool._base.progress import progress_bar
from ckpttool._base.results import Result
from ckpttool._base.text import counted, listed, wrapped
from ckpttool._base.values import FilePath, bad_value, is_path, path_of, several
from ckpttool._conventions import norms
from ckpttool._diff import compare
from ckpttool._diff.changes import Wording, changes_between
from ckpttool._diff.configs import config_notes
from ckpttool._diff.result import MismatchError
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.output import Destination, Output, check_destination
from ckpttool._ops.operation import key_rules, operation
from ckpttool._ops.pipeline import Source, admit, check_rules, name_of, open_source, plan_for
from ckpttool._ops.runs.order import guard_of, last_name, sources_of
from ckpttool._ops.writing import output_json, output_line, write, write_in_place
from ckpttool._tensor.tree import same_value
from ckpttool._weights import averaging
from ckpttool._weights.doubts import update_bn_hint
from ckpttool._weights.plan import Plan
from ckpttool._weights.resuming.in_place import refuse_changed_keys
from ckpttool._weights.rules import KeyRules, Keys

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Averaged(Result):
    """What `average` wrote. ``str()`` gives the report.

    Attributes:
        output: Has the ``path`` that was written.
        weights: Each input's share; they sum to 1.
        notes: The steps that were taken, and the doubts.
    """

    inputs: Sequence[str]
    output: Output
    weights: Sequence[float]
    averaged: int  # keys
    copied: Sequence[str]  # keys that have no mean
    copied_from: str  # the last input that has a share
    on_inputs: Sequence[Note]
    next_steps: Sequence[Note]

    @property
    def ok(self) -> bool:
        return True  # inputs that do not match raise

    @property
    def notes(self) -> list[Note]:
        return [*self.on_inputs, *self.next_steps]

    def _lines(self) -> list[str]:
        count = sum(map(bool, self.weights))
        summary = f"averaged {counted(self.averaged, 'tensor')} over {count} inputs"
        if self.copied:
            summary += f"; took {listed(folded(self.copied), 2)} from {self.copied_from}"
        written = output_line(self.output, self.averaged + len(self.copied))
        return [*lines_of(self.on_inputs), *wrapped(summary), written, *lines_of(self.next_steps)]

    def _json(self) -> dict[str, Any]:
        return {
            "inputs": list(self.inputs),
            "weights": list(self.weights),
            "output": output_json(self.output),
            "averaged": self.averaged,
            "copied": list(self.copied),
        }


@operation(warns=True)
def average(
    sources: FilePath | Iterable[Source],
    output: FilePath,
    *,
    weights: Iterable[float] | str | None = None,
    keep_container: bool = False,
    force: bool = False,
    progress: bool = False,
    **keys: Unpack[Keys],
) -> Averaged:
    """Write the mean of several checkpoints' weights, which may be wrapped differently.

    >>> ckpttool.average(["epoch8.pth", "epoch9.pth"], "swa.pth")

    Args:
        sources: Two or more paths, URLs, open binary files or mappings; or a run's folder.
        output: Where to write.
        weights: Each source's relative weight.
        keep_container: Write the last source again, with the mean in place of its weights.
        force: Replace the output if it exists.
        progress: Show a progress bar.
        **keys: As for `load`. They apply to every source.

    Raises:
        MismatchError: The sources have other keys, shapes or dtypes.
    """
    named = several(sources)
    rules, given = key_rules(**keys), sources_of(named)
    if keep_container:
        refuse_changed_keys(rules)
    paths = [name_of(one, f"input {number}") for number, one in enumerate(given, 1)]
    if isinstance(sources, AbstractSet) and weights is not None:
        raise bad_argument(
            phrase("{weights} needs the sources in a list, since a set has no order")
        )
    shares = _checked_weights(weights, len(paths))
    guard = guard_of([*named, *given])
    destination = Destination(path=path_of(output, "output"), force=force, guard=guard)
    with ExitStack() as stack:
        bar, pairs = stack.enter_context(progress_bar(progress)), zip(given, paths, strict=True)
        opened = (open_source(one, rules, name, nested=not keep_container) for one, name in pairs)
        inputs = list(map(stack.enter_context, opened))
        check_destination(destination, inputs)
        plans = [_plan(checkpoint, rules) for checkpoint in inputs]
        check_rules(rules, plans)
        for source, path, plan in zip(given, paths, plans, strict=True):
            admit(plan, path, rules)
            _refuse_mismatch((plan, plans[0]), (path, paths[0]), has_path=is_path(source))
        copies = _copies(paths, plans) if len(given) > len(named) and weights is None else []
        shares = [share * (path not in copies) for path, share in zip(paths, shares, strict=True)]
        # An input whose share is 0 is left out, or its infinities would become NaN.
        used = [at for at, share in enumerate(shares) if share]
        states, names = [plans[at].weights for at in used], [paths[at] for at in used]
        spoiled: dict[str, list[Note]] = {}

        def on_not_finite(key: str) -> None:
            """Stops the writing, whose own reading finds out, before the output is in place."""
            if key not in spoiled:
                spoiled[key] = averaging.not_finite_notes(states, names, key)
            refuse_unless_allowed(spoiled[key], rules.allow)

        mean = averaging.mean_of(states, names, [shares[at] for at in used], on_not_finite)
        mean = mean.noting(*averaging.unrelated_notes(states, names))
        for other, path in zip(inputs[1:], paths[1:], strict=True):  # the first one's is written
            notes = config_notes(
                other, inputs[0], (path, paths[0]), are_dequantized=rules.dequantize
            )
            mean = mean.noting(*notes)
        if keep_container:
            last = used[-1]
            written, more = write_in_place(mean, [plans[last]], destination, inputs[last], bar)
        else:
            written, more = write(mean, destination, inputs, bar)
    entries = mean.weights.entries
    means = {key for edit in mean.edits for key in edit.destinations}
    notes = [*mean.notes, *[note for key in entries for note in spoiled.get(key, ())][:3]]
    if copies:
        notes.append(Note("identical", f"left out {listed(copies)}, as a copy of another input"))
    place = [Option("select", (plans[used[-1]].selected,)), Option("keep_container")]
    hint = update_bn_hint(written.path, place * keep_container)
    stale = Note("bn-stale", "averaged weights need new BatchNorm statistics", hint)
    return Averaged(
        inputs=paths,
        output=written,
        weights=[share / sum(shares) for share in shares],
        averaged=len(means),
        copied=[key for key in entries if key not in means],
        copied_from=names[-1],
        on_inputs=_input_notes(paths, plans) + notes + more,
        next_steps=[stale] * any(key.endswith(norms.MEAN) for key in entries),
    )


def _copies(paths: Sequence[str], plans: Sequence[Plan]) -> list[str]:
    """The files of a run that repeat a numbered one, as `last.ckpt` does."""
    sets = {path: plan.weights.entries for path, plan in zip(paths, plans, strict=True)}
    numbered = [sets.pop(path) for path in paths if re.search("[0-9]", last_name(path))]
    return [path for path, own in sets.items() if any(same_value(own, one) for one in numbered)]


def _checked_weights(given: Iterable[float] | str | None, count: int) -> list[float]:
    if count < 2:
        hint = phrase("name each file, or their folder; `{convert}` takes a single one")
        raise bad_argument("averaging needs at least two inputs", hint)
    if given is None:
        return [1.0] * count
    try:
        if isinstance(given, Mapping | AbstractSet):  # which has no order, or gives its keys
            raise TypeError
        weights = list(map(float, given.split(",") if isinstance(given, str) else given))
    except (TypeError, ValueError):
        raise bad_value("weights", given, "numbers such as 1,1,2") from None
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
        hint = phrase("{select} applies to every input; where they differ, `{fix}` each one first")
        raise restated(error, hint=hint) from None


def _refuse_mismatch(plans: tuple[Plan, Plan], names: tuple[str, str], *, has_path: bool) -> None:
    if not changes_between(*(plan.weights.entries for plan in plans), loading=True):
        return
    found = compare.compare_plans(plans, names, None)
    hint: Words = "inputs need the same keys, shapes and dtypes"
    if any(change.kind == "dtype" for change in found.changes):
        hint += phrase("; `{}` casts one", command("convert", options=[Option("dtype", ("D",))]))
    renames = [o for cause in found.causes for o in cause.options if o.name == "rename"]
    if renames:  # here a rename would apply to every input, and move the other side's keys too
        line = command("fix", *names[:has_path], options=renames)
        hint = phrase("rename {} first: {}", "one input" if has_path else names[0], line)
    causes = [
        dataclasses.replace(cause, remedy=(), wording=Wording(() if renames else cause.options))
        for cause in found.causes
    ]
    diff = dataclasses.replace(found, ok=False, causes=causes)
    raise MismatchError(f"{names[0]} does not match {names[1]}", diff=diff, hint=hint)


def _input_notes(paths: Sequence[str], plans: Sequence[Plan]) -> list[Note]:
    """Return the inputs' notes, each once, naming the inputs that it is about."""
    about: dict[Note, list[str]] = {}
    for path, plan in zip(paths, plans, strict=True):
        # The result needs update_bn in any case, and has new vectors.
        for note in withdrawn(plan.notes, "bn-unknown", "spectral-norm-stale"):
            about.setdefault(note, []).append(path)
    return [note.about(listed(who, 2)) for note, who in about.items()]
