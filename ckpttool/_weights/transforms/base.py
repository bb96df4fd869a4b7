"""What every transform has in common."""

import abc
import dataclasses
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from ckpttool._base.text import shape_text
from ckpttool._tensor.computed import Compute, Computed, quietly
from ckpttool._tensor.dtypes import FLOAT64, DType
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._tensor.storage import BLOCK, Bytes, Storage, spans
from ckpttool._tensor.views import packed
from ckpttool._weights.recipes.fields import Fields
from ckpttool._weights.recipes.names import Names, Rule
from ckpttool._weights.steps.base import RecipeStep, Unsuited, one_or_list


class Task(NamedTuple):
    """The keys that one use of a transform takes away, and those that it makes."""

    sources: tuple[str, ...]
    destinations: tuple[str, ...]


TaskFinder = Callable[[Mapping[str, Any]], list[Task]]  # from the entries of a state dict
_Maths = Callable[[Any], Any]  # from one numpy array to another


class Transform(abc.ABC):
    """Makes lazy tensors from others. It is a frozen dataclass, with a recipe's field names."""

    verb: ClassVar[str]  # in a recipe
    reason: ClassVar[str]  # in JSON's `edits`
    takes_modules: ClassVar[bool] = False  # whether a recipe names `qkv` for its weight and bias

    @abc.abstractmethod
    def make(self, inputs: Sequence[LazyTensor], keys: Sequence[str]) -> list[LazyTensor]:
        """Return a tensor for each of the new `keys`, without reading data. Raises `Unsuited`."""

    @classmethod
    def read(cls, fields: Fields) -> tuple["Transform", TaskFinder]:
        """Return the transform that a recipe's step states, and a function that finds its tasks."""
        raise NotImplementedError  # as for `Fold`, whose verb `FoldAll` reads

    def names(self, task: Task) -> Names:
        """Return the names with which a recipe would state this task alone."""
        is_in_place = task.sources == task.destinations
        return task.sources if is_in_place else (*task.sources, *task.destinations)

    def written(self, names: Names) -> RecipeStep:
        """Return the recipe's step for these `names`, which may be patterns."""
        first, *rest = names
        return {self.verb: first, **({"to": one_or_list(rest)} if rest else {}), **self.settings()}

    def settings(self) -> dict[str, Any]:
        """Return the fields of its recipe's step, other than the names."""
        record: Any = self
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(record)}
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in values.items()
            if value is not None
        }


def transformed(tensor: LazyTensor, transforms: Iterable[Transform], key: str) -> LazyTensor:
    """Return the tensor after each of the transforms in turn. Raises `Unsuited`."""
    for transform in transforms:
        (tensor,) = transform.make([tensor], [key])
    return tensor


def each_key(fields: Fields, to: Sequence[str] = ()) -> TaskFinder:
    """Find a task for each key that the step names. Without names in `to`, the key stays."""
    rule = Rule(fields.text(fields.verb), to)
    return lambda entries: [
        Task((key,), rule.new_keys(key, found) or (key,)) for key, found in rule.matches(entries)
    ]


def computed(
    inputs: Sequence[LazyTensor],
    compute: Compute,
    shape: Shape,
    key: str,
    *,
    rows: int = 1,
    dtype: DType | None = None,
    shared: Sequence[LazyTensor] = (),
) -> LazyTensor:
    """Return a `Computed` storage as a tensor, by default in the first input's dtype."""
    dtype = dtype or inputs[0].dtype
    storage = Computed(
        inputs, quietly(compute), dtype=dtype, shape=shape, rows=rows, key=key, shared=shared
    )
    return LazyTensor.dense(dtype, shape, storage)


class ColumnSums(Storage):
    """`finish(term(matrix).sum(0))` in float64, `copies` times over. It reads a block at a time."""

    __slots__ = ("_finish", "_lock", "_row", "_source", "_tensor", "_term")

    def __init__(self, matrix: LazyTensor, term: _Maths, finish: _Maths, copies: int = 1) -> None:
        self.nbytes = matrix.numel // matrix.shape[0] * copies * FLOAT64.itemsize
        self._tensor, self._source, self._term, self._finish = matrix, packed(matrix), term, finish
        self._lock, self._row = threading.Lock(), b""

    @property
    def sources(self) -> Sequence[Storage]:
        return (self._source,)

    def read(self, start: int, size: int) -> Bytes:
        with self._lock:
            row = self._row = self._row or self._sums()
        return (row * (size // len(row) + 2))[start % len(row) :][:size]

    def _sums(self) -> bytes:
        import numpy as np

        from ckpttool._tensor.blocks import numbers

        dtype, rows = self._tensor.dtype, self._tensor.shape[0]
        width, total = self._source.nbytes // rows, np.zeros(self._tensor.numel // rows)
        with np.errstate(all="ignore"):
            for span in spans(self._source.nbytes, width * max(1, BLOCK // width)):
                block = numbers.values(self._source.read(*span), dtype)
                total += self._term(block).reshape(-1, len(total)).sum(0, np.float64)
            return bytes(numbers.rounded(self._finish(total), FLOAT64))


def axis_of(dim: int, rank: int) -> int:
    """Return `dim` counted from the front, or raise if there is no such dimension."""
    if not -rank <= dim < rank:
        raise Unsuited(f"dim is {dim}, but there are only {rank} dimensions")
    return dim % rank


def need_floats(*tensors: LazyTensor) -> None:
    for tensor in tensors:
        if tensor.dtype.kind != "float" or not tensor.numel:
            found = f"{tensor.dtype.name} {shape_text(tensor.shape)}"
            raise Unsuited(f"it needs floating values, and got {found}")


def shapes_text(tensors: Sequence[LazyTensor]) -> str:
    return ", ".join(list(dict.fromkeys(shape_text(tensor.shape) for tensor in tensors))[:4])
