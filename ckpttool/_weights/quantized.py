"""Finding quantized and float8 weights, which are right only together with their scales."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import phrase
from ckpttool._base.keys import ancestors, folded, join, leaf, parent
from ckpttool._base.text import listed
from ckpttool._tensor.lazy import LazyTensor

HOW_TO_APPLY_SCALES = phrase("{fold} applies the scales first")


def scale_keys(entries: Mapping[str, Any]) -> dict[str, str]:
    """Map each scaled float8 weight to its scale: `fc.weight` to `fc.weight_scale_inv`."""
    found = {}
    for key, value in entries.items():
        if type(value) is LazyTensor and value.dtype.is_float8:
            names = [f"{key}_scale_inv", f"{key}_scale"]
            if key.endswith("weight"):  # as ComfyUI, and DeepSeek's own code, name them
                names += (join(parent(key), name) for name in ("scale_weight", "scale"))
            scale = next((name for name in names if name in entries), None)
            # In the weight's own dtype it is some other parameter, cast with the rest.
            if scale and getattr(entries[scale], "dtype", None) is not value.dtype:
                found[key] = scale
    return found


def refuse_without_scales(
    stored: Mapping[str, Any], final: Mapping[str, Any], is_spoilt: Callable[[str], bool], how: str
) -> None:
    """Refuse if a scaled weight or its scale is among the final keys that `is_spoilt` names.

    They are known by the `stored` tensors, since the scales may have been excluded since.
    """
    scaled = {id(stored[key]) for pair in scale_keys(stored).items() for key in pair}
    if scaled and (keys := [k for k, v in final.items() if id(v) in scaled and is_spoilt(k)]):
        raise CheckpointError(
            f"{listed(folded(keys), 2)}: float8 with scales, which {how} would ignore",
            code="scaled-fp8",
            hint=HOW_TO_APPLY_SCALES,
        )


# What follows a layer's path with bitsandbytes, GPTQ, AWQ, compressed-tensors, HQQ and quanto.
_CODES = r"\.(qweight|SCB|W_q|weight_packed|weight\.(absmax|quant_state\..*|_data))$"


def may_be_quantized(entries: Mapping[str, Any]) -> bool:
    """Whether any value has a dtype that codes have. This spares most files the real search."""
    kinds = {getattr(value, "dtype", None) for value in entries.values()}
    return any(one is None or one.itemsize == 1 or "int32" in one.name for one in kinds)


def parts_of_quantized(entries: Mapping[str, Any]) -> list[str]:
    """The keys of the quantized layers, but for their plain biases."""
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
    return [key for key in keys if leaf(key) != "bias"]


def refuse_quantized(
    entries: Mapping[str, Any], is_spoilt: Callable[[str], bool], how: str
) -> None:
    """Refuse if `is_spoilt` names codes or scales, which mean something only unchanged."""
    if spoilt := list(filter(is_spoilt, parts_of_quantized(entries))):
        raise CheckpointError(
            f"{listed(folded(spoilt), 2)}: a quantizer's codes or scales, which {how} would spoil",
            code="quantized",
            hint=phrase("{dequantize} computes plain weights from them first"),
        )


def _are_codes(value: Any) -> bool:
    return getattr(getattr(value, "dtype", None), "name", None) in ("int8", "uint8")
