"""The step that takes the weighted mean of several state dicts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ckpttool._base.keys import is_extra_state
from ckpttool._tensor.computed import elementwise, keeping_ties
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Applied, Step, replacing


@dataclass(frozen=True, eq=False)
class Average(Step):
    """Take the weighted mean with later state dicts. What is not floating comes from the last."""

    name = "average"
    mends = False

    others: Sequence[StateDict]
    shares: Sequence[float]  # this state's, then the others'

    def apply(self, state: StateDict) -> Applied:
        states = [state, *self.others]
        # An input whose share is 0 is left out, or its infinities would become NaN.
        counted_states = [one for one, share in zip(states, self.shares, strict=True) if share]
        inputs = {
            key: [one.entries[key] for one in counted_states]
            for key, value in state.entries.items()
            if isinstance(value, LazyTensor)
            and value.dtype.kind in ("float", "complex")
            and not is_extra_state(key)
        }
        mean = partial(_weighted_mean, [share for share in self.shares if share])
        means = keeping_ties(inputs, lambda key, ts: elementwise(ts, mean, ts[0].dtype, key))
        rest = state.but(
            entries={key: states[-1].entries[key] for key in state.entries},
            metadata=next((one.metadata for one in reversed(states) if one.metadata), None),
        )
        return replacing(self, rest, means)

    def saved(self) -> dict[str, Any]:
        return {"shares": [share / sum(self.shares) for share in self.shares]}


def _weighted_mean(shares: Sequence[float], blocks: Iterator[Any]) -> Any:
    """Summed in float64, with one input's block in memory at a time."""
    import numpy as np

    total: Any = None
    with np.errstate(all="ignore"):
        for share, block in zip(shares, blocks, strict=True):
            parts = block.view(block.real.dtype)  # a complex number's halves average separately
            term = parts if share == 1 else np.multiply(parts, share, dtype=np.float64)
            if total is None:
                total = term.astype(np.float64)
            else:
                total += term
        total /= sum(shares)
    return total.view(np.complex128) if block.dtype.kind == "c" else total
