"""Telling which tensors a list without names stands for, as an optimizer or an EMA keeps one."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ckpttool._base.keys import leaf
from ckpttool._conventions import norms
from ckpttool._conventions.layouts import CONSTANTS
from ckpttool._conventions.reparametrizations import PROFILER_BUFFERS
from ckpttool._tensor.lazy import AnyTensor, Shape
from ckpttool._weights.state_dict import tied_groups

_BUFFERS = {
    *norms.STATISTICS,
    *CONSTANTS,
    *PROFILER_BUFFERS,
    "weight_mask",
    "bias_mask",
    "weight_u",
}


def possible_parameters(
    entries: Mapping[str, Any], known: Mapping[str, bool] | None = None
) -> list[str]:
    """The keys that `parameters()` may have given, in its order. `known` says for sure of some."""
    repeats: Collection[str] = {key for group in tied_groups(entries) for key in group[1:]}
    return [
        key
        for key, value in entries.items()
        if isinstance(value, AnyTensor) and key not in repeats
        and (known or {}).get(key, _may_be_trained(key, value))
    ]  # fmt: skip


def _may_be_trained(key: str, value: AnyTensor) -> bool:
    return (
        bool(value.dtype and value.dtype.kind in ("float", "complex")) and leaf(key) not in _BUFFERS
    )


def placings(wanted: Sequence[Shape | None], shapes: Mapping[str, Shape]) -> list[list[str]]:
    """The earliest and the latest keys that have these shapes in this order. None is any shape.

    There are none if the shapes do not occur so, and one list if there is only one way.
    """
    found: list[list[str]] = []
    for step in (1, -1):
        keys = iter(list(shapes)[::step])
        picks = [
            next((k for k in keys if one in (None, shapes[k])), None) for one in wanted[::step]
        ]
        chosen = [key for key in picks[::step] if key is not None]
        if len(chosen) == len(wanted) and chosen not in found:
            found.append(chosen)
    return found
