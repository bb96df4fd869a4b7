"""Letting a target settle what a file cannot: spelling, prefix, tied keys and trailing 1s.

Each alternative is a list of steps from the stored state, and the best is kept. Nothing is undone.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckpttool._base.keys import ancestors, folded, is_extra_state, join, leaf, parent
from ckpttool._base.notes import Note
from ckpttool._base.text import counted, listed
from ckpttool._conventions.names import CHILD, COMPILED, FOR_TRAINING
from ckpttool._conventions.norms import MEAN
from ckpttool._diff.changes import fits_but_for_last_ones
from ckpttool._fit.target import Target
from ckpttool._tensor.lazy import AnyTensor, LazyTensor, Shape
from ckpttool._weights.checks import versioned_paths
from ckpttool._weights.plan import Plan
from ckpttool._weights.rules import KeyRules
from ckpttool._weights.state_dict import Metadata, StateDict, prefixes_with, saved_version
from ckpttool._weights.steps.complete import (
    AddVersions,
    AdoptStrays,
    CarryCounters,
    FillTies,
    Reshape,
)
from ckpttool._weights.steps.keys import Drop, Exclude, Move, Unwrap, excluded_notes
from ckpttool._weights.wrappers.detect import unwrap, without_transparent


class Spelling(NamedTuple):
    """How a target spells the file's keys: with which wrappers, and under which prefix."""

    keys: dict[str, str]  # each key as the target has it; those outside `removed` are absent
    removed: str = ""  # a prefix, with its dot
    added: str = ""
    # If several prefixes fit as well as `removed`, the values under each of them.
    rivals: Mapping[str, Mapping[str, Any]] = {}


def spelling_for(weights: StateDict, target: Target) -> Spelling:
    """Match the two sides' keys once both have lost all that could be a wrapper.

    So `blocks.module.0.bias` is spelt `module.blocks.0.bias` for a DataParallel target.
    """
    ours = unwrap(weights, everywhere=True).moves
    theirs = {bare: key for key, bare in unwrap(target.weights, everywhere=True).moves.items()}
    needed, present = _needs(theirs, target), set(ours.values())
    found = Spelling(dict(ours))
    if not all(any(key in present for key in group) for group in needed):
        values = {bare: weights.entries[key] for key, bare in ours.items()}
        found = _by_prefix(values, ours, theirs, needed, target)
    # Keys that the target lacks are spelt like their neighbours, for hooks and for the report.
    return found._replace(keys=spelt_like(theirs, found.keys))


def spelt_like(known: Mapping[str, str], keys: Mapping[str, str]) -> dict[str, str]:
    """Respell the values of `keys` as `known` does, or as it does their nearest neighbours.

    If it spells `body.0.bias` as `body.module.0.bias`, `body.3.bias` gets a `module` too.
    """
    if all(old == new for old, new in known.items()):
        return dict(keys)
    paths: dict[str, str] = {}
    for old, new in known.items() if not known.keys() >= set(keys.values()) else ():
        for old_path, new_path in zip(ancestors(old), ancestors(new), strict=False):
            if paths.get(old_path) == new_path:
                break  # a neighbour has been this way
            paths.setdefault(old_path, new_path)
            if leaf(old_path) != leaf(new_path):
                break

    def spell(old: str) -> str:
        if old in known:
            return known[old]
        above = parent(old)
        while above and above not in paths:
            above = parent(above)
        return join(paths.get(above, ""), old[len(above) :].removeprefix("."))

    return {key: spell(old) for key, old in keys.items()}


def rename_goals(plan: Plan, target: Target) -> Mapping[str, str]:
    """Each key of the target -> the name that a rename must give a key for it to end up there.

    Renames come before fitting, so they must keep to the file's own inner wrappers.
    """
    bare = target.bare_keys
    moves = (step.keys for step in plan.steps if isinstance(step, Move))
    known = {bare[new]: old for keys in moves for old, new in keys.items() if new in bare}
    return spelt_like(known, bare) if known else bare


def _needs(theirs: Mapping[str, str], target: Target) -> list[list[str]]:
    """Return groups of unwrapped keys, such that the target needs one key of each group."""
    bare_of = {key: bare for bare, key in theirs.items()}
    tied = [[bare_of[key] for key in group if key in bare_of] for group in target.ties]
    optional = {key for group in target.ties for key in group} | target.counters
    single = [[bare] for bare, key in theirs.items() if key not in optional]
    return single + list(filter(None, tied))


