"""`ckpttool diff`."""

import click

from ckpttool._base.notes import lines_of
from ckpttool._base.progress import Progress
from ckpttool._base.spec import Spec
from ckpttool._cli import options
from ckpttool._cli.printing import Report
from ckpttool._cli.running import reporting
from ckpttool._diff import report
from ckpttool._ops.diff import diff_sources, diff_with_like, diff_with_model, tolerance_of
from ckpttool._report.json_fields import diff_json
from ckpttool._report.written import loading_lines
from ckpttool._weights.rules import KeyRules


@click.command("diff")
@click.argument("a")
@click.argument("b", required=False)
@options.model()
@options.like
@options.key_rules
@click.option(
    "--select-b", type=options.KEY_TEXT, metavar="PATH", help="The weights to take from B."
)
@click.option(
    "--no-values", is_flag=True, help="Compare keys, shapes and dtypes only: would A load?"
)
@click.option(
    "--rtol", type=float, default=0.0, metavar="X", help="Relative tolerance, of B's value."
)
@click.option("--atol", type=float, default=0.0, metavar="X", help="Absolute tolerance.")
@click.option("--all", "everything", is_flag=True, help="List every change, not only one screen.")
@reporting
def command(
    *,
    a: str,
    b: str | None,
    model: Spec | None,
    like: str | None,
    rules: KeyRules,
    select_b: str | None,
    no_values: bool,
    rtol: float,
    atol: float,
    everything: bool,
    progress: Progress,
) -> Report:
    """Say what differs, why, and which flags would mend it.

    Compares A with the checkpoint B, or asks whether it would load into a target. Both sides are
    normalized first; renames apply to A. Exits 0 if they are the same or it fits, and 1 if not.

    \b
    Examples:
      ckpttool diff swa_model.pth last_epoch_model.pth
      ckpttool diff a.pth b.safetensors --atol 1e-6 --all
      ckpttool diff run.pth run.pth --select model --select-b ema
      ckpttool diff a.pth --model torchvision.models:vgg16 \\
          --model-arg num_classes=10
    """
    options.at_most_one(B=b, model=model, like=like)
    options.at_most_one(model=model, select_b=select_b)
    tolerance = tolerance_of(rtol, atol, b is not None and not no_values)
    plan = None
    if b is not None:
        diff = diff_sources(a, b, rules, select_b, tolerance, progress)
    elif model is not None:
        plan, diff = diff_with_model(a, model, rules)
    elif like is not None:
        plan, diff = diff_with_like(a, like, rules, select_b)
    else:
        raise click.UsageError("name something to compare with: a checkpoint B, --model or --like")

    def lines() -> list[str]:
        text = lines_of(diff.notes) + report.lines(diff, everything=everything)
        if diff.ok and plan:
            text += loading_lines(plan, _loading_call(a, rules))
        return text

    return Report(ok=diff.ok, notes=diff.notes, lines=lines, result=lambda: diff_json(diff))


def _loading_call(path: str, rules: KeyRules) -> str:
    arguments = {
        "select": rules.select,
        "rename": dict(rules.renames),
        "exclude": list(rules.excludes),
    }
    given = "".join(f", {name}={value!r}" for name, value in arguments.items() if value)
    return f"ckpttool.load_into(model, {path!r}{given})"
