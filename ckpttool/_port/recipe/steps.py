"""From copies between weights to steps: cut the old ones, turn the pieces, join and rename."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from ckpttool._base.keys import join, leaf, parent
from ckpttool._port.recipe.cutting import Box, Cut, Piece, cut, pieces, rearranging
from ckpttool._port.search.regions import Copy
from ckpttool._tensor.lazy import Shape
from ckpttool._weights.steps.base import Step
from ckpttool._weights.steps.complete import FillTies
from ckpttool._weights.steps.exclude import Drop
from ckpttool._weights.steps.rebuild import Job, rebuilds
from ckpttool._weights.steps.rename import Move
from ckpttool._weights.transforms.base import Transform, Unsuited
from ckpttool._weights.transforms.joins import Concat, Split, Stack, Unstack
from ckpttool._weights.transforms.rearrange import axis_names

_Work = defaultdict[int, list[tuple[Job, Transform]]]  # by the round in which it is done


def is_covered(shape: Shape, copies: Sequence[Copy]) -> bool:
    """Whether the copies make up a new weight, once over, in a way that steps can say."""
    return bool(copies) and None not in pieces(cut(shape, _new_boxes(dict(enumerate(copies)))))


def steps_for(
    copies: Sequence[Copy],
    old: Mapping[str, Shape],
    new: Mapping[str, Shape],
    others: Collection[str],
) -> list[Step]:
    """The `others` among the old keys stay; under `unused.`, if a new key has their name."""
    return _Writer(copies, old, new, others).steps()


def _new_boxes(copies: Mapping[int, Copy]) -> dict[int, Box]:
    return {n: Box(c.target_offset, c.sizes, c.target_strides) for n, c in copies.items()}


def _old_boxes(copies: Mapping[int, Copy]) -> dict[int, Box]:
    return {n: Box(c.source_offset, c.sizes, c.source_strides) for n, c in copies.items()}


class _Writer:
    def __init__(
        self,
        copies: Sequence[Copy],
        old: Mapping[str, Shape],
        new: Mapping[str, Shape],
        others: Collection[str],
    ) -> None:
        self._copies = copies
        by_source: dict[str, dict[int, Copy]] = {}
        by_target: dict[str, dict[int, Copy]] = {}
        for number, copy in enumerate(copies):
            by_source.setdefault(copy.source, {})[number] = copy
            by_target.setdefault(copy.target, {})[number] = copy
        self._names = {*by_source, *others}  # every name that is, or has been, in use
        self._targets = {key: cut(new[key], _new_boxes(own)) for key, own in by_target.items()}
        self._twins: dict[str, str] = {}
        self._sources: dict[str, Cut | Piece] = {}
        for key, own in by_source.items():
            self._add_source(key, old[key], own)
        self._pieces: dict[int, tuple[str, Piece]] = {}  # for each copy, as it is once cut
        self._unwanted: list[str] = []
        self._numbered: dict[str, str] = {}  # pieces that must be named as a stack's parts
        self._cuts, self._turns, self._joins = (_Work(list) for _ in range(3))
        self._others = {k: self._free(join("unused", k)) if k in by_target else k for k in others}

    def _add_source(self, key: str, shape: Shape, copies: Mapping[int, Copy]) -> None:
        """An old weight that two new ones need, as when they are tied no more, gets a twin."""
        if tree := cut(shape, _old_boxes(copies)):
            self._sources[key] = tree
            return
        for place, (number, copy) in enumerate(copies.items()):
            if not (tree := cut(shape, _old_boxes({number: copy}))):
                raise Unsuited(f"no splits give the part of {key} that {copy.target} needs")
            name = self._free(self._wanted(number) or key) if place else key
            self._sources[name] = tree
            self._twins.update({name: key} if place else {})

    def steps(self) -> list[Step]:
        for key, tree in self._sources.items():
            self._cut(key, tree, 0)
        self._names -= {key for key, tree in self._sources.items() if isinstance(tree, Cut)}
        moves = {self._built(key, tree, 0): key for key, tree in self._targets.items() if tree}
        moves = {old: new for old, new in {**moves, **self._others}.items() if old != new}
        steps: list[Step] = [FillTies(self._twins)]
        steps += (step for turn in sorted(self._cuts) for step in rebuilds(self._cuts[turn]))
        steps.append(Drop(tuple(self._unwanted)))
        steps += (step for turn in sorted(self._turns) for step in rebuilds(self._turns[turn]))
        steps.append(Move(self._numbered))
        steps += (step for turn in sorted(self._joins) for step in rebuilds(self._joins[turn]))
        return [*steps, Move(moves)]

    def _free(self, name: str) -> str:
        while name in self._names:
            name = join("ported", name)
        self._names.add(name)
        return name

    def _wanted(self, number: int) -> str | None:
        """The new key, if that copy is all of it."""
        target = self._copies[number].target
        return target if isinstance(self._targets[target], Piece) else None

    def _cut(self, name: str, tree: Cut | Piece | None, depth: int) -> None:
        if not isinstance(tree, Cut):
            self._pieces.update({tree.number: (name, tree)} if tree else {})
            self._unwanted += [] if tree else [name]
            return
        for turn, transform in enumerate(tree.first):
            self._cuts[4 * depth + turn].append((Job((name,), (name,)), transform))
        wanted = [self._wanted(p.number) if isinstance(p, Piece) else None for p in tree.parts]
        names = [w or own for w, own in zip(wanted, _part_names(name, tree), strict=True)]
        if tree.is_stack and not (_are_numbered(names) and self._names.isdisjoint(names)):
            names = _part_names(self._free(join("parts", name)), tree)
        names = list(map(self._free, names))
        sizes = tree.sizes if len(set(tree.sizes)) > 1 else None
        parting = Unstack(tree.dim) if tree.is_stack else Split(tree.dim, sizes)
        self._cuts[4 * depth + 3].append((Job((name,), tuple(names)), parting))
        for own, part in zip(names, tree.parts, strict=True):
            self._cut(own, part, depth + 1)

    def _built(self, wanted: str, tree: Cut | Piece | None, depth: int) -> str:
        """Plan the work that makes this part of a new weight. Returns the name that it then has."""
        assert tree, "only weights that are covered get here"
        if isinstance(tree, Piece):
            (name, piece), sizes = self._pieces[tree.number], self._copies[tree.number].sizes
            steps = list(zip(sizes, piece.strides, tree.strides, strict=True))
            for turn, transform in enumerate(rearranging(piece.shape, tree.shape, steps)):
                self._turns[turn].append((Job((name,), (name,)), transform))
            return name
        own = _part_names(join("parts", wanted) if tree.is_stack else wanted, tree)
        names = [self._built(n, part, depth + 1) for n, part in zip(own, tree.parts, strict=True)]
        if tree.is_stack and not _are_numbered(names):
            for place, part in enumerate(tree.parts):
                if isinstance(part, Piece):
                    old_name, names[place] = names[place], self._free(own[place])
                    self._numbered[old_name] = names[place]
        name = self._free(wanted)
        joining = Stack(tree.dim) if tree.is_stack else Concat(tree.dim)
        self._joins[-4 * depth].append((Job(tuple(names), (name,)), joining))
        for turn, transform in enumerate(tree.undone, 1):
            self._joins[turn - 4 * depth].append((Job((name,), (name,)), transform))
        return name


def _part_names(key: str, tree: Cut) -> list[str]:
    """`qkv.weight` has `qkv.part_a.weight`, so that one step serves the weight and the bias."""
    if tree.is_stack:
        return [join(key, str(number)) for number in range(len(tree.parts))]
    letters = axis_names(len(tree.parts))
    return [join(join(parent(key), f"part_{letter}"), leaf(key)) for letter in letters]


def _are_numbered(names: Sequence[str]) -> bool:
    """Whether they differ only in one number, which counts from 0."""
    first, second = names[:2]
    at = next(
        (at for at, pair in enumerate(zip(first, second, strict=False)) if len({*pair}) > 1), 0
    )
    return all(name == f"{first[:at]}{n}{first[at + 1 :]}" for n, name in enumerate(names))
