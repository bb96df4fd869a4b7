"""Pairing the keys that only one side has, by shapes, names and order. It reads no values."""

from collections.abc import Collection, Hashable, Iterable
from itertools import pairwise, product
from operator import attrgetter
from typing import NamedTuple

from ckpttool._base.keys import ancestors, leaf
from ckpttool._conventions import words
from ckpttool._diff.pairing import alike, order
from ckpttool._diff.pairing.alike import (
    Group,
    Neighbours,
    may_have_passed_its_name_on,
    norms_of_pairs,
)
from ckpttool._diff.pairing.layers import (
    Layer,
    are_opposed,
    layers_of,
    place_of,
    template,
)
from ckpttool._diff.pairing.order import Pairs, by_order_alone, levels_in_doubt
from ckpttool._diff.pairing.shortcuts import (
    LooseKeys,
    has_namesakes,
    share_keys,
    under_another_prefix,
    under_other_indices,
)

_MARKS = attrgetter("shapes"), attrgetter("sizes")  # what two layers must have in common


class Pairing(NamedTuple):
    """Each maps a key of a to a key of b."""

    likely: dict[str, str]
    guessed: dict[str, str]  # the first of several readings
    rivals: list[tuple[list[str], list[str]]]  # layers of a, and those of b that each could be
    by_order: bool = False  # some likely pair rests on no name


def pair_by_names(a: LooseKeys, b: LooseKeys, *, equal: Collection[str] = ()) -> Pairing:
    """Pair the loose keys of a with those of b.

    A key that both sides have may move too, as in a shift, unless its values are `equal`.
    """
    if not equal and (shifted := under_other_indices(a, b)):
        return Pairing(shifted, {}, [], by_order=True)
    families = _shiftable(a, b) if share_keys(a, b) else ()
    unsettled = {
        key
        for key in (a.entries if families else ())
        if key in b.entries and key not in equal and template(place_of(key)[0]) in families
    }
    if not unsettled and not has_namesakes(a, b) and (moves := under_another_prefix(a, b)):
        return Pairing(moves, {}, [])
    return _Search(a, b, unsettled).run()


def _shiftable(a: LooseKeys, b: LooseKeys) -> set[str]:
    """The numbered families whose members may have other numbers in b.

    Those have a member on one side only, or lie in a list of small blocks that may have gained
    one at its start and lost one at its end: `stem, net.0` may be `net.0, head`.
    """
    loose = [[template(place_of(key)[0]) for key in side.loose] for side in (a, b)]
    families = {family for side in loose for family in side if "#" in family}
    if named := min(sum(".#" not in f".{family}" for family in side) for side in loose):
        lists: dict[str, list[str]] = {}  # the keys of each list's first block
        for key in a.entries:
            holder, found, _ = f".{key}".partition(".0.")
            if found and key in b.entries and "#" not in template(holder):
                lists.setdefault(holder, []).append(key)
        small = (keys for keys in lists.values() if len(keys) <= named)
        families.update(template(place_of(key)[0]) for keys in small for key in keys)
    return families


