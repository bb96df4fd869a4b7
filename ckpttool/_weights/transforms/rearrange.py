"""Transposes, permutations and reshapes, in einops' notation."""

import functools
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool._base import limits
from ckpttool._base.text import shape_text
from ckpttool._tensor.assembled import permuted, reshaped
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._weights.recipes.fields import Fields
from ckpttool._weights.steps.base import Unsuited
from ckpttool._weights.transforms.base import TaskFinder, Transform, each_key

_Side = list[list[str] | str]  # the names in each dimension, or the ellipsis
_ELLIPSIS = "\N{HORIZONTAL ELLIPSIS}"  # as einops' parser spells it
_LETTERS = "abcdefghijklmnopqrstuvwxyz"


@dataclass(frozen=True)
class Rearrange(Transform):
    """As `einops.rearrange(tensor, pattern, **axes)`: `"a b -> b a"` transposes."""

    verb, reason = "rearrange", "rearranged"

    pattern: str
    axes: tuple[tuple[str, int], ...] = ()

    @classmethod
    def permuting(cls, order: Sequence[int]) -> "Rearrange":
        """As `tensor.permute(order)`."""
        names = axis_names(len(order))
        return cls(f"{' '.join(names)} -> {' '.join(names[axis] for axis in order)}")

    @classmethod
    def squeezing(cls, old: Shape, new: Shape) -> "Rearrange":
        """Between shapes that differ only in dimensions of size 1."""

        def side(shape: Shape) -> str:
            names = iter(axis_names(len(shape)))
            return " ".join("1" if size == 1 else next(names) for size in shape)

        return cls(f"{side(old)} -> {side(new)}".strip())

    def inverse(self) -> "Rearrange":
        left, _, right = self.pattern.partition("->")
        return Rearrange(f"{right.strip()} -> {left.strip()}", self.axes)

    @classmethod
    def read(cls, fields: Fields) -> tuple[Transform, TaskFinder]:
        pattern, axes = fields.text("pattern"), fields.sizes_by_name("axes")
        left, _ = _parsed(pattern)
        if unused := [name for name, _ in axes if name not in _flat(left)]:
            raise Unsuited(f"axes has {unused[0]}, which the pattern lacks")
        return cls(pattern, axes), each_key(fields)

    def settings(self) -> dict[str, Any]:
        return {"pattern": self.pattern, **({"axes": dict(self.axes)} if self.axes else {})}

    def make(self, inputs: Sequence[LazyTensor], keys: Sequence[str]) -> list[LazyTensor]:
        (tensor,) = inputs
        left, right = _parsed(self.pattern)
        spare = len(tensor.shape) - len(left) + (_ELLIPSIS in left)
        if spare < 0 or (spare and _ELLIPSIS not in left):
            raise Unsuited(f"the pattern does not fit the shape {shape_text(tensor.shape)}")
        rest = [f"{_ELLIPSIS}{number}" for number in range(spare)]
        before, after = _expanded(left, rest), _expanded(right, rest)
        sizes = dict(self.axes)
        for names, size in zip(before, tensor.shape, strict=True):
            _infer(sizes, names, size)
        places = {name: place for place, name in enumerate(_flat(before))}
        factors = [tuple(sizes[name] for name in names) for names in before]
        view = permuted(tensor, factors, [places[name] for name in _flat(after)])
        return [reshaped(view, tuple(math.prod(sizes[n] for n in names) for names in after))]


def axis_names(count: int) -> list[str]:
    return [_LETTERS[n] if n < len(_LETTERS) else f"z{n}" for n in range(count)]


@functools.lru_cache(maxsize=256)
def _parsed(pattern: str) -> tuple[_Side, _Side]:
    from einops import EinopsError
    from einops.parsing import ParsedExpression

    if pattern.count("->") != 1:
        raise Unsuited('a pattern has one "->", as in "a b -> b a"')
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of names such as `in`
            left, right = map(ParsedExpression, pattern.split("->"))
    except (EinopsError, ValueError) as error:
        raise Unsuited(f"the pattern is not valid: {' '.join(str(error).split())}") from None
    if left.has_non_unitary_anonymous_axes or right.has_non_unitary_anonymous_axes:
        raise Unsuited("a size other than 1 needs a name, such as `two` with axes = { two = 2 }")
    if lone := sorted(left.identifiers ^ right.identifiers):
        raise Unsuited(f"{lone[0]} is on one side of the pattern only")
    if left.has_ellipsis_parenthesized:
        raise Unsuited("... cannot stand in brackets on the left")
    if max(len(left.identifiers), len(right.composition)) > limits.DIMENSIONS // 2:
        raise Unsuited(f"the pattern has more than {limits.DIMENSIONS // 2} axes")
    return left.composition, right.composition


def _expanded(side: _Side, rest: list[str]) -> list[list[str]]:
    """The side with these names in place of its ellipsis."""
    dimensions = []
    for names in side:
        if names == _ELLIPSIS:
            dimensions += [[name] for name in rest]
        else:
            dimensions.append(
                [n for name in names for n in (rest if name == _ELLIPSIS else [name])]
            )
    return dimensions


def _flat(side: Sequence[Sequence[str]]) -> list[str]:
    return [name for names in side for name in names]


def _infer(sizes: dict[str, int], names: list[str], size: int) -> None:
    unknown = [name for name in names if name not in sizes]
    known = math.prod(sizes[name] for name in names if name in sizes)
    if len(unknown) > 1:
        raise Unsuited(f"axes must give the size of all but one of {', '.join(unknown)}")
    if size % known if unknown else size != known:
        raise Unsuited(f"({' '.join(names)}) does not fit a dimension of size {size}")
    sizes.update(dict.fromkeys(unknown, size // known))
