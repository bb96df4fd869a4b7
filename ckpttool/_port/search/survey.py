"""One run of a model that records how it uses each weight, and on what."""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ckpttool._compare.activations import Summary, summary_of
from ckpttool._port.search.regions import Factor, View
from ckpttool._port.search.stand_ins import Weights, numbered
from ckpttool._port.search.watching import (
    COPIES,
    Channels,
    Habits,
    Product,
    Role,
    WeightWatch,
    constant_in,
    lone_number,
)
from ckpttool._run.passes.runner import Runner
from ckpttool._run.verdict.outputs import Outputs, outputs_of
from ckpttool._tensor.lazy import without_ones
from ckpttool._torch.operations import memory_id, name_of, tensors_among, written_by
from ckpttool._torch.recording import is_plain

# Recognising the input of a matrix by two numbers for each of its channels.
#
# They are blind to memory layout, to the order of tokens and to padding with zeros, which differ
# between implementations. They do show the order of the channels, on which the weight depends.

Profile = Any  # a numpy array: each channel's sum, and then each channel's length


def profile_of(values: Tensor, channels: Collection[int]) -> Profile:
    values = (values.abs() if values.is_complex() else values).float()
    others = [axis for axis in range(values.ndim) if axis not in channels]
    both = torch.stack([values.sum(others), values.square().sum(others).sqrt()])
    return both.flatten(1).cpu().double().numpy()


def norms_profile(name: str, values: Tensor) -> Profile:
    return profile_of(values, [1 if "batch" in name or "group" in name else values.ndim - 1])


def distances(known: Any, profile: Profile) -> Any:
    """How far a profile is from each of a stack of them, relative to its size."""
    with np.errstate(all="ignore"):
        gaps, sizes = np.square(known - profile).sum(-1), np.square(profile).sum(-1) + 1e-60
        # After a norm layer the sums may cancel, so they are measured against the lengths too.
        squares = np.maximum(gaps[..., 0] / sizes.sum(), gaps[..., 1] / sizes[1])
        return np.sqrt(np.fmin(squares, math.inf))  # NaN is as far as can be


def reordering(old: Profile, new: Profile, limit: float) -> tuple[Factor, ...] | None:
    """How to count through the old channels so that they are the new ones.

    Flattening (channels, height, width) in another order gives such a difference.
    """
    count = old.shape[1]
    if distances(np.sort(old), np.sort(new)) > limit:
        return None
    glance = np.random.default_rng(0).integers(count, size=64)
    for factors in _reorderings(count):
        sizes, strides = zip(*factors, strict=True)
        places = np.array(strides) @ np.array(np.unravel_index(glance, sizes))
        if distances(old[:, places], new[:, glance]) <= 10 * limit:
            places = np.array(strides) @ np.indices(sizes).reshape(len(sizes), -1)
            if distances(old[:, places], new) <= limit:
                return factors
    return None


