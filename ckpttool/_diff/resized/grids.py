"""Position embeddings for another grid of patches.

A count of positions does not show its grid: 16 are 4 x 4 in a photograph, 2 x 8 in a spectrogram
and 4 x 2 x 2 in a video.
"""

import math
import re
from collections.abc import Iterable

from ckpttool._base.keys import ancestors, join, leaf, parent
from ckpttool._conventions.names import EMBEDDING, POSITIONS
from ckpttool._diff.pairing.layers import shape_of
from ckpttool._diff.resized.resizing import (
    Resizing,
    Sides,
    asking,
    grid_axes,
    resampled,
    side_of_square,
)
from ckpttool._tensor.lazy import Shape
from ckpttool._weights.transforms.resizing import Resample

_CODE, _SUBJECT = "grid-resized", "position embeddings for a grid"
_OF_A_SEQUENCE = r"(?<![a-z])(text|time|temporal)(?![a-z])"
_LEADING_TOKENS = r"cls|class|dist|reg|storage|^token$"
_MOST_LEADING = 32
_NOWHERE = (math.inf, 0)  # the distance to a layer that the model lacks
_INPUT_SIZES = ("image_size", "img_size", "input_size")  # in transformers' and timm's configs


def read_grid(key: str, sides: Sides) -> Resizing | None:
    """Interpret the key's two shapes, if it holds a position embedding for each patch."""
    old, new = sides.a[key].shape, sides.b[key].shape
    is_named, given = re.search(POSITIONS, key), sides.geometry.given
    could_be = given and old != new and len(old) == 3 and old[0] == 1  # such as `pe`
    if len(old) < 2 or not (is_named or could_be):
        return None
    if image := _image_axes(old, new, sides):
        at = [axis for axis, name in enumerate(image) if name not in "bc"]
        grid, size = (tuple(shape[axis] for axis in at) for shape in (old, new))
        return resampled(_CODE, _SUBJECT, Resample(grid, size), image)
    if (*old[:-2], old[-1]) != (*new[:-2], new[-1]) or re.search(_OF_A_SEQUENCE, key):
        return None
    home, to_patches = _nearest(key, _patch_layers(sides))
    _, to_words = _nearest(key, _vocabularies(sides))
    if to_words < to_patches:  # as in CLIP, whose text has positions too
        return None
    counts = old[-2], new[-2]
    said = [grid for path, grid in sides.geometry.patches.items() if _are_kin(path, home)]
    sure, possible = _leading_counts(home, new[-1], sides)
    stated = [grid for grid in said if counts[1] - math.prod(grid) in sure]
    if given:
        lead = counts[0] - math.prod(given.old)
        is_counted = lead in possible and lead == counts[1] - math.prod(given.new)
        if is_counted and (not stated or given.new in stated):
            return resampled(_CODE, _SUBJECT, Resample(*given))
        others = counts[1] - math.prod(given.new)
        is_sure = others in possible or given.new in said
        if is_named and lead != others and lead in possible and is_sure:
            words = (
                f"the positions before the grid, as for a class token, are {lead} against {others}"
            )
            return Resizing(
                _CODE, words, advice="build the model with the file's leading positions"
            )
    if to_patches == _NOWHERE or not is_named:
        return None
    if not given and to_patches < to_words and _sees_square_pictures(home, said, sides):
        for lead in sure:
            before, after = ((side_of_square(count - lead),) * 2 for count in counts)
            if before[0] > 1 and after[0] and (not said or after in said):
                return resampled(_CODE, _SUBJECT, Resample(before, after))
    return asking(_CODE, "another count of position embeddings", counts, given, stated)


