"""Writing updates under kohya's keys, with the names that both kohya and diffusers read."""

import re
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ckpttool._base.errors import unsupported
from ckpttool._base.hints import option, phrase
from ckpttool._base.keys import leaf
from ckpttool._base.notes import Note
from ckpttool._base.text import listed
from ckpttool._tensor.assembled import joined
from ckpttool._tensor.computed import cast
from ckpttool._tensor.dtypes import FLOAT32
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.storage import MemoryStorage
from ckpttool._weights.spellings.components import Component
from ckpttool._weights.spellings.originals import Successors, is_flux, is_unet
from ckpttool._weights.spellings.placing import Made, ModuleUpdate, swapped
from ckpttool._weights.spellings.scales import one_alpha, times
from ckpttool._weights.transforms.joins import zeros

# The stems that diffusers 0.43 reads rightly. It drops or confuses the others, or fails on them.
_READ_IN_STABILITYS = (
    r"lora_unet_((in|out)put_blocks_[0-9]_(?!1_conv$)|middle_block|time_embed_|label_emb|out_2).*"
)
_READ_IN_A_UNET = r"lora_unet_(?!.*_add_)((down|mid|up)_block|conv_|time_embedding_linear).*"
_READ_IN_BFLS = r"lora_unet_(double_blocks_(1[0-8]|[0-9])|single_blocks_([12]?[0-9]|3[0-7]))_.*"
_READ_IN_FLUX = (
    r"lora_transformer_((single_)?transformer_blocks_[0-9]+_attn_.*|(context|x)_embedder|proj_out"
    r"|norm_out_linear|time_text_embed_.*)"
)
_READ_IN_CLIP = r"lora_te[12]?_text_(model_encoder_.*|projection)"
_NONE = r"(?!)"
_FLUX_WIDTH = 3072  # at which diffusers cuts a single block's `linear1`, whatever the model's is

_USE_PEFT = phrase("write it for diffusers, with {}", option("adapter_format", "peft"))

_Stems = dict[str, Successors]


class _Layer(NamedTuple):
    """One of kohya's layers, and the update of each of its modules that has one."""

    component: Component
    place: Successors
    updates: Mapping[str, ModuleUpdate]

    @property
    def shares_down(self) -> bool:
        """Whether the updates are the rows of one, as they are if they were fused before."""
        return len({one.layer for one in self.updates.values()}) == 1

    @property
    def rank(self) -> int:
        ranks = [one.rank for one in self.updates.values()]
        return ranks[0] if self.shares_down else sum(ranks)


def as_kohya(
    parts: Mapping[str, Sequence[ModuleUpdate]], components: Sequence[Component], name: str
) -> tuple[Made, float, list[Note]]:
    """Return the tensors for each component's updates, their one alpha, and notes."""
    layers: dict[str, _Layer] = {}
    unread: list[str] = []
    names = {*parts, *(one.name for one in components)}
    has_second = not names.isdisjoint(("text_encoder_2", "transformer"))
    # Of the pipelines around a transformer, only Flux's is known to read kohya's keys at all.
    is_read = all(
        is_flux(one.shapes, one.config) for one in components if one.name == "transformer"
    )
    for part, updates in parts.items():
        if any(one.tensors.keys() - {"down", "up"} for one in updates):
            raise unsupported(name, "a DoRA or has biases, which kohya's LoRA lacks", _USE_PEFT)
        component, by_module = updates[0].component, {one.module: one for one in updates}
        stems, misread = _stems(_prefix(part, component, has_second, name), component, by_module)
        unread += misread if is_read else stems
        for stem, place in stems.items():
            own = {module: by_module[module] for module in place.modules if module in by_module}
            layers[stem] = _Layer(component, place, own)
    if sum(len(one.updates) for one in layers.values()) < sum(map(len, parts.values())):
        raise unsupported(
            name, "a LoRA of which two layers would get one name of kohya's", _USE_PEFT
        )
    alpha = one_alpha(one.scale * x.rank for x in layers.values() for one in x.updates.values())
    made: Made = {}
    for stem, layer in layers.items():
        down, up = _fused(layer, alpha, stem)
        number = LazyTensor.dense(FLOAT32, (), MemoryStorage(struct.pack("<f", alpha)))
        sources = [one.layer for one in layer.updates.values()]
        made[f"{stem}.lora_down.weight"] = down, "down", sources
        made[f"{stem}.lora_up.weight"] = up, "up", sources
        made[f"{stem}.alpha"] = number, "alpha", sources
    return made, alpha, _unread_notes(unread)


