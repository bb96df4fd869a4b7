"""Which foreign layer goes into which seat: by shapes, then by names, and then by order."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cmp_to_key, lru_cache
from itertools import combinations, pairwise

from ckpttool._base.keys import ancestors, leaf
from ckpttool._conventions import norms, words
from ckpttool._diff.pairing import order
from ckpttool._diff.pairing.layers import Layer, are_opposed
from ckpttool._fit.foreign.layered import layouts
from ckpttool._fit.foreign.layered.layouts import Conversion, ForeignLayer
from ckpttool._fit.foreign.layered.seats import Seat, is_in_order
from ckpttool._fit.foreign.layered.turns import Turns
from ckpttool._fit.target import Target
from ckpttool._tensor.lazy import Shape, without_ones

_Group = tuple[list[ForeignLayer], list[Seat]]  # as many of each, which all have the same shapes
_Mark = Callable[[str, Mapping[str, Shape]], Hashable]

_ROLES = sorted(frozenset().union(*words.OPPOSITES) - {"forward"})
_SIDE_BY_SIDE = words.ANY_ORDER | {"reverse"}
_WITHOUT_A_CLASS = {layouts.EMBEDDING: layouts.LINEAR, layouts.TRANSPOSED: layouts.CONVOLUTION,
                    layouts.SLOPE: layouts.NORM}  # fmt: skip


@dataclass
class Seated:
    seat: Seat
    conversion: Conversion
    others: Sequence[Conversion] = ()  # that would fit the target too
    rivals: Sequence[ForeignLayer] = ()  # with the same shapes, if no name told them apart
    is_guess: bool = False  # whether any of the rivals may be the right one


def seated(
    layers: Sequence[ForeignLayer], free: Sequence[Seat], every: Sequence[Seat], target: Target
) -> dict[ForeignLayer, Seated]:
    """Give each layer one of the `free` seats, where as many have its shapes on both sides."""
    return _Seating(layers, free, every, target).run()


def _exactly(kind: str, shapes: Mapping[str, Shape]) -> Hashable:
    if kind == layouts.NORM:  # Keras may switch a scale off, and torch may not
        return kind, frozenset(shapes.values()), norms.MEAN in shapes
    return kind, frozenset(shapes.items())


def _roughly(kind: str, shapes: Mapping[str, Shape]) -> Hashable:
    """Whatever the biases; and a convolution of one pixel is a Linear."""
    weight = shapes.get("weight", ())
    if kind in (layouts.LINEAR, layouts.CONVOLUTION) and not without_ones(weight[2:]):
        return layouts.LINEAR, weight[:2]
    return _exactly(kind, {name: one for name, one in shapes.items() if "bias" not in name})


class _Seating:
    def __init__(
        self,
        layers: Sequence[ForeignLayer],
        free: Sequence[Seat],
        every: Sequence[Seat],
        target: Target,
    ) -> None:
        self._layers, self._free, self._every, self._target = layers, free, every, target
        self._is_in_order = is_in_order(target)
        self._turns = Turns(layers, every, target)
        self._ways: dict[ForeignLayer, list[Conversion]] = {}
        self._found: dict[ForeignLayer, Seated] = {}

    def run(self) -> dict[ForeignLayer, Seated]:
        groups = [
            part
            for mark in (_exactly, _roughly)
            for group in self._groups(mark)
            for part in self._by_names(group)
        ]
        by_order = [*groups]
        while groups:
            tries = (one(groups) for one in (self._by_order, self._by_scopes, self._by_leaders))
            if (left := next((one for one in tries if one is not None), None)) is None:
                break
            groups = [group for group in left if group[0]]
        refuted = self._refuted(by_order)
        for layers, seats in groups:
            in_turn = sorted(layers, key=cmp_to_key(_relation))
            by_layer = {seat.layer: seat for seat in seats}
            named = order.by_names([*by_layer]) or by_layer
            self._take(in_turn, [by_layer[one] for one in named], layers, is_guess=True)
        for layers, _ in refuted:
            for layer in layers:
                self._found[layer].rivals, self._found[layer].is_guess = layers, True
        self._seat_the_head()
        return self._found

    def _groups(self, mark: _Mark) -> list[_Group]:
        """Group what is in no group yet. Those with unequal numbers are left for a rougher mark."""
        groups: dict[Hashable, _Group] = {}
        for seat in self._free:
            groups.setdefault(mark(seat.kind, seat.shapes), ([], []))[1].append(seat)
        ways = {}
        for layer in (layer for layer in self._layers if layer not in self._ways):
            fitting = [
                (groups[own], one)
                for one in layer.conversions
                if (own := mark(self._kind(one), one.shapes)) in groups
            ]
            named = [one for one in fitting if any(_is_named(layer, s) for s in one[0][1])]
            if fitting := named or fitting:
                fitting[0][0][0].append(layer)
                ways[layer] = list({tuple(one.work): one for _, one in fitting}.values())
        found = [(layers, seats) for layers, seats in groups.values() if len(layers) == len(seats)]
        self._ways.update((layer, ways[layer]) for layers, _ in found for layer in layers)
        taken = {seat for _, seats in found for seat in seats}
        self._free = [seat for seat in self._free if seat not in taken]
        return found

    def _kind(self, conversion: Conversion) -> str:
        kind = conversion.kind
        return kind if self._target.settings else _WITHOUT_A_CLASS.get(kind, kind)

    def _take(
        self,
        layers: Iterable[ForeignLayer],
        seats: Iterable[Seat],
        rivals: Sequence[ForeignLayer] = (),
        *,
        is_guess: bool = False,
    ) -> None:
        for layer, seat in zip(layers, seats, strict=True):
            first, *others = self._ways[layer]
            self._found[layer] = Seated(seat, first, others, rivals, is_guess)

    def _by_names(self, group: _Group) -> list[_Group]:
        """Seat the layers that shapes and names settle, and return the groups that are left."""
        layers, seats = group
        named = [[seat for seat in seats if _is_named(layer, seat)] for layer in layers]
        if all(len(own) == 1 for own in named) and len({own[0] for own in named}) == len(seats):
            seats = [own[0] for own in named]
        elif len(layers) > 1:
            marks: list[Callable[[Layer], Hashable]] = [
                lambda one, word=word: word in one.words  # type: ignore[misc]
                for word in _ROLES
            ]
            ways = [
                ([x.settings.get(name) for x in layers], [y.settings.get(name) for y in seats])
                for name in ("norm", "num_groups")
            ]
            for mark in (*marks, _own_name):
                ways.append(([mark(x.by_name) for x in layers], [mark(y.layer) for y in seats]))
            for ours, theirs in ways:
                if parts := _split(group, ours, theirs):
                    return [one for part in parts for one in self._by_names(part)]
            return [group]
        self._take(layers, seats)
        return []

    # Each of these returns the groups that it leaves, or None if it settles nothing.

    def _by_order(self, groups: list[_Group]) -> list[_Group] | None:
        left: list[_Group] = []
        for layers, seats in groups:
            in_turn = sorted(layers, key=cmp_to_key(_relation))
            is_settled = all(_relation(x, y) < 0 for x, y in pairwise(in_turn))
            if is_settled and self._run_in_turn(in_turn, seats):
                self._take(in_turn, seats, layers)
            else:
                left.append((layers, seats))
        return left if len(left) < len(groups) else None

    def _by_scopes(self, groups: list[_Group]) -> list[_Group] | None:
        """Keep a block's layers together, once some show which block of the target it is."""
        sizes = Counter(path for seat in self._every for path in ancestors(seat.layer.path))
        scopes: dict[str, list[ForeignLayer]] = {}
        for layer in self._layers:
            for path in filter(None, ancestors(layer.path)):
                scopes.setdefault(path, []).append(layer)
        ours: dict[ForeignLayer, set[str]] = {}
        for members in scopes.values():
            paths = [self._found[one].seat.layer.path for one in members if one in self._found]
            around = set.intersection(*({*ancestors(path)} for path in paths)) if paths else ()
            if blocks := [path for path in around if path and sizes[path] == len(members)]:
                for layer in members:
                    ours.setdefault(layer, set()).add(max(blocks, key=len))
        known = {path for own in ours.values() for path in own}
        left: list[_Group] = []
        for group in groups:
            marks = [frozenset(ours.get(layer, ())) for layer in group[0]]
            theirs = [frozenset(known.intersection(ancestors(s.layer.path))) for s in group[1]]
            left += _split(group, marks, theirs) or [group]
        return left if len(left) > len(groups) else None

    def _by_leaders(self, groups: list[_Group]) -> list[_Group] | None:
        """Seat a norm right after the layer that feeds it, if the target is declared so."""
        seats = [*self._every, None]
        after = {
            layer: seats[self._found[layer.follows].seat.rank + 1]
            for layer in self._layers
            if layer.follows in self._found and layer.follows
        }
        open_seats = {layer: own for layers, own in groups for layer in layers}
        open_seats |= {layer: [one.seat] for layer, one in self._found.items()}
        is_custom = all(seat in open_seats.get(layer, ()) for layer, seat in after.items())
        new = {layer: seat for layer, seat in after.items() if seat and layer not in self._found}
        if not (self._is_in_order and is_custom and new) or len({*new.values()}) < len(new):
            return None
        self._take(new, new.values())
        taken = set(new.values())
        return [
            ([x for x in layers if x not in new], [y for y in own if y not in taken])
            for layers, own in groups
        ]

    def _run_in_turn(self, layers: Sequence[ForeignLayer], seats: Sequence[Seat]) -> bool:
        """Whether nothing speaks against these seats' running in the order that they have."""
        for side in ([x.by_name for x in layers], [y.layer for y in seats]):
            if len({one.words & _SIDE_BY_SIDE for one in side}) > 1:
                return False
        if seats[1:] and seats[0].kind == layouts.PARAMETER:  # torch lists those apart
            return all(self._by_number(x, y) for x, y in pairwise(seats))
        paths = {_tokens(seat.layer.path): seat for seat in seats}
        for layer, seat in zip(layers, seats, strict=True):
            has_a_word = layer.name.replace("_", "").isalpha()
            namesake = paths.get(_tokens(layer.name), seat) if has_a_word else seat
            if namesake is not seat or (layers[1:] and are_opposed(layer.by_name, seat.layer)):
                return False
        return self._turns.agree(layers, seats)

    def _by_number(self, x: Seat, y: Seat) -> bool:
        found = order.relation(x.layer, y.layer)
        return bool(found and found.sign < 0 and found.basis != "custom")

    def _refuted(self, groups: list[_Group]) -> list[_Group]:
        """The groups whose order is in doubt, since the two sides' orders disagree elsewhere."""
        inversions = list(self._inversions())
        if not all(_are_in_turn([later, earlier]) for earlier, later in inversions):
            return groups
        # The target's names agree with the file, so only its order of declaring is unreliable.
        return [group for group in groups if inversions and not _are_in_turn(group[1])]

    def _inversions(self) -> Iterator[tuple[Seat, Seat]]:
        """The seats of two layers of one kind that have opposite orders on the two sides."""
        kinds: dict[str, list[ForeignLayer]] = {}
        for layer, one in sorted(self._found.items(), key=lambda item: item[1].seat.rank):
            if one.seat.kind != layouts.PARAMETER and not layer.by_name.words & _SIDE_BY_SIDE:
                kinds.setdefault(one.seat.kind, []).append(layer)
        for x, y in (pair for layers in kinds.values() for pair in combinations(layers, 2)):
            seats = self._found[x].seat, self._found[y].seat
            if _relation(x, y) > 0 and (self._is_in_order or self._by_number(*seats)):
                yield seats

    def _seat_the_head(self) -> None:
        """Seat a last layer with another number of outputs, so that it shows as a changed head."""
        left = [layer for layer in self._layers if layer not in self._found]
        if len(left) == 1 and self._free == self._every[-1:] and self._found:
            (seat,), ways = self._free, left[0].conversions
            if len(ways) == 1 and ways[0].kind == seat.kind == layouts.LINEAR:
                is_alike = ways[0].shapes["weight"][1:] == seat.weight[1:]
                self._found.update({left[0]: Seated(seat, ways[0])} if is_alike else {})


