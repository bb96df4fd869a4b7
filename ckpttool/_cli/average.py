"""`ckpttool average`."""

import click

from ckpttool._base.keys import folded
from ckpttool._base.notes import Note, lines_of
from ckpttool._base.progress import Progress
from ckpttool._base.text import counted, listed, shell_word, wrapped
from ckpttool._cli import options
from ckpttool._cli.printing import Report
from ckpttool._cli.running import reporting
from ckpttool._io.output import Destination
from ckpttool._ops.average import average
from ckpttool._report.json_fields import output_json
from ckpttool._report.written import output_line
from ckpttool._weights.rules import KeyRules


def _numbers(
    context: click.Context, parameter: click.Parameter, text: str | None
) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of numbers such as 1,1,2") from None


@click.command("average")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("-o", "--output", metavar="OUT", required=True, help="Where to write.")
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
    next_steps = []
    if done.has_batchnorm:
        hint = f"ckpttool validate {shell_word(output)} --model SPEC --data SPEC --update-bn"
        next_steps.append(
            Note("bn-stale", "averaged weights need new BatchNorm statistics", "warning", hint)
        )

    def lines() -> list[str]:
        summary = f"averaged {counted(done.averaged, 'tensor')} over {len(files)} inputs"
        if done.copied:
            summary += f"; took {listed(folded(done.copied), 2)} from {files[-1]}"
        written = output_line(done.output, done.averaged + len(done.copied))
        return [*lines_of(done.notes), *wrapped(summary), written, *lines_of(next_steps)]

    return Report(
        ok=True,
        notes=[*done.notes, *next_steps],
        lines=lines,
        result=lambda: {
            "inputs": list(files),
            "weights": list(done.weights),
            "output": output_json(done.output),
            "averaged": done.averaged,
            "copied": list(done.copied),
        },
    )
