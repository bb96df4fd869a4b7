"""What a tensor of positions is judged by, and the record of what it is found to be."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ckpttool._base.hints import Words, option, phrase
from ckpttool._base.keys import leaf
from ckpttool._diff.pairing.layers import shape_of
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._tensor.lazy import Shape
from ckpttool._weights.rules import Grids
from ckpttool._weights.transforms.base import Transform
from ckpttool._weights.transforms.rearrange import Rearrange
from ckpttool._weights.transforms.resizing import Resample


class Geometry(NamedTuple):
    """What the model and the user say about grids, which a count of positions does not show."""

    patches: Mapping[str, Shape] = {}  # by module path: the grid into which it cuts its input
    windows: Mapping[str, Shape] = {}  # likewise, the window within which it attends
    given: Grids | None = None  # by the user


BUILD_AS_SAVED = "build the model for the size at which the file was trained"


@dataclass(frozen=True)
class Sides:
    """The file's entries (a), the model's (b), and what is said about their grids."""

    a: Mapping[str, Any]
    b: Mapping[str, Any]
    geometry: Geometry
    origin: Checkpoint | None = None  # of a, for its config

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """Those of b's tensors."""
        return {key: shape for key, value in self.b.items() if (shape := shape_of(value))}

    @cached_property
    def kernels(self) -> dict[str, Shape]:
        shapes = self.shapes.items()
        return {key: shape for key, shape in shapes if len(shape) > 2 and leaf(key) == "weight"}


class Resizing(NamedTuple):
    """What a change in a tensor of positions means. Keys with equal resizings share one cause."""

    code: str
    words: str
    advice: Words = BUILD_AS_SAVED
    turns: tuple[Transform, ...] = ()  # none, if there is no remedy


def resampled(code: str, subject: str, step: Resample, image: Sequence[str] = ()) -> Resizing:
    """The resizing with this step. `image` names the axes of a tensor that is kept as one.

    Those are `c` for the channels, `b` for a batch, and `grid_axes` for the grid.
    """
    old, new = (" x ".join(map(str, grid)) for grid in (step.grid, step.size))
    advice = phrase("{}, or else resample with {adapt}", BUILD_AS_SAVED)
    turns: tuple[Transform, ...] = (step,)
    if image:
        axes, stored = grid_axes(len(step.size)), " ".join(image)
        flat = f"{'b ' * ('b' in image)}({' '.join(axes)}) c"
        sizes = tuple(zip(axes[:-1], step.rows[1], strict=False))
        turns = Rearrange(f"{stored} -> {flat}"), step, Rearrange(f"{flat} -> {stored}", sizes)
    return Resizing(code, f"{subject} of {old} against {new}", advice, turns)


def grid_axes(count: int) -> list[str]:
    return list("thw"[-count:])


def asking(
    code: str, subject: str, counts: Sequence[int], given: Grids | None, stated: Iterable[Shape]
) -> Resizing:
    """Return the resizing that asks the user for the grids. `stated` are the model's that fit."""
    own = "x".join(map(str, next(iter(stated), "HW")))
    theirs = "x".join("THW"[-1 - own.count("x") :])
    why = f"which does not suit {given}" if given else "which does not show their rows and columns"
    advice = phrase(
        "{}; or give the file's sizes and then the model's, in patches, with {adapt} and {}{}",
        BUILD_AS_SAVED,
        option("grid", f"{theirs}:{own}"),
        " (a volume has three)" * (own == theirs),
    )
    return Resizing(code, f"{subject}, {counts[0]:,} against {counts[1]:,}, {why}", advice)


def side_of_square(count: int) -> int:
    """Return the square root of the count, or 0 if it is no square number."""
    side = math.isqrt(max(count, 0))
    return side * (side * side == count)
