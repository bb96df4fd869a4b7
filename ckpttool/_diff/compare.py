"""Comparing a plan with another plan, or with its target."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from ckpttool._base.errors import bad_argument
from ckpttool._base.notes import Note
from ckpttool._base.progress import SILENT, Progress
from ckpttool._base.text import listed
from ckpttool._diff import structure
from ckpttool._diff.causes import explain
from ckpttool._diff.causes.evidence import Evidence
from ckpttool._diff.changes import Cause, Change, Details, Diff, summary
from ckpttool._diff.distances import Tolerance, distances
from ckpttool._tensor.equality import same_value
from ckpttool._tensor.lazy import Hollow, LazyTensor
from ckpttool._weights.state_dict import Plan, tied_groups


def fits(plan: Plan) -> bool:
    """Whether the plan's weights would load into its target."""
    assert plan.target is not None
    changes, _, failures = structure.changes_on_loading(
        plan.weights, plan.target, rehearse_all=False
    )
    return structure.would_load(changes) and not failures


def compare_with_target(
    plan: Plan, name: str, *, tolerance: Tolerance | None = None, rehearse_all: bool = True
) -> Diff:
    """Would it load? With a `tolerance`: is it the same as the target's own weights?"""
    target, a = plan.target, plan.weights.entries
    assert target is not None
    b, notes, sizes = target.weights.entries, list(plan.notes), {}
    refusals: list[Cause] = []
    if tolerance is None:
        changes, more, refusals = structure.changes_on_loading(
            plan.weights, target, rehearse_all=rehearse_all
        )
        notes += more
    else:
        changes = structure.changes_between(a, b, loading=False)
        sizes = _add_value_changes(a, b, changes, tolerance, SILENT)
    refusals += structure.tie_conflicts(a, target)
    for key in (key for cause in refusals for key in cause.keys):
        if key not in changes or changes[key].kind == "dtype":
            changes[key] = Change(key=key, kind="value", a=summary(a[key]), b=summary(b[key]))
    evidence = Evidence(
        a=a, b=b, changes=changes, a_name=name, b_name=target.name, is_target=True,
        read_values=tolerance is not None, a_rule_keys=plan.rule_keys, b_rule_keys=target.bare_keys,
    )  # fmt: skip
    return _conclude(evidence, notes, sizes, refusals)


def compare_plans(
    plans: tuple[Plan, Plan],
    names: tuple[str, str],
    tolerance: Tolerance | None,
    progress: Progress = SILENT,
) -> Diff:
    """Values are compared if there is a `tolerance`."""
    a, b = (plan.weights.entries for plan in plans)
    if tolerance is not None:  # a plain value that both keep among their tensors counts too
        shared = [key for key in plans[0].weights.strays if key in plans[1].weights.strays]
        a, b = ({**p.weights.entries, **{k: p.weights.strays[k] for k in shared}} for p in plans)
    changes = structure.changes_between(a, b, loading=tolerance is None)
    sizes = {} if tolerance is None else _add_value_changes(a, b, changes, tolerance, progress)
    notes = [
        note.about(name) for plan, name in zip(plans, names, strict=True) for note in plan.notes
    ]
    notes += _spelling_notes(plans, names, a.keys() == b.keys()) + _tie_notes(a, b, names)
    evidence = Evidence(
        a=a, b=b, changes=changes, a_name=names[0], b_name=names[1], is_target=False,
        read_values=tolerance is not None, a_rule_keys=plans[0].rule_keys, b_rule_keys={},
    )  # fmt: skip
    return _conclude(evidence, notes, sizes, ())


def _conclude(
    evidence: Evidence,
    notes: list[Note],
    sizes: Mapping[str, int],
    known: Sequence[Cause],
) -> Diff:
    keys, changes = {**evidence.a, **evidence.b, **evidence.changes}, dict(evidence.changes)
    details = Details(
        a=evidence.a_name,
        b=evidence.b_name,
        keys=len(keys),
        values_compared=evidence.read_values,
        causes=explain.explain(evidence, known),
        sizes=sizes,
    )
    ok = not changes if evidence.read_values else structure.would_load(changes)
    ordered = [changes[key] for key in keys if key in changes]
    return Diff(ok=ok, changes=ordered, notes=notes, _details=details)


def _add_value_changes(
    a: Mapping[str, Any],
    b: Mapping[str, Any],
    changes: dict[str, Change],
    tolerance: Tolerance,
    progress: Progress,
) -> dict[str, int]:
    """Returns the size of each tensor that was compared."""

    def close(ours: LazyTensor, theirs: LazyTensor) -> bool:
        alike = ours.shape == theirs.shape and ours.dtype is theirs.dtype
        exact = Tolerance() if ours.dtype.kind == "int" else tolerance  # indices have no tolerance
        return alike and not distances({"": (ours, theirs)}, exact, SILENT)

    pairs = {}
    for key, ours in a.items():
        if key in changes and changes[key].kind != "dtype":
            continue
        theirs = b[key]
        if isinstance(ours, Hollow) or isinstance(theirs, Hollow):
            reason = (ours if isinstance(ours, Hollow) else theirs).reason
            raise bad_argument(f"cannot compare values: {key} is {reason}", "pass values=False")
        if isinstance(ours, LazyTensor):
            pairs[key] = ours, theirs
        elif key not in changes and not same_value(ours, theirs, close):
            changes[key] = Change(key=key, kind="value", a=summary(ours), b=summary(theirs))
    progress.start("comparing", sum(ours.nbytes for ours, _ in pairs.values()))
    summaries: dict[Hashable, Mapping[str, Any]] = {}  # a model has few distinct shapes

    def shared_summary(tensor: LazyTensor) -> Mapping[str, Any]:
        kind = tensor.dtype.name, tensor.shape
        return summaries.get(kind) or summaries.setdefault(kind, summary(tensor))

    for key, distance in distances(pairs, tolerance, progress).items():
        ours, theirs = pairs[key]
        changes[key] = Change(
            key=key,
            kind="dtype" if key in changes else "value",
            a=shared_summary(ours),
            b=shared_summary(theirs),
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
    wrapped = [any("unwrapped" in edit.reasons for edit in plan.edits) for plan in plans]
    if wrapped[0] == wrapped[1] or not same_keys:
        return []
    first, second = names if wrapped[0] else names[::-1]
    message = f"{first} is wrapped, which is why only {second} loads into the plain model as it is"
    return [Note("one-wrapped", message, hint="`ckpttool fix` unwraps it")]


def _tie_notes(a: Mapping[str, Any], b: Mapping[str, Any], names: tuple[str, str]) -> list[Note]:
    shared = (
        [[key for key in group if key in a and key in b] for group in tied_groups(side)]
        for side in (a, b)
    )
    groups = [{tuple(sorted(group)) for group in side if len(group) > 1} for side in shared]
    return [
        Note(
            "ties-differ",
            f"tied only in {name}: {listed([' = '.join(g) for g in sorted(only)], 2)}",
        )
        for name, only in zip(names, (groups[0] - groups[1], groups[1] - groups[0]), strict=True)
        if only
    ]
