"""The `port` command."""

import contextlib
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from ckpttool._base.errors import CheckpointError
from ckpttool._base.keys import folded
from ckpttool._base.notes import Note, refuse_unless_allowed
from ckpttool._base.options import phrase
from ckpttool._base.progress import Progress
from ckpttool._base.spec import Spec
from ckpttool._base.text import listed
from ckpttool._fit.advice import as_recipe
from ckpttool._io import atomic
from ckpttool._io.folders.beside import Beside
from ckpttool._io.output import Destination, Output, check_destination
from ckpttool._ops.goal import Goal
from ckpttool._ops.load_into import Loaded
from ckpttool._ops.pipeline import open_source
from ckpttool._ops.recipe_output import RecipeOutput
from ckpttool._ops.running.loading import load_strictly
from ckpttool._ops.running.prove import check_tolerance
from ckpttool._ops.writing import config_folder, write
from ckpttool._port.result import NotPorted, Ported
from ckpttool._run.job import Job
from ckpttool._weights.plan import Plan
from ckpttool._weights.recipes.replay import Replay
from ckpttool._weights.rules import KeyRules, Recipe
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.complete import FillTies
from ckpttool._weights.steps.rename import Move
from ckpttool._weights.wrappers.detect import unwrap

if TYPE_CHECKING:
    from torch import nn


_DOUBTS = ("unproven", "outputs-by-order", "loaded-by-code")


class PortedFile(NamedTuple):
    result: Ported | NotPorted
    notes: Sequence[Note]  # on loading and writing
    output: Output | None = None
    keys: int = 0  # in the output


def port_file(
    path: str,
    rules: KeyRules,
    job: Job,
    model: Spec,
    destination: Destination | None,
    save_recipe: Destination | None,
    *,
    tolerance: float | None,
    device: str,
    progress: Progress,
) -> PortedFile:
    """Load the file into the job's model, and port that to `model`."""
    check_tolerance(tolerance)
    rules = rules._replace(config_from=config_folder(model, destination))
    with open_source(path, rules) as file:
        if destination:
            check_destination(destination, [file])
        recipe = save_recipe and RecipeOutput(save_recipe, [file], rules, destination)
        if save_recipe and os.path.lexists(save_recipe.place) and not save_recipe.force:
            raise atomic.exists(save_recipe.path)
        from ckpttool._port.porting import port_models
        from ckpttool._run.two_models import two_models  # no wrong path waits for torch

        with two_models(job, model, device) as both:
            # A glob that names keys of the new model is about those, and not about the file.
            spared = Goal.of_model(both.models[1], rules).target.excluded_by
            rules = rules._replace(excludes=[g for g in rules.excludes if g not in spared])
            loaded = load_strictly(both.models[0], job.model, file, rules)
            old, new = both.runners("the old model", "the new model")
            batch, second = both.batches([old, new])
            notes = [*loaded.findings.notes, *both.notes]
            if unsaved := both.unsaved([old, new], batch):
                return PortedFile(NotPorted(unsaved[0].message, hint=unsaved[0].hint), notes)
            try:
                done = port_models(
                    old, new, batch, tolerance=tolerance, progress=progress, second=second,
                    spared=sorted(spared),
                )  # fmt: skip
            except NotPorted as error:
                return PortedFile(error, notes)
            _refuse_initial_values(loaded, done)
            plan, state, more = _ported(loaded, done, new.model)
        more += _unsettled(done.notes, more, has_recipe=bool(recipe))
        refuse_unless_allowed(more, rules.allow)
        if recipe:
            title = _title(job.model, model, done)
            recipe.set_text(as_recipe(plan, (), None, rules, title, recipe.folder))
        output = None
        if destination:
            # The config beside the file is the old model's.
            file.beside = Beside(given=file.beside.given, files=file.beside.files)
            output, written = write(Plan.of(state, plan.selected), destination, [file], progress)
            more += written
        more += [recipe.write()] if recipe else []
    return PortedFile(done, [*notes, *more], output, len(state.entries))


