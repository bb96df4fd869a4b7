"""Pairing layers that have the same shapes, where their names and order leave one reading."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import takewhile

from ckpttool._base.keys import parent
from ckpttool._conventions import words
from ckpttool._conventions.words import GENERIC
from ckpttool._diff.pairing.layers import Layer, are_opposed
from ckpttool._diff.pairing.order import Pairs, in_sequence, relation

Group = tuple[list[Layer], list[Layer]]  # of a, and of b

_DEEPEST_TAIL = 6  # segments


def grouped(group: Group, mark: Callable[[Layer], Hashable]) -> dict[Hashable, Group]:
    """Group the layers of both sides by their mark."""
    groups: dict[Hashable, Group] = {}
    for side, layers in enumerate(group):
        for layer in layers:
            groups.setdefault(mark(layer), ([], []))[side].append(layer)
    return groups


def is_balanced(group: Group) -> bool:
    return len(group[0]) == len(group[1])


def solve(group: Group, depth: int = 0) -> Pairs:
    """Pair equally many layers on each side. Those with several readings are left out.

    Words that name a role decide first. Then there may be two readings: the one that keeps the
    blocks and lists as they are, and the one that follows the sequence. They must not disagree.
    """
    ours, theirs = group
    by_path = {layer.path: layer for layer in theirs}
    if len(ours) == 1 or by_path.keys() == {layer.path for layer in ours}:
        return {x: by_path.get(x.path, theirs[0]) for x in ours}
    if depth > 32:
        return {}
    shared = _telling_words(group)
    roles = shared - words.GENERIC - _numbered_words(group)
    for clues in (roles, shared, roles & frozenset().union(*words.OPPOSITES)):
        parts = _split(group, lambda layer, clues=clues: layer.words & clues)  # type: ignore[misc]
        if parts and (clues <= roles or frozenset() not in parts):
            return _each(parts, depth)
    if roles and not _split(group, lambda layer: layer.words & shared):
        return {}  # the names disagree among themselves
    if parts := _split(group, _numbered_name):
        return _checked(group, _each(parts, depth), parts.get(None), is_sure=None not in parts)
    for mark in (lambda layer: layer.words & shared or None, _own_number):
        if parts := _split(group, mark):
            return _checked(group, _each(parts, depth), parts.get(None))
    return _by_blocks(group, depth)


def _telling_words(group: Group) -> frozenset[str]:
    """Return the words that some layers have, and equally many on each side."""
    ours, theirs = (Counter(word for layer in side for word in layer.words) for side in group)
    return frozenset(w for w, count in ours.items() if count == theirs[w] < len(group[0]))


def _numbered_words(group: Group) -> set[str]:
    """Return the names of lists. They are weak evidence, as `stem, net.0` may be `net.0, head`."""
    ours, theirs = (
        {
            word
            for layer in side
            for one, after in zip(layer.segments, [*layer.segments[1:], None], strict=True)
            if one.numbers or (after and after.stem == "#")
            for word in one.words
        }
        for side in group
    )
    return ours & theirs


def _numbered_name(layer: Layer) -> Hashable:
    """Return the words and numbers of a layer's name, in which `norm1` equals `ln_1`."""
    last = layer.segments[-1]
    return (last.words, last.numbers) if last.words and last.numbers else None


def _own_number(layer: Layer) -> Hashable:
    last = layer.segments[-1]
    return last.numbers if last.words and last.numbers else None


def _split(group: Group, mark: Callable[[Layer], Hashable]) -> dict[Hashable, Group] | None:
    """Split the group by this mark, if each part then has equally many layers on both sides."""
    parts = grouped(group, mark)
    return parts if len(parts) > 1 and all(map(is_balanced, parts.values())) else None


def _each(parts: dict[Hashable, Group], depth: int) -> Pairs:
    return {x: y for part in parts.values() for x, y in solve(part, depth + 1).items()}


