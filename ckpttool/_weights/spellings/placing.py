"""Finding the one place in a base for each layer of a diffusion LoRA."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool._base.errors import CheckpointError, damaged, unsupported
from ckpttool._base.hints import phrase
from ckpttool._base.notes import Note
from ckpttool._base.text import clipped, counted, listed, shape_text
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._tensor.assembled import joined, narrowed, reshaped
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._tensor.tree import describe
from ckpttool._weights.lora import keys as peft
from ckpttool._weights.lora.settings import Stated
from ckpttool._weights.spellings import keys
from ckpttool._weights.spellings.components import (
    Component,
    components_of,
    is_of_diffusers,
    is_pipeline,
)
from ckpttool._weights.spellings.keys import UpdateName
from ckpttool._weights.spellings.originals import Successors
from ckpttool._weights.spellings.scales import ScaleReader, Tensors, header_configs
from ckpttool._weights.state_dict import StateDict

_Part = dict[UpdateName, Tensors]  # the layers that have one prefix
# A LoRA in another spelling: each key's tensor, its role, and the layers that it comes from.
Made = dict[str, tuple[LazyTensor, str, Sequence[UpdateName]]]

PEFT_ENDS = {
    "down": "lora_A.weight",
    "up": "lora_B.weight",
    "up bias": "lora_B.bias",
    "magnitude": "lora_magnitude_vector",
}
_ORIGINAL_BLOCKS = r"(double|single|joint)_blocks\."
_RIGHT_BASE = phrase(
    "pass the model that it was trained on, as diffusers saves it; a quantized one needs "
    "{dequantize}; of the original names, only Stability's and Black Forest Labs' are read"
)


class ModuleUpdate(NamedTuple):
    """What a LoRA adds to one module: `scale * up @ down`."""

    component: Component
    module: str
    tensors: Mapping[str, LazyTensor]  # by role, shaped for this module
    scale: float
    layer: UpdateName  # that it comes from

    @property
    def rank(self) -> int:
        return self.tensors["down"].shape[0]

    def entries(self, path: str) -> dict[str, LazyTensor]:
        """Return its tensors under peft's keys for a module at `path`."""
        return {f"{path}.{PEFT_ENDS[role]}": one for role, one in self.tensors.items()}


class PlacedLora(NamedTuple):
    updates: list[ModuleUpdate]
    components: list[Component]  # of the base
    keys: keys.Layers  # of every layer in the file
    formulas: list[str]  # of the scales
    notes: list[Note]


def needs_placing(
    entries: Mapping[str, Any], found: peft.AdapterKeys, file: Checkpoint, base: StateDict
) -> bool:
    """Whether a LoRA is anything else than peft's own adapter for that one model."""
    if is_pipeline(base) or (found.unknown and keys.has_other_spelling(entries)):
        return True
    if not found.layers:
        return not file.adapter_settings()  # which would name its kind
    if any(f"{module}.alpha" in entries for module in found.layers):
        return True
    has_own_names = all(peft.weight_key(module, base.entries) for module in found.layers)
    if keys.is_pefts_own(entries):
        is_original = any(re.match(_ORIGINAL_BLOCKS, module) for module in found.layers)
        return is_original and not has_own_names and is_of_diffusers(base)
    if has_own_names:
        is_plain = keys.are_understood(entries) and not file.adapter_settings()
        return is_plain and is_of_diffusers(base)
    return is_of_diffusers(base) or keys.is_of_a_pipeline(entries) or any(header_configs(file))


