"""Finding how a target spells the file's keys: with which wrappers, and under which prefix."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckpttool._base.keys import ancestors, join, leaf, parent
from ckpttool._conventions.names import FOR_TRAINING
from ckpttool._conventions.norms import MEAN
from ckpttool._diff.structure import squeezed
from ckpttool._fit.target import Target
from ckpttool._tensor.lazy import AnyTensor
from ckpttool._weights.plan import Plan
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.rename import Move
from ckpttool._weights.wrappers.detect import unwrap


class Spelling(NamedTuple):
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
    """Groups of bare keys; the target needs one key of each."""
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
    ends = tuple(f".{key}" for key in needed[0])
    starts = (bare[: -len(end) + 1] for bare in values for end in ends if bare.endswith(end))
    prefixes = [
        prefix
        for prefix in dict.fromkeys(starts)
        if all(any(prefix + key in values for key in group) for group in needed)
    ]

    def under(prefix: str) -> dict[str, Any]:
        return {bare: values[prefix + bare] for bare in theirs if prefix + bare in values}

    def shapes_fit(prefix: str) -> list[bool]:
        wanted = target.weights.entries
        return [_fits(value, wanted[theirs[bare]]) for bare, value in under(prefix).items()]

    # A replaced head must not hide the prefix, but names alone are no evidence for one.
    prefixes = [prefix for prefix in prefixes if any(shapes_fit(prefix))]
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
    """With no layer outside the prefix, a norm there is the model's own, as `bn` beside `conv`."""
    outside = [key for key in values if not key.startswith(prefix)]
    shapes = (getattr(values[key], "shape", None) or () for key in outside)
    trained = (key for key in outside if not re.search(FOR_TRAINING, key))
    return all(len(shape) < 2 for shape in shapes) and any(
        leaf(key) in ("bias", MEAN) or key.endswith("norm.weight") for key in trained
    )


def _fits(value: Any, wanted: Any) -> bool:
    if not isinstance(value, AnyTensor) or not isinstance(wanted, AnyTensor):
        return True
    return wanted.shape is None or squeezed(value.shape or ()) == squeezed(wanted.shape)
