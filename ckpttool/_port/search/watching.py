"""Seeing each use of a weight as a model runs, through any views and copies of it."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from ckpttool._port.search.regions import Axis, View, aligned, length, pick, simplified
from ckpttool._torch.operations import (
    EagerDispatchMode,
    memory_id,
    name_of,
    only_reshapes,
    reads_no_values,
    tensors_among,
)
from ckpttool._torch.recording import is_plain

# Following a matrix's output channels, to see how the model cuts them up and reshapes them.
#
# That shows where q, k and v lie in a fused layer, how large a head is, and which vector is a bias.

_FOLLOWED = 4  # of the latest matrices


class Cut(NamedTuple):
    """Rows in parts of these sizes, dealt out in `groups` rounds: 1 for `q k v`, or one a head."""

    groups: int
    sizes: tuple[int, ...]


@dataclass(slots=True, eq=False)
class Habits:
    """What a model does with one matrix's outputs."""

    rows: int
    sizes: set[int] = field(default_factory=set)  # of the axes that they were seen along
    spans: dict[int, set[tuple[int, int]]] = field(default_factory=dict)  # in a round, by `groups`
    bias: View | None = None  # a vector that is added to them
    second_bias: View | None = None  # and one that is added after that

    @property
    def cuts(self) -> list[Cut]:
        cuts = []
        for groups, spans in sorted(self.spans.items()):
            ends = {end for span in spans for end in span} | {0, self.rows // groups}
            bounds = sorted(end for end in ends if not any(a < end < b for a, b in spans))
            cuts.append(Cut(groups, tuple((b - a) * groups for a, b in itertools.pairwise(bounds))))
        return [cut for cut in cuts if len(cut.sizes) > 1]

    def saw(self, view: View) -> None:
        along = [[factor for factor in axis if factor[1]] for axis in view.axes]
        self.sizes.update(length(tuple(axis)) for axis in along if axis)
        factors = simplified(sorted(itertools.chain(*along), key=lambda factor: -factor[1]))
        width = factors[-1][0] if factors and factors[-1][1] == 1 else 1
        groups, period = factors[0] if len(factors) > (width > 1) else (1, self.rows)
        if groups * width == length(factors) < self.rows == groups * period:
            self.spans.setdefault(groups, set()).add((view.offset, view.offset + width))


class _Followed(NamedTuple):
    habits: Habits
    offset: int
    axis: Axis  # for each element in memory, its channel
    is_pure: bool  # it was only moved so far
    claim: StorageWeakRef  # while this lives, no other storage gets the address


class Channels:
    def __init__(self) -> None:
        self._followed: dict[Hashable, _Followed] = {}
        self._latest: list[Habits] = []

    def start(self, habits: Habits, result: Tensor, axis: int) -> None:
        """`result` has the channels along that axis."""
        self._latest = [*self._latest, habits][-_FOLLOWED:]
        self._followed = {k: v for k, v in self._followed.items() if v.habits in self._latest}
        axes = (((size, int(at == axis % result.ndim)),) for at, size in enumerate(result.shape))
        self._follow(result, habits, View("", 0, tuple(axes)), is_pure=True)

    def has(self, tensor: Tensor) -> bool:
        return memory_id(tensor) in self._followed

    def viewed(self, tensor: Tensor) -> None:
        if found := self._find(tensor):
            found[0].habits.saw(found[1])

    def computed(self, inputs: Sequence[Tensor], result: Tensor, *, is_copy: bool) -> None:
        """A result with the shape of an input is taken to have its channels, as after a norm."""
        for tensor in inputs:
            if (found := self._find(tensor)) and is_plain(result) and tensor.shape == result.shape:
                if result is not tensor or result.numel() == length(found[0].axis):
                    is_pure = found[0].is_pure and is_copy
                    self._follow(result, found[0].habits, found[1], is_pure=is_pure)
                return

    def added(self, tensor: Tensor, vector: View) -> None:
        """`x @ w + b` is a Linear too. `vector` is a weight, expanded to the tensor's shape."""
        found = self._find(tensor)
        if not found or not found[0].is_pure or (habits := found[0].habits).second_bias:
            return
        steps = aligned(found[1].factors, vector.factors)
        if steps is None or any(bool(channel) != bool(own) for _, channel, own in steps):
            return
        ranked = sorted(steps, key=lambda step: -step[1])
        axis = simplified((size, own) for size, _, own in ranked if own)
        if length(axis) == habits.rows:
            bias = View(vector.key, vector.offset, (axis,))
            habits.bias, habits.second_bias = (habits.bias, bias) if habits.bias else (bias, None)

    def _follow(self, result: Tensor, habits: Habits, view: View, *, is_pure: bool) -> None:
        order = sorted(range(result.ndim), key=lambda axis: -result.stride()[axis])
        axis = simplified(factor for one in order for factor in view.axes[one])
        claim = StorageWeakRef(result.untyped_storage())
        self._followed[memory_id(result)] = _Followed(habits, view.offset, axis, is_pure, claim)

    def _find(self, tensor: Tensor) -> tuple[_Followed, View] | None:
        followed = self._followed.get(memory_id(tensor))
        if followed is None or tensor.is_complex() or not is_plain(tensor) or not tensor.numel():
            return None
        dimensions = list(zip(tensor.shape, tensor.stride(), strict=True))
        found = pick(followed.axis, int(tensor.storage_offset()), dimensions)
        return found and (followed, View("", followed.offset + found[0], tuple(found[1])))


COPIES = ("clone", "_to_copy")
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}  # where the two factors start
_OVERHEAD = 15_000_000  # multiplications that take as long as our own work at a use

