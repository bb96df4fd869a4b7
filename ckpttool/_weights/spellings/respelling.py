"""Turning a LoRA from one spelling into another, for a given base."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.hints import option, phrase
from ckpttool._base.notes import Note
from ckpttool._base.text import counted
from ckpttool._base.values import bad_value
from ckpttool._io.checkpoint import ADAPTER_HEADER
from ckpttool._io.folders.beside import ADAPTER_CONFIG
from ckpttool._io.folders.companions import Companions
from ckpttool._io.output import Destination
from ckpttool._tensor.storage import MemoryStorage
from ckpttool._weights.lora.keys import has_adapter
from ckpttool._weights.lora.settings import Stated
from ckpttool._weights.plan import Plan
from ckpttool._weights.spellings.as_kohya import as_kohya
from ckpttool._weights.spellings.as_peft import as_peft, config_for
from ckpttool._weights.spellings.components import is_pipeline
from ckpttool._weights.spellings.keys import COMPONENTS, Layers
from ckpttool._weights.spellings.originals import is_unet
from ckpttool._weights.spellings.placing import Made, ModuleUpdate, place
from ckpttool._weights.spellings.scales import one_alpha
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Applied, Edit, Step

# What a header says of the old tensors and their scale. The rest, such as trigger words, is kept.
_STALE = (
    ADAPTER_HEADER, "ss_network_alpha", "ss_network_dim", "ss_network_args", "sshs_model_hash",
    "sshs_legacy_hash", "modelspec.hash_sha256",
)  # fmt: skip


@dataclass(frozen=True, eq=False)
class Respell(Step):
    """`lora_unet_fc.lora_down.weight` becomes `unet.fc.lora_A.weight`, or the other way round."""

    name = "respell"
    reasons = ("renamed",)

    spelling: str
    layers: Layers
    made: Made

    def apply(self, state: StateDict) -> Applied:
        destinations: dict[str, dict[str, None]] = {key: {} for key in state.entries}
        for key, (_, role, sources) in self.made.items():
            for old in filter(None, (self.layers[layer].get(role) for layer in sources)):
                destinations[old][key] = None
        edits = [Edit((old,), tuple(new), self) for old, new in destinations.items()]
        entries = {key: tensor for key, (tensor, _, _) in self.made.items()}
        return Applied(state.but(entries=entries, metadata=None), edits)

    def saved(self) -> dict[str, Any]:
        return {"spelling": self.spelling}


class Respelt(NamedTuple):
    plan: Plan
    header: dict[str, str]
    companions: Companions | None  # for a folder


def check_output(spelling: object, destination: Destination) -> None:
    """Refuse an unknown spelling, or an output in which no library would look for it."""
    if spelling not in ("peft", "kohya"):
        raise bad_value("adapter_format", spelling, "peft or kohya")
    hint = "end the output's name in .safetensors"
    if spelling == "kohya" and destination.is_folder:
        raise bad_argument("a LoRA of kohya's is one file, and the output is a folder", hint)
    if spelling == "peft" and not destination.is_folder and destination.format.keeps_ties:
        raise bad_argument("only a safetensors file has a header for the LoRA's scale", hint)


def respelt(plan: Plan, spelling: str, base: StateDict, stated: Stated, is_folder: bool) -> Respelt:
    """Return the LoRA that is the plan's weights in this spelling, and what goes with it."""
    file = plan.weights.origin
    assert file
    if not has_adapter(plan.weights.entries):
        hint = phrase("name the LoRA first, and its base with {like}")
        raise CheckpointError(f"{file.name} holds no LoRA", code="no-weights", hint=hint)
    placed = place(plan.weights.entries, file, file.name, stated, base)
    strength = 1 if stated.scale is None else stated.scale
    updates = [one._replace(scale=one.scale * strength) for one in placed.updates]
    header = {key: value for key, value in file.header.items() if key not in _STALE}
    alpha = one_alpha(one.scale * one.rank for one in updates)
    companions, notes = None, list[Note]()
    if spelling == "kohya":
        made, alpha, notes = as_kohya(_by_component(updates), placed.components, file.name)
    elif is_folder and not is_pipeline(base):
        paths = [f"base_model.model.{one.component.loaded(one.module)}" for one in updates]
        made = as_peft(updates, paths, alpha)
        config = json.dumps(config_for(updates, alpha), indent=2).encode() + b"\n"
        companions = Companions({ADAPTER_CONFIG: MemoryStorage(config)}, "adapter_model")
    else:
        made, header[ADAPTER_HEADER] = _as_diffusers(_by_component(updates), alpha)
        companions = Companions(stem="pytorch_lora_weights") if is_folder else None
    message = (
        f"spelt the updates of {counted(len(updates), 'layer')} as {spelling} does, "
        f"with alpha {alpha:g} for all"
    )
    plan = plan.withdrawing("adapter").then([Respell(spelling, placed.keys, made)])
    return Respelt(plan.noting(Note("respelt", message), *placed.notes, *notes), header, companions)


def _as_diffusers(parts: Mapping[str, Sequence[ModuleUpdate]], alpha: float) -> tuple[Made, str]:
    """Return the tensors of diffusers' file, and the text for its header."""
    made: Made = {}
    fields: dict[str, Any] = {}
    for name, own in parts.items():
        made |= as_peft(own, [f"{name}.{x.component.published(x.module)}" for x in own], alpha)
        fields |= {f"{name}.{field}": value for field, value in config_for(own, alpha).items()}
    return made, json.dumps(fields)


def _by_component(updates: Sequence[ModuleUpdate]) -> dict[str, list[ModuleUpdate]]:
    parts: dict[str, list[ModuleUpdate]] = {}
    for one in updates:
        parts.setdefault(_component_name(one), []).append(one)
    return parts


def _component_name(update: ModuleUpdate) -> str:
    """Return what a pipeline calls the update's model. Of a lone one, the LoRA may say that."""
    model, prefix = update.component, update.layer.prefix
    if model.is_known:
        return model.name
    names = COMPONENTS.get(prefix, (prefix or model.name,))
    if names[0] and not names[1:]:
        return names[0]
    if is_unet(model.shapes):
        return "unet"
    if names[1:] or "Transformer" in str(model.config.get("_class_name")):
        return "transformer"
    hint = phrase("give the whole pipeline, as in {}", option("like", "PIPELINE"))
    message = "the keys need the name of a component, and nothing says which one that model is"
    raise CheckpointError(message, code="ambiguous-adapter", hint=hint)
