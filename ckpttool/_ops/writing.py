"""Writing a plan's weights, and saying what the format could not keep."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ckpttool._base.errors import bad_argument
from ckpttool._base.hints import option, phrase
from ckpttool._base.keys import folded
from ckpttool._base.notes import Note, lines_of, refuse_unless_allowed
from ckpttool._base.options import Option, keyword_arguments
from ckpttool._base.progress import Progress
from ckpttool._base.results import Result
from ckpttool._base.spec import Spec
from ckpttool._base.text import byte_size, counted, listed, ties_text, wrapped
from ckpttool._base.values import FilePath, is_path, path_of
from ckpttool._io.checkpoint import ADAPTER_HEADER, FOREIGN_FORMATS, Checkpoint
from ckpttool._io.folders.beside import CONFIG
from ckpttool._io.formats import torch_zip
from ckpttool._io.output import (
    Destination,
    Output,
    default_path,
    name_notes,
    write_container,
    write_weights,
)
from ckpttool._io.registry import title_of
from ckpttool._weights.checks import dropped_version_notes
from ckpttool._weights.lora.keys import is_adapter
from ckpttool._weights.plan import TOP, Plan
from ckpttool._weights.state_dict import tied_groups

if TYPE_CHECKING:
    from ckpttool._diff.result import Diff
    from ckpttool._fit.target import Target
    from ckpttool._io.folders.companions import Companions


_LOADERS = {"torch-zip": "torch.load", "safetensors": "safetensors.torch.load_file"}


@dataclass(frozen=True, eq=False, repr=False)
class Written(Result):
    """What `fix` or `convert` wrote. ``str()`` gives the report.

    Attributes:
        ok: False if the weights do not fit the target, so that none were written.
        output: Has the ``path`` that was written; None unless `ok`.
        diff: With a target, the weights against it.
        notes: The steps that were taken, and the doubts.
    """

    source: str
    plans: Sequence[Plan]  # one, unless the container was kept
    notes: Sequence[Note]
    output: Output | None
    target: Target | None = None
    diff: Diff | None = None
    fitted_at: str | None = None  # in a kept container, the slash path of the set that fits
    has_recipe: bool = False  # whether one was saved
    tells_if_clean: bool = True

    @property
    def ok(self) -> bool:
        return self.output is not None

    @property
    def is_clean(self) -> bool:
        """Whether there was nothing to mend, and nothing that might need it."""
        is_sound = all(plan.is_as_stored and not plan.is_doubtful for plan in self.plans)
        return self.ok and is_sound and not any(note.is_refusal for note in self.notes)

    @property
    def keys(self) -> int:
        return sum(len(plan.weights.entries) for plan in self.plans)

    def _lines(self) -> list[str]:
        text = lines_of(self.notes)
        if self.diff is not None:
            from ckpttool._diff.result import diff_lines  # only a target needs the diff engine

            text += diff_lines(self.diff)
        if self.output is None:
            return [*text, "no weights were written" if self.has_recipe else "nothing was written"]
        if self.tells_if_clean and self.is_clean:
            text.insert(0, f"{self.source} is clean: its keys needed no change")
        text.append(output_line(self.output, self.keys))
        return text + (
            loading_lines(self.target, self._loading(self.output)) if self.target else []
        )

    def _loading(self, output: Output) -> str:
        """The Python that loads what was written. A plain file of weights needs no ckpttool."""
        load = _LOADERS.get(output.format)
        if load and not output.shards and self.fitted_at is None:
            return f"model.load_state_dict({load}({output.path!r}), strict=False)"
        options = [Option("select", (path,)) for path in [self.fitted_at] if path and path != TOP]
        allowed = dict.fromkeys(note.code for note in self.notes if note.is_refusal)
        options += (Option("allow", (code,)) for code in allowed)
        arguments = "model", repr(output.path), *keyword_arguments(options), "strict=False"
        return f"ckpttool.load_into({', '.join(arguments)})"

    def _json(self) -> dict[str, Any]:
        return {
            "input": self.source,
            "output": output_json(self.output),
            "clean": self.is_clean,
            "weights": [_plan_json(plan) for plan in self.plans],
            "diff": None if self.diff is None else self.diff._json(),
        }


def output_line(output: Output, keys: int) -> str:
    shards = f" in {counted(len(output.shards), 'shard')}" if output.shards else ""
    verb = "wrote" if output.written else "would write"
    return f"{verb} {output.path} ({counted(keys, 'key')}, {byte_size(output.data_bytes)}{shards})"


def loading_lines(target: Target, call: str) -> list[str]:
    """What becomes of the target's excluded keys, and the `call` that loads the rest."""
    if not target.excluded:
        return []
    tied = [key for key in target.excluded if key in target.followers]
    own = [key for key in target.excluded if key not in target.followers]
    fates = (own, "keep the model's own values"), (tied, "be loaded all the same, through a tie")
    said = [f"{listed(folded(keys))} will {fate}" for keys, fate in fates if keys]
    return [*wrapped("; ".join([*said, "load with"])), f"  {call}"]


def output_json(output: Output | None) -> dict[str, Any] | None:
    if output is None:
        return None
    return {
        "path": output.path,
        "format": output.format,
        "written": output.written,
        "data_bytes": output.data_bytes,
        "shards": list(output.shards),
    }


