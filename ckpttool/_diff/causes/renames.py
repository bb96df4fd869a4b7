"""Keys that were renamed or moved, and the rules that would move them back."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from ckpttool._base.hints import phrase
from ckpttool._base.keys import folded, is_index, join, leaf, parent
from ckpttool._base.text import counted, listed
from ckpttool._conventions import layouts
from ckpttool._conventions.norms import HAND_WRITTEN
from ckpttool._diff.causes import constants, orientation
from ckpttool._diff.changes import SETTLE, kind_of_change
from ckpttool._diff.evidence import Evidence
from ckpttool._diff.pairing.by_names import Pairing, pair_by_names
from ckpttool._diff.pairing.joins import FusedLayers, fused_parts, may_be_fused
from ckpttool._diff.pairing.layers import place_of, shape_of
from ckpttool._diff.pairing.shortcuts import LooseKeys, companions, equal_tensors
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.tree import same_value
from ckpttool._weights.recipes.names import moves_by
from ckpttool._weights.rules import RenameRule
from ckpttool._weights.state_dict import tied_groups
from ckpttool._weights.steps.base import Step
from ckpttool._weights.steps.keys import Move, Rename
from ckpttool._weights.steps.rebuild import in_place
from ckpttool._weights.transforms.rearrange import Rearrange

Readings = list[tuple[str, Sequence[Step]]]

_HEAD_SIZES = (64, 128)


class Doubt(NamedTuple):
    """Pairs whose names and shapes agree, but whose values are often laid out in another way."""

    code: str
    message: str
    keys: Sequence[str]  # of a
    alternatives: Callable[[Mapping[str, str]], Readings]  # from the moves that are made


def _doubts_about(evidence: Evidence, moves: Mapping[str, str]) -> list[Doubt]:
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
    """Return the old and new names of the renamed layers that may be fused or rotary."""
    if not may_be_fused(chain(moves, moves.values())):
        return {}
    pairs = ((old, (_name(old), _name(new))) for old, new in moves.items())
    return {old: (x, y) for old, (x, y) in pairs if x != y and may_be_fused((x, y))}


def _name(key: str) -> str:
    return leaf(place_of(key)[0])


def _may_be_fused_otherwise(old: str, new: str, sides: Sequence[FusedLayers]) -> bool:
    """Whether a renamed fused layer may order its parts differently on the two sides.

    Another name suggests other code, so each side must show that it keeps the parts in whole
    blocks.
    """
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


def explain_renames(evidence: Evidence, proven: Mapping[str, str]) -> None:
    """Pair unexpected keys with missing ones. The `proven` pairs hold the same bytes."""
    sure = {**proven, **companions(proven, evidence.a, evidence.b)} if proven else {}
    pairing = _by_names(evidence, sure)
    doubts = _doubts_about(evidence, pairing.likely)
    doubted = {*evidence.guessed, *(key for doubt in doubts for key in doubt.keys)}
    moves = {**sure, **{old: new for old, new in pairing.likely.items() if old not in doubted}}
    moves = _without_collisions(moves, evidence.a)
    rest = {
        o: n for o, n in {**sure, **pairing.likely, **pairing.guessed}.items() if o not in moves
    }
    if moves:
        _explain_moves(evidence, moves, proven, pairing, staying={*rest, *evidence.guessed})
    if rest := _without_collisions(rest, evidence.a):
        _explain_guesses(evidence, rest, pairing, doubts)


def _by_names(evidence: Evidence, sure: Mapping[str, str]) -> Pairing:
    a, b = evidence.a, evidence.b
    if len(sure) == len(a) or not evidence.changes:
        return Pairing({}, {}, [])
    if sure:
        taken = set(sure.values())
        a = {key: value for key, value in a.items() if key not in sure}
        b = {key: value for key, value in b.items() if key not in taken}
    pending = evidence.changes
    ours, theirs = ([k for k in x if k not in y and k in pending] for x, y in ((a, b), (b, a)))
    ties = evidence.b_ties or tied_groups(b)
    filled = {key for group in ties if any(key in a for key in group) for key in group}
    if not ours or not (theirs := [key for key in theirs if key not in filled]):
        return Pairing({}, {}, [])
    sides, fixed = [], []
    for at, (entries, loose, groups) in enumerate([(a, ours, tied_groups(a)), (b, theirs, ties)]):
        # Constants are no part of any layer, and many are alike.
        fixed.append({key: entries[key] for key in constants.among(loose, entries)})
        if fixed[-1]:
            entries = {key: value for key, value in entries.items() if key not in fixed[-1]}
            loose = [key for key in loose if key in entries]
        spare = {key for group in groups for key in group[1:]}
        sides.append(LooseKeys(entries, loose, partial(evidence.is_ordered, at), spare))
    if not all(side.loose for side in sides):
        return Pairing({}, {}, [])
    equal = _equal_layers(evidence) if evidence.read_values else ()
    found = pair_by_names(sides[0], sides[1], equal=equal)
    if all(fixed):
        more = pair_by_names(*(LooseKeys(own, list(own), bool) for own in fixed))
        found.likely.update((o, n) for o, n in more.likely.items() if leaf(o) == leaf(n))
    return found


def _equal_layers(evidence: Evidence) -> set[str]:
    changed = set(map(parent, evidence.changes))
    return {key for key in evidence.a if key in evidence.b and parent(key) not in changed}


def _without_collisions(moves: dict[str, str], a: Collection[str]) -> dict[str, str]:
    """Return the moves whose new name is free, or belongs to a key that moves too."""
    coming_to = {new: old for old, new in moves.items()}
    moves = {old: new for new, old in coming_to.items()}
    staying = [new for new in coming_to if new in a and new not in moves]
    for key in staying:
        if coming_to.get(key) in moves:
            del moves[coming_to[key]]
            staying.append(coming_to[key])
    return moves


def _explain_moves(
    evidence: Evidence,
    moves: Mapping[str, str],
    proven: Collection[str],
    pairing: Pairing,
    staying: Collection[str],
) -> None:
    a, b = evidence.a, evidence.b
    rules = evidence.rules_for(moves, staying)
    carried = _carried_along(rules, moves, evidence)
    after = {**moves, **carried}
    if carried and len({after.get(key, key) for key in a}) < len(a):
        rules, carried = evidence.rules_for(moves, a), {}  # or they would collide
    # A key that lands on a name and shape of b is mended too.
    landed = (
        o for o, n in carried.items() if n in b and kind_of_change(a[o], b[n]) in (None, "dtype")
    )
    mended = {**moves, **{old: carried.pop(old) for old in list(landed)}}
    equal = sum(
        old in proven or (bool(proven) and new in b and same_value(a[old], b[new]))
        for old, new in mended.items()
    )
    is_shift = all(is_index(leaf(old)) and is_index(leaf(new)) for old, new in rules)
    what = "shifted in a Sequential" if is_shift else "renamed or moved"
    proof, advice = "equal bytes", None
    if equal < len(mended):
        proof = "names, shapes and order" if pairing.by_order else "names and shapes"
        proof += f" ({equal:,} with equal bytes)" if equal else ""
        advice = "check that each layer has the same role under its new name"
    example = " to ".join(
        next((p for p in moves.items() if p[0] not in evidence.flagless), next(iter(moves.items())))
    )
    mend_by_renaming(
        evidence,
        "shifted" if is_shift else "renamed",
        f"{counted(len(mended), 'key')} {what}, judging by {proof}, such as {example}",
        {**mended, **carried},
        rules=rules,
        carried=carried,
        certainty="proven" if equal == len(mended) else "likely",
        hint=advice,
    )


def mend_by_renaming(
    evidence: Evidence,
    code: str,
    message: str,
    moves: Mapping[str, str],
    *,
    rules: list[RenameRule] | None = None,
    **fields: Any,
) -> None:
    """Record a cause whose remedy is these moves, which the `rename` option can make too."""
    step = Move(moves, Rename.reasons, rules or evidence.rules_for(moves, evidence.a))
    if undone := evidence.spelling.undone(moves, evidence.b):
        fields["hint"] = phrase(
            "one of your {rename} rules moves {}, which was right as it was; remove that rule",
            undone[0],
        )
    evidence.mend(code, message, [step], with_options=not undone, **fields)


def _carried_along(
    rules: list[RenameRule], moves: Mapping[str, str], evidence: Evidence
) -> dict[str, str]:
    """Return the moves that the rules also make, of keys that have no partner in b."""
    others = [key for key in evidence.a if key not in moves and key not in evidence.b]
    spelt = evidence.spelling.of(others)
    moved, in_b = moves_by(rules, spelt), evidence.spelling.key_in_b() if others else {}
    seen = zip(others, map(moved.get, spelt), strict=True)
    return {key: in_b.get(new, new) for key, new in seen if new is not None}


def _explain_guesses(
    evidence: Evidence, moves: dict[str, str], pairing: Pairing, doubts: list[Doubt]
) -> None:
    for doubt in doubts:
        if own := _without_collisions({k: moves[k] for k in doubt.keys if k in moves}, evidence.a):
            moves = {old: new for old, new in moves.items() if old not in own}
            fields: dict[str, Any] = {"alternatives": doubt.alternatives(own), "hint": SETTLE}
            evidence.mend(doubt.code, doubt.message, [Move(own)], certainty="guess", **fields)
    if not (moves := _without_collisions(moves, evidence.a)):
        return
    readings = [
        f"{listed(folded(ours), 3)} could be {listed(folded(theirs), 3)}"
        + (", in any order" if len(ours) > 1 else ", or another layer of that shape")
        for ours, theirs in pairing.rivals
    ]
    example = " to ".join(next(iter(moves.items())))
    why = readings[0] if readings else f"{example} rests on another guess"
    evidence.mend(
        "renamed",
        f"{counted(len(moves), 'key')} could be paired in more than one way: {why}",
        [Move(moves)],
        certainty="guess",
        alternatives=[(reading, ()) for reading in readings[1:20]],
        hint=SETTLE,
    )


def explain_hand_written_norm(evidence: Evidence) -> None:
    """Pair a hand-written norm's names, such as `gamma` and `beta`, with torch's."""
    if not any(name in " ".join(evidence.changes) for name in HAND_WRITTEN):
        return
    for names in (HAND_WRITTEN, {new: old for old, new in HAND_WRITTEN.items()}):
        moves = {}
        for key in evidence.keys("unexpected"):
            if not key.endswith(tuple(names)):
                continue
            new = join(parent(key), names.get(leaf(key), leaf(key)))
            if evidence.is_a(new, "missing") and _numel(evidence.a[key]) == _numel(evidence.b[new]):
                moves[key] = new
        if not moves:
            continue
        used = {leaf(key) for key in moves}
        rules = [(rf"re:\.{re.escape(old)}$", f".{n}") for old, n in names.items() if old in used]
        if any(leaf(key) in used and (key not in moves or "." not in key) for key in evidence.a):
            rules = []  # a LayerScale's gamma, say, must stay
        advice = "the maths may differ (where eps goes, which variance): compare the outputs"
        where = listed(folded(dict.fromkeys(map(parent, moves))), 3)
        message = f"{where}: a hand-written norm's gamma and beta against weight and bias"
        mend_by_renaming(evidence, "gamma-beta", message, moves, rules=rules, hint=advice)


def _numel(value: Any) -> int | None:
    return getattr(value, "numel", None)


def equal_bytes(evidence: Evidence) -> dict[str, str]:
    """Pair the changed keys of a with the changed keys of b that hold the same bytes."""
    if not evidence.read_values:
        return {}
    changes = evidence.changes
    ours, theirs = (
        {key: value for key, value in side.items() if type(value) is LazyTensor and key in changes}
        for side in (evidence.a, evidence.b)
    )
    return equal_tensors(ours, theirs)
