"""What every transform has in common."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from ckpttool._base.text import shape_text
from ckpttool._tensor.computed import Compute, Computed, quietly
from ckpttool._tensor.dtypes import DType
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._weights.recipes.fields import Fields
from ckpttool._weights.recipes.names import Names, Rule
from ckpttool._weights.steps.base import RecipeStep, Unsuited, one_or_list


class Job(NamedTuple):
    """The keys that one use of a transform takes away, and those that it makes."""

    sources: tuple[str, ...]
    destinations: tuple[str, ...]


JobFinder = Callable[[Mapping[str, Any]], list[Job]]  # from the entries of a state dict


class Transform(abc.ABC):
    """Makes lazy tensors from others. It is a frozen dataclass, with a recipe's field names."""

    verb: ClassVar[str]  # in a recipe
    reason: ClassVar[str]  # in JSON's `edits`
    takes_modules: ClassVar[bool] = False  # whether a recipe names `qkv` for its weight and bias

    @abc.abstractmethod
    def make(self, inputs: Sequence[LazyTensor], keys: Sequence[str]) -> list[LazyTensor]:
        """Return a tensor for each of the new `keys`, without reading data. Raises `Unsuited`."""

    @classmethod
    def read(cls, fields: Fields) -> tuple["Transform", JobFinder]:
        """Return the transform that a recipe's step states, and a function that finds its jobs."""
        raise NotImplementedError

    def names(self, job: Job) -> Names:
        """Return the names with which a recipe would state this job alone."""
        is_in_place = job.sources == job.destinations
        return job.sources if is_in_place else (*job.sources, *job.destinations)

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


def each_key(fields: Fields, to: Sequence[str] = ()) -> JobFinder:
    """Find a job for each key that the step names. Without names in `to`, the key stays."""
    rule = Rule(fields.text(fields.verb), to)
    return lambda entries: [
        Job((key,), rule.new_keys(key, found) or (key,)) for key, found in rule.matches(entries)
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
