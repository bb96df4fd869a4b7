"""The `compare` command."""

import dataclasses
import os
from contextlib import ExitStack
from typing import TYPE_CHECKING

from ckpttool._base.errors import bad_argument
from ckpttool._base.keys import folded
from ckpttool._base.notes import Note
from ckpttool._base.options import flag, phrase
from ckpttool._base.spec import Spec
from ckpttool._base.text import listed
from ckpttool._compare.result import Compared
from ckpttool._diff.configs import config_notes
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.folders.beside import CONFIG
from ckpttool._ops.goal import Goal
from ckpttool._ops.pipeline import open_source, plan_for
from ckpttool._ops.running.loading import load_strictly
from ckpttool._ops.running.prove import check_tolerance
from ckpttool._run.job import Job
from ckpttool._weights.rules import KeyRules

if TYPE_CHECKING:
    from torch import nn


def models_for(
    paths: tuple[str, str], model: Spec | None, model_b: Spec | None
) -> tuple[Spec, Spec]:
    """Each side's model. A folder has its own, unless the user named one that is neither side's."""
    own = [os.path.isfile(os.path.join(path, CONFIG)) for path in paths]
    named = os.path.realpath(model.text[3:]) if model and model.text.startswith("hf:") else ""
    is_a_side = named in map(os.path.realpath, paths) and all(own)
    if model and (model_b or not is_a_side):
        return model, model_b or model
    if not (own[0] and (own[1] or model_b)):
        hint = "only a local folder with a config.json names its own"
        raise bad_argument(phrase("name the model with {model}"), hint)
    first, second = (
        Spec(flag("model"), f"hf:{path}", model.arguments if model else {}) for path in paths
    )
    return first, model_b or second


def compare_files(
    paths: tuple[str, str],
    rules: tuple[KeyRules, KeyRules],
    job: Job,
    model_b: Spec,
    *,
    tolerance: float | None,
    device: str,
) -> Compared:
    """Load each file into its model, strictly, and compare those."""
    check_tolerance(tolerance)
    with ExitStack() as stack:
        files = [stack.enter_context(open_source(*pair)) for pair in zip(paths, rules, strict=True)]
        from ckpttool._compare.comparing import compare_models, unproven
        from ckpttool._run.passes.runner import prepared
        from ckpttool._run.two_models import two_models  # no wrong path waits for torch

        both = stack.enter_context(two_models(job, model_b, device))
        sides = list(zip(both.models, files, rules, strict=True))
        matched = [_matching_globs(*side) for side in sides]
        notes: list[Note] = []
        for side, (model, file, own) in enumerate(sides):
            mine, theirs, spec = matched[side], matched[1 - side], (job.model, model_b)[side]
            globs = [glob for glob in own.excludes if glob in mine or glob not in theirs]
            loaded = load_strictly(model, spec, file, own._replace(excludes=globs))
            notes += (note.about(file.name) for note in loaded.findings.notes)
            if initial := [k for k in loaded.target.excluded if k not in loaded.target.followers]:
                message = f"{listed(folded(initial))} ran at the model's initial values, uncompared"
                notes.append(Note("left-as-built", message, level="warning").about(file.name))
        names = paths if paths[0] != paths[1] else (f"A ({paths[0]})", f"B ({paths[1]})")
        if job.model is model_b:  # which runs both under one config
            notes += config_notes(files[0], files[1], names)
        a, b = both.runners(*names)
        batch, second = both.batches([a, b])
        with prepared(a, b):
            found = compare_models(a, b, batch, tolerance=tolerance, second=second)
        if unsaved := both.unsaved([a, b], batch):
            found = unproven(found, unsaved)
    return dataclasses.replace(found, loading_notes=[*notes, *both.notes])


def _matching_globs(model: "nn.Module", file: Checkpoint, rules: KeyRules) -> set[str]:
    """An exclusion need match on one side only."""
    if not rules.excludes:
        return set()
    return set(rules.excludes) & plan_for(file, rules, Goal.of_model(model, rules)).matched
