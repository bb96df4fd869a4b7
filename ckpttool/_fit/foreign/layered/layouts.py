"""A foreign layer, and the transforms that give its tensors torch's layout."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckpttool._conventions import norms
from ckpttool._diff.pairing.layers import Layer
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._weights.transforms.arithmetic import Plus, Reordering
from ckpttool._weights.transforms.base import Task, Transform
from ckpttool._weights.transforms.joins import Concat, Split, Zeros
from ckpttool._weights.transforms.rearrange import Rearrange

Tensors = Mapping[str, LazyTensor]

# The kinds of layer.
LINEAR, CONVOLUTION, TRANSPOSED, EMBEDDING = "linear", "convolution", "transposed", "embedding"
NORM, RECURRENT, SLOPE, PARAMETER = "norm", "recurrent", "slope", "parameter"

# What the numbers in a layer's path stand for, where more is known than that they count up.
AS_RUN, AS_DECLARED, DISPUTED = "as run", "as declared", "disputed"

TRANSPOSE = Rearrange("i o -> o i")

_POSITIONS = {3: "w", 4: "h w", 5: "d h w"}  # a kernel's leading axes, by its rank


class Conversion:
    """One way to take a layer: the work on its stored keys, and torch's name for each result.

    A method raises `Unsuited` if the shapes rule that way out.
    """

    def __init__(self, kind: str, stored: Tensors, **keys: str | None) -> None:
        self.kind = kind
        self.keys = {name: key for name, key in keys.items() if key}
        self.work: list[tuple[Task, Transform]] = []
        self._tensors = dict(stored)

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: self._tensors[key].shape for name, key in self.keys.items()}

    def result(self, name: str) -> LazyTensor:
        return self._tensors[self.keys[name]]

    def filled_for(self, shapes: Mapping[str, Shape]) -> "Conversion":
        """A copy, with ones and zeros for the scales and biases here that it lacks."""
        other = Conversion(self.kind, self._tensors, **self.keys)
        other.work = list(self.work)
        for name, shape in shapes.items():
            is_neutral = "bias" in name or (name, self.kind) == ("weight", NORM)
            if name not in self.keys and is_neutral and len(shape) == 1:
                other.fill(name, shape[0], float(name == "weight"))
        return other

    def turn(self, name: str, *transforms: Transform) -> "Conversion":
        """Transform the tensor of this name, if the layer has it."""
        for transform in transforms if (key := self.keys.get(name)) else ():
            self._do(transform, [str(key)], [str(key)])
        return self

    def join(self, name: str, keys: Sequence[str], dim: int) -> None:
        self.keys[name] = f"{keys[0]}_joined"
        self._do(Concat(dim), keys, [self.keys[name]])

    def split(self, name: str, other: str) -> None:
        """Give the second half of a tensor the `other` name."""
        whole = self.keys[name]
        self.keys |= {own: f"{whole}_{own}" for own in (name, other)}
        self._do(Split(), [whole], [self.keys[name], self.keys[other]])

    def fill(self, name: str, size: int, value: float = 0.0) -> None:
        """Add the vector that torch has where the layer has none."""
        beside = next(iter(self.keys.values()))
        self.keys[name] = f"{beside}_{name}"
        self._do(Zeros(size), [beside], [beside, self.keys[name]])
        self.turn(name, *[Plus(value)] * bool(value))

    def shift_eps(self, old: float, new: float) -> "Conversion":
        """Let a BatchNorm's variance make up for another eps, as only their sum counts."""
        return self.turn(norms.VARIANCE, Plus(float(f"{old - new:.7g}")))

    def _do(self, transform: Transform, sources: Sequence[str], made: Sequence[str]) -> None:
        results = transform.make([self._tensors[key] for key in sources], made)
        self._tensors.update(zip(made, results, strict=True))
        self.work.append((Task(tuple(sources), tuple(made)), transform))


@dataclass(eq=False)
class GraphNode:
    """A layer in a file's own graph, with or without weights."""

    kind: str  # its class
    settings: Mapping[str, Any] = field(default_factory=dict)
    inputs: list["GraphNode"] = field(default_factory=list)
    users: list["GraphNode"] = field(default_factory=list)  # those that have it as an input

    @functools.cached_property
    def upstream(self) -> set["GraphNode"]:
        found, pending = set[GraphNode](), [self]
        while pending:
            new = [node for node in pending.pop().inputs if node not in found]
            found.update(new)
            pending += new
        return found


