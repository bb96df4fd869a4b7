"""A model's weights, and the values that stand in for them while the search runs.

Real weights can hide a wrong mapping: a fresh norm layer is the identity, and a branch that starts
at zero is silent. Random ones make every layer count.
"""

import contextlib
import copy
import functools
import math
import random
import re
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from itertools import chain

import torch
from torch import Tensor, nn

from ckpttool._base.keys import leaf
from ckpttool._conventions.norms import MEAN, VARIANCE
from ckpttool._conventions.words import SYNONYMS
from ckpttool._tensor.lazy import row_major, without_ones
from ckpttool._torch.recording import Recorder, is_plain
from ckpttool._torch.targets import target_of
from ckpttool._weights.wrappers.detect import unwrap

# What names suggest. They only settle what the search tries first, and prove nothing.

_FUSED_ORDER = ("q", "k", "v", "gate", "up")


@functools.lru_cache(maxsize=4096)
def _last_words(key: str) -> frozenset[str]:
    words = re.findall("[a-z]+", " ".join(key.lower().split(".")[-2:]))
    return frozenset(SYNONYMS.get(word, word) for word in words)


@functools.lru_cache(maxsize=1 << 14)
def unlikeness(a: str, b: str) -> float:
    """From 0 to 0.5; and 0.5 more for `q` against `v`, or less for `q` against `query`."""
    ours, theirs, places = _last_words(a), _last_words(b), (fused_place(a), fused_place(b))
    share = len(ours ^ theirs) / max(len(ours | theirs), 1)
    role = 0.0 if None in places else 0.5 if places[0] != places[1] else -0.5
    return (leaf(a) != leaf(b)) / 6 + share / 3 + role


def fused_place(key: str) -> int | None:
    """Where convention puts this layer in a fused one: 0 for `to_q.weight`, 1 for `key.bias`."""
    places = [place for place, word in enumerate(_FUSED_ORDER) if word in _last_words(key)]
    return places[0] if len(places) == 1 else None


def may_be_padded(rows: int, other_rows: int) -> bool:
    """Whether a table of so many rows may be the other, with a few more or fewer."""
    return 0 < abs(rows - other_rows) < min(rows, other_rows)


def numbered(key: str) -> list[tuple[str, int]]:
    """Yield each numbered list that the key may be in, innermost first, with its index there."""
    found = re.finditer(r"(?<![^._])\d{1,6}(?![^.])", key)
    return [(f"{key[: one.start()]}\0{key[one.end() :]}", int(one[0])) for one in found][::-1]


_GAIN = 1.1  # keeps activations alive through ReLUs, and finite through a hundred residuals
_SLACK = 1 << 16  # elements, within which a matrix starts in its pool of noise


class Weights:
    """A model's parameters and saved buffers, under the unwrapped keys that a recipe uses."""

    def __init__(self, model: nn.Module, name: str) -> None:
        target = target_of(model, name)
        found = unwrap(target.weights)
        self.model, self.state = model, found.weights
        self.spelling = {bare: key for key, bare in found.moves.items()}  # as the model has each
        groups = ([found.moves[k] for k in group if k in found.moves] for group in target.ties)
        self.first_of = {key: group[0] for group in groups for key in group[1:]}  # of its tie
        state = model.state_dict(keep_vars=True)
        own = {*map(id, model.parameters()), *map(id, model.buffers())}
        self._objects: dict[str, Tensor] = {
            bare: state[key]
            for bare, key in self.spelling.items()
            if id(state[key]) in own and is_plain(state[key]) and state[key].numel()
        }
        self._neutral: list[tuple[Tensor, float]] = []
        self._describe()

    def _describe(self) -> None:
        self.real = {k: t.detach() for k, t in self._objects.items() if k not in self.first_of}
        self.buffers = {k for k in self.real if not isinstance(self._objects[k], nn.Parameter)}
        self.parameters = self.real.keys() - self.buffers
        lists: dict[str, dict[int, str]] = {}
        for key in self.real:
            for name, number in numbered(key):
                lists.setdefault(name, {})[number] = key
        # The keys of each list of layers, as of experts; none unless they count up from 0.
        self.lists = {
            name: [own[n] for n in sorted(own)] * (max(own) < len(own))
            for name, own in lists.items()
        }
        # Vectors that multiply, as a norm's weight does, rather than add.
        self.scales = {k for k, t in self.real.items() if _is_vector(t) and bool(t.min() > 0)}

    def but(
        self, added: Mapping[str, Tensor], gone: Collection[str], neutral: Mapping[str, float]
    ) -> "Weights":
        """With other keys. Those of the `gone` that are `neutral` are filled with one number."""
        other, left = copy.copy(self), set(gone)
        other._objects = {k: t for k, t in self._objects.items() if k not in left} | dict(added)
        filled = ((self._objects[k], value) for k, value in neutral.items() if k in self._objects)
        other._neutral = [*self._neutral, *filled]
        entries = {key: one for key, one in self.state.entries.items() if key not in left}
        other.state = self.state.but(entries=entries | Recorder("the model").record(dict(added)))
        other._describe()
        return other

    def sibling(self, key: str, reached: Container[str]) -> str:
        """The key if it was reached, or else one that was: the same weight of another expert."""
        shape = self.real[key].shape
        others = (one for name, _ in numbered(key) for one in self.lists[name])
        alike = (k for k in chain([key], others) if k in reached and self.real[k].shape == shape)
        return next(alike, key)

    def held(self, key: str) -> Tensor:
        """The tensor that the model computes with, whatever values it has now."""
        return self._objects[key]

    @contextlib.contextmanager
    def replaced(self, values: Mapping[str, Tensor], *, widened: bool = False) -> Iterator[None]:
        """Let the model compute with these values, and if `widened` with no 16-bit buffer."""
        narrow = (b for b in self.model.buffers() if widened and _wide(b.dtype) != b.dtype)
        swaps = {id(buffer): (buffer, buffer.float()) for buffer in narrow}
        for key, tensor in self._objects.items():
            if (value := values.get(self.first_of.get(key, key))) is not None:
                swaps[id(tensor)] = tensor, value
        for tensor, number in self._neutral:
            swaps[id(tensor)] = tensor, torch.full_like(tensor, number, dtype=_wide(tensor.dtype))
        with contextlib.ExitStack() as undo:
            for tensor, value in swaps.values():
                value = value.clone() if value.is_inference() else value
                if tensor.is_inference():  # it takes no other data
                    twin = (
                        nn.Parameter(value, False) if type(tensor) is nn.Parameter else value.data
                    )
                    torch.utils.swap_tensors(tensor, twin)
                    undo.callback(torch.utils.swap_tensors, tensor, twin)
                else:
                    undo.callback(setattr, tensor, "data", tensor.data)
                    tensor.data = value
            yield


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize == 2 else dtype


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() > 1