def place(
    entries: Mapping[str, Any], file: Checkpoint, name: str, stated: Stated, base: StateDict
) -> PlacedLora:
    """Return the update of each of the base's modules that the LoRA in `entries` changes."""
    components = components_of(base)
    has_default = keys.is_of_a_pipeline(entries) or (
        is_of_diffusers(base) and not keys.is_pefts_own(entries)
    )
    reader = ScaleReader(file, name, stated, has_default=has_default)
    layers = keys.layers_of(entries, {*reader.configs, *(one.prefix for one in components)}, name)
    parts: dict[str, _Part] = {}
    for layer, roles in layers.items():
        parts.setdefault(layer.prefix, {})[layer] = _checked(layer, roles, entries, name)
    if is_pipeline(base):
        homes = _homes_in_a_pipeline(parts, components, name)
    else:
        homes = dict.fromkeys(_parts_for(components[0], parts, name), components[0])
    placed = PlacedLora([], components, layers, [], _part_notes(parts, homes, name))
    for prefix, component in homes.items():
        places = _places(parts[prefix], component, name)
        scales = reader.scales(prefix, parts[prefix])
        placed.formulas.append(scales.formula)
        placed.notes.extend(scales.notes)
        placed.updates.extend(
            ModuleUpdate(component, module, tensors, scales.of_layers[layer], layer)
            for layer, own in parts[prefix].items()
            for module, tensors in _shared_out(own, places[layer], component)
        )
    sources: dict[str, UpdateName] = {}
    for one in placed.updates:
        if (first := sources.setdefault(one.component.path(one.module), one.layer)) != one.layer:
            raise keys.given_twice(name, str(first), str(one.layer))
    return placed


def _checked(
    layer: UpdateName, roles: Mapping[str, str], entries: Mapping[str, Any], name: str
) -> Tensors:
    """Return a layer's tensors, if they make an update."""
    tensors, label = {role: entries[key] for role, key in roles.items()}, clipped(str(layer), 120)
    if roles.keys() == {"alpha"}:
        what = f"a LoRA whose {clipped(roles['alpha'], 120)} belongs to no layer"
        raise unsupported(name, what, "load it with diffusers, and save it again")
    if not {"down", "up"} <= tensors.keys():
        raise damaged(name, f"a part of the LoRA of {label} is missing")
    for role, one in tensors.items():
        is_float = isinstance(one, LazyTensor) and one.dtype.kind == "float" and one.numel
        if role != "alpha" and (not is_float or one.dtype.is_float8):
            message = (
                f"{clipped(roles[role], 120)} is {describe(one)}, and no plain floating values"
            )
            hint = "use the LoRA as it was trained, in 16 or 32 bits"
            raise CheckpointError(message, code="unsupported-value", hint=hint)
    down, up = tensors["down"].shape, tensors["up"].shape
    is_sound = len(down) > 1 and up[1:2] == down[:1] and set(up[2:]) <= {1}
    per_row = (tensors[role] for role in ("magnitude", "up bias") if role in tensors)
    if not is_sound or any(one.numel != up[0] for one in per_row):
        shapes = listed([shape_text(one.shape) for role, one in tensors.items() if role != "alpha"])
        raise damaged(name, f"the tensors of {label} make no update: {shapes}")
    return tensors


# Which component each part is for.


def _homes_in_a_pipeline(
    parts: Mapping[str, _Part], components: Sequence[Component], name: str
) -> dict[str, Component]:
    homes = {}
    for prefix, part in parts.items():
        own = [one for one in components if not prefix or one.answers_to(prefix)]
        fitting = [one for one in own if _fitting(part, one) == len(part)]
        if fitting[1:]:
            names = listed([one.name for one in fitting])
            message = f"{name} does not say which component it is for, and it fits each of {names}"
            hint = "give that component's own folder in place of the pipeline's"
            raise CheckpointError(message, code="ambiguous-adapter", hint=hint)
        if own:
            homes[prefix] = max(own, key=lambda one: _fitting(part, one))
    return homes


def _parts_for(model: Component, parts: Mapping[str, _Part], name: str) -> list[str]:
    """Return the prefixes of the parts that are for a lone model."""
    if named := [prefix for prefix in parts if model.name and model.answers_to(prefix)]:
        return named
    rest = [prefix for prefix in parts if not (prefix and model.is_known)]
    counts = {prefix: _fitting(parts[prefix], model) for prefix in rest}
    fitting = [prefix for prefix in rest if counts[prefix] == len(parts[prefix])]
    if fitting[1:]:
        message = f"each of the parts {listed(fitting)} of {name} fits, and only one can be meant"
        hint = "give the whole pipeline, or name the model's folder as its pipeline does"
        raise CheckpointError(message, code="ambiguous-adapter", hint=hint)
    return fitting or sorted(rest, key=lambda prefix: -counts[prefix])[:1]


