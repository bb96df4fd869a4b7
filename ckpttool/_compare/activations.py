"""Recording two models' activations: the reference's, and then the other's with their gaps."""

import contextlib
import functools
import itertools
import math
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ckpttool._run.inputs.batches import tensors_in
from ckpttool._run.passes.layer_watch import LayerWatch
from ckpttool._tensor.lazy import without_ones
from ckpttool._torch.operations import (
    EagerDispatchMode,
    memory_id,
    only_reshapes,
    reads_no_values,
    tensors_among,
)
from ckpttool._torch.recording import is_plain

# Following what each tensor was computed from, as a model runs.


def bits_in(marks: int) -> Iterator[int]:
    """The numbers of the bits that are set, from the highest down."""
    while marks:
        yield (number := marks.bit_length() - 1)
        marks ^= 1 << number


class Lineage(dict[Hashable, int]):
    """A set of marks for each tensor's memory, as the bits of a number. Results inherit them."""

    def of(self, tensors: Iterable[Tensor]) -> int:
        marks = 0
        for tensor in tensors:
            marks |= self.get(memory_id(tensor), 0)
        return marks

    def give(self, result: Any, marks: int) -> list[Hashable]:
        """Mark an operation's results. Returns their memories."""
        memories = [memory_id(tensor) for tensor in tensors_among([result])]
        for memory in memories:
            self[memory] = marks
        return memories


# Samples of one model's activations, among which another's are found by their content.

_SAMPLED = 512  # elements of each activation
_GLANCE = 48  # of those, to choose among the known activations
_FOUND = 1e-3  # a gap below which there is no need to look on

Shape = tuple[int, ...]


class Samples:
    def __init__(self) -> None:
        self._known: dict[int, dict[Shape, list[Any]]] = {}  # by number of elements
        self._glances: dict[Shape, Any] = {}

    def add(self, tensor: Tensor, values: Any) -> None:
        """`values` is the tensor's sample."""
        shapes = self._known.setdefault(tensor.numel(), {})
        shapes.setdefault(without_ones(tensor.shape), []).append(_tamed(values))

    def least_gap(self, tensor: Tensor, values: Any) -> float:
        """To the nearest known one, with the tensor's axes in any order that suits."""
        own, shapes = without_ones(tensor.shape), self._known.get(tensor.numel(), {})
        best, samples = math.inf, {tuple(range(len(own))): _tamed(values)}
        for shape in sorted(shapes, key=own.__ne__):
            if shape not in self._glances:
                self._glances[shape] = np.stack([one[:_GLANCE] for one in shapes[shape]])
            for order in _orders(own, shape):
                if order not in samples:
                    samples[order] = _tamed(sampled(tensor.squeeze().permute(order)))
                gaps = np.abs(self._glances[shape] - samples[order][:_GLANCE]).sum(1)
                best = min(best, _relative(samples[order], shapes[shape][gaps.argmin()]))
                if best < _FOUND:
                    return best
        return best


@functools.lru_cache(maxsize=256)
def _places(numel: int, device: torch.device) -> Tensor:
    """The same scattered places for every tensor of this size."""
    random = np.random.default_rng(numel)
    places = (
        random.permutation(numel) if numel <= _SAMPLED else random.integers(numel, size=_SAMPLED)
    )
    return torch.from_numpy(places).to(device)


def sampled(tensor: Tensor) -> Any:
    """A few elements, as a numpy array."""
    places = _places(tensor.numel(), tensor.device)
    if tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous():
        return tensor.numpy(force=True).take(places.numpy()).astype(float)  # far quicker
    tensor = tensor if tensor.element_size() > 1 else tensor.float()
    return tensor.take(places).to("cpu", torch.float64).numpy(force=True)


def gap_between(a: Any, b: Any) -> float:
    """Return the relative gap between two samples from tensors of one size."""
    return _relative(_tamed(a), _tamed(b))


