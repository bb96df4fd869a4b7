"""Between two files with the same weights: what was joined, split or rearranged, by its values.

Every such move keeps a tensor's first element first, which rules nearly all tensors out unread.
"""

import itertools
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

from ckpttool._base.keys import folded
from ckpttool._base.text import listed
from ckpttool._diff.evidence import Evidence
from ckpttool._diff.pairing.layers import place_of
from ckpttool._tensor.lazy import LazyTensor, without_ones
from ckpttool._tensor.tree import first_element, same_tensor
from ckpttool._weights.steps.base import Step, Unsuited
from ckpttool._weights.steps.rebuild import in_place, rebuilds
from ckpttool._weights.transforms.base import Task, Transform, transformed
from ckpttool._weights.transforms.joins import Concat, Split
from ckpttool._weights.transforms.rearrange import Rearrange

Tensors = Mapping[str, LazyTensor]

_TRANSPOSE = Rearrange.permuting((1, 0))
_MOST_RIVALS = 8  # tensors that start with the same element


class Assembly(NamedTuple):
    """How a tensor of one side is made of one or more of the other."""

    whole: str
    parts: list[str]
    before: list[list[Rearrange]]  # for each part, before they are joined
    dim: int = 0
    after: Sequence[Rearrange] = ()


class Finder:
    """Finds the `wholes` among the `parts`, and uses each tensor once."""

    def __init__(self, parts: Tensors, wholes: Tensors, firsts: Mapping[int, Hashable]) -> None:
        self._parts, self._wholes, self._firsts = dict(parts), wholes, firsts
        self._hashes: dict[int, list[Any]] = {}
        self._by_first: dict[Hashable, list[str]] = {}
        for key, tensor in parts.items():
            self._by_first.setdefault(firsts[id(tensor)], []).append(key)
        self._by_line: dict[int, list[tuple[str, int]]] | None = None

    def assemblies(self, *, joined_only: bool) -> Iterator[Assembly]:
        for key, whole in self._wholes.items():
            starts = self._by_first.get(self._firsts[id(whole)], ())
            rivals = [name for name in starts if name in self._parts][:_MOST_RIVALS]
            sizes = {name: self._parts[name].numel for name in rivals}
            alone = () if joined_only else (n for n in rivals if sizes[n] == whole.numel)
            found = [one for name in alone if (one := self._rearranged(name, key))]
            if not found and any(size < whole.numel for size in sizes.values()):
                found = list(itertools.islice(self._joined(key), 1))
            if len(found) == 1:  # equal tensors have no one partner
                for name in found[0].parts:
                    del self._parts[name]
                yield found[0]

    def _lines(self, tensor: LazyTensor) -> list[Any]:
        from ckpttool._diff.pairing import lines

        if id(tensor) not in self._hashes:
            self._hashes[id(tensor)] = lines.line_hashes(tensor)
        return self._hashes[id(tensor)]

    def _rearranged(self, name: str, key: str) -> Assembly | None:
        part, whole = self._parts[name], self._wholes[key]
        if self._lines(part)[0].sum() != self._lines(whole)[0].sum() or same_tensor(part, whole):
            return None
        tried = (Assembly(key, [name], [[turn]]) for turn in _turns(part, whole))
        by_lines = (
            self._arranged(key, [(name, own)], axis)
            for axis in range(len(self._lines(whole)))
            for own in range(len(self._lines(part)))
        )
        found = (one for one in itertools.chain(tried, by_lines) if one)
        return next((one for one in found if is_true(one, self._parts, whole)), None)

    def _joined(self, key: str) -> Iterator[Assembly]:
        if self._by_line is None:
            self._by_line = {}
            for name, part in self._parts.items():
                for axis, hashes in enumerate(self._lines(part)):
                    self._by_line.setdefault(int(hashes[0]), []).append((name, axis))
        whole = self._wholes[key]
        for axis, hashes in enumerate(self._lines(whole)):
            own = set(lines := hashes.tolist())
            starts = (one for line in dict.fromkeys(lines) for one in self._by_line.get(line, ()))
            inside = {
                name: at
                for name, at in starts
                if name in self._parts
                and own.issuperset(self._lines(self._parts[name])[at].tolist())
            }
            found = self._arranged(key, list(inside.items()), axis) if len(inside) > 1 else None
            if found and is_true(found, self._parts, whole):
                yield found

    def _arranged(self, key: str, parts: list[tuple[str, int]], axis: int) -> Assembly | None:
        """Find how the whole's rows (or columns, for `axis` 1) are made from those of the parts.

        Each part is given with the axis along which its own lines lie.
        """
        import numpy as np

        from ckpttool._diff.pairing import lines

        own = [self._lines(self._parts[name])[at] for name, at in parts]
        places = lines.places_of(self._lines(self._wholes[key])[axis], np.concatenate(own))
        if places is None:
            return None
        names = [name for name, _ in parts]
        before = [[_TRANSPOSE] * (at != axis) for _, at in parts]
        ends = list(itertools.accumulate(map(len, own), initial=0))
        blocks = [places[start:end] - start for start, end in itertools.pairwise(ends)]
        after: list[Rearrange] = []
        are_apart = all(block.min() == 0 and block.max() < len(block) for block in blocks)
        for block, turns in zip(blocks, before, strict=True) if are_apart else [(places, after)]:
            if (block != np.arange(len(block))).any():
                if (turn := lines.as_pattern(block)) is None:
                    return None
                turns.append(_along(turn, axis))
        return Assembly(key, names, before, axis, after)