Role = tuple[str, int]  # an operation, and the weight's place among its arguments


class Held(NamedTuple):
    """What a storage holds: elements of the weight `key`, in the order of `axis`."""

    key: str
    offset: int
    axis: Axis
    # While this lives, no other storage gets the address. The weight's own storage has none.
    claim: StorageWeakRef | None = None


class Product(NamedTuple):
    """A weight used as a matrix: `linear`, `x @ w` and a convolution, in one form."""

    weight: View  # its axes are the outputs and the inputs
    bias: View | None
    input: Tensor
    channels: tuple[int, ...]  # the axes of `input` that the weight's inputs run along
    result_axis: int = 1  # and that of the result along which its outputs run


class WeightWatch(EagerDispatchMode):
    """Subclasses act on `used`, `viewed` and `computed`."""

    supports_higher_order_operators = True

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.work = 0  # in multiplications; subclasses add those of the matrices
        self.held: dict[Hashable, Held] = {
            memory_id(value): Held(key, 0, ((value.numel(), 1),)) for key, value in values.items()
        }

    def used(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run an operation that has a weight among its arguments."""
        raise NotImplementedError

    def viewed(self, result: Any) -> None:
        """An operation has made views."""

    def computed(self, func: Any, inputs: Sequence[Tensor], result: Any) -> None:
        """An operation without weights has run."""

    def scaled(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Such an operation is about to run. It may multiply by a number from the code."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if only_reshapes(func):
            self.viewed(result := func(*args, **kwargs))
            return result
        inputs = [] if reads_no_values(func) else [*tensors_among((*args, *kwargs.values()))]
        if not (held := sum(memory_id(tensor) in self.held for tensor in inputs)):
            self.scaled(func, args, kwargs)
            self.computed(func, inputs, result := func(*args, **kwargs))
            return result
        name = name_of(func)
        if name in COPIES and (view := self.view_of(args[0])):
            result = func(*args, **kwargs)
            if result.is_floating_point() == args[0].is_floating_point():
                order = sorted(range(result.ndim), key=lambda axis: -result.stride(axis))
                axis = simplified(factor for one in order for factor in view.axes[one])
                claim = StorageWeakRef(result.untyped_storage())
                self.held[memory_id(result)] = Held(view.key, view.offset, axis, claim)
                return result
        self.work += _OVERHEAD * max(held - 1, 1)  # a bias comes with its matrix
        if "grouped_mm" in name and (result := self._by_expert(args, kwargs)) is not None:
            return result
        return self.used(func, args, kwargs)

    def _by_expert(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
        """One product for each expert of a stack, as a model with a list of experts computes."""
        rows, stack, ends, *rest = (*args, *kwargs.values(), None)
        if ends is None or rows.ndim != 2 or stack.ndim != 3 or any(tensors_among(rest)):
            return None
        starts = [0, *ends.tolist()]
        with self:
            spans = zip(stack, starts, starts[1:], strict=False)
            parts = [rows[start:end].mm(matrix) for matrix, start, end in spans if end > start]
            return torch.cat([*parts, rows.new_zeros(len(rows) - starts[-1], stack.shape[2])])

    def view_of(self, tensor: Any) -> View | None:
        held = self.held.get(memory_id(tensor)) if isinstance(tensor, Tensor) else None
        if held is None:
            return None
        dimensions = list(zip(tensor.shape, tensor.stride(), strict=True))
        found = pick(held.axis, tensor.storage_offset(), dimensions)
        return found and View(held.key, held.offset + found[0], tuple(found[1]))

    def roles(self, func: Any, arguments: Sequence[Any]) -> tuple[dict[str, Role], Tensor | None]:
        """Each weight among the arguments with its role, and the first tensor that is none."""
        name, found, other = name_of(func), {}, None
        for place, tensor in enumerate(tensors_among(arguments)):
            if held := self.held.get(memory_id(tensor)):
                found[held.key] = name, 0 if name in ("add", "mul") else place
            elif other is None:
                other = tensor
        return found, other

    def product_of(self, func: Any, args: Sequence[Any]) -> Product | None:
        name, found = name_of(func), None
        if name in _PRODUCTS:
            found = self._matrix_product(*args[_PRODUCTS[name] :][:2])
            bias = self.view_of(args[0]) if _PRODUCTS[name] else None
        elif name == "convolution":
            found, bias = self._convolution(*args[:2], *args[3:]), self.view_of(args[2])
        if found is None or not found.input.numel():
            return None
        return found._replace(bias=_as_vector(bias, found.weight.shape[0]))

    def _matrix_product(self, left: Tensor, right: Tensor) -> Product | None:
        for weight, other, result_axis in ((right, left, -1), (left.mT, right.mT, -2)):
            if view := self.view_of(weight):
                *batch, inputs, outputs = view.axes
                if any(stride for axis in batch for _, stride in axis):
                    return None
                if all(stride for _, stride in (*inputs, *outputs)):  # else it was expanded
                    matrix = View(view.key, view.offset, (outputs, inputs))
                    return Product(matrix, None, other, (other.ndim - 1,), result_axis)
        return None

    def _convolution(self, given: Tensor, weight: Tensor, *settings: Any) -> Product | None:
        stride, padding, dilation, is_transposed, _, groups = settings
        view = self.view_of(weight)
        if view is None or (is_transposed and groups > 1):
            return None
        outputs, inputs, *kernel = view.axes
        if is_transposed:
            outputs, inputs = inputs, outputs
        columns = simplified(factor for axis in (inputs, *kernel) for factor in axis)
        matrix, sizes = View(view.key, view.offset, (outputs, columns)), weight.shape[2:]
        is_plain = not is_transposed and groups == 1 and not any(padding) and max(dilation) == 1
        if is_plain and tuple(stride) == sizes:
            # It cuts its input into patches, as another model may do by hand before a Linear.
            for axis, size in enumerate(sizes, 2):
                given = given.unfold(axis, size, size)
            return Product(matrix, None, given, (1, *range(weight.ndim, given.ndim)))
        return Product(matrix, None, given, (1,))


def constant_in(name: str, args: Sequence[Any]) -> float | None:
    """The factor, if the operation multiplies or divides by one number."""
    if name not in ("mul", "div") or len(args) != 2:
        return None
    return (number := lone_number(args)) and (number if name == "mul" else 1 / number)


def lone_number(args: Sequence[Any]) -> float | None:
    """The second argument, if it is a number from the code and not a weight."""
    value = args[1]
    is_lone = isinstance(value, Tensor) and not value.ndim and not isinstance(value, nn.Parameter)
    if type(value) in (int, float) or (is_lone and value.is_floating_point()):
        return float(value)
    return None


def _as_vector(view: View | None, size: int) -> View | None:
    """The view along its one axis, if it has that many elements and only repeats otherwise."""
    axes = [axis for axis in view.axes if any(stride for _, stride in axis)] if view else []
    vector = view and View(view.key, view.offset, (axes[0] if axes else (),))
    return vector if vector and len(axes) <= 1 and vector.shape == (size,) else None
