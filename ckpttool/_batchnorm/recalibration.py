"""Recomputing BatchNorm statistics: measure, merge with other workers, and only then apply."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import Words
from ckpttool._base.keys import folded, layer_text
from ckpttool._base.notes import Note
from ckpttool._base.text import counted, listed
from ckpttool._batchnorm.collector import Collector, Meter, Sums, own_buffers
from ckpttool._batchnorm.report import BatchNormReport, Drift
from ckpttool._conventions.norms import COUNTER, MEAN, VARIANCE
from ckpttool._run.inputs.batches import no_batches
from ckpttool._run.passes.restoring import restored_afterwards, train_alone
from ckpttool._run.scores import from_one_hot, labels_in, whole_numbers
from ckpttool._torch.recording import overwrite

# Seeing in the labels that batches are sorted by class, which spoils their statistics.
#
# Each batch is normalized by its own statistics on its way, so a batch of one class loses what sets
# that class apart, and every later layer measures activations that the model never has in use.

_BINS = 4093  # into which the classes are folded, so that every worker's sums have one length
_MOST_KEPT = 1 << 22  # elements
_ALIKE = 0.1  # of the way from mixed batches to batches of one class
_SIGNIFICANT = 6.0  # standard deviations


class SortedBatches(CheckpointError):
    def __init__(self, within: float, overall: float) -> None:
        super().__init__(
            f"the batches are sorted by class, which spoils new statistics: two samples have one "
            f"label {within:.0%} of the time in a batch, and {overall:.0%} in all the data",
            code="sorted-batches",
            hint="shuffle the data, as with DataLoader(shuffle=True); if those numbers are no "
            "classes, give the inputs alone",
        )


class Mixing:
    """Keeps the labels, to tell at the end whether the batches were sorted by class."""

    def __init__(self) -> None:
        self._kept: dict[str, list[Tensor]] = {}
        self._room = _MOST_KEPT

    def see(self, batch: Any) -> None:
        for name, labels in labels_in(batch).items():
            if labels.ndim in (1, 2) and 0 < labels.numel() <= self._room:
                self._kept.setdefault(name, []).append(labels.detach().clone())
                self._room -= labels.numel()

    def sums(self, name: str | None) -> Tensor:
        """Return counts that add across workers. Without a `name`, only evident labels count."""
        found = {own: batches for own, kept in self._kept.items() if (batches := _classes(kept))}
        repeating = [own for own, batches in found.items() if _repeats(torch.cat(batches))]
        name = name or (repeating[0] if len(repeating) == 1 else None)
        sums = torch.zeros(2 + _BINS, dtype=torch.float64, device="cpu")
        for classes in found.get(name or "", ()):
            counts = torch.bincount(classes[classes >= 0] % _BINS, minlength=_BINS)
            sums[0] += _pairs(counts).sum()
            sums[1] += _pairs(counts.sum())
            sums[2:] += counts
        return sums


def refuse_sorted(sums: Tensor) -> None:
    alike, pairs, counts = float(sums[0]), float(sums[1]), sums[2:]
    if not pairs:
        return
    within, overall = alike / pairs, float(_pairs(counts).sum() / _pairs(counts.sum()))
    by_chance = math.sqrt(overall * (1 - overall) / pairs)
    if within - overall > max(_ALIKE * (1 - overall), _SIGNIFICANT * by_chance):
        raise SortedBatches(within, overall)


def _repeats(numbers: Tensor) -> bool:
    """Whether a number occurs twice, as classes do and the indices of samples do not."""
    return len(numbers.unique()) < len(numbers)  # type: ignore[no-untyped-call,unused-ignore]


def _pairs(count: Tensor) -> Tensor:
    return count * (count - 1) / 2


def _classes(kept: Sequence[Tensor]) -> list[Tensor]:
    """A class for each sample of each batch; nothing if these are no such labels."""
    own = (labels.cpu().reshape(len(labels), -1) for labels in kept)
    found = [whole_numbers(one[:, 0]) if one.shape[1] == 1 else from_one_hot(one, 1) for one in own]
    classes = [one for one in found if one is not None]
    return classes if len(classes) == len(found) else []


NOTHING_TO_UPDATE = Note("no-batchnorm", str(BatchNormReport(method="")))


class NormLayer(NamedTuple):
    name: str
    module: _BatchNorm


NewBuffers = dict[
    str, Tensor
]  # a layer's new buffers by name, on the CPU; floating ones in float64


class BadStatistics(CheckpointError):
    """The pass ran to its end, but what it measured cannot be used."""

    def __init__(self, layer: str, problem: str, *, code: str, hint: Words) -> None:
        super().__init__(f"{layer_text(layer)} {problem}", code=code, hint=hint)
        self.layer = layer


@dataclass(frozen=True, slots=True)
class Update:
    """New statistics that have passed every check, and are not yet in the model."""

    report: BatchNormReport
    statistics: Mapping[str, NewBuffers]  # by layer name


def find_layers(model: nn.Module) -> list[NormLayer]:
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
            layers.append(NormLayer(name, module))
    return layers


class Recalibration:
    """One pass over the data. Run the model inside `measuring`, then `conclude` and `apply`."""

    def __init__(self, model: nn.Module, method: str) -> None:
        self.layers = find_layers(model)
        self.mixing = Mixing()  # it should see each batch
        self._model = model
        self._method = method
        self._order: dict[str, int] = {}
        self._found: dict[str, Tensor] = {}  # by layer: its sums, packed as `_packed` says

    @contextlib.contextmanager
    def measuring(self) -> Iterator[Collector]:
        """Prepare the model. Each call of it belongs in a `with` block of the yielded collector."""
        is_frozen = any(buffer.is_inference() for buffer in self._model.buffers())
        with (
            torch.inference_mode() if is_frozen else torch.no_grad(),
            restored_afterwards(self._model),
        ):
            self._model.train()
            # What stays in eval mode now was frozen in training too, so its statistics are right.
            live = [layer for layer in self.layers if layer.module.training]
            if self._method == "torch":
                train_alone(self._model)
            else:
                self._model.eval()
            collector = Collector([layer.module for layer in live], self._method)
            with collector.installed():
                yield collector
            for layer in live:
                self._order[layer.name] = collector.turn(layer.module)
                self._found[layer.name] = self._packed(layer, collector.meters[id(layer.module)])

    def conclude(
        self, batches: int, total: Callable[[Tensor], Tensor], labels: str | None = None
    ) -> Update:
        """Check the sums, once `total` has added those of the other workers to them.

        `labels` says which item of a batch has them, where that is known.
        """
        parts = [
            torch.tensor([batches], dtype=torch.float64, device="cpu"),
            self.mixing.sums(labels),
        ]
        parts += (
            self._found[layer.name] if layer.name in self._found else self._packed(layer, None)
            for layer in self.layers
        )
        count, mixing, *merged = total(torch.cat(parts)).split([len(part) for part in parts])
        if count == 0:
            raise no_batches()
        refuse_sorted(mixing)
        # NaN spreads forward, so the layer to name is the first that ran.
        in_turn = sorted(
            zip(self.layers, merged, strict=True),
            key=lambda pair: self._order.get(pair[0].name, len(self.layers)),
        )
        new = {
            layer.name: found for layer, flat in in_turn if (found := self._unpacked(layer, flat))
        }
        report = BatchNormReport(
            method=self._method,
            batches=int(count),
            updated={
                layer.name: _drift(layer, new[layer.name])
                for layer in self.layers
                if layer.name in new
            },
            kept=tuple(layer.name for layer in self.layers if layer.name not in new),
        )
        return Update(report, new)

    def apply(self, update: Update) -> None:
        """Write every new buffer or, if interrupted, none."""
        writes = [(buffer, value, buffer.clone()) for buffer, value in self._pairs(update)]
        try:
            for buffer, value, _ in writes:
                overwrite(buffer, value.to(buffer.dtype))
        except BaseException:
            for buffer, _, old in writes:
                overwrite(buffer, old)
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
            notes.append(Note("batchnorm-thawed", message, hint))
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
            for name, value in update.statistics[layer.name].items()
            if (buffer := getattr(layer.module, name)) is not None
        ]

    def _packed(self, layer: NormLayer, meter: Meter | None) -> Tensor:
        """Return all sums as one vector, which adds across workers.

        It holds whether the layer's own values must be taken, their weight, the tally, and then
        each buffer: a floating one times that weight, a counter as its increase.
        """
        shapes = own_buffers(layer.module)
        if meter is None:
            size = 2 + len(Sums._fields) * _old(layer)[0].numel()
            size += sum(buffer.numel() for buffer in shapes.values())
            return torch.zeros(size, dtype=torch.float64, device="cpu")
        weight, values = meter.own_result()
        # A parent may update some channels itself, between calls of the layer.
        counted = float(values[COUNTER].sum()) if COUNTER in values else meter.tally.calls
        is_mixed = self._method == "torch" and (meter.calls > 0 or counted != meter.tally.calls)
        parts = [torch.tensor([is_mixed, weight], dtype=torch.float64, device="cpu")]
        parts.append(meter.tally.packed())
        for name, start in meter.start.items():
            value = values.get(name, start.cpu().double())
            parts.append(
                value * weight if start.is_floating_point() else value - start.cpu().double()
            )
        return torch.cat([part.flatten() for part in parts])

    def _unpacked(self, layer: NormLayer, flat: Tensor) -> NewBuffers:
        """The layer's new buffers, checked. There are none if it was never updated."""
        buffers, old = own_buffers(layer.module), _old(layer)
        sizes = [1, 1, len(Sums._fields) * old[0].numel(), *(b.numel() for b in buffers.values())]
        is_mixed, weight, tally, *own = flat.split(sizes)
        new: NewBuffers = {}
        for (name, buffer), value in zip(buffers.items(), own, strict=True) if weight > 0 else ():
            value, before = value.view(buffer.shape), buffer.detach().cpu()
            if buffer.is_floating_point():
                new[name] = value / weight
            elif buffer.dtype != torch.bool:
                new[name] = value.long() + (0 if name == COUNTER else before)
        sums = Sums(*tally.view(len(Sums._fields), -1))
        if sums.calls.any() and not is_mixed:
            if (2 * sums.lone_calls > sums.elements).any():
                raise BadStatistics(
                    layer.name,
                    "mostly got one value per channel, from which no batch can be normalized",
                    code="batch-too-small",
                    hint="use batches of at least 2 samples, and at best as large as in training",
                )
            found = zip(sums.statistics(self._method), old, strict=True)
            mean, variance = (value.where(sums.calls > 0, before) for value, before in found)
            new.update(running_mean=mean, running_var=variance)
            new[COUNTER] = sums.calls.max().long()
        for name, value in new.items():
            _check_range(layer.name, value, getattr(layer.module, name))
        return new


