"""Collecting the statistics of what reaches each BatchNorm layer, without touching the layer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# A layer's batch statistics are summed this many calls at a time, so that most calls launch
# nothing but the BatchNorm kernel itself.
_ROWS = 32


class Sums(NamedTuple):
    """Float64 sums over a layer's calls. They add across workers, and serve both methods."""

    calls: Tensor
    lone_calls: Tensor  # those with one value per channel, which has no variance
    elements: Tensor  # per channel
    means: Tensor
    variances: Tensor  # unbiased
    values: Tensor
    squares: Tensor

    @classmethod
    def unpacked(cls, flat: Tensor) -> "Sums":
        return cls(*flat[:3], *flat[3:].view(4, -1))

    def statistics(self, method: str) -> tuple[Tensor, Tensor]:
        """The mean and the unbiased variance."""
        if method == "torch":
            return self.means / self.calls, self.variances / self.calls
        mean = self.values / self.elements
        return mean, (self.squares - self.values * mean).clamp_min(0) / (self.elements - 1)


class Tally:
    """One layer's sums. Nothing here waits for the device until `packed` is called."""

    def __init__(self, running_mean: Tensor) -> None:
        self._channels = running_mean.numel()
        self._device = running_mean.device
        # Statistics in bfloat16 would lose most of their digits before they were summed.
        self.dtype = torch.promote_types(running_mean.dtype, torch.float32)
        self._block = torch.zeros(2, _ROWS, self._channels, dtype=self.dtype, device=self._device)
        self._means, self._variances = self._block[0].unbind(), self._block[1].unbind()
        self._pending: list[int] = []  # elements per channel, for each row in use
        self._counts = [0, 0, 0]
        home = "cpu" if self._device.type == "mps" else self._device  # MPS has no float64
        self._sums = torch.zeros(4, self._channels, dtype=torch.float64, device=home)

    def next_row(self, elements: int) -> tuple[Tensor, Tensor]:
        """Zeroed buffers to receive one call's mean and unbiased variance."""
        if len(self._pending) == _ROWS:
            self._fold()
        self._pending.append(elements)
        row = len(self._pending) - 1
        return self._means[row], self._variances[row]

    def packed(self) -> Tensor:
        """The sums as one vector on the CPU, which `Sums.unpacked` reads."""
        self._fold()
        counts = torch.tensor(self._counts, dtype=torch.float64, device="cpu")
        return torch.cat([counts, self._sums.flatten().cpu()])

    def _fold(self) -> None:
        pending, home = self._pending, self._sums.device
        means, variances = self._block[:, : len(pending)].to(home).double()
        sizes = torch.tensor(pending, dtype=torch.float64, device="cpu")
        sizes = sizes.to(home, non_blocking=True).unsqueeze(1)
        squares = (sizes - 1) * variances + sizes * means.square()
        self._sums += torch.stack([means, variances, sizes * means, squares]).sum(1)
        for place, count in enumerate((len(pending), pending.count(1), sum(pending))):
            self._counts[place] += count
        self._block.zero_()
        pending.clear()


class Collector(TorchFunctionMode):
    """Runs the chosen layers on batch statistics, which go to tallies instead of their buffers.

    The layers stay in eval mode, where SyncBatchNorm does not communicate and no counter moves.
    """

    def __init__(self, running_means: Sequence[Tensor], *, allow_lone: bool) -> None:
        super().__init__()
        self._tallies = {id(mean): Tally(mean) for mean in running_means}
        self._allow_lone = allow_lone
        self._order: dict[int, int] = {}

    def packed(self, running_mean: Tensor) -> Tensor:
        return self._tallies[id(running_mean)].packed()

    def turn(self, running_mean: Tensor) -> int:
        """The layer's place in the order of first calls; last if it was never called."""
        return self._order.get(id(running_mean), len(self._order))

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is functional.batch_norm:
            return self._batch_norm(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        stored = (input, running_mean, running_var, weight, bias)
        tally = self._tallies.get(id(running_mean))
        if tally is None or input.numel() == 0:
            return functional.batch_norm(*stored, training, momentum, eps)
        self._order.setdefault(id(running_mean), len(self._order))
        elements = input.numel() // input.shape[1]
        mean, variance = tally.next_row(elements)
        if elements == 1 and self._allow_lone:
            # Normalized by its own statistics, a lone sample would reach later layers as zeros.
            output = functional.batch_norm(*stored, False, 0.0, eps)
            mean.copy_(input.flatten())
            return output
        if weight is not None and weight.dtype != tally.dtype:
            weight = weight.to(tally.dtype)
        if bias is not None and bias.dtype != tally.dtype:
            bias = bias.to(tally.dtype)
        return functional.batch_norm(input, mean, variance, weight, bias, True, 1.0, eps)
