"""An ONNX file as a module. Its outputs are onnxruntime's, and its nodes can be watched."""

import graphlib
import heapq
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ckpttool._fit.foreign.onnx_layers import graph_of, is_like_torchs
from ckpttool._io.foreign.onnx_file import key_for
from ckpttool._run.inputs.batches import Arguments, Forward, default_forward
from ckpttool._run.onnx.inputs import GraphInputs
from ckpttool._run.onnx.operators import OPERATORS, recurrent
from ckpttool._run.onnx.sessions import ForeignNode, Sessions
from ckpttool._run.onnx.weights import GraphWeights
from ckpttool._run.passes.failures import may_fail
from ckpttool._run.passes.runner import Runner, Watchers
from ckpttool._run.verdict.outputs import Outputs
from ckpttool._torch.operations import memory_id
from ckpttool._weights.plan import Plan


class _Node(nn.Module):
    def __init__(self, sessions: Sessions, node: Any) -> None:
        super().__init__()
        self.operator = "" if node.domain else str(node.op_type)
        self.inputs, self.outputs = tuple(node.input), tuple(node.output)
        self.foreign = ForeignNode(sessions, node)
        settings = {
            one.name: sessions.onnx.helper.get_attribute_value(one) for one in node.attribute
        }
        self.settings = settings | {"outputs": len([*filter(None, node.output)])}
        self.is_recurrent = not node.domain and is_like_torchs(node)

    def forward(self, *given: Any, around: Sequence[Any]) -> Sequence[Any]:
        """A result for each output that has a name. `around` is what its branches read."""
        made = None
        if self.is_recurrent and all(isinstance(one, list) for one in given[1:3]):
            parts = [one or [] for one in (*given, None)[1:4]]
            made = recurrent(self.operator, self.settings, given[0], parts, *given[4:])
            return [one for one, name in zip(made, self.outputs, strict=False) if name]
        if self.operator in OPERATORS and not any(isinstance(one, list) for one in given):
            made = OPERATORS[self.operator](self.settings, *given)
        if made is None:
            return self.foreign([*dict(self._named(given)).values(), *around])
        return made if isinstance(made, tuple) else [made]

    def _named(self, given: Sequence[Any]) -> Iterator[tuple[str, Any]]:
        return (pair for pair in zip(self.inputs, given, strict=True) if pair[0])


