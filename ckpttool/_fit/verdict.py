"""The one answer to "would it load?", for `diff`, `fix`, `load_into` and `validate` alike.

It comes in stages, each from a verdict to a better one: `by_keys`, then `hooks.after_rehearsals`
where modules have their own loading code, and then `with_tie_conflicts`, which reads values.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ckpttool._base.keys import folded, join, parent
from ckpttool._base.notes import Note
from ckpttool._base.progress import SILENT
from ckpttool._base.text import counted, listed
from ckpttool._conventions import norms
from ckpttool._diff import compare, structure
from ckpttool._diff.changes import Cause, Change
from ckpttool._diff.distances import Tolerance
from ckpttool._diff.evidence import Evidence
from ckpttool._diff.result import Diff
from ckpttool._diff.rule_spelling import RuleSpelling
from ckpttool._fit.spelling import rename_goals
from ckpttool._fit.target import Target
from ckpttool._tensor.equality import same_value
from ckpttool._tensor.tree import summary
from ckpttool._weights.plan import Plan
from ckpttool._weights.state_dict import StateDict, saved_version

if TYPE_CHECKING:
    from ckpttool._diff.pairing.blocks import Cutting


class Verdict(NamedTuple):
    changes: dict[str, Change]  # what strict loading would object to, and changes of dtype
    notes: Sequence[Note] = ()
    causes: Sequence[Cause] = ()  # of the objections that keys and shapes do not show

    @property
    def fits(self) -> bool:
        return structure.would_load(self.changes)

    def refusing(self, causes: Sequence[Cause], state: StateDict, target: Target) -> "Verdict":
        """The verdict with these causes, and an objection to each of their keys."""
        changes = dict(self.changes)
        for key in (key for cause in causes for key in cause.keys):
            if key not in changes or changes[key].kind == "dtype":
                a, b = (summary(side.entries[key]) for side in (state, target.weights))
                changes[key] = Change(key=key, kind="value", a=a, b=b)
        return Verdict(changes, self.notes, [*self.causes, *causes])


def by_keys(state: StateDict, target: Target) -> Verdict:
    """What strict `load_state_dict` would say of modules without loading code of their own."""
    changes = structure.changes_between(state.entries, target.weights.entries, loading=True)
    forgiven = [
        key
        for key in target.counters - state.entries.keys()
        if key in changes
        and join(parent(key), norms.MEAN) not in changes  # else the whole layer is the matter
        and (saved_version(state.metadata, parent(key)) or 1) < 2
    ]
    notes = []
    if forgiven:
        for key in forgiven:
            del changes[key]
        layers = counted(len(forgiven), "layer")
        message = f"no {norms.COUNTER} in {layers}, which torch allows in old files"
        notes.append(Note("old-batchnorm", message))
    causes = [*_expanded(state, target, changes), *_codes(state, target, changes)]
    causes += _untransposed(state, target)
    return Verdict(changes, notes).refusing(causes, state, target)


def _untransposed(state: StateDict, target: Target) -> list[Cause]:
    """Paddle's square matrices have the right shape, and do not fit all the same."""
    origin = state.origin
    if not origin or not origin.in_out or "foreign-layout" in origin.allowed:
        return []
    from ckpttool._weights.steps.paddle import untransposed

    keys = [key for key in untransposed(state) if key in target.weights.entries]
    message = f"{listed(folded(keys), 3)}: still in Paddle's layout, square or not"
    return [Cause(code="transposed", message=message, keys=keys)] if keys else []


def _codes(state: StateDict, target: Target, changes: dict[str, Change]) -> list[Cause]:
    """Torch would cast a quantized weight's codes as if they were its values, or the reverse."""
    ours, theirs = state.entries, target.weights.entries
    lone = {parent(key) for key, change in changes.items() if change.kind != "dtype"}
    keys = [
        key
        for key, change in changes.items()
        if change.kind == "dtype" and key.endswith("weight") and parent(key) not in lone
        and any(structure.are_codes(side[key]) for side in (ours, theirs))
        and any(side[key].dtype.kind == "float" for side in (ours, theirs))
    ]  # fmt: skip
    message = f"{listed(folded(keys), 3)}: 8-bit codes on one side, with no scales to decode them"
    advice = "quantize the model as the weights were, or use the weights from before that"
    return [Cause(code="quantized", message=message, keys=keys, hint=advice)] if keys else []


def _expanded(state: StateDict, target: Target, changes: dict[str, Change]) -> list[Cause]:
    keys = [key for key in state.entries if key in target.expanded] if target.expanded else []
    if not (keys := [key for key in keys if key not in changes or changes[key].kind == "dtype"]):
        return []
    cause = Cause(
        code="expanded-tensor",
        message=f"{listed(folded(keys))}: made with expand() in {target.name}, "
        "so torch cannot load values there",
        keys=keys,
        lossy=True,
        hint="the model then keeps its own values; to load the file's, "
        "add .clone() after .expand() in the model",
    )
    return [cause]


def with_tie_conflicts(verdict: Verdict, state: StateDict, target: Target) -> Verdict:
    """Object to keys that are one parameter in the target, but have different values here."""
    entries = state.entries
    groups = ([key for key in group if key in entries] for group in target.ties)
    conflicts = [
        Cause(
            code="tie-conflict",
            message=f"{listed(keys)} are one parameter in {target.name}, but have different values",
            keys=keys,
            hint="torch would keep whichever comes last; exclude the one that should lose",
        )
        for keys in groups
        if not all(same_value(entries[keys[0]], entries[key]) for key in keys[1:])
    ]
    return verdict.refusing(conflicts, state, target)


def explained(
    verdict: Verdict,
    plan: Plan,
    target: Target,
    name: str,
    sizes: Mapping[str, int] | None = None,
    cutting: "Cutting | None" = None,
) -> Diff:
    """The verdict with a cause for each change. `sizes` come with a comparison of values."""
    evidence = Evidence(
        a=plan.weights.entries,
        b=target.weights.entries,
        changes=dict(verdict.changes),
        a_name=name,
        b_name=target.name,
        is_target=True,
        read_values=sizes is not None,
        spelling=RuleSpelling({}, {})
        if verdict.fits
        else RuleSpelling(plan.as_rules_see(), rename_goals(plan, target)),
        selected=plan.selected,
        are_ordered=(plan.is_ordered, target.is_ordered),
        origin=plan.weights.origin,
        b_ties=target.ties,
        b_classes=target.classes,
        geometry=target.geometry,
        b_cutting=cutting,
    )
    notes = [*plan.notes, *verdict.notes]
    return compare.conclude(
        evidence,
        notes=notes,
        sizes=sizes or {},
        is_as_stored=plan.is_as_stored,
        known=verdict.causes,
    )


def same_as_target(plan: Plan, target: Target, name: str, tolerance: Tolerance) -> Diff:
    """Whether the weights are the target's own, which is more than that they would load."""
    ours, theirs = plan.weights.entries, target.weights.entries
    changes = structure.changes_between(ours, theirs, loading=False)
    sizes = compare.add_value_changes(ours, theirs, changes, tolerance, SILENT)
    verdict = with_tie_conflicts(Verdict(changes), plan.weights, target)
    return explained(verdict, plan, target, name, sizes)