def _checked(group: Group, pairs: Pairs, rest: Group | None, *, is_sure: bool = False) -> Pairs:
    """Check some pairs against the layers' sequence, and return the reading that holds, if any.

    The layers in `rest` were paired only because no others were left.
    """
    if is_sure and len(pairs) == len(group[0]):
        return pairs
    sequence = in_sequence(*group)
    if rest and not all(_is_plausible(x, pairs[x], group) for x in rest[0] if x in pairs):
        return sequence or {}
    if sequence is None:
        return pairs
    return sequence if pairs.items() <= sequence.items() else {}


def _is_plausible(x: Layer, y: Layer, group: Group) -> bool:
    if are_opposed(x, y):
        return False
    if x.end == y.end:
        return bool(x.end or (x.words & y.words) - words.GENERIC or not x.has_matrix)
    end, other, side = (x.end, y, group[1]) if x.end else (y.end, x, group[0])
    if other.rank is None:
        return end > 0 and not x.has_matrix  # a norm outside the blocks is the final one
    return other is (max if end > 0 else min)(side, key=lambda layer: layer.rank or 0)


def _by_blocks(group: Group, depth: int) -> Pairs:
    """Pair `a.0.x` with `b.0.y`, and so for every block, where both sides number blocks alike."""
    lists: dict[Layer, list[Layer]] = {}  # by the first of each
    for side in group:
        for members, _ in grouped((side, []), _list_name).values():
            members.sort(key=lambda layer: layer.natural)
            lists[members[0]] = members
    firsts = ([x for x in group[0] if x in lists], [y for y in group[1] if y in lists])
    parts = grouped(firsts, lambda first: _numbering(lists[first]))
    is_plain = len(firsts[0]) in (1, len(group[0])) or not all(map(is_balanced, parts.values()))
    if is_plain or any(_are_stages(side) for mark, part in parts.items() if mark for side in part):
        return in_sequence(*group) or {}
    by_firsts = _each(parts, depth)
    pairs = {x: y for a, b in by_firsts.items() for x, y in zip(lists[a], lists[b], strict=True)}
    holders = [
        {_holder(x) for mark, part in parts.items() if mark for x in part[at]} for at in (0, 1)
    ]
    if len(holders[0]) != len(holders[1]):
        # Lists side by side may be the layers of each block, or may run one after the other.
        return pairs if pairs == in_sequence(*group) else {}
    found = _checked(group, pairs, parts.get(()))
    first_of = {layer: first for first, members in lists.items() for layer in members}
    mixes_lists = len({(first_of[x], first_of[y]) for x, y in found.items()}) > len(firsts[0])
    are_parallel = any(mark and len(part[0]) > 1 for mark, part in parts.items())
    return {} if mixes_lists and are_parallel else found


def _list_name(layer: Layer) -> Hashable:
    return tuple("#" if one.stem == "#" else one.text for one in layer.segments)


def _numbering(members: Sequence[Layer]) -> Hashable:
    """Return the indices that vary in a list of layers. A list of one has none."""
    indices = ([one.numbers for one in layer.segments if one.stem == "#"] for layer in members)
    return tuple(column for column in zip(*indices, strict=True) if len(set(column)) > 1)


def _holder(layer: Layer) -> str:
    """Return the path of the list that holds the layer."""
    return ".".join(one.text for one in takewhile(lambda one: one.stem != "#", layer.segments))


def _are_stages(firsts: Sequence[Layer]) -> bool:
    """Whether these lists run one after the other, as an encoder and a decoder do."""
    if len(firsts) < 2:
        return False
    found = relation(*firsts[:2])
    return _holder(firsts[0]) != _holder(firsts[1]) and bool(found and found.basis == "custom")


