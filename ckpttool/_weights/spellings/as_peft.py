"""Writing updates under peft's keys, with the config that loads them."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ckpttool._base.keys import ancestors
from ckpttool._weights.spellings.components import TEXT_MODEL
from ckpttool._weights.spellings.placing import PEFT_ENDS, Made, ModuleUpdate
from ckpttool._weights.spellings.scales import ROLE_OF_SETTING, times


def as_peft(updates: Sequence[ModuleUpdate], paths: Sequence[str], alpha: float) -> Made:
    """Return the tensors of each update under its path, scaled to suit `alpha`."""
    made: Made = {}
    for one, path in zip(updates, paths, strict=True):
        for role, tensor in one.tensors.items():
            key = f"{path}.{PEFT_ENDS[role]}"
            factor = one.scale * one.rank / alpha if role in ("up", "up bias") else 1
            made[key] = times(tensor, factor, key), role, [one.layer]
    return made


def config_for(updates: Sequence[ModuleUpdate], alpha: float) -> dict[str, Any]:
    """Return the `LoraConfig` for one model's updates. It suits CLIP under either spelling."""
    model, roles = updates[0].component, updates[0].tensors
    ranks = {one.module.removeprefix(TEXT_MODEL * model.is_clip): one.rank for one in updates}
    rank = Counter(ranks.values()).most_common(1)[0][0]
    # To peft a name is also the end of a longer one, as `proj_out` is in Flux's single blocks.
    modules = {module.removeprefix(TEXT_MODEL * model.is_clip) for module in model.shapes}
    ends = {module[len(path) + 1 :] for module in modules for path in ancestors(module) if path}
    are_ends = not ends.isdisjoint(ranks)
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "target_modules": "|".join(map(re.escape, ranks)) if are_ends else list(ranks),
        "rank_pattern": {"^" * (m in ends) + m: own for m, own in ranks.items() if own != rank},
    }
    return config | {field: True for field, role in ROLE_OF_SETTING.items() if role in roles}