@dataclass(eq=False, kw_only=True)
class ForeignLayer:
    """What torch would keep in one layer."""

    keys: Sequence[str]  # as they are stored
    conversions: Sequence[Conversion] = ()  # those that its file allows; none if it is not known
    path: str  # in which numbers tell the order, and only its author's words have a meaning
    numbering: Mapping[int, str] = field(default_factory=dict)  # by the depth in that path
    name: str = ""  # as far as its author chose it, or as its role is called
    node: GraphNode | None = None  # its own, or that of a layer around it
    is_in_graph: bool = False  # whether the node is its own
    rank: int | None = None  # of its node, in a file that lists them but has no graph
    made: tuple[str, int] | None = None  # its class, and its number in the order of making those
    follows: "ForeignLayer | None" = None  # what torch's models declare just before it
    settings: Mapping[str, Any] = field(default_factory=dict)  # under torch's names
    has_stated_eps: bool = False  # else that setting is only the framework's default
    doubt: str = ""  # why its conversion is a guess
    obstacle: str = ""  # why no layer of torch's computes the same

    @functools.cached_property
    def by_path(self) -> Layer:
        return Layer(self.path, {}, {})

    @functools.cached_property
    def by_name(self) -> Layer:
        return Layer(self.name, {}, {})


def numbered(kind: str, number: int) -> str:
    """A path's segment for a generated name. Its words are hidden: `multi_head` is no head."""
    return f"x{''.join(filter(str.isalpha, kind)).lower()}_{number}"


def linear(stored: Tensors, kernel: str, bias: str | None) -> Conversion:
    return Conversion(LINEAR, stored, weight=kernel, bias=bias).turn("weight", TRANSPOSE)


def convolution(stored: Tensors, kernel: str, bias: str | None, kind: str) -> Conversion:
    """Swap the kernel's last two axes, and put them first. That suits a transposed one too."""
    return _with_kernel(kind, stored, kernel, bias, "{0} i o -> o i {0}")


def depthwise(stored: Tensors, kernel: str, bias: str | None) -> Conversion:
    return _with_kernel(CONVOLUTION, stored, kernel, bias, "{0} i m -> (i m) 1 {0}")


def flipped(stored: Tensors, kernel: str, bias: str | None) -> Conversion:
    """A transposed convolution whose kernel is that of a plain one over the spread-out input."""
    found = _with_kernel(TRANSPOSED, stored, kernel, bias, "{0} i o -> i o {0}")
    return found.turn("weight", *flips(found.shapes["weight"]))


def flips(weight: Shape) -> list[Transform]:
    """The transforms that reverse each position's axis of one of torch's kernels."""
    axes = ((dim, size) for dim, size in enumerate(weight) if dim > 1 and size > 1)
    return [Reordering.by_index(range(size)[::-1], dim) for dim, size in axes]


def _with_kernel(
    kind: str, stored: Tensors, kernel: str, bias: str | None, pattern: str
) -> Conversion:
    turn = Rearrange(pattern.format(_POSITIONS.get(len(stored[kernel].shape), "w")))
    return Conversion(kind, stored, weight=kernel, bias=bias).turn("weight", turn)


def projection(stored: Tensors, kernel: str, bias: str | None, *, is_output: bool) -> Conversion:
    """One of attention's four matrices, which have an axis for the heads."""
    found = Conversion(LINEAR, stored, weight=kernel, bias=bias)
    if is_output:
        return found.turn("weight", Rearrange("h d o -> o (h d)"))
    found.turn("weight", Rearrange("i h d -> (h d) i"))
    return found.turn("bias", Rearrange("h d -> (h d)"))


def norm(stored: Tensors, keys: Sequence[str | None]) -> Conversion:
    """`keys` are those of the scale, the bias, the mean and the variance."""
    names = "weight", "bias", norms.MEAN, norms.VARIANCE
    return Conversion(NORM, stored, **dict(zip(names, keys, strict=False)))