def _by_prefix(
    values: Mapping[str, Any],
    ours: Mapping[str, str],
    theirs: Mapping[str, str],
    needed: list[list[str]],
    target: Target,
) -> Spelling:
    """Look for one constant prefix, on either side, with which every needed key is found."""

    def under(prefix: str) -> dict[str, Any]:
        return {bare: values[prefix + bare] for bare in theirs if prefix + bare in values}

    def shapes_fit(prefix: str) -> list[bool]:
        wanted = target.weights.entries
        return [_fits(value, wanted[theirs[bare]]) for bare, value in under(prefix).items()]

    # A replaced head must not hide the prefix, but names alone are no evidence for one.
    prefixes = [prefix for prefix in prefixes_with(needed, values) if any(shapes_fit(prefix))]
    prefixes = [prefix for prefix in prefixes if not _cuts_off_a_norm(prefix, values)]
    if prefixes := [prefix for prefix in prefixes if all(shapes_fit(prefix))] or prefixes:
        prefix = prefixes[0]
        inside = {key: bare[len(prefix) :] for key, bare in ours.items() if bare.startswith(prefix)}
        rivals = {other[:-1]: under(other) for other in prefixes} if prefixes[1:] else {}
        return Spelling(inside, removed=prefix, rivals=rivals)
    for prefix in (f"{path}." for path in ancestors(needed[0][0]) if path):
        if all(
            any(key.startswith(prefix) and key[len(prefix) :] in values for key in group)
            for group in needed
        ):
            return Spelling({key: prefix + bare for key, bare in ours.items()}, added=prefix)
    return Spelling(dict(ours))


def _cuts_off_a_norm(prefix: str, values: Mapping[str, Any]) -> bool:
    """Whether removing the prefix would drop one of the model's own norms, as `bn` beside `conv`.

    That is so if no layer with a matrix lies outside the prefix.
    """
    outside = [key for key in values if not key.startswith(prefix)]
    shapes = (getattr(values[key], "shape", None) or () for key in outside)
    trained = (key for key in outside if not re.search(FOR_TRAINING, key))
    return all(len(shape) < 2 for shape in shapes) and any(
        leaf(key) in ("bias", MEAN) or key.endswith("norm.weight") for key in trained
    )


def _fits(value: Any, wanted: Any) -> bool:
    if not isinstance(value, AnyTensor) or not isinstance(wanted, AnyTensor):
        return True
    return wanted.shape is None or fits_but_for_last_ones(value.shape or (), wanted.shape)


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
        if max(_score(one, target) for one in alternatives) < len(target.weights.entries):
            spelling = spelling_for(plan.weights, target)
            alternatives.append(_respelt(plan, spelling, target))
            rivals = spelling.rivals
        plan = max(alternatives, key=lambda one: _score(one, target))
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
    plan = plan.then([Reshape(_shapes(state, target)), FillTies(_ties(state, target))])
    plan = plan.then([AddVersions(_versions(state, target))]).withdrawing("version-missing")
    return plan.noting(*_version_notes(plan.weights, target))


def _score(plan: Plan, target: Target) -> int:
    """Count the plan's keys that the target has, less those that it has not."""
    return sum(1 if key in target.weights.entries else -1 for key in plan.weights.entries)


def _as_stored(plan: Plan, target: Target) -> list[Plan]:
    """Return the plan that keeps the stored keys, wrappers too, unless the user changed more."""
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
    """Return the target's shapes that differ from ours only in trailing dimensions of size 1."""
    shapes = {}
    for key, value in state.entries.items():
        shape = getattr(target.weights.entries.get(key), "shape", None)
        if not isinstance(value, LazyTensor) or shape is None or shape == value.shape:
            continue
        if fits_but_for_last_ones(value.shape, shape) and not is_extra_state(key):
            shapes[key] = shape
    return shapes


def _ties(state: StateDict, target: Target) -> dict[str, str]:
    """Map each absent key of a tied group to a key of that group that is present."""
    fills = {}
    for group in target.ties:
        source = next((key for key in group if key in state.entries), None)
        if source is not None:
            fills.update({key: source for key in group if key not in state.entries})
    return fills


def _versions(state: StateDict, target: Target) -> Metadata:
    """Return the entries that `_metadata` lacks for the paths of the target's wrappers."""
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
