"""Pairs whose names and shapes agree, but whose values are often laid out in another way."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from ckpttool._base.hints import Words
from ckpttool._base.keys import folded, leaf
from ckpttool._base.text import listed
from ckpttool._conventions import layouts
from ckpttool._diff.causes import orientation
from ckpttool._diff.changes import SETTLE
from ckpttool._diff.evidence import Evidence
from ckpttool._diff.pairing.blocks import FusedLayers
from ckpttool._diff.pairing.joins import fused_parts, may_be_fused
from ckpttool._diff.pairing.layers import place_of, shape_of
from ckpttool._weights.steps.base import Step
from ckpttool._weights.steps.rebuild import in_place
from ckpttool._weights.transforms.rearrange import Rearrange

Readings = list[tuple[str, Sequence[Step]]]

_HEAD_SIZES = (64, 128)


class Doubt(NamedTuple):
    code: str
    message: str
    keys: Sequence[str]  # of a
    alternatives: Callable[[Mapping[str, str]], Readings]  # from the moves that are made
    advice: Words = SETTLE


def doubts(evidence: Evidence, moves: Mapping[str, str]) -> list[Doubt]:
    found = []
    if squares := orientation.loose_squares(evidence, moves):
        message = (
            f"{listed(folded(squares), 3)}: square, and kept in another way as "
            f"{moves[squares[0]]}, so it may be transposed"
        )

        def transposed(own: Mapping[str, str]) -> Readings:
            turns = {new: orientation.transposing(evidence.b[new]) for new in own.values()}
            return [("if they are transposed, also", in_place(turns))]

        found.append(Doubt("transposed", message, squares, transposed))
    names = _renamed_attention(moves)
    if rotary := [
        old for old, pair in names.items() if sum(n in layouts.META_ROTARY for n in pair) == 1
    ]:
        message = (
            f"{listed(folded(rotary), 2)}: Meta's wq and wk may have their rows in another order "
            "than transformers' rotary embedding needs"
        )
        found.append(Doubt("transposed", message, rotary, lambda own: _rotary(evidence, own)))
    sides = evidence.fused_layers()
    if fused := [old for old in names if _may_be_fused_otherwise(old, moves[old], sides)]:
        message = (
            f"{listed(folded(fused), 2)} may have its parts in another order than "
            f"{moves[fused[0]]}, such as head by head"
        )
        found.append(Doubt("regrouped", message, fused, lambda own: []))
    return found


def _renamed_attention(moves: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    """The old and new names of renamed layers, where either may be fused or rotary."""
    if not may_be_fused(chain(moves, moves.values())):
        return {}
    pairs = ((old, (_name(old), _name(new))) for old, new in moves.items())
    return {old: (x, y) for old, (x, y) in pairs if x != y and may_be_fused((x, y))}


def _name(key: str) -> str:
    return leaf(place_of(key)[0])


def _may_be_fused_otherwise(old: str, new: str, sides: Sequence[FusedLayers]) -> bool:
    """Another name suggests other code, so each side must show that it has whole blocks."""
    ours, theirs = (fused_parts(_name(key)) for key in (old, new))
    if not ours or not theirs:
        return any(_name(key) in layouts.NOT_IN_BLOCKS for key in (old, new))
    return ours != theirs or not (sides[0].has_blocks(old) and sides[1].has_blocks(new))


def _rotary(evidence: Evidence, moves: Mapping[str, str]) -> Readings:
    moves = {old: new for old, new in moves.items() if shape_of(evidence.b.get(new))}
    rows = [(shape_of(evidence.b[new]) or (1,))[0] for new in moves.values()]
    stated = _stated_head_size(evidence)
    likely = [stated] if stated else _HEAD_SIZES
    sizes = [size for size in likely if not any(count % size for count in rows)]
    readings: Readings = []
    for size in sizes or sorted(rows)[:1]:
        turn = Rearrange(layouts.ROTARY_PATTERN, (("d", max(size // 2, 1)), ("two", 2)))
        turns = {
            n: turn if _name(o) in layouts.META_ROTARY else turn.inverse() for o, n in moves.items()
        }
        words = "between Meta's code and transformers, also this, " + (
            f"for the heads of {size} that params.json states"
            if size == stated
            else f"but only if a head has {size} rows; d must be half of its true number"
        )
        readings.append((words, in_place(turns)))
    return readings


def _stated_head_size(evidence: Evidence) -> int | None:
    params = (evidence.origin and evidence.origin.beside.settings_if_sound("params.json")) or {}
    size, width, heads = (params.get(name) for name in ("head_dim", "dim", "n_heads"))
    if size is None and type(width) is int and type(heads) is int and heads > 0:
        size = width // heads
    return size if type(size) is int and size > 1 else None