def _old(layer: NormLayer) -> list[Tensor]:
    """The layer's present mean and variance, in float64 on the CPU."""
    buffers: Any = layer.module.running_mean, layer.module.running_var
    return [buffer.detach().cpu().double().flatten() for buffer in buffers]


def _check_range(layer: str, value: Tensor, buffer: Tensor | None) -> None:
    if buffer is None or not buffer.is_floating_point():
        return
    if not value.isfinite().all():
        raise BadStatistics(
            layer,
            "received NaN or infinity, so no statistics were changed",
            code="non-finite",
            hint="look for such values in the data, and in the weights before that layer",
        )
    if not value.to(buffer.dtype).isfinite().all():
        raise BadStatistics(
            layer,
            f"has statistics up to {value.abs().max():.3g}, beyond {buffer.dtype}",
            code="overflow",
            hint="check the scale of the data, or keep BatchNorm layers in float32",
        )


def _drift(layer: NormLayer, new: NewBuffers) -> Drift:
    old = _old(layer)
    mean, variance = (
        new.get(name, before).flatten() for name, before in zip((MEAN, VARIANCE), old, strict=True)
    )
    scale = (variance + layer.module.eps).clamp_min(torch.finfo(torch.float64).tiny)
    gaps = (old[0] - mean).abs() / scale.sqrt(), (old[1] - variance).abs() / scale
    # Old statistics that were NaN are as far off as can be.
    return Drift(*(float(gap.nan_to_num(math.inf, math.inf).max()) for gap in gaps))


def _kept_note(report: BatchNormReport) -> Note:
    return Note(
        "batchnorm-kept",
        f"{counted(len(report.kept), 'BatchNorm layer')} kept the old statistics: "
        f"{listed(folded(report.kept))}",
        "no batch reached them, or their own code or train() keeps them frozen; "
        "the torch method also runs training-only branches",
    )
