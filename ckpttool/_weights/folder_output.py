"""What goes into an output folder with the weights, and whether its configs describe them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ckpttool._base.errors import bad_argument
from ckpttool._base.hints import option, phrase
from ckpttool._base.keys import folded
from ckpttool._base.notes import Note
from ckpttool._base.text import listed
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.folders.companions import Companions, companions_of
from ckpttool._io.folders.names import keys_under
from ckpttool._io.folders.pipeline_files import pipeline_companions
from ckpttool._io.output import shared_header
from ckpttool._weights.config_keys import other_keys_notes
from ckpttool._weights.lora.keys import is_adapter


def companions_for(
    entries: Mapping[str, Any], inputs: Sequence[Checkpoint], is_pipeline: bool, fits_config: bool
) -> Companions:
    """The first input's files, with any refusal. `fits_config` spares the check of keys."""
    source, part = inputs[0], inputs[0].chosen_part
    if is_pipeline and source.beside.given:
        message = f"one model's config cannot serve all of the pipeline {source.name}"
        raise bad_argument(message, phrase("name its component with {select}"))
    if part.components and not source.beside.given:
        return _of_pipeline(entries, [one.chosen_part for one in inputs])
    return _of_model(entries, dataclasses.replace(part, adapters=source.adapters), fits_config)


def _of_model(entries: Mapping[str, Any], source: Checkpoint, fits_config: bool) -> Companions:
    found = companions_of(source, entries, is_adapter=is_adapter(entries))
    doubts = [] if fits_config else other_keys_notes(entries, found, source)
    return found._replace(notes=[*found.notes, *doubts])


def _of_pipeline(entries: Mapping[str, Any], inputs: Sequence[Checkpoint]) -> Companions:
    pipeline, models = inputs[0], {}
    for name, part in pipeline.members.items():
        own, namesakes = keys_under(name, entries), [one.members.get(name, one) for one in inputs]
        model = _of_pipeline(own, namesakes) if part.components else _of_model(own, part, False)
        models[name] = model._replace(header=shared_header(namesakes))
    found = pipeline_companions(pipeline, models)
    return found._replace(notes=[*_homeless_notes(entries, pipeline), *found.notes])


def _homeless_notes(entries: Mapping[str, Any], pipeline: Checkpoint) -> list[Note]:
    """The refusal for keys of no component, or for a component without keys."""
    names = {key: key.partition(".")[0] for key in entries}
    if others := [key for key, name in names.items() if name not in pipeline.members]:
        reason = f"{listed(folded(others), 2)} would belong to no component"
    elif empty := [name for name in pipeline.members if name not in names.values()]:
        reason = f"{listed(empty)} would have no weights"
    else:
        return []
    message = f"the keys are not those of the pipeline {pipeline.name}: {reason}"
    one = option("select", next(iter(pipeline.members)))
    hint = phrase("keep every component's keys under its name, or take one, as with {}", one)
    return [Note("other-keys", message, hint)]
