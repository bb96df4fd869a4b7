"""Recording two models' activations: the reference's, and then the other's with their gaps."""

import contextlib
import math
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ckpttool._compare.lineage import Lineage, bits_in
from ckpttool._compare.samples import Samples, gap_between, sampled
from ckpttool._compare.summary import Summary, summary_of
from ckpttool._run.inputs.batches import tensors_in
from ckpttool._run.passes.layer_watch import LayerWatch
from ckpttool._torch.operations import (
    EagerDispatchMode,
    memory_id,
    only_reshapes,
    reads_no_values,
    tensors_among,
)
from ckpttool._torch.values import is_plain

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
        """As an activation or a norm does. Its summary would cost time, and show nothing new."""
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
