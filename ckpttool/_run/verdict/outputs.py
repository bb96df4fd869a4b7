"""What a model returns, and which tensors of two models belong together."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckpttool._base.keys import join

Outputs = dict[str, Tensor]  # by path, such as `logits` or `1.boxes`; a bare tensor's is ""

SCORES = "logits"
_CACHES = ("past_key_values", "cache_params")
_DEPTH = 8


def outputs_of(value: Any) -> Outputs:
    """The tensors in a model's result, with the scores first where they are named."""
    found = dict(_leaves(value, ""))
    return {SCORES: found[SCORES], **found} if SCORES in found else found


def _leaves(value: Any, path: str, within: tuple[int, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield from _leaves(value.unbind(), path) if value.is_nested else [(path, _dense(value))]
    elif isinstance(value, np.ndarray | np.number | float | int):
        if (array := np.array(value)).dtype.kind in "biufc":
            yield path, torch.tensor(array)
    elif id(value) not in within and len(within) < _DEPTH:
        for name, item in _parts(value):
            if name not in _CACHES:
                yield from _leaves(item, join(path, str(name)), (*within, id(value)))


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple | list):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    if callable(value) or isinstance(value, ModuleType) or type(value).__name__.endswith("Cache"):
        return ()
    # Any other object, such as a dataclass, a distribution or a detector's boxes.
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
    names = dict.fromkeys((SCORES, *getattr(value, "__dict__", ()), *slots))
    own = ((name, getattr(value, name, None)) for name in names if not name.startswith("__"))
    return ((name, item) for name, item in own if not isinstance(item, int))  # those are settings


def _dense(tensor: Tensor) -> Tensor:
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def has_nan(outputs: Outputs) -> bool:
    """Whether any holds NaN, or an infinity that is no mask."""
    floats = (t for t in outputs.values() if t.is_floating_point() and t.numel())
    return any(not math.isfinite(tensor.max()) for tensor in floats)


def differ_at_all(first: Outputs, second: Outputs) -> bool:
    """Whether any element differs, beyond the last bit of float32."""

    def differs(one: Tensor, other: Tensor | None) -> bool:
        if other is None or (other.shape, other.dtype) != (one.shape, one.dtype):
            return True
        return not torch.allclose(one.cpu(), other.cpu(), 2 * torch.finfo(torch.float32).eps, 0)

    return any(differs(tensor, second.get(name)) for name, tensor in first.items())


def partners(a: Outputs, b: Outputs) -> dict[str, str]:
    """For the paths of `a`, those of `b`: by name, and the rest by shape and in order."""
    by_place = len(a) == len(b)  # else `0` on one side need not be `0` on the other
    pairs = {n: n for n in a if n in b and (by_place or not n.partition(".")[0].isdigit())}
    for name, tensor in a.items():
        free = (other for other in b if other not in pairs.values())
        alike = (other for other in free if squeezed(b[other].shape) == squeezed(tensor.shape))
        if name not in pairs and (found := next(alike, None)) is not None:
            pairs[name] = found
    rest = [n for n in a if n not in pairs], [n for n in b if n not in pairs.values()]
    if a and b and next(iter(a)) in rest[0] and next(iter(b)) in rest[1]:
        pairs[rest[0][0]] = rest[1][0]  # the main outputs, for which another shape is a difference
    return {name: pairs[name] for name in a if name in pairs}


def by_order(a: Outputs, b: Outputs) -> list[tuple[str, str]]:
    """The pairs that only their order tells from another pair of the same shape."""
    pairs = [(one, other) for one, other in partners(a, b).items() if one != other]
    shapes = Counter(tuple(squeezed(a[one].shape)) for one, _ in pairs)
    found = (pair for pair in pairs if shapes[tuple(squeezed(a[pair[0]].shape))] > 1)
    return [pair for pair in found if any(map(str.isalpha, "".join(pair)))]


def squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
