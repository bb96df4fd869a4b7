"""`ckpttool history`."""

import click

from ckpttool._base.progress import Progress
from ckpttool._cli import options
from ckpttool._cli.running import reporting
from ckpttool._cli.values import PATH
from ckpttool._ops.runs.history import history
from ckpttool._report.history import history_report
from ckpttool._report.report import Report
from ckpttool._weights.rules import KeyRules


@click.command("history")
@click.argument("files", type=PATH, metavar="FILE...", nargs=-1, required=True)
@options.key_rules
@reporting
def command(*, files: tuple[str, ...], rules: KeyRules, progress: Progress) -> Report:
    """Find when a training run went wrong.

    Gives a row for each file, in natural order: how far its weights moved, the layer that moved
    most, and any NaN or infinity, in the optimizer's state too. Ends with the last sound file.
    Exits 1 if a file is damaged or not finite.

    \b
    Examples:
      ckpttool history run/*.pth
      ckpttool history run/ --select ema
    """
    return history_report(history(files, rules, progress))
