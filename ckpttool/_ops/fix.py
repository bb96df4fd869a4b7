"""`fix`: bare weights that `load_state_dict` accepts."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from ckpttool._base.errors import bad_argument
from ckpttool._base.hints import phrase
from ckpttool._base.progress import Progress, progress_bar
from ckpttool._base.spec import Arguments, Spec
from ckpttool._base.values import FilePath, at_most_one, is_module, need, path_of, several
from ckpttool._io.guard import Guard
from ckpttool._io.output import Destination, check_destination
from ckpttool._ops.operation import key_rules, operation
from ckpttool._ops.pipeline import (
    Salvaged,
    Source,
    name_of,
    open_source,
    prepare,
    share_variants,
    source_of,
    without_a_target,
)
from ckpttool._ops.resuming import fix_container
from ckpttool._ops.writing import Written, config_folder, default_output, destination_of, write
from ckpttool._weights.rules import GridSizes, KeyRules, Keys, Repair

if TYPE_CHECKING:
    from torch import nn
    from typing_extensions import Unpack

    from ckpttool._ops.goal import Goal
    from ckpttool._ops.runs.fix_many import FixedFiles


@operation(warns=True)
def fix(
    source: Source | Iterable[FilePath],
    output: FilePath | None = None,
    *,
    output_dir: FilePath | None = None,
    model: nn.Module | Callable[..., nn.Module] | FilePath | None = None,
    model_arg: Arguments = None,
    like: Source | None = None,
    auto: bool = False,
    adapt: bool = False,
    grid: GridSizes | None = None,
    save_recipe: FilePath | None = None,
    keep_container: bool = False,
    optimizer: Callable[..., Any] | str | None = None,
    salvage: bool = False,
    dry_run: bool = False,
    force: bool = False,
    progress: bool = False,
    **keys: Unpack[Keys],
) -> Written | FixedFiles:
    """Write a checkpoint's weights under bare keys. With a target, write them only if they fit.

    >>> ckpttool.fix("swa_model.pth").output.path
    'swa_model.fixed.pth'

    Args:
        source: A path, a URL, an open binary file or a mapping; with `output_dir`, several paths.
        output: Where to write. The default is ``NAME.fixed.SUFFIX``, beside the source.
        output_dir: Write each source there, under its own name.
        model: The target: a module, which is not changed, or its class or SPEC.
        model_arg: Keyword arguments for that class or SPEC.
        like: A checkpoint whose keys and shapes are the target.
        auto: Take every step that has one reading and loses nothing.
        adapt: As `auto`, and resize or replace layers for transfer learning.
        grid: For `adapt`, the file's and the model's grids of patches: ``"12x101:12x50"``.
        save_recipe: Where to write the steps and the advice, for review.
        keep_container: Edit the weights where they stand and keep all else, for resuming.
        optimizer: With `keep_container`, what builds the optimizer from the model, or its class.
        salvage: Take the weights from a save that was cut short, if they are all there and sound.
        dry_run: Write nothing.
        force: Replace the output if it exists.
        progress: Show a progress bar.
        **keys: As for `load`.

    Raises:
        CheckpointError: It could not be done. Of several files, the others are written first.
    """
    rules = key_rules(**keys)._replace(repair=Repair.of(auto, adapt, grid))
    sources = [source_of(one) for one in ([source] if is_module(source) else several(source))]
    spec, maker = Spec.of("model", model, model_arg), Spec.of("optimizer", optimizer)
    at_most_one(model=spec, like=like)
    at_most_one(like=like, keep_container=keep_container)
    at_most_one(save_recipe=save_recipe, keep_container=keep_container)
    at_most_one(output=output, output_dir=output_dir)
    at_most_one(save_recipe=save_recipe, output_dir=output_dir)
    need(phrase("{keep_container} and {model}"), keep_container and spec, optimizer=maker)
    need(
        phrase("{model} or {like}, whose sizes it adapts to"), spec or like is not None, adapt=adapt
    )
    guard = Guard(specs=[spec, maker])
    with progress_bar(progress) as bar:
        if keep_container:
            fix_one = partial(fix_container, optimizer=maker)
        else:
            recipe = destination_of(save_recipe, "save_recipe", force=force, guard=guard)
            fix_one = partial(_fix_weights, like=like, save_recipe=recipe)
        fix_one = partial(fix_one, rules=rules, model=spec, dry_run=dry_run, progress=bar)
        if salvage:
            fix_one = partial(_salvaging, fix_one, keep_container)
        if output_dir is not None:
            from ckpttool._ops.runs.fix_many import fix_many

            folder = path_of(output_dir, "output_dir")
            return fix_many(sources, folder, fix_one, rules, [spec, maker], force=force)
        if len(sources) != 1:
            hint = phrase("{output} names the output of one file, and {output_dir} takes several")
            raise bad_argument(phrase("got {} files, and no {output_dir}", len(sources)), hint)
        path = default_output(sources[0], "fixed") if output is None else path_of(output, "output")
        return fix_one(sources[0], Destination(path=path, force=force, guard=guard))


def _salvaging(
    fix_one: Callable[..., Written],
    is_all_needed: bool,
    source: Any,
    destination: Destination,
    built: Goal | None = None,
) -> Written:
    return fix_one(Salvaged(source, is_all_needed), destination, built=built)


def _fix_weights(
    source: Any,
    destination: Destination,
    rules: KeyRules,
    *,
    model: Spec | None,
    like: Source | None,
    save_recipe: Destination | None,
    dry_run: bool,
    progress: Progress,
    built: Goal | None = None,
) -> Written:
    """`built` is the goal of `model`, where one serves many files."""
    path, config = name_of(source), config_folder(model, destination)
    with ExitStack() as stack:
        inputs = [stack.enter_context(open_source(source, rules, config_from=config))]
        if like is not None:
            inputs.append(stack.enter_context(open_source(like, rules.for_reference(None), "like")))
            inputs[1].header = inputs[0].header  # it is protected, but has no say in metadata
            share_variants(inputs, rules)
        check_destination(destination, inputs)
        recipe = goal = target = findings = None
        if model or like is not None or save_recipe:
            from ckpttool._ops.goal import (
                Goal,
                judged,  # otherwise the diff engine is not needed
                refuse_unscaled,
            )
            from ckpttool._ops.recipe_output import RecipeOutput

            recipe = save_recipe and RecipeOutput(save_recipe, inputs, rules, destination)
        if model or like is not None:
            goal = built or (
                Goal.of_spec(model, rules) if model else Goal.of_file(inputs[1], None, rules)
            )
            first = prepare(inputs[0], rules, goal)
            versions = destination.format.keeps_versions
            plan, target, findings, advice, first = judged(
                first, goal, rules, path, keeps_versions=versions
            )
        else:
            first = plan = without_a_target(prepare(inputs[0], rules), rules)
            advice = ()
        if recipe:
            recipe.compose(first, advice, goal and goal.target, goal.target.name if goal else "")
        notes, output = [*(plan if findings is None else findings).notes], None
        if findings is None or findings.ok:
            if target:
                refuse_unscaled(plan, target)
            fits = bool(config and target and not target.excluded)
            output, more = write(
                plan, destination, inputs, progress, dry_run=dry_run, fits_config=fits
            )
            notes += more
        if recipe and not dry_run:
            notes.append(recipe.write())
    return Written(
        path, [plan], notes, output, target, findings, has_recipe=bool(recipe and not dry_run)
    )
