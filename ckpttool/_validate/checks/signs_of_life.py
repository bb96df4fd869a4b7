"""The checks that a model computes something, and the same in every process."""

from typing import Any

from torch import nn

from ckpttool._base.notes import Note
from ckpttool._base.spec import Spec
from ckpttool._run.inputs.another import on_other_inputs
from ckpttool._run.passes.runner import Runner, prepared
from ckpttool._run.verdict.outputs import differ_at_all, outputs_of
from ckpttool._torch.values import is_plain
from ckpttool._validate.results import Check


def check_weights(model: nn.Module) -> list[Check]:
    """Nothing, unless it fails. One layer of zeros may be meant, as at the end of a branch."""
    weights = [one for one in model.parameters() if is_plain(one) and one.element_size() > 1]
    matrices = [one for one in weights if one.ndim > 1] or weights
    if not matrices or any(bool(one.any()) for one in matrices):
        return []
    hint = "a converter or a sharded trainer may have written placeholders; save the model again"
    return [Check("weights", "failed", "the weights are all zero", hint=hint)]


def check_response(runner: Runner, batch: Any) -> Check:
    """Only numbers count: classes, or an empty list of boxes, may well stay the same."""
    with prepared(runner, is_exact=False):
        found = outputs_of(runner.run(batch)).items()
        own = {name: one for name, one in found if one.is_floating_point() and one.numel()}
        if not own:
            return Check("response", "skipped", "the output is empty, or holds only integers")
        was_tried = False
        for _, other in on_other_inputs(runner, batch):
            if differ_at_all(own, other):
                return Check("response", "passed", "another input gives another output")
            was_tried = True
    if not was_tried:
        return Check("response", "skipped", "no second input could be made")
    hint = "look for a layer that is all zeros or dead, or give input like the training data"
    return Check("response", "failed", "the output is the same for another input", hint=hint)


def check_saved(unsaved: Note | None, model: Spec) -> list[Check]:
    """Nothing, unless it fails or cannot be made."""
    if unsaved is None and isinstance(model.live, nn.Module):
        return [
            Check("saved", "skipped", "it builds the model again, so it needs a class or a SPEC")
        ]
    if unsaved is None or unsaved.level != "error":
        return []
    return [Check("saved", "failed", "the file lacks random values that the outputs depend on")]