def _plan_json(plan: Plan) -> dict[str, Any]:
    return {
        "path": plan.selected,
        "keys": len(plan.weights.entries),
        "wrappers": list(plan.wrappers),
        "edits": [
            {"from": key, "to": fate.destination, "reasons": list(fate.reasons)}
            for key, fate in plan.fates().items()
        ],
        "steps": [{"step": step.name, **step.saved()} for step in plan.steps],
        "left_behind": list(plan.left_behind),
    }


def write(
    plan: Plan,
    destination: Destination,
    inputs: Sequence[Checkpoint],
    progress: Progress,
    *,
    dry_run: bool = False,
    fits_config: bool = False,
    companions: Companions | None = None,
) -> tuple[Output, list[Note]]:
    """Write the plan's weights, unless it or the output is refused. Returns the output's notes.

    `fits_config` says that they fill the very model that a folder's config describes. The
    `companions` of a folder are by default the files beside the first input.
    """
    state, form, source = plan.weights, destination.format, inputs[0]
    notes = name_notes(destination, source)
    has_model = source.beside.given or (
        source.beside.is_folder and source.beside.folder_with(CONFIG)
    )
    is_pipeline = has_components(source.chosen_part, state.entries)
    if is_pipeline and not destination.is_folder:
        notes += _one_file_notes(destination, source.chosen_part)
    elif companions is None and (
        destination.path.endswith(("/", os.sep))
        or (destination.is_folder and (is_pipeline or has_model or is_adapter(state.entries)))
    ):
        from ckpttool._weights.folder_output import companions_for

        companions = companions_for(state.entries, inputs, is_pipeline, fits_config)
        notes += companions.notes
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


def has_components(source: Checkpoint, keys: Iterable[str]) -> bool:
    """Whether these are a pipeline's keys. A target may have taken one model out of them."""
    starts = tuple(f"{name}." for name in source.components)
    return bool(starts) and any(key.startswith(starts) for key in keys)


def _one_file_notes(destination: Destination, pipeline: Checkpoint) -> list[Note]:
    message = (
        f"{destination.path} would hold the pipeline's models under their components' names, "
        "without a config; neither from_single_file nor any other loader reads that"
    )
    first = option("select", next(iter(pipeline.components)).replace(".", "/"))
    hint = phrase("end the name in / for a folder, or take one component, as with {}", first)
    return [Note("misleading-name", message, hint)]


def write_in_place(
    plan: Plan,
    places: Sequence[Plan],
    destination: Destination,
    source: Checkpoint,
    progress: Progress,
) -> tuple[Output, list[Note]]:
    """Write all of `source` again, with the plan's weights in each of these `places`."""
    from ckpttool._weights.resuming.container import restore_numbers
    from ckpttool._weights.resuming.in_place import put_in_place

    check_in_place(destination, source)
    for place in places:
        put_in_place(source, place, plan.weights.entries, may_be_partial=place is not places[0])
    notes = restore_numbers(source.root) if source.format == "dcp" else []
    refuse_unless_allowed([*plan.notes, *notes], source.allowed)
    output = write_container(source.root, destination, source, progress, dry_run=False)
    paths = [place.selected for place in places if place.selected != TOP]
    where = f" at {listed(paths)}" * bool(paths)
    kept = Note("container-kept", f"put the weights{where} among the entries of {source.name}")
    return output, [kept, *notes, *blocker_notes(output)]


def check_in_place(destination: Destination, source: Checkpoint) -> None:
    if source.beside.is_folder and source.format != "dcp":
        why = phrase("{keep_container} writes one file, and a trainer's folder has several")
        hint = phrase("leave it out, and end the name of {output} in / for a model's folder")
        raise bad_argument(why, hint)
    check_container(destination, source)


def check_container(destination: Destination, source: Checkpoint) -> None:
    """Refuse to keep a container that the output could not hold."""
    if destination.format is not torch_zip.FORMAT:
        why = phrase("{keep_container} needs torch's format, as the others hold only tensors")
        raise bad_argument(why, phrase("name a .pth file with {output}"))
    if source.components:
        why = phrase("{keep_container} writes one file, and {} is a pipeline", source.name)
        raise bad_argument(why, phrase("leave it out, and end the name of {output} in /"))
    if source.weights_format in FOREIGN_FORMATS:
        title = title_of(source.weights_format)
        why = phrase("{keep_container} writes the same file again, and {} is not written", title)
        raise bad_argument(why, "leave it out")
    if source.is_archive:
        why = phrase("{keep_container} writes one file, and {} is an archive", source.name)
        raise bad_argument(why, "unpack it, and pass the checkpoint inside")


def blocker_notes(output: Output) -> list[Note]:
    """Warn of a kept container that torch loads only with `weights_only=False`."""
    names = listed(output.blockers)
    message = f"the result needs weights_only=False, as its input did, for {names}"
    return [Note("needs-pickle", message)] * bool(names)


def config_folder(model: Spec | None, destination: Destination | None) -> str | None:
    """For a folder that is fitted to `hf:FOLDER`, where the config of that model lies."""
    if not (model and destination and destination.is_model_folder) or model.arguments:
        return None
    folder = model.text.removeprefix("hf:")
    return folder if folder != model.text and os.path.exists(folder) else None


def default_output(source: Any, tag: str) -> str:
    """`swa.pth` becomes `swa.<tag>.pth`."""
    if not is_path(source):
        raise bad_argument(phrase("a source without a path needs {output}"))
    return default_path(source, tag)


def destination_of(given: FilePath | None, name: str, **settings: Any) -> Destination | None:
    """From the value of the option `name`."""
    return None if given is None else Destination(path=path_of(given, name), **settings)
