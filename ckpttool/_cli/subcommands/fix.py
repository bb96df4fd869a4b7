"""`ckpttool fix`."""

from typing import Any

import click

from ckpttool._base.errors import bad_argument
from ckpttool._base.progress import Progress
from ckpttool._base.spec import Spec
from ckpttool._cli import options
from ckpttool._cli.running import reporting
from ckpttool._cli.values import PATH
from ckpttool._io.guard import Guard
from ckpttool._io.output import Destination
from ckpttool._io.output_names import default_path
from ckpttool._ops.fix import fix
from ckpttool._ops.writing import Written
from ckpttool._report.report import Report
from ckpttool._report.written import written_report
from ckpttool._weights.rules import KeyRules


@click.command("fix")
@click.argument("files", type=PATH, metavar="FILE...", nargs=-1, required=True)
@click.option(
    "-o", "--output", type=PATH, metavar="OUT", help="Where to write.  [default: NAME.fixed.SUFFIX]"
)
@click.option(
    "--output-dir", type=PATH, metavar="FOLDER", help="Write each FILE there, under its own name."
)
@options.auto
@options.adapt
@options.grid
@options.key_rules
@options.model()
@options.like
@options.save_recipe
@click.option(
    "--keep-container", is_flag=True, help="Unwrap in place and keep all else, for resuming."
)
@click.option(
    "--optimizer",
    type=PATH,
    metavar="SPEC",
    help="With --keep-container and --model: a function that builds the optimizer from the "
    "model, or an optimizer's class.",
)
@click.option("--dry-run", is_flag=True, help="Say what would be done, and write nothing.")
@options.force
@reporting
def command(
    *,
    files: tuple[str, ...],
    output: str | None,
    output_dir: str | None,
    rules: KeyRules,
    model: Spec | None,
    like: str | None,
    save_recipe: str | None,
    keep_container: bool,
    optimizer: str | None,
    dry_run: bool,
    force: bool,
    progress: Progress,
) -> Report:
    """Write bare weights that load_state_dict accepts.

    Removes DataParallel, DDP, AveragedModel, torch.compile, FSDP and activation checkpoint
    wrappers, and leaves the optimizer behind. FILE is never changed. With a target, exits 1 and
    writes nothing unless the weights fit it. Of several files, a bad one does not stop the others,
    and the exit code is then 2.

    \b
    Examples:
      ckpttool fix swa_model.pth
      ckpttool fix run.ckpt --select ema -o ema.safetensors
      ckpttool fix run/*.pth --output-dir fixed
      ckpttool fix old.pth --model net.py:build --exclude 'head.*'
      ckpttool fix old.pth --model net.py:Net --auto
      ckpttool fix last.pth --keep-container --model net.py:Net --rename enc stem
    """
    options.at_most_one(model=model, like=like)
    options.at_most_one(like=like, keep_container=keep_container)
    options.at_most_one(save_recipe=save_recipe is not None, keep_container=keep_container)
    has_optimizer = optimizer is not None
    options.need("--keep-container and --model", keep_container and model, optimizer=has_optimizer)
    if rules.adapt and not model and like is None:
        raise click.UsageError("--adapt needs --model or --like, whose sizes it adapts to")
    options.at_most_one(output=output is not None, output_dir=output_dir is not None)
    options.at_most_one(save_recipe=save_recipe is not None, output_dir=output_dir is not None)
    maker = None if optimizer is None else Spec("--optimizer", optimizer)
    guard = Guard(specs=[model, maker])
    recipe = (
        None if save_recipe is None else Destination(path=save_recipe, force=force, guard=guard)
    )
    shared: dict[str, Any] = {"model": model, "dry_run": dry_run, "progress": progress}

    def fix_one(file: str, destination: Destination) -> Written:
        if keep_container:
            from ckpttool._ops.fix_container import fix_container

            return fix_container(file, destination, rules, optimizer=maker, **shared)
        return fix(file, destination, rules, like=like, save_recipe=recipe, **shared)

    if output_dir is None:
        if files[1:]:
            hint = "-o OUT names the output of one file, and --output-dir FOLDER takes several"
            raise bad_argument(f"got {len(files)} files, and no --output-dir", hint)
        path = default_path(files[0], "fixed") if output is None else output
        done = fix_one(files[0], Destination(path=path, force=force, guard=guard))
        return written_report(files[0], done, say_clean=True)
    from ckpttool._ops.runs.fix_many import destinations, fix_each
    from ckpttool._ops.runs.order import files_of
    from ckpttool._report.many_files import many_files_report

    paths = files_of(files)
    wanted = destinations(paths, output_dir, Guard(paths, [model, maker]), force=force)
    if model:
        from ckpttool._ops.goal import Goal

        shared["built"] = Goal.of_spec(model, rules)
    as_json = click.get_current_context().params["as_json"]
    return many_files_report(fix_each(wanted, fix_one), output_dir, as_json=as_json)