class _Search:
    """Pairs whole layers by their shapes, then by sizes in any order, and then single tensors."""

    def __init__(self, a: LooseKeys, b: LooseKeys, unsettled: set[str]) -> None:
        self._sides = a, b
        self._open = [{*side.loose, *unsettled} for side in self._sides]
        self._all = [layers_of(side.entries, side.entries) for side in self._sides]
        self._agree = order.mark_positions(self._all, [a.is_ordered(), b.is_ordered()])
        self._pairs: Pairs = {}
        self._crowded: set[Layer] = set()  # those with rivals of the same shapes

    def run(self) -> Pairing:
        for mark in _MARKS:
            self._round(alike.grouped(self._left(), mark).values())
        near = [Neighbours(layers) for layers in self._all]
        alone = (pair for pair in self._pairs.items() if pair[0] not in self._crowded)
        self._undo(pair for pair in alone if may_have_passed_its_name_on(*pair, near))
        for group in filter(alike.is_balanced, alike.grouped(self._left(), _MARKS[0]).values()):
            self._take(norms_of_pairs(group, self._pairs, near))
        self._take(_resized_embeddings(self._left()))
        # A layer's bias must not settle what the layer could not.
        open_groups = filter(alike.is_balanced, alike.grouped(self._left(), _MARKS[-1]).values())
        undecided = {layer for group in open_groups for side in group for layer in side}
        for mark in _MARKS:
            self._round(alike.grouped(self._left(by_tensor=True, but=undecided), mark).values())
        self._doubt_strangers()
        self._undo(by_order_alone(self._pairs, self._all))
        self._undo(levels_in_doubt(self._pairs, self._all[0]))
        moves = _key_moves(self._pairs)
        by_order = any(x in self._crowded and not _is_named(x, y) for x, y in self._pairs.items())
        guessed: dict[str, str] = {}
        rivals = []
        for by_tensor, mark in product((False, True), _MARKS):
            for group in alike.grouped(self._left(by_tensor=by_tensor), mark).values():
                if pairs := _first_reading(group):
                    self._take(pairs)
                    guessed.update(_key_moves(pairs))
                    rivals.append(([x.path for x in pairs], [y.path for y in pairs.values()]))
        a, b = self._sides
        settled = len(a.entries) - len(a.loose) + len(moves) + len(guessed)
        if 2 * settled < min(len(a.entries), len(b.entries)):  # another model, with a few alike
            named = {x: y for x, y in self._pairs.items() if _is_named(x, y)}
            return Pairing({o: n for o, n in _key_moves(named).items() if o in moves}, {}, [])
        return Pairing(moves, guessed, rivals, by_order)

    def _left(self, *, by_tensor: bool = False, but: Collection[Layer] = ()) -> Group:
        """Return the layers, or the parts of layers, that still lack a partner."""
        found: Group = [], []
        for side, layers, keys, left in zip(self._sides, self._all, self._open, found, strict=True):
            for layer in (layer for layer in layers if layer not in but):
                own = {name: key for name, key in layer.keys.items() if key in keys}
                if len(own) == len(layer.keys) and (len(own) == 1 or not by_tensor):
                    left.append(layer)
                    continue
                for part in (
                    [dict([one]) for one in own.items()] if by_tensor else [own] * bool(own)
                ):
                    left.append(Layer(layer.path, part, side.entries))
                    left[-1].position, left[-1].rank = layer.position, layer.rank
                    left[-1].has_matrix, left[-1].is_norm = layer.has_matrix, layer.is_norm
        return found

    def _round(self, groups: Iterable[Group]) -> None:
        found: Pairs = {}
        for group in groups:
            if not (group[0] and group[1]):
                continue
            if not alike.is_balanced(group):
                group = self._without_spares(group)
            found.update(
                alike.solve(group) if alike.is_balanced(group) else alike.by_endings(group)
            )
            self._crowded.update(group[0] if len(group[0]) > 1 else ())
        found = {x: y for x, y in found.items() if _are_of_one_kind(x, y)}
        opposed = {template(x.path) for x, y in found.items() if are_opposed(x, y)}
        doubted = opposed | (self._crossing({**self._pairs, **found}) if found else set())
        self._take({x: y for x, y in found.items() if template(x.path) not in doubted})

    def _take(self, pairs: Pairs) -> None:
        self._pairs.update(pairs)
        for x, y in pairs.items():
            self._open[0].difference_update(x.keys.values())
            self._open[1].difference_update(y.keys.values())

    def _without_spares(self, group: Group) -> Group:
        """Drop the layers that are tied to others, if both sides then have equally many."""
        ours, theirs = (
            [layer for layer in layers if not all(key in side.spare for key in layer.keys.values())]
            for layers, side in zip(group, self._sides, strict=True)
        )
        return (ours, theirs) if len(ours) == len(theirs) else group

    def _crossing(self, pairs: Pairs) -> set[str]:
        """Return the families of layers that these pairs would take out of their numbered order."""
        crowded = {template(x.path) for x in pairs if x in self._crowded}
        found = set()
        for side in (0, 1):
            in_order = sorted(pairs.items(), key=lambda pair: pair[side].natural)
            for (x, y), (next_x, next_y) in pairwise(in_order):
                ours = order.relation(x, next_x)
                theirs = ours and order.relation(y, next_y)
                if not ours or not theirs or ours.sign == theirs.sign:
                    continue
                if (
                    _share_a_role(x, y)
                    and _share_a_role(next_x, next_y)
                    and "index" not in (ours.basis, theirs.basis)
                ):
                    continue  # as Meta's w2 is `down` and its w3 is `up`
                both = {template(x.path), template(next_x.path)}
                could_be_transposed = x.sizes == next_x.sizes and x.shapes != next_x.shapes
                is_doubtful = could_be_transposed and (
                    x.position is None or x.position != y.position
                )
                if ours.basis == theirs.basis == "index" or is_doubtful:
                    found |= both
                elif "custom" not in (ours.basis, theirs.basis) and not self._agree:
                    found |= both & crowded
        return found

    def _doubt_strangers(self) -> None:
        """Undo the pairs that rest on shapes alone, within modules that have unpaired layers."""
        for side, left in enumerate(self._left()):
            last = self._all[side][-1:]
            over = _paths_above(
                one for one in left if one.has_matrix and one not in last and one.end < 1
            )
            if not over:
                continue
            named = [pair[side] for pair in self._pairs.items() if _is_named(*pair)]
            loose = {*self._sides[side].loose}
            kept = [one for one in self._all[side] if loose.isdisjoint(one.keys.values())]
            strange = over - _paths_above([*named, *kept])
            self._undo(
                pair
                for pair in self._pairs.items()
                if not _is_named(*pair) and not strange.isdisjoint(ancestors(pair[side].path))
            )

    def _undo(self, pairs: Iterable[tuple[Layer, Layer]]) -> None:
        for x, y in list(pairs):
            del self._pairs[x]
            self._open[0].update(x.keys.values())
            self._open[1].update(y.keys.values())


