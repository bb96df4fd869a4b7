"""Paddle's files, whose linear layers lie as (in, out). A square one fits torch's, and is wrong."""

import re
from collections.abc import Hashable, Mapping
from typing import Any

from ckpttool._base.hints import either, named, phrase, repairing
from ckpttool._base.keys import folded, join, leaf, parent
from ckpttool._base.notes import Note
from ckpttool._base.text import listed
from ckpttool._conventions import norms
from ckpttool._conventions.names import EMBEDDING
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._weights.plan import Plan
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.keys import Move, Rename
from ckpttool._weights.steps.rebuild import in_place
from ckpttool._weights.transforms.rearrange import Rearrange

_INNER_NAMES = "StructuredToParameterName@@"  # maps `fc.weight` to `linear_4.w_0`
_STATISTICS = {"_mean": norms.MEAN, "_variance": norms.VARIANCE}
_LINEAR = r"(linear|fc)(_\d+)?\.w_\d+$"


def matrices(mapping: Mapping[Any, Any], file_name: str) -> dict[Hashable, bool]:
    """Find the matrices that may be Paddle's linear layers. It is empty for other files.

    Maps each one's view to whether it surely is such a layer.
    """
    tensors = {k: v for k, v in mapping.items() if isinstance(k, str) and isinstance(v, LazyTensor)}
    has_statistics = any(key.endswith("._variance") for key in tensors)
    if not (_INNER_NAMES in mapping or has_statistics or file_name.endswith(".pdparams")):
        return {}
    table = mapping.get(_INNER_NAMES)
    found = {}
    for key, tensor in tensors.items():
        inner = table.get(key) if isinstance(table, Mapping) else None
        inner = inner if isinstance(inner, str) else key  # a static graph has only inner names
        if len(tensor.shape) != 2:
            continue
        bias = tensors.get(join(parent(key), "bias")) if leaf(key) == "weight" else None
        if re.search(_LINEAR, inner) or (bias and bias.shape == tensor.shape[1:]):
            found[tensor.view] = True
        elif leaf(key) == "weight" and not re.search(EMBEDDING, f"{inner} {leaf(parent(key))}"):
            found[tensor.view] = False
    return found


def untransposed(state: StateDict) -> dict[str, bool]:
    """Map the keys that are still in Paddle's layout to whether each surely is a linear layer."""
    views = state.origin.in_out if state.origin else {}
    tensors = ((k, v) for k, v in state.entries.items() if isinstance(v, LazyTensor))
    return {key: views[value.view] for key, value in tensors if value.view in views}


def as_torch_has_it(plan: Plan) -> Plan:
    """Transpose what is surely a linear layer, and give BatchNorm's statistics torch's names."""
    entries = plan.weights.entries
    keys = [key for key, is_sure in untransposed(plan.weights).items() if is_sure]
    moves = {k: join(parent(k), _STATISTICS[leaf(k)]) for k in entries if leaf(k) in _STATISTICS}
    turns = in_place(dict.fromkeys(keys, Rearrange.permuting((1, 0))))
    notes = [Note("mended", f"transposed Paddle's linear layers: {listed(folded(keys))}")]
    return plan.then([*turns, Move(moves, Rename.reasons)]).noting(*notes * bool(keys))


def layout_notes(state: StateDict) -> list[Note]:
    if not (keys := untransposed(state)):
        return []
    message = f"{listed(folded(keys))}: Paddle keeps these as (in, out), and torch as (out, in)"
    hint = phrase("{} transposes them", either(repairing("auto"), named("auto")))
    if unsure := [key for key, is_sure in keys.items() if not is_sure]:
        hint = phrase(
            "nothing shows whether {} is one; transpose each that is with a recipe's `rearrange`",
            listed(folded(unsure), 3),
        )
    return [Note("foreign-layout", message, hint)]
