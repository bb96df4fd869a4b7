"""Summing the statistics of the batches that reach one BatchNorm layer."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# A layer's batch statistics are summed this many calls at a time, so that most calls launch
# nothing but the BatchNorm kernel itself.
_ROWS = 32


class Sums(NamedTuple):
    """Float64 sums over a layer's calls, by channel. They add across workers, for both methods."""

    calls: Tensor
    lone_calls: Tensor  # those with one value per channel, which has no variance
    elements: Tensor
    means: Tensor
    variances: Tensor  # unbiased
    values: Tensor
    squares: Tensor

    def statistics(self, method: str) -> tuple[Tensor, Tensor]:
        """The mean and the unbiased variance."""
        if method == "torch":
            return self.means / self.calls, self.variances / self.calls
        mean = self.values / self.elements
        return mean, (self.squares - self.values * mean).clamp_min(0) / (self.elements - 1)


class Tally:
    """One layer's sums. Nothing here waits for the device until `packed` is called."""

    def __init__(self, running_mean: Tensor) -> None:
        self.calls = 0
        self._channels = running_mean.numel()
        self._device = running_mean.device
        # NewBuffers in bfloat16 would lose most of their digits before they were summed.
        self._dtype = torch.promote_types(running_mean.dtype, torch.float32)
        self._rows: list[tuple[Tensor, Tensor]] = []  # a call's mean and variance; used again
        self._pending: list[int] = []  # elements per channel, for each row in use
        self._start = 0  # the first channel of those rows; a slimmable layer uses only some
        home = "cpu" if self._device.type == "mps" else self._device  # MPS has no float64
        self._sums = torch.zeros(
            len(Sums._fields), self._channels, dtype=torch.float64, device=home
        )

    def normalize(
        self, input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, start: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Normalize by the batch's own statistics, and count them: (output, mean, variance)."""
        mean, variance = self._next_row(input, start)
        if weight is not None and weight.dtype != self._dtype:
            weight = weight.to(self._dtype)
        if bias is not None and bias.dtype != self._dtype:
            bias = bias.to(self._dtype)
        if self._device.type in ("cpu", "cuda"):
            output = functional.batch_norm(input, mean, variance, weight, bias, True, 1.0, eps)
            return output, mean, variance
        # Elsewhere, as on torch's lazy device, the kernel may leave those two unwritten.
        wide, axes = input.to(self._dtype), [0, *range(2, input.ndim)]
        mean.copy_(wide.mean(axes))
        variance.copy_(wide.var(axes))
        return (
            functional.batch_norm(input, None, None, weight, bias, True, 0.0, eps),
            mean,
            variance,
        )

    def add_lone(self, input: Tensor, start: int) -> None:
        """Count a batch with one value per channel."""
        mean, variance = self._next_row(input, start)
        mean.copy_(input.flatten())
        variance.zero_()

    def packed(self) -> Tensor:
        """The fields of `Sums` as the rows of one matrix, on the CPU."""
        self._fold()
        return self._sums.cpu()

    def _next_row(self, input: Tensor, start: int) -> tuple[Tensor, Tensor]:
        channels = input.shape[1]
        if self._rows and (start, channels) != (self._start, len(self._rows[0][0])):
            self._fold()
            self._rows.clear()
        elif len(self._pending) == _ROWS:
            self._fold()
        if len(self._rows) == len(self._pending):
            first = torch.zeros(channels, dtype=self._dtype, device=self._device)
            self._rows.append((first, torch.zeros_like(first)))
        self._start = start
        self._pending.append(input.numel() // channels)
        self.calls += 1
        return self._rows[len(self._pending) - 1]

    def _fold(self) -> None:
        if not self._pending:
            return
        home, rows = self._sums.device, self._rows[: len(self._pending)]
        means, variances = (torch.stack(side).to(home).double() for side in zip(*rows, strict=True))
        sizes = torch.tensor(self._pending, dtype=torch.float64, device="cpu")
        sizes = sizes.to(home, non_blocking=True).unsqueeze(1).expand_as(means)
        counts = torch.ones_like(sizes), (sizes == 1).double(), sizes
        squares = (sizes - 1) * variances + sizes * means.square()
        sums = torch.stack([*counts, means, variances, sizes * means, squares]).sum(1)
        margins = self._start, self._channels - self._start - means.shape[1]
        self._sums += functional.pad(sums, margins) if any(margins) else sums
        self._pending.clear()
