"""`ckpttool convert`."""

import re

import click

from ckpttool._base.progress import Progress
from ckpttool._cli import options
from ckpttool._cli.running import reporting
from ckpttool._cli.values import PATH, dtype_name
from ckpttool._io.output import Destination
from ckpttool._ops.convert import convert
from ckpttool._report.report import Report
from ckpttool._report.written import written_report
from ckpttool._tensor import dtypes
from ckpttool._tensor.dtypes import DType
from ckpttool._weights.rules import KeyRules
from ckpttool._weights.steps.values import Cast

_DTYPES = ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")


def _dtype(context: click.Context, parameter: click.Parameter, text: str | None) -> DType | None:
    return None if text is None else dtypes.BY_NAME[dtype_name(text, _DTYPES)]


def _size(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    if match := re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?(?:([KMGT])(I)?)?B?", text.strip().upper()):
        power = " KMGT".index(match[2] or " ")
        if size := int(float(match[1]) * (1024 if match[3] else 1000) ** power):
            return size
    raise click.BadParameter(f"{text!r} is not a size such as 5GB, 500MB or 2GiB")


@click.command("convert")
@click.argument("file", type=PATH)
@click.argument("out", required=False, type=PATH)
@click.option("-o", "--output", type=PATH, metavar="OUT", help="The same as OUT.")
@options.key_rules
@click.option(
    "--dtype",
    metavar="D",
    callback=_dtype,
    shell_complete=lambda context, option, start: [
        name for name in _DTYPES if name.startswith(start)
    ],
    help=f"Cast floating tensors: {', '.join(_DTYPES)}.",
)
@click.option(
    "--keep-dtype",
    type=options.KEY_TEXT,
    multiple=True,
    metavar="GLOB",
    help="Spare matching keys the cast, such as '*norm*'. Repeatable.",
)
@click.option(
    "--config-from",
    type=PATH,
    metavar="FOLDER",
    help="Take the config and tokenizer from here.  [default: from beside FILE]",
)
@click.option(
    "--max-shard-size", metavar="SIZE", callback=_size, help="Write OUT as a folder of shards."
)
@options.force
@reporting
def command(
    *,
    file: str,
    out: str | None,
    output: str | None,
    rules: KeyRules,
    dtype: DType | None,
    keep_dtype: tuple[str, ...],
    config_from: str | None,
    max_shard_size: int | None,
    force: bool,
    progress: Progress,
) -> Report:
    """Write the weights in another format or dtype, in constant memory.

    FILE may be a file, a model's folder, or a folder that DeepSpeed, FSDP or Meta's code saved.
    An OUT that ends in / is a folder for from_pretrained; one that ends in .safetensors gets that
    format, and any other torch's. Keys are normalized as by fix.

    \b
    Examples:
      ckpttool convert model.pth model.safetensors --dtype bfloat16
      ckpttool convert run/checkpoint-500 out/ --dtype bfloat16
      ckpttool convert base/ out/ --lora run/checkpoint-500
      ckpttool convert model.pth shards --max-shard-size 5GB
    """
    options.at_most_one(OUT=out is not None, output=output is not None)
    if (out := output if out is None else out) is None:
        raise click.UsageError("name the output, after FILE or with -o")
    options.need("--dtype", dtype, keep_dtype=keep_dtype)
    destination = Destination(path=out, force=force, max_shard_bytes=max_shard_size)
    cast = Cast(dtype.name, keep_dtype) if dtype else None
    done = convert(file, destination, rules._replace(config_from=config_from), cast, progress)
    return written_report(file, done, say_clean=False)
