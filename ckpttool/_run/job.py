"""What the workers are asked to do, and where each one sits. This module imports no torch."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple

from ckpttool._base.errors import bad_argument
from ckpttool._base.hints import named, option, phrase
from ckpttool._base.spec import Spec
from ckpttool._base.values import at_most_one, bad_value, dtype_name, need, several, sizes_in
from ckpttool._run.metrics.score import MetricChoice

_MODEL_DTYPES = ("float64", "float32", "float16", "bfloat16")
_INPUT_DTYPES = (
    "float32", "float64", "float16", "bfloat16", "complex64",
    "int64", "int32", "int16", "int8", "uint8", "bool",
)  # fmt: skip


class InputShape(NamedTuple):
    """One random input of a model."""

    name: str | None  # of the argument; None is the next one by position
    shape: tuple[int, ...]
    dtype: str | None  # None is the model's


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    model: Spec
    data: Spec | None = None
    bn_data: Spec | None = None  # for new statistics, in place of `data`
    test_data: Spec | None = None
    forward: Spec | None = None
    metric: MetricChoice = field(default_factory=MetricChoice)
    dtype: str | None = None  # in which the model runs, if not as it is built
    batches: int | None = None  # the most to read, by all workers together
    batch_size: int | None = None
    inputs: tuple[InputShape, ...] = ()
    min_accuracy: float | None = None
    method: str = "pooled"
    must_update: bool = False  # whether layers that cannot be updated are an error
    agreement: bool = True
    data_parallel: bool = False
    memory: bool = False
    seed: int = 0

    @property
    def specs(self) -> list[Spec]:
        data = self.data, self.bn_data, self.test_data
        return [spec for spec in (self.model, *data, self.forward, self.metric.spec) if spec]

    @property
    def live(self) -> str | None:
        """The name of a part that only this process has."""
        return next((spec.name for spec in self.specs if spec.live is not None), None)

    def need_input(self) -> None:
        if not self.data and not self.inputs:
            raise bad_argument(phrase("give the models an input, with {input_shape} or {data}"))


def job_of(
    model: Spec,
    data: Spec | None,
    batch_size: int | None,
    input_shape: Any,
    input_dtype: object,
    forward: Any,
    has_graph: bool = False,
) -> Job:
    """The job that runs the model on what these options give it, or a graph declares."""
    inputs = _input_shapes(input_shape, input_dtype)
    at_most_one(data=data, input_shape=inputs or None)
    need(named("data"), data, batch_size=batch_size)
    need(named("input_shape"), inputs, input_dtype=input_dtype)
    need(phrase("{data} or {input_shape}"), data or inputs or has_graph, forward=forward)
    call = Spec.of("forward", forward)
    return Job(model=model, data=data, batch_size=batch_size, inputs=inputs, forward=call)


def refuse_iterators(*data: Any) -> None:
    """For data that is read more than once."""
    if any(isinstance(one, Iterator) for one in data):
        hint = "give a DataLoader, a list, or a function that makes the iterator"
        raise bad_argument("the data is read more than once, which an iterator cannot be", hint)


def model_dtype(given: object) -> str | None:
    """From the value of the option `dtype`."""
    return None if given is None else dtype_name("dtype", given, _MODEL_DTYPES)


def _input_shapes(given: Any, dtype: object) -> tuple[InputShape, ...]:
    """From a shape, several, a mapping from names to shapes, or texts such as `ids=2,16:int64`."""
    shapes = several(given)
    if isinstance(given, Mapping):
        shapes = [f"{name}={shape}" for name, shape in given.items()]
    elif shapes and isinstance(shapes[0], Integral):
        shapes = [",".join(map(str, shapes))]
    default = None if dtype is None else dtype_name("input_dtype", dtype, _INPUT_DTYPES)
    inputs: list[InputShape] = []
    for text in map(str, shapes):
        found = re.fullmatch(r"(?:([A-Za-z_]\w*)=)?([^:]*)(?::(.*))?", text)
        if not found or not (shape := sizes_in(found[2])):
            examples = "like 2,3,224,224 or 2x3x224x224 or input_ids=2,16:int64"
            raise bad_value("input_shape", text, f"positive sizes, {examples}")
        if math.prod(shape) >= 1 << 48:
            raise bad_argument(
                phrase("{} is too large for any machine", option("input_shape", text))
            )
        if found[1] and any(other.name == found[1] for other in inputs):
            raise bad_argument(phrase("{input_shape} has {} twice", found[1]))
        own = default if found[3] is None else dtype_name("input_shape", found[3], _INPUT_DTYPES)
        inputs.append(InputShape(found[1], shape, own))
    return tuple(inputs)


@dataclass(frozen=True, slots=True)
class Device:
    """A device under the user's name for it."""

    label: str
    uuid: str | None = None  # None is the CPU
    name: str | None = None
    inside: str = "cuda:0"  # what torch calls a GPU where the work runs; a worker sees only one


CPU = Device("cpu")


@dataclass(frozen=True, slots=True)
class Membership:
    """A worker's place among those that one command started."""

    rank: int
    size: int
    store: str  # the file through which they meet