def _image_axes(old: Shape, new: Shape, sides: Sides) -> list[str] | None:
    """Name the axes of embeddings that are stored as an image or a volume. None if they are not."""
    if len(old) not in (4, 5):
        return None
    axes, widths = grid_axes(len(old) - 2), {shape[0] for shape in sides.kernels.values()}
    changed = {axis for axis in range(len(old)) if old[axis] != new[axis]}
    layouts = {1: ["b", "c", *axes], len(old) - 1: ["b", *axes, "c"]}  # by the channels' axis
    found = [
        layouts[at]
        for at in layouts
        if changed and changed.isdisjoint((0, at))
        and (len(changed) == len(axes) or (old[at] in widths and old[1] > 1))
    ]  # fmt: skip
    return found[0] if len(found) == 1 else None


def _patch_layers(sides: Sides) -> Iterable[str]:
    return (
        key
        for key, shape in sides.shapes.items()
        if "patch" in key or (key in sides.kernels and len(shape) > 3)
    )


def _vocabularies(sides: Sides) -> Iterable[str]:
    return (
        key
        for key, shape in sides.shapes.items()
        if len(shape) == 2 and leaf(key) == "weight" and join(parent(key), "bias") not in sides.b
        and re.search(EMBEDDING, key) and not re.search(f"{POSITIONS}|patch|type", key)
    )  # fmt: skip


def _nearest(key: str, others: Iterable[str]) -> tuple[str, tuple[float, int]]:
    """Return the innermost module that holds the key and one of the others, and their distance.

    The distance is the levels up to that module, and then the depth of the nearest other key.
    """
    others = list(others)
    for up, home in enumerate(ancestors(key)):
        if depths := [other.count(".") for other in others if _is_in(other, home)]:
            return home, (up, min(depths))
    return "", _NOWHERE


def _is_in(path: str, home: str) -> bool:
    return not home or f"{path}.".startswith(f"{home}.")


def _are_kin(path: str, home: str) -> bool:
    return _is_in(path, home) or _is_in(home, path)


def _leading_counts(home: str, width: int, sides: Sides) -> tuple[list[int], list[int]]:
    """How many positions may come before the grid: by the model's tokens, and by a user's grid.

    Some models give a class token a position, and their registers none. Where no token
    has a known name, a user's grid may leave one or two over.
    """
    sure, has_others = {0}, False
    for key, shape in sides.shapes.items():
        if _is_in(key, home) and shape[-1] == width:
            if re.search(_LEADING_TOKENS, leaf(key)):
                sure |= {
                    n for count in sure if (n := count + math.prod(shape[:-1])) <= _MOST_LEADING
                }
            elif re.search(r"(?<!mask)_tokens?$", key):  # YOLOS's come after the grid
                has_others = True
            elif "attnpool" in key:  # which puts the mean of the patches first
                sure.add(1)
    return sorted(sure), sorted(sure) if has_others or sure != {0} else [0, 1, 2]


def _sees_square_pictures(home: str, said: list[Shape], sides: Sides) -> bool:
    """Whether both sides cut colour pictures into square patches, and nothing speaks of oblongs."""
    squares = [grid for grid in said if len(grid) == 2 and grid[0] == grid[1]]
    kernels = {key: shape for key, shape in sides.kernels.items() if _is_in(key, home)}
    if squares != said or any(len(shape) > 4 for shape in kernels.values()):
        return False

    def takes_colours(shape: Shape | None) -> bool:
        return shape is not None and len(shape) == 4 and shape[1] == 3 and shape[2] == shape[3]

    return not _was_saved_oblong(sides) and any(
        takes_colours(shape_of(sides.a.get(key))) and (squares or takes_colours(shape))
        for key, shape in kernels.items()
    )


def _was_saved_oblong(sides: Sides) -> bool:
    config = (sides.origin.beside.settings_if_sound() if sides.origin else None) or {}
    parts = config, *(part for part in config.values() if isinstance(part, dict))
    sizes = (part.get(name) for part in parts for name in _INPUT_SIZES)
    return any(isinstance(size, list) and size[1:] and size[-1] != size[-2] for size in sizes)
