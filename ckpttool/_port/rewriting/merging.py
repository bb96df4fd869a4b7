"""Which groups of layers count as one, and the steps between a group and that one layer."""

import difflib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckpttool._base.keys import join, parent
from ckpttool._conventions.norms import MEAN
from ckpttool._port.recipe.steps import rearranging
from ckpttool._port.rewriting.branches import Branch, Group, Linear, Normed, widest
from ckpttool._weights.steps.base import Step
from ckpttool._weights.steps.keys import Drop
from ckpttool._weights.steps.norms import FoldNorms
from ckpttool._weights.steps.rebuild import rebuilds
from ckpttool._weights.transforms.arithmetic import Chained, Padding, Times, Total
from ckpttool._weights.transforms.base import Task, Transform
from ckpttool._weights.transforms.joins import Zeros
from ckpttool._weights.transforms.norms import NeutralNorm, NormFold, PassThrough

_Work = list[tuple[Task, Transform]]


class Merged(NamedTuple):
    """A group that is taken as one layer, under the keys of its `main` branch."""

    main: Branch
    others: Group

    @property
    def layer(self) -> Linear:
        return self.main.layers[0]

    @property
    def last_norm(self) -> Normed | None:
        """The norm that follows the whole sum, if there is one."""
        return norm if (norm := self.main.norm) and norm.is_after_sum else None

    def without_last_norm(self) -> "Merged":
        return self._replace(main=self.main._replace(norm=None)) if self.last_norm else self

    @property
    def bias(self) -> str | None:
        """The key of the one layer's bias, if it has any."""
        branches = self.main, *self.others
        has_one = any(one.norm or any(layer.bias for layer in one.layers) for one in branches)
        return self.layer.bias or (join(parent(self.layer.weight), "bias") if has_one else None)


def to_merge(old: Sequence[Group], new: Sequence[Group]) -> tuple[list[Merged], list[Merged]]:
    """What each model has in several parts, and the other in one. What both have alike stays."""
    ours, theirs = _sums(old, new), [one for one in _sums(new, old) if _can_be_undone(one)]
    singles = _singles(old, ours), _singles(new, theirs)
    before, after = ([math.prod(one.layer.shape) for one in side] for side in singles)
    blocks = difflib.SequenceMatcher(None, before, after, autojunk=False).get_matching_blocks()
    pairs = [(a + step, b + step) for a, b, count in blocks for step in range(count)]
    norms = [sum(bool(one.main.norm) for one in side) for side in singles]
    found: tuple[list[Merged], list[Merged]] = [], []
    for side, (own, other) in enumerate((singles, singles[::-1])):
        partners = {pair[side]: pair[1 - side] for pair in pairs}
        for at, one in enumerate(own):
            partner = other[partners[at]] if at in partners else None
            is_lone = (
                not partner.main.norm or (partner.others and not partner.last_norm)
                if partner
                else norms[side] > norms[1 - side]
            )
            # If the other model has no norm at all, the order of the layers does not matter.
            is_lone = is_lone or not norms[1 - side]
            if one.others or (one.main.norm and is_lone):
                found[side].append(one if is_lone else one.without_last_norm())
    return found[0], [one for one in found[1] if _can_be_undone(one)]


def _outline(group: Group) -> tuple[tuple[int, ...], ...]:
    return tuple(sorted(tuple(math.prod(x.shape) for x in one.layers) for one in group))


def _sums(own: Sequence[Group], other: Sequence[Group]) -> list[Merged]:
    shared = Counter(map(_outline, other))
    sums = (group for group in own if group[1:] and not shared[_outline(group)])
    return [merged for group in sums if (merged := _as_one(group))]


def _as_one(group: Group) -> Merged | None:
    """The widest layer takes in the others, if theirs lie in its middle."""
    if not (main := widest(group)):
        return None
    wide, others = main.layers[0], tuple(one for one in group if one is not main)
    for layer in (one.layers[0] for one in others if one.layers):
        gaps = [a - b for a, b in zip(wide.shape[2:], layer.shape[2:], strict=False)]
        is_within = all(gap >= 0 and gap % 2 == 0 for gap in gaps)
        is_spaced = layer.dilation == wide.dilation or set(layer.shape[2:]) <= {1}
        if not (is_within and is_spaced and layer.geometry == wide.geometry) or layer.dim:
            return None
    is_odd = all(size % 2 for size in wide.shape[2:])
    return Merged(main, others) if is_odd or all(one.layers for one in others) else None


def _singles(groups: Sequence[Group], sums: Sequence[Merged]) -> list[Merged]:
    """Each layer in order, with its norm. A sum that is merged counts as one."""
    by_main, found = {one.main: one for one in sums}, []
    for group in groups:
        merged = [by_main[one] for one in group if one in by_main]
        found += merged or [
            Merged(one._replace(scale=1.0), ()).without_last_norm()
            for one in group
            if len(one.layers) == 1
        ]
    return found


def _can_be_undone(merged: Merged) -> bool:
    """Whether the one layer's values can go into the main branch, with the others silent."""
    has_room = not merged.bias or bool(merged.layer.bias or merged.main.norm)
    return has_room and all(map(silencing, merged.others)) and merged.main.scale == 1


