"""The options that give a model its input: `--data`, or `--input-shape`, and `--forward`."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import click

from ckpttool._base.spec import InputShape, Spec
from ckpttool._base.text import sizes_in
from ckpttool._cli import options, values

_DTYPES = (
    "float32", "float64", "float16", "bfloat16", "complex64",
    "int64", "int32", "int16", "int8", "uint8", "bool",
)  # fmt: skip

COUNT = click.IntRange(min=1)


def _dtype(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    return None if text is None else values.dtype_name(text, _DTYPES)


def _parsed(
    context: click.Context, option: click.Parameter, texts: Sequence[str]
) -> list[InputShape]:
    inputs: list[InputShape] = []
    for text in texts:
        found = re.fullmatch(r"(?:([A-Za-z_]\w*)=)?([^:]*)(?::(.*))?", text)
        if not found or not (shape := sizes_in(found[2])):
            examples = "like 2,3,224,224 or 2x3x224x224 or input_ids=2,16:int64"
            raise click.BadParameter(f"{text!r} is not positive sizes, {examples}")
        one = InputShape(found[1], shape, _dtype(context, option, found[3]))
        if math.prod(one.shape) >= 1 << 48:
            raise click.BadParameter(f"{text} has more elements than any machine can hold")
        if one.name and any(other.name == one.name for other in inputs):
            raise click.BadParameter(f"{one.name} is given twice")
        inputs.append(one)
    return inputs


def model_input(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the options, and passes them on as `data`, `batch_size`, `inputs` and `forward`."""

    @options.spec(
        "data", "A callable that returns a DataLoader, a Dataset or any iterable of batches."
    )
    @click.option(
        "--batch-size", type=COUNT, metavar="N", help="For a bare Dataset.  [default: 32]"
    )
    @click.option(
        "--input-shape",
        callback=_parsed,
        multiple=True,
        metavar="2,3,224,224",
        help="Run one random batch of this shape, instead of --data. Repeatable, with a name "
        "and a dtype too: input_ids=2,16:int64.",
    )
    @click.option(
        "--input-dtype",
        callback=_dtype,
        metavar="D",
        help="Its dtype, such as int64.  [default: the model's]",
    )
    @click.option(
        "--forward",
        type=values.PATH,
        metavar="SPEC",
        help="A forward(model, batch) for unusual batches.",
    )
    @functools.wraps(function)
    def run(**given: Any) -> Any:
        shapes, dtype, forward = map(given.pop, ("input_shape", "input_dtype", "forward"))
        options.at_most_one(data=given["data"], input_shape=shapes)
        options.need("--data", given["data"], batch_size=given["batch_size"])
        options.need("--input-shape", shapes, input_dtype=dtype)
        options.need("--data or --input-shape", given["data"] or shapes, forward=forward)
        inputs = tuple(one._replace(dtype=one.dtype or dtype) for one in shapes)
        call = None if forward is None else Spec("--forward", forward)
        return function(inputs=inputs, forward=call, **given)

    return run


def need_input(data: Spec | None, inputs: Sequence[InputShape]) -> None:
    if not data and not inputs:
        raise click.UsageError("give the models an input, with --input-shape or --data")
