"""Entries that are no weights: constants, counters, and second names of a tied tensor."""

from collections.abc import Mapping, Sequence
from typing import Any

from ckpttool._base.keys import folded, join, leaf, parent
from ckpttool._base.text import counted, listed
from ckpttool._conventions.layouts import CONSTANTS, MASKS
from ckpttool._conventions.names import AVERAGED_COUNTER
from ckpttool._conventions.norms import COUNTER, MEAN
from ckpttool._diff.evidence import Evidence
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.storage import BLOCK, spans
from ckpttool._tensor.views import packed
from ckpttool._weights.leftovers import profiler_keys
from ckpttool._weights.state_dict import tied_groups

_ENDS = (*CONSTANTS, *MASKS)


def among(keys: Sequence[str], entries: Mapping[str, Any]) -> list[str]:
    """Return the keys whose values a model computes for itself. Only a causal mask counts."""
    return [
        key
        for key in keys
        if key.endswith(_ENDS)
        and (_is_causal(entries[key]) if leaf(key) in MASKS else _is_computed(key, entries[key]))
    ]


def _is_computed(key: str, value: Any) -> bool:
    """Whether it is a known constant. Rotary frequencies are one only if they fall from 1.

    Some models train those frequencies.
    """
    if leaf(key) != "inv_freq" or not isinstance(value, LazyTensor) or not 2 < value.numel < BLOCK:
        return leaf(key) in CONSTANTS
    from ckpttool._tensor.blocks import numbers

    found = numbers.values(packed(value).read(0, value.nbytes), value.dtype).real
    return bool(found[0] == 1 and (found[1:] <= found[:-1]).all() and found[-1] >= 0)


def _is_causal(value: Any) -> bool:
    shape: Sequence[int] = getattr(value, "shape", None) or ()
    if len(shape) < 2 or not shape[-1] == shape[-2] > 1 or any(size != 1 for size in shape[:-2]):
        return False
    if not isinstance(value, LazyTensor):
        return len(shape) == 4  # a model without values, which has it as GPT-2 does
    data, size, width = packed(value), shape[-1], value.dtype.itemsize
    first = bytes(data.read(0, 2 * width))
    seen, hidden, row = first[:width], first[width:], size * width
    if seen == hidden:
        return False
    for start, length in spans(data.nbytes, row * max(1, BLOCK // row)):
        rows = range(start // row, (start + length) // row)
        if bytes(data.read(start, length)) != b"".join(
            seen * (at + 1) + hidden * (size - at - 1) for at in rows
        ):
            return False
    return True


def explain_constants(evidence: Evidence) -> None:
    keys = among([*evidence.keys("unexpected"), *evidence.keys("shape")], evidence.a)
    if keys := keys + among(evidence.keys("missing"), evidence.b):
        message = (
            f"{listed(folded(evidence.stored(keys)), 12)}: a constant that the model computes for "
            "itself, so leaving it out is harmless"
        )
        evidence.exclude("constant", message, keys)


def explain_profiler(evidence: Evidence) -> None:
    if keys := profiler_keys([*evidence.keys("unexpected"), *evidence.keys("missing")]):
        counters = counted(len(keys), "total_ops or total_params buffer")
        message = f"{counters} left by a profiler (thop), so leaving them out is harmless"
        evidence.exclude("profiler", message, keys)


def explain_counters(evidence: Evidence) -> None:
    keys = [
        key
        for key in (*evidence.keys("missing"), *evidence.keys("unexpected"))
        if leaf(key) == COUNTER and join(parent(key), MEAN) in evidence.a
        and join(parent(key), MEAN) in evidence.b
    ]  # fmt: skip
    if keys:
        layers = counted(len(keys), "layer")
        message = f"only one side has {COUNTER}, in {layers}; inference never reads it"
        evidence.exclude("batchnorm-counter", message, keys)


def explain_averaged_target(evidence: Evidence) -> None:
    """Explain the missing `n_averaged` when plain weights are fitted to an AveragedModel."""
    for key in evidence.keys("missing") if evidence.is_target else ():
        inside = join(parent(key), "module.")
        if leaf(key) == AVERAGED_COUNTER and any(other.startswith(inside) for other in evidence.a):
            evidence.exclude(
                "averaged-counter",
                f"{evidence.b_name} is an AveragedModel, and {evidence.a_name} lacks its {key}",
                [key],
                hint="inference never reads it; at 0, update_parameters overwrites the weights",
            )


def explain_dropped_ties(evidence: Evidence) -> None:
    for group in evidence.b_ties:  # fitting fills these in, once a move has given one its value
        if any(key in evidence.a for key in group):
            evidence.absorb([key for key in group if evidence.is_a(key, "missing")])
    for (kind, has, _), (_, lacks, _) in reversed(evidence.both_ways()):
        if evidence.keys(kind) and not has.keys().isdisjoint(lacks):
            groups = [group for group in tied_groups(has) if any(key in lacks for key in group)]
            if keys := [key for group in groups for key in group if evidence.is_a(key, kind)]:
                message = (
                    f"{listed(folded(keys), 3)}: tied to another key, and left out of one side"
                )
                evidence.exclude("tied-key", message, keys)
