"""Copying checked weights into a model, after refusing what stock torch would let pass."""

import contextlib
import importlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.keys import folded, is_extra_state
from ckpttool._base.notes import Note
from ckpttool._base.text import listed
from ckpttool._tensor.computed import cast
from ckpttool._tensor.dtypes import BY_NAME
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._torch.materializing import state_dict_of
from ckpttool._torch.recording import bare_name
from ckpttool._torch.usercode import specs
from ckpttool._weights.lora.keys import sort_keys, wrapped_module
from ckpttool._weights.lora.settings import Settings, Stated
from ckpttool._weights.state_dict import StateDict

# Checking that a peft model scales an adapter as its training did, which no tensor shows.


def scale_notes(model: nn.Module, adapter: StateDict) -> list[Note]:
    """Refuse an adapter whose config has another scale than the model's LoRA layers."""
    origin = adapter.origin
    if not origin or not (config := origin.adapter_settings(must_be_sound=False)):
        return []
    found, modules, odd = sort_keys(adapter.entries), dict(model.named_modules()), {}
    try:
        settings = Settings(config, Stated(), origin.name, found.layers)
    except CheckpointError:  # a variant, whose scale follows rules of its own
        return []
    for module, layer in found.layers.items():
        key = layer.get("down") or layer.get("embedding down") or ""
        live = modules.get(key.partition(".lora_")[0])
        scales = getattr(live, "scaling", None)
        if isinstance(scales, dict) and (rank := adapter.entries[key].shape[0]):
            if name := getattr(live, "parameter_name", None):  # `target_parameters`
                rank = max(rank // getattr(live, "num_experts", 1), 1)
                wanted = settings.stated_parameter_scale(f"{wrapped_module(module)}.{name}", rank)
            else:
                wanted = settings.stated_scale(module, rank)
            own = next((scales[name] for name in found.names if name in scales), wanted)
            if not math.isclose(own, wanted):
                odd[module] = own, wanted
    if not odd:
        return []
    ours, theirs = next(iter(odd.values()))
    message = (
        f"the model scales the LoRA by {ours:g}, and the config of {origin.name} by "
        f"{theirs:g}, in {listed(folded(odd), 2)}"
    )
    return [Note("adapter-setting", message, "build the model with that lora_alpha and use_rslora")]


def check_model(model: Any, *, may_be_meta: bool = False) -> None:
    if not isinstance(model, nn.Module):
        hint = "the model comes first: load_into(model, path)"
        raise bad_argument(f"the model is a {type(model).__name__}, not an nn.Module", hint)
    tensors = (*model.named_parameters(), *model.named_buffers())
    if not may_be_meta and (hollow := [key for key, tensor in tensors if tensor.is_meta]):
        raise CheckpointError(
            f"the model is on the meta device, where loading does nothing: {listed(hollow, 3)}",
            code="meta-model",
            hint='load_into(model, source, device="cpu") fills such a model; '
            "anything else needs one that was built with memory",
        )


def copy_into(model: nn.Module, weights: StateDict) -> tuple[Sequence[str], Sequence[str]]:
    """Read and check everything, then load it. Returns torch's missing and unexpected keys."""
    entries = dict(weights.entries)
    for key, own in model.state_dict(keep_vars=True).items():
        value = entries.get(key)
        is_computed = isinstance(value, LazyTensor) and value.storage.is_rounded
        if is_computed and isinstance(own, torch.Tensor) and not is_extra_state(key):
            entries[key] = cast_like(own, entries[key], key)  # so that it is rounded only once
    return load_state(model, state_dict_of(weights.but(entries=entries)))


def cast_like(own: torch.Tensor, value: LazyTensor, key: str) -> LazyTensor:
    """The value in the dtype of the model's tensor, if both are floating."""
    dtype = BY_NAME.get(bare_name(own.dtype))
    is_floating = dtype and dtype.kind == value.dtype.kind == "float" and value.numel
    return cast(value, dtype, key) if dtype and is_floating else value


def load_state(model: nn.Module, state: dict[str, Any]) -> tuple[Sequence[str], Sequence[str]]:
    """The same for live tensors. `state` may be changed."""
    for entry in getattr(state, "_metadata", {}).values():
        # `assign=True` leaves this behind, and it would break the model's ties.
        entry.pop("assign_to_params_buffers", None)
    own_state = model.state_dict(keep_vars=True)
    for key, own in own_state.items():
        value = state.get(key)
        if not isinstance(own, torch.Tensor) or not isinstance(value, torch.Tensor):
            continue
        if value.dtype != own.dtype and not is_extra_state(key):
            refuse_overflow(key, value, own.dtype)
        if hasattr(own, "placements") and not hasattr(value, "placements"):
            state[key] = distributed_like(own, value)
    # A model that was built in inference mode takes updates only in it.
    is_frozen = any(
        t.is_inference() for t in own_state.values() if type(t) in (torch.Tensor, nn.Parameter)
    )
    try:
        with torch.inference_mode() if is_frozen else contextlib.nullcontext():
            result = model.load_state_dict(state, strict=False)
    except Exception as error:
        raise partly_loaded(specs.describe(error)) from error
    return getattr(result, "missing_keys", ()), getattr(result, "unexpected_keys", ())


def partly_loaded(cause: str) -> CheckpointError:
    return CheckpointError(
        f"the model's own loading code failed, and the model is partly loaded: {cause}",
        code="partly-loaded",
        hint="build the model again before using it",
    )


def refuse_overflow(key: str, value: torch.Tensor, dtype: torch.dtype) -> None:
    """Raise if `dtype` cannot hold the tensor's values. `copy_` would spoil them in silence."""
    if not value.numel() or value.is_quantized or value.layout != torch.strided:
        return
    if value.is_complex():
        if not dtype.is_complex and value.imag.any():
            raise _overflow(key, "complex numbers", dtype)
        value = torch.view_as_real(value)
    if dtype == torch.bool:
        return
    is_float = dtype.is_floating_point or dtype.is_complex
    if value.dtype.itemsize == 1 or value.dtype in (torch.uint16, torch.uint32, torch.uint64):
        value = value.float() if value.dtype.itemsize < 4 else value.double()  # these lack aminmax
    extremes = [extreme.item() for extreme in torch.aminmax(value)]
    if is_float and not all(map(math.isfinite, extremes)):
        keeps_infinity = "fn" not in str(dtype)  # float8_e4m3fn and its kin are "finite"
        finite = value.nan_to_num(0, *((0, 0) if keeps_infinity else (math.inf, -math.inf)))
        extremes = [extreme.item() for extreme in torch.aminmax(finite)]
    for extreme in extremes:
        if is_float:
            info = torch.finfo(dtype)
            half_a_step = info.eps * 2.0 ** (math.frexp(info.max)[1] - 2)  # still rounds to max
            fits = abs(extreme) - info.max < half_a_step
        else:
            fits = torch.iinfo(dtype).min <= extreme <= torch.iinfo(dtype).max
        if not fits:
            raise _overflow(key, f"{extreme:.6g}", dtype)
    # An averaged counter may lose its fraction. Weights would become 0, and an index of 2.9999 a 2.
    if not is_float and value.is_floating_point() and value.numel() > 1 and value.frac().any():
        raise _overflow(key, "fractions", dtype, "be cut off in")


def _overflow(key: str, what: str, dtype: torch.dtype, fate: str = "overflow") -> CheckpointError:
    return CheckpointError(
        f"{key} holds {what}, which would {fate} the model's {bare_name(dtype)}",
        code="overflow",
        hint="keep that part of the model in a wider dtype",
    )


def distributed_like(own: Any, value: torch.Tensor) -> Any:
    """This rank's part of `value`, for a model that `fully_shard` or tensor parallelism split."""
    # The function has been public under this name since torch 2.5.
    names = ("torch.distributed.tensor", "torch.distributed._tensor")
    home = next(m for m in map(importlib.import_module, names) if hasattr(m, "distribute_tensor"))
    return home.distribute_tensor(value, own.device_mesh, own.placements)
