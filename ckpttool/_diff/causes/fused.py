"""Layers that one side keeps apart and the other joins: q, k and v; gate and up; experts.

Parts in a are joined at once. Parts in b are treated as one until all else is done, and then cut.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ckpttool._base.keys import ancestors, folded
from ckpttool._base.text import listed
from ckpttool._diff.causes.lookalikes import IN_BLOCKS
from ckpttool._diff.changes import SETTLE
from ckpttool._diff.evidence import Evidence
from ckpttool._diff.pairing.joins import Join, fusions, may_be_fused, stacks
from ckpttool._diff.pairing.layers import place_of
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._weights.steps.rebuild import Job, rebuilds
from ckpttool._weights.transforms.base import Transform, Unsuited
from ckpttool._weights.transforms.joins import Split, Stack, Unstack


def explain_fused(evidence: Evidence, paired: Collection[str]) -> None:
    """The `paired` keys have a partner already."""
    shapes = {
        getattr(value, "shape", None) or ()
        for side in (evidence.a, evidence.b)
        for value in side.values()
    }
    has_stacks = any(len(shape) > 2 for shape in shapes)
    for what in ["fused"] * may_be_fused(evidence.changes) + ["stacked"] * has_stacks:
        for in_a in (True, False):
            if not evidence.is_loose_on_both_sides():
                return
            lone = evidence.keys("unexpected"), evidence.keys("missing")
            loose = [[key for key in keys if key not in paired] for keys in lone]
            own, other = (evidence.a, evidence.b) if in_a else (evidence.b, evidence.a)
            sides = own, loose[not in_a], {key: other[key] for key in loose[in_a]}
            classes = {} if in_a else evidence.b_classes
            found = list(fusions(*sides, classes) if what == "fused" else stacks(*sides))
            for doubt in dict.fromkeys(one.doubt for one in found):
                _explain(evidence, [one for one in found if one.doubt == doubt], what, in_a=in_a)


def _explain(evidence: Evidence, joins: Sequence[Join], what: str, *, in_a: bool) -> None:
    apart, whole = (evidence.a_name, evidence.b_name)[:: 1 if in_a else -1]
    where = listed(folded(dict.fromkeys(place_of(key)[0] for j in joins for key in j.parts)), 3)
    message = f"{where}: apart in {apart}, and {what} in {whole}"
    fields: dict[str, Any] = (
        {"advice": IN_BLOCKS, "assumes_blocks": True} if what == "fused" else {}
    )
    if doubt := joins[0].doubt:
        message, fields = f"{message}; {doubt}", {"certainty": "guess", "advice": SETTLE}
    own = evidence.a if in_a else evidence.b
    squares = [one.whole for one in joins if one.is_blind]
    if in_a:
        if not all(isinstance(own[key], LazyTensor) for one in joins for key in one.parts):
            return
        steps = rebuilds((Job(one.parts, (one.whole,)), one.transform) for one in joins)
        evidence.mend("regrouped", message, steps, **fields)
        evidence.of_squares.update(squares)
        return
    work = [(Job((one.whole,), one.parts), _undoing(one, own)) for one in joins]
    evidence.of_squares.update(squares)
    make_last(evidence, "regrouped", message, work, {j.whole: j.value for j in joins}, **fields)


def _undoing(one: Join, entries: Mapping[str, Any]) -> Transform:
    if isinstance(one.transform, Stack):
        return Unstack()
    sizes = tuple(entries[key].shape[one.transform.dim] for key in one.parts)
    return Split(one.transform.dim, sizes if len(set(sizes)) > 1 else None)


def make_last(
    evidence: Evidence,
    code: str,
    message: str,
    work: Sequence[tuple[Job, Transform]],
    stand_ins: Mapping[str, Any],
    **fields: Any,
) -> None:
    """Let each job's source stand in b for the keys that it makes, and do the jobs last."""
    real = evidence.b
    evidence.pretend({j.destinations: {j.sources[0]: stand_ins[j.sources[0]]} for j, _ in work})

    def finish() -> None:
        a = evidence.a
        # One of another size stays as it is, for the causes that explain sizes.
        own = [(job, how) for job, how in work if not evidence.is_a(job.sources[0], "shape")]
        for (key,), parts in (job for job, _ in work if evidence.is_a(job.sources[0], "shape")):
            evidence.stands_for.setdefault(key, []).extend(parts)
        evidence.pretend({j.sources: {key: real[key] for key in j.destinations} for j, _ in own})
        own = [(job, how) for job, how in own if _can(how, job, a)]
        for is_guess in (False, True):
            jobs = [pair for pair in own if (pair[0].sources[0] in evidence.guessed) == is_guess]
            if jobs:
                more = {**fields, "certainty": "guess"} if is_guess else fields
                evidence.mend(code, message, rebuilds(jobs), **more)

    evidence.last_steps.append(finish)


def _can(transform: Transform, job: Job, entries: Mapping[str, Any]) -> bool:
    value = entries.get(job.sources[0])
    if any(key in entries for key in job.destinations if key not in job.sources):
        return False
    try:
        return isinstance(value, LazyTensor) and bool(transform.make([value], job.destinations))
    except Unsuited:
        return False


def explain_regrouped(evidence: Evidence) -> None:
    """A module whose unmatched tensors hold equally many values on both sides."""
    if not evidence.is_loose_on_both_sides():
        return
    paths = [{path for key in side for path in ancestors(key)} for side in (evidence.a, evidence.b)]
    shared = paths[0] & paths[1]
    groups: dict[str, tuple[list[str], list[str]]] = {}
    for side, keys in enumerate((evidence.keys("unexpected"), evidence.keys("missing"))):
        for key in keys:
            module = next((path for path in ancestors(key) if path in shared), "")
            groups.setdefault(module, ([], []))[side].append(key)

    def size(entries: Mapping[str, Any], keys: list[str]) -> int:
        return sum(getattr(entries[key], "numel", 0) for key in keys)

    ours, theirs = [], []
    for in_a, in_b in groups.values():
        if len(in_a) != len(in_b) and 0 < size(evidence.a, in_a) == size(evidence.b, in_b):
            ours += in_a
            theirs += in_b
    message = (
        f"{listed(folded(evidence.stored(ours)), 2)} hold as many values as "
        f"{listed(folded(theirs), 2)}: probably the same weights, fused or split"
    )
    advice = (
        "no convention gives the order of the parts; `ckpttool port` finds it, or a recipe says it"
    )
    evidence.explain("regrouped", message, [*ours, *theirs], certainty="guess", advice=advice)
