"""Merging one module's LoRA, after checking that it fits the module's weight."""

from collections.abc import Mapping
from typing import Any

from ckpttool._base.errors import CheckpointError, damaged, unsupported
from ckpttool._base.hints import Words, phrase
from ckpttool._base.keys import join, parent
from ckpttool._base.text import clipped, listed, shape_text
from ckpttool._io.folders.beside import ADAPTER_CONFIG
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.tree import describe
from ckpttool._weights.lora import arithmetic
from ckpttool._weights.lora.keys import weight_key
from ckpttool._weights.lora.orientation import Orientation
from ckpttool._weights.lora.settings import Settings, base_of
from ckpttool._weights.scaled_fp8 import HOW_TO_FOLD


def does_not_fit(adapter: Settings, evidence: str, advice: Words = "") -> CheckpointError:
    hint = phrase("pass the model that it was trained on{}{}", base_of(adapter.config), advice)
    return CheckpointError(f"{adapter.name} does not fit: {evidence}", code="mismatch", hint=hint)


def merged_layer(
    base: Mapping[str, Any],
    module: str,
    parts: Mapping[str, Any],
    adapter: Settings,
    orientation: Orientation,
    own_name: str,
    share: float,
) -> dict[str, LazyTensor]:
    """The module's new tensors, with this `share` of its update.

    `parts` are by role; `own_name` is its path in the adapter.
    """
    key = weight_key(module, base)
    assert key is not None
    weight = _floating(key, base[key])
    parts = {role: _floating(f"the LoRA of {module}", value) for role, value in parts.items()}
    made = {key: weight}
    if {"tokens", "embedding down"} & {*parts} and any(parent(parent(k)) == module for k in base):
        what = f"a LoRA on {clipped(module, 120)}, whose own layers do not act on the update"
        raise unsupported(adapter.name, what, "use it unmerged, with peft")
    if tokens := parts.pop("tokens", None):
        made[key] = weight = _with_tokens(weight, tokens, adapter, own_name, key)
    if not parts:
        return made
    kind = "embedding " * ("embedding down" in parts)
    down, up = parts.pop(f"{kind}down", None), parts.pop(f"{kind}up", None)
    magnitude, bias = parts.pop("magnitude", None), parts.pop("up bias", None)
    is_lacking = adapter.config.get("use_dora") and not magnitude
    is_lacking = is_lacking or (adapter.config.get("lora_bias") and not bias)
    if not (down and up) or parts or is_lacking:
        raise damaged(adapter.name, f"a part of the LoRA of {clipped(module, 120)} is missing")
    shape = (*up.shape[:1], *down.shape[1:])
    is_sound = len(down.shape) > 1 and up.shape[1:2] == down.shape[:1]
    is_sound &= all(size == 1 for size in up.shape[2:]) and len(up.shape) == len(down.shape)
    fits = weight.shape == shape and not kind, weight.shape == shape[::-1] and len(shape) == 2
    if not is_sound or not any(fits) or (magnitude and magnitude.numel != shape[0]):
        factors = listed([shape_text(one.shape) for one in (up, down, magnitude) if one])
        raise does_not_fit(adapter, f"{key} is {shape_text(weight.shape)}, and its LoRA {factors}")
    is_transposed = orientation.is_transposed(module) if all(fits) else fits[1]
    scale = share * adapter.scale(own_name, down.shape[0])
    made[key] = arithmetic.with_update(weight, down, up, scale, is_transposed, key)
    if magnitude:
        made[key] = arithmetic.with_magnitude(made[key], magnitude, is_transposed, key)
    if bias:
        name = join(module, "bias")
        if getattr(base.get(name), "shape", None) != bias.shape:
            raise does_not_fit(adapter, f"its lora_bias needs {name}, of {shape_text(bias.shape)}")
        made[name] = arithmetic.with_bias(_floating(name, base[name]), bias, scale, name)
    return made


def _floating(what: str, value: Any) -> LazyTensor:
    is_dense = isinstance(value, LazyTensor) and value.dtype.kind == "float"
    if is_dense and not value.dtype.is_float8 and value.numel and value.shape:
        return value  # type: ignore[no-any-return]
    hint: Words = "merge into the model as it was before it was quantized, and quantize the result"
    if is_dense and value.dtype.is_float8:
        hint = phrase("{} applies its scales first; or {}", HOW_TO_FOLD, hint)
    message = f"{clipped(what, 120)} is {describe(value)}, and a merge needs plain floating values"
    raise CheckpointError(message, code="unsupported-value", hint=getattr(value, "remedy", hint))


def _with_tokens(
    weight: LazyTensor, new: LazyTensor, adapter: Settings, module: str, key: str
) -> LazyTensor:
    if (rows := adapter.token_rows(module)) is None:
        raise CheckpointError(
            f"{adapter.name} has trainable tokens, but which rows they are is in no tensor",
            code="ambiguous-adapter",
            hint=f"put its {ADAPTER_CONFIG}, with trainable_token_indices, beside it",
        )
    if new.shape != (len(rows), *weight.shape[1:]) or not all(
        0 <= r < weight.shape[0] for r in rows
    ):
        found = f"{key} is {shape_text(weight.shape)}, and its tokens are {shape_text(new.shape)}"
        raise does_not_fit(adapter, f"{found}, for rows up to {max(rows, default=0):,}")
    return arithmetic.with_rows(weight, rows, new, key)
