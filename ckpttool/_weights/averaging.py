"""Planning an average, with the checks around it that need to read values."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import Words, command, either, joined_by, phrase
from ckpttool._base.keys import folded, is_extra_state, leaf
from ckpttool._base.notes import Note
from ckpttool._base.options import Option
from ckpttool._base.text import listed
from ckpttool._tensor.lazy import Composite, LazyTensor
from ckpttool._tensor.storage import spans
from ckpttool._tensor.tree import describe, same_value, walk
from ckpttool._tensor.views import in_storage_order, packed
from ckpttool._weights.doubts import (
    merging_command,
    spectral_norms,
    vectors_found,
    with_averaged_vectors,
)
from ckpttool._weights.leftovers import HOW_TO_MERGE
from ckpttool._weights.lora.keys import factor_pairs, is_adapter
from ckpttool._weights.plan import TOP, Plan
from ckpttool._weights.quantized import HOW_TO_APPLY_SCALES, refuse_quantized, scale_keys
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Unsuited
from ckpttool._weights.steps.keys import how_to_exclude
from ckpttool._weights.steps.values import Average
from ckpttool._weights.transforms.folds import possible_dims

_INDICES = r"(?i)mask|idx|ind(ex|ices)|perm|zero_?point"
_VECTOR = r"\bparametrizations\..*\._u$"  # spectral norm's
_SAMPLED = 16  # matrices that are compared to tell a common start


def mean_of(
    states: Sequence[StateDict],
    names: Sequence[str],
    shares: Sequence[float],
    on_not_finite: Callable[[str], object],
) -> Plan:
    """Return the plan that averages the states, or raise if they have no mean."""
    _refuse_factors(states, names)
    _refuse_packed_weights(states)
    masks, vectors = _differing_masks(states), _vectors_to_find(states)
    step = Average(states[1:], shares, set(masks), list(vectors.values()), on_not_finite)
    notes = _mask_notes(masks) + ([vectors_found(vectors)] if vectors else [])
    return Plan.of(states[0], TOP).then([step]).noting(*notes)


def _differs(states: Sequence[StateDict], key: str) -> bool:
    return not all(same_value(states[0].entries[key], one.entries[key]) for one in states[1:])


def _refuse_packed_weights(states: Sequence[StateDict]) -> None:
    """Refuse quantized and sparse tensors that differ, since they have no mean."""
    refuse_quantized(states[0].entries, partial(_differs, states), "a mean")
    for key, first in states[0].entries.items():
        if not is_extra_state(key) and _holds_weights(key, first) and _differs(states, key):
            excluding = how_to_exclude([key], states[0].entries)
            raise CheckpointError(
                f"{key} ({describe(first)}) differs between the inputs, and cannot be averaged",
                code="unsupported-value",
                hint=phrase(
                    "average before quantizing or sparsifying, or leave it out with {}", excluding
                ),
            )


def _holds_weights(key: str, value: Any) -> bool:
    """Whether it holds weights that have no mean, and so cannot be copied as a counter is."""
    if _is_integer(value) and re.search(r"(weight|weight_packed|bias)$", key):
        return True
    return any(
        isinstance(item, Composite)
        or (isinstance(item, LazyTensor) and item.dtype.kind == "opaque")
        for item in walk(value)
    )


def _is_integer(value: Any) -> bool:
    return isinstance(value, LazyTensor) and value.dtype.kind in ("int", "bool")


def _refuse_factors(states: Sequence[StateDict], names: Sequence[str]) -> None:
    """Refuse weights that are products, as the mean of a product is not the product of means."""
    first, differs = states[0].entries, partial(_differs, states)
    # If one factor is the same throughout, as in LoRA-FA, the means are exact. Not so with DoRA.
    is_dora = any("lora_magnitude_vector" in key for key in first)
    pairs = [pair for pair in factor_pairs(first) if (any if is_dora else all)(map(differs, pair))]
    if pairs:
        message = f"{listed(names)} hold LoRA factors, whose means do not give the mean model"
        raise CheckpointError(message, code="unmerged-lora", hint=_how_to_merge(states[0], names))
    if keys := [key for key, scale in scale_keys(first).items() if differs(key) or differs(scale)]:
        message = f"{listed(folded(keys), 2)}: float8 with scales, which cannot be averaged apart"
        raise CheckpointError(message, code="scaled-fp8", hint=HOW_TO_APPLY_SCALES)


def _how_to_merge(state: StateDict, names: Sequence[str]) -> Words:
    if not is_adapter(state.entries):
        return HOW_TO_MERGE
    from ckpttool._weights.lora.settings import base_of

    config = state.origin.adapter_settings(must_be_sound=False) if state.origin else None
    outputs = [f"merged{number}/" for number in range(1, len(names) + 1)]
    pairs = zip(names, outputs, strict=True)
    commands = [merging_command(*pair, state) for pair in pairs]
    commands.append(command("average", *outputs, options=[Option("output", ("average/",))]))
    line = joined_by(either("; ", " && "), commands)
    return phrase("merge each into its base model, then average: `{}`{}", line, base_of(config))


def _differing_masks(states: Sequence[StateDict]) -> list[str]:
    """Return the masks and tables of integers that differ between the inputs, but no counters."""

    def is_mask(key: str, value: LazyTensor) -> bool:
        if _is_integer(value):
            is_table = len(value.shape) > 1 or re.search(_INDICES, leaf(key))
            return bool(is_table and value.numel > 1 and _differs(states, key))
        return (
            "mask" in leaf(key)
            and value.dtype.kind != "opaque"
            and _differs(states, key)
            and all(_is_zeros_and_ones(one.entries[key]) for one in states)  # no `mask_token`
        )

    plain = ((k, v) for k, v in states[0].entries.items() if isinstance(v, LazyTensor))
    return [key for key, value in plain if not is_extra_state(key) and is_mask(key, value)]


def _mask_notes(keys: Sequence[str]) -> list[Note]:
    if not keys:
        return []
    message = (
        f"the inputs differ in masks or indices, which have no mean: {listed(folded(keys), 3)}; "
        "the last input's may not suit the average"
    )
    hint = phrase("{fold} applies each input's pruning first")
    return [Note("masks-differ", message, hint)]


def _is_zeros_and_ones(tensor: LazyTensor) -> bool:
    from ckpttool._tensor.blocks import numbers

    storage = packed(*in_storage_order(tensor))
    blocks = (numbers.values(storage.read(*span), tensor.dtype) for span in spans(storage.nbytes))
    return all(((block == 0) | (block == 1)).all() for block in blocks)


def _vectors_to_find(states: Sequence[StateDict]) -> dict[str, tuple[str, ...]]:
    """Return the spectral norms whose vectors must be computed again for the mean.

    Raises for one whose weight is not stored as the layer uses it.
    """
    first = states[0].entries
    known = {plain: keys for plain, keys in spectral_norms(first).items() if _is_sound(first, keys)}
    handled = {keys[1] for keys in known.values()}
    for key in (key for key in first if key.endswith("_u") and key not in handled):
        stem = key.removesuffix("_u")
        is_vector = re.search(_VECTOR, key) or {f"{stem}_orig", f"{stem}_orig_orig"} & first.keys()
        if is_vector and _differs(states, key):
            raise CheckpointError(
                f"{key} is spectral norm's, and cannot be found again for the average, since the "
                "layer's weight is not stored as it is used",
                code="unsupported-value",
                hint=phrase("remove its other reparametrization first, as {fold} does pruning"),
            )
    stale = set(with_averaged_vectors(first))
    return {
        plain: keys
        for plain, keys in known.items()
        if plain in stale or any(_differs(states, key) for key in keys)
    }


def _is_sound(entries: Mapping[str, Any], keys: Sequence[str]) -> bool:
    parts = [entries[key] for key in keys]
    try:
        return all(isinstance(one, LazyTensor) for one in parts) and bool(possible_dims(parts))
    except Unsuited:
        return False


def not_finite_notes(states: Sequence[StateDict], names: Sequence[str], key: str) -> list[Note]:
    """Name the inputs with NaN or infinity in this key. An infinity that all share is fine."""
    import numpy as np

    from ckpttool._tensor.blocks import numbers

    tensors = [state.entries[key] for state in states]
    storages, spoiling = [packed(tensor) for tensor in tensors], set()
    for span in spans(storages[0].nbytes):
        blocks = [numbers.values(storage.read(*span), tensors[0].dtype) for storage in storages]
        shared = np.all([block == blocks[0] for block in blocks], axis=0)  # never true of NaN
        spoiling |= {at for at, own in enumerate(blocks) if not (np.isfinite(own) | shared).all()}
    for storage in storages:
        storage.verify()  # a flipped bit is damage
    if not spoiling:
        return []
    message = f"{key} holds NaN or infinity in {listed([names[at] for at in sorted(spoiling)])}"
    return [Note("not-finite", f"{message}, which spoils the average", "leave that input out")]


def unrelated_notes(states: Sequence[StateDict], names: Sequence[str]) -> list[Note]:
    """Warn of inputs whose weights do not correlate with those of the inputs before.

    Weights from one start stay correlated. Others order their units differently, so their mean is
    poor.
    """
    keys = [
        key
        for key, value in states[0].entries.items()
        if isinstance(value, LazyTensor) and value.dtype.kind == "float"
        and len(value.shape) > 1 and value.numel >= 64
    ]  # fmt: skip
    if not keys:
        return []
    from ckpttool._tensor.blocks.numbers import first_values

    keys = keys[:: -(-len(keys) // _SAMPLED)]
    samples = [[first_values(state.entries[key]) for key in keys] for state in states]
    strangers = [
        names[at]
        for at in range(1, len(states))
        if not any(_are_related(samples[at], other) for other in reversed(samples[:at]))
    ]
    if not strangers:
        return []
    message = (
        f"the weights of {listed(strangers, 3)} are unrelated to those of the inputs before, "
        "and a mean of models with no common start is usually no better than chance"
    )
    hint = "average the files of one run, or of runs that began from the same weights"
    return [Note("unrelated-inputs", message, hint)]


def _are_related(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    """Whether at least half of the sampled values correlate by more than chance gives."""
    import numpy as np

    votes = 0
    with np.errstate(all="ignore"):
        for a, b in zip(ours, theirs, strict=True):
            if np.isfinite(correlation := np.corrcoef(a, b)[0, 1]):
                votes += a.size if correlation > max(0.1, 3 / a.size**0.5) else -a.size
    return votes >= 0
