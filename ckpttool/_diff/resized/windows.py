"""Tables of relative positions for another window, as Swin and BEiT have.

A window of 7 x 7 patches has 13 x 13 offsets, and the table has a row for each. BEiT adds three
rows at the end, for its class token.
"""

import math
import re
from collections.abc import Sequence

from ckpttool._base.keys import ancestors
from ckpttool._diff.resized.readings import Reading, Sides, asking, resampled, side_of_square
from ckpttool._tensor.lazy import Shape
from ckpttool._weights.transforms.resizing import Resample, offsets_in

_CODE, _SUBJECT = "window-resized", "relative positions for a window"
_TABLE = r"rel(ative)?_pos(ition)?_bias(_table)?(\.weight)?$"
# SAM's, T5's and BERT's. A row is no word and no output, so none may be cut off or added.
_OTHER_TABLE = r"(rel(ative)?_?(pos|att|emb)|distance_emb)\w*(\.weight)?$"
_LAST_ROWS = (0, 3)


def read_window(key: str, sides: Sides) -> Reading | None:
    """What the key's two shapes mean, if it is a table of relative positions."""
    old, new = sides.a[key].shape, sides.b[key].shape
    is_table = re.search(_TABLE, key)
    if is_table and len(old) == 3 and old[0] == new[0] and old != new:  # MaxViT keeps an image
        grid, size = (tuple((count + 1) // 2 for count in shape[1:]) for shape in (old, new))
        if (offsets_in(grid), offsets_in(size)) == (old[1:], new[1:]):
            return resampled(_CODE, _SUBJECT, Resample(grid, size, "window"), ("c", "h", "w"))
    if len(old) != 2 or old[1] != new[1] or not re.search(_OTHER_TABLE, key):
        return None
    if not is_table:
        return Reading(_CODE, f"{old[0]:,} relative positions against {new[0]:,}")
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
    """The file's window and the model's, where the counts and the model leave no doubt."""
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
