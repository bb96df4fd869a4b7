"""Letting a target settle what a file cannot: spelling, prefix, tied keys and trailing 1s.

Each alternative is a list of steps from the stored state, and the best is kept. Nothing is undone.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ckpttool._base.keys import folded, is_extra_state, join
from ckpttool._base.notes import Note
from ckpttool._base.text import counted, listed
from ckpttool._conventions.wrappers import CHILD, COMPILED
from ckpttool._diff.structure import squeezed
from ckpttool._fit.spelling import Spelling, spelling_for
from ckpttool._fit.target import Target
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._weights.plan import Plan
from ckpttool._weights.rules import KeyRules
from ckpttool._weights.state_dict import Metadata, StateDict, saved_version
from ckpttool._weights.steps.complete import (
    AddVersions,
    AdoptStrays,
    CarryCounters,
    FillTies,
    Reshape,
)
from ckpttool._weights.steps.exclude import Drop, Exclude, excluded_notes
from ckpttool._weights.steps.rename import Move
from ckpttool._weights.steps.unwrap import Unwrap
from ckpttool._weights.versions import versioned_paths
from ckpttool._weights.wrappers.detect import unwrap, without_transparent


class Fitted(NamedTuple):
    plan: Plan
    # If several prefixes fit, the values under each. The plan takes the first, which is no guess
    # only if all are equal.
    rivals: Mapping[str, Mapping[str, Any]]


def fit(plan: Plan, target: Target, rules: KeyRules) -> Fitted:
    """Add to the plan of the user's `rules` the steps that the target calls for."""
    rivals: Mapping[str, Mapping[str, Any]] = {}
    if rules.unwrap:
        # The alternative with the most keys of the target wins, and the earlier one in a draw.
        alternatives = [plan, *_as_stored(plan, target)]
        if max(_score(one.weights.entries, target) for one in alternatives) < len(
            target.weights.entries
        ):
            spelling = spelling_for(plan.weights, target)
            alternatives.append(_respelt(plan, spelling, target))
            rivals = spelling.rivals
        plan = max(alternatives, key=lambda one: _score(one.weights.entries, target))
    plan = excluding(plan, target, rules)
    wanted = target.weights.entries
    plan = plan.then([AdoptStrays(tuple(key for key in plan.weights.strays if key in wanted))])
    return Fitted(completed(plan, target), rivals)


def excluding(plan: Plan, target: Target, rules: KeyRules) -> Plan:
    """Apply the user's globs again: one may be in the target's spelling, or in that unwrapped."""
    if not rules.excludes:
        return plan
    plan = plan.then([Exclude(tuple(rules.excludes))])
    late = [key for key in target.excluded if key in plan.weights.entries]
    return plan.then([Drop(tuple(late), Exclude.reasons)]).noting(*excluded_notes(late))


def completed(plan: Plan, target: Target) -> Plan:
    """Add what the target needs beyond the right names: trailing 1s, tied keys and versions."""
    state = plan.weights
    plan = plan._replace(notes=[note for note in plan.notes if note.code != "version-missing"])
    plan = plan.then(
        [
            Reshape(_shapes(state, target)),
            FillTies(_ties(state, target)),
            AddVersions(_versions(state, target)),
        ]
    )
    return plan.noting(*_version_notes(plan.weights, target))


def _score(keys: Iterable[str], target: Target) -> int:
    """Keys that the target has, less keys that it has not."""
    return sum(1 if key in target.weights.entries else -1 for key in keys)


def _as_stored(plan: Plan, target: Target) -> list[Plan]:
    """The plan that keeps the stored keys, wrappers and all; none if the user changed more."""
    if not plan.wrappers or not all(isinstance(step, Unwrap | Exclude) for step in plan.steps):
        return []
    excluded = [edit.sources[0] for edit in plan.edits if isinstance(edit.step, Exclude)]
    gone = set(excluded)
    drops: dict[tuple[str, ...], list[str]] = {}
    for key, bare in plan.rule_keys.items() if gone else ():
        if bare in gone:  # the user's glob matched it as unwrapped
            drops.setdefault(Unwrap.reasons * (key != bare) + Exclude.reasons, []).append(key)
    stored = Plan.of(plan.stored, plan.selected)._replace(
        matched=plan.matched, rule_keys=plan.rule_keys
    )
    stored = stored.then(Drop(tuple(keys), reasons) for reasons, keys in drops.items())
    message = f"kept the stored keys, wrappers and all, since {target.name} spells them so"
    return [stored.noting(Note("fitted", message), *excluded_notes(excluded))]


def _respelt(plan: Plan, spelling: Spelling, target: Target) -> Plan:
    moves = {key: new for key, new in spelling.keys.items() if key != new}
    outside = tuple(key for key in plan.weights.entries if key not in spelling.keys)
    # An AveragedModel takes the file's own counter.
    counters, wanted = plan.weights.counters, unwrap(target.weights, everywhere=True).counters
    carried = dict(zip(counters, wanted, strict=True)) if len(counters) == len(wanted) else {}
    notes = []
    if prefix := spelling.removed or spelling.added:
        verb = "removed" if spelling.removed else "added"
        notes.append(
            Note("prefix", f"{verb} the prefix {prefix} so that the keys fit {target.name}")
        )
    elif moves:
        example = " as ".join(next(iter(moves.items())))
        message = f"spelt {counted(len(moves), 'key')} as {target.name} does, such as {example}"
        notes.append(Note("fitted", message))
    if outside:
        message = f"left out what is not under {prefix[:-1]}: {listed(folded(outside))}"
        notes.append(Note("outside-prefix", message))
    return plan.then([Drop(outside), Move(moves), CarryCounters(carried)]).noting(*notes)


def _shapes(state: StateDict, target: Target) -> dict[str, Shape]:
    """The target's shapes, where they differ only by trailing dimensions of size 1."""
    shapes = {}
    for key, value in state.entries.items():
        shape = getattr(target.weights.entries.get(key), "shape", None)
        if not isinstance(value, LazyTensor) or shape is None or shape == value.shape:
            continue
        if squeezed(shape) == squeezed(value.shape) and not is_extra_state(key):
            shapes[key] = shape
    return shapes


def _ties(state: StateDict, target: Target) -> dict[str, str]:
    """For each absent key of a tied group, a key of that group that is present."""
    fills = {}
    for group in target.ties:
        source = next((key for key in group if key in state.entries), None)
        if source is not None:
            fills.update({key: source for key in group if key not in state.entries})
    return fills


def _versions(state: StateDict, target: Target) -> Metadata:
    """The entries that `_metadata` lacks for the paths of the target's wrappers."""
    saved, wanted, added = state.metadata, target.weights.metadata or {}, {}
    for path, entry in wanted.items():
        if saved is None or path in saved:
            continue
        if (bare := without_transparent(path)) in saved:
            added[path] = saved[bare]
        elif join(path, CHILD) in wanted or join(path, COMPILED) in wanted:
            added[path] = entry
    return added


def _version_notes(state: StateDict, target: Target) -> list[Note]:
    paths = versioned_paths(target.weights, target.exempt)
    if not (unknown := [path for path in paths if saved_version(state.metadata, path) is None]):
        return []
    message = (
        "the weights carry no module versions, so these modules may take them for an old format "
        f"and change them: {listed(folded(unknown))}"
    )
    return [Note("version-missing", message, "use a state dict from torch.save if there is one")]
