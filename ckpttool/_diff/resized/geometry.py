"""What the model and the user say about grids, which a count of positions does not show."""

from collections.abc import Mapping
from typing import NamedTuple

from ckpttool._tensor.lazy import Shape
from ckpttool._weights.rules import Grids


class Geometry(NamedTuple):
    patches: Mapping[str, Shape] = {}  # by module path: the grid into which it cuts its input
    windows: Mapping[str, Shape] = {}  # likewise, the window within which it attends
    given: Grids | None = None  # by the user
