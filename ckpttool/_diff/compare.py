"""Comparing two sets of weights."""

from collections.abc import Mapping, Sequence
from typing import Any

from ckpttool._base.errors import bad_argument
from ckpttool._base.hints import command, phrase
from ckpttool._base.notes import Note
from ckpttool._base.options import Option
from ckpttool._base.progress import SILENT, Progress
from ckpttool._base.text import ties_text
from ckpttool._diff.causes import explain
from ckpttool._diff.changes import Cause, Change, Summaries, changes_between, would_load
from ckpttool._diff.distances import Tolerance, distances, judge_by_values
from ckpttool._diff.evidence import Evidence, RuleSpelling
from ckpttool._diff.result import Diff
from ckpttool._tensor.lazy import Hollow, LazyTensor
from ckpttool._tensor.tree import same_value
from ckpttool._weights.plan import TOP, Plan
from ckpttool._weights.state_dict import tied_groups
from ckpttool._weights.steps.keys import Unwrap


def compare_plans(
    plans: tuple[Plan, Plan],
    names: tuple[str, str],
    tolerance: Tolerance | None,
    progress: Progress = SILENT,
    *,
    ignore_dtype: bool = False,
    known: Sequence[Cause] = (),
) -> Diff:
    """Compare the weights of two plans. Values are compared only if there is a `tolerance`."""
    a, b = (plan.weights.entries for plan in plans)
    if tolerance is not None:  # a plain value that both keep among their tensors counts too
        shared = [key for key in plans[0].weights.strays if key in plans[1].weights.strays]
        a, b = ({**p.weights.entries, **{k: p.weights.strays[k] for k in shared}} for p in plans)
    changes = changes_between(a, b, loading=tolerance is None)
    sizes = {} if tolerance is None else add_value_changes(a, b, changes, tolerance, progress)
    notes = [
        note.about(name) for plan, name in zip(plans, names, strict=True) for note in plan.notes
    ]
    notes += _spelling_notes(plans, names, a.keys() == b.keys()) + _tie_notes(a, b, names)
    if ignore_dtype:
        notes += judge_by_values(a, b, changes, tolerance)
    evidence = Evidence(
        a=a, b=b, changes=changes, a_name=names[0], b_name=names[1], is_target=False,
        read_values=tolerance is not None, spelling=RuleSpelling(plans[0].as_rules_see(), {}),
        selected=plans[0].selected, are_ordered=(plans[0].is_ordered, plans[1].is_ordered),
        origin=plans[0].weights.origin,
    )  # fmt: skip
    is_as_stored = all(plan.is_as_stored for plan in plans)
    return conclude(evidence, notes=notes, sizes=sizes, is_as_stored=is_as_stored, known=known)


def conclude(
    evidence: Evidence,
    *,
    notes: Sequence[Note],
    sizes: Mapping[str, int],
    is_as_stored: bool,
    known: Sequence[Cause] = (),
) -> Diff:
    """Return the diff, with its changes in the keys' order and a cause for each.

    The `known` causes were found by the caller, and come first.
    """
    keys, changes = {**evidence.a, **evidence.b, **evidence.changes}, dict(evidence.changes)
    return Diff(
        ok=not changes if evidence.read_values else would_load(changes),
        changes=[changes[key] for key in keys if key in changes],
        notes=notes,
        a=evidence.a_name,
        b=evidence.b_name,
        keys=len(keys),
        values_compared=evidence.read_values,
        causes=explain.explain(evidence, known),
        sizes=sizes,
        is_as_stored=is_as_stored,
        is_target=evidence.is_target,
    )


def add_value_changes(
    a: Mapping[str, Any],
    b: Mapping[str, Any],
    changes: dict[str, Change],
    tolerance: Tolerance,
    progress: Progress,
) -> dict[str, int]:
    """Read the values of the keys that match, and add to `changes` those that differ.

    Returns the size of each floating tensor that was compared.
    """

    def close(ours: LazyTensor, theirs: LazyTensor) -> bool:
        alike = ours.shape == theirs.shape and ours.dtype is theirs.dtype
        exact = Tolerance() if ours.dtype.kind == "int" else tolerance  # indices have no tolerance
        return alike and not distances({"": (ours, theirs)}, exact, SILENT)

    pairs, summary = {}, Summaries()
    for key, ours in a.items():
        if key in changes and changes[key].kind != "dtype":
            continue
        theirs = b[key]
        if isinstance(ours, Hollow) or isinstance(theirs, Hollow):
            reason = (ours if isinstance(ours, Hollow) else theirs).reason
            raise bad_argument(
                f"cannot compare values: {key} is {reason}", phrase("pass {no_values}")
            )
        if isinstance(ours, LazyTensor):
            pairs[key] = ours, theirs
        elif key not in changes and not same_value(ours, theirs, close):
            changes[key] = Change(key=key, kind="value", a=summary(ours), b=summary(theirs))
    progress.start("comparing", sum(ours.nbytes for ours, _ in pairs.values()))
    for key, distance in distances(pairs, tolerance, progress).items():
        ours, theirs = pairs[key]
        changes[key] = Change(
            key=key,
            kind="dtype" if key in changes else "value",
            a=summary(ours),
            b=summary(theirs),
            max_abs=distance.max_abs,
            rel_l2=distance.rel_l2,
        )
    return {
        key: ours.numel
        for key, (ours, _) in pairs.items()
        if ours.dtype.kind in ("float", "complex")
    }


def _spelling_notes(
    plans: tuple[Plan, Plan], names: tuple[str, str], same_keys: bool
) -> list[Note]:
    wrapped = [any(isinstance(edit.step, Unwrap) for edit in plan.edits) for plan in plans]
    if wrapped[0] == wrapped[1] or not same_keys:
        return []
    first, second = names if wrapped[0] else names[::-1]
    message = f"{first} is wrapped, which is why only {second} loads into the plain model as it is"
    plan = plans[wrapped.index(True)]
    file = [path] if plan.weights.origin and (path := plan.weights.origin.beside.named) else []
    choice = [Option("select", (plan.selected,))] * (bool(file) and plan.selected != TOP)
    hint = phrase("`{}` unwraps it", command("fix", *file, options=choice))
    return [Note("one-wrapped", message, hint)]


def _tie_notes(a: Mapping[str, Any], b: Mapping[str, Any], names: tuple[str, str]) -> list[Note]:
    shared = (
        [[key for key in group if key in a and key in b] for group in tied_groups(side)]
        for side in (a, b)
    )
    groups = [{tuple(sorted(group)) for group in side if len(group) > 1} for side in shared]
    return [
        Note("ties-differ", f"tied only in {name}: {ties_text(sorted(only))}")
        for name, only in zip(names, (groups[0] - groups[1], groups[1] - groups[0]), strict=True)
        if only
    ]
