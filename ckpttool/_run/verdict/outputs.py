"""What a model returns, which tensors of two models belong together, and how far apart they are."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckpttool._base.keys import join
from ckpttool._run.verdict.records import Fault, OutputGap
from ckpttool._tensor.lazy import without_ones

# What a model returns, and which tensors of two models belong together.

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
    """Pair the outputs of `a` with those of `b`: by name, and the rest by shape and in order."""
    by_place = len(a) == len(b)  # else `0` on one side need not be `0` on the other
    pairs = {n: n for n in a if n in b and (by_place or not n.partition(".")[0].isdigit())}
    for name, tensor in a.items():
        free = (other for other in b if other not in pairs.values())
        alike = (
            other for other in free if without_ones(b[other].shape) == without_ones(tensor.shape)
        )
        if name not in pairs and (found := next(alike, None)) is not None:
            pairs[name] = found
    rest = [n for n in a if n not in pairs], [n for n in b if n not in pairs.values()]
    if a and b and next(iter(a)) in rest[0] and next(iter(b)) in rest[1]:
        pairs[rest[0][0]] = rest[1][0]  # the main outputs, for which another shape is a difference
    return {name: pairs[name] for name in a if name in pairs}


def by_order(a: Outputs, b: Outputs) -> list[tuple[str, str]]:
    """The pairs that only their order tells from another pair of the same shape."""
    pairs = [(one, other) for one, other in partners(a, b).items() if one != other]
    shapes = Counter(without_ones(a[one].shape) for one, _ in pairs)
    found = (pair for pair in pairs if shapes[without_ones(a[pair[0]].shape)] > 1)
    return [pair for pair in found if any(map(str.isalpha, "".join(pair)))]


# How far apart two outputs are: at the worst element, and in every slice along every axis.

_MASKED = -1e8  # scores below this stand for minus infinity
_LOW = -5e3  # and those below this may, as -1e4 does
_SHORT = 8  # elements, up to which a slice may seem quiet by chance
_MOST_IN_FLOAT64 = 1 << 22  # elements


def gaps_of(a: Outputs, b: Outputs) -> list[OutputGap]:
    return [_gap(one, other, a[one], b[other]) for one, other in partners(a, b).items()]


def is_discrete(*tensors: Tensor) -> bool:
    """Whether all hold integers or booleans, such as classes and tokens, which have no rounding."""
    return not any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors)


def _gap(name_a: str, name_b: str, a: Tensor, b: Tensor) -> OutputGap:
    found = OutputGap(name_a, name_b, tuple(a.shape), tuple(b.shape), math.inf, math.inf)
    if without_ones(a.shape) != without_ones(b.shape):
        return found
    if not a.numel():
        return found._replace(max_abs=0.0, relative=0.0)
    if is_discrete(a, b):
        apart = (a.cpu().double() - b.cpu().double().reshape(a.shape)).abs()
        return found._replace(
            max_abs=float(apart.max()), relative=float((apart > 0).double().mean())
        )
    names = name_a + name_b
    is_nameless = a.ndim < 4 and not any(map(str.isalpha, names))
    is_score = a.is_floating_point() and a.ndim > 1 and (is_nameless or SCORES in names)
    wide = torch.promote_types(torch.promote_types(a.dtype, b.dtype), torch.float32)
    a, b = a.detach().to("cpu", wide), b.detach().to("cpu", wide).reshape(a.shape)
    if is_score and (size := a.shape[axis := 1 if a.ndim > 3 else -1]) > 1:
        changed = int((a.argmax(axis) != b.argmax(axis)).sum())
        found = found._replace(predictions=a.numel() // size, changed=changed)
    if not a.is_complex() and (masked := _masked_in_both(a, b)) is not None:
        a, b = a.masked_fill(masked, 0), b.masked_fill(masked, 0)
    max_abs, scale = float((a - b).abs().max()), float(b.abs().max()) or float(a.abs().max())
    is_plain = max_abs and math.isfinite(max_abs)
    return found._replace(max_abs=max_abs, relative=max_abs / scale if is_plain else max_abs)


def _masked_in_both(a: Tensor, b: Tensor) -> Tensor | None:
    """Mark what is minus infinity, or nearly, on one side and very low on the other."""
    if not max(float(a.min()), float(b.min())) < _LOW or float(a.max()) >= -_MASKED:
        return None
    lower = torch.minimum(a, b)
    is_least = (lower < _MASKED) | ((lower / torch.finfo(torch.float16).min - 1).abs() < 1e-3)
    masked = is_least & (torch.maximum(a, b) < _LOW)
    return masked if masked.any() and not masked.all() else None


class Slices:
    """Two outputs of one shape, with a root mean square for each slice, all in one vector.

    No one says which axis holds the channels, so every axis is sliced. Elements that are low
    enough to be masks have slices of their own, where they can hide nothing.
    """

    def __init__(self, name: str, a: Tensor, b: Tensor) -> None:
        self.name, self._shape = name, a.shape
        self._wide = torch.float64 if a.numel() <= _MOST_IN_FLOAT64 else torch.float32
        self._is_complex = a.is_complex() or b.is_complex()
        a, b = self._real(a), self._real(b)
        self._axes = [axis for axis, size in enumerate(self._shape) if size > 1]
        self._groups: list[Tensor | None] = [None]
        if float(a.min()) < _LOW and (low := (a < _LOW) & (b < _LOW)).any() and not low.all():
            masked = _masked_in_both(a, b)
            self._groups = [~low, low if masked is None else low & ~masked]
        self._counts = self._sums(a.new_ones(()).expand(a.shape))
        self.gap, self.size = self._spread(a - b), self._spread(b)
        # A short slice's gap and noise are rough estimates, so their ratio gets more room.
        self._room = 1 + 1.5 / self._counts.sqrt() + 1.5 / self._counts

    def change(self, before: Tensor, after: Tensor | None) -> Tensor:
        """How far an output has moved. A mask that has moved does not count."""
        if after is None or after.shape != before.shape:
            return torch.zeros_like(self.gap)
        before, after = self._real(before), self._real(after)
        moved = (after - before).nan_to_num_(0, 0, 0)
        if not float(after.min()) > _LOW or len(self._groups) > 1:
            moved.masked_fill_((after < _LOW) != (before < _LOW), 0)
        return self._spread(moved)

    def variety(self, output: Tensor) -> Tensor:
        """How far the elements lie from their median."""
        values = self._real(output)
        return self._spread((values - values.median()).nan_to_num_(0, 0, 0))

    def steadied(self, noise: Tensor, signal: Tensor, *, reach: float) -> Tensor:
        """Give a short slice the usual noise, if its values or its signal are usual too.

        Those that are over `reach` times smaller than usual get as much less.
        """
        is_short = (self._counts <= _SHORT) & (self._counts > 0) & (noise > 0)
        if not is_short.any():
            return noise
        likely = torch.zeros_like(noise)
        for scale in (self.size, signal):
            if (known := is_short & (scale > 0)).any():
                likely = likely.maximum(reach * scale * (noise / scale)[known].median())
        likely = likely.clamp(max=noise[is_short].median())
        return noise.where(self._counts > _SHORT, noise.maximum(likely))

    def ratios(self, noise: Tensor) -> Tensor:
        return (self.gap / noise / self._room).nan_to_num(0, math.inf)

    def clearness(self, signal: Tensor, noise: Tensor) -> float | None:
        """The median slice's signal against its noise, on the best axis. None if none moved."""
        spans = [*self._spans()][: 1 + len(self._axes)]  # of what is not masked
        places = (slice(start, start + size) for _, start, size in spans[bool(self._axes) :])
        moved = ((signal[at] / noise[at])[signal[at] > 0] for at in places)
        return max((float(one.median()) for one in moved if len(one)), default=None)

    def fault(self, ratios: Tensor, limit: float) -> Fault:
        """The worst slice on the axis where the fewest are over the limit. The batch comes last."""
        found = []
        for axis, start, size in self._spans():
            own, counts = ratios[start : start + size], self._counts[start : start + size]
            if over := int((own > limit).sum()):
                rank = over / int((counts > 0).sum()), axis is None, axis == 0, -float(own.max())
                found.append((rank, axis, start, int(own.argmax())))
        _, axis, start, channel = min(found, key=lambda one: one[0], default=(0, None, 0, 0))
        share = min(float(self.gap[start + channel] / self.size[start + channel]), 1e3)
        return Fault(self.name, share, axis, None if axis is None else channel)

    @property
    def whole_share(self) -> float:
        """The gap against the values, in all that is not masked."""
        return float((self.gap[0] / self.size[0]).nan_to_num(0, math.inf))

    def _spans(self) -> Iterator[tuple[int | None, int, int]]:
        """Yield each axis, where its slices start, and how many they are. None is the whole."""
        start = 0
        for _ in self._groups:
            for axis in (None, *self._axes):
                yield axis, start, (size := 1 if axis is None else self._shape[axis])
                start += size

    def _real(self, tensor: Tensor) -> Tensor:
        """Return the tensor with one more axis, which holds the two parts of a complex number."""
        tensor = tensor.detach().cpu().reshape(self._shape)
        if self._is_complex:
            return torch.view_as_real(tensor.to(torch.complex128).resolve_conj()).to(self._wide)
        return tensor.to(self._wide)[..., None]

    def _sums(self, values: Tensor) -> Tensor:
        parts: list[Tensor] = []
        for group in self._groups:
            own = values if group is None else values.where(group, 0)
            each = [own.sum(_all_but(axis, own.ndim)) for axis in self._axes]
            parts += [(each[0] if each else own).sum()[None], *each]
        return torch.cat(parts).double()

    def _spread(self, values: Tensor) -> Tensor:
        return (self._sums(values.square()) / self._counts.clamp(min=1)).sqrt()


def further_than(share: float, a: Outputs, b: Outputs, gaps: Iterable[OutputGap]) -> list[str]:
    """The outputs of `a` that are apart by more than this share of the values, in some slice."""

    def is_further(gap: OutputGap) -> bool:
        if not 0 < gap.relative <= share or is_discrete(a[gap.a], b[gap.b]):
            return not gap.relative <= share
        slices = Slices(gap.a, a[gap.a], b[gap.b])
        allowed = slices.steadied(share * slices.size, slices.size, reach=100)
        return float(slices.ratios(allowed).max()) > 1

    return [gap.a for gap in gaps if is_further(gap)]


def _all_but(axis: int, count: int) -> list[int]:
    return [other for other in range(count) if other != axis]
