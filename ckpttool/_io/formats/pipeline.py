"""A diffusers pipeline: a folder whose `model_index.json` names a subfolder for each component."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool._base.errors import CheckpointError, damaged, unsupported
from ckpttool._base.hints import Words, option, phrase
from ckpttool._base.notes import Note
from ckpttool._base.text import clipped, listed, shell_word
from ckpttool._io import accounting, json_text
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.folders import names as rules
from ckpttool._io.folders.beside import CONFIG
from ckpttool._io.folders.names import PIPELINE_INDEX, components_named
from ckpttool._io.folders.variants import only_variants, variants_in
from ckpttool._io.location import Location
from ckpttool._io.registry import Format, Source
from ckpttool._tensor.lazy import AnyTensor
from ckpttool._tensor.tree import Label

_WITHOUT_WEIGHTS = r"Tokenizer|Processor|Extractor|Scheduler|Guid(er|ance)"  # in a class's name
_TOLD_FOR_ALL = ("variant-chosen", "folder-choice")  # not once for each model
_DEEPEST = 3  # pipelines within pipelines; a link can make a folder its own component


class _Component(NamedTuple):
    """What the names in a component's folder say, before any weights are read."""

    place: Location
    names: Sequence[str]  # empty if the folder is absent
    config: dict[str, Any]
    kind: str  # its class, which is only text

    @property
    def is_pipeline(self) -> bool:
        return PIPELINE_INDEX in self.names

    @property
    def variants(self) -> set[str]:
        return set(variants_in(self.names))

    @property
    def has_plain_weights(self) -> bool:
        is_usual = not set(self.names).isdisjoint(rules.USUAL_NAMES)
        return is_usual or "transformers_weights" in self.config

    @property
    def is_readable(self) -> bool:
        return self.is_pipeline or self.has_plain_weights or bool(self.variants)

    @property
    def needs_weights(self) -> bool:
        """Whether it is a model. Some models are named like tokenizers, and their config tells."""
        classes = self.config.get("_class_name"), self.config.get("architectures")
        if self.is_readable or self.kind in classes or [self.kind] in classes:
            return True
        if re.search(_WITHOUT_WEIGHTS, self.kind):
            return False
        return CONFIG in self.names or not any(n.endswith(f"_{CONFIG}") for n in self.names)


def _sniff(source: Source) -> bool:
    return not set(source.listing or ()).isdisjoint(rules.PIPELINES)


def _read(folder: Source, depth: int = 0) -> Checkpoint:
    """The root has a state dict for each model. If one is wanted, no other is read."""
    assert folder.location and folder.beside
    components = _components(folder)
    models = {name: one for name, one in components.items() if one.needs_weights}
    wanted, _, within = (folder.wanted or "").partition("/")
    needed = {wanted: models[wanted]} if wanted in models else components
    _refuse_unreadable(folder, needed, [name for name, one in models.items() if one.is_readable])
    _refuse_only_variants(folder, list(needed.values()))
    whole = Checkpoint(name=folder.name, format=FORMAT.name, root={}, beside=folder.beside)
    whole.without_weights = [name for name in components if name not in models]
    for name, model in models.items():
        whole.root[name], inner = Label("a component"), {}
        whole.variants |= model.variants
        if name in needed:
            part = whole.members[name] = _read_model(folder, model, within or None, depth)
            whole.root[name], inner = part.root, part.components
            whole.variants |= part.variants
            whole.notes += (n for n in part.notes if inner or n.code not in _TOLD_FOR_ALL)
            whole.blockers = sorted({*whole.blockers, *part.blockers})
        whole.components |= {f"{name}.{path}": config for path, config in inner.items()}
        if not model.is_pipeline:
            whole.components[name] = model.config
    whole.notes += _variant_notes(folder, whole.members) + _root_notes(folder)
    folder.taken.update(folder.listing or ())
    return whole


