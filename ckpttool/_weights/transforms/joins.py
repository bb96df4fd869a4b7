"""Several tensors become one, or one becomes several. Only bytes move."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from ckpttool._base import limits
from ckpttool._tensor.assembled import joined, narrowed, reshaped
from ckpttool._tensor.dtypes import DType
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._tensor.storage import Bytes, Storage
from ckpttool._weights.recipes.fields import Fields
from ckpttool._weights.recipes.names import REGEX, Names, Rule, for_names, placeholders
from ckpttool._weights.steps.base import RecipeStep, Unsuited
from ckpttool._weights.transforms.base import (
    Task,
    TaskFinder,
    Transform,
    axis_of,
    each_key,
    need_floats,
    shapes_text,
)

_PART = "\N{OBJECT REPLACEMENT CHARACTER}"  # holds the place of a stacked part's number


@dataclass(frozen=True)
class Zeros(Transform):
    """Keep a tensor, and add a vector of zeros in its dtype: the bias that it does not have."""

    verb, reason = "zeros", "bias-added"

    size: int

    def make(self, inputs: Sequence[LazyTensor], keys: Sequence[str]) -> list[LazyTensor]:
        (tensor,) = inputs
        need_floats(tensor)
        return [tensor, zeros(tensor.dtype, (self.size,))]

    @classmethod
    def read(cls, fields: Fields) -> tuple[Transform, TaskFinder]:
        find = each_key(fields, [fields.text("to")])
        return cls(fields.size("size")), lambda entries: [
            Task(old, old + new) for old, new in find(entries)
        ]

    def names(self, task: Task) -> Names:
        return task.destinations


def zeros(dtype: DType, shape: Shape) -> LazyTensor:
    return LazyTensor.dense(dtype, shape, _Zeros(math.prod(shape) * dtype.itemsize))


class _Zeros(Storage):
    __slots__ = ()

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes

    def read(self, start: int, size: int) -> Bytes:
        return bytes(size)


class Joining(Transform):
    """Makes one tensor of several, which a recipe lists."""

    @classmethod
    def stated_in(cls, fields: Fields) -> Transform:
        return cls()

    @classmethod
    def read(cls, fields: Fields) -> tuple[Transform, TaskFinder]:
        to, transform = fields.text("to"), cls.stated_in(fields)
        rules = [Rule(source, [to]) for source in fields.several(cls.verb)]

        def find(entries: Mapping[str, Any]) -> list[Task]:
            filed = for_names(len(rules), entries)
            columns, tasks = [rule.by_new_key(filed) for rule in rules], []
            for new in {key: None for column in columns for key in column}:
                for rule, column in zip(rules, columns, strict=True):
                    if (count := len(column.get(new, ()))) != 1:
                        raise Unsuited(f"{rule.source} has {count} keys for {new}, and needs one")
                tasks.append(Task(tuple(column[new][0] for column in columns), (new,)))
            return tasks

        return transform, find

    def written(self, names: Names) -> RecipeStep:
        return {self.verb: list(names[:-1]), "to": names[-1], **self.settings()}


@dataclass(frozen=True)
class Concat(Joining):
    """Join along a dimension: `attn.{q,k,v}.weight` become `attn.qkv.weight`."""

    verb, reason = "concat", "joined"
    takes_modules = True

    dim: int = 0

    def make(self, inputs: Sequence[LazyTensor], keys: Sequence[str]) -> list[LazyTensor]:
        dim = _own_axis(self.dim, inputs[0], keys[0])
        if len({(*one.shape[:dim], len(one.shape), *one.shape[dim + 1 :]) for one in inputs}) > 1:
            raise Unsuited(f"the shapes {shapes_text(inputs)} must agree outside dim {dim}")
        _need_one_dtype(inputs)
        return [joined(inputs, dim)]

    @classmethod
    def stated_in(cls, fields: Fields) -> Transform:
        return cls(fields.integer("dim"))


@dataclass(frozen=True)
class Split(Transform):
    """Cut along a dimension, into parts of these `sizes` or else into equal ones."""

    verb, reason = "split", "split"
    takes_modules = True

    dim: int = 0
    sizes: tuple[int, ...] | None = None

    def make(self, inputs: Sequence[LazyTensor], keys: Sequence[str]) -> list[LazyTensor]:
        (whole,) = inputs
        dim = _own_axis(self.dim, whole, keys[0])
        length = whole.shape[dim]
        sizes = self.sizes or (length // len(keys),) * len(keys)
        if len(sizes) != len(keys):
            raise Unsuited(f"there are {len(sizes)} sizes for {len(keys)} names")
        if sum(sizes) != length:
            parts = f"the sum of {list(sizes)}" if self.sizes else f"{len(keys)} equal parts"
            raise Unsuited(f"dim {dim} has size {length}, which is not {parts}")
        starts = accumulate(sizes, initial=0)
        return [narrowed(whole, dim, *span) for span in zip(starts, sizes, strict=False)]

    @classmethod
    def read(cls, fields: Fields) -> tuple[Transform, TaskFinder]:
        find = each_key(fields, fields.several("to"))
        sizes = fields.sizes("sizes") if fields.has("sizes") else None
        return cls(fields.integer("dim"), sizes), find

    @classmethod
    def into(cls, sizes: Sequence[int], dim: int) -> "Split":
        """Return the split into these sizes. Equal ones are left unsaid, so it suits any size."""
        return cls(dim, tuple(sizes) if len(set(sizes)) > 1 else None)


@dataclass(frozen=True)
class _Stacking(Transform):
    """What stacking and unstacking share: one side of the step has a placeholder for the parts."""

    dim: int = 0

    def written(self, names: Names) -> RecipeStep:
        return super().written(tuple(name.replace(_PART, "{part}") for name in names))


def _counting_rule(fields: Fields) -> tuple[Rule, str]:
    """Return the rule of a stack or an unstack, and the placeholder that numbers its parts."""
    source, to = fields.text(fields.verb), fields.text("to")
    parts, whole = (source, to) if fields.verb == "stack" else (to, source)
    own = [] if source.startswith(REGEX) else {*placeholders(parts)} - {*placeholders(whole)}
    if len(own) != 1:
        raise Unsuited(f"{parts} needs one placeholder that {whole} lacks, to number the parts")
    (counter,) = own
    return Rule(source, [to], counter=counter), counter


def _with_part(keys: Names) -> str:
    """Return the first of some numbered keys, with `_PART` in place of its number."""
    start = next(at for at, char in enumerate(keys[0]) if char != keys[1][at])
    return keys[0][:start] + _PART + keys[0][start + 1 :]


@dataclass(frozen=True)
class Stack(_Stacking):
    """Join along a new dimension: `experts.{0..7}.weight` become `experts.weight`."""

    verb, reason = "stack", "joined"

    def make(self, inputs: Sequence[LazyTensor], keys: Sequence[str]) -> list[LazyTensor]:
        shape = inputs[0].shape
        if any(one.shape != shape for one in inputs):
            raise Unsuited(f"the shapes {shapes_text(inputs)} must be equal")
        _need_one_dtype(inputs)
        dim = axis_of(self.dim, len(shape) + 1)
        return [joined([reshaped(one, (*shape[:dim], 1, *shape[dim:])) for one in inputs], dim)]

    @classmethod
    def read(cls, fields: Fields) -> tuple[Transform, TaskFinder]:
        rule, counter = _counting_rule(fields)

        def find(entries: Mapping[str, Any]) -> list[Task]:
            tasks = []
            for new, keys in rule.by_new_key(entries).items():
                numbered = sorted((int(found[counter]), key) for key, found in rule.matches(keys))
                if [number for number, _ in numbered] != list(range(len(keys))):
                    raise Unsuited(f"the parts of {new} are not numbered 0 to {len(keys) - 1}")
                tasks.append(Task(tuple(key for _, key in numbered), (new,)))
            return tasks

        return cls(fields.integer("dim")), find

    def names(self, task: Task) -> Names:
        return _with_part(task.sources), *task.destinations


@dataclass(frozen=True)
class Unstack(_Stacking):
    """Give each index of a dimension a tensor of its own."""

    verb, reason = "unstack", "split"

    def make(self, inputs: Sequence[LazyTensor], keys: Sequence[str]) -> list[LazyTensor]:
        (whole,) = inputs
        dim = axis_of(self.dim, len(whole.shape))
        shape = whole.shape[:dim] + whole.shape[dim + 1 :]
        return [reshaped(narrowed(whole, dim, index, 1), shape) for index in range(len(keys))]

    @classmethod
    def read(cls, fields: Fields) -> tuple[Transform, TaskFinder]:
        (rule, counter), dim = _counting_rule(fields), fields.integer("dim")

        def find(entries: Mapping[str, Any]) -> list[Task]:
            tasks, total = [], 0
            for key, found in rule.matches(entries):
                shape = getattr(entries[key], "shape", None) or ()
                count = shape[axis_of(dim, len(shape))]
                limits.check_tensor_count("its result", total := total + count)
                numbered = ({**found, counter: str(number)} for number in range(count))
                tasks.append(Task((key,), tuple(rule.new_keys(key, one)[0] for one in numbered)))
            return tasks

        return cls(dim), find

    def names(self, task: Task) -> Names:
        return *task.sources, _with_part(task.destinations)


def _own_axis(dim: int, tensor: LazyTensor, key: str) -> int:
    """Return the axis to join or cut. With an (in, out) weight's `dim` 1, a bias uses 0."""
    is_bias = dim == 1 and len(tensor.shape) == 1 and key.endswith("bias")
    return 0 if is_bias else axis_of(dim, len(tensor.shape))


def _need_one_dtype(inputs: Sequence[LazyTensor]) -> None:
    if len(names := sorted({one.dtype.name for one in inputs})) > 1:
        raise Unsuited(
            f"the dtypes differ ({', '.join(names)}); convert the file to one dtype first"
        )
