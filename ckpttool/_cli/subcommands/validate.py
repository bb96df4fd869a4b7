"""`ckpttool validate`."""

import click

from ckpttool._base.progress import Progress
from ckpttool._base.spec import InputShape, Spec
from ckpttool._batchnorm.report import METHODS
from ckpttool._cli import options, streams
from ckpttool._cli.inputs import COUNT, model_input
from ckpttool._cli.options import need
from ckpttool._cli.running import reporting
from ckpttool._cli.values import PATH
from ckpttool._io.guard import Guard
from ckpttool._io.output import Destination
from ckpttool._io.output_names import default_path
from ckpttool._ops.running.validate import Request, Subject, validate
from ckpttool._report.report import Report
from ckpttool._report.validate import validation_report
from ckpttool._run.job import Job
from ckpttool._run.workers.launch import torchrun_rank
from ckpttool._weights.rules import KeyRules


@click.command("validate")
@click.argument("files", type=PATH, nargs=-1, metavar="[FILE]...")
@options.model(required=True)
@options.auto
@options.adapt
@options.grid
@options.key_rules
@model_input
@click.option("--batches", type=COUNT, metavar="N", help="Read no more than N batches.")
@click.option(
    "--min-accuracy", type=float, metavar="0.95", help="Fail below this share of right predictions."
)
@click.option("--strict", is_flag=True, help="Fail on any warning.")
@click.option(
    "--device",
    metavar="DEVICES",
    help="auto, all, or a list such as cuda:5,cuda:6 or cpu.  [default: auto]",
)
@click.option("--gpus", type=COUNT, metavar="N", help="Use the N GPUs with the most free memory.")
@click.option(
    "--no-agreement", is_flag=True, help="Skip comparing each GPU's output with the CPU's."
)
@click.option("--update-bn", is_flag=True, help="Write the weights with new BatchNorm statistics.")
@click.option(
    "-o", "--output", type=PATH, metavar="OUT", help="Where to write.  [default: NAME.bn.SUFFIX]"
)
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
    files: tuple[str, ...],
    model: Spec,
    rules: KeyRules,
    data: Spec | None,
    batches: int | None,
    batch_size: int | None,
    inputs: tuple[InputShape, ...],
    forward: Spec | None,
    min_accuracy: float | None,
    strict: bool,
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

    Checks the values and a forward pass on each device. With --data, it also measures accuracy,
    recomputes the BatchNorm statistics and says how stale the file's are. Several files give a row
    each; with none, the model is checked as built. Exits 1 if a check fails. Under torchrun it
    joins that job.

    \b
    Examples:
      ckpttool validate swa.pth --model net.py:Net --input-shape 2,3,224,224
      ckpttool validate swa.pth --model net.py:Net --data data.py:loader \\
          --update-bn --gpus 3
      ckpttool validate run/*.pth --model net.py:Net --data data.py:test \\
          --min-accuracy 0.95
      ckpttool validate --model net.py:Net --input-shape 8,64 \\
          --data-parallel --memory
    """
    member = torchrun_rank()
    silent = member is not None and member.rank > 0
    if silent:
        # Ranks share a stdout that must hold one JSON object, so their errors go to stderr.
        streams.give_up_stdout()
    options.at_most_one(device=device, gpus=gpus)
    need("--data: random input never recalibrates", data, update_bn=update_bn)
    need(
        "--data", data, batches=batches, bn_method=bn_method, min_accuracy=min_accuracy is not None
    )
    need("--update-bn", update_bn, output=output is not None, force=force)
    need("--data or --input-shape", data or inputs, data_parallel=data_parallel, memory=memory)
    need("a FILE", files, update_bn=update_bn)
    if not files and rules != KeyRules():
        raise click.UsageError("options that choose or change keys need a FILE")
    need(
        "a single FILE; several are each written beside their input", len(files) < 2, output=output
    )
    if min_accuracy is not None and not 0 <= min_accuracy <= 1:
        raise click.UsageError("--min-accuracy is a share from 0 to 1, such as 0.95")
    job = Job(
        model=model,
        data=data,
        forward=forward,
        batches=batches,
        batch_size=batch_size,
        inputs=inputs,
        min_accuracy=min_accuracy,
        method=bn_method or "pooled",
        must_update=update_bn,
        agreement=not no_agreement,
        data_parallel=data_parallel,
        memory=memory,
        seed=seed,
    )
    guard = Guard(files, [model, data, forward])

    def subject(file: str) -> Subject:
        if not update_bn:
            return Subject(file)
        path = default_path(file, "bn") if output is None else output
        return Subject(file, Destination(path=path, force=force, guard=guard))

    subjects = [*map(subject, dict.fromkeys(files))] or [Subject(None)]
    request = Request(subjects, rules, job, strict)
    device = "auto" if device is None else device
    results = validate(request, device=device, gpus=gpus, progress=progress)
    return validation_report(results, silent=silent)
