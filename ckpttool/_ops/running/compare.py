"""`compare`: of two live models in Python, and of two files on the command line."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any

from ckpttool._base.errors import bad_argument
from ckpttool._base.hints import Words, command, joined_by, named, option, phrase
from ckpttool._base.keys import folded
from ckpttool._base.notes import Note, warn_about
from ckpttool._base.options import Option
from ckpttool._base.spec import Arguments, Spec
from ckpttool._base.text import listed
from ckpttool._base.values import at_most_one, need, path_of
from ckpttool._compare.result import Comparison
from ckpttool._diff.configs import config_notes
from ckpttool._diff.result import MismatchError
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.folders.beside import ADAPTER_CONFIG, CONFIG
from ckpttool._io.folders.names import PIPELINE_INDEX
from ckpttool._ops.goal import Goal
from ckpttool._ops.load_into import Loaded, load_checkpoint
from ckpttool._ops.operation import key_rules
from ckpttool._ops.pipeline import open_source, plan_for, prepare, share_variants
from ckpttool._ops.running.graphs import graph_spec, with_graph
from ckpttool._run.job import job_of, model_dtype
from ckpttool._run.metrics.score import MetricChoice
from ckpttool._weights.rules import KeyRules, Keys

if TYPE_CHECKING:
    from torch import nn
    from typing_extensions import Unpack

# What `compare` and `port` share: loading a file into one of two models, and the tolerance.


def load_strictly(model: nn.Module, spec: Spec, file: Checkpoint, rules: KeyRules) -> Loaded:
    """A mismatch says which model it is about, and gives the command that would mend the file."""
    try:
        return load_checkpoint(model, file, rules)
    except MismatchError as error:
        if error.code != "mismatch":
            raise
        hints: list[Words] = []
        causes = [cause for cause in error.diff.causes if cause.code != "dtype"]
        if all(cause.is_taken(adapt=False) for cause in causes):
            fitted = "fitted_b.pth" if rules.is_reference else "fitted.pth"
            own, more = rules.options(), [Option("auto"), Option("output", (fitted,))]
            line = command("fix", file.name, options=[*spec.options("model"), *own, *more])
            applied = dict.fromkeys(named(one.name) for one in own if one.name != "exclude")
            without = phrase(", without {}", joined_by(", ", applied)) * bool(applied)
            hints.append(phrase("run `{}`, and then give {} here{}", line, fitted, without))
        elif any(cause.adapts for cause in causes):
            sizes = option(f"{spec.name}_arg", "NAME=VALUE")
            hints.append(phrase("build that model at the file's sizes, as with {}", sizes))
        if rules.is_reference:
            hints.append(phrase("what to try below is for `{fix}`, since here it would apply to A"))
        hint = joined_by("; ", hints) or None
        message = phrase("{} does not fit the model of {}", file.name, spec.label)
        # Both models must run on trained weights, so no layer can be left as it was built.
        shown = [c.without_options() if c.adapts else c for c in error.diff.causes]
        diff = replace(error.diff, causes=shown, has_next_step=False)
        raise MismatchError(message, diff=diff, hint=hint) from None


def check_tolerance(tolerance: Any) -> None:
    is_number = isinstance(tolerance, Real) and not isinstance(tolerance, bool)
    if tolerance is not None and not (is_number and 0 <= float(tolerance) < math.inf):
        raise bad_argument(phrase("{tolerance} is a number from 0 up, not {}", repr(tolerance)))


def compare(
    a: nn.Module,
    b: nn.Module,
    batch: Any,
    *,
    forward: Callable[[Any, Any], Any] | None = None,
    tolerance: float | None = None,
    metric: Any = None,
    lower_is_better: bool | None = None,
) -> Comparison:
    """Run two models on one input, and find the first layer at which they diverge.

    Both run in eval mode, each on its own device and in its own dtype, and come back as they were.

    Args:
        a: The model in question. Layers are named as it names them.
        b: The reference. It may have other names, nesting and memory layouts.
        batch: A tensor is the input, as is the first item of a tuple or list. A mapping becomes
            keyword arguments.
        forward: ``forward(model, batch)``, to replace that rule. It is called for both models.
        tolerance: The largest gap that passes, as a share of the largest output. By default
            each channel's gap is held against the models' own rounding, which is measured.
        metric: Also score both on the batch, as for `validate`. It has no say in ``ok``.
        lower_is_better: For a metric that measures an error.

    Raises:
        CheckpointError: A model cannot be run, or returns no tensor. An exception from a model
            passes through unchanged.

    Example:
        >>> import torch, ckpttool
        >>> a = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())
        >>> b = torch.nn.Sequential(a[0], torch.nn.SiLU())
        >>> ckpttool.compare(a, b, torch.randn(8, 4)).first_layer
        '1'
    """
    from ckpttool._compare.comparing import compare_models
    from ckpttool._run.metrics.metric import Metric
    from ckpttool._run.passes.runner import Runner, prepared, runnable

    check_tolerance(tolerance)
    choice = MetricChoice.of(metric, lower_is_better)
    first, second = (Runner(runnable(*one), forward, one[1]) for one in ((a, "a"), (b, "b")))
    with prepared(first, second):
        found = compare_models(first, second, batch, tolerance=tolerance)
        if choice.name:
            own = Metric(choice)
            ours, theirs = (own.on_one_batch(one.run(batch), batch) for one in (first, second))
            found = replace(found, scores=ours.against(theirs, own.scale))
    warn_about(note for note in found.notes if note.level == "warning")
    return found


def _beside_graphs(
    paths: tuple[str, str], graphs: Sequence[Spec | None], given: Sequence[Spec | None]
) -> tuple[Spec, Spec]:
    """Each side's model, where one is an ONNX file. Either option may name the other's."""
    named = [spec for spec in given if spec]
    if len(named) + sum(map(bool, graphs)) > 2:
        spare = named[-1].label
        raise bad_argument(phrase("an ONNX file is its own model, so leave {} out", spare))
    first, second = (
        graph or (named[0] if named else _models_for((path, path), None, None, KeyRules())[0])
        for graph, path in zip(graphs, paths, strict=True)
    )
    return first, second


def _models_for(
    paths: tuple[str, str], model: Spec | None, model_b: Spec | None, rules: KeyRules
) -> tuple[Spec, Spec]:
    """Each side's model. A folder has its own, unless the user named one that is neither side's."""
    own = [os.path.isfile(os.path.join(path, CONFIG)) for path in paths]
    named = os.path.realpath(model.text[3:]) if model and model.text.startswith("hf:") else ""
    is_a_side = named in map(os.path.realpath, paths) and all(own)
    is_changed = rules.every_adapter or rules.recipe or rules.renames  # so its config may be untrue
    if model and (model_b or not is_a_side or is_changed):
        return model, model_b or model
    if not (own[0] and (own[1] or model_b)):
        hint: Words = "only a local folder with a config.json names its own"
        if os.path.isfile(os.path.join(paths[0], ADAPTER_CONFIG)):
            hint = phrase("A is an adapter: give its base, and add {}", option("lora", paths[0]))
        elif os.path.isfile(os.path.join(paths[0], PIPELINE_INDEX)):
            hint = phrase("a pipeline cannot be run as one model; `{diff}` compares its weights")
        raise bad_argument(phrase("name the model with {model}"), hint)
    first, second = (
        Spec("model", f"hf:{path}", model.arguments if model else {}) for path in paths
    )
    return first, model_b or second


def compare_files(
    a: str,
    b: str,
    *,
    model: str | None = None,
    model_arg: Arguments = None,
    model_b: str | None = None,
    model_b_arg: Arguments = None,
    data: str | None = None,
    data_arg: Arguments = None,
    batch_size: int | None = None,
    input_shape: Any = None,
    input_dtype: str | None = None,
    prompt: str | None = None,
    forward: str | None = None,
    dtype: str | None = None,
    metric: str | None = None,
    lower_is_better: bool | None = None,
    tolerance: float | None = None,
    device: str = "auto",
    select_b: str | None = None,
    **keys: Unpack[Keys],
) -> Comparison:
    """Load each file into its model, strictly, and compare those."""
    paths, of_a = (path_of(a), path_of(b)), key_rules(**keys)
    given = Spec.of("model", model, model_arg), Spec.of("model_b", model_b, model_b_arg)
    rules, batches = (of_a, of_a.for_reference(select_b)), Spec.of("data", data, data_arg)
    check_tolerance(tolerance)
    with ExitStack() as stack:
        files = [stack.enter_context(open_source(*pair)) for pair in zip(paths, rules, strict=True)]
        graphs = graph_spec("model", files[0]), graph_spec("model_b", files[1])
        specs = (
            _beside_graphs(paths, graphs, given)
            if any(graphs)
            else _models_for(paths, *given, of_a)
        )
        job = job_of(specs[0], batches, batch_size, input_shape, input_dtype, forward, any(graphs))
        at_most_one(prompt=prompt, data=data, input_shape=job.inputs or None)
        if prompt is not None:
            readers = [n for n in (0, 1) if not graphs[n]] or [0]
            folders = [_tokenizers_folder(paths[n], specs[n]) for n in readers]
        elif not any(graphs):
            job.need_input()
        need(named("data"), batches, metric=metric)
        need("a torch model as A", not graphs[0], dtype=dtype)
        choice, cast = MetricChoice.of(metric, lower_is_better), model_dtype(dtype)
        share_variants(files, of_a)
        from ckpttool._compare.comparing import compare_models, unproven
        from ckpttool._compare.prompt import divergence, tokenized, with_decoders_input
        from ckpttool._run.onnx.inputs import with_padding
        from ckpttool._run.passes.runner import prepared
        from ckpttool._run.passes.worker import in_dtype
        from ckpttool._run.two_models import two_models  # no wrong path waits for torch

        # Options that serve both sides are for the one that is loaded.
        of_graphs = (
            of_a._replace(dequantize=False, fold=False, variant=None),
            KeyRules(select=select_b),
        )
        of_first, of_second = (
            with_graph(specs[n], files[n], of_graphs[n]) if graphs[n] else specs[n] for n in (0, 1)
        )
        specs, job = (of_first, of_second), replace(job, model=of_first, metric=choice)
        both = stack.enter_context(two_models(job, specs[1], device, is_given=prompt is not None))
        in_dtype(both.models[0], cast)
        sides = list(zip(both.models, files, rules, strict=True))
        matched = [set() if graphs[n] else _matching_globs(*sides[n]) for n in (0, 1)]
        own_adapters = [one.every_adapter if model is None else [] for one in rules]
        notes: list[Note] = []
        for side, (built, file, own) in enumerate(sides):
            if graphs[side]:
                continue
            mine, theirs, spec = matched[side], matched[1 - side], specs[side]
            globs = [glob for glob in own.excludes if glob in mine or glob not in theirs]
            own = own._replace(excludes=globs)
            if spec.text.startswith("hf:") and hasattr(built, "base_model_prefix"):
                file, own = _as_transformers_loads(built, file, own)
            with _naming_the_merged_model(paths[1], is_needed=bool(own_adapters[side])):
                loaded = load_strictly(built, spec, file, own)
            notes += (note.about(file.name) for note in loaded.diff.notes)
            if initial := [k for k in loaded.target.excluded if k not in loaded.target.followers]:
                message = f"{listed(folded(initial))} ran at the model's initial values, uncompared"
                notes.append(Note("left-as-built", message, level="warning").about(file.name))
        names = paths if paths[0] != paths[1] else (f"A ({paths[0]})", f"B ({paths[1]})")
        if specs[0] is specs[1]:  # which runs both under one config
            notes += config_notes(files[0], files[1], names, are_dequantized=of_a.dequantize)
        runners = both.runners(*names)
        if prompt is None:
            batch, second = both.batches(runners)
            batch = with_padding(batch) if any(graphs) and not batches else batch
        else:
            tokens, remarks = tokenized(prompt, (folders[0], folders[-1]))
            batch, second = with_decoders_input(tokens, both.models[1]), None
            notes += remarks
        with prepared(*runners):
            found = compare_models(
                runners[0], runners[1], batch, tolerance=tolerance, second=second
            )
            if prompt is not None:
                found = replace(found, kl=divergence(runners[0], runners[1], batch))
        if unsaved := both.unsaved(runners, batch):
            found = unproven(found, unsaved)
        scores = both.scores(runners) if job.metric.name else None
    return replace(found, on_loading=[*notes, *both.notes], paths=paths, scores=scores)


def _as_transformers_loads(
    model: nn.Module, file: Checkpoint, rules: KeyRules
) -> tuple[Checkpoint, KeyRules]:
    """Many a folder's keys are not its own model's, and transformers converts them as it loads."""
    from ckpttool._torch.conversions import as_the_model_has_them

    goal = Goal.of_model(model, rules)
    if goal.accepts(plan := prepare(file, rules, goal)):
        return file, rules
    entries = as_the_model_has_them(model, plan.weights.entries)
    # Older versions saved buffers such as `position_ids`, which the model now makes itself.
    remade = dict(model.named_buffers()).keys() - model.state_dict().keys()
    entries = {key: value for key, value in entries.items() if key not in remade}
    unsaved = getattr(model, "_keys_to_ignore_on_save", None) or ()  # such as Marian's sinusoids
    entries = {k: v for k, v in goal.target.weights.entries.items() if k in unsaved} | entries
    if entries.keys() == plan.weights.entries.keys():
        return file, rules
    converted = replace(file, root=entries, notes=list(plan.notes), members={}, adapters={})
    own = [glob for glob in rules.excludes if glob in goal.target.excluded_by]
    return converted, KeyRules(excludes=own, allow=rules.allow, is_reference=rules.is_reference)


@contextmanager
def _naming_the_merged_model(b: str, *, is_needed: bool) -> Iterator[None]:
    """An adapter may bring another head, or untie one. Then only B's config describes A."""
    try:
        yield
    except MismatchError as error:
        if not is_needed:
            raise
        message = "with its adapter, A is no longer the model of its own config"
        hint = phrase("build both as B is, with {}", option("model", f"hf:{b}"))
        diff = replace(error.diff, causes=[], has_next_step=False)
        raise MismatchError(message, diff=diff, hint=hint) from None


def _tokenizers_folder(path: str, model: Spec) -> str:
    """The weights' own folder, or else the one from which their model is built."""
    places = path, *[os.path.expanduser(model.text[3:])] * model.text.startswith("hf:")
    if folder := next((one for one in places if os.path.isfile(os.path.join(one, CONFIG))), None):
        return folder
    hint = phrase("name the folder with its tokenizer, as {}", option(model.name, "hf:FOLDER"))
    raise bad_argument(phrase("{prompt} needs a tokenizer, and {} has none", path), hint)


def _matching_globs(model: nn.Module, file: Checkpoint, rules: KeyRules) -> set[str]:
    """An exclusion need match on one side only."""
    if not rules.excludes:
        return set()
    return set(rules.excludes) & plan_for(file, rules, Goal.of_model(model, rules)).matched
