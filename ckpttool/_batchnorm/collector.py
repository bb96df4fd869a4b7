"""Measuring each BatchNorm layer while the model runs, whatever code it computes with.

Every layer runs in training mode, as under torch's `update_bn`. Its statistics come from one of
two places:

- A call of `F.batch_norm` on its buffers, or on a slice of them, is diverted to a `Tally`.
- A layer that does the arithmetic itself writes its buffers, and they are read afterwards. Its
  `momentum` is set so that they end as an average over the whole pass.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from ckpttool._conventions.norms import COUNTER, MEAN, VARIANCE
from ckpttool._run.inputs.batches import mapped, tensors_in
from ckpttool._run.passes.restoring import attributes_kept, buffers_kept
from ckpttool._torch.recording import is_plain, same_values

# Summing the statistics of the batches that reach one BatchNorm layer.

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


def has_own_forward(module: nn.Module) -> bool:
    stock = _BatchNorm.forward, nn.SyncBatchNorm.forward
    return type(module).forward not in stock or "forward" in vars(module)


def own_buffers(module: nn.Module) -> dict[str, Tensor]:
    """The layer's buffers that a checkpoint holds, such as a subclass's `running_std`."""
    return {
        name: buffer
        for name, buffer in module._buffers.items()
        if buffer is not None and is_plain(buffer) and not buffer.is_complex()
        and name not in module._non_persistent_buffers_set
    }  # fmt: skip


class Meter:
    """What is known of one layer during the pass."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.tally = Tally(module.running_mean)
        self.is_custom = has_own_forward(module)
        self.momentum = module.momentum  # the layer's own
        self.calls = 0  # of a custom forward
        self.elements = 0
        self.rate: str | None = None  # how `momentum` is set for each call; see `Collector`
        self.leftover: Tensor | None = None  # the share of the old values that a call keeps
        self.is_reset = False
        for buffer in (module.running_mean, module.running_var):
            buffer.copy_(buffer.nan_to_num(0, 0, 0))  # any share of NaN would stay for good
        if getattr(module, COUNTER, None) is not None:
            getattr(module, COUNTER).zero_()
        self.start = self.snapshot()

    def snapshot(self) -> dict[str, Tensor]:
        return {name: buffer.clone() for name, buffer in own_buffers(self.module).items()}

    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        for name, value in snapshot.items():
            getattr(self.module, name).copy_(value)

    def changed_since(self, snapshot: Mapping[str, Tensor]) -> bool:
        now = own_buffers(self.module)
        return any(not same_values(now[k], old) for k, old in snapshot.items() if k != COUNTER)

    def reset_once(self) -> None:
        """Start from 0 and 1, as torch does. A custom layer must first prove that it updates."""
        if not self.is_reset:
            self.is_reset = True
            self.module.running_mean.zero_()
            self.module.running_var.fill_(1)

    def own_result(self) -> tuple[float, dict[str, Tensor]]:
        """The buffers as the pass left them, in float64, and their weight among the workers."""
        now = own_buffers(self.module)
        values = {name: now[name].cpu().double() for name in self.start}
        if any(values[name].shape != old.shape for name, old in self.start.items()):
            return 0.0, {}
        if self.leftover is not None:  # take out what is left of the old statistics
            left = self.leftover.cpu().double() ** self.calls
            for name in (MEAN, VARIANCE):
                fresh = (values[name] - left * self.start[name].cpu().double()) / (1 - left)
                values[name] = fresh.where(left < 1, values[name])
            values[VARIANCE].clamp_(min=0)
        counted = float(values[COUNTER].sum()) if COUNTER in values else 0
        weight = self.elements if self.rate == "by size" else counted or self.calls or 1
        return float(weight) if self.changed_since(self.start) else 0.0, values


