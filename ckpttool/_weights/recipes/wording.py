"""Saying a step as a recipe would: with patterns, where they match just the step's own keys."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from ckpttool._base.globs import GlobSet, globs_for
from ckpttool._base.keys import leaf, parent
from ckpttool._weights.lora.merging import MergeAdapters, MergeOwn
from ckpttool._weights.recipes import renaming
from ckpttool._weights.recipes.names import literal
from ckpttool._weights.recipes.patterns import Family, Names, as_is, families
from ckpttool._weights.recipes.replay import Replay
from ckpttool._weights.recipes.verbs import binder_for
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Step
from ckpttool._weights.steps.complete import AdoptStrays, CarryCounters, FillTies, Reshape
from ckpttool._weights.steps.exclude import Drop, Exclude
from ckpttool._weights.steps.folding import FoldAll
from ckpttool._weights.steps.rebuild import Job, Rebuild, folding_jobs, in_place
from ckpttool._weights.steps.rename import Move, Rename
from ckpttool._weights.steps.scales import ApplyScales, stated_block
from ckpttool._weights.transforms.base import Transform, Unsuited
from ckpttool._weights.transforms.folds import Fold
from ckpttool._weights.transforms.rearrange import Rearrange

Data = dict[str, Any]

_PART = "\N{OBJECT REPLACEMENT CHARACTER}"  # holds the place of a stacked part's number
_IN_PLACE = ("rearrange", "resize", "resample")


def worded(step: Step, state: StateDict) -> list[Data]:
    """The steps of a recipe that do to `state` what `step` does."""
    keys = state.entries
    match step:
        case Replay():
            return [dict(data) for data in step.recipe.steps]
        case FoldAll():
            return [_fold(one, state) for one, _ in step.steps(state)]
        case ApplyScales() | MergeOwn():
            return [_fold(step, state)]
        case MergeAdapters():
            return [{"lora": one.paths[0], **one.stated.fields()} for one in step.one_by_one()]
        case Rename():
            return renaming.renames(list(map(renaming.in_recipe, step.rules)))
        case Move():
            return _moves({old: new for old, new in step.keys.items() if old != new}, keys)
        case Exclude():
            return excludes(step.globs, keys)
        case Drop():
            return excludes(globs_for(step.keys, keys), keys)
        case FillTies():
            pairs = step.sources.items()
            return [{"tie": literal(old), "to": literal(new)} for new, old in pairs]
        case CarryCounters():
            return [{"restore": old, "to": new} for old, new in step.keys.items()]
        case AdoptStrays():
            return [{"restore": key} for key in step.keys]
        case Reshape():
            turns = {k: Rearrange.squeezing(keys[k].shape, new) for k, new in step.shapes.items()}
            return [data for one in in_place(turns) for data in worded(one, state)]
        case Rebuild():
            return _rebuilds(step, state)
    return []  # the others change no key and no value


def _moves(moves: Mapping[str, str], keys: Collection[str]) -> list[Data]:
    if not moves:
        return []
    rules = renaming.prefix_rules(moves, [key for key in keys if key not in moves])
    return renaming.renames(renaming.as_patterns(rules, renaming.safe_families(rules, keys)))


def excludes(globs: Sequence[str], keys: Collection[str]) -> list[Data]:
    """A glob that matches no key is optional: it is there for a target's own keys."""
    matcher, steps = GlobSet(globs), []
    for key in keys:
        matcher(key)
    for extra in ({}, {"optional": True}):
        if own := [glob for glob in globs if (glob in matcher.matched) != bool(extra)]:
            steps.append({"exclude": own if own[1:] else own[0], **extra})
    return steps


def _fold(step: Step, state: StateDict) -> Data:
    """The step that folds all of one kind."""
    if isinstance(step, Rebuild):
        return {"fold": "*", **step.transform.settings()}
    if isinstance(step, MergeOwn):
        return {"fold": "*", "kind": "lora", **step.stated.fields()}
    assert isinstance(step, ApplyScales)
    block = step.block or stated_block(state)
    return {"fold": "*", "kind": "fp8", **({"block": list(block)} if block else {})}


def _rebuilds(step: Rebuild, state: StateDict) -> list[Data]:
    transform = step.transform
    if isinstance(transform, Fold):
        own = {job.destinations[0] for job in step.jobs}
        others = [j for j in folding_jobs(state, transform.kind) if j.destinations[0] not in own]
        names = [k for j in others for k in (*j.sources, *j.destinations, parent(j.sources[0]))]
        globs = globs_for([job.destinations[0] for job in step.jobs], names) if others else ["*"]
        return [{"fold": globs if globs[1:] else globs[0], **transform.settings()}]
    by_row: dict[Names, list[Job]] = {}
    for job in step.jobs:
        row = _row(transform.verb, job)
        is_modules = len(set(map(leaf, row))) == 1 and all(map(parent, row))
        is_modules &= transform.verb in ("concat", "split")
        by_row.setdefault(tuple(map(parent, row)) if is_modules else row, []).append(job)
    return list(_by_families(transform, by_row, state))


def _by_families(
    transform: Transform, by_row: Mapping[Names, list[Job]], state: StateDict
) -> Iterator[Data]:
    jobs = (job for own in by_row.values() for job in own)
    counts = {len(job.sources) for job in jobs} if transform.verb == "concat" else {0}
    for known in sorted(counts):
        rows = [row for row in by_row if known in (0, len(row) - 1)]
        for one in families(rows, known or 1):
            yield from _exact(transform, one, by_row, state)


def _row(verb: str, job: Job) -> Names:
    """The names that the job would have in a step of its own."""
    if verb == "stack":
        return _with_part(job.sources), *job.destinations
    if verb == "zeros":
        return job.destinations
    if verb == "unstack":
        return *job.sources, _with_part(job.destinations)
    return job.sources if verb in _IN_PLACE else (*job.sources, *job.destinations)


def _with_part(keys: Names) -> str:
    start = next(at for at, char in enumerate(keys[0]) if char != keys[1][at])
    return keys[0][:start] + _PART + keys[0][start + 1 :]


def _exact(
    transform: Transform, family: Family, by_row: Mapping[Names, list[Job]], state: StateDict
) -> Iterator[Data]:
    """One step for the family; or else for its keys, where it names modules; or for each job."""
    jobs = [job for row in family.rows for job in by_row[row]]
    data = _data(transform, family.pattern)
    with contextlib.suppress(Unsuited):
        found = binder_for(data)(state).step
        if isinstance(found, Rebuild) and sorted(found.jobs) == sorted(jobs):
            yield data
            return
    rows = {_row(transform.verb, job): [job] for job in jobs}
    if list(rows) != family.rows:
        yield from _by_families(transform, rows, state)
    elif len(jobs) > 1:
        yield from (one for row in rows for one in _exact(transform, as_is(row), rows, state))
    else:
        row, count = _row(transform.verb, jobs[0]), len(jobs[0].sources)
        spelt = (*map(renaming.exactly, row[:count]), *map(renaming.replacement, row[count:]))
        yield _data(transform, as_is(row).pattern if "stack" in transform.verb else spelt)


def _data(transform: Transform, names: Names) -> Data:
    first, *rest = (name.replace(_PART, "{part}") for name in names)
    verb = transform.verb
    if verb == "concat":
        return {verb: [first, *rest[:-1]], "to": rest[-1], **transform.settings()}
    to = {"to": rest if rest[1:] else rest[0]} if rest else {}
    return {verb: first, **to, **transform.settings()}