class OnnxModel(nn.Module):
    """Its state dict has the keys of `plan`, and its layers the names of the graph's nodes."""

    def __init__(self, plan: Plan, name: str) -> None:
        super().__init__()
        graph = graph_of(plan.weights)
        self._sessions, self._weights = Sessions(graph, name), GraphWeights(plan)
        self.plan, self.inputs = self._weights.plan, GraphInputs(graph, name, self._sessions.onnx)
        self.is_watched = False
        self._names = tuple(str(one.name) for one in graph.model.graph.output)
        self._is_by_name = True
        self._register()
        steps = []
        for number, node in enumerate(graph.model.graph.node):
            if graph.tensors.keys().isdisjoint(node.output):
                label = key_for(str(node.name)) or f"{node.op_type}_{number}"
                label += f"_{number}" * (label in self._modules)
                self._modules[label] = layer = _Node(self._sessions, node)
                steps.append((number, layer))
        self._steps = tuple(_in_order(steps))

    def tie_like(self, model: nn.Module) -> None:
        """Let layers share the equal weights that they share in this model."""
        self._weights.tie_like(model)
        self._register()

    def _register(self) -> None:
        for key, tensor in self._weights.own.items():
            table: Any = self._parameters if isinstance(tensor, nn.Parameter) else self._buffers
            table[key] = tensor
        self._stored = self._memories()

    def answer_like(self, outputs: Outputs) -> None:
        """An exporter lists the outputs in order, so their names count only if they are shared."""
        self._is_by_name = any(name in outputs and not name.isdigit() for name in self._names)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs = self.inputs.bound(args, kwargs)
        if self._memories() != self._stored:  # a search has put other weights in
            found = self._by_nodes(inputs, is_seen=True)
        else:
            found = self._sessions.whole(inputs)
            if self.is_watched:
                with may_fail():
                    found = self._with_watchers_changes(found, inputs)
        if self._is_by_name:
            return dict(zip(self._names, found, strict=True))
        return found[0] if len(found) == 1 else tuple(found)

    def _with_watchers_changes(self, whole: list[Any], inputs: Mapping[str, Tensor]) -> list[Any]:
        """Only the effect of the watchers is taken from the nodes, so no fault there can pass."""
        with torch._C._DisableTorchDispatch():
            plain = self._by_nodes(inputs, is_seen=False)
        found = []
        for own, before, after in zip(
            whole, plain, self._by_nodes(inputs, is_seen=True), strict=True
        ):
            if isinstance(own, Tensor) and own.shape == before.shape == after.shape:
                moved = (own + (after - before)).to(own.dtype) if own.is_floating_point() else after
                own = torch.where(after == before, own, moved)
            found.append(own)
        return found

    def _memories(self) -> tuple[object, ...]:
        return tuple(map(memory_id, self._weights.own.values()))

    def _by_nodes(self, inputs: Mapping[str, Tensor], *, is_seen: bool) -> list[Any]:
        """Run the nodes in turn, in 32 bits or more."""
        values: dict[str, Any] = {**self._weights.constants, **inputs}
        last = {name: at for at, layer in self._steps for name in layer.foreign.names}
        for number, layer in self._steps:
            given = [self._input(values, number, *one) for one in enumerate(layer.inputs)]
            around = [_wide(values[n]) for n in layer.foreign.names if n not in layer.inputs]
            made = (layer if is_seen else layer.forward)(*given, around=around)
            values.update(zip(filter(None, layer.outputs), made, strict=True))
            for name in layer.foreign.names:
                if last[name] == number and name not in self._names:
                    values.pop(name, None)
        return [_wide(values[name]) for name in self._names]

    def _input(self, values: Mapping[str, Any], number: int, slot: int, name: str) -> Any:
        if (given := self._weights.given.get((number, slot))) is None:
            return _wide(values[name]) if name else None
        own = [_wide(self._weights.own[key]) for key in given.keys]
        return given.view(own[0]) if given.view else own


def _in_order(steps: Sequence[tuple[int, _Node]]) -> Iterator[tuple[int, _Node]]:
    """As they are listed, but each after those that it needs. Some tools append their nodes."""
    makers = {name: at for at, (_, layer) in enumerate(steps) for name in layer.outputs}
    needs = ({makers[n] for n in layer.foreign.names if n in makers} for _, layer in steps)
    sorter, ready = graphlib.TopologicalSorter(dict(enumerate(needs))), list[int]()
    sorter.prepare()
    while sorter.is_active():
        for at in sorter.get_ready():
            heapq.heappush(ready, at)
        sorter.done(at := heapq.heappop(ready))
        yield steps[at]


def _wide(value: Any) -> Any:
    is_narrow = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_narrow else value


class OnnxRunner(Runner):
    """Tells the model when something watches its run."""

    def run(self, batch: Any, watchers: Watchers = (), *, is_repeat: bool = False) -> Any:
        assert isinstance(self.model, OnnxModel)
        self.model.is_watched = bool(watchers)
        try:
            return super().run(batch, watchers, is_repeat=is_repeat)
        finally:
            self.model.is_watched = False


def only_for_torch(call: Forward) -> Forward:
    """The user's way to call their model is not that of its export, which takes the tensors."""

    def either(model: Any, batch: Any) -> Any:
        if not isinstance(model, OnnxModel):
            return call(model, batch)
        if isinstance(batch, tuple | list):
            batch = Arguments(tuple(batch[: len(model.inputs.wanted)]), {})
        return default_forward(model, batch)

    return either
