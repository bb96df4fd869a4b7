"""The tensors of a checkpoint that lie beside its weights."""

from collections.abc import Sequence
from typing import Any

from ckpttool._tensor.lazy import AnyTensor, LazyTensor
from ckpttool._tensor.tree import SCALARS, children, name_text
from ckpttool._weights.finding import parts
from ckpttool._weights.finding.candidates import Path, path_text
from ckpttool._weights.plan import TOP
from ckpttool._weights.state_dict import StateDict


def other_tensors(root: Any, steps: Path, sets: Sequence[StateDict]) -> dict[str, LazyTensor]:
    """By slash path, the floating tensors that no set of weights lists: the optimizer's, mostly."""
    found = {}
    seen = {id(v) for one in sets for v in one.entries.values() if isinstance(v, AnyTensor)}
    pending = [(path_text(steps) if steps else "", root, False)]
    while pending:
        path, value, in_optimizer = pending.pop()
        if id(value) in seen or isinstance(value, SCALARS):
            continue
        seen.add(id(value))
        if isinstance(value, LazyTensor):
            # A lone number elsewhere is a score, and the best one so far starts at infinity.
            if value.dtype.kind in ("float", "complex") and (value.shape or in_optimizer):
                found[path or TOP] = value
            continue
        in_optimizer |= parts.training_state(value) == "optimizer state"
        above = path and f"{path[-400:]}/"
        pending += reversed([(above + name_text(k), v, in_optimizer) for k, v in children(value)])
    return found
