"""The checks around an average that need to read values."""

from collections.abc import Mapping, Sequence
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.keys import folded, is_extra_state, leaf
from ckpttool._base.notes import Note
from ckpttool._base.options import flag, phrase
from ckpttool._base.text import listed, shell_line
from ckpttool._io.folders.beside import ADAPTER_CONFIG
from ckpttool._tensor.computed import Computed
from ckpttool._tensor.equality import same_value
from ckpttool._tensor.lazy import Composite, LazyTensor
from ckpttool._tensor.storage import spans
from ckpttool._tensor.tree import describe, walk
from ckpttool._tensor.views import in_storage_order, packed
from ckpttool._weights.leftovers import HOW_TO_MERGE
from ckpttool._weights.lora.keys import factor_pairs, is_adapter
from ckpttool._weights.scaled_fp8 import HOW_TO_FOLD, scale_keys
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.exclude import how_to_exclude


def refuse_packed_weights(states: Sequence[StateDict]) -> None:
    """Refuse quantized and sparse tensors that differ, since they have no mean."""
    for key, first in states[0].entries.items():
        if is_extra_state(key) or not _holds_weights(first):
            continue
        if not all(same_value(first, state.entries[key]) for state in states[1:]):
            excluding = how_to_exclude([key], states[0].entries)
            raise CheckpointError(
                f"{key} ({describe(first)}) differs between the inputs, and cannot be averaged",
                code="unsupported-value",
                hint=phrase(
                    "average before quantizing or sparsifying, or leave it out with {}", excluding
                ),
            )


def refuse_factors(states: Sequence[StateDict], names: Sequence[str]) -> None:
    """Refuse weights that are products, as the mean of a product is not the product of means."""
    first = states[0].entries

    def differs(key: str) -> bool:
        return not all(same_value(first[key], state.entries[key]) for state in states[1:])

    # If one factor is the same throughout, as in LoRA-FA, the means are exact. Not so with DoRA.
    is_dora = any("lora_magnitude_vector" in key for key in first)
    pairs = [pair for pair in factor_pairs(first) if (any if is_dora else all)(map(differs, pair))]
    if pairs:
        message = f"{listed(names)} hold LoRA factors, whose means do not give the mean model"
        raise CheckpointError(message, code="unmerged-lora", hint=_how_to_merge(states[0], names))
    if keys := [key for key, scale in scale_keys(first).items() if differs(key) or differs(scale)]:
        message = f"{listed(folded(keys), 2)}: float8 with scales, which cannot be averaged apart"
        hint = phrase("{} applies the scales first", HOW_TO_FOLD)
        raise CheckpointError(message, code="scaled-fp8", hint=hint)


def _how_to_merge(state: StateDict, names: Sequence[str]) -> str:
    if not is_adapter(state.entries):
        return HOW_TO_MERGE
    from ckpttool._weights.lora.settings import base_of

    config = state.origin.beside.settings_if_sound(ADAPTER_CONFIG) if state.origin else None
    outputs = [f"merged{number}/" for number in range(1, len(names) + 1)]
    alpha = [] if config else [flag("lora_alpha"), "ALPHA"]
    commands = [
        ["ckpttool", "convert", "BASE", output, flag("lora"), name, *alpha]
        for output, name in zip(outputs, names, strict=True)
    ]
    commands.append(["ckpttool", "average", *outputs, "-o", "average/"])
    line = " && ".join(map(shell_line, commands))
    return f"merge each into its base model, then average: `{line}`{base_of(config)}"


def check_masks(states: Sequence[StateDict]) -> list[Note]:
    """Refuse floating masks that differ, since a mean of 0 and 1 is no mask; warn of the others."""
    first = states[0].entries
    masks = {
        key: [state.entries[key] for state in states]
        for key, value in first.items()
        if isinstance(value, LazyTensor) and "mask" in leaf(key) and value.dtype.kind != "opaque"
    }
    differing = [
        key
        for key, values in masks.items()
        if not all(same_value(values[0], other) for other in values[1:])
        and all(map(_is_zeros_and_ones, values))  # unlike a learnt `mask_token`
    ]
    if not differing:
        return []
    message = f"the inputs were pruned or masked differently, in {listed(folded(differing), 3)}"
    hint = "fold each input's masks in first (torch.nn.utils.prune.remove), and prune the average"
    if any(first[key].dtype.kind in ("float", "complex") for key in differing):
        raise CheckpointError(message, code="masks-differ", hint=hint)
    return [Note("masks-differ", f"{message}; the last input's are taken", hint)]


def _is_zeros_and_ones(tensor: LazyTensor) -> bool:
    from ckpttool._tensor.blocks import numbers

    storage = packed(*in_storage_order(tensor))
    blocks = (numbers.values(storage.read(*span), tensor.dtype) for span in spans(storage.nbytes))
    return all(((block == 0) | (block == 1)).all() for block in blocks)


def spectral_norm_notes(means: Mapping[str, LazyTensor]) -> list[Note]:
    """Its vectors belong to one matrix, as BatchNorm's statistics belong to one set of weights."""
    keys = [k for k in means if k.endswith("._u") or f"{k.removesuffix('_u')}_orig" in means]
    if not (keys := [key for key in keys if key.endswith("_u")]):
        return []
    message = (
        f"spectral norm's vectors were averaged too, and no longer fit: {listed(folded(keys), 2)}"
    )
    hint = "run some batches in training mode, which finds them again, before using the model"
    return [Note("spectral-norm-stale", message, hint)]


def _holds_weights(value: Any) -> bool:
    """Unlike a counter, these would be wrong to take from the last input alone."""
    return any(
        isinstance(item, Composite)
        or (isinstance(item, LazyTensor) and item.dtype.kind == "opaque")
        for item in walk(value)
    )


def not_finite_notes(means: Mapping[str, LazyTensor]) -> list[Note]:
    """Call once the means have been written, since reading them is what finds out."""
    keys = [
        k for k, v in means.items() if isinstance(v.storage, Computed) and not v.storage.is_finite
    ]
    if not keys:
        return []
    message = f"NaN or infinity from an input is in the average of {listed(folded(keys), 3)}"
    return [Note("not-finite", message, "`ckpttool inspect --stats` finds that input")]
