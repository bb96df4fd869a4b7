"""Between two files with the same weights: what was joined, split or rearranged, by its values."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import count

from ckpttool._base.keys import folded
from ckpttool._base.text import listed
from ckpttool._diff.evidence import Evidence
from ckpttool._diff.pairing.by_values import Assembly, Finder, for_the_bias
from ckpttool._tensor.equality import first_element
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._weights.steps.base import Step
from ckpttool._weights.steps.rebuild import Job, in_place, rebuilds
from ckpttool._weights.transforms.base import Transform
from ckpttool._weights.transforms.joins import Concat, Split
from ckpttool._weights.transforms.rearrange import Rearrange


def explain_moved_values(evidence: Evidence, equal: Mapping[str, str]) -> dict[str, str]:
    """Mend all that values prove, but for the names. Returns the moves that are still needed.

    `equal` are the pairs that hold the same bytes as they are.
    """
    taken = set(equal.values())
    ours = _tensors(evidence.a, (key for key in evidence.changes if key not in equal))
    theirs = _tensors(evidence.b, (key for key in evidence.changes if key not in taken))
    if not ours or not theirs:
        return {}
    firsts = {id(tensor): first_element(tensor) for tensor in (*ours.values(), *theirs.values())}
    joins = list(Finder(ours, theirs, firsts).assemblies(joined_only=False))
    for one in joins:
        for key in one.parts:
            del ours[key]
        del theirs[one.whole]
    splits = list(Finder(theirs, ours, firsts).assemblies(joined_only=True))
    if not joins and not splits:
        return {}
    a, b = (_tensors(side, side, 1) for side in (evidence.a, evidence.b))
    joins += filter(None, [for_the_bias(one, a, b) for one in joins])
    splits += filter(None, [for_the_bias(one, b, a) for one in splits])
    turned = [one for one in joins if len(one.parts) == 1]
    moves = {one.parts[0]: one.whole for one in turned}
    if steps := _in_turn({one.parts[0]: one.before[0] for one in turned}):
        keys = [one.parts[0] for one in turned if one.before[0]]
        evidence.held.update(keys)
        message = f"{listed(folded(keys), 3)}: the same values, transposed or in another order"
        evidence.mend("transposed", message, steps, certainty="proven")
    if (joins := [one for one in joins if len(one.parts) > 1]) or splits:
        moves.update(_explain_regrouped(evidence, joins, splits))
    return moves


def _tensors(
    side: Mapping[str, object], keys: Iterable[str], rank: int = 2
) -> dict[str, LazyTensor]:
    values = ((key, side.get(key)) for key in keys)
    return {
        key: value
        for key, value in values
        if isinstance(value, LazyTensor) and len(value.shape) >= rank
        and value.dtype.kind != "opaque" and value.numel >= 2 * rank
    }  # fmt: skip


def _in_turn(turns: Mapping[str, Sequence[Rearrange]]) -> list[Step]:
    """Steps that give each key its first rearrangement, then its second."""
    rounds = range(max(map(len, turns.values()), default=0))
    return [s for n in rounds for s in in_place({k: t[n] for k, t in turns.items() if t[n:]})]


def _undone(turns: Sequence[Rearrange]) -> list[Rearrange]:
    return [turn.inverse() for turn in reversed(turns)]


def _explain_regrouped(
    evidence: Evidence, joins: Sequence[Assembly], splits: Sequence[Assembly]
) -> dict[str, str]:
    before: dict[str, Sequence[Rearrange]] = {}
    after: dict[str, Sequence[Rearrange]] = {}
    work: list[tuple[Job, Transform]] = []
    moves: dict[str, str] = {}

    def free(key: str, own: Collection[str]) -> str:
        """The key itself, or a name for the time until its holder has moved."""
        if key in evidence.a and key not in own:
            names = (f"new{'_' * n}.{key}" for n in count())
            name = next(one for one in names if one not in evidence.a and one not in evidence.b)
            moves[name] = key
            return name
        moves[key] = key
        return key

    for one in joins:
        before.update(zip(one.parts, one.before, strict=True))
        after[whole := free(one.whole, one.parts)] = one.after
        work.append((Job(tuple(one.parts), (whole,)), Concat(one.dim)))
    for one in splits:
        before[one.whole] = _undone(one.after)
        parts = tuple(free(key, [one.whole]) for key in one.parts)
        after.update(zip(parts, map(_undone, one.before), strict=True))
        sizes = []
        for key, turns in zip(one.parts, one.before, strict=True):
            tensor = evidence.b[key]
            for turn in turns:
                (tensor,) = turn.make([tensor], [key])
            sizes.append(tensor.shape[one.dim])
        cut = Split(one.dim, tuple(sizes) if len(set(sizes)) > 1 else None)
        work.append((Job((one.whole,), parts), cut))
    sources = [key for job, _ in work for key in job.sources]
    evidence.held.update(sources)
    message = f"{listed(folded(sources), 3)}: the same values, fused or split"
    steps = [*_in_turn(before), *rebuilds(work), *_in_turn(after)]
    evidence.mend("regrouped", message, steps, certainty="proven")
    return moves
