"""The base's weights as the model has them once loaded, and the way back to the files' spelling.

An adapter names the model's modules. A file may keep those under other keys, fused, apart or
reordered. So a merge works on the loaded form, and stores again only what it changed.
"""

import copy
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any, NamedTuple

from ckpttool._base.text import shape_text
from ckpttool._tensor.assembled import joined, narrowed, permuted, reshaped
from ckpttool._tensor.computed import cast
from ckpttool._tensor.dtypes import DType
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._tensor.storage import Bytes, Storage, Widen
from ckpttool._tensor.views import packed
from ckpttool._weights.steps.base import Unsuited

Store = Callable[[Sequence[Any]], Sequence[Any]]  # from loaded values to stored ones
Converted = tuple[Sequence[Any], Store]  # the values after one change, and what undoes it

_EXPERTS_AT_ONCE = 4  # that the threads of one writer may be reading


@dataclass(frozen=True, eq=False)
class Apart:
    """A parameter of shape [experts, rows, columns] whose file has each expert's matrices alone."""

    experts: Sequence[Sequence[LazyTensor]]  # an expert's matrices follow one another by rows

    @property
    def shape(self) -> Shape:
        first = self.experts[0]
        return len(self.experts), sum(part.shape[0] for part in first), first[0].shape[1]

    def whole(self) -> LazyTensor:
        return reshaped(joined([part for parts in self.experts for part in parts], 0), self.shape)

    def with_parts(self, make: Callable[[int, int, LazyTensor], LazyTensor]) -> "Apart":
        """Replace each matrix with `make(its expert's number, its first row, the matrix)`."""
        starts = list(accumulate((part.shape[0] for part in self.experts[0][:-1]), initial=0))
        return Apart(
            [
                [make(number, start, part) for start, part in zip(starts, parts, strict=True)]
                for number, parts in enumerate(self.experts)
            ]
        )


class Link(NamedTuple):
    """Some keys of the files, and the values that they become in the model."""

    keys: Sequence[str]
    loaded: Mapping[str, Any]
    store: Store | None = None  # None if the one key is only renamed


class LinkedBase(NamedTuple):
    """The base's entries, with the links that lead from some of them to the model's own."""

    base: Mapping[str, Any]
    links: Sequence[Link] = ()
    # These two are known only if the model was built.
    order: Sequence[str] = ()  # of its keys
    transposed: Collection[str] | None = None  # its experts that declare `is_transposed`

    def entries(self) -> dict[str, Any]:
        """Return the entries under the model's names. A key without a link keeps its own."""
        linked = {key for link in self.links for key in link.keys}
        found = {key: value for key, value in self.base.items() if key not in linked}
        return found | {name: value for link in self.links for name, value in link.loaded.items()}

    def stored(self, entries: Mapping[str, Any]) -> dict[str, Any]:
        """Return the model's changed `entries` as the files spell them. Raises `Unsuited`."""
        result, rest = dict(self.base), dict(entries)
        for link in self.links:
            new = {name: rest.pop(name) for name in link.loaded}
            if all(new[name] is old for name, old in link.loaded.items()):
                continue
            for name, old in link.loaded.items() if link.store else ():
                if (shape := getattr(new[name], "shape", ())) != old.shape:
                    shapes = f"{shape_text(old.shape)}, and the adapter's is {shape_text(shape)}"
                    raise Unsuited(f"{name} is {shapes}")
            values = list(new.values())
            result.update(zip(link.keys, link.store(values) if link.store else values, strict=True))
        if taken := next((key for link in self.links for key in link.keys if key in rest), None):
            raise Unsuited(f"it adds {taken}, which in the base's files is another tensor")
        return result | rest


# Ways to store a parameter. Each raises `Unsuited` if the tensors are not of that form.


def need_alike(tensors: Sequence[Any], but_for: int | None = None) -> None:
    """Raise unless these are tensors of one dtype and shape, but for one dimension."""
    if not tensors or not all(isinstance(one, LazyTensor) and one.numel for one in tensors):
        raise Unsuited("a part is no plain tensor")
    forms = {
        (one.dtype, *(0 if axis == but_for else size for axis, size in enumerate(one.shape)))
        for one in tensors
    }
    if len(forms) > 1:
        raise Unsuited("its parts differ in dtype or shape")


def apart_link(base: Mapping[str, Any], name: str, keys: Sequence[Sequence[str]]) -> Link:
    """Link `experts.gate_up_proj` to its `keys`: each expert's gate, then each expert's up."""
    for own in keys:
        need_alike([base.get(key) for key in own])
    firsts = [base[own[0]] for own in keys]
    need_alike(firsts, but_for=0)
    if len(firsts[0].shape) != 2 or len(set(map(len, keys))) > 1:
        raise Unsuited("its experts are not matrices of equal number")
    by_expert = list(zip(*keys, strict=True))
    old = Apart([[base[key] for key in own] for own in by_expert])

    def store(values: Sequence[Any]) -> list[LazyTensor]:
        (new,) = values
        if not isinstance(new, Apart):  # the adapter holds all of it
            whole = new
            new = old.with_parts(
                lambda number, start, part: cast(
                    rows_of(whole, number, start, part.shape[0]), part.dtype, name
                )
            )
        return list(chain.from_iterable(new.experts))

    return Link(list(chain.from_iterable(by_expert)), {name: old}, store)


