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
    total: float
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
            abs(self.total - other.total) / (longer * math.sqrt(self.numel)),
        )
        return max(gaps) if math.isfinite(sum(gaps)) else math.inf


def summary_of(tensor: Tensor) -> Summary:
    # Along its memory, a permuted tensor needs no copy.
    order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])
    flat = tensor.detach().permute(order).reshape(-1).float()
    numbers = torch.stack([*torch.aminmax(flat), flat.sum(), flat.dot(flat)])
    return Summary(len(flat), *numbers.tolist())


def merged(parts: Sequence[Summary]) -> Summary:
    """That of the parts as one tensor, as a fused layer gives q, k and v."""
    numel, low, high, total, squares = zip(*parts, strict=True)
    return Summary(sum(numel), min(low), max(high), sum(total), sum(squares))