def _fitting(part: _Part, component: Component) -> int:
    """Count the layers that have a place of their shape in the component."""
    return sum(
        any(_fits(tensors, place, component) for place in component.places(layer))
        for layer, tensors in part.items()
    )


def _part_notes(
    parts: Mapping[str, _Part], homes: Mapping[str, Component], name: str
) -> list[Note]:
    if not (left := [prefix for prefix in parts if prefix not in homes]):
        return []
    layers = counted(sum(len(parts[prefix]) for prefix in left), "layer")
    components = listed([prefix or "an unnamed component" for prefix in left])
    message = f"{name} has {layers} under {components}, for which the base has no component"
    if not homes:
        raise CheckpointError(message, code="mismatch", hint=_RIGHT_BASE)
    hint = "give the folder of the whole pipeline, and select no component"
    return [Note("adapter-part", f"{message}, so the result lacks them", hint)]


# Which modules each layer is for.


def _places(part: _Part, component: Component, name: str) -> dict[UpdateName, Successors]:
    found = {layer: component.places(layer) for layer in part}
    if lost := [str(layer) for layer, places in found.items() if not places]:
        raise _does_not_fit(name, f"{component.name or 'the model'} has no {listed(lost, 2)}")
    for layer, (place, *others) in found.items():
        label = clipped(str(layer), 120)
        if others:
            modules = " or ".join(clipped(one.modules[0], 120) for one in (place, others[0]))
            hint = "have the library that trained it save it with dots in its keys, as peft does"
            message = f"in {name}, {label} could be {modules}"
            raise CheckpointError(message, code="ambiguous-adapter", hint=hint)
        if not _fits(part[layer], place, component):
            ours = listed([shape_text(component.shapes[module]) for module in place.modules])
            theirs = " by ".join(shape_text(part[layer][role].shape) for role in ("up", "down"))
            raise _does_not_fit(name, f"{label} is {theirs}, for {ours}")
    return {layer: places[0] for layer, places in found.items()}


def _does_not_fit(name: str, evidence: str) -> CheckpointError:
    return CheckpointError(f"{name} does not fit: {evidence}", code="mismatch", hint=_RIGHT_BASE)


def _fits(tensors: Tensors, place: Successors, component: Component) -> bool:
    shapes = [component.shapes[module] for module in place.modules]
    inputs = {_inputs(shape) for shape in (*shapes, tensors["down"].shape)}
    return len(inputs) == 1 and sum(shape[0] for shape in shapes) == tensors["up"].shape[0]


def _inputs(shape: Shape) -> Shape:
    """Return the shape of a row. A 1x1 convolution is a Linear, as `proj_in` may be either."""
    return shape[1:2] if set(shape[2:]) <= {1} else shape[1:]


def _shared_out(
    tensors: Tensors, place: Successors, component: Component
) -> Iterator[tuple[str, dict[str, LazyTensor]]]:
    """Yield each module of a place with all of `down`, and with its own rows of the rest."""
    rank, start = tensors["down"].shape[0], 0
    row = component.shapes[place.modules[0]][1:]
    ones = (1,) * (len(row) - 1)
    down = reshaped(tensors["down"], (rank, *row))
    for module in place.modules:
        rows, own = component.shapes[module][0], {"down": down}
        shapes = {
            "up": (rows, rank, *ones),
            "up bias": (rows,),
            "magnitude": (1, rows, *ones) if ones else (rows,),
        }
        for role in (role for role in shapes if role in tensors):
            whole = reshaped(tensors[role], (tensors["up"].shape[0], rank if role == "up" else 1))
            part = narrowed(whole, 0, start, rows)
            own[role] = reshaped(swapped(part) if place.is_swapped else part, shapes[role])
        yield module, own
        start += rows


def swapped(tensor: LazyTensor) -> LazyTensor:
    """Return the tensor with the second half of its rows first."""
    rows = tensor.shape[0]
    half = rows // 2
    return joined([narrowed(tensor, 0, half, rows - half), narrowed(tensor, 0, 0, half)], 0)
