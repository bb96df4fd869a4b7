"""`ckpttool convert`."""

import re

import click

from ckpttool._base.progress import Progress
from ckpttool._cli import options
from ckpttool._cli.running import reporting
from ckpttool._io.output import Destination
from ckpttool._ops.convert import convert
from ckpttool._report.report import Report
from ckpttool._report.written import written_report
from ckpttool._tensor import dtypes
from ckpttool._tensor.dtypes import DType
from ckpttool._weights.rules import KeyRules

_DTYPES = ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
_ALIASES = {
    "fp64": "float64",
    "fp32": "float32",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
}


def _dtype(context: click.Context, parameter: click.Parameter, text: str | None) -> DType | None:
    if text is None:
        return None
    name = text.lower().removeprefix("torch.")
    if _ALIASES.get(name, name) not in _DTYPES:
        raise click.BadParameter(f"{text!r} is not one of {', '.join(_DTYPES)}")
    return dtypes.BY_NAME[_ALIASES.get(name, name)]


def _size(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    if match := re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?(?:([KMGT])(I)?)?B?", text.strip().upper()):
        power = " KMGT".index(match[2] or " ")
        if size := int(float(match[1]) * (1024 if match[3] else 1000) ** power):
            return size
    raise click.BadParameter(f"{text!r} is not a size such as 5GB, 500MB or 2GiB")


@click.command("convert")
@click.argument("file")
@click.argument("out")
@options.key_rules
@click.option(
    "--dtype", metavar="D", callback=_dtype, help=f"Cast floating tensors: {', '.join(_DTYPES)}."
)
@click.option(
    "--max-shard-size", metavar="SIZE", callback=_size, help="Write OUT as a folder of shards."
)
@options.force
@reporting
def command(
    *,
    file: str,
    out: str,
    rules: KeyRules,
    dtype: DType | None,
    max_shard_size: int | None,
    force: bool,
    progress: Progress,
) -> Report:
    """Write the weights in another format or dtype, in constant memory.

    FILE may be a file, a sharded model's folder or index, or a distributed checkpoint's folder.
    An OUT that ends in .safetensors gets that format, and any other torch's. Keys are
    normalized as by fix.

    \b
    Examples:
      ckpttool convert model.pth model.safetensors --dtype bfloat16
      ckpttool convert dcp_folder model.pth
      ckpttool convert model.pth shards --max-shard-size 5GB
    """
    destination = Destination(path=out, force=force, max_shard_bytes=max_shard_size)
    return written_report(file, convert(file, destination, rules, dtype, progress), say_clean=False)