def by_endings(group: Group) -> Pairs:
    """For unequal numbers of layers: pair those whose paths end alike, as no other's does.

    `backbone.0.conv` is `0.conv`. A list may be shorter on one side, but must start alike.
    """
    pairs: Pairs = {}
    lists = [grouped((side, []), _list_name) for side in group]
    for length in (1000, *range(_DEEPEST_TAIL, 0, -1)):
        taken = set(pairs.values())
        left = [x for x in group[0] if x not in pairs], [y for y in group[1] if y not in taken]
        for ours, theirs in grouped(left, lambda one, n=length: _ending(one, n)).values():  # type: ignore[misc]
            if len(ours) == len(theirs) == 1:
                pairs[ours[0]] = theirs[0]
    by_lists: dict[tuple[Hashable, Hashable], Pairs] = {}
    for x, y in pairs.items():
        by_lists.setdefault((_list_name(x), _list_name(y)), {})[x] = y
    kept: Pairs = {}
    for names, own in by_lists.items():
        a, b = (sorted(lists[at][names[at]][0], key=lambda one: one.natural) for at in (0, 1))
        if names[0] == names[1] or all(own.get(x) is y for x, y in zip(a, b, strict=False)):
            kept.update(own)
    return kept


def _ending(layer: Layer, length: int) -> Hashable:
    numbers = tuple(one.numbers for one in layer.segments if one.stem == "#")
    return numbers, tuple((one.words, one.numbers) for one in layer.segments[-length:])


# What the layers around a layer say about its partner.

_MOST_SIBLINGS = 64


class Neighbours:
    """The layers of one side, by their parents."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._layers = layers
        self._by_parent: dict[str, list[Layer]] = {}
        for layer in layers:
            self._by_parent.setdefault(parent(layer.path), []).append(layer)

    def siblings(self, layer: Layer) -> list[Layer]:
        """Return the other layers with its parent. A long list says little, and gives none."""
        found = self._by_parent.get(parent(layer.path), [])
        return [one for one in found if one is not layer] if len(found) <= _MOST_SIBLINGS else []

    def normed_by(self, norm: Layer) -> Layer | None:
        """Return the layer that feeds a norm: the one before it, or a sibling with its number."""
        near = self.siblings(norm) if not norm.rank else [self._layers[norm.rank - 1]]
        near = [one for one in near if one.has_matrix and one.outputs == norm.outputs]
        if norm.rank is None:
            own = norm.segments[-1]
            wanted = (own.numbers[0] - 1,) if own.stem == "#" else own.numbers
            near = [one for one in near if one.segments[-1].numbers == wanted]
        return near[0] if len(near) == 1 and not norm.has_matrix else None


def norms_of_pairs(group: Group, pairs: Pairs, sides: Sequence[Neighbours]) -> Pairs:
    """Pair alike norms as the layers before them are paired, if that settles every one."""
    marks: dict[Layer, Layer | None] = {y: sides[1].normed_by(y) for y in group[1]}
    marks.update((x, (own := sides[0].normed_by(x)) and pairs.get(own)) for x in group[0])
    parts = grouped(group, marks.__getitem__)
    if None in parts or not all(is_balanced(part) and len(part[0]) == 1 for part in parts.values()):
        return {}
    return {ours[0]: theirs[0] for ours, theirs in parts.values()}


def may_have_passed_its_name_on(x: Layer, y: Layer, sides: Sequence[Neighbours]) -> bool:
    """Whether a sibling that keeps its name may be another layer now: `fc, out` to `hidden, fc`."""
    if x.path == y.path or (x.words & y.words) - GENERIC:
        return False
    theirs = {one.path: one for one in sides[1].siblings(y) if one.sizes == y.sizes}
    kept = [(one, theirs[one.path]) for one in sides[0].siblings(x) if one.path in theirs]
    if x.rank is None or y.rank is None:
        return x.end != y.end and any(not one.segments[-1].numbers for one, _ in kept)
    ranks = [(ours.rank or 0, other.rank or 0) for ours, other in kept]
    if ranks != sorted(ranks, key=lambda pair: pair[1]):
        return False  # the order of declaring changed anyway, so it says nothing
    return any((x.rank < ours) != (y.rank < other) for ours, other in ranks)
