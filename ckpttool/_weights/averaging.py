"""The checks around an average that need to read values."""

from collections.abc import Mapping, Sequence
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.keys import folded, is_extra_state, leaf
from ckpttool._base.notes import Note
from ckpttool._base.options import phrase
from ckpttool._base.text import listed
from ckpttool._tensor.computed import Computed
from ckpttool._tensor.equality import same_value
from ckpttool._tensor.lazy import Composite, LazyTensor
from ckpttool._tensor.storage import spans
from ckpttool._tensor.tree import describe, walk
from ckpttool._tensor.views import in_storage_order, packed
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
