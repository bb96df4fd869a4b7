"""The `fix` command."""

from contextlib import ExitStack
from typing import TYPE_CHECKING

from ckpttool._base.progress import Progress
from ckpttool._base.spec import Spec
from ckpttool._io.output import Destination, check_destination
from ckpttool._ops.pipeline import open_source, prepare, without_a_target
from ckpttool._ops.writing import Written, config_folder, write
from ckpttool._weights.rules import KeyRules

if TYPE_CHECKING:
    from ckpttool._ops.goal import Goal


def fix(
    path: str,
    destination: Destination,
    rules: KeyRules,
    *,
    model: Spec | None,
    like: str | None,
    save_recipe: Destination | None,
    dry_run: bool,
    progress: Progress,
    built: "Goal | None" = None,
) -> Written:
    """Write a file's weights under bare keys. With a target, write them only if they load.

    `built` is the goal of `model`, where one serves many files.
    """
    rules = rules._replace(config_from=config_folder(model, destination))
    with ExitStack() as stack:
        inputs = [stack.enter_context(open_source(path, rules))]
        if like is not None:
            inputs.append(stack.enter_context(open_source(like, rules.for_reference(None))))
            inputs[1].header = inputs[0].header  # it is protected, but has no say in metadata
        check_destination(destination, inputs)
        recipe = goal = target = findings = None
        if model or like is not None or save_recipe:
            from ckpttool._ops import repair  # otherwise the diff engine is not needed
            from ckpttool._ops.goal import Goal
            from ckpttool._ops.recipe_output import RecipeOutput

            recipe = save_recipe and RecipeOutput(save_recipe, inputs, rules, destination)
        if model or like is not None:
            goal = built or (
                Goal.of_spec(model, rules) if model else Goal.of_file(inputs[1], None, rules)
            )
            first = prepare(inputs[0], rules, goal)
            versions = destination.format.keeps_versions
            plan, target, findings, advice = repair.judged(
                first, goal, rules, path, keeps_versions=versions
            )
        else:
            first = plan = without_a_target(prepare(inputs[0], rules), rules)
            advice = ()
        if recipe:
            recipe.compose(first, advice, goal and goal.target, goal.target.name if goal else "")
        notes, output = [*(findings or plan).notes], None
        if findings is None or findings.ok:
            if target:
                repair.refuse_unscaled(plan, target)
            fits = bool(rules.config_from and target and not target.excluded)
            output, more = write(
                plan, destination, inputs, progress, dry_run=dry_run, fits_config=fits
            )
            notes += more
        if recipe and not dry_run:
            notes.append(recipe.write())
    return Written([plan], notes, output, target, findings)