def silencing(branch: Branch) -> dict[str, tuple[int, ...]]:
    """The keys that silence a branch if they are zero; none if it cannot be silenced."""
    if norm := branch.norm:
        return dict.fromkeys(norm.keys[:-2], (norm.channels,)) if len(norm.keys) == 4 else {}
    if not branch.layers:
        return {}
    last = branch.layers[-1]
    return {last.weight: last.shape} | ({last.bias: (last.outputs,)} if last.bias else {})


def steps_to_one(groups: Sequence[Merged]) -> Iterator[Step]:
    """From the groups' weights to those of their single layers."""
    made: _Work = []
    folds: dict[NormFold, list[tuple[str, str]]] = {}
    shaped: list[_Work] = [[], [], []]
    sums: _Work = []
    last_folds: dict[NormFold, list[tuple[str, str]]] = {}
    for whole in groups:
        if norm := whole.last_norm:
            fold = NormFold(norm.eps, whole.layer.dim)
            last_folds.setdefault(fold, []).append((norm.path, parent(whole.layer.weight)))
        merged = whole.without_last_norm()
        wide, weights, biases = merged.layer, list[str](), list[str]()
        for branch in (merged.main, *merged.others):
            if not branch.layers:
                shape = (*wide.shape[:2], *(1,) * len(wide.shape[2:]))
                weight = join(parent(wide.weight), f"{'skip_' * len(weights)}layer.weight")
                made.append((Task((wide.weight,), (wide.weight, weight)), PassThrough(shape)))
            else:
                weight, shape = branch.layers[-1].weight, branch.layers[0].shape
            if branch.layers[1:]:
                made.append((Task((weight, branch.layers[0].weight), (weight,)), Chained()))
            bias = branch.layers[-1].bias if branch.layers else None
            if branch.norm:
                fold = NormFold(branch.norm.eps, branch.layers[0].dim if branch.layers else 0)
                folds.setdefault(fold, []).append((branch.norm.path, parent(weight)))
                bias = join(parent(weight), "bias")
            for key in filter(None, (weight, bias)) if branch.scale != 1 else ():
                shaped[0].append((Task((key,), (key,)), Times(branch.scale)))
            if shape[2:] != wide.shape[2:]:
                around = (
                    0,
                    0,
                    *((a - b) // 2 for a, b in zip(wide.shape[2:], shape[2:], strict=True)),
                )
                shaped[1].append((Task((weight,), (weight,)), Padding(around, around)))
            if wide.dim and branch is not merged.main:  # an update of GPT-2's Conv1D
                rows, columns = wide.shape
                turns = rearranging(
                    (columns, rows), wide.shape, [(columns, rows, 1), (rows, 1, columns)]
                )
                shaped[2] += ((Task((weight,), (weight,)), turn) for turn in turns)
            weights.append(weight)
            biases += [bias] if bias else []
        if merged.bias and biases and merged.bias not in biases:
            made.append((Task((wide.weight,), (wide.weight, merged.bias)), Zeros(wide.outputs)))
            biases.insert(0, merged.bias)
        sums += ((Task(tuple(own), (own[0],)), Total()) for own in (weights, biases) if own[1:])
    yield from _in_rounds(made)
    yield from (FoldNorms(*item) for item in folds.items())
    for work in (*shaped, sums):
        yield from rebuilds(work)
    yield from (FoldNorms(*item) for item in last_folds.items())


def steps_to_groups(groups: Sequence[Merged]) -> Iterator[Step]:
    """The way back: a norm only adds the bias, and each other branch ends in zeros."""
    norms: _Work = []
    silent: _Work = []
    turns: _Work = []
    shifts: _Work = []
    unused: list[str] = []
    for merged in groups:
        wide, norm = merged.layer, merged.main.norm
        if norm and len(norm.keys) == 2:  # with no bias of its own, it shifts by its mean
            weight, bias, mean = (join(norm.path, name) for name in ("weight", "bias", MEAN))
            turns.append((Task((bias,), (bias,)), Times(-1.0)))
            shifts.append((Task((mean, bias), (mean,)), Total()))
            unused.append(weight)
        if norm and merged.bias:
            norms.append((NeutralNorm.task(merged.bias, norm.path), NeutralNorm(norm.eps)))
        lasts = [item for one in merged.others for item in silencing(one).items()]
        for key, shape in lasts + ([(wide.bias, (wide.outputs,))] if norm and wide.bias else []):
            size = math.prod(shape)
            silent.append((Task((wide.weight,), (wide.weight, key)), Zeros(size)))
            turns += (
                (Task((key,), (key,)), one) for one in rearranging((size,), shape, [(size, 1, 1)])
            )
    for work in (norms, silent, turns, shifts):
        yield from _in_rounds(work)
    yield from [Drop(tuple(unused))] * bool(unused)


def _in_rounds(work: _Work) -> Iterator[Step]:
    """One step takes a key only once."""
    rounds: dict[int, _Work] = {}
    taken = Counter[str]()
    for one in work:
        rounds.setdefault(taken[one[0].sources[0]], []).append(one)
        taken[one[0].sources[0]] += 1
    for own in rounds.values():
        yield from rebuilds(own)
