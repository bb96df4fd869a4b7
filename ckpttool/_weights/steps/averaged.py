"""The step that takes the weighted mean of several state dicts."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ckpttool._base.keys import is_extra_state
from ckpttool._tensor.computed import elementwise, keeping_ties
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Applied, Step, replacing
from ckpttool._weights.transforms import spectral


@dataclass(frozen=True, eq=False)
class Average(Step):
    """Take the weighted mean with later state dicts. What is not floating comes from the last."""

    name = "average"
    mends = False

    others: Sequence[StateDict]
    shares: Sequence[float]  # this state's, then the others'; none is 0
    masks: Collection[str]  # keys that come from the last too
    spectral_norms: Sequence[Sequence[str]]  # the keys of a weight, and of vectors to find for it
    on_not_finite: Callable[[str], object]  # hears of such a key as its mean is read, and may raise

    def apply(self, state: StateDict) -> Applied:
        states = [state, *self.others]
        inputs = {
            key: [one.entries[key] for one in states]
            for key, value in state.entries.items()
            if isinstance(value, LazyTensor)
            and value.dtype.kind in ("float", "complex")
            and not is_extra_state(key)
            and key not in self.masks
        }
        means = keeping_ties(
            inputs, lambda key, ts: elementwise(ts, partial(self._mean, key), ts[0].dtype, key)
        )
        rest = state.but(
            entries={key: states[-1].entries[key] for key in state.entries},
            metadata=next((one.metadata for one in reversed(states) if one.metadata), None),
        )
        return replacing(self, rest, means | self._vectors(means))

    def saved(self) -> dict[str, Any]:
        return {"shares": [share / sum(self.shares) for share in self.shares]}

    def _vectors(self, means: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        found: dict[str, LazyTensor] = {}
        for side in (0, 1):
            parts = {keys[1 + side]: [means[key] for key in keys] for keys in self.spectral_norms}
            found |= keeping_ties(parts, partial(_vector, side))
        return found

    def _mean(self, key: str, blocks: Iterator[Any]) -> Any:
        """Summed in float64, with one input's block in memory at a time."""
        import numpy as np

        total: Any = None
        with np.errstate(all="ignore"):
            for share, block in zip(self.shares, blocks, strict=True):
                parts = block.view(block.real.dtype)  # a complex number's halves average separately
                term = parts if share == 1 else np.multiply(parts, share, dtype=np.float64)
                if total is None:
                    total = term.astype(np.float64)
                else:
                    total += term
            total /= sum(self.shares)
        if not np.isfinite(total).all():
            self.on_not_finite(key)
        return total.view(np.complex128) if block.dtype.kind == "c" else total


def _vector(side: int, key: str, parts: Sequence[LazyTensor]) -> LazyTensor:
    return spectral.vectors(parts, key)[side]
