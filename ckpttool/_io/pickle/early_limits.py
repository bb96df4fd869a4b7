"""Early looks at a pickle, so that one past a limit is refused before it has cost much.

The exact counts are kept elsewhere; a pickle that slips past these is refused there.
"""

import re
from typing import Any

from ckpttool._base import limits
from ckpttool._tensor.distant.schedule import is_distant
from ckpttool._tensor.storage import Storage, spans

# The end of a storage's id, in protocol 2, in protocol 4, and embedded by `pickle.dump`.
_STORAGE_USES = re.compile(rb"t(?:r....Q[KMJ]|\x94Q[KMJ]|q.Q\.)", re.DOTALL).findall
_FEW = 500  # in a block; that is tensor data, or not a flood


def refuse_a_flood_of_tensors(source: Storage, name: str) -> None:
    """Counting is fifty times faster than parsing up to the limit."""
    if is_distant(source):  # but not than fetching what may be tensor data
        return
    count = 0
    for start, size in spans(source.nbytes if source.nbytes > 16 * limits.TENSORS else 0):
        found = len(_STORAGE_USES(source.read(start, size)))
        if found < _FEW:
            return
        count += found
        limits.check_tensor_count(name, count)


def refuse_a_tower_of_tuples(top: Any, name: str) -> None:
    """Tuples nest at a byte a level, without growing the stack or opening a mark."""
    level = [top]
    for depth in range(limits.NESTING + 2):
        limits.check_nesting(name, depth)
        level = [item for value in level[:8] if type(value) is tuple for item in value[:8]]
        if not (level := [value for value in level if type(value) is tuple]):
            return
