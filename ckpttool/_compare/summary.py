"""A few numbers that tell one activation from another, whatever the order of its elements."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Summary(NamedTuple):
    numel: int
    low: float
    high: float
    squares: float

    def gap(self, other: "Summary") -> float:
        """Relative, and about as large as the gap between the elements, or smaller."""
        extreme = max(-self.low, self.high, -other.low, other.high)
        length, other_length = math.sqrt(self.squares), math.sqrt(other.squares)
        longer = max(length, other_length)
        if not longer or not extreme:
            return 0.0
        gaps = (
            abs(self.low - other.low) / extreme,
            abs(self.high - other.high) / extreme,
            abs(length - other_length) / longer,
        )
        return max(gaps) if math.isfinite(sum(gaps)) else math.inf


def summary_of(tensor: Tensor) -> Summary:
    # Along its memory, a permuted tensor needs no copy.
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=lambda a: -tensor.stride()[a]))
    flat = tensor.reshape(-1).float()
    low, high = torch.aminmax(flat)
    return Summary(flat.numel(), low.item(), high.item(), flat.dot(flat).item())


def merged(parts: Sequence[Summary]) -> Summary:
    """That of the parts as one tensor, as a fused layer gives q, k and v."""
    numel, low, high, squares = zip(*parts, strict=True)
    return Summary(sum(numel), min(low), max(high), sum(squares))
