"""Grouping changes by cause. Specific explanations go first, and each change gets one."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from ckpttool._base.keys import fold, folded, leaf
from ckpttool._base.text import Labels, counted, listed, shape_text
from ckpttool._conventions.norms import STATISTICS
from ckpttool._diff.changes import SETTLE, SETTLE_ELSEWHERE, Cause, Change, form, has_numbers
from ckpttool._diff.evidence import Evidence
from ckpttool._tensor.tree import first_element

_SAMPLE = 2000


def explain(evidence: Evidence, known: Sequence[Cause]) -> list[Cause]:
    """Return a cause for each change. The `known` ones come first, and lossy ones exclude keys."""
    for cause in known:
        if cause.remedy:
            _mend_known(evidence, cause)
            continue
        record = evidence.exclude if cause.lossy else evidence.explain
        record(cause.code, cause.message, cause.keys, lossy=cause.lossy, hint=cause.hint)
    _explain_hooks_objections(evidence)
    if any(change.kind not in ("value", "dtype") for change in evidence.changes.values()):
        from ckpttool._diff.causes.structural import EXPLAINERS  # most diffs need none of them

        for explainer in EXPLAINERS:
            if evidence.changes or evidence.last_steps:
                explainer(evidence)
    elif evidence.read_values and _may_have_moved(evidence):
        from ckpttool._diff.causes.structural import explain_moves

        explain_moves(evidence)
    _explain_forms(evidence)
    _explain_shapes(evidence)
    _explain_dtypes(evidence)
    if keys := list(evidence.changes):
        message = f"{counted(len(keys), 'value')} changed: {listed(folded(keys), 3)}"
        evidence.explain("value", message + _largest_gap(evidence.changes.values()), keys)
    causes = evidence.conclude()
    if evidence.origin and any(map(_needs_port, causes)) and evidence.origin.runs_elsewhere:
        return [replace(c, hint=SETTLE_ELSEWHERE) if _needs_port(c) else c for c in causes]
    return causes


def _needs_port(cause: Cause) -> bool:
    return cause.certainty == "guess" and (cause.hint is None or cause.hint is SETTLE)


def _mend_known(evidence: Evidence, cause: Cause) -> None:
    """Go on as if the remedy were applied. The cause's other keys need none, as a counter."""
    fields: dict[str, Any] = {"alternatives": cause.alternatives, "hint": cause.hint}
    if cause.certainty != "likely":  # which values may yet prove
        fields["certainty"] = cause.certainty
    evidence.mend(cause.code, cause.message, cause.remedy, with_options=False, **fields)
    evidence.absorb(
        [key for key in cause.keys if key not in evidence.a and key in evidence.changes]
    )


def _explain_hooks_objections(evidence: Evidence) -> None:
    """Explain the keys that only the model's own loading code calls missing or unexpected."""
    for (kind, has, _), (_, lacks, _) in reversed(
        evidence.both_ways() if evidence.b_classes else []
    ):
        keys = [key for key in evidence.keys(kind) if key not in has or key in lacks]
        message = f"the model's own loading code finds {listed(folded(keys))} {kind}"
        evidence.explain(kind, message, keys)


def _may_have_moved(evidence: Evidence) -> bool:
    """Whether a much changed matrix has the first element of one on the other side.

    Any rearrangement keeps that element. Training changes a matrix far less than a rearrangement
    does, so only a sample of those that changed a lot is read.
    """
    far = [key for key, change in evidence.changes.items() if (change.rel_l2 or 0) > 0.1]
    keys = [key for key in far if len(evidence.a[key].shape) > 1][:_SAMPLE]
    ours, theirs = ({first_element(side[key]) for key in keys} for side in (evidence.a, evidence.b))
    return not ours.isdisjoint(theirs)


def _explain_forms(evidence: Evidence) -> None:
    by_forms: dict[tuple[str, str], list[str]] = {}
    for key, change in evidence.changes.items():
        if change.kind != "value" or change.max_abs is not None:  # those were measured, so dense
            continue
        forms = form(evidence.a[key]), form(evidence.b[key])
        if forms[0] != forms[1]:
            by_forms.setdefault(forms, []).append(key)
    for (ours, theirs), keys in by_forms.items():
        message = (
            f"{listed(folded(keys), 3)}: "
            f"{ours} in {evidence.a_name}, but {theirs} in {evidence.b_name}"
        )
        evidence.explain("layout", message, keys)


def _explain_shapes(evidence: Evidence) -> None:
    keys = evidence.keys("shape")
    by_shapes: dict[str, list[str]] = {}
    for key in keys:
        by_shapes.setdefault(_shapes(evidence, key), []).append(key)
    examples = [
        (f"{label} {text}", len(group))
        for text, alike in by_shapes.items()
        for label, group in fold(alike)
    ]
    message = f"{counted(len(keys), 'shape')} changed: {listed(Labels(examples), 3)}"
    evidence.explain("shape", message, keys)


def _explain_dtypes(evidence: Evidence) -> None:
    by_dtypes: dict[tuple[str, str], list[str]] = {}
    for key in evidence.keys("dtype"):
        names = evidence.a[key].dtype.name, evidence.b[key].dtype.name
        by_dtypes.setdefault(names, []).append(key)
    for (ours, theirs), keys in by_dtypes.items():
        message = (
            f"{counted(len(keys), 'tensor')} {ours} against {theirs}: {listed(folded(keys), 3)}"
        )
        if evidence.read_values:
            unequal = [evidence.changes[k] for k in keys if evidence.changes[k].max_abs is not None]
            if unequal:
                message += f"; values differ in {len(unequal):,}{_largest_gap(unequal)}"
            elif all(has_numbers(side[key]) for key in keys for side in (evidence.a, evidence.b)):
                message += "; their values agree"
        evidence.explain("dtype", message, keys)


def _largest_gap(changes: Iterable[Change]) -> str:
    """Word the largest gap. Trained weights go first, or a counter would nearly always win."""

    def rank(change: Change) -> tuple[bool, bool, float]:
        is_floating = re.search("float|complex", str((change.a or {}).get("dtype"))) is not None
        is_floating &= bool(change.max_abs)
        return is_floating, is_floating and leaf(change.key) not in STATISTICS, change.max_abs or 0

    worst = max(changes, key=rank)
    return f"; the largest gap is {worst.max_abs:.3g}, in {worst.key}" if worst.max_abs else ""


def _shapes(evidence: Evidence, key: str) -> str:
    return " against ".join(shape_text(side[key].shape) for side in (evidence.a, evidence.b))