def _is_vector(tensor: Tensor) -> bool:
    return _is_float(tensor) and len(without_ones(tensor.shape)) <= 1


def real_values(weights: Weights) -> dict[str, Tensor]:
    """The model's own values: contiguous, in 32 bits or more, and each on a storage of its own."""
    return {
        key: _apart(tensor.to(_wide(tensor.dtype), copy=key in weights.buffers).contiguous())
        for key, tensor in weights.real.items()
    }


class Noise:
    """Random values for weights. Matrices overlap in a few pools, so they take little memory."""

    def __init__(self, everyone: Iterable[Weights]) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._random = random.Random(0)
        sizes: dict[tuple[float, torch.dtype, torch.device], int] = {}
        for weights in everyone:
            for key in weights.parameters:
                if _is_float(tensor := weights.real[key]) and not _is_vector(tensor):
                    sizes[_pool_of(tensor)] = max(tensor.numel(), sizes.get(_pool_of(tensor), 0))
        self._pools = {
            pool: self._normal((sizes[pool] + _SLACK,)).mul_(pool[0]).to(pool[2], pool[1])
            for pool in sorted(sizes, key=str)
        }

    def values(self, weights: Weights, *, with_buffers: bool = True) -> dict[str, Tensor]:
        return {
            key: self._random_like(tensor, is_scale=key in weights.scales)
            if _is_float(tensor)
            and (key in weights.parameters or (with_buffers and _is_learnt(key, tensor)))
            else tensor.to(_wide(tensor.dtype), memory_format=torch.contiguous_format, copy=True)
            for key, tensor in weights.real.items()
        }

    def _random_like(self, tensor: Tensor, *, is_scale: bool) -> Tensor:
        dtype = _wide(tensor.dtype)
        if not _is_vector(tensor):
            start = 16 * self._random.randrange(_SLACK // 16) + self._random.randrange(16)
            return _apart(
                self._pools[_pool_of(tensor)][start:][: tensor.numel()].view(tensor.shape)
            )
        noise = self._normal(tensor.shape).to(tensor.device, dtype).clamp_(-4, 4)
        if tensor.numel() == 1:  # a temperature or an exponent keeps its size; a gate must open
            size = tensor.to(dtype) if float(tensor.abs()) > 1e-2 else 0.5
            return (1 + 0.1 * noise) * size
        return 1 + 0.15 * noise if is_scale else 0.2 * noise

    def _normal(self, shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=self._generator, device="cpu", dtype=torch.float32)


def _is_learnt(key: str, buffer: Tensor) -> bool:
    """Statistics are, or will be. Any other buffer may be a constant that the code relies on."""
    if not _is_vector(buffer) or buffer.numel() == 1:
        return False
    return leaf(key) in (MEAN, VARIANCE) or any(bool((buffer == fresh).all()) for fresh in (0, 1))


def _pool_of(matrix: Tensor) -> tuple[float, torch.dtype, torch.device]:
    """Its scale, to a power of two in the variance, and where it lies."""
    sizes = without_ones(matrix.shape)
    is_stack = len(sizes) == 3 and matrix.ndim == 3 and sizes[-1] > 31  # no kernel is so wide
    inputs = sizes[-1] if is_stack else math.prod(sizes[1:])
    return _GAIN * 2 ** (-round(math.log2(inputs)) / 2), _wide(matrix.dtype), matrix.device


def _apart(tensor: Tensor) -> Tensor:
    """The same memory under a storage of its own, by which the search knows the weight's views."""
    start = int(tensor.storage_offset()) * tensor.element_size()
    storage = tensor.untyped_storage()[start : start + tensor.numel() * tensor.element_size()]
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, row_major(tuple(tensor.shape)))
