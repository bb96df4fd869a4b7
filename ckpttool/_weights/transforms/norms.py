"""A BatchNorm and the layer before it: folding the two into one, and the way back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool._base.keys import join, parent
from ckpttool._base.text import shape_text
from ckpttool._conventions.norms import MEAN, VARIANCE
from ckpttool._tensor.dtypes import FLOAT32
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._weights.recipes.fields import Fields
from ckpttool._weights.recipes.names import Names, Rule
from ckpttool._weights.steps.base import Unsuited
from ckpttool._weights.transforms.arithmetic import Plus
from ckpttool._weights.transforms.base import (
    Task,
    TaskFinder,
    Transform,
    computed,
    each_key,
    need_floats,
    shapes_text,
)
from ckpttool._weights.transforms.joins import zeros


def eps_in(fields: Fields) -> float:
    if not fields.has("eps"):
        raise Unsuited("it lacks `eps`, which no file holds; torch's default is 1e-5")
    if not 0 <= (eps := fields.number("eps")) < 1:
        raise Unsuited("eps is from 0 to below 1")
    return eps


@dataclass(frozen=True)
class NormFold(Transform):
    """The weight and the bias of a layer and its norm together, as in eval mode.

    The inputs are the layer's weight and bias, then the norm's mean, variance, weight and bias,
    as far as it has those. A transposed convolution has its outputs along `dim` 1, for each group.
    """

    verb, reason = "fold", "folded"

    eps: float
    dim: int = 0

    def make(self, inputs: Sequence[LazyTensor], keys: Sequence[str]) -> list[LazyTensor]:
        need_floats(*inputs)
        weight, *vectors = inputs
        channels, shape = vectors[0].numel, weight.shape
        groups = channels // shape[1] if self.dim and shape[1:] else 1
        fits = len(shape) > 1 and groups * shape[self.dim] == channels and shape[0] % groups == 0
        if not fits or any(one.shape != (channels,) for one in vectors):
            raise Unsuited(f"the shapes {shapes_text(inputs)} do not suit with dim = {self.dim}")

        def factor(variance: Any, gain: Any = 1) -> Any:
            return gain / (variance + self.eps) ** 0.5

        def folded_weight(blocks: Iterator[Any]) -> Any:
            values, factors = next(blocks), factor(*blocks)
            if self.dim:
                values = values.reshape(groups, shape[0] // groups, shape[1], -1)
            return values * (factors.reshape(groups, 1, -1, 1) if self.dim else factors)

        def folded_bias(blocks: Iterator[Any]) -> Any:
            bias, mean, *rest = blocks
            return (bias - mean) * factor(*rest[:2]) + sum(rest[2:])

        rows = 1 if self.dim else channels
        return [
            computed([weight, *vectors[2:4]], folded_weight, shape, keys[0], rows=rows),
            computed(vectors, folded_bias, (channels,), keys[1], dtype=weight.dtype),
        ]


@dataclass(frozen=True)
class NeutralNorm(Transform):
    """A layer's bias becomes a BatchNorm after it, which only adds that bias."""

    verb, reason = "batchnorm", "split"

    eps: float

    def make(self, inputs: Sequence[LazyTensor], keys: Sequence[str]) -> list[LazyTensor]:
        (bias,) = inputs
        need_floats(bias)
        if len(bias.shape) != 1:
            raise Unsuited(f"{shape_text(bias.shape)} is no bias")
        (weight,) = Plus(1).make([zeros(bias.dtype, bias.shape)], keys[:1])
        (variance,) = Plus(1 - self.eps).make([zeros(FLOAT32, bias.shape)], keys[3:])
        return [weight, bias, zeros(bias.dtype, bias.shape), variance]

    @staticmethod
    def task(bias: str, norm: str) -> Task:
        return Task((bias,), tuple(join(norm, one) for one in ("weight", "bias", MEAN, VARIANCE)))

    @classmethod
    def read(cls, fields: Fields) -> tuple[Transform, TaskFinder]:
        rule = Rule(fields.text(cls.verb), [fields.text("to")])
        return cls(eps_in(fields)), lambda entries: [
            cls.task(key, *rule.new_keys(key, found)) for key, found in rule.matches(entries)
        ]

    def names(self, task: Task) -> Names:
        return *task.sources, parent(task.destinations[0])


@dataclass(frozen=True)
class PassThrough(Transform):
    """Keep a tensor, and add the weight of a layer that passes its input on, as a skip does.

    The `shape` is that of a Linear's weight, or of a convolution's with a kernel of 1.
    """

    verb, reason = "identity", "summed"

    shape: tuple[int, ...]

    def make(self, inputs: Sequence[LazyTensor], keys: Sequence[str]) -> list[LazyTensor]:
        (tensor,) = inputs
        need_floats(tensor)
        if len(self.shape) < 2 or self.shape[0] % self.shape[1] or set(self.shape[2:]) - {1}:
            raise Unsuited("shape is [outputs, inputs of a group], and then only ones")
        rows, columns = self.shape[:2]

        def diagonal(blocks: Iterator[Any]) -> Any:
            import numpy as np

            return np.tile(np.eye(columns, dtype=np.float32), (rows // columns, 1))

        return [tensor, computed([zeros(tensor.dtype, (1,))], diagonal, self.shape, keys[1])]

    @classmethod
    def read(cls, fields: Fields) -> tuple[Transform, TaskFinder]:
        find = each_key(fields, [fields.text("to")])
        return cls(fields.sizes("shape")), lambda entries: [
            Task(old, old + new) for old, new in find(entries)
        ]

    def names(self, task: Task) -> Names:
        return task.destinations
