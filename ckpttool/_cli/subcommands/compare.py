"""`ckpttool compare`."""

import click

from ckpttool._base.progress import Progress
from ckpttool._base.spec import InputShape, Spec
from ckpttool._cli import options, streams
from ckpttool._cli.inputs import model_input, need_input
from ckpttool._cli.running import reporting
from ckpttool._cli.values import PATH
from ckpttool._ops.running.compare import compare_files, models_for
from ckpttool._report.proofs import comparison_report
from ckpttool._report.report import Report
from ckpttool._run.job import Job
from ckpttool._weights.rules import KeyRules


@click.command("compare")
@click.argument("a", type=PATH)
@click.argument("b", type=PATH)
@options.model()
@options.spec("model_b", "B's model, if it is not A's.")
@model_input
@options.tolerance
@options.one_device
@options.key_rules
@options.select_b
@reporting
def command(
    *,
    a: str,
    b: str,
    model: Spec | None,
    model_b: Spec | None,
    data: Spec | None,
    batch_size: int | None,
    inputs: tuple[InputShape, ...],
    forward: Spec | None,
    tolerance: float | None,
    device: str,
    rules: KeyRules,
    select_b: str | None,
    progress: Progress,
) -> Report:
    """Run two checkpoints on one input, and name the layer at which they part.

    Each is loaded strictly, into its own model or both into one. Renames and a recipe apply to A.
    Two models' folders need no --model: each is built from its own config.
    Exits 0 if the outputs agree, and 1 if they differ or prove nothing.

    \b
    Examples:
      ckpttool compare half.safetensors full.pth --model net.py:Net \\
          --input-shape 2,3,224,224
      ckpttool compare new.pth old.pth --model net.py:Net --model-b old.py:Net \\
          --data data.py:loader
    """
    need_input(data, inputs)
    streams.expect_user_code()
    model, model_b = models_for((a, b), model, model_b)
    job = Job(model=model, data=data, batch_size=batch_size, inputs=inputs, forward=forward)
    both = rules, rules.for_reference(select_b)
    found = compare_files((a, b), both, job, model_b, tolerance=tolerance, device=device)
    return comparison_report(found, (a, b))
