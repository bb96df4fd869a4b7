"""Which groups of layers count as one, and the steps between a group and that one layer."""

import difflib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckpttool._base.keys import join, leaf, parent
from ckpttool._port.recipe.steps import rearranging
from ckpttool._port.rewriting.branches import Branch, Group, Linear
from ckpttool._weights.steps.base import Step
from ckpttool._weights.steps.norms import FoldNorms
from ckpttool._weights.steps.rebuild import rebuilds
from ckpttool._weights.transforms.arithmetic import Chained, Padding, Times, Total
from ckpttool._weights.transforms.base import Task, Transform
from ckpttool._weights.transforms.joins import Zeros
from ckpttool._weights.transforms.norms import NeutralNorm, NormFold, Passing

_Work = list[tuple[Task, Transform]]


class Merged(NamedTuple):
    """A group that is taken as one layer, under the keys of its `main` branch."""

    main: Branch
    others: Group

    @property
    def layer(self) -> Linear:
        return self.main.layers[0]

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
                not partner.main.norm or partner.others
                if partner
                else norms[side] > norms[1 - side]
            )
            # If the other model has no norm at all, the order of the layers does not matter.
            if one.others or (one.main.norm and (is_lone or not norms[1 - side])):
                found[side].append(one)
    return found[0], [one for one in found[1] if _can_be_undone(one)]


def _outline(group: Group) -> tuple[tuple[int, ...], ...]:
    return tuple(sorted(tuple(math.prod(x.shape) for x in one.layers) for one in group))


def _sums(own: Sequence[Group], other: Sequence[Group]) -> list[Merged]:
    shared = Counter(map(_outline, other))
    sums = (group for group in own if group[1:] and not shared[_outline(group)])
    return [merged for group in sums if (merged := _as_one(group))]


def _as_one(group: Group) -> Merged | None:
    """The widest layer takes in the others, if theirs lie in its middle."""
    plain = [
        one for one in group if len(one.layers) == 1 and leaf(one.layers[0].weight) == "weight"
    ]
    if not plain:
        return None
    main = max(plain, key=lambda one: math.prod(one.layers[0].shape))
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
            Merged(one._replace(scale=1.0), ()) for one in group if len(one.layers) == 1
        ]
    return found


def _can_be_undone(merged: Merged) -> bool:
    """Whether the one layer's values can go into the main branch, with the others silent."""
    is_affine = not merged.main.norm or len(merged.main.norm.keys) == 4
    are_plain = all(
        one.layers and not one.norm and not one.layers[-1].bias for one in merged.others
    )
    return is_affine and are_plain and merged.main.scale == 1


def steps_to_one(groups: Sequence[Merged]) -> Iterator[Step]:
    """From the groups' weights to those of their single layers."""
    made: _Work = []
    folds: dict[NormFold, list[tuple[str, str]]] = {}
    shaped: list[_Work] = [[], [], []]
    sums: _Work = []
    for merged in groups:
        wide, weights, biases = merged.layer, list[str](), list[str]()
        for branch in (merged.main, *merged.others):
            if not branch.layers:
                shape = (*wide.shape[:2], *(1,) * len(wide.shape[2:]))
                weight = join(parent(wide.weight), f"{'skip_' * len(weights)}layer.weight")
                made.append((Task((wide.weight,), (wide.weight, weight)), Passing(shape)))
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


def steps_to_groups(groups: Sequence[Merged]) -> Iterator[Step]:
    """The way back: a norm only adds the bias, and each other branch ends in zeros."""
    norms: _Work = []
    silent: _Work = []
    turns: _Work = []
    for merged in groups:
        wide, norm = merged.layer, merged.main.norm
        if norm and merged.bias:
            norms.append((NeutralNorm.task(merged.bias, norm.path), NeutralNorm(norm.eps)))
        lasts = [(one.layers[-1].weight, one.layers[-1].shape) for one in merged.others]
        for key, shape in lasts + ([(wide.bias, (wide.outputs,))] if norm and wide.bias else []):
            size = math.prod(shape)
            silent.append((Task((wide.weight,), (wide.weight, key)), Zeros(size)))
            turns += (
                (Task((key,), (key,)), one) for one in rearranging((size,), shape, [(size, 1, 1)])
            )
    for work in (norms, silent, turns):
        yield from _in_rounds(work)


def _in_rounds(work: _Work) -> Iterator[Step]:
    """One step takes a key only once."""
    rounds: dict[int, _Work] = {}
    taken = Counter[str]()
    for one in work:
        rounds.setdefault(taken[one[0].sources[0]], []).append(one)
        taken[one[0].sources[0]] += 1
    for own in rounds.values():
        yield from rebuilds(own)
