"""`fix`: bare weights that `load_state_dict` accepts."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from ckpttool._base.errors import bad_argument
from ckpttool._base.hints import phrase
from ckpttool._base.notes import Note, refuse_unless_allowed
from ckpttool._base.progress import Progress, progress_bar
from ckpttool._base.spec import Arguments, Spec
from ckpttool._base.text import listed
from ckpttool._base.values import FilePath, at_most_one, is_module, need, path_of, several
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.formats import torch_zip
from ckpttool._io.guard import Guard
from ckpttool._io.output import Destination, check_destination, write_container
from ckpttool._io.registry import keeps_order
from ckpttool._ops.operation import key_rules, operation
from ckpttool._ops.pipeline import (
    Source,
    name_of,
    open_source,
    plan_of,
    prepare,
    source_of,
    with_doubts,
    without_a_target,
)
from ckpttool._ops.writing import Written, config_folder, default_output, destination_of, write
from ckpttool._weights import planning
from ckpttool._weights.finding.candidates import Candidate, inner_models
from ckpttool._weights.plan import TOP
from ckpttool._weights.rules import GridSizes, KeyRules, Keys, Repair

if TYPE_CHECKING:
    from torch import nn
    from typing_extensions import Unpack

    from ckpttool._fit.target import Target
    from ckpttool._ops.goal import Assessed, Goal
    from ckpttool._ops.runs.fix_many import FixedFiles
    from ckpttool._weights.resuming.container import EditedSet
    from ckpttool._weights.resuming.placing import Model

# `fix` for resuming: the whole checkpoint again, with its weights edited where they stand.


def fix_container(
    source: Any,
    destination: Destination,
    rules: KeyRules,
    *,
    model: Spec | None,
    optimizer: Spec | None,
    dry_run: bool,
    progress: Progress,
    built: Goal | None = None,
) -> Written:
    """Write the whole checkpoint again, with each set of weights edited where it stands."""
    from ckpttool._weights.resuming import container

    path = name_of(source)
    if destination.format is not torch_zip.FORMAT:
        why = phrase("{keep_container} needs torch's format, as the others hold only tensors")
        raise bad_argument(why, phrase("name a .pth file with {output}"))
    if rules.every_adapter:
        why = phrase("{keep_container} is for resuming, which a merged LoRA rules out")
        raise bad_argument(why, "leave one of the two out")
    with open_source(source, rules, nested=False) as checkpoint:
        if checkpoint.is_archive:
            why = phrase("{keep_container} writes one file, and {} is an archive", checkpoint.name)
            raise bad_argument(why, "unpack it, and pass the checkpoint inside")
        check_destination(destination, [checkpoint])
        if model:
            from ckpttool._ops.goal import Goal

            goal = built or Goal.of_spec(model, rules)
            sets, best = _fitted_sets(checkpoint, rules, goal, optimizer)
            if not best.diff.ok:
                return Written(path, [best.plan], best.diff.notes, None, best.target, best.diff)
        else:
            sets, best = container.planned_sets(checkpoint, rules), None
        plans, more = container.rewrite(checkpoint, sets, rules)
        plans = [with_doubts(plan, rules.selecting(plan.selected)) for plan in plans]
        notes = [*checkpoint.notes]
        for plan in plans:
            notes += (n if plan.selected == TOP else n.about(plan.selected) for n in plan.notes)
        notes += more
        refuse_unless_allowed(notes, rules.allow)
        output = write_container(
            checkpoint.root, destination, checkpoint, progress, dry_run=dry_run
        )
    if output.blockers:
        names = listed(output.blockers)
        message = f"the result needs weights_only=False, as its input did, for {names}"
        notes.append(Note("needs-pickle", message))
    if best is None:
        return Written(path, plans, notes, output)
    return Written(path, plans, notes, output, best.target, best.diff, best.plan.selected)


def _fitted_sets(
    checkpoint: Checkpoint, rules: KeyRules, goal: Goal, optimizer: Spec | None
) -> tuple[list[EditedSet], Assessed]:
    """Fit each set that is of this model. Returns the verdict that decides, too."""
    from ckpttool._ops.goal import judged
    from ckpttool._weights.resuming import container

    def judge(candidate: Candidate) -> Assessed:
        plan = plan_of(candidate, checkpoint, rules, goal)
        plan = plan._replace(is_ordered=keeps_order(checkpoint.weights_format))
        return judged(plan, goal, rules, checkpoint.name)

    sets: list[EditedSet] = []
    verdicts, misfits = [], []
    for own in container.planned_sets(checkpoint, rules, check=False):
        inner = inner_models(own.candidate)  # ema-pytorch keeps two in one dict
        found = [judge(candidate) for candidate in inner or [own.candidate] * own.is_model]
        verdicts += found
        if found and not all(one.diff.ok for one in found):
            misfits.append(len(sets))
        elif inner:
            own = container.with_parts(
                own, {c.prefix: one.plan for c, one in zip(inner, found, strict=True)}
            )
        elif found:
            own = container.fitted(own, found[0].plan, _model_of(found[0].target, goal, optimizer))
        sets.append(own)
    for at in misfits:
        sets[at] = container.not_fitted(sets[at], sets, goal.target.name)
    best = min(verdicts, key=lambda one: (not one.diff.ok, len(one.diff.changes)))
    plans = [own.plan for own in sets] + [one.plan for one in verdicts]
    matched = {rule for plan in plans for rule in plan.matched}
    planning.check_rules(rules, matched | goal.target.excluded_by, best.plan)
    return sets, best


def _model_of(target: Target, goal: Goal, optimizer: Spec | None) -> Model:
    from ckpttool._torch.usercode.optimizers import groups_in
    from ckpttool._weights.resuming.placing import Model

    keys = [*target.weights.entries, *target.excluded]
    groups = partial(groups_in, optimizer, goal.model) if optimizer else None
    return Model(target.parameters, keys, target.ties, target.bare_keys, target.trained, groups)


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
        if output_dir is not None:
            from ckpttool._ops.runs.fix_many import fix_many

            folder = path_of(output_dir, "output_dir")
            return fix_many(sources, folder, fix_one, rules, [spec, maker], force=force)
        if len(sources) != 1:
            hint = phrase("{output} names the output of one file, and {output_dir} takes several")
            raise bad_argument(phrase("got {} files, and no {output_dir}", len(sources)), hint)
        path = default_output(sources[0], "fixed") if output is None else path_of(output, "output")
        return fix_one(sources[0], Destination(path=path, force=force, guard=guard))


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
            plan, target, findings, advice = judged(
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