def _components(folder: Source) -> dict[str, _Component]:
    place, beside = folder.location, folder.beside
    assert place and beside
    if not (file := beside.open_in(place, PIPELINE_INDEX)):
        what = "a modular pipeline, whose components may lie in other repositories"
        raise unsupported(place.name, what, "pass the folder of one of its models")
    index, found = json_text.read_object(file, file.name, "text"), {}
    for name, kind in components_named(index, folder.listing or ()).items():
        if not re.fullmatch(r"[\w-]+", name):
            message = f"{file.name} has a component whose name is no folder's: {clipped(name, 200)}"
            hint = "a component lies directly in the pipeline's folder, under a plain name"
            raise CheckpointError(message, code="bad-index", hint=hint)
        own = place.child(name)
        names = own.listing() or () if name in (folder.listing or ()) else ()
        config = beside.settings_in(own, CONFIG) if CONFIG in names else {}
        found[name] = _Component(own, names, config, kind)
    if not any(one.needs_weights for one in found.values()):
        hint = "pass the folder or the file that has the weights"
        raise CheckpointError(f"{file.name} names no model", code="no-weights", hint=hint)
    return found


def _refuse_unreadable(
    folder: Source, needed: Mapping[str, _Component], readable: Sequence[str]
) -> None:
    assert folder.location
    for name, one in needed.items():
        if one.names and (one.is_readable or not one.needs_weights):
            continue
        start = f"the {PIPELINE_INDEX} of {folder.name} names {name}"
        code, message = "missing-shard", f"{start}, whose folder is absent or empty"
        hint: Words = "download or copy the whole folder"
        if others := [own for own in one.names if re.search(rules.OTHER_WEIGHTS, own)]:
            code, hint = "unsupported-format", "download its safetensors or .bin files"
            message = f"{start}, whose weights are only another framework's: {listed(others)}"
        elif one.names:
            lacking = "index for its shards" if rules.has_shards(one.names) else "weights file"
            message = f"{start}, whose folder has no {lacking}"
        if readable:
            hint += phrase("; or take one component, as with {}", option("select", readable[0]))
        elif in_root := [own for own in rules.USUAL_NAMES if own in (folder.listing or ())]:
            path = shell_word(folder.location.child(in_root[0]).name)
            hint = f"for the model in its root, as the first pipelines have it, pass {path}"
        raise CheckpointError(message, code=code, hint=hint)


def _refuse_only_variants(folder: Source, needed: Sequence[_Component]) -> None:
    """A variant is not taken unasked, since the other components may have it and a plain file."""
    lacking = [one for one in needed if one.variants and not one.has_plain_weights]
    for one in lacking:
        if folder.variant not in one.variants:
            shared = set.intersection(*(other.variants for other in lacking))
            raise only_variants(one.place.name, one.variants, shared or one.variants)


def _read_model(folder: Source, model: _Component, wanted: str | None, depth: int) -> Checkpoint:
    source = Source.at(model.place, folder.files)
    assert source.beside
    source.wanted, source.variant = wanted, folder.variant
    source.beside.belongs_to(folder.beside)
    if model.is_pipeline:
        if depth >= _DEEPEST:
            message = f"{folder.name} has pipelines within pipelines, over {_DEEPEST} deep"
            raise CheckpointError(message, code="limit", hint="pass an inner one")
        part = _read(source, depth + 1)
    else:
        part = accounting.read(source)
        entries = part.root.items() if isinstance(part.root, dict) else ()
        if not entries or not all(type(k) is str and isinstance(v, AnyTensor) for k, v in entries):
            raise damaged(part.name, "a component's weights must be a state dict of tensors")
    part.files = folder.files.files
    return part


def _variant_notes(folder: Source, read: Mapping[str, Checkpoint]) -> list[Note]:
    having = [name for name, part in read.items() if folder.variant in part.variants]
    plain = [name for name in read if name not in having]
    said = [(f"the {folder.variant} files", having), ("the plain files", plain)]
    message = ", and ".join(f"{what} of {listed(who, 12)}" for what, who in said if who)
    return [Note("variant-chosen", f"read {message}")] * (folder.variant is not None)


def _root_notes(folder: Source) -> list[Note]:
    """Published folders keep single-file copies and LoRAs beside the components."""
    if not (files := rules.whole_files(folder.listing or ())):
        return []
    message = f"left behind {listed(files, 8)}: weights in the root are not the pipeline's"
    return [Note("left-behind", message, "pass a file to read that one")]


FORMAT = Format("pipeline", "diffusers pipeline", _sniff, _read, keeps_order=False)
