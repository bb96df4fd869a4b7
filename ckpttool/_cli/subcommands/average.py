"""`ckpttool average`."""

import click

from ckpttool._base.progress import Progress
from ckpttool._cli import options
from ckpttool._cli.running import reporting
from ckpttool._cli.values import PATH
from ckpttool._io.output import Destination
from ckpttool._ops.average import average
from ckpttool._report.average import average_report
from ckpttool._report.report import Report
from ckpttool._weights.rules import KeyRules


def _numbers(
    context: click.Context, parameter: click.Parameter, text: str | None
) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of numbers such as 1,1,2") from None


@click.command("average")
@click.argument("files", type=PATH, metavar="FILE...", nargs=-1, required=True)
@click.option("-o", "--output", type=PATH, metavar="OUT", required=True, help="Where to write.")
@options.key_rules
@click.option("--weights", metavar="1,1,2", callback=_numbers, help="Each input's relative weight.")
@options.force
@reporting
def command(
    *,
    files: tuple[str, ...],
    output: str,
    rules: KeyRules,
    weights: list[float] | None,
    force: bool,
    progress: Progress,
) -> Report:
    """Average the weights of several checkpoints.

    Floating tensors are summed in float64 and keep their dtype; everything else comes from the
    last input. The inputs may be wrapped differently.

    \b
    Examples:
      ckpttool average epoch8.pth epoch9.pth epoch10.pth -o swa.pth
      ckpttool average a.pth b.safetensors -o soup.safetensors --weights 3,1
    """
    done = average(files, Destination(path=output, force=force), rules, weights, progress)
    return average_report(files, done)