def _tamed(values: Any) -> Any:
    """Clip huge values, since a mask is minus infinity in some models and very low in others."""
    return values if np.abs(values).max() < 1e30 else np.nan_to_num(values).clip(-1e30, 1e30)


def _relative(a: Any, b: Any) -> float:
    gap = a - b
    return math.sqrt(size / max(a @ a, b @ b)) if (size := gap @ gap) else 0.0


@functools.lru_cache(maxsize=4096)
def _orders(own: Shape, other: Shape) -> list[tuple[int, ...]]:
    """The orders of our axes, with one moved at most, that the other shape only joins or cuts."""
    plain = tuple(range(len(own)))
    orders = [plain]
    for axis, place in itertools.permutations(plain, 2):
        order = [one for one in plain if one != axis]
        order.insert(place, axis)
        ours = set(itertools.accumulate((own[one] for one in order), int.__mul__))
        theirs = set(itertools.accumulate(other, int.__mul__))
        if ours <= theirs or theirs <= ours:
            orders.append(tuple(order))
    return list(dict.fromkeys(orders))


# A few numbers that tell one activation from another, whatever the order of its elements.


class Summary(NamedTuple):
    numel: int
    low: float
    high: float
    squares: float

    def gap(self, other: "Summary") -> float:
        """Relative, and about as large as the gap between the elements, or smaller."""
        extreme = max(-self.low, self.high, -other.low, other.high)
        length, other_length = math.sqrt(self.squares), math.sqrt(other.squares)
        longer = max(length, other_length)
        if not longer or not extreme:
            return 0.0
        gaps = (
            abs(self.low - other.low) / extreme,
            abs(self.high - other.high) / extreme,
            abs(length - other_length) / longer,
        )
        return max(gaps) if math.isfinite(sum(gaps)) else math.inf


def summary_of(tensor: Tensor) -> Summary:
    # Along its memory, a permuted tensor needs no copy.
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=lambda a: -tensor.stride()[a]))
    flat = tensor.reshape(-1).float()
    low, high = torch.aminmax(flat)
    return Summary(flat.numel(), low.item(), high.item(), flat.dot(flat).item())


def merged(parts: Sequence[Summary]) -> Summary:
    """Return the summary of the parts as one tensor, as a fused layer gives q, k and v."""
    numel, low, high, squares = zip(*parts, strict=True)
    return Summary(sum(numel), min(low), max(high), sum(squares))


UNRELATED = 0.5  # a gap from which on two samples may as well be of different things


@dataclass(slots=True)
class Activation:
    layer: str
    is_input: bool  # it was computed on the way into `layer`, by the code around it
    parents: list[int]  # the activations that it was computed from, by their numbers
    is_finite: bool
    gap: float = math.inf  # to the nearest of the reference's, element by element
    summary: Summary | None = None  # for where no sample can match


class Origin(NamedTuple):
    """Where a tensor was seen."""

    layer: str = ""
    is_input: bool = False
    given: Any = ()  # what the layer got, if this is its output
    output: Hashable = None  # and which output of which of its calls


class _Recorder(LayerWatch):
    """Twins have the same layers, so their activations need no summaries to be recognised by."""

    def __init__(self, model: nn.Module, *, are_twins: bool) -> None:
        super().__init__(model)
        self.activations: list[Activation] = []
        self.are_twins = are_twins
        self._calls: Counter[str] = Counter()

    def entered(self, name: str, module: nn.Module, args: Any) -> None:
        around = self._stack[-2] if len(self._stack) > 1 else ""
        for tensor in args if len(args) == 1 and type(args[0]) is Tensor else tensors_in(args):
            self.record(tensor, Origin(around or name, is_input=not around))

    def left(self, name: str, args: Any, output: Any) -> None:
        self._calls[name] += 1
        for place, tensor in enumerate(tensors_in(output)):
            self.record(tensor, Origin(name, False, args, (name, self._calls[name], place)))

    def record(self, tensor: Tensor, origin: Origin) -> None:
        raise NotImplementedError


