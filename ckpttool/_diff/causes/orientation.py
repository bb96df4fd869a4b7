"""Tensors whose axes are in another order, and the square ones whose shapes hide that."""

import itertools
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from ckpttool._base.keys import ancestors, folded, join, leaf, parent
from ckpttool._base.text import listed
from ckpttool._conventions.layouts import KERNELS
from ckpttool._conventions.names import EMBEDDING, POSITIONS
from ckpttool._diff.causes import constants
from ckpttool._diff.changes import SETTLE
from ckpttool._diff.evidence import Evidence
from ckpttool._diff.pairing.layers import place_of, shape_of, template
from ckpttool._tensor.lazy import LazyTensor, Shape, without_ones
from ckpttool._tensor.tree import same_value
from ckpttool._weights.steps.rebuild import in_place
from ckpttool._weights.transforms.rearrange import Rearrange

Order = tuple[int, ...]


def transposing(value: Any) -> Rearrange:
    """Return the rearrangement that swaps this tensor's last two axes."""
    *others, rows, columns = range(len(value.shape))
    return Rearrange.permuting((*others, columns, rows))


def explain_transposed(evidence: Evidence) -> None:
    a, b = evidence.a, evidence.b
    changed = [key for key in evidence.keys("shape") if _is_plain(a[key])]
    ones = [key for key in changed if _differ_in_ones(key, a[key].shape, b[key].shape)]
    readings = {
        key: possible
        for key in changed
        if len(without_ones(a[key].shape)) > 1
        and not _differ_in_ones(key, a[key].shape, b[key].shape)
        and not evidence.is_a(join(parent(key), "bias"), "shape")
        and (possible := _orders(a[key].shape, b[key].shape))
    }
    for own in _by_doubt(evidence, ones):
        turns = {key: Rearrange.squeezing(a[key].shape, b[key].shape) for key in own}
        message = f"{listed(folded(own), 3)}: the same but for dimensions of size 1"
        fields: dict[str, Any] = {"certainty": "guess"} if own[0] in evidence.guessed else {}
        evidence.mend("transposed", message, in_place(turns), **fields)
    if not readings:
        return
    orders, open_keys = _agreed(readings, a)
    squares, unsure = _Families(evidence, orders).squares()
    orders.update(squares)
    # Flags alone must never make a doubtful square fit, so one doubt holds all of them back.
    for own in [list(orders)] if unsure or open_keys else _by_doubt(evidence, list(orders)):
        message = f"{listed(folded(own), 3)}: "
        message += "transposed" if len(orders[own[0]]) == 2 else "its axes are in another order"
        also = [key for key in own if key in squares]
        if also:
            message += f"; so are the square {listed(folded(also), 2)}, as their family is"
        details: dict[str, Any] = {"also": also}
        if unsure or open_keys or own[0] in evidence.guessed:
            details["also"] = [*also, *unsure]
            details.update(_as_a_guess(unsure, {key: readings[key] for key in open_keys}))
            if unsure or open_keys:
                message += (
                    f"; no shape shows how {listed(folded([*unsure, *open_keys]), 2)} must be"
                )
        steps = in_place({key: Rearrange.permuting(orders[key]) for key in own})
        evidence.mend("transposed", message, steps, **details)


def _differ_in_ones(key: str, old: Shape, new: Shape) -> bool:
    """Whether the shapes differ only in dimensions of size 1 that carry no meaning.

    They do carry one in a kernel of 1 x 3 against 3 x 1, and in weight norm's `weight_g`.
    """
    is_plain = len(old) != len(new) or len(without_ones(old)) < 2
    return without_ones(old) == without_ones(new) and is_plain and place_of(key)[1] != "weight_g"


def _as_a_guess(
    unsure: Mapping[str, Order], open_keys: Mapping[str, Sequence[Order]]
) -> dict[str, Any]:
    turns = {key: Rearrange.permuting(order) for key, order in unsure.items()}
    alternatives = [("if these are in that order too, also", in_place(turns))] if turns else []
    turns = {
        key: Rearrange.permuting([first.index(axis) for axis in second])
        for key, (first, second, *_) in open_keys.items()
    }
    alternatives += [("if their equal axes are swapped, also", in_place(turns))] if turns else []
    return {"certainty": "guess", "alternatives": alternatives, "hint": SETTLE}


def _by_doubt(evidence: Evidence, keys: Sequence[str]) -> list[list[str]]:
    """Split the keys into those that rest on no guess and those that do. Empty groups go."""
    parts = ([key for key in keys if (key in evidence.guessed) == is_in] for is_in in (False, True))
    return list(filter(None, parts))


def _is_plain(value: Any) -> bool:
    return isinstance(value, LazyTensor) and value.dtype.kind != "opaque"


def _orders(old: Shape, new: Shape) -> list[Order]:
    """Return the permutations between two known layouts of a kernel that give the new shape."""
    if len(old) != len(new) or len(old) < 2:
        return []
    axes = {"k": list(range(2, len(old))), "i": [0], "o": [1]}
    names = ([axis for letter in layout for axis in axes[letter]] for layout in KERNELS)
    found = (tuple(map(before.index, after)) for before, after in itertools.permutations(names, 2))
    return [order for order in dict.fromkeys(found) if _permuted(old, order) == new]


def _permuted(shape: Shape, order: Order) -> Shape:
    return tuple(shape[axis] for axis in order)


def _effect(shape: Shape, order: Order) -> Order:
    return tuple(axis for axis in order if shape[axis] > 1)