class Collector(TorchFunctionMode):
    """Sums each layer's inputs. Within `installed`, put each forward pass in `with collector`."""

    def __init__(self, modules: Sequence[_BatchNorm], method: str) -> None:
        super().__init__()
        self.meters = {id(module): Meter(module) for module in modules}
        self._by_mean = {id(meter.module.running_mean): meter for meter in self.meters.values()}
        self._is_torch = method == "torch"
        self._order: dict[int, int] = {}
        self._inside: list[Meter] = []  # the custom layers that are running
        self._is_paused = False
        self._tallied = 0

    def turn(self, module: nn.Module) -> int:
        """The layer's place in the order of first calls; last if it was never called."""
        return self._order.get(id(module), len(self._order))

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for meter in self.meters.values():
                module = meter.module
                undo.enter_context(attributes_kept(module))
                if not meter.is_custom:
                    forward = functools.partial(self._stock_forward, meter)
                    if self._is_torch:  # a parent may read them first, as QAT's ConvBn does
                        meter.reset_once()
                        meter.start = meter.snapshot()
                else:
                    if isinstance(module, nn.SyncBatchNorm):
                        undo.callback(setattr, module, "__class__", type(module))
                        module.__class__ = _kept_local(type(module))
                    forward = functools.partial(self._custom_forward, meter, module.forward)
                vars(module).update(forward=forward, training=True, momentum=None)
            yield

    @contextlib.contextmanager
    def paused(self, module: nn.Module) -> Iterator[None]:
        """Let `module` run without counting anything."""
        before, self._is_paused = self._is_paused, True
        try:
            with buffers_kept(module):
                yield
        finally:
            self._is_paused = before

    def _stock_forward(self, meter: Meter, input: Tensor) -> Tensor:
        """Torch's own forward would wait for the device to read its counter, or for other ranks."""
        layer = meter.module
        layer._check_input_dim(input)
        is_counted = self._is_torch and not self._is_paused and input.numel()
        if is_counted and layer.num_batches_tracked is not None:
            layer.num_batches_tracked.add_(1)
        stored = layer.running_mean, layer.running_var, layer.weight, layer.bias
        return self._tallied_norm(meter, 0, input, *stored, eps=layer.eps)

    def _custom_forward(self, meter: Meter, forward: Any, *args: Any, **kwargs: Any) -> Any:
        """Run a layer with a forward of its own, at the momentum that makes it keep a mean."""
        size = next((tensor.numel() for tensor in tensors_in((args, kwargs))), 1)
        if not self._is_paused:
            self._order.setdefault(id(meter.module), len(self._order))
            meter.calls += 1
            meter.elements += size

        def run(rate: str | None, *, on_a_copy: bool = False) -> Any:
            meter.module.momentum = {
                "torch": None,
                "by call": 1 / max(meter.calls, 1),
                "by size": size / max(meter.elements, size, 1),
            }.get(rate or "", meter.momentum)
            given = mapped((args, kwargs), Tensor.clone) if on_a_copy else (args, kwargs)
            self._inside.append(meter)
            try:
                return forward(*given[0], **given[1])
            finally:
                self._inside.pop()

        if meter.calls == 1 and not self._is_paused:
            return self._first_call(meter, run)
        return run(meter.rate)

    def _first_call(self, meter: Meter, run: Callable[..., Any]) -> Any:
        """Run a custom layer, and find a `momentum` with which it updates its buffers.

        Torch's None makes `1 - momentum` raise, and a layer that reads it as a decay ignores 1.
        """
        layer, old, attributes = meter.module, meter.snapshot(), dict(vars(meter.module))
        for rate in ("torch", "by call", "own") if self._is_torch else ("by size", "own"):
            vars(layer).update(attributes)
            meter.restore(old)
            if self._is_torch:
                meter.is_reset = False
                meter.reset_once()
            meter.rate, start, tallied = rate, meter.snapshot(), self._tallied
            try:
                output = run(rate, on_a_copy=True)
            except TypeError:
                if rate != "torch" or self._tallied > tallied:
                    raise
                continue
            if meter.changed_since(start):
                if not self._is_torch and not meter.tally.calls:
                    self._measure_leftover(meter, run, start, attributes)
                return output
            if self._tallied > tallied:
                return output
        meter.restore(old)  # it is frozen, and the layers after it need its true output
        return run("own")

    def _measure_leftover(
        self, meter: Meter, run: Callable[..., Any], start: Mapping[str, Tensor], attributes: Any
    ) -> None:
        """Repeat the first call from another mean. A layer with a fixed rate keeps part of that."""
        layer = meter.module
        after = layer.running_mean.clone()
        with self.paused(layer), attributes_kept(layer):
            vars(layer).update(attributes)
            meter.restore(start)
            shift = 1 + after.abs() + start[MEAN].abs()
            layer.running_mean.add_(shift)
            run(meter.rate, on_a_copy=True)
            leftover = ((layer.running_mean - after) / shift).clamp(0, 1)
        if 0.01 < float(leftover.min()) < 1:
            meter.leftover = leftover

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
        momentum: float | None = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        """Stand in for `F.batch_norm`: measure the input if the buffers are a watched layer's."""
        stored = (input, running_mean, running_var, weight, bias)
        meter, start = self._owner(running_mean)
        # Under `pooled`, a parent that normalizes with its child's buffers is itself in eval mode.
        if meter and not self._is_torch and (training or not self._inside):
            return self._tallied_norm(meter, start, *stored, eps=eps)
        if meter and training and not self._is_paused:
            self._order.setdefault(id(meter.module), len(self._order))
            meter.reset_once()
            if not self._inside:
                meter.calls += 1
        if momentum is None:
            counting = self._inside[-1] if self._inside else meter
            momentum = 1 / max(counting.calls if counting else 1, 1)
        return functional.batch_norm(*stored, training, momentum, eps)

    def _owner(self, mean: Tensor | None) -> tuple[Meter | None, int]:
        """The layer whose running mean this is, or is a slice of, and where the slice starts."""
        if mean is None or id(mean) in self._by_mean:
            return self._by_mean.get(id(mean)), 0
        meter = self._by_mean.get(id(mean._base))
        if meter is None or mean.ndim != 1 or not mean.is_contiguous():
            return None, 0
        return meter, int(mean.storage_offset() - meter.module.running_mean.storage_offset())

    def _tallied_norm(
        self, meter: Meter, start: int, input: Tensor, *stored: Any, eps: float
    ) -> Tensor:
        """Normalize a batch as training would, and add its statistics to the layer's tally."""
        running_mean, running_var, weight, bias = stored
        is_lone = input.numel() == input.shape[1] and not self._is_torch
        if is_lone or not input.numel():
            # Normalized by its own statistics, a lone sample would reach later layers as zeros.
            if is_lone and not self._is_paused:
                self._count(meter)
                meter.tally.add_lone(input, start)
            # Unlike `F.batch_norm`, this function is not diverted a second time.
            return torch.batch_norm(
                input, weight, bias, running_mean, running_var, False, 0.0, eps, True
            )
        if self._is_paused:
            return functional.batch_norm(input, None, None, weight, bias, True, 0.0, eps)
        self._count(meter)
        output, mean, variance = meter.tally.normalize(input, weight, bias, eps, start)
        if self._is_torch:  # other code may read the buffers meanwhile, or update them too
            counter = meter.module.num_batches_tracked
            share = 1 / (meter.tally.calls if counter is None else counter.to(running_mean.dtype))
            running_mean.lerp_(mean.to(running_mean.dtype), share)
            running_var.lerp_(variance.to(running_var.dtype), share)
        return output

    def _count(self, meter: Meter) -> None:
        self._order.setdefault(id(meter.module), len(self._order))
        self._tallied += 1


class _LocalSync(nn.SyncBatchNorm):
    def forward(self, input: Tensor) -> Tensor:
        return _BatchNorm.forward(self, input)


def _kept_local(subclass: type) -> type:
    """A subclass of SyncBatchNorm whose `super().forward` does not wait for other ranks."""
    if subclass is nn.SyncBatchNorm:
        return _LocalSync
    return type(subclass.__name__, (subclass, _LocalSync), {})