def _along(turn: Rearrange, axis: int) -> Rearrange:
    """Return a permutation of the first axis as it is, or for `axis` 1, applied to the last."""
    sides = (f"... {side.replace('...', '').strip()}" for side in turn.pattern.split("->"))
    return Rearrange(" -> ".join(sides), turn.axes) if axis else turn


def _turns(part: LazyTensor, whole: LazyTensor) -> Iterator[Rearrange]:
    """Yield the ways to give a part the whole's shape by reordering, merging or splitting axes."""
    old, new = part.shape, whole.shape
    if old != new and without_ones(old) == without_ones(new):
        yield Rearrange.squeezing(old, new)
    for order in itertools.permutations(range(len(old))) if len(old) == len(new) <= 5 else ():
        if tuple(old[axis] for axis in order) == new and list(order) != sorted(order):
            yield Rearrange.permuting(order)
    if len(old) != len(new) and min(len(old), len(new)) == 2 and old[0] == new[0]:
        sizes = tuple(zip("bcdefgh", max(old, new, key=len)[1:], strict=False))
        names = " ".join(name for name, _ in sizes)
        flatten = Rearrange(f"a {names} -> a ({names})", sizes[1:])
        yield flatten if len(new) == 2 else flatten.inverse()


def is_true(assembly: Assembly, parts: Tensors, whole: LazyTensor) -> bool:
    """Whether assembling the parts in this way gives exactly the whole. This reads them."""
    key = assembly.whole
    try:
        turns = zip(assembly.parts, assembly.before, strict=True)
        pieces = [transformed(parts[name], own, key) for name, own in turns]
        (made,) = Concat(assembly.dim).make(pieces, [key]) if pieces[1:] else pieces
        return same_tensor(transformed(made, assembly.after, key), whole)
    except Unsuited:
        return False


def for_the_bias(assembly: Assembly, parts: Tensors, wholes: Tensors) -> Assembly | None:
    """Return the same assembly for the layers' biases, if it holds for them.

    A bias has too few values to find an assembly from.
    """
    keys = [assembly.whole, *assembly.parts]
    if any(place_of(key)[1] != "weight" for key in keys):
        return None
    whole, *own = (key.removesuffix("weight") + "bias" for key in keys)
    if whole not in wholes or not all(key in parts for key in own):
        return None
    before = [[turn for turn in turns if "..." in turn.pattern] for turns in assembly.before]
    found = Assembly(whole, own, before, 0, assembly.after)
    return found if is_true(found, parts, wholes[whole]) else None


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
    """Return the steps that give each key its first rearrangement, then its second, and so on."""
    rounds = range(max(map(len, turns.values()), default=0))
    return [s for n in rounds for s in in_place({k: t[n] for k, t in turns.items() if t[n:]})]


def _undone(turns: Sequence[Rearrange]) -> list[Rearrange]:
    return [turn.inverse() for turn in reversed(turns)]


def _explain_regrouped(
    evidence: Evidence, joins: Sequence[Assembly], splits: Sequence[Assembly]
) -> dict[str, str]:
    before: dict[str, Sequence[Rearrange]] = {}
    after: dict[str, Sequence[Rearrange]] = {}
    work: list[tuple[Task, Transform]] = []
    moves: dict[str, str] = {}

    def free(key: str, own: Collection[str]) -> str:
        """Return the key, or a temporary name if another tensor still holds it."""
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
        work.append((Task(tuple(one.parts), (whole,)), Concat(one.dim)))
    for one in splits:
        before[one.whole] = _undone(one.after)
        parts = tuple(free(key, [one.whole]) for key in one.parts)
        after.update(zip(parts, map(_undone, one.before), strict=True))
        turns = zip(one.parts, one.before, strict=True)
        sizes = [transformed(evidence.b[key], own, key).shape[one.dim] for key, own in turns]
        work.append((Task((one.whole,), parts), Split.into(sizes, one.dim)))
    sources = [key for task, _ in work for key in task.sources]
    evidence.held.update(sources)
    message = f"{listed(folded(sources), 3)}: the same values, fused or split"
    steps = [*_in_turn(before), *rebuilds(work), *_in_turn(after)]
    evidence.mend("regrouped", message, steps, certainty="proven")
    return moves
