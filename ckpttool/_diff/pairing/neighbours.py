"""What the layers around a layer say about its partner."""

from collections.abc import Sequence

from ckpttool._base.keys import parent
from ckpttool._conventions.words import GENERIC
from ckpttool._diff.pairing.alike import Group, grouped, is_balanced
from ckpttool._diff.pairing.layers import Layer
from ckpttool._diff.pairing.order import Pairs

_MOST_SIBLINGS = 64


class Neighbours:
    """The layers of one side, by their parents."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._layers = layers
        self._by_parent: dict[str, list[Layer]] = {}
        for layer in layers:
            self._by_parent.setdefault(parent(layer.path), []).append(layer)

    def siblings(self, layer: Layer) -> list[Layer]:
        """None in a long list, where they say little."""
        found = self._by_parent.get(parent(layer.path), [])
        return [one for one in found if one is not layer] if len(found) <= _MOST_SIBLINGS else []

    def normed_by(self, norm: Layer) -> Layer | None:
        """The layer whose outputs a norm takes: the one before it, or a sibling of its number."""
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