def _agreed(
    readings: dict[str, list[Order]], a: Mapping[str, Any]
) -> tuple[dict[str, Order], list[str]]:
    """Choose each key's order of axes, and list the keys for which several remain.

    An order that suits all tensors of that rank is preferred.
    """
    common: dict[int, set[Order]] = {}
    for orders in readings.values():
        common.setdefault(len(orders[0]), set(orders)).intersection_update(orders)
    for key, orders in readings.items():
        shared = [order for order in orders if order in common[len(order)]] or orders
        readings[key] = list({_effect(a[key].shape, order): order for order in shared}.values())
    open_keys = [key for key, orders in readings.items() if len(orders) > 1]
    return {key: orders[0] for key, orders in readings.items()}, open_keys


def _own_name(key: str) -> str:
    """Return the layer's name: `c_proj` for `h.0.c_proj.weight`, and `net.#` for `net.3.weight`."""
    path = template(place_of(key)[0])
    return path if leaf(path) == "#" else leaf(path)


def _is_embedding(evidence: Evidence, *keys: str) -> bool:
    if "Embedding" in evidence.b_classes.get(parent(keys[0]), ""):
        return True
    return any(re.search(f"{POSITIONS}|{EMBEDDING}", _own_name(key)) for key in keys)


class _Families:
    """Decides whether square matrices are transposed, from similar layers that are not square."""

    def __init__(self, evidence: Evidence, turned: Mapping[str, Order]) -> None:
        self._evidence = evidence
        self._votes: dict[Hashable, set[Order | None]] = {}
        self._squares: dict[str, Order] = {}
        orders = {len(order): order for order in turned.values()}
        fixed = set(constants.among(list(evidence.a), evidence.a))
        for key, value in evidence.a.items():
            shape = shape_of(value) or ()
            if key not in turned and shape != shape_of(evidence.b.get(key)):
                continue
            if (order := orders.get(len(shape))) is None or not _is_plain(value) or key in fixed:
                continue
            if key not in turned and _is_embedding(evidence, key, *evidence.stored([key])):
                continue
            is_hidden = _permuted(shape, order) == shape or key in evidence.of_squares
            if key in turned or not is_hidden:
                for clue in self._clues(key):
                    self._votes.setdefault(clue, set()).add(turned.get(key))
            elif value.dtype.kind == "float" and list(own := _effect(shape, order)) != sorted(own):
                self._squares[key] = order

    def _clues(self, key: str) -> Iterator[tuple[Any, ...]]:
        """Yield what a layer may have in common with others, the most telling first."""
        (old,), path = self._evidence.stored([key]), template(place_of(key)[0])
        rank = len(self._evidence.a[key].shape)
        yield "names", rank, _own_name(key), _own_name(old)
        yield "new name", rank, _own_name(key)
        yield "old name", rank, _own_name(old)
        if parent(path):
            yield "parent", rank, parent(path)
        yield "class", rank, self._evidence.b_classes.get(parent(key))
        yield "moved", rank, _own_name(key) != _own_name(old) or leaf(key) != leaf(old)
        yield from (("block", rank, above) for above in ancestors(path) if above)

    def squares(self) -> tuple[dict[str, Order], dict[str, Order]]:
        """Return the square tensors that are surely transposed, and those that nothing decides."""
        evidence, sure, unsure = self._evidence, {}, {}
        for key, order in self._squares.items():
            if evidence.read_values and same_value(evidence.a[key], evidence.b[key]):
                continue
            is_turned = self._verdict(key)
            if is_turned and _permuted(shape := evidence.a[key].shape, order) == shape:
                sure[key] = order
            elif is_turned is not False:
                unsure[key] = order
        return sure, unsure

    def _verdict(self, key: str) -> bool | None:
        votes = [(clue, self._votes.get(clue, set())) for clue in self._clues(key)]
        ((kind, of_class),) = ((clue[2], own) for clue, own in votes if clue[0] == "class")
        if kind and not any(of_class):
            return False  # no layer of its class is turned
        for (name, *_), own in votes:
            if len(own) != 1:
                continue
            if own == {None} and name not in ("class", "moved"):
                return False
            # torch's own classes hold layers of any past, so only one of the user's is a family.
            is_family = name not in ("class", "moved", "block") or (
                name == "class" and kind and not kind.startswith("torch.")
            )
            if own != {None} and is_family:
                return True
        moved = next(own for clue, own in votes if clue[0] == "moved")
        return None if any(moved) or key in self._evidence.of_squares else False


def loose_squares(evidence: Evidence, moves: Mapping[str, str]) -> list[str]:
    """Return the moved square matrices that may also have been transposed.

    Those move without their bias, or between a layer and a bare tensor, as when `x @ w` becomes an
    `nn.Linear`. A similar layer that is not square, and was not transposed, settles the doubt.
    """
    a, b, squares, cleared = evidence.a, evidence.b, [], set()

    def kin(key: str) -> set[Hashable]:
        above = parent(template(place_of(key)[0]))
        return {("name", _own_name(key)), ("parent", above or key)}

    for old, new in moves.items():
        shape = shape_of(a[old]) or ()
        if len(shape) != 2 and not (len(shape) == 3 and old in evidence.flagless):
            continue
        if new not in b or not _is_loose(old, new, moves, evidence):
            continue
        if shape[-1] != shape[-2]:
            cleared |= kin(new)
        elif shape[-1] > 1 and _is_plain(a[old]) and not _is_embedding(evidence, new, old):
            squares.append(old)
    return [old for old in squares if cleared.isdisjoint(kin(moves[old]))]


def _is_loose(old: str, new: str, moves: Mapping[str, str], evidence: Evidence) -> bool:
    if old.endswith("weight") and new.endswith("weight"):
        ours, theirs = (key.removesuffix("weight") + "bias" for key in (old, new))
        return (
            ours in evidence.a
            and moves.get(ours, ours) != theirs
            and moves.get(ours, ours) in evidence.b
        )
    return ("weight" in leaf(old)) != ("weight" in leaf(new))
