"""Recomputing BatchNorm statistics: measure, merge with other workers, and only then apply."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ckpttool._core.errors import CheckpointError
from ckpttool._core.keys import folded
from ckpttool._core.notes import Note
from ckpttool._core.text import counted, listed
from ckpttool._validate.borrowing import borrowed, train_alone
from ckpttool._validate.moments import Collector, Sums
from ckpttool._validate.report import BatchNormReport, Drift
from ckpttool._validate.results import layer_text

NOTHING_TO_UPDATE = Note("no-batchnorm", str(BatchNormReport(method="")), "warning")


class Layer(NamedTuple):
    name: str
    module: _BatchNorm
    mean: Tensor
    variance: Tensor


class Statistics(NamedTuple):
    """A layer's new buffers, under their names. The first two are float64."""

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor


class BadStatistics(CheckpointError):
    """The pass ran to its end, but what it measured cannot be used."""

    def __init__(self, layer: str, problem: str, *, code: str, hint: str) -> None:
        super().__init__(f"{layer_text(layer)} {problem}", code=code, hint=hint)
        self.layer = layer


@dataclass(frozen=True, slots=True)
class Update:
    """New statistics that have passed every check, and are not yet in the model."""

    report: BatchNormReport
    statistics: Mapping[str, Statistics]  # by layer name


def find_layers(model: nn.Module) -> list[Layer]:
    """The BatchNorm layers that keep running statistics."""
    layers = []
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            if "BatchNorm" in getattr(module, "original_name", "") and list(module.buffers()):
                raise CheckpointError(
                    f"{layer_text(name)} is a TorchScript BatchNorm, which cannot be updated",
                    code="unsupported-model",
                    hint="update the model before scripting or tracing it",
                )
        elif isinstance(module, _BatchNorm) and module.track_running_stats:
            mean, variance = module.running_mean, module.running_var
            if mean is None or variance is None:
                continue
            if nn.parameter.is_lazy(mean) or mean.is_meta:
                raise CheckpointError(
                    f"{layer_text(name)} is lazy or on the meta device, and has no values yet",
                    code="unsupported-model",
                    hint="load the model's weights first",
                )
            layers.append(Layer(name, module, mean, variance))
    return layers