def _prefix(part: str, component: Component, has_second: bool, name: str) -> str:
    prefixes = {
        "unet": "lora_unet",
        "transformer": "lora_unet",
        "text_encoder": "lora_te1" if has_second else "lora_te",
        "text_encoder_2": "lora_te3" if component.is_t5 else "lora_te2",
        "text_encoder_3": "lora_te3",
    }
    if part not in prefixes:
        raise unsupported(name, f"a LoRA on {part}, for which kohya has no name", _USE_PEFT)
    return prefixes[part]


def _stems(
    prefix: str, component: Component, modules: Mapping[str, ModuleUpdate]
) -> tuple[_Stems, list[str]]:
    """Return the usual stems, or others if diffusers reads only those; and the ones it misreads."""

    def spelt(prefix: str, places: Mapping[str, Successors]) -> _Stems:
        return {f"{prefix}_{path.replace('.', '_')}": place for path, place in places.items()}

    plain = {component.published(module): Successors((module,)) for module in modules}
    original = {k: v for k, v in component.originals.items() if modules.keys() & {*v.modules}}
    covered = {module for place in original.values() for module in place.modules}
    original |= {path: place for path, place in plain.items() if place.modules[0] not in covered}
    shapes = component.shapes
    if is_unet(shapes):
        choices = [(spelt(prefix, plain), _READ_IN_A_UNET)]
        is_regular = not isinstance(component.config.get("layers_per_block"), list)
        if is_regular and "add_embedding.linear_1" in shapes:  # only SDXL has Stability's names
            choices.insert(0, (spelt(prefix, original), _READ_IN_STABILITYS))
    elif is_flux(shapes, component.config):
        is_usual = shapes.get("x_embedder", ())[:1] == (_FLUX_WIDTH,)
        choices = [
            (spelt(prefix, original), _READ_IN_BFLS + "(?<!linear1)" * (not is_usual)),
            (spelt("lora_transformer", plain), _READ_IN_FLUX),
        ]
    else:
        # diffusers knows the spelling of CLIP's attention only by an `out_proj` among its layers.
        attention = {leaf(module) for module in modules if ".self_attn." in module}
        is_read = component.is_clip and (not attention or "out_proj" in attention)
        choices = [(spelt(prefix, original), _READ_IN_CLIP if is_read else _NONE)]
    judged = [(own, [s for s in own if not re.fullmatch(read, s)]) for own, read in choices]
    return next((one for one in judged if not one[1]), judged[0])


def _unread_notes(stems: Sequence[str]) -> list[Note]:
    message = f"kohya has the names {listed(stems, 2)}, but diffusers would not load them rightly"
    return [Note("adapter-setting", message, _USE_PEFT)] * bool(stems)


def _fused(layer: _Layer, alpha: float, stem: str) -> tuple[LazyTensor, LazyTensor]:
    """Return a layer's `down` and `up`. Separate updates lie along the diagonal of `up`."""
    updates, rank = layer.updates, layer.rank
    ups = {
        m: times(one.tensors["up"], one.scale * rank / alpha, stem) for m, one in updates.items()
    }
    downs = [one.tensors["down"] for one in updates.values()][: 1 if layer.shares_down else None]
    rows, before, dtype = [], 0, next(iter(ups.values())).dtype
    for module in layer.place.modules:
        size, own = layer.component.shapes[module][0], ups[module].shape[1] if module in ups else 0
        left, right = (zeros(dtype, (size, columns)) for columns in (before, rank - before - own))
        row = [one for one in (left, ups.get(module), right) if one and one.numel]
        rows.append(_joined(row, 1, stem))
        before += 0 if layer.shares_down else own
    up = _joined(rows, 0, stem)
    return _joined(downs, 0, stem), swapped(up) if layer.place.is_swapped else up


def _joined(parts: Sequence[LazyTensor], dim: int, key: str) -> LazyTensor:
    """As `torch.cat`, in a dtype that holds every part."""
    if len({part.dtype for part in parts}) > 1:
        widest = max([FLOAT32, *(part.dtype for part in parts)], key=lambda one: one.itemsize)
        parts = [cast(part, widest, key) for part in parts]
    return joined(parts, dim) if parts[1:] else parts[0]
