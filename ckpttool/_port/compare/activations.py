"""Recording a model's activations, and finding each among another model's by its content."""

import contextlib
import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ckpttool._port.lineage import (
    Lineage,
    bits_in,
    memory_id,
    only_reshapes,
    reads_no_values,
    tensors_among,
)
from ckpttool._port.summary import Summary, summary_of
from ckpttool._torch.batches import tensors_in
from ckpttool._torch.dispatch_mode import EagerDispatchMode
from ckpttool._torch.layer_watch import LayerWatch
from ckpttool._torch.restoring import is_plain

_SAMPLED = 2048  # elements of each activation
_GLANCE = 48  # of those, to choose among the other model's activations
UNRELATED = 0.5  # a gap from which on two samples may as well be of different things

Shape = tuple[int, ...]


@dataclass(slots=True)
class Activation:
    layer: str
    is_input: bool  # it was computed on the way into `layer`, by the code around it
    parents: list[int]  # the activations that it was computed from, by their numbers
    numel: int
    is_finite: bool = True
    gap: float = math.inf  # to the nearest of the other model's, element by element
    summary: Summary | None = None


class Trace(LayerWatch):
    """Watches one run. With a `reference` from the other model, it measures each gap as it goes.

    Twins have the same layers, so their activations need no summaries to recognise them by.
    """

    def __init__(self, model: nn.Module, reference: "Trace | None", *, are_twins: bool) -> None:
        super().__init__(model)
        self.activations: list[Activation] = []
        self._reference, self._are_twins = reference, are_twins
        self._samples: dict[int, dict[Shape, list[Any]]] = {}  # by number of elements
        self._glances: dict[Shape, Any] = {}
        self._lineage = Lineage()
        self._recorded: dict[Hashable, int] = {}  # memory that is unchanged since, and its number

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with self.watching(), _Following(self._lineage, self._recorded):
            yield

    def entered(self, name: str, module: nn.Module, args: Any) -> None:
        around = self._stack[-2] if len(self._stack) > 1 else ""
        for tensor in tensors_in(args):
            self.record(tensor, around or name, is_input=not around)

    def left(self, name: str, args: Any, output: Any) -> None:
        for tensor in tensors_in(output):
            self.record(tensor, name)

    def behind(self, tensor: Tensor) -> list[int]:
        """The numbers of the latest activations that the tensor was computed from."""
        return list(bits_in(self._lineage.of([tensor])))

    def record(self, tensor: Tensor, layer: str, *, is_input: bool = False) -> None:
        if not tensor.is_floating_point() or not is_plain(tensor) or not tensor.numel():
            return
        memory, numel = memory_id(tensor), tensor.numel()
        known = self._recorded.get(memory)
        if known is not None and self.activations[known].numel == numel:
            return
        new = Activation(layer, is_input, self.behind(tensor), numel)
        with torch._C._DisableTorchDispatch():
            self._measure(new, tensor)
        mark = 1 << len(self.activations)
        if known is None:
            self._recorded[memory], self._lineage[memory] = len(self.activations), mark
        else:  # a part of it, and the other parts are still the whole's
            self._lineage[memory] |= mark
        self.activations.append(new)

    def _measure(self, new: Activation, tensor: Tensor) -> None:
        values = _sampled(tensor)
        new.is_finite = bool(values.max() < math.inf)
        if self._reference is None:
            shapes = self._samples.setdefault(new.numel, {})
            shapes.setdefault(_squeezed(tensor.shape), []).append(_tamed(values))
        else:
            new.gap = self._reference._nearest(tensor.squeeze(), _tamed(values))
        if not self._are_twins and new.gap > UNRELATED:
            new.summary = summary_of(tensor)

    def _nearest(self, tensor: Tensor, values: Any) -> float:
        """The smallest gap to one of ours, with the tensor's axes in any order that suits."""
        best, sampled = math.inf, {tuple(range(tensor.ndim)): values}
        shapes = self._samples.get(tensor.numel(), {})
        for shape, samples in shapes.items():
            if shape not in self._glances:
                self._glances[shape] = np.stack([sample[:_GLANCE] for sample in samples])
            for order in _orders(tuple(tensor.shape), shape):
                if order not in sampled:
                    if best < 1e-3:
                        continue
                    sampled[order] = _tamed(_sampled(tensor.permute(order)))
                own = sampled[order]
                nearest = samples[np.abs(self._glances[shape] - own[:_GLANCE]).sum(1).argmin()]
                best = min(best, _relative(own, nearest))
        return best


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


@functools.lru_cache(maxsize=256)
def _places(numel: int, device: torch.device) -> Tensor:
    """The same scattered places for every tensor of this size."""
    random = np.random.default_rng(numel)
    places = (
        random.permutation(numel) if numel <= _SAMPLED else random.integers(numel, size=_SAMPLED)
    )
    return torch.from_numpy(places).to(device)


def _sampled(tensor: Tensor) -> Any:
    tensor = tensor.detach() if tensor.element_size() > 1 else tensor.float()
    return tensor.take(_places(tensor.numel(), tensor.device)).cpu().double().numpy()


def _tamed(values: Any) -> Any:
    """Masks are minus infinity to some models, and merely very low to others."""
    return values if np.abs(values).max() < 1e30 else np.nan_to_num(values).clip(-1e30, 1e30)


def _relative(a: Any, b: Any) -> float:
    gap = a - b
    return math.sqrt(size / max(a @ a, b @ b)) if (size := gap @ gap) else 0.0


def _squeezed(shape: Sequence[int]) -> Shape:
    return tuple(size for size in shape if size != 1)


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