def _resized_embeddings(left: Group) -> Pairs:
    """Pair embeddings that have other numbers of rows, and the output layers that go with them."""

    def kind(layer: Layer) -> Hashable:
        own = layer.segments[-1].words
        is_table = own & {"embed", "token", "position"} and "patch" not in layer.words
        return ("position" in own, layer.width) if is_table and layer.has_matrix else None

    tables = [
        g for mark, g in alike.grouped(left, kind).items() if mark and len(g[0]) == len(g[1]) == 1
    ]
    pairs = {x: y for (x,), (y,) in tables if x.sizes != y.sizes}
    for x, y in list(pairs.items()):
        ours, theirs = (
            [
                one
                for one in side
                if one is not own and (one.outputs, one.width) == (own.outputs, own.width)
            ]
            for side, own in zip(left, (x, y), strict=True)
        )
        if len(ours) == len(theirs) == 1 and ours[0].keys.keys() == theirs[0].keys.keys():
            pairs[ours[0]] = theirs[0]
    return pairs


def _paths_above(layers: Iterable[Layer]) -> set[str]:
    return {path for layer in layers for path in ancestors(layer.path)}


def _is_named(x: Layer, y: Layer) -> bool:
    """Whether their names, and not only their shapes, say that they are the same layer."""
    if x.path == y.path or (x.words & y.words) - words.GENERIC:
        return True
    tails = ([(one.words, one.numbers) for one in layer.segments[-2:]] for layer in (x, y))
    return next(tails) == next(tails) or (leaf(x.path) == leaf(y.path) and bool(_own_role(x)))


def _share_a_role(x: Layer, y: Layer) -> bool:
    shared = x.segments[-1].words & y.segments[-1].words
    return any(shared & group for group in words.OPPOSITES)


def _own_role(layer: Layer) -> bool:
    last = layer.segments[-1]
    return bool(last.words and last.numbers)


def _first_reading(group: Group) -> Pairs:
    """Pair the layers in the order in which they come, if that renames any."""
    ours, theirs = (
        sorted(
            (layer for layer in side if not layer.words & words.EXCLUSIVE),
            key=lambda layer: (layer.rank or 0, layer.natural),
        )
        for side in group
    )
    if len(ours) != len(theirs) or {x.path for x in ours} == {y.path for y in theirs}:
        return {}
    pairs = dict(zip(ours, theirs, strict=True))
    return pairs if all(_are_of_one_kind(*pair) for pair in pairs.items()) else {}


def _are_of_one_kind(x: Layer, y: Layer) -> bool:
    """Whether they may be paired. A norm never is with a layer that has a matrix."""
    return not (x.is_norm and y.has_matrix) and not (y.is_norm and x.has_matrix)


def _key_moves(pairs: Pairs) -> dict[str, str]:
    moves: dict[str, str] = {}
    for x, y in pairs.items():
        if len(x.keys) == len(y.keys) == 1:
            moves.update(zip(x.keys.values(), y.keys.values(), strict=True))
        else:  # a counter that b lacks goes with its layer
            moves.update((k, y.keys.get(n, f"{y.path}.{n}")) for n, k in x.keys.items())
    return {old: new for old, new in moves.items() if old != new}
