"""A graph's stored tensors as a torch model holds them: parameters, buffers and constants."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ckpttool._base.keys import leaf
from ckpttool._conventions.norms import MEAN, VARIANCE
from ckpttool._fit.foreign.onnx_layers import (
    GATES,
    TensorUse,
    Uses,
    graph_of,
    is_constant,
    is_like_torchs,
    is_transposed,
    steps_for,
)
from ckpttool._run.onnx.sessions import needed
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._torch.materializing import state_dict_of
from ckpttool._torch.operations import memory_id
from ckpttool._weights.plan import Plan
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.keys import Drop
from ckpttool._weights.steps.rebuild import rebuilds
from ckpttool._weights.transforms.base import Task
from ckpttool._weights.transforms.joins import Split


class Given(NamedTuple):
    """What a node's input is made of."""

    keys: Sequence[str]
    view: Callable[[Tensor], Tensor] | None = None  # of the one tensor; none keeps them in a list


class GraphWeights:
    """`port` tries random values for parameters, and must leave the code's constants alone."""

    def __init__(self, plan: Plan) -> None:
        stored, graph = plan.weights, graph_of(plan.weights)
        finder, nodes = Uses(stored), graph.model.graph.node
        uses = [use for use in finder.all if _may_be_placed(use, stored)]
        sources = {use.source for use in uses}
        unused = tuple(key for key in stored.entries if key not in sources)
        self.plan = plan.then([Drop(unused), *steps_for(uses, stored)])  # to the keys of `own`
        self.own: dict[str, Tensor] = dict(state_dict_of(self.plan.weights.but(metadata=None)))
        self.given = {use[:2]: _given(use) for use in uses}
        self._undo_copies(uses)
        learnt = {key for use in uses if _is_learnt(use) for key in use.keys}
        for number, node in enumerate(nodes):
            if not node.domain and is_like_torchs(node):
                behind = {slot: finder.behind(name) for slot, name in enumerate(node.input[:4])}
                learnt.update(self._recurrent(number, behind))
        self._hold(learnt)
        places = ((at, *one) for at, node in enumerate(nodes) for one in enumerate(node.input))
        spare = {name for at, slot, name in places if (at, slot) in self.given}
        for at, node in enumerate(nodes):
            own = (name for slot, name in enumerate(node.input) if (at, slot) in self.given)
            spare.difference_update(Counter(needed(node)) - Counter(own))
        tensors = (item for item in graph.tensors.items() if item[0] not in spare)
        plain = {name: value for name, value in tensors if isinstance(value, LazyTensor)}
        self.constants = dict(state_dict_of(StateDict(entries=plain)))  # by the graph's names

    def _undo_copies(self, uses: Sequence[TensorUse]) -> None:
        """An exporter may store a class token once for each sample."""
        work = []
        for use in (use for use in uses if use.operator == "Concat"):
            (key,), tensor = use.keys, self.own[use.keys[0]]
            is_lone = sum(key in one.keys for one in uses) == 1
            if is_lone and tensor.ndim > 2 and len(tensor) > 1 and (tensor == tensor[0]).all():
                self.own[key], shape = tensor[:1].clone(), tensor.shape
                self.given[use[:2]] = Given([key], functools.partial(Tensor.expand, size=shape))
                work.append((Task((key,), (key, f"{key}_copies")), Split(0, (1, shape[0] - 1))))
        self.plan = self.plan.then([*rebuilds(work), Drop(tuple(task[1][1] for task, _ in work))])

    def _recurrent(self, number: int, behind: dict[int, list[str]]) -> list[str]:
        """Where the graph itself reorders the gates, what it starts from is as torch has it."""
        for slot in (1, 2, 3):
            keys = behind.get(slot, [])
            if (number, slot) not in self.given and keys and self.own.keys() >= {*keys}:
                is_plain = all(self.own[key].ndim == (1 if slot == 3 else 2) for key in keys)
                self.given |= {(number, slot): Given(keys)} if is_plain else {}
        return [key for n in (1, 2, 3) for key in self.given.get((number, n), Given(())).keys]

    def _hold(self, learnt: set[str]) -> None:
        """Each gets memory of its own, even if the file stores equal ones once."""
        seen = set()
        for key, tensor in self.own.items():
            value = tensor.clone() if memory_id(tensor) in seen else tensor
            seen.add(memory_id(tensor))
            is_learnt = key in learnt and value.is_floating_point()
            self.own[key] = (
                nn.Parameter(value.contiguous(), False) if is_learnt else value.contiguous()
            )

    def tie_like(self, model: nn.Module) -> None:
        """Equal tensors are one only if the model has too few of their size to keep them apart.

        A shared layer or a tied head is stored as equal copies, but so are layers that start alike.
        """
        room = Counter(one.numel() for one in model.parameters())
        room.subtract(one.numel() for one in self.own.values() if isinstance(one, nn.Parameter))
        known: dict[tuple[object, ...], Tensor] = {}
        for key, value in self.own.items():
            if isinstance(value, nn.Parameter) and room[value.numel()] < 0:
                likeness = value.shape, value.dtype, *value.view(-1)[:4].tolist()
                first = known.setdefault(likeness, value)
                self.own[key] = first if torch.equal(first, value) else value


def _may_be_placed(use: TensorUse, stored: StateDict) -> bool:
    """Ones that multiply, or zeros that are added, may be a norm's that was never trained."""
    is_affine = use.operator in ("Mul", "Add") and stored.entries[use.source].numel > 1
    return is_affine or not is_constant(use, stored)


def _given(use: TensorUse) -> Given:
    if use.operator in GATES and use.is_weight:
        return Given(use.keys)
    return Given(use.keys, Tensor.t if is_transposed(use) else lambda tensor: tensor)


def _is_learnt(use: TensorUse) -> bool:
    name = leaf(use.keys[0])
    is_weight = use.is_weight or (use.is_named and name in ("weight", "bias", "gamma", "beta"))
    return is_weight and name not in (MEAN, VARIANCE)