def _has_values(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and is_plain(tensor) and tensor.numel() > 0


class Reference(_Recorder):
    """Keeps a sample of each activation. Its only parent is its layer's first input."""

    def __init__(self, model: nn.Module, *, are_twins: bool) -> None:
        super().__init__(model, are_twins=are_twins)
        self.samples = Samples()
        self.made: dict[Hashable, tuple[Any, Any]] = {}  # a twin's new outputs: shape and sample
        self._modules = dict(model.named_modules())
        self._seen: dict[int, tuple[Any, int, int]] = {}  # a weak reference, a version, a number

    def record(self, tensor: Tensor, origin: Origin) -> None:
        layer, is_input, given, output = origin
        seen, version = self._seen.get(id(tensor)), 0 if tensor.is_inference() else tensor._version
        if (seen and seen[0]() is tensor and seen[1] == version) or not _has_values(tensor):
            return
        source = self._seen.get(id(given[0])) if given else None
        with torch._C._DisableTorchDispatch():
            number, values = len(self.activations), sampled(tensor)
            is_summed = not self.are_twins and not self._keeps_order(layer)
            summary = summary_of(tensor) if is_summed else None
        self._seen[id(tensor)] = weakref.ref(tensor), version, number
        self.samples.add(tensor, values)
        if self.are_twins and output:
            self.made[output] = tensor.shape, values
        new = Activation(layer, is_input, [source[2] if source else -1], values.max() < math.inf)
        new.summary = summary
        self.activations.append(new)

    def _keeps_order(self, layer: str) -> bool:
        """Whether the layer works element by element, so that its summary shows nothing new."""
        module = self._modules[layer]
        own = (p for p in module._parameters.values() if p is not None)
        return not module._modules and all(parameter.ndim <= 1 for parameter in own)


class Trace(_Recorder):
    """Measures each gap to the `reference`, and follows what each activation comes from."""

    def __init__(self, model: nn.Module, reference: Reference) -> None:
        super().__init__(model, are_twins=reference.are_twins)
        self._samples, self._made = reference.samples, reference.made
        self._lineage = Lineage()
        # Memory that is unchanged since it was recorded, with the number of its elements.
        self._recorded: dict[Hashable, int] = {}

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with self.watching(), _Following(self._lineage, self._recorded):
            yield

    def behind(self, tensor: Tensor) -> list[int]:
        """The numbers of the latest activations that the tensor was computed from."""
        return list(bits_in(self._lineage.of([tensor])))

    def record(self, tensor: Tensor, origin: Origin) -> None:
        (layer, is_input, _, output), memory = origin, memory_id(tensor)
        known = self._recorded.get(memory)
        # A layer that only passes a tensor on, where its twin computes one, may lack a step.
        shape, theirs = self._made.get(output, (None, None))
        is_passed_on = known == tensor.numel()
        if (is_passed_on and shape != tensor.shape) or not _has_values(tensor):
            return
        with torch._C._DisableTorchDispatch():
            values = sampled(tensor)
            new = Activation(layer, is_input, self.behind(tensor), values.max() < math.inf)
            new.gap = (
                gap_between(values, theirs)
                if is_passed_on
                else self._samples.least_gap(tensor, values)
            )
            if new.gap > UNRELATED and not self.are_twins:
                new.summary = summary_of(tensor)
        mark = 1 << len(self.activations)
        if known is None or is_passed_on:
            self._recorded[memory], self._lineage[memory] = tensor.numel(), mark
        else:  # a part of it, and the other parts are still the whole's
            self._lineage[memory] |= mark
        self.activations.append(new)


class _Following(EagerDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, lineage: Lineage, recorded: dict[Hashable, int]) -> None:
        super().__init__()
        self._lineage, self._recorded = lineage, recorded

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not only_reshapes(func):
            inputs = () if reads_no_values(func) else (*args, *(kwargs or {}).values())
            for memory in self._lineage.give(result, self._lineage.of(tensors_among(inputs))):
                self._recorded.pop(memory, None)
        return result
