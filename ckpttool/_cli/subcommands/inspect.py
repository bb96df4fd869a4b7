"""`ckpttool inspect`."""

import click

from ckpttool._base.progress import Progress
from ckpttool._cli.options import KEY_TEXT, no_verify
from ckpttool._cli.running import reporting
from ckpttool._cli.values import PATH
from ckpttool._ops.inspect import inspect
from ckpttool._report.inspect import inspect_report
from ckpttool._report.report import Report


@click.command("inspect")
@click.argument("file", type=PATH)
@click.option("--select", type=KEY_TEXT, metavar="PATH", help="Look at one part only.")
@click.option(
    "--depth", type=click.IntRange(min=1), metavar="N", help="Levels of modules to list, in full."
)
@click.option("--stats", is_flag=True, help="Read the data: range, mean, NaN and Inf counts, CRCs.")
@no_verify
@reporting
def command(
    *,
    file: str,
    select: str | None,
    depth: int | None,
    stats: bool,
    no_verify: bool,
    progress: Progress,
) -> Report:
    """Show what a checkpoint holds. Only --stats reads all of its data.

    \b
    Examples:
      ckpttool inspect swa_model.pth
      ckpttool inspect run.ckpt --select state_dict --depth 3 --stats
    """
    found = inspect(
        file, selected=select, verify=not no_verify, depth=depth, stats=stats, progress=progress
    )
    return inspect_report(found, depth)
