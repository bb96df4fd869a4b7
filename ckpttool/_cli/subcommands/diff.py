"""`ckpttool diff`."""

import click

from ckpttool._base.progress import Progress
from ckpttool._base.spec import Spec
from ckpttool._cli import options
from ckpttool._cli.running import reporting
from ckpttool._cli.values import PATH
from ckpttool._io.output import Destination
from ckpttool._ops.diff import diff_sources, diff_with_target, tolerance_of
from ckpttool._report.diff import diff_report
from ckpttool._report.report import Report
from ckpttool._weights.rules import KeyRules


@click.command("diff")
@click.argument("a", type=PATH)
@click.argument("b", type=PATH, required=False)
@options.model()
@options.like
@options.key_rules
@options.save_recipe
@options.select_b
@click.option(
    "--no-values", is_flag=True, help="Compare keys, shapes and dtypes only: would A load?"
)
@click.option(
    "--rtol", type=float, default=0.0, metavar="X", help="Relative tolerance, of B's value."
)
@click.option("--atol", type=float, default=0.0, metavar="X", help="Absolute tolerance.")
@click.option(
    "--ignore-dtype", is_flag=True, help="Let other dtypes pass, within --rtol and --atol."
)
@click.option("--all", "everything", is_flag=True, help="List every change, not only one screen.")
@reporting
def command(
    *,
    a: str,
    b: str | None,
    model: Spec | None,
    like: str | None,
    rules: KeyRules,
    save_recipe: str | None,
    select_b: str | None,
    no_values: bool,
    rtol: float,
    atol: float,
    ignore_dtype: bool,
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
      ckpttool diff half.pth full.pth --ignore-dtype --rtol 5e-4 --atol 3e-8
      ckpttool diff run.pth run.pth --select model --select-b ema
      ckpttool diff a.pth --model torchvision.models:vgg16 \\
          --model-arg num_classes=10
    """
    options.at_most_one(B=b, model=model, like=like)
    options.at_most_one(model=model, select_b=select_b)
    options.need("a checkpoint B", b is not None, ignore_dtype=ignore_dtype)
    tolerance = tolerance_of(rtol, atol, b is not None and not no_values)
    target, recipe = None, None if save_recipe is None else Destination(path=save_recipe)
    if b is not None:
        found = diff_sources(
            a, b, rules, select_b, tolerance, progress, recipe, ignore_dtype=ignore_dtype
        )
    elif model is not None or like is not None:
        target, found = diff_with_target(
            a, rules, model=model, like=like, select_b=select_b, save_recipe=recipe
        )
    else:
        raise click.UsageError("name something to compare with: a checkpoint B, --model or --like")
    return diff_report(found, target, rules, everything=everything)
