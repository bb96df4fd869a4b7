"""Writing a plan's weights, and saying what the format could not keep."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from ckpttool._base.notes import Note
from ckpttool._base.progress import Progress
from ckpttool._base.refusals import refuse_unless_allowed
from ckpttool._base.spec import Spec
from ckpttool._base.text import ties_text
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.local import LocalPath
from ckpttool._io.output import Destination, Output, write_weights
from ckpttool._weights.lora.keys import is_adapter
from ckpttool._weights.plan import Plan
from ckpttool._weights.state_dict import tied_groups
from ckpttool._weights.versions import dropped_version_notes

if TYPE_CHECKING:
    from ckpttool._diff.changes import Findings
    from ckpttool._fit.target import Target


class Written(NamedTuple):
    """The result of `fix` or `convert`."""

    plans: Sequence[Plan]  # one, unless the container was kept
    notes: Sequence[Note]
    output: Output | None  # None if the weights do not fit the target
    target: "Target | None" = None
    findings: "Findings | None" = None  # against that target
    fitted_at: str | None = None  # in a kept container, the slash path of the set that fits

    @property
    def is_clean(self) -> bool:
        """Whether there was nothing to mend, and nothing that might need it."""
        is_sound = all(plan.is_as_stored and not plan.is_doubtful for plan in self.plans)
        is_allowed = any(note.is_refusal for note in self.notes)
        return is_sound and not is_allowed and self.output is not None


def write(
    plan: Plan,
    destination: Destination,
    inputs: Sequence[Checkpoint],
    progress: Progress,
    *,
    dry_run: bool = False,
) -> tuple[Output, list[Note]]:
    """Write the plan's weights, unless it or the output is refused. Returns the output's notes."""
    state, form, notes, companions = plan.weights, destination.format, [], None
    if destination.is_model_folder or (destination.is_folder and inputs[0].beside.given):
        from ckpttool._io.folders.companions import companions_of, stale_notes

        companions = companions_of(inputs[0], state.entries, is_adapter=is_adapter(state.entries))
        notes += [*companions.notes, *stale_notes(LocalPath(destination.place), companions)]
    if form.name != "safetensors" and "safet" in os.path.splitext(destination.path)[1].lower():
        what = "a folder" if destination.is_folder else "in torch's format"
        hint = (
            None
            if destination.is_folder
            else "only the exact suffix .safetensors chooses that format"
        )
        message = f"{destination.path} is {what}, whatever its name suggests"
        notes.append(Note("misleading-name", message, hint))
    if inputs[0].is_archive and destination.path.lower().endswith((".zip", ".nemo")):
        message = f"{destination.path} holds bare weights in torch's format, and is no such archive"
        notes.append(Note("misleading-name", message))
    if not form.keeps_versions:
        notes += dropped_version_notes(state)
    if not form.keeps_ties and (ties := tied_groups(state.entries)):
        groups = ties_text(ties)
        message = f"this format has no ties, so each is written in full: {groups}"
        notes.append(Note("ties-copied", message))
    refuse_unless_allowed([*plan.notes, *notes], inputs[0].allowed)
    output = write_weights(
        state.entries, state.metadata, destination, inputs, progress, dry_run=dry_run,
        companions=companions,
    )  # fmt: skip
    return output, notes


def config_folder(model: Spec | None, destination: Destination | None) -> str | None:
    """For a folder that is fitted to `hf:FOLDER`, where the config of that model lies."""
    if not (model and destination and destination.is_model_folder) or model.arguments:
        return None
    folder = model.text.removeprefix("hf:")
    return folder if folder != model.text and os.path.exists(folder) else None
