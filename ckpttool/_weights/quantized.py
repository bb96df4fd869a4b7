"""Finding a quantizer's codes and scales, which mean something only together and as they are."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.keys import ancestors, folded, leaf, parent
from ckpttool._base.text import listed

# What follows a layer's path with bitsandbytes, GPTQ, AWQ, compressed-tensors, HQQ and quanto.
_CODES = r"\.(qweight|SCB|W_q|weight_packed|weight\.(absmax|quant_state\..*|_data))$"


def refuse_quantized(
    entries: Mapping[str, Any], is_spoilt: Callable[[str], bool], how: str
) -> None:
    """Refuse if a part of a quantized layer `is_spoilt`. Its bias is a plain one."""
    layers = {key[: match.start()] for key in entries if (match := re.search(_CODES, key))}
    layers.update(
        parent(key)
        for key in entries
        if "scale" in leaf(key) and _are_codes(entries.get(f"{parent(key)}.weight"))
    )
    keys = [key for key in entries if not layers.isdisjoint(ancestors(key))] if layers else []
    stems = (key.removesuffix("_blocks") for key in entries if key.endswith("_blocks"))  # MXFP4's
    keys += (
        f"{s}_{end}" for s in stems if f"{s}_scales" in entries for end in ("blocks", "scales")
    )
    if spoilt := [key for key in keys if leaf(key) != "bias" and is_spoilt(key)]:
        raise CheckpointError(
            f"{listed(folded(spoilt), 2)}: a quantizer's codes or scales, which {how} would spoil",
            code="quantized",
            hint="start from the weights as they were before quantizing, or dequantize these with "
            "their own library",
        )


def _are_codes(value: Any) -> bool:
    return getattr(getattr(value, "dtype", None), "name", None) in ("int8", "uint8")
