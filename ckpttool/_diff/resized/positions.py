"""The causes for positions that were trained on another grid or window."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import option, phrase
from ckpttool._base.keys import ancestors, folded, join, parent
from ckpttool._base.text import listed
from ckpttool._diff.changes import Cause
from ckpttool._diff.evidence import Evidence
from ckpttool._diff.resized.grids import read_grid
from ckpttool._diff.resized.resizing import (
    Geometry,
    Resizing,
    Sides,
    asking,
    resampled,
    side_of_square,
)
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._weights.steps.base import Step, Unsuited
from ckpttool._weights.steps.keys import Exclude
from ckpttool._weights.steps.rebuild import in_place
from ckpttool._weights.transforms.base import transformed
from ckpttool._weights.transforms.resizing import Resample, offsets_in

# Tables of relative positions for another window, as Swin and BEiT have.
#
# A window of 7 x 7 patches has 13 x 13 offsets, and the table has a row for each. BEiT adds three
# rows at the end, for its class token.

_CODE, _SUBJECT = "window-resized", "relative positions for a window"
_TABLE = r"rel(ative)?_pos(ition)?_bias(_table)?(\.weight)?$"
# SAM's, T5's and BERT's. A row is no word and no output, so none may be cut off or added.
_OTHER_TABLE = r"(rel(ative)?_?(pos|att|emb)|distance_emb)\w*(\.weight)?$"
_LAST_ROWS = (0, 3)


def read_window(key: str, sides: Sides) -> Resizing | None:
    """Interpret the key's two shapes, if it is a table of relative positions."""
    old, new = sides.a[key].shape, sides.b[key].shape
    is_table = re.search(_TABLE, key)
    if is_table and len(old) == 3 and old[0] == new[0] and old != new:  # MaxViT keeps an image
        grid, size = (tuple((count + 1) // 2 for count in shape[1:]) for shape in (old, new))
        if (offsets_in(grid), offsets_in(size)) == (old[1:], new[1:]):
            return resampled(_CODE, _SUBJECT, Resample(grid, size, "window"), ("c", "h", "w"))
    if len(old) != 2 or old[1] != new[1] or not re.search(_OTHER_TABLE, key):
        return None
    if not is_table:
        return Resizing(_CODE, f"{old[0]:,} relative positions against {new[0]:,}")
    counts, given, windows = (old[0], new[0]), sides.geometry.given, sides.geometry.windows
    said = next((windows[path] for path in ancestors(key) if path in windows), None)
    stated = [said] if said and counts[1] - _rows(said) in _LAST_ROWS else []
    for last in _LAST_ROWS:
        rows = [count - last for count in counts]
        is_given = given and [*map(_rows, given)] == rows and stated in ([], [given.new])
        if pair := given if is_given else _evident_windows(rows, said, sides):
            return resampled(_CODE, _SUBJECT, Resample(*pair, "window"))
    return asking(_CODE, "another count of relative positions", counts, given, stated)


def _rows(window: Shape) -> int:
    return math.prod(offsets_in(window))


def _evident_windows(
    rows: Sequence[int], said: Shape | None, sides: Sides
) -> tuple[Shape, Shape] | None:
    """Return the file's window and the model's, if the counts and the model leave no doubt."""
    before, after = map(side_of_square, rows)
    old, new = ((before + 1) // 2,) * 2, said or ((after + 1) // 2,) * 2
    ranks = {len(shape) - 2 for shape in sides.kernels.values()}
    if len(new) != 2 or [_rows(old), _rows(new)] != rows or not before:
        return None
    if not said and ranks and (3 in ranks or 2 not in ranks):  # a video's, or a sequence's
        return None
    # Beside an oblong window the file's may be one too, unless its count has no other factors.
    is_prime = all(before % factor for factor in range(2, math.isqrt(before) + 1))
    return (old, new) if new[0] == new[1] or (is_prime and min(new) > 1) else None


Resizings = dict[Resizing, list[str]]


def is_floating(value: Any) -> bool:
    return isinstance(value, LazyTensor) and value.dtype.kind == "float" and value.numel > 0


def read_positions(evidence: Evidence, keys: Iterable[str]) -> Resizings:
    """Group the keys that hold positions by what their change of shape means."""
    return _resizings(Sides(evidence.a, evidence.b, evidence.geometry, evidence.origin), keys)


def _resizings(sides: Sides, keys: Iterable[str]) -> Resizings:
    found: Resizings = {}
    for key in keys:
        is_sound = is_floating(sides.a[key]) and 0 not in sides.b[key].shape
        if is_sound and (resizing := read_window(key, sides) or read_grid(key, sides)):
            found.setdefault(_tried(resizing, sides.a[key], key), []).append(key)
    return found


def _tried(resizing: Resizing, tensor: LazyTensor, key: str) -> Resizing:
    """Return the resizing, without its remedy if that would exceed a limit."""
    try:
        transformed(tensor, resizing.turns, key)
    except Unsuited as error:
        return Resizing(resizing.code, f"{resizing.words}; {error}")
    return resizing


def explain_positions(evidence: Evidence, resizings: Resizings) -> None:
    for resizing, keys in resizings.items():
        message = _message(resizing, keys)
        if not resizing.turns:
            evidence.explain(resizing.code, message, keys, hint=resizing.advice)
            continue
        steps, indices = _remedy(resizing, keys, evidence.a)
        certainty = "likely" if evidence.guessed.isdisjoint(keys) else "guess"
        evidence.mend(
            resizing.code, message, steps, certainty=certainty, lossy=True, adapts=True,
            hint=resizing.advice,
        )  # fmt: skip
        evidence.absorb(indices)


def with_given_grids(
    causes: Sequence[Cause], entries: Mapping[str, Any], geometry: Geometry
) -> list[Cause]:
    """Add the causes that no shape shows, where the user's grids are as 2 x 8 and 4 x 4.

    Raises if nothing has those grids, as the weights would otherwise pass for resampled.
    """
    resizings = _resizings(Sides(entries, entries, geometry), entries)
    unseen = [
        Cause(
            code=resizing.code, message=_message(resizing, keys), keys=keys, lossy=True,
            adapts=True, remedy=_remedy(resizing, keys, entries)[0],
        )
        for resizing, keys in resizings.items()
        if any(isinstance(turn, Resample) and turn.grid != turn.size for turn in resizing.turns)
    ]  # fmt: skip
    found, given = [*unseen, *causes], geometry.given
    would_pass = all(cause.is_taken(adapt=True) or cause.code == "dtype" for cause in found)
    is_used = any(cause.is_about_positions for cause in found)
    if given and given.old != given.new and would_pass and not is_used:
        raise CheckpointError(
            phrase("{} matches no position embeddings", option("grid", str(given))),
            code="bad-rule",
            hint="leave it out if the file has none, or has the model's grid already; "
            "a recipe's `resample` step takes a key of any name",
        )
    return found


def _message(resizing: Resizing, keys: Sequence[str]) -> str:
    return f"{listed(folded(keys), 3)}: {resizing.words}"


def _remedy(
    resizing: Resizing, keys: Sequence[str], entries: Mapping[str, Any]
) -> tuple[list[Step], list[str]]:
    """Return the steps that resample these keys, and the index tables that those exclude.

    The index of the old window may have the right shape, but its values are wrong.
    """
    steps: list[Step] = [s for turn in resizing.turns for s in in_place(dict.fromkeys(keys, turn))]
    beside = (join(parent(key), "relative_position_index") for key in keys)
    if indices := [key for key in beside if key in entries]:
        steps.append(Exclude.just(indices, entries))
    return steps, indices
