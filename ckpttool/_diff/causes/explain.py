"""Grouping changes by cause. Specific explanations go first, and each change gets one."""

from collections.abc import Iterable, Sequence

from ckpttool._base.keys import fold, folded, join, leaf, parent
from ckpttool._base.text import Labels, counted, listed, shape_text
from ckpttool._conventions.wrappers import AVERAGED_COUNTER
from ckpttool._diff import structure
from ckpttool._diff.causes import architecture, renames, reparametrized
from ckpttool._diff.causes.evidence import Evidence, shape_of
from ckpttool._diff.changes import Cause, Change, Kind
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._weights.state_dict import tied_groups


def explain(evidence: Evidence, known: Sequence[Cause]) -> list[Cause]:
    for cause in known:
        evidence.explain(
            cause.code, cause.message, cause.keys, remedy=cause.remedy, advice=cause.advice
        )
    is_structural = any(c.kind not in ("value", "dtype") for c in evidence.changes.values())
    for explainer in EXPLAINERS if is_structural else _FOR_VALUES:
        if evidence.changes:
            explainer(evidence)
    return evidence.causes


def _explain_forms(evidence: Evidence) -> None:
    by_forms: dict[tuple[str, str], list[str]] = {}
    for key, change in evidence.changes.items():
        if change.kind != "value" or change.max_abs is not None:  # those were measured, so dense
            continue
        forms = structure.form(evidence.a[key]), structure.form(evidence.b[key])
        if forms[0] != forms[1]:
            by_forms.setdefault(forms, []).append(key)
    for (ours, theirs), keys in by_forms.items():
        message = (
            f"{listed(folded(keys), 3)}: "
            f"{ours} in {evidence.a_name}, but {theirs} in {evidence.b_name}"
        )
        evidence.explain("layout", message, keys)


def _explain_dropped_ties(evidence: Evidence) -> None:
    sides: tuple[Kind, ...] = ("missing", "unexpected")
    for kind, has, lacks in zip(
        sides, (evidence.b, evidence.a), (evidence.a, evidence.b), strict=True
    ):
        if evidence.keys(kind) and not has.keys().isdisjoint(lacks):
            groups = [group for group in tied_groups(has) if any(key in lacks for key in group)]
            if keys := [key for group in groups for key in group if evidence.is_a(key, kind)]:
                message = (
                    f"{listed(folded(keys), 3)}: tied to another key, and left out of one side"
                )
                evidence.explain("tied-key", message, keys, remedy=evidence.excluding(keys))


def _explain_averaged_target(evidence: Evidence) -> None:
    """The plain weights fit inside the model's `module`, and only its counter is left."""
    if not evidence.is_target:
        return
    for key in evidence.keys("missing"):
        inside = join(parent(key), "module.")
        if leaf(key) == AVERAGED_COUNTER and any(other.startswith(inside) for other in evidence.a):
            evidence.explain(
                "averaged-counter",
                f"{evidence.b_name} is an AveragedModel, and {evidence.a_name} lacks its {key}",
                [key],
                remedy=evidence.excluding([key]),
                advice="inference never reads it; at 0, update_parameters overwrites the weights",
            )


def _explain_the_rest(evidence: Evidence) -> None:
    _explain_lone_keys(evidence)
    _explain_shapes(evidence)
    _explain_dtypes(evidence)
    if keys := list(evidence.changes):
        message = f"{counted(len(keys), 'value')} changed: {listed(folded(keys), 3)}"
        evidence.explain("value", message + _largest_gap(evidence.changes.values()), keys)


def _explain_lone_keys(evidence: Evidence) -> None:
    sides: tuple[tuple[Kind, str], ...] = (
        ("missing", evidence.b_name),
        ("unexpected", evidence.a_name),
    )
    for kind, name in sides:
        if not (keys := evidence.keys(kind)):
            continue
        remedy, advice = [], None
        if evidence.mostly_matches():  # else excluding would only hide that it is another model
            remedy = evidence.excluding(keys)
            advice = "only if they may keep their initial values" if kind == "missing" else None
        message = (
            f"{counted(len(keys), 'key')} only in {name}: {listed(folded(evidence.stored(keys)))}"
        )
        evidence.explain(
            kind, message, keys, remedy=remedy, advice=advice if evidence.is_target else None
        )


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
            elif all(_has_numbers(side[key]) for key in keys for side in (evidence.a, evidence.b)):
                message += "; their values agree"
        evidence.explain("dtype", message, keys)


def _has_numbers(value: object) -> bool:
    """Only these are measured across dtypes."""
    return isinstance(value, LazyTensor) and value.dtype.kind != "opaque"


def _largest_gap(changes: Iterable[Change]) -> str:
    worst = max(changes, key=lambda change: change.max_abs or 0)
    return f"; the largest gap is {worst.max_abs:.3g}, in {worst.key}" if worst.max_abs else ""


def _shapes(evidence: Evidence, key: str) -> str:
    return " against ".join(shape_text(shape_of(side[key])) for side in (evidence.a, evidence.b))


# Each takes the changes that it can explain, so the most specific come first.
EXPLAINERS = [
    reparametrized.explain_adapter,
    reparametrized.explain_profiler,
    reparametrized.explain_reparametrizations,
    _explain_dropped_ties,
    architecture.explain_hand_written_norm,
    renames.explain_renames,
    _explain_forms,
    architecture.explain_norm_swap,
    architecture.explain_counters,
    _explain_averaged_target,
    architecture.explain_transposed,
    architecture.explain_blocks,
    architecture.explain_resized,
    architecture.explain_regrouped,
    _explain_the_rest,
]
_FOR_VALUES = [_explain_forms, architecture.explain_transposed, _explain_the_rest]
