"""The `fix` command."""

import dataclasses
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from ckpttool._base.errors import bad_argument
from ckpttool._base.notes import Note
from ckpttool._base.progress import Progress
from ckpttool._base.spec import Spec
from ckpttool._base.text import listed
from ckpttool._diff import compare
from ckpttool._diff.changes import Diff
from ckpttool._io.output import (
    Destination,
    Output,
    check_destination,
    write_container,
    write_weights,
)
from ckpttool._ops.pipeline import (
    file_target,
    model_target,
    normalize,
    open_source,
    reference_rules,
)
from ckpttool._weights import checks, container
from ckpttool._weights.planning import Normalizer
from ckpttool._weights.rules import KeyRules
from ckpttool._weights.state_dict import Plan, StateDict, tied_groups


@dataclass(frozen=True, slots=True, kw_only=True)
class Fixed:
    plans: Sequence[Plan]  # one, unless the container was kept
    notes: Sequence[Note]
    output: Output | None  # None if the weights do not fit the target
    diff: Diff | None = None

    @property
    def is_clean(self) -> bool:
        """Whether there was nothing to mend, and no `module` that might need it."""
        if any(
            plan.edits or plan.wrappers or plan.left_behind or plan.selected != "."
            for plan in self.plans
        ):
            return False
        doubts = {"inner-module", "leading-module", "pickled-module", "tie-filled"}
        return self.output is not None and not any(note.code in doubts for note in self.notes)


def fix(
    path: str,
    destination: Destination,
    rules: KeyRules,
    *,
    model: Spec | None,
    like: str | None,
    dry_run: bool,
    progress: Progress,
) -> Fixed:
    with ExitStack() as stack:
        inputs = [stack.enter_context(open_source(path, rules))]
        if like is not None:
            inputs.append(stack.enter_context(open_source(like, reference_rules(rules, None))))
        check_destination(destination, inputs)
        target = model_target(model) if model else file_target(inputs[1]) if inputs[1:] else None
        for other in inputs[1:]:
            other.header = inputs[0].header  # the target is protected, but has no say in metadata
        plan = normalize(inputs[0], rules, target)
        diff = None
        if target:
            # The verdict is for the file as it will be, and safetensors has no `_metadata`.
            stripped = dataclasses.replace(
                plan, weights=dataclasses.replace(plan.weights, metadata=None)
            )
            diff = compare.compare_with_target(
                plan if destination.format == "torch-zip" else stripped, path
            )
            if not diff.ok:
                return Fixed(plans=[plan], notes=diff.notes, output=None, diff=diff)
        output = write_weights(plan.weights, destination, inputs, progress, dry_run=dry_run)
        notes = [*(plan.notes if diff is None else diff.notes), *format_notes(plan.weights, output)]
        return Fixed(plans=[plan], notes=notes, output=output, diff=diff)


def format_notes(weights: StateDict, output: Output) -> list[Note]:
    """What the output's format could not keep, and a name that suggests another format."""
    notes = []
    if output.format != "safetensors" and "safet" in os.path.splitext(output.path)[1].lower():
        what = "a folder of shards" if output.shards else "in torch's format"
        message = f"{output.path} is {what}, whatever its name suggests"
        hint = None if output.shards else "only the exact suffix .safetensors chooses that format"
        notes.append(Note("misleading-name", message, "warning", hint))
    if output.format == "torch-zip":
        return notes
    notes += checks.dropped_version_notes(weights)
    if ties := tied_groups(weights.entries):
        groups = listed([" = ".join(group) for group in ties], 2)
        notes.append(
            Note("ties-copied", f"safetensors has no ties, so each is written in full: {groups}")
        )
    return notes


def fix_container(
    path: str, destination: Destination, rules: KeyRules, *, dry_run: bool, progress: Progress
) -> Fixed:
    if destination.format != "torch-zip":
        message = "--keep-container needs torch's format, as safetensors holds only tensors"
        raise bad_argument(message, "name a .pth file with -o")
    with open_source(path, rules, nested=False) as checkpoint:
        check_destination(destination, [checkpoint])
        normalizer = Normalizer(rules)
        plans, optimizer_notes = container.unwrap_in_place(checkpoint, normalizer)
        normalizer.check_rules()
        output = write_container(
            checkpoint.root, destination, checkpoint, progress, dry_run=dry_run
        )
    notes = [*checkpoint.notes]
    for plan in plans:
        notes += (n if plan.selected == "." else n.about(plan.selected) for n in plan.notes)
    notes += optimizer_notes
    if output.blockers:
        names = listed(output.blockers)
        message = f"the result needs weights_only=False, as its input did, for {names}"
        notes.append(Note("needs-pickle", message, "warning"))
    return Fixed(plans=plans, notes=notes, output=output)