def _unsettled(
    found: Sequence[Note], on_loading: Sequence[Note], *, has_recipe: bool
) -> list[Note]:
    """The refusal to write what the equal outputs do not vouch for."""
    only_here = [*on_loading, *(note for note in found if note.code == "these-weights-only")]
    if doubt := next((note for note in found if note.code in _DOUBTS), None):
        message, hint = doubt.phrases
    elif has_recipe and only_here:
        message = only_here[0].phrases[0]
        hint = phrase("without {save_recipe}, the weights themselves are written, which are proven")
    else:
        return []
    return [Note("unsettled-port", phrase("what is written could be wrong: {}", message), hint)]


def _refuse_initial_values(loaded: Loaded, done: Ported) -> None:
    """The old model's random weights must not pass for trained ones."""
    target = loaded.target
    excluded = {target.bare_keys.get(k, k) for k in target.excluded if k not in target.followers}
    parameters = {target.bare_keys.get(key, key) for key in target.parameters}
    if used := sorted(excluded & parameters - {*done.dropped}):
        raise CheckpointError(
            f"the new model needs {listed(folded(used))}, which is excluded",
            code="bad-rule",
            hint="give a file that has those weights",
        )


def _ported(loaded: Loaded, done: Ported, model: "nn.Module") -> tuple[Plan, StateDict, list[Note]]:
    """The plan from the file, and the weights to write, which are the file's own bytes."""
    own = Goal.of_model(model, KeyRules()).target
    bare, replay = own.bare_keys, Replay(Recipe("the port", done.steps))
    plan = loaded.plan
    # A recipe that fills in a tied key would refuse the files that have it.
    lean = Plan.of(plan.stored, plan.selected).then(
        step for step in plan.steps if not isinstance(step, FillTies)
    )
    initial = set(done.left_as_built)
    wanted = [key for key in own.weights.entries if bare.get(key) not in initial]
    needed = {bare[key] for key in own.parameters if key in bare} - initial
    for start in (lean, loaded.plan):
        moves = {key: new for key, new in unwrap(start.weights).moves.items() if key != new}
        with contextlib.suppress(CheckpointError):
            plan = start.then([Move(moves)])
            replay.refuse(plan.weights)
            # It is among the steps even if all that it does is to state shapes.
            plan = plan.then([replay])._replace(steps=[*plan.steps, replay])
            made = plan.weights.entries
            if needed <= made.keys() and (not loaded.target.hooked or _is_loaded(plan, model)):
                entries = {k: made.get(bare.get(k, k), own.weights.entries[k]) for k in wanted}
                return plan, own.weights.but(entries=entries), []
    message = (
        "the old model's own loading code changes the file's weights, so the output comes from "
        "that model, and the recipe is for its state_dict()"
    )
    start = Plan.of(unwrap(loaded.target.weights).weights, plan.selected)
    entries = {key: own.weights.entries[key] for key in wanted}
    return start.then([replay]), own.weights.but(entries=entries), [Note("loaded-by-code", message)]


def _is_loaded(plan: Plan, model: "nn.Module") -> bool:
    """Whether the plan's values are those that the model has."""
    from ckpttool._torch.materializing import state_dict_of
    from ckpttool._torch.values import same_values

    live, bare = model.state_dict(), Goal.of_model(model, KeyRules()).target.bare_keys
    for key, _ in model.named_parameters():
        if key in live and (name := bare.get(key, key)) in plan.weights.entries:
            value = state_dict_of(StateDict(entries={name: plan.weights.entries[name]}))[name]
            if not same_values(value.to(live[key]), live[key]):
                return False
    return True


def _title(old: Spec, new: Spec, done: Ported) -> str:
    names = (re.sub(r"[^:]*[/\\]", "", spec.text.rstrip("/")) for spec in (old, new))  # no folders
    title = "From {} to {}.".format(*names) + f" The outputs agreed to {done.judged.relative:.1e}."
    if doubted := done.unproven:
        title += f" Unproven, since that input could not settle them: {listed(folded(doubted))}."
    return title
