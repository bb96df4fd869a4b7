"""The one answer to "would it load?", for `diff`, `fix`, `load_into` and `validate` alike.

It comes in stages, each from a verdict to a better one: `by_keys`, then `after_rehearsals`
where modules have their own loading code, and then `with_tie_conflicts`, which reads values.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ckpttool._base.keys import ancestors, folded, join, parent
from ckpttool._base.notes import Note
from ckpttool._base.progress import SILENT
from ckpttool._base.text import counted, listed
from ckpttool._conventions import norms
from ckpttool._diff import compare
from ckpttool._diff.changes import Cause, Change, are_codes, changes_between, would_load
from ckpttool._diff.distances import Tolerance
from ckpttool._diff.evidence import Evidence, RuleSpelling
from ckpttool._diff.result import Diff
from ckpttool._fit.fitting import rename_goals
from ckpttool._fit.foreign.frameworks import framework_of
from ckpttool._fit.target import Target
from ckpttool._tensor.tree import same_value, summary
from ckpttool._weights.plan import Plan
from ckpttool._weights.state_dict import StateDict, saved_version
from ckpttool._weights.steps.keys import Move, Rename, Unwrap

if TYPE_CHECKING:
    from ckpttool._diff.pairing.joins import Cutting


class Verdict(NamedTuple):
    changes: dict[str, Change]  # what strict loading would object to, and changes of dtype
    notes: Sequence[Note] = ()
    causes: Sequence[Cause] = ()  # of the objections that keys and shapes do not show

    @property
    def fits(self) -> bool:
        return would_load(self.changes)

    def refusing(self, causes: Sequence[Cause], state: StateDict, target: Target) -> "Verdict":
        """Return the verdict with these causes added, and a change for each of their keys."""
        changes = dict(self.changes)
        for key in (key for cause in causes for key in cause.keys):
            if key not in changes or changes[key].kind == "dtype":
                a, b = (summary(side.entries[key]) for side in (state, target.weights))
                changes[key] = Change(key=key, kind="value", a=a, b=b)
        return Verdict(changes, self.notes, [*self.causes, *causes])


def by_keys(state: StateDict, target: Target) -> Verdict:
    """Return what strict `load_state_dict` would say, if no module had its own loading code."""
    changes = changes_between(state.entries, target.weights.entries, loading=True)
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
    if framework := framework_of(state):
        causes += framework.objections(state, target)
    return Verdict(changes, notes).refusing(causes, state, target)


def _untransposed(state: StateDict, target: Target) -> list[Cause]:
    """Object to Paddle's matrices that are not transposed yet, since a square one would load."""
    origin = state.origin
    if not origin or not origin.in_out or "foreign-layout" in origin.allowed:
        return []
    from ckpttool._weights.steps.paddle import untransposed

    keys = [key for key in untransposed(state) if key in target.weights.entries]
    message = f"{listed(folded(keys), 3)}: still in Paddle's layout, square or not"
    return [Cause(code="transposed", message=message, keys=keys)] if keys else []


