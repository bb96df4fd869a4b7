"""`ckpttool port`."""

from typing import Any

import click

from ckpttool._base.progress import Progress
from ckpttool._base.spec import InputShape, Spec
from ckpttool._cli import options
from ckpttool._cli.inputs import model_input, need_input
from ckpttool._cli.running import reporting
from ckpttool._cli.values import PATH
from ckpttool._io.guard import Guard
from ckpttool._io.output import Destination
from ckpttool._io.output_names import default_path
from ckpttool._ops.running.port import port_file
from ckpttool._report.proofs import port_report
from ckpttool._report.report import Report
from ckpttool._run.job import Job
from ckpttool._weights.rules import KeyRules


@click.command("port")
@click.argument("file", type=PATH)
@options.spec("from", "The old model, into which FILE loads.", required=True)
@options.model(required=True)
@model_input
@click.option(
    "-o",
    "--output",
    type=PATH,
    metavar="OUT",
    help="Where to write.  [default: NAME.ported.SUFFIX, unless a recipe is saved]",
)
@click.option(
    "--save-recipe", type=PATH, metavar="FILE", help="Write the mapping, for other such files."
)
@options.force
@options.tolerance
@options.one_device
@options.key_rules
@reporting
def command(
    *,
    file: str,
    model: Spec,
    data: Spec | None,
    batch_size: int | None,
    inputs: tuple[InputShape, ...],
    forward: Spec | None,
    output: str | None,
    save_recipe: str | None,
    force: bool,
    tolerance: float | None,
    device: str,
    rules: KeyRules,
    progress: Progress,
    **keywords: Any,  # `from` can be no parameter's name
) -> Report:
    """Find the mapping to another implementation, by running both.

    Writes the weights with which the new model computes what the old one does, once a second
    input has proven that. Exits 1, and writes nothing, if no mapping makes the outputs equal.

    \b
    Examples:
      ckpttool port old.pth --from old.py:Net --model new.py:Net \\
          --input-shape 2,3,32,32 -o new.pth
      ckpttool port vit.pth --from hf:vit-base --model timm:vit_base_patch16_224 \\
          --input-shape 1,3,224,224 --save-recipe vit.toml
    """
    need_input(data, inputs)
    if output is None and save_recipe is None:
        output = default_path(file, "ported")
    old = keywords["from"]
    guard = Guard(specs=[old, model, data, forward])
    weights, recipe = (
        None if path is None else Destination(path=path, force=force, guard=guard)
        for path in (output, save_recipe)
    )
    job = Job(model=old, data=data, batch_size=batch_size, inputs=inputs, forward=forward)
    done = port_file(
        file, rules, job, model, weights, recipe,
        tolerance=tolerance, device=device, progress=progress,
    )  # fmt: skip
    return port_report(file, done)
