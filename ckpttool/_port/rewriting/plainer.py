"""A model that runs as if its norms were folded, its branches summed and its weights plain.

The search gives its weights random values, so nothing is really folded here. What was folded away
is only made neutral. The recipe's steps do the arithmetic, and the proof judges them.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ckpttool._base.keys import join, leaf, parent
from ckpttool._conventions.norms import COUNTER, VARIANCE
from ckpttool._port.rewriting.branches import BranchWatch, keys_of, moved
from ckpttool._port.rewriting.merging import (
    Merged,
    silencing,
    steps_to_groups,
    steps_to_one,
    to_merge,
)
from ckpttool._port.search.stand_ins import Weights, real_values
from ckpttool._run.inputs.batches import Forward
from ckpttool._run.passes.runner import Runner
from ckpttool._torch.operations import EagerDispatchMode, memory_id, name_of
from ckpttool._weights.leftovers import reparametrized
from ckpttool._weights.steps.base import Step
from ckpttool._weights.steps.folding import FoldParts
from ckpttool._weights.steps.rebuild import rebuilds
from ckpttool._weights.transforms.base import Task
from ckpttool._weights.transforms.folds import Fold, WeightNorm, weight_norm_dim


class Plainer(NamedTuple):
    """How the search sees one of the two models."""

    runner: Runner
    weights: Weights
    # For the old model, from its own weights to these. For the new one, the reverse.
    steps: Sequence[Step] = ()
    kept: Sequence[str] = ()  # keys of the new model whose values make no difference
    norms: Sequence[str] = ()  # of the new model, which only add a bias
    scaled: Sequence[str] = ()  # weights of the old model whose branch a factor follows
    adapters: Sequence[str] = ()  # the first matrix of each of its LoRAs


def looks_rewritten(old: Weights, new: Weights) -> bool:
    """Whether the keys alone show norms, parts of weights or an adapter on just one side."""

    def marks(weights: Weights) -> tuple[int, ...]:
        keys = weights.state.entries
        return (
            sum(leaf(key) == VARIANCE for key in keys),
            len(reparametrized(keys)),
            any("lora" in key.lower() for key in keys),
        )

    return marks(old) != marks(new)


def plainer(old: Plainer, new: Plainer, batch: Any) -> tuple[Plainer, Plainer]:
    """Both models, without the parts that only one of them has."""
    if len(reparametrized(old.weights.real)) != len(reparametrized(new.weights.real)):
        old, new = _with_plain_weights(old, is_new=False), _with_plain_weights(new, is_new=True)
    before, after = _watched(old, batch), _watched(new, batch)
    ours, theirs = to_merge(before.groups(), after.groups())
    ours += list(_idle_like(ours, old.weights, before.reached))
    theirs += list(_idle_like(theirs, new.weights, after.reached))
    old = _with_single_layers(old, ours)._replace(steps=[*old.steps, *steps_to_one(ours)])
    others = [branch for one in theirs for branch in one.others]
    kept = [key for one in others for key in keys_of((one,)) if key not in silencing(one)]
    norms = [one.main.norm.path for one in theirs if one.main.norm]
    new = _with_single_layers(new, theirs)._replace(steps=[*steps_to_groups(theirs), *new.steps])
    branches = [branch for one in ours for branch in (one.main, *one.others)]
    scaled = [key for one in branches if one.scale != 1 for key in keys_of((one,))]
    adapters = [one.layers[0].weight for one in branches if one.layers[1:]]
    return old._replace(scaled=scaled, adapters=adapters), new._replace(kept=kept, norms=norms)


def _watched(model: Plainer, batch: Any) -> BranchWatch:
    values = real_values(model.weights)
    with model.weights.replaced(values, widened=True):
        model.runner.run(batch, [watch := BranchWatch(values)], is_repeat=True)
    return watch


def _idle_like(groups: Sequence[Merged], weights: Weights, reached: Set[str]) -> Iterator[Merged]:
    """An expert that no token reached has the same parts as its neighbours."""
    by_key = {one.layer.weight: one for one in groups}
    for key in (key for key in weights.real if groups and key not in reached):
        if model := by_key.get(sibling := weights.sibling(key, reached)):
            pairs = zip(key.split("."), sibling.split("."), strict=True)
            end = 1 + next(at for at, (a, b) in enumerate(pairs) if a != b)
            own, other = (".".join(one.split(".")[:end]) + "." for one in (key, sibling))
            main, *others = (moved(one, other, own) for one in (model.main, *model.others))
            if all(k.startswith(own) and k in weights.real for k in keys_of((main, *others))):
                yield Merged(main, tuple(others))


def _around(runner: Runner, context: Callable[[], Any]) -> Runner:
    call: Forward = runner.call

    def within(model: nn.Module, batch: Any) -> Any:
        with context():
            return call(model, batch)

    other = copy.copy(runner)
    other.call = within
    return other


# Weight norm, spectral norm and pruning.


def _with_plain_weights(model: Plainer, *, is_new: bool) -> Plainer:
    weights, found = model.weights, reparametrized(model.weights.real)
    if is_new:  # the others have no way back
        found = {key: own for key, own in found.items() if own[0].kind == "weight-norm"}
    owners, plain, steps = {}, {}, list[Step]()
    for key, (_, parts) in found.items():
        spelt = weights.spelling[parts[0]].removesuffix(
            parts[0].removeprefix(parent(key)).lstrip(".")
        )
        owners[key] = weights.model.get_submodule(spelt.rstrip("."))
        plain[key] = nn.Parameter(getattr(owners[key], leaf(key)).detach().clone(), False)
    for kind in dict.fromkeys(scheme.kind for scheme, _ in found.values()):
        own = {key: parts for key, (scheme, parts) in found.items() if scheme.kind == kind}
        if is_new:
            dims = {
                k: weight_norm_dim(*(tuple(weights.real[x].shape) for x in own[k])) for k in own
            }
            steps += rebuilds((Task((k,), own[k]), WeightNorm(dims[k] or 0)) for k in own)
        else:
            steps.append(FoldParts(Fold(kind), [Task(parts, (key,)) for key, parts in own.items()]))

    @contextlib.contextmanager
    def using_them() -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for key, owner in owners.items():
                hooks.enter_context(_standing_in(owner, leaf(key), plain[key]))
            yield

    gone = [key for _, parts in found.values() for key in parts]
    return Plainer(_around(model.runner, using_them), weights.but(plain, gone, {}), steps)


def _standing_in(owner: Any, name: str, weight: Tensor) -> Any:
    if parametrize.is_parametrized(owner, name):
        return owner.parametrizations[name].register_forward_hook(lambda *_: weight)
    return owner.register_forward_pre_hook(lambda *_: vars(owner).update({name: weight}))


# Norms and branches.


def _with_single_layers(model: Plainer, groups: Sequence[Merged]) -> Plainer:
    if not groups:
        return model
    weights, neutral, biases = model.weights, dict[str, float](), dict[str, Tensor]()
    for merged in groups:
        neutral |= dict.fromkeys(keys_of(merged.others), 0.0)
        for norm in filter(None, (one.norm for one in (merged.main, *merged.others))):
            is_main = norm is merged.main.norm
            own = {"weight": float(is_main), VARIANCE: 1 - norm.eps if is_main else 1.0}
            neutral |= {
                key: own.get(leaf(key), 0.0) for key in (*norm.keys, join(norm.path, COUNTER))
            }
            if not is_main and len(norm.keys) == 2:  # it has no weight to silence it with
                neutral[join(norm.path, VARIANCE)] = torch.inf
        if merged.bias and not merged.layer.bias:
            zeros = weights.real[merged.layer.weight].new_zeros(merged.layer.outputs)
            biases[merged.bias] = nn.Parameter(zeros, False)
    weights = weights.but(biases, list(neutral), neutral)
    single = functools.partial(_SingleLayers, weights, groups)
    return model._replace(runner=_around(model.runner, single), weights=weights)


class _SingleLayers(EagerDispatchMode):
    """Gives each main layer the group's bias, and takes out what its skips and its factor do."""

    supports_higher_order_operators = True

    def __init__(self, weights: Weights, groups: Sequence[Merged]) -> None:
        super().__init__()
        self._weights = weights
        self._groups = {memory_id(weights.held(one.layer.weight)): one for one in groups}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        at = {"convolution": 1, "mm": 1, "addmm": 2}.get(name)
        if not (merged := at and self._groups.get(memory_id(args[at]))):
            return func(*args, **kwargs)
        given = args[at - 1]
        if merged.bias and not merged.layer.bias:
            bias = self._weights.held(merged.bias)
            is_product = name == "mm"
            func = torch.ops.aten.addmm.default if is_product else func
            args = (bias, *args) if is_product else (*args[:2], bias, *args[3:])
        result = func(*args, **kwargs)
        if skips := sum(one.scale for one in merged.others if not one.layers and not one.norm):
            result = result - skips * given
        return result if merged.main.scale == 1 else result / merged.main.scale