def fused_link(base: Mapping[str, Any], key: str, names: Sequence[Sequence[str]]) -> Link:
    """Link a stored `experts.gate_up_proj` to the `names` of each expert's equal matrices."""
    whole = base[key]
    rows = whole.shape[1] // len(names[0])
    loaded = {
        name: rows_of(whole, number, place * rows, rows)
        for number, own in enumerate(names)
        for place, name in enumerate(own)
    }

    def store(values: Sequence[Any]) -> list[LazyTensor]:
        parts = [packed(value) for value in values]
        # What a part holds while it is read then goes with the copy.
        return [stacked(whole, lambda number: copy.copy(parts[number]), len(parts), parts)]

    return Link([key], loaded, store)


def joining(parts: Sequence[LazyTensor], dim: int) -> Converted:
    """As `torch.cat`."""
    need_alike(parts, but_for=dim)
    sizes = [part.shape[dim] for part in parts]
    return [joined(parts, dim)], lambda values: cutting(values[0], dim, sizes)[0]


def cutting(whole: LazyTensor, dim: int, sizes: Sequence[int]) -> Converted:
    """As `torch.split`."""
    if sum(sizes) != whole.shape[dim] or min(sizes) < 0:
        raise Unsuited("it has not the size of its parts")
    spans = zip(accumulate(sizes, initial=0), sizes, strict=False)
    return [narrowed(whole, dim, *span) for span in spans], lambda values: [joined(values, dim)]


def transposed(tensor: LazyTensor, first: int, second: int) -> LazyTensor:
    """As `torch.transpose`."""
    order = list(range(len(tensor.shape)))
    order[first], order[second] = order[second], order[first]
    return permuted(tensor, [(size,) for size in tensor.shape], order)


def interleaved(tensor: LazyTensor, dim: int, groups: int, is_paired: bool) -> LazyTensor:
    """Turn pairs (a b a b) into halves (a a b b) within each group of one axis, or else back."""
    shape = tensor.shape
    half, odd = divmod(shape[dim], 2 * groups)
    if odd:
        raise Unsuited("it cannot be cut into pairs")
    sizes = (groups, half, 2) if is_paired else (groups, 2, half)
    split = reshaped(tensor, (*shape[:dim], *sizes, *shape[dim + 1 :]))
    return reshaped(transposed(split, dim + 1, dim + 2), shape)


# Tensors of shape [experts, rows, columns].


def rows_of(stack: LazyTensor, number: int, start: int = 0, rows: int | None = None) -> LazyTensor:
    """Return `stack[number, start : start + rows]`, by default with all its rows."""
    shape = stack.shape[1] if rows is None else rows, stack.shape[2]
    offset = stack.offset + number * stack.stride[0] + start * stack.stride[1]
    return reshaped(LazyTensor(stack.dtype, shape, stack.stride[1:], offset, stack.storage), shape)


def stacked(
    like: LazyTensor, make: Callable[[int], Storage], count: int, sources: Sequence[Storage]
) -> LazyTensor:
    """Return a tensor `like` this one, of `count` equal parts that are computed from `sources`."""
    return LazyTensor.dense(like.dtype, like.shape, _Stack(make, count, like.nbytes, sources))


class _Stack(Storage):
    """Equal parts, each made as it is read. A `Chain` would hold every expert's factor at once."""

    __slots__ = ("_count", "_make", "_recent", "_sources")

    is_rounded = True

    def __init__(
        self, make: Callable[[int], Storage], count: int, nbytes: int, sources: Sequence[Storage]
    ) -> None:
        self._make, self._count, self.nbytes, self._sources = make, count, nbytes, sources
        self._recent = functools.lru_cache(_EXPERTS_AT_ONCE)(make)

    @property
    def sources(self) -> Sequence[Storage]:
        return self._sources

    def widened(self, dtype: DType, to: DType, widen: Widen) -> Storage:
        nbytes = self.nbytes // dtype.itemsize * to.itemsize
        return _Stack(lambda number: widen(self._make(number)), self._count, nbytes, self._sources)

    def read(self, start: int, size: int) -> Bytes:
        width, parts = self.nbytes // self._count, []
        while size:
            number, within = divmod(start, width)
            length = min(size, width - within)
            parts.append(self._recent(number).read(within, length))
            start, size = start + length, size - length
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def verify(self) -> None:
        self._recent.cache_clear()
        super().verify()