@functools.lru_cache(maxsize=64)
def _reorderings(count: int) -> list[tuple[Factor, ...]]:
    """Return each way to split so many channels into two or three axes, and to permute those."""
    found: list[tuple[Factor, ...]] = [((count // a, 1), (a, count // a)) for a in divisors(count)]
    for a in divisors(count):
        for b in divisors(count // a):
            axes = (a, count // a), (b, count // a // b), (count // a // b, 1)
            found += itertools.islice(itertools.permutations(axes), 1, None)
    return found


def divisors(number: int) -> list[int]:
    """Return the divisors of a number, without 1 and the number itself."""
    small = [one for one in range(2, math.isqrt(number) + 1) if number % one == 0]
    return sorted({*small, *(number // one for one in small)})


SAME_INPUT = 1e-7
_LEAST_OFFSET = 0.5  # a smaller one is an `eps`
_MIXING = ("mm", "attention")  # in the names of operations whose results have other channels


@dataclass(slots=True, eq=False)
class Matrix:
    """A use of a weight as a matrix."""

    turn: int  # among all uses
    weight: View
    profile: Profile
    numel: int  # of its input
    habits: Habits

    @property
    def rows(self) -> int:
        return self.habits.rows

    @property
    def bias(self) -> View | None:
        return self.habits.bias


class Use(NamedTuple):
    """Any use of a weight."""

    turn: int
    key: str
    role: Role
    input: Summary | None


class Survey(WeightWatch):
    """Runs the model with `values` for its weights."""

    def __init__(
        self, runner: Runner, weights: Weights, values: Mapping[str, Tensor], batch: Any
    ) -> None:
        super().__init__(values)
        self.runner, self.weights, self.values = runner, weights, values
        self.spoken_for: set[str] = set()  # the weights of matrices and of torch's own norms
        self._uses: dict[int, list[Use]] = {}  # by the size of the weight
        self._matrices: dict[tuple[int, int], list[Matrix]] = {}  # by columns and channels
        self._first: dict[tuple[str, int], Matrix] = {}
        self._siblings: dict[Matrix, list[Matrix]] = {}  # which every trial asks for again
        self._stacks: dict[tuple[int, int], Any] = {}
        self._channels = Channels()
        self._turn = 0
        self._offsets: dict[str, float] = {}
        self.factors: list[tuple[int, float]] = []  # by which the code multiplies, after each turn
        self.matrices: list[Matrix] = []
        self.first_turns: dict[str, int] = {}
        self.tables: dict[int, dict[str, int]] = {}  # by width: the turn of each that is no matrix
        self.normed: dict[str, Profile] = {}  # the input of a norm that follows no matrix, by key
        with weights.replaced(values, widened=True):
            self.outputs: Outputs = outputs_of(runner.run(batch, [self], is_repeat=True))

    def reached(self, until: float = math.inf) -> list[str]:
        """The keys that were used by that turn, in order."""
        uses = sorted(use[:2] for own in self._uses.values() for use in own if use.turn <= until)
        return list(dict.fromkeys(key for _, key in uses))

    def near(self, columns: int, profile: Profile) -> list[tuple[float, Matrix]]:
        """In order, the matrices that could take such an input, and how far their own is."""
        kind = columns, profile.shape[1]
        if kind not in self._matrices:
            return []
        if kind not in self._stacks:
            self._stacks[kind] = np.stack([one.profile for one in self._matrices[kind]])
        gaps = distances(self._stacks[kind], profile).tolist()
        return list(zip(gaps, self._matrices[kind], strict=True))

    def first_use(self, weight: View) -> tuple[Matrix, list[Matrix]] | None:
        """That use, and the later matrices that get the same input.

        An expert that no token reached in this run is taken to work as its neighbours do.
        """
        if (found := self._first.get((weight.key, weight.offset))) and found.weight == weight:
            if found not in self._siblings:
                near = self.near(weight.shape[1], found.profile)
                later = (one for gap, one in near if gap <= SAME_INPUT and one.turn > found.turn)
                self._siblings[found] = list(later)
            return found, self._siblings[found]
        for name, number in () if weight.key in self.first_turns else numbered(weight.key):
            start = name.partition("\0")[0]
            for other, key in enumerate(self.weights.lists[name]):
                uses = key in self.first_turns and self.first_use(weight._replace(key=key))
                if uses:
                    names = f"{start}{other}.", f"{start}{number}."
                    own = (
                        one for one in (uses[0], *uses[1]) if one.weight.key.startswith(names[0])
                    )
                    moved = [_renumbered(one, *names) for one in own]
                    return (moved[0], moved[1:]) if moved else None
        return None

    def next_input(self, turn: int) -> float:
        """The turn of the first later matrix, other than those on the same input."""
        own = next((one for one in self.matrices if one.turn == turn), None)
        later = (one for one in self.matrices if one.turn > turn)
        others = (x.turn for x in later if not own or not is_same_input(own.profile, x.profile))
        return next(others, math.inf)

    def first_turn(self, key: str) -> int:
        """When the weight was first used; for an expert that no token reached, its neighbour."""
        return self.first_turns.get(self.weights.sibling(key, self.first_turns), 0)

    def offset(self, key: str) -> float:
        """What the code adds to the weight, as in `1 + weight`."""
        return self._offsets.get(self.weights.sibling(key, self.first_turns), 0)

    def factors_before(self, turn: int) -> list[float]:
        """What the code multiplies by just before this turn."""
        return [factor for at, factor in self.factors if at == turn - 1]

    def factors_after(self, key: str) -> list[float]:
        """Likewise from a weight's first use up to the next matrix."""
        turn = self.first_turn(key)
        end = self.next_input(turn)
        return [factor for at, factor in self.factors if turn <= at < end]

    def uses_around(self, numel: int, turn: int, most: int | None) -> list[Use]:
        """The uses of weights of this size: so many on either side of a turn, or all."""
        uses = self._uses.get(numel, [])
        middle = bisect.bisect(uses, turn, key=lambda use: use.turn)
        return uses if most is None else uses[max(middle - most, 0) : middle + most]

    def viewed(self, result: Any) -> None:
        for tensor in tensors_among([result]):
            self._channels.viewed(tensor)

    def computed(self, func: Any, inputs: Sequence[Tensor], result: Any) -> None:
        first = next(tensors_among([result]), None)
        if first is not None and not any(word in name_of(func) for word in _MIXING):
            self._channels.computed(inputs, first, is_copy=name_of(func) in COPIES)

    def scaled(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        name, factor = name_of(func), None
        if "scaled_dot_product" in name:
            factor = kwargs.get("scale") or args[0].shape[-1] ** -0.5
        elif name in ("mul", "div") and (
            args[0].is_floating_point() or args[0].dtype == torch.uint8
        ):
            factor = constant_in(name, args)
        if factor and factor != 1 and math.isfinite(factor):
            self.factors.append((self._turn, factor))

    def _note_numbers(self, name: str, args: Any, roles: Collection[str], other: Any) -> None:
        for key in roles:
            self.first_turns.setdefault(key, self._turn)
            shape = without_ones(self.values[key].shape)
            if len(shape) == 2 and name not in ("convolution", "mm", "addmm", "bmm"):
                self.tables.setdefault(shape[1], {}).setdefault(key, self._turn)
        if name in ("add", "sub") and len(roles) == 1 and other is None:
            number = lone_number(args) or 0
            if abs(number) >= _LEAST_OFFSET:
                self._offsets.update(dict.fromkeys(roles, number if name == "add" else -number))
        elif "_norm" in name and other is not None and not self._channels.has(other):
            self.normed.update(dict.fromkeys(roles, norms_profile(name, other)))

    def used(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self._turn += 1
        roles, other = self.roles(func, (*args, *kwargs.values()))
        self._note_numbers(name_of(func), args, roles, other)
        product = self.product_of(func, args)
        summary = summary_if_any(other) if product is None else None
        self.spoken_for.update(roles if product or name_of(func).endswith("_norm") else ())
        for key, role in roles.items():
            use = Use(self._turn, key, role, summary)
            self._uses.setdefault(self.values[key].numel(), []).append(use)
        if name_of(func) == "add" and other is not None:
            self._look_for_bias(args, other)
        matrix = product and self._add(product)
        for written in written_by(func, args):
            held = self.held.get(memory_id(written))
            if held and held.claim is None and held.key in self.weights.parameters:
                args = [value.clone() if value is written else value for value in args]
            elif held:
                del self.held[memory_id(written)]
        result = func(*args, **kwargs)
        if product and matrix:
            self._channels.start(matrix.habits, result, product.result_axis)
            self.work += result.numel() * matrix.weight.shape[1]
        else:
            self.computed(func, [] if other is None else [other], result)
        return result

    def _add(self, product: Product) -> Matrix:
        weight, profile = product.weight, profile_of(product.input, product.channels)
        habits = Habits(weight.shape[0], bias=product.bias)
        matrix = Matrix(self._turn, weight, profile, product.input.numel(), habits)
        self._matrices.setdefault((weight.shape[1], profile.shape[1]), []).append(matrix)
        self.matrices.append(matrix)
        self._first.setdefault((weight.key, weight.offset), matrix)
        return matrix

    def _look_for_bias(self, args: Sequence[Any], other: Tensor) -> None:
        for value in tensors_among(args):
            if value is not other and value.ndim <= other.ndim:
                pairs = zip(reversed(value.shape), reversed(other.shape), strict=False)
                fits = all(own in (1, size) for own, size in pairs)
                if fits and (vector := self.view_of(value.expand(other.shape))):
                    self._channels.added(other, vector)


def _renumbered(matrix: Matrix, old: str, new: str) -> Matrix:
    def moved(view: View) -> View:
        return view._replace(key=new + view.key.removeprefix(old))

    biases = (one and moved(one) for one in (matrix.bias, matrix.habits.second_bias))
    habits = dataclasses.replace(matrix.habits, bias=next(biases), second_bias=next(biases))
    return dataclasses.replace(matrix, weight=moved(matrix.weight), habits=habits)


def is_same_input(a: Profile, b: Profile) -> bool:
    return a.shape == b.shape and bool(distances(a, b) <= SAME_INPUT)


def summary_if_any(tensor: Tensor | None) -> Summary | None:
    if tensor is None or not is_plain(tensor) or not tensor.numel() or tensor.is_complex():
        return None
    return summary_of(tensor)
