"""Whether layers of one shape may be paired by their order, on the evidence of both sides."""

from collections.abc import Sequence
from itertools import pairwise

from ckpttool._conventions import words
from ckpttool._diff.pairing import order
from ckpttool._diff.pairing.layers import Layer, end_of
from ckpttool._fit.foreign.layered import layouts
from ckpttool._fit.foreign.layered.layouts import ForeignLayer
from ckpttool._fit.foreign.layered.seats import Seat, is_in_order
from ckpttool._fit.target import Target

_SHORTCUTS = frozenset({"downsample", "residual", "identity"})
_INSIDE = frozenset({"hidden", "mid"})


class Turns:
    """The target's seats, and what their names and sizes say of the order in which they run."""

    def __init__(self, layers: Sequence[ForeignLayer], every: Sequence[Seat], target: Target):
        self._every, self._target = every, target
        self._places = {layer: place for place, layer in enumerate(layers)}
        self._is_in_order = is_in_order(target)
        self._are_parallel = order.parallel_among([seat.layer for seat in every])

    def agree(self, layers: Sequence[ForeignLayer], seats: Sequence[Seat]) -> bool:
        """Whether nothing speaks against giving these layers these seats, one after the other."""
        is_a_chain = len({layer.node for layer in layers} - {None}) == len(layers)
        return all(
            self._leads(x, y, is_a_chain=is_a_chain) and self._is_shown(first, second, x, y)
            for (first, x), (second, y) in pairwise(zip(layers, seats, strict=True))
        )

    def _leads(self, x: Seat, y: Seat, *, is_a_chain: bool) -> bool:
        found = order.relation(x.layer, y.layer)
        if found.sign > 0 if found else not self._is_in_order:
            return False
        if (at := _parting(x.layer, y.layer)) is None:
            return True
        parting = [seat.layer.segments[at] for seat in (x, y)]
        if found and found.basis == "number" and parting[0].words & words.MAY_COUNT_DOWN:
            return False
        if not found and self._may_be_declared_early(x, y, at):
            return False
        bases = (self._target.settings.get(_holder(one, at), {}).get("base") for one in (x, y))
        if not (found and found.basis != "number") and all(one == "ModuleList" for one in bases):
            return False  # two lists may well take turns
        if is_a_chain or len(x.weight) < 2:
            return True
        is_a_shortcut = any(one.words & _SHORTCUTS for one in parting)
        return not is_a_shortcut and not self._are_parallel(x.layer, y.layer)

    def _may_be_declared_early(self, x: Seat, y: Seat, at: int) -> bool:
        """Whether x may run last: a lone layer before a list, or one before the last `hidden`."""
        ours, theirs = x.layer.segments[at:], y.layer.segments[at:]
        if ours[1:] or ours[0].numbers or ours[0].words & _INSIDE:
            return False
        if y is self._every[-1] and theirs[0].words & _INSIDE:
            return True
        before = self._every[x.rank - 1].kind if x.rank else None
        is_in_a_stem = x.kind == layouts.NORM and before == layouts.CONVOLUTION
        return bool(theirs[1:]) and theirs[1].stem == "#" and not is_in_a_stem

    def _is_shown(self, first: ForeignLayer, second: ForeignLayer, x: Seat, y: Seat) -> bool:
        """Whether the file shows that the first feeds the second, or else the target does."""
        depth, at = _parting(first.by_path, second.by_path), _parting(x.layer, y.layer)
        if first.node and second.node and first.node is not second.node:
            return True
        if depth is None or at is None:
            return True
        numbering = first.numbering.get(depth)
        if numbering in (layouts.AS_RUN, layouts.DISPUTED):
            return numbering == layouts.AS_RUN
        if _may_count_down(first, x, depth) or _may_count_down(second, y, depth):
            return False
        found = order.relation(x.layer, y.layer)
        ends = {end_of(one.by_path.segments[depth]) for one in (first, second)}
        if first.rank is None and len(ends) > 1 and not (found and found.basis == "custom"):
            return False  # an `embedding` may be the last layer, and a `head` the first
        if not found:
            # Two parts that are built alike, under names that give no order, may be two towers.
            is_placed = x.layer.segments[at].words & {*_INSIDE, "self"}
            return bool(is_placed) or self._parts(x, at) != self._parts(y, at)
        is_a_lone_norm = len(x.weight) < 2 and not x.layer.segments[at + 1 :]
        if numbering == layouts.AS_DECLARED and is_a_lone_norm and found.basis != "index":
            # No sizes show where a norm runs, but a list of all the layers may.
            gap = self._places[second] - self._places[first]
            return first.rank is not None and gap == y.rank - x.rank
        return True

    def _parts(self, seat: Seat, at: int) -> list[object]:
        """The kinds and shapes of all seats in the module that holds this one at that depth."""
        start = f"{_holder(seat, at)}."
        inside = (one for one in self._every if f"{one.layer.path}.".startswith(start))
        return [(one.kind, one.shapes) for one in inside]


def _parting(x: Layer, y: Layer) -> int | None:
    """The depth at which two paths first differ."""
    pairs = zip(x.segments, y.segments, strict=False)
    return next((at for at, (ours, theirs) in enumerate(pairs) if ours != theirs), None)


def _holder(seat: Seat, at: int) -> str:
    return ".".join(seat.layer.path.split(".")[: at + 1])


def _may_count_down(layer: ForeignLayer, seat: Seat, depth: int) -> bool:
    """Whether the file has a name such as `up2` there, and the seat has not the same."""
    own = layer.by_path.segments[depth]
    if not own.numbers or not (marks := own.words & words.MAY_COUNT_DOWN):
        return False
    return not (marks <= seat.layer.words and own.numbers[0] in seat.layer.numbers)