class Recalibration:
    """One pass over the data. Run the model inside `measuring`, then `conclude` and `apply`."""

    def __init__(self, model: nn.Module, method: str) -> None:
        self.layers = find_layers(model)
        self._model = model
        self._method = method
        self._collector = Collector([], allow_lone=False)
        self._measured: set[int] = set()

    @contextlib.contextmanager
    def measuring(self) -> Iterator[Collector]:
        """Prepare the model. Each call of it belongs in a `with` block of the yielded collector."""
        with torch.no_grad(), borrowed(self._model):
            self._model.train()
            # What stays in eval mode now was frozen in training too, so its statistics are right.
            live = [layer for layer in self.layers if layer.module.training]
            if self._method == "torch":
                train_alone(self._model)
            else:
                self._model.eval()
            for layer in live:
                layer.module.training = False
            self._measured = {id(layer.mean) for layer in live}
            self._collector = Collector(
                [layer.mean for layer in live], allow_lone=self._method == "pooled"
            )
            yield self._collector

    def conclude(self, batches: int, total: Callable[[Tensor], Tensor]) -> Update:
        """Check the sums, once `total` has added those of the other workers to them."""
        parts = [torch.tensor([batches], dtype=torch.float64, device="cpu")]
        parts += [self._packed(layer) for layer in self.layers]
        count, *merged = total(torch.cat(parts)).split([len(part) for part in parts])
        if count == 0:
            raise no_batches()
        sums = {
            layer.name: Sums.unpacked(flat) for layer, flat in zip(self.layers, merged, strict=True)
        }
        reached = [layer for layer in self.layers if sums[layer.name].calls > 0]
        # NaN spreads forward, so the layer to name is the first that ran.
        in_turn = sorted(reached, key=lambda layer: self._collector.turn(layer.mean))
        new = {layer.name: self._checked(layer, sums[layer.name]) for layer in in_turn}
        report = BatchNormReport(
            method=self._method,
            batches=int(count),
            updated={layer.name: _drift(layer, new[layer.name]) for layer in reached},
            kept=tuple(layer.name for layer in self.layers if layer.name not in new),
        )
        return Update(report, new)

    def apply(self, update: Update) -> None:
        """Write every new buffer or, if interrupted, none."""
        writes = [(buffer, value, buffer.clone()) for buffer, value in self._pairs(update)]
        try:
            for buffer, value, _ in writes:
                buffer.data.copy_(value.to(buffer.dtype))
        except BaseException:
            for buffer, _, old in writes:
                buffer.data.copy_(old)
            raise

    def notes(self, report: BatchNormReport) -> list[Note]:
        """Doubts about the layers that were, and were not, updated."""
        notes = [_kept_note(report)] if report.kept else []
        resting = (layer.name for layer in self.layers if not layer.module.training)
        # A wrapper's mode shows nothing: an AveragedModel of a model in eval mode is "training".
        is_training = any(m.training and m._parameters for m in self._model.modules())
        if is_training and (thawed := [n for n in resting if n in report.updated]):
            message = f"updated {listed(folded(thawed))} despite being in eval mode, as torch does"
            hint = "to freeze a layer, call its eval() in the model's own train()"
            notes.append(Note("batchnorm-thawed", message, "warning", hint))
        return notes

    def by_key(self, update: Update) -> dict[str, Any]:
        """The new values as numpy arrays, under every key that names their buffer."""
        arrays = {id(buffer): value.numpy() for buffer, value in self._pairs(update)}
        state = self._model.state_dict(keep_vars=True)
        return {key: arrays[id(value)] for key, value in state.items() if id(value) in arrays}

    def _pairs(self, update: Update) -> list[tuple[Tensor, Tensor]]:
        """Each buffer that changes, with its new value."""
        return [
            (buffer, value)
            for layer in self.layers
            if layer.name in update.statistics
            for name, value in update.statistics[layer.name]._asdict().items()
            if (buffer := getattr(layer.module, name)) is not None
        ]

    def _packed(self, layer: Layer) -> Tensor:
        if id(layer.mean) in self._measured:
            return self._collector.packed(layer.mean)
        return torch.zeros(3 + 4 * layer.mean.numel(), dtype=torch.float64, device="cpu")

    def _checked(self, layer: Layer, sums: Sums) -> Statistics:
        if 2 * sums.lone_calls > sums.elements:
            raise BadStatistics(
                layer.name,
                "mostly got one value per channel, from which no batch can be normalized",
                code="batch-too-small",
                hint="use batches of at least 2 samples, and at best as large as in training",
            )
        mean, variance = sums.statistics(self._method)
        both = torch.stack([mean, variance])
        if not both.isfinite().all():
            raise BadStatistics(
                layer.name,
                "received NaN or infinity, so no statistics were changed",
                code="non-finite",
                hint="look for such values in the data, and in the weights before that layer",
            )
        if not both.to(layer.variance.dtype).isfinite().all():
            raise BadStatistics(
                layer.name,
                f"has statistics up to {both.abs().max():.3g}, beyond {layer.variance.dtype}",
                code="overflow",
                hint="check the scale of the data, or keep BatchNorm layers in float32",
            )
        return Statistics(mean, variance, sums.calls.long())


def _drift(layer: Layer, new: Statistics) -> Drift:
    scale = (new.running_var + layer.module.eps).clamp_min(torch.finfo(torch.float64).tiny)
    mean = (layer.mean.cpu().double() - new.running_mean).abs() / scale.sqrt()
    variance = (layer.variance.cpu().double() - new.running_var).abs() / scale
    # Old statistics that were NaN are as far off as can be.
    return Drift(*(float(gap.nan_to_num(math.inf, math.inf).max()) for gap in (mean, variance)))


def no_batches() -> CheckpointError:
    return CheckpointError(
        "the data has no batches, so nothing was changed",
        code="no-data",
        hint="look for an empty dataset, a used-up iterator, or drop_last=True on too few samples",
    )


def _kept_note(report: BatchNormReport) -> Note:
    return Note(
        "batchnorm-kept",
        f"{counted(len(report.kept), 'BatchNorm layer')} kept the old statistics: "
        f"{listed(folded(report.kept))}",
        "warning",
        "no batch reached them, or train() keeps them frozen; "
        "the torch method also runs training-only branches",
    )
