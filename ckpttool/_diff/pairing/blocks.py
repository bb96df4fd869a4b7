"""Whether a fused layer has its parts in whole blocks, one after the other. No shape shows it."""

import functools
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from ckpttool._base.keys import ancestors, join, leaf, parent
from ckpttool._conventions import layouts
from ckpttool._diff.pairing.joins import fused_parts
from ckpttool._diff.pairing.layers import place_of, shape_of, template

# From a weight's key, the outputs of its layer that a model's code uses together, in the order of
# use. There are none if the code could not be followed.
Cutting = Callable[[str], Sequence[Sequence[int]]]


class FusedLayers:
    """Those of one side. Its code has the first word; otherwise the names must be known ones."""

    def __init__(
        self, stored: Mapping[str, Any], entries: Mapping[str, Any], cutting: Cutting | None = None
    ) -> None:
        self._sources, self._cutting = (stored, entries), cutting
        self._used: dict[Hashable, Sequence[Sequence[int]]] = {}

    @functools.cached_property
    def _paths(self) -> set[str]:
        return {path for side in self._sources for key in side for path in (key, *ancestors(key))}

    def has_blocks(self, key: str, sizes: Sequence[int] = ()) -> bool:
        """For the layer of this key. The `sizes` of its parts are given where they are known."""
        path = place_of(key)[0]
        shown = self._by_code(path, sizes)
        return self._by_names(path) if shown is None else shown

    def _by_names(self, path: str) -> bool:
        above = parent(path)

        def has(name: str) -> bool:
            holder = parent(above) if name.startswith("../") else above
            return join(holder, name.removeprefix("../")) in self._paths

        return not any(map(has, layouts.INTERLEAVED)) and any(
            re.search(rf"(?<![^._]){end}$", path) and all(map(has, beside.split()))
            for end, beside in layouts.IN_BLOCKS
        )

    def _by_code(self, path: str, sizes: Sequence[int]) -> bool | None:
        stored = self._sources[0]
        key = next((k for k in (f"{path}.weight", f"{path}_weight", path) if k in stored), None)
        if key is None or self._cutting is None:
            return None
        family = template(key), shape_of(stored[key])  # one block speaks for the others
        if family not in self._used:
            self._used[family] = self._cutting(key)
        if not (used := self._used[family]):
            return None
        roles = fused_parts(leaf(path))
        if len(used) != len(roles):
            return None  # as where it loops over the heads, in any layout
        if roles == ("up", "gate"):  # the gate is used first, by its activation
            used = used[::-1]
        is_in_turn = [output for part in used for output in part] == [*range(sum(map(len, used)))]
        return is_in_turn and (len(sizes) != len(roles) or [*sizes] == [*map(len, used)])
