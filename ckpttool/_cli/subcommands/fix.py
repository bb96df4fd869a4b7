"""`ckpttool fix`."""

import click

from ckpttool._base.progress import Progress
from ckpttool._base.spec import Spec
from ckpttool._cli import options
from ckpttool._cli.running import reporting
from ckpttool._io.output import Destination, default_path
from ckpttool._ops.fix import fix, fix_container
from ckpttool._report.report import Report
from ckpttool._report.written import written_report
from ckpttool._weights.rules import KeyRules


@click.command("fix")
@click.argument("file")
@click.option("-o", "--output", metavar="OUT", help="Where to write.  [default: NAME.fixed.SUFFIX]")
@options.auto
@options.adapt
@options.key_rules
@options.model()
@options.like
@options.save_recipe
@click.option(
    "--keep-container", is_flag=True, help="Unwrap in place and keep all else, for resuming."
)
@click.option("--dry-run", is_flag=True, help="Say what would be done, and write nothing.")
@options.force
@reporting
def command(
    *,
    file: str,
    output: str | None,
    rules: KeyRules,
    model: Spec | None,
    like: str | None,
    save_recipe: str | None,
    keep_container: bool,
    dry_run: bool,
    force: bool,
    progress: Progress,
) -> Report:
    """Write bare weights that load_state_dict accepts.

    Removes DataParallel, DDP, AveragedModel, torch.compile, FSDP and activation checkpoint
    wrappers, and leaves the optimizer behind. FILE is never changed. With a target, exits 1 and
    writes nothing unless the weights fit it.

    \b
    Examples:
      ckpttool fix swa_model.pth
      ckpttool fix run.ckpt --select ema -o ema.safetensors
      ckpttool fix old.pth --model net.py:build --exclude 'head.*'
      ckpttool fix old.pth --model net.py:Net --auto
      ckpttool fix last.pth --keep-container --model net.py:Net --rename enc stem
    """
    options.at_most_one(model=model, like=like)
    options.at_most_one(like=like, keep_container=keep_container)
    options.at_most_one(save_recipe=save_recipe is not None, keep_container=keep_container)
    if rules.adapt and not model and like is None:
        raise click.UsageError("--adapt needs --model or --like, whose sizes it adapts to")
    recipe = None if save_recipe is None else Destination(path=save_recipe, force=force)
    destination = Destination(
        path=default_path(file, "fixed") if output is None else output, force=force
    )
    if keep_container:
        fixed = fix_container(
            file, destination, rules, model=model, dry_run=dry_run, progress=progress
        )
    else:
        fixed = fix(
            file,
            destination,
            rules,
            model=model,
            like=like,
            save_recipe=recipe,
            dry_run=dry_run,
            progress=progress,
        )
    return written_report(file, fixed, say_clean=True)
