"""Telling a model's own rounding from a difference between two models, by running both in float64.

On an unlucky input, a deep model turns the last bit of a few weights into a gap that fails.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ckpttool._base.errors import CheckpointError
from ckpttool._base.limits import GIB
from ckpttool._base.notes import Note
from ckpttool._port.compare.comparing import compare_models
from ckpttool._port.compare.result import Compared
from ckpttool._port.running import Runner, prepared
from ckpttool._torch.usercode.specs import is_out_of_memory

_WIDEST_GAP = 10  # times the tolerance
_LARGEST_MODEL = GIB  # as each then takes twice its memory


def rechecked(
    found: Compared, runners: Callable[[], Sequence[Runner]], batch: Any, second: Any
) -> Compared:
    """The models may be left in float64, so they must be the caller's own."""
    if found.growth != "gradual" or not found.relative <= _WIDEST_GAP * found.tolerance:
        return found
    both = runners()
    sizes = (sum(parameter.nbytes for parameter in one.model.parameters()) for one in both)
    if any(one.dtypes != [torch.float32] for one in both) or max(sizes) > _LARGEST_MODEL:
        return found
    try:
        for one in both:
            one.model.double()
        a, b = runners()
        with prepared(a, b):
            again = compare_models(a, b, batch, tolerance=found.tolerance, second=second)
    except (CheckpointError, RuntimeError, MemoryError) as error:
        if not isinstance(error, CheckpointError) and not is_out_of_memory(error):
            raise
        return found  # not every model runs in float64
    if again.verdict != "same":
        return found
    message = (
        f"these figures are from float64; in float32 the gap is {found.relative:.1e}, "
        "which is the model's own rounding on this input"
    )
    return dataclasses.replace(again, notes=[Note("own-rounding", message), *again.notes])
