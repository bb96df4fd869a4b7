"""Embeddings that multiply their output. Before 0.18, peft left that factor off their update."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ckpttool._base.keys import leaf
from ckpttool._base.notes import Note
from ckpttool._io.folders.config import parts_of, text_part
from ckpttool._weights.lora.settings import Settings

# Since transformers 5, which needs a later peft, these multiply within the embedding too.
_LATELY_SCALED = r".*gemma|minicpm3"


class Share(NamedTuple):
    """How much of a module's update belongs in its weight."""

    factor: float = 1.0
    notes: tuple[Note, ...] = ()


def share_of(
    module: str, roles: Collection[str], config: Mapping[str, Any], adapter: Settings
) -> Share:
    if not ({"embedding down", "tokens"} & {*roles} and adapter.may_be_before(18)):
        return Share()
    kind, width = str(config.get("model_type")), text_part(config).get("hidden_size")
    is_new = not str(config.get("transformers_version") or 4).startswith("4")
    is_gemma_3 = kind.startswith("gemma3") and leaf(module).startswith("embed_tokens")
    is_scaled = leaf(module) in ("embed_tokens", "shared") and (
        any(part.get("scale_embedding") for part in parts_of(config))
        or (is_new and re.match(_LATELY_SCALED, kind))
    )
    if not (is_gemma_3 or is_scaled):
        return Share()
    is_plain = {*roles} == {"embedding down", "embedding up"} and leaf(module) == "embed_tokens"
    if is_gemma_3 and is_plain and adapter.config and type(width) is int and width > 0:
        message = f"the update of {module} is divided by its scale, as peft before 0.18 trained it"
        return Share(width**-0.5, (Note("adapter-setting", message, level="info"),))
    message = (
        f"{module} may scale its output, and a peft before 0.18, which may have trained "
        f"{adapter.name}, left that out"
    )
    hint = "use it unmerged, with the peft and the transformers that trained it"
    return Share(1.0, (Note("adapter-setting", message, hint),))