def _relation(x: ForeignLayer, y: ForeignLayer) -> int:
    """-1 if x runs before y, 1 if after, and 0 if the file does not show that."""
    if x.node and y.node and x.node is not y.node:
        return (y.node in x.node.upstream) - (x.node in y.node.upstream)
    found = order.relation(x.by_path, y.by_path)
    if found and x.made and y.made and x.made[0] == y.made[0] and x.made != y.made:
        # Layers that are listed in another order than they were made lie on two branches.
        return found.sign if (found.sign < 0) == (x.made < y.made) else 0
    if x.rank is None or y.rank is None or x.rank == y.rank:
        return found.sign if found else 0
    sign = -1 if x.rank < y.rank else 1
    return 0 if found and found.sign != sign else sign


def _are_in_turn(seats: Sequence[Seat]) -> bool:
    """Whether their names put the seats in this order."""
    relations = (order.relation(x.layer, y.layer) for x, y in pairwise(seats))
    return all(found and found.sign < 0 for found in relations)


def _split(
    group: _Group, ours: Sequence[Hashable], theirs: Sequence[Hashable]
) -> list[_Group] | None:
    """Split a group by these marks, if each part then has as many layers as seats."""
    if len(set(ours)) < 2 or Counter(ours) != Counter(theirs):
        return None
    parts: dict[Hashable, _Group] = {mark: ([], []) for mark in ours}
    for layer, mark in zip(group[0], ours, strict=True):
        parts[mark][0].append(layer)
    for seat, mark in zip(group[1], theirs, strict=True):
        parts[mark][1].append(seat)
    return list(parts.values())


@lru_cache(maxsize=1 << 14)
def _tokens(name: str) -> tuple[str, ...]:
    """The words and numbers of a name, in which `blocks_0.FC1` equals `blocks.0.fc_1`."""
    return tuple(re.findall(r"[a-z]+|[0-9]+", name.lower()))


def _own_name(layer: Layer) -> Hashable:
    return () if leaf(layer.path).isdigit() else _tokens(leaf(layer.path))


def _is_named(layer: ForeignLayer, seat: Seat) -> bool:
    """Whether one's name ends with all of the other's, and that is more than an index."""
    short, long = sorted((_tokens(layer.name), _tokens(seat.layer.path)), key=len)
    return not all(map(str.isdigit, short)) and long[-len(short) :] == short