def _codes(state: StateDict, target: Target, changes: dict[str, Change]) -> list[Cause]:
    """Object to 8-bit codes against floats, which torch would cast as if they were values."""
    ours, theirs = state.entries, target.weights.entries
    lone = {parent(key) for key, change in changes.items() if change.kind != "dtype"}
    keys = [
        key
        for key, change in changes.items()
        if change.kind == "dtype" and key.endswith("weight") and parent(key) not in lone
        and any(are_codes(side[key]) for side in (ours, theirs))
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


def with_wrong_folds(verdict: Verdict, plan: Plan, target: Target) -> Verdict:
    """Object to a BatchNorm that was folded along a layer's inputs, since a square one loads."""
    edits = (edit for edit in plan.edits if target.settings and "folded" in edit.step.reasons)
    renames, wrong = {*Move.reasons, *Rename.reasons, *Unwrap.reasons}, dict[int, list[str]]()
    for step in {id(edit.step): edit.step for edit in edits}.values():
        from ckpttool._weights.transforms.norms import NormFold

        if isinstance(fold := getattr(step, "transform", None), NormFold):
            for key, reasons in plan.fates_after(step):
                if key and key in target.weights.entries and renames.issuperset(reasons):
                    base = target.settings.get(parent(key), {}).get("base", "")
                    if "Conv" in base and fold.dim != ("Transpose" in base):
                        wrong.setdefault(1 - fold.dim, []).append(key)
    causes = [
        Cause(
            code="folded-norm",
            message=f"{listed(folded(keys), 3)}: a norm was folded along the inputs of the layer",
            keys=keys,
            hint=f"fold those first, in a step of their own with dim = {dim}",
        )
        for dim, keys in wrong.items()
    ]
    return verdict.refusing(causes, plan.weights, target)


def explained(
    verdict: Verdict,
    plan: Plan,
    target: Target,
    name: str,
    sizes: Mapping[str, int] | None = None,
    cutting: "Cutting | None" = None,
) -> Diff:
    """Return the verdict as a diff, with causes. Pass `sizes` if values were compared."""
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
    """Compare the weights with the target's own values, and not only with its keys and shapes."""
    ours, theirs = plan.weights.entries, target.weights.entries
    changes = changes_between(ours, theirs, loading=False)
    sizes = compare.add_value_changes(ours, theirs, changes, tolerance, SILENT)
    verdict = with_tie_conflicts(Verdict(changes), plan.weights, target)
    return explained(verdict, plan, target, name, sizes)


# Letting modules with their own loading code overrule what keys and shapes say.
#
# `questions` says what to try on a copy of each such module, `_torch.rehearsal` tries it, and
# `after_rehearsals` takes the answers in.


class Rehearsal(NamedTuple):
    """What `load_state_dict` said of the keys of one module."""

    missing: Sequence[str]
    unexpected: Sequence[str]
    failure: str | None = None  # the exception, if it raised even with real values


def questions(
    verdict: Verdict, state: StateDict, target: Target, *, ask_all: bool
) -> dict[str, StateDict]:
    """The weights to try on each hooked module, by its prefix.

    Unless told to `ask_all`, only modules whose keys or version do not match are asked, which
    spares the others from running their hooks twice when a real load follows.
    """
    if not target.hooked:
        return {}
    entries, doubts = _by_prefix(state.entries, target), _doubts(verdict, target)
    saved = {f"{path}.".lstrip("."): entry for path, entry in (state.metadata or {}).items()}
    metadata = _by_prefix(saved, target)

    def inside(prefix: str) -> StateDict:
        versions = {p[len(prefix) :].removesuffix("."): v for p, v in metadata[prefix].items()}
        return StateDict(
            entries=entries[prefix], metadata=None if state.metadata is None else versions
        )

    asked = (p for p in target.hooked if ask_all or doubts[p] or _is_old(state, target, p))
    return {prefix: inside(prefix) for prefix in asked}


def after_rehearsals(
    verdict: Verdict,
    state: StateDict,
    target: Target,
    asked: Mapping[str, StateDict],
    answers: Mapping[str, Rehearsal],
) -> Verdict:
    """Return the verdict with each module's answer in place of our own judgement of its keys."""
    changes, doubts = dict(verdict.changes), _doubts(verdict, target)
    excluded = set(target.excluded)
    accepted: list[str] = []
    unknown, failures = [], []
    for prefix, inside in asked.items():
        doubted, answer = doubts[prefix], answers.get(prefix)
        if doubted and (answer is None or answer.failure):
            continue  # the keys explain it better
        if answer is None:
            unknown.append(prefix[:-1])
        elif answer.failure:
            advice = "the weights lack its version, in _metadata; save state_dict() as it is"
            where = prefix[:-1] or target.name
            cause = Cause(
                code="hook-fails",
                message=f"{where}: its own loading code raises {answer.failure}",
                keys=list(inside.entries),
                hint=advice if _is_old(state, target, prefix) else None,
            )
            failures.append(cause)
        else:
            found = [
                Change(key=key, kind="missing") for key in answer.missing if key not in excluded
            ]
            found += (Change(key=key, kind="unexpected") for key in answer.unexpected)
            if doubted and len(found) >= len(doubted):
                continue  # the hook mends nothing, and our list has the stored names
            before = {key: changes.pop(key) for key in doubted}
            changes.update({change.key: before.get(change.key, change) for change in found})
            accepted += (key for key in doubted if key not in changes)
    notes = list(verdict.notes)
    if accepted:
        notes.append(
            Note("hook", f"the model's own loading code deals with {listed(folded(accepted))}")
        )
    if unknown:
        message = (
            f"judged {listed(folded(unknown))} by keys and shapes alone: "
            "its loading code cannot be tried on a copy"
        )
        notes.append(Note("hook-unchecked", message))
    return Verdict(changes, notes, verdict.causes).refusing(failures, state, target)


def _doubts(verdict: Verdict, target: Target) -> dict[str, list[str]]:
    """Return, for each module with a load hook, its keys to which the verdict objects."""
    objections = {key: None for key, change in verdict.changes.items() if change.kind != "dtype"}
    return {prefix: list(keys) for prefix, keys in _by_prefix(objections, target).items()}


def _is_old(state: StateDict, target: Target, prefix: str) -> bool:
    ours, theirs = (saved_version(side.metadata, prefix[:-1]) for side in (state, target.weights))
    return (ours or 1) < (theirs or 1)


def _by_prefix(table: Mapping[str, Any], target: Target) -> dict[str, dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {prefix: {} for prefix in target.hooked}
    for key, value in table.items():
        for path in (*ancestors(key), ""):
            if (prefix := path and f"{path}.") in groups:
                groups[prefix][key] = value
                break
    return groups
