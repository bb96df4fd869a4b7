"""What two models return: which tensors belong together, and how far apart they are."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ckpttool._base.keys import join
from ckpttool._port.compare.result import OutputGap

Outputs = dict[str, Tensor]  # by path, such as `logits` or `1.boxes`; a bare tensor's is ""

_SCORES = "logits"
_CACHES = ("past_key_values", "cache_params")
_DEPTH = 8
_MASKED = 1e8  # scores this far below zero stand for minus infinity

# The largest relative gap that rounding in each dtype explains, through a deep network.
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def default_tolerance(dtype: torch.dtype) -> float:
    return _TOLERANCES[dtype]


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    known = (dtype for dtype in dtypes if dtype in _TOLERANCES)
    return max(known, key=default_tolerance, default=torch.float32)


def outputs_of(value: Any) -> Outputs:
    """The tensors in a model's result, with the scores first where they are named."""
    found = dict(_leaves(value, ""))
    return {_SCORES: found[_SCORES], **found} if _SCORES in found else found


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
    names = dict.fromkeys((_SCORES, *getattr(value, "__dict__", ()), *slots))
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


class Paired(NamedTuple):
    gaps: list[OutputGap]

    @property
    def relative(self) -> float:
        return _largest(gap.relative for gap in self.gaps)

    @property
    def max_abs(self) -> float:
        return _largest(gap.max_abs for gap in self.gaps)


def _largest(numbers: Iterable[float]) -> float:
    return max(numbers, key=lambda number: (math.isnan(number), number), default=math.nan)


def paired(a: Outputs, b: Outputs) -> Paired:
    return Paired([_gap(one, other, a[one], b[other]) for one, other in partners(a, b).items()])


def partners(a: Outputs, b: Outputs) -> dict[str, str]:
    """For the paths of `a`, those of `b`: by name, and the rest by shape and in order."""
    by_place = len(a) == len(b)  # else `0` on one side need not be `0` on the other
    pairs = {n: n for n in a if n in b and (by_place or not n.partition(".")[0].isdigit())}
    for name, tensor in a.items():
        free = (other for other in b if other not in pairs.values())
        alike = (other for other in free if _squeezed(b[other].shape) == _squeezed(tensor.shape))
        if name not in pairs and (found := next(alike, None)) is not None:
            pairs[name] = found
    rest = [n for n in a if n not in pairs], [n for n in b if n not in pairs.values()]
    if a and b and next(iter(a)) in rest[0] and next(iter(b)) in rest[1]:
        pairs[rest[0][0]] = rest[1][0]  # the main outputs, for which another shape is a difference
    return {name: pairs[name] for name in a if name in pairs}


def by_order(a: Outputs, b: Outputs) -> list[tuple[str, str]]:
    """The pairs that only their order tells from another pair of the same shape."""
    pairs = [(one, other) for one, other in partners(a, b).items() if one != other]
    shapes = Counter(tuple(_squeezed(a[one].shape)) for one, _ in pairs)
    found = (pair for pair in pairs if shapes[tuple(_squeezed(a[pair[0]].shape))] > 1)
    return [pair for pair in found if any(map(str.isalpha, "".join(pair)))]


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _gap(name_a: str, name_b: str, a: Tensor, b: Tensor) -> OutputGap:
    found = OutputGap(name_a, name_b, tuple(a.shape), tuple(b.shape), math.inf, math.inf)
    if _squeezed(a.shape) != _squeezed(b.shape):
        return found
    if not a.numel():
        return found._replace(max_abs=0.0, relative=0.0)
    if not any(tensor.is_floating_point() or tensor.is_complex() for tensor in (a, b)):
        apart = (a.cpu().double() - b.cpu().double().reshape(a.shape)).abs()  # classes or tokens
        return found._replace(
            max_abs=float(apart.max()), relative=float((apart > 0).double().mean())
        )
    names = name_a + name_b
    is_nameless = a.ndim < 4 and not any(map(str.isalpha, names))
    is_score = a.is_floating_point() and a.ndim > 1 and (is_nameless or _SCORES in names)
    wide = torch.promote_types(torch.promote_types(a.dtype, b.dtype), torch.float32)
    a, b = a.detach().to("cpu", wide), b.detach().to("cpu", wide).reshape(a.shape)
    if is_score and (size := a.shape[axis := 1 if a.ndim > 3 else -1]) > 1:
        changed = int((a.argmax(axis) != b.argmax(axis)).sum())
        found = found._replace(predictions=a.numel() // size, changed=changed)
    if not a.is_complex() and float(a.min()) < -_MASKED and float(a.max()) < _MASKED:
        masked = (a < -_MASKED) & (b < -_MASKED)
        if not masked.all():
            a, b = a.masked_fill(masked, 0), b.masked_fill(masked, 0)
    max_abs, scale = float((a - b).abs().max()), float(b.abs().max()) or float(a.abs().max())
    is_plain = max_abs and math.isfinite(max_abs)
    return found._replace(max_abs=max_abs, relative=max_abs / scale if is_plain else max_abs)
