"""Telling which tensors a list without names stands for, as an optimizer or an EMA keeps one."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ckpttool._base.keys import leaf, parent
from ckpttool._conventions import norms
from ckpttool._conventions.layouts import CONSTANTS
from ckpttool._conventions.reparametrizations import PROFILER_BUFFERS
from ckpttool._tensor.lazy import AnyTensor, LazyTensor, Shape
from ckpttool._weights.state_dict import tied_groups

SAMPLE = 512  # values of a tensor, by which it finds its name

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


def in_any_order(
    wanted: Sequence[Shape | None], shapes: Mapping[str, Shape], known: Mapping[int, str]
) -> list[str] | None:
    """Place each shape on the only key that has it, or in the layer of the one before it.

    `known` has the keys of some, by their number. A shape of None gets the key "".
    """
    found = dict(known)
    left: dict[Shape | None, list[str]] = {}
    for key in shapes.keys() - set(known.values()):
        left.setdefault(shapes[key], []).append(key)
    count = -1
    while count < (count := len(found)):
        for at, shape in enumerate(wanted):
            keys = [] if at in found else left.get(shape, [])
            if len(keys) > 1 and shape and len(shape) == 1 and at - 1 in found:
                keys = [key for key in keys if parent(key) == parent(found[at - 1])]
            if len(keys) == 1:
                found[at] = keys[0]
                left[shape].remove(keys[0])
    if any(shape is not None and at not in found for at, shape in enumerate(wanted)):
        return None
    return [found.get(at, "") for at in range(len(wanted))]


def distances(
    unnamed: Mapping[int, LazyTensor], named: Mapping[str, LazyTensor]
) -> dict[int, dict[str, float]]:
    """For each unnamed tensor, its squared distance from each named one of its shape."""
    import numpy as np

    from ckpttool._tensor.blocks.samples import first_values

    alike: dict[Shape, list[str]] = {}
    for key, tensor in named.items():
        alike.setdefault(tensor.shape, []).append(key)
    found: dict[int, dict[str, float]] = {at: {} for at in unnamed}
    for shape in alike.keys() & {tensor.shape for tensor in unnamed.values()}:
        samples = np.stack([first_values(named[key], SAMPLE) for key in alike[shape]])
        for at, tensor in unnamed.items():
            if tensor.shape == shape:
                with np.errstate(all="ignore"):
                    squares = ((samples - first_values(tensor, SAMPLE)) ** 2).sum(1)
                found[at] = dict(zip(alike[shape], squares.tolist(), strict=True))
    return found


def nearest(gaps: Mapping[str, float]) -> str | None:
    return min(gaps, key=gaps.__getitem__, default=None)


def clearly_nearest(gaps: Mapping[str, float], tensor: LazyTensor) -> str | None:
    """The key that is far nearer than any other, in more values than chance explains."""
    first, second, *_ = *sorted(gaps.values()), math.inf, math.inf
    return nearest(gaps) if tensor.numel >= 16 and 3 * first < second else None
