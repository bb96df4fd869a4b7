"""`ckpttool validate`."""

import math
import re

import click

from ckpttool._base.progress import Progress
from ckpttool._base.spec import Spec
from ckpttool._batchnorm.report import METHODS
from ckpttool._cli import options, streams
from ckpttool._cli.running import reporting
from ckpttool._io.output import Destination, default_path
from ckpttool._ops.validate import validate
from ckpttool._report.report import Report
from ckpttool._report.validate import validation_report
from ckpttool._validate.job import Job
from ckpttool._validate.workers.launch import torchrun_rank
from ckpttool._weights.rules import KeyRules

_INPUT_DTYPES = (
    "float32", "float64", "float16", "bfloat16", "complex64",
    "int64", "int32", "int16", "int8", "uint8", "bool",
)  # fmt: skip
_COUNT = click.IntRange(min=1)


def _shape(
    context: click.Context, option: click.Parameter, text: str | None
) -> tuple[int, ...] | None:
    if text is None:
        return None
    if not re.fullmatch(r" *[1-9][0-9]{0,11} *(, *[1-9][0-9]{0,11} *)*", text):
        raise click.BadParameter(f"{text!r} is not positive sizes and commas, like 2,3,224,224")
    shape = tuple(map(int, text.split(",")))
    if math.prod(shape) >= 1 << 48:
        raise click.BadParameter(f"{text} has more elements than any machine can hold")
    return shape


@click.command("validate")
@click.argument("file")
@options.model(required=True)
@options.auto
@options.adapt
@options.key_rules
@options.spec("data", "A callable that returns a DataLoader, a Dataset or any iterable of batches.")
@click.option("--batches", type=_COUNT, metavar="N", help="Read no more than N batches.")
@click.option("--batch-size", type=_COUNT, metavar="N", help="For a bare Dataset.  [default: 32]")
@click.option(
    "--input-shape",
    callback=_shape,
    metavar="2,3,224,224",
    help="Run one random batch of this shape, instead of --data.",
)
@click.option(
    "--input-dtype",
    type=click.Choice(_INPUT_DTYPES),
    metavar="D",
    help="Its dtype, such as int64.  [default: the model's]",
)
@click.option("--forward", metavar="SPEC", help="A forward(model, batch) for unusual batches.")
@click.option(
    "--device",
    metavar="DEVICES",
    help="auto, all, or a list such as cuda:5,cuda:6 or cpu.  [default: auto]",
)
@click.option("--gpus", type=_COUNT, metavar="N", help="Use the N GPUs with the most free memory.")
@click.option(
    "--no-agreement", is_flag=True, help="Skip comparing each GPU's output with the CPU's."
)
@click.option("--update-bn", is_flag=True, help="Write the weights with new BatchNorm statistics.")
@click.option("-o", "--output", metavar="OUT", help="Where to write.  [default: NAME.bn.SUFFIX]")
@options.force
@click.option(
    "--bn-method",
    type=click.Choice(METHODS),
    help="pooled weighs samples equally with dropout off; torch does as its update_bn does.  "
    "[default: pooled]",
)
@click.option(
    "--data-parallel", is_flag=True, help="Find what nn.DataParallel would break or lose."
)
@click.option("--memory", is_flag=True, help="Show the activation memory saved for backward.")
@click.option(
    "--seed", type=int, default=0, metavar="N", help="Fixes all randomness.  [default: 0]"
)
@reporting
def command(
    *,
    file: str,
    model: Spec,
    rules: KeyRules,
    data: Spec | None,
    batches: int | None,
    batch_size: int | None,
    input_shape: tuple[int, ...] | None,
    input_dtype: str | None,
    forward: str | None,
    device: str | None,
    gpus: int | None,
    no_agreement: bool,
    update_bn: bool,
    output: str | None,
    force: bool,
    bn_method: str | None,
    data_parallel: bool,
    memory: bool,
    seed: int,
    progress: Progress,
) -> Report:
    """Reload the weights into the real model, and run it.

    Checks the values and a forward pass on each device. With --data, it also recomputes the
    BatchNorm statistics and says how stale the file's are. Exits 1 if a check fails. Under
    torchrun it joins that job.

    \b
    Examples:
      ckpttool validate swa.pth --model net.py:Net --input-shape 2,3,224,224
      ckpttool validate swa.pth --model net.py:Net --data data.py:loader \\
          --update-bn --gpus 3
      ckpttool validate a.pth --model net.py:Net --input-shape 8,64 \\
          --data-parallel --memory
    """
    member = torchrun_rank()
    silent = member is not None and member.rank > 0
    if silent:
        # Ranks share a stdout that must hold one JSON object, so their errors go to stderr.
        streams.give_up_stdout()
    options.at_most_one(data=data, input_shape=input_shape)
    options.at_most_one(device=device, gpus=gpus)
    _need("--data: random input never recalibrates", data, update_bn=update_bn)
    _need("--data", data, batches=batches, batch_size=batch_size, bn_method=bn_method)
    _need("--input-shape", input_shape, input_dtype=input_dtype)
    _need("--update-bn", update_bn, output=output is not None, force=force)
    probes = {"data_parallel": data_parallel, "memory": memory, "forward": forward}
    _need("--data or --input-shape", data or input_shape, **probes)
    job = Job(
        model=model,
        data=data,
        forward=None if forward is None else Spec("--forward", forward),
        batches=batches,
        batch_size=batch_size,
        input_shape=input_shape,
        input_dtype=input_dtype,
        method=bn_method or "pooled",
        must_update=update_bn,
        agreement=not no_agreement,
        data_parallel=data_parallel,
        memory=memory,
        seed=seed,
    )
    destination = None
    if update_bn:
        path = default_path(file, "bn") if output is None else output
        destination = Destination(path=path, force=force)
    device = "auto" if device is None else device
    done = validate(file, rules, job, destination, device=device, gpus=gpus, progress=progress)
    return validation_report(file, done, silent=silent)


def _need(wanted: str, present: object, **given: object) -> None:
    """Refuse options that would do nothing without another. Keywords are their names."""
    for name, value in given.items():
        if value and not present:
            raise click.UsageError(f"--{name.replace('_', '-')} needs {wanted}")
