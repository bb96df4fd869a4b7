"""`port`: of a live model in Python, and of a file on the command line."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.hints import phrase
from ckpttool._base.keys import folded
from ckpttool._base.notes import Note, lines_of, refuse_unless_allowed, warn_about
from ckpttool._base.progress import SILENT, Progress, progress_bar
from ckpttool._base.results import Result
from ckpttool._base.spec import Arguments, Spec
from ckpttool._base.text import counted, listed, wrapped
from ckpttool._base.values import path_of
from ckpttool._compare.result import gap_json
from ckpttool._fit.advice import as_recipe
from ckpttool._io import atomic
from ckpttool._io.folders.beside import Beside
from ckpttool._io.guard import Guard
from ckpttool._io.output import Destination, Output, check_destination
from ckpttool._ops.goal import Goal
from ckpttool._ops.load_into import Loaded
from ckpttool._ops.operation import key_rules
from ckpttool._ops.pipeline import open_source
from ckpttool._ops.recipe_output import RecipeOutput
from ckpttool._ops.running import graphs
from ckpttool._ops.running.compare import check_tolerance, load_strictly
from ckpttool._ops.writing import (
    config_folder,
    default_output,
    destination_of,
    output_json,
    output_line,
    write,
)
from ckpttool._port.result import NotPorted, Ported
from ckpttool._run.job import Job, job_of
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._weights.plan import Plan
from ckpttool._weights.recipes.replay import Replay
from ckpttool._weights.rules import KeyRules, Keys, Recipe
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.complete import FillTies
from ckpttool._weights.steps.keys import Move
from ckpttool._weights.wrappers.detect import unwrap

if TYPE_CHECKING:
    from torch import nn
    from typing_extensions import Unpack


def port(
    source_model: nn.Module,
    model: nn.Module,
    batch: Any,
    *,
    forward: Callable[[Any, Any], Any] | None = None,
    tolerance: float | None = None,
) -> list[dict[str, Any]]:
    """Find which weights make `model` compute what `source_model` does, prove it, and load them.

    Apart from those weights, both models come back as they were.

    Args:
        source_model: The old model, with its weights loaded.
        model: The new one.
        batch: One input, as for `compare`. A second is made from it for the proof.
        forward: ``forward(model, batch)``, as for `compare`.
        tolerance: As for `compare`.

    Returns:
        The recipe. ``load_into(model, path, recipe=recipe)`` applies it to any other weights of
        the old model, also as ``save_pretrained`` writes them, and refuses other sizes.

    Raises:
        CheckpointError: With the code ``not-equivalent``, no mapping was found, or the input
            cannot tell two mappings apart. The message says which, and `model` is unchanged.

    Example:
        >>> import torch, ckpttool
        >>> old, new = torch.nn.Conv1d(3, 5, 1), torch.nn.Conv1d(3, 5, 1)
        >>> ckpttool.port(old, torch.nn.Sequential(new), torch.randn(2, 3, 7))
        [{'expect': 'weight', 'shape': [5, 3, 1]}, {'rename': 're:^', 'to': '0.'}]
    """
    from ckpttool._port.porting import port_models
    from ckpttool._run.passes.runner import Runner, runnable

    check_tolerance(tolerance)
    models = (source_model, "the old model"), (model, "the new model")
    old, new = (Runner(runnable(one, name), forward, name) for one, name in models)
    done = port_models(old, new, batch, tolerance=tolerance, progress=SILENT, must_settle=True)
    warn_about(done.notes)
    return done.steps


@dataclass(frozen=True, eq=False, repr=False)
class PortedFile(Result):
    source: str
    found: Ported | NotPorted
    on_files: Sequence[Note]  # on loading and writing
    output: Output | None = None
    keys: int = 0  # in the output
    on_recipe: Sequence[Note] = ()

    @property
    def ok(self) -> bool:
        return isinstance(self.found, Ported)

    @property
    def notes(self) -> list[Note]:
        if isinstance(self.found, NotPorted):
            return [*self.on_files, Note.of_error(self.found, "error")]
        return [*self.on_files, *self.found.notes, *self.on_recipe]

    def _lines(self) -> list[str]:
        if isinstance(found := self.found, NotPorted):
            return [*lines_of(self.notes), "nothing was written"]
        verdict = (
            f"the outputs agree to {found.judged.relative:.1e} of the largest value, "
            f"{found.judged.bound}, which proves {counted(len(found.proven), 'weight')}; the "
            f"recipe has {counted(len(found.steps), 'step')}"
        )
        text = lines_of([*self.on_files, *found.notes]) + wrapped(verdict, "ported: ")
        text += [output_line(self.output, self.keys)] if self.output else []
        return text + lines_of(self.on_recipe)

    def _json(self) -> dict[str, Any]:
        files = {"input": self.source, "output": output_json(self.output)}
        if isinstance(found := self.found, NotPorted):
            return {
                **files,
                "first_layer": found.layer,
                "matched": found.matched,
                "total": found.total,
                **dict.fromkeys(
                    ("max_abs", "relative", "tolerance", "dtypes", "rounding", "steps")
                ),
                **{name: [] for name in ("unproven", "kept", "dropped")},
            }
        return {
            **files,
            "first_layer": None,
            "matched": len(found.proven),
            "total": len(found.proven),
            **gap_json(found.judged),
            "steps": found.steps,
            "unproven": list(found.unproven),
            "kept": [*found.kept, *found.left_as_built],
            "dropped": list(found.dropped),
        }


def port_file(
    source: str,
    *,
    from_: str | None = None,
    from_arg: Arguments = None,
    model: str,
    model_arg: Arguments = None,
    data: str | None = None,
    data_arg: Arguments = None,
    batch_size: int | None = None,
    input_shape: Any = None,
    input_dtype: str | None = None,
    forward: str | None = None,
    tolerance: float | None = None,
    device: str = "auto",
    output: str | None = None,
    save_recipe: str | None = None,
    force: bool = False,
    progress: bool = False,
    **keys: Unpack[Keys],
) -> PortedFile:
    """Load the file into the old model, port that to the new one, and write what is proven."""
    path, rules = path_of(source), key_rules(**keys)
    old, new = Spec.of("from", from_, from_arg), Spec.of("model", model, model_arg)
    assert new
    batches = Spec.of("data", data, data_arg)
    job = job_of(old or new, batches, batch_size, input_shape, input_dtype, forward, not old)
    if old:
        job.need_input()
    check_tolerance(tolerance)
    if output is None and save_recipe is None:
        output = default_output(path, "ported")
    guard = Guard(specs=[*job.specs, new])
    weights = destination_of(output, "output", force=force, guard=guard)
    recipe = destination_of(save_recipe, "save_recipe", force=force, guard=guard)
    with progress_bar(progress) as bar:
        return _port_file(path, rules, job, old, new, weights, recipe, tolerance, device, bar)


def _port_file(
    path: str,
    rules: KeyRules,
    job: Job,
    source_model: Spec | None,
    model: Spec,
    destination: Destination | None,
    save_recipe: Destination | None,
    tolerance: float | None,
    device: str,
    progress: Progress,
) -> PortedFile:
    with open_source(path, rules, config_from=config_folder(model, destination)) as file:
        graph = graphs.graph_spec("from", file)
        if graph and source_model:
            raise bad_argument(phrase("an ONNX file is its own model, so leave {from} out"))
        if not graph and not source_model:
            raise bad_argument(phrase("name the old model, into which the file loads, with {from}"))
        if destination:
            check_destination(destination, [file])
        recipe = save_recipe and RecipeOutput(save_recipe, [file], rules, destination)
        if save_recipe and os.path.lexists(save_recipe.place) and not save_recipe.force:
            raise atomic.exists(save_recipe.path)
        from ckpttool._port.porting import port_models
        from ckpttool._run.two_models import two_models  # no wrong path waits for torch

        if graph:
            graphs.refuse_quantized(file)
            job = replace(job, model=graphs.with_graph(graph, file, rules))
        with two_models(job, model, device) as both:
            # A glob that names keys of the new model is about those, and not about the file.
            spared = Goal.of_model(both.models[1], rules).target.excluded_by
            rules = rules._replace(excludes=[g for g in rules.excludes if g not in spared])
            loaded = (
                graphs.as_loaded(*both.models, rules)
                if graph
                else load_strictly(both.models[0], job.model, file, rules)
            )
            old, new = both.runners("the old model", "the new model")
            batch, second = both.batches([old, new])
            notes = [*loaded.diff.notes, *both.notes]
            if unsaved := both.unsaved([old, new], batch):
                return PortedFile(path, NotPorted(unsaved[0].message, hint=unsaved[0].hint), notes)
            try:
                done = port_models(
                    old, new, batch, tolerance=tolerance, progress=progress, second=second,
                    spared=sorted(spared),
                )  # fmt: skip
            except NotPorted as error:
                why = graphs.of_an_export(error, file) if graph else error
                return PortedFile(path, why, notes)
            if graph and done.padded:
                return PortedFile(path, graphs.lost_rows(done), notes)
            done = graphs.with_doubts(done, new.model, file) if graph else done
            _refuse_initial_values(loaded, done)
            plan, state, more = _ported(loaded, done, new.model)
        more += _unsettled(done, more, has_recipe=bool(recipe))
        refuse_unless_allowed(more, rules.allow)
        more += _rounded(state, new.model) if destination else []
        if recipe:
            title = _title(job.model, model, done)
            steps = [*graphs.expecting_equals(plan), *plan.steps] if graph else plan.steps
            recipe.set_text(
                as_recipe(plan._replace(steps=steps), (), None, rules, title, recipe.folder)
            )
        output = None
        if destination:
            # The config beside the file is the old model's.
            file.beside = Beside(given=file.beside.given, files=file.beside.files)
            output, written = write(Plan.of(state, plan.selected), destination, [file], progress)
            more += written
        saved = [recipe.write()] if recipe else []
    return PortedFile(path, done, [*notes, *more], output, len(state.entries), saved)


def _unsettled(done: Ported, on_loading: Sequence[Note], *, has_recipe: bool) -> list[Note]:
    """Return the refusal to write what the equal outputs do not vouch for."""
    only_here = [*on_loading, *done.limits]
    if done.doubts:
        message, hint = done.doubts[0].phrases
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


def _ported(loaded: Loaded, done: Ported, model: nn.Module) -> tuple[Plan, StateDict, list[Note]]:
    """The plan from the file, and the weights to write, which are the file's own bytes."""
    own = Goal.of_model(model, KeyRules()).target
    bare, replay = own.bare_keys, Replay(Recipe("the port", done.steps))
    plan = loaded.plan
    # A recipe that fills in a tied key would refuse the files that have it.
    is_a_graphs = bool(plan.stored.origin and plan.stored.origin.as_onnx)  # whose steps need those
    lean = Plan.of(plan.stored, plan.selected).then(
        step for step in plan.steps if is_a_graphs or not isinstance(step, FillTies)
    )
    initial = set(done.left_as_built)
    wanted = [key for key in own.weights.entries if bare.get(key) not in initial]
    needed = {bare[key] for key in own.parameters if key in bare} - initial - {*done.kept}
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


def _rounded(written: StateDict, model: nn.Module) -> list[Note]:
    """The proof computed in the model's dtype, which may be wider than the file's."""
    own = model.state_dict()
    keys = [
        key
        for key, value in written.entries.items()
        if isinstance(value, LazyTensor) and value.storage.is_rounded
        if value.dtype.itemsize < own[key].element_size()
    ]
    message = f"{listed(folded(keys), 3)}: rounded to the file's dtype after the proof"
    return [Note("cast", message, "for more digits, port a float32 copy of it")] * bool(keys)


def _is_loaded(plan: Plan, model: nn.Module) -> bool:
    """Whether the plan's values are those that the model has."""
    from ckpttool._torch.materializing import state_dict_of
    from ckpttool._torch.recording import same_values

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
