"""Writing a plan's weights, and saying what the format could not keep."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from ckpttool._base.notes import Note, refuse_unless_allowed
from ckpttool._base.progress import Progress
from ckpttool._base.spec import Spec
from ckpttool._base.text import listed, ties_text
from ckpttool._io.checkpoint import ADAPTER_HEADER, Checkpoint
from ckpttool._io.folders.beside import CONFIG
from ckpttool._io.output import Destination, Output, name_notes, write_weights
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
    fits_config: bool = False,
) -> tuple[Output, list[Note]]:
    """Write the plan's weights, unless it or the output is refused. Returns the output's notes.

    `fits_config` says that they fill the very model that a folder's config describes.
    """
    state, form, source, companions = plan.weights, destination.format, inputs[0], None
    notes = name_notes(destination, source)
    has_model = source.beside.given or (
        source.beside.is_folder and source.beside.folder_with(CONFIG)
    )
    if destination.path.endswith(("/", os.sep)) or (
        destination.is_folder and (has_model or is_adapter(state.entries))
    ):
        from ckpttool._io.folders.companions import companions_of
        from ckpttool._weights.config_keys.notes import other_keys_notes

        companions = companions_of(source, state.entries, is_adapter=is_adapter(state.entries))
        notes += companions.notes
        if not fits_config:
            notes += other_keys_notes(state.entries, companions, source)
    if ADAPTER_HEADER in source.header and form.keeps_ties and is_adapter(state.entries):
        message = f"the header of {source.name} has the LoRA's scale, which this format would lose"
        notes.append(Note("adapter-setting", message, "write a .safetensors file"))
    if not form.keeps_versions:
        notes += dropped_version_notes(state)
    if not form.keeps_ties and (ties := tied_groups(state.entries)):
        groups = ties_text(ties)
        message = f"this format has no ties, so each is written in full: {groups}"
        notes.append(Note("ties-copied", message))
    refuse_unless_allowed([*plan.notes, *notes], source.allowed)
    output = write_weights(
        state.entries, state.metadata, destination, inputs, progress, dry_run=dry_run,
        companions=companions,
    )  # fmt: skip
    if output.kept:
        message = f"{output.path} keeps what is not known to be the old model's"
        notes.append(Note("files-kept", f"{message}: {listed(output.kept, 100)}"))
    if output.removed:
        message = f"with the old model, {output.path} loses {listed(output.removed, 100)}"
        notes.append(Note("files-removed", message))
    return output, notes


def config_folder(model: Spec | None, destination: Destination | None) -> str | None:
    """For a folder that is fitted to `hf:FOLDER`, where the config of that model lies."""
    if not (model and destination and destination.is_model_folder) or model.arguments:
        return None
    folder = model.text.removeprefix("hf:")
    return folder if folder != model.text and os.path.exists(folder) else None
