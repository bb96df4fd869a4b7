"""Paths and dtypes, in the spellings that people type."""

import os
import re
from collections.abc import Sequence
from typing import Any

import click

_DTYPE_ALIASES = {
    "fp64": "float64", "f64": "float64", "double": "float64",
    "fp32": "float32", "f32": "float32", "float": "float32",
    "fp16": "float16", "f16": "float16", "half": "float16", "bf16": "bfloat16",
    "long": "int64", "int": "int32", "short": "int16",
}  # fmt: skip


class _Path(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """A shell leaves the `~` of `--output=~/x` as it is."""

    name = "path"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        text = str(value)
        is_real = text.startswith("~") and os.path.lexists(re.split(r"[/\\]", text)[0])
        return text if is_real else os.path.expanduser(text)

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> Any:
        return click.Path().shell_complete(ctx, param, incomplete)


PATH = _Path()


def dtype_name(text: str, allowed: Sequence[str]) -> str:
    name = text.strip().lower().removeprefix("torch.")
    if (name := _DTYPE_ALIASES.get(name, name)) not in allowed:
        raise click.BadParameter(f"{text!r} is not one of {', '.join(allowed)}")
    return name
