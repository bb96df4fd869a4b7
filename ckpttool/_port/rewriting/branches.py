"""One run of a model that finds its layers, the norms just after them, and their sums."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ckpttool._base.keys import join, leaf, parent
from ckpttool._conventions.norms import MEAN, VARIANCE
from ckpttool._port.search.watching import COPIES, constant_in, lone_number
from ckpttool._torch.operations import (
    EagerDispatchMode,
    memory_id,
    name_of,
    only_reshapes,
    reads_no_values,
    tensors_among,
    written_by,
)
from ckpttool._torch.recording import is_plain


class Linear(NamedTuple):
    """A convolution or a matrix product, with all of one weight."""

    weight: str
    bias: str | None
    shape: tuple[int, ...]
    dim: int  # of the weight, along which its outputs run
    outputs: int
    # Of a convolution: its stride, its groups, and how far its middle lies from the padding's.
    geometry: tuple[Any, ...] = ()
    dilation: tuple[int, ...] = ()


class Normed(NamedTuple):
    path: str
    eps: float
    channels: int
    keys: tuple[str, ...]
    is_after_sum: bool = False  # it follows its whole group, and not just its own branch


class Branch(NamedTuple):
    """Layers in turn, then perhaps a BatchNorm and a factor. With no layer it is a skip."""

    layers: tuple[Linear, ...] = ()
    norm: Normed | None = None
    scale: float = 1.0


Group = tuple[Branch, ...]  # they get one input, and their results are added
_Lying = tuple[int, int, int, int]  # an offset, a count, and the channels' count and stride


@dataclass(eq=False)
class _Value:
    """What a storage holds until it is next written to."""

    claim: StorageWeakRef  # while this lives, no other storage gets the address
    group: Group = ()  # if it is their sum, on the input `start`
    start: tuple["_Value", _Lying] | None = None
    lying: _Lying | None = None
    parts: Sequence["_Value"] = ()  # that were only steps on the way
    uses: int = 0
    copied_from: "_Value | None" = field(default=None)

    @property
    def can_grow(self) -> bool:
        """Whether it is a sum to which a further branch or a factor could belong."""
        return bool(self.group) and not any(x.norm and x.norm.is_after_sum for x in self.group)

    @property
    def is_whole(self) -> bool:
        """Whether nothing else needs the steps on the way."""
        return all(one.uses == 1 and one.is_whole for one in self.parts)


def _lying(tensor: Tensor, axis: int) -> _Lying:
    size = tensor.shape[axis]
    return int(tensor.storage_offset()), tensor.numel(), size, tensor.stride(axis) * (size > 1)


class BranchWatch(EagerDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._keys = {memory_id(one): key for key, one in weights.items()}
        self._weights = weights
        self._values: dict[Hashable, _Value] = {}
        self._made: list[_Value] = []
        self.reached: set[str] = set()

    def groups(self) -> list[Group]:
        """The largest ones, in order. A weight that is used in two ways is in none."""
        whole = [one for one in self._made if one.is_whole]
        within = {id(part) for one in whole for part in one.parts}
        found = list(dict.fromkeys(one.group for one in whole if id(one) not in within))
        users: dict[str, int] = {}
        for key in (key for group in found for key in keys_of(group)):
            users[key] = users.get(key, 0) + 1
        return [group for group in found if all(users[key] == 1 for key in keys_of(group))]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if only_reshapes(func) or reads_no_values(func):
            return func(*args, **kwargs)
        inputs = [one for one in tensors_among((*args, *kwargs.values())) if is_plain(one)]
        values = [self._value(one) for one in inputs if memory_id(one) not in self._keys]
        self.reached.update(filter(None, (self._keys.get(memory_id(one)) for one in inputs)))
        for value in values:
            value.uses += 1
        result = func(*args, **kwargs)
        first = next(tensors_among([result]), None)
        made = self._result(name_of(func), args, kwargs, first) if first is not None else None
        for tensor in written_by(func, args):
            self._values.pop(memory_id(tensor), None)
        if made and first is not None:
            self._values[memory_id(first)] = made
            self._made += [made] * bool(made.group)
        return result

    def _value(self, tensor: Tensor) -> _Value:
        if (name := memory_id(tensor)) not in self._values:
            self._values[name] = _Value(StorageWeakRef(tensor.untyped_storage()))
        return self._values[name]

    def _key(self, tensor: Any) -> str | None:
        key = self._keys.get(memory_id(tensor)) if isinstance(tensor, Tensor) else None
        return key if key is not None and tensor.numel() == self._weights[key].numel() else None

    def _start(self, tensor: Tensor, axis: int) -> tuple[_Value, _Lying]:
        value = self._value(tensor)
        return value.copied_from or value, _lying(tensor, axis)

    def _result(self, name: str, args: Any, kwargs: Any, result: Tensor) -> _Value | None:
        if not is_plain(result) or not result.ndim:
            return None
        made = _Value(StorageWeakRef(result.untyped_storage()))
        if name in ("convolution", "mm", "addmm"):
            return self._layer(made, name, args, result)
        if not args or not isinstance(given := args[0], Tensor) or self._key(given) is not None:
            return None
        if "batch_norm" in name:
            return self._normed(made, args, result)
        before = self._value(given)
        is_copy = name in COPIES or (name == "add" and lone_number(args) == 0)  # as in `sum`
        if name in ("add", "sub") and not is_copy and isinstance(args[1], Tensor):
            share = kwargs.get("alpha", 1) * (1 if name == "add" else -1)
            return self._summed(made, given, args[1], share, result)
        factor = 1.0 if is_copy else constant_in(name, args)
        if is_copy and not before.group and given.stride() == result.stride():
            made.copied_from = before.copied_from or before
            return made
        if factor and before.can_grow and (axis := _axis_of(given, before)) is not None:
            made.group = _times(before.group, factor)
            made.start, made.lying, made.parts = before.start, _lying(result, axis), [before]
            return made
        return None

    def _layer(self, made: _Value, name: str, args: Any, result: Tensor) -> _Value | None:
        is_convolution = name == "convolution"
        operands: Any = args if is_convolution else (*args[-2:], *args[:-2], None)
        given, weight, bias = operands[:3]
        key, own = self._key(weight), self._key(bias)
        if key is None or (bias is not None and own is None):
            return None
        shape, outputs = tuple(self._weights[key].shape), result.shape[1]
        if is_convolution:
            stride, padding, dilation, is_transposed, _, groups = args[3:]
            sizes = zip(weight.shape[2:], padding, dilation, strict=False)
            middle = tuple(step * (size - 1) - 2 * pad for size, pad, step in sizes)
            geometry = tuple(stride), groups, middle, is_transposed
            layer = Linear(key, own, shape, int(is_transposed), outputs, geometry, tuple(dilation))
        else:
            layer = Linear(key, own, shape, int(weight.stride(1) == 1 < outputs), outputs)
        if not is_convolution and len(shape) != 2:
            return None
        made.group, made.start = (Branch((layer,)),), self._start(given, 1)
        made.lying = _lying(result, 1)
        return made

    def _normed(self, made: _Value, args: Any, result: Tensor) -> _Value | None:
        given, keys = args[0], [self._key(one) for one in args[1:5] if one is not None]
        path = parent(keys[-1] or "") if keys else ""
        usual = [join(path, one) for one in (*("weight", "bias")[: len(keys) - 2], MEAN, VARIANCE)]
        if keys != usual or any(one is True for one in args[5:]):  # it is in training mode
            return None
        norm, before = (
            Normed(path, float(args[-1]), given.shape[1], tuple(usual)),
            self._value(given),
        )
        made.group, made.start = (Branch(norm=norm),), self._start(given, 1)
        made.lying = _lying(result, 1)
        main, group = widest(before.group), before.group
        is_only_use = before.uses == 1 and before.lying == _lying(given, 1)
        if main and main.scale == 1 and is_only_use and not any(one.norm for one in group):
            normed = main._replace(norm=norm._replace(is_after_sum=len(group) > 1))
            made.group = tuple(normed if one is main else one for one in group)
            made.start, made.parts = before.start, [before]
        return made

    def _summed(
        self, made: _Value, a: Tensor, b: Tensor, share: float, result: Tensor
    ) -> _Value | None:
        """`a + share * b`."""
        if a.shape != b.shape or not is_plain(b) or self._key(b) is not None:
            return None
        for own, other, shares in ((a, b, (1, share)), (b, a, (share, 1))):
            ours, theirs = self._value(own), self._value(other)
            if not ours.can_grow or (axis := _axis_of(own, ours)) is None:
                continue
            made.start, made.lying = ours.start, _lying(result, axis)
            inner = theirs.start and theirs.start[0]
            if ours.start == self._start(other, axis):
                made.group, made.parts = (Branch(),), [ours]
            elif theirs.lying != _lying(other, axis) or not inner or not theirs.can_grow:
                continue
            elif theirs.start == ours.start:
                made.group, made.parts = theirs.group, [ours, theirs]
            elif inner.start == ours.start and (chain := _chained(inner.group, theirs.group)):
                made.group, made.parts = (chain,), [ours, theirs, inner]
            if made.group:
                made.group = _times(ours.group, shares[0]) + _times(made.group, shares[1])
                return made
        return None


def _times(group: Group, factor: float) -> Group:
    return tuple(one._replace(scale=one.scale * factor) for one in group)


def widest(group: Group) -> Branch | None:
    """The largest of the branches that are a single, ordinary layer."""
    plain = [x for x in group if len(x.layers) == 1 and leaf(x.layers[0].weight) == "weight"]
    return max(plain, key=lambda one: math.prod(one.layers[0].shape), default=None)


def _axis_of(tensor: Tensor, value: _Value) -> int | None:
    """The axis of this view along which the value's channels run."""
    return next((at for at in range(tensor.ndim) if _lying(tensor, at) == value.lying), None)


def _chained(first: Group, second: Group) -> Branch | None:
    """Two layers without a bias in turn, as a LoRA has them."""
    match first, second:
        case [Branch([a], None, before)], [Branch([b], None, after)]:
            is_pointwise = set(b.shape[2:]) <= {1} and a.dim == b.dim == 0
            if is_pointwise and not a.bias and not b.bias:
                return Branch((a, b), None, before * after)
    return None


def moved(branch: Branch, old: str, new: str) -> Branch:
    """The same branch in another module: its keys start with `new`, where they did with `old`."""

    def key(own: str) -> str:
        return new + own.removeprefix(old) if own.startswith(old) else own

    layers = (x._replace(weight=key(x.weight), bias=x.bias and key(x.bias)) for x in branch.layers)
    if norm := branch.norm:
        norm = norm._replace(path=parent(key(norm.keys[0])), keys=tuple(map(key, norm.keys)))
    return Branch(tuple(layers), norm, branch.scale)


def keys_of(group: Group) -> Iterator[str]:
    for branch in group:
        yield from (key for one in branch.layers for key in (one.weight, one.bias) if key)
        yield from branch.norm.keys if branch.norm else ()
