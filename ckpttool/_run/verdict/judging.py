"""The verdict: two outputs are the same if rounding explains their gap, and does not drown them."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckpttool._base.hints import phrase
from ckpttool._base.notes import Note
from ckpttool._base.text import listed
from ckpttool._run.passes.failures import may_fail
from ckpttool._run.passes.runner import Runner
from ckpttool._run.verdict.outputs import (
    Outputs,
    Slices,
    differ_at_all,
    gaps_of,
    is_discrete,
    outputs_of,
)
from ckpttool._run.verdict.records import Fault, Judged, OutputGap
from ckpttool._run.verdict.rounding import Jitter, coarsest, step_of, stored_in
from ckpttool._torch.recording import bare_name

_LIMIT = 3.5  # times the noise, for a slice's gap
_CLEAR = 5.0  # times the noise, for the median slice's signal
_NEGLIGIBLE = 5e-6  # of a slice's signal, which always counts as noise
# The seed and gain of each pass with jitter. A large gain, tried both ways, flips the near ties
# that rounding has flipped, as among experts, where a small one would flip others.
_JITTERS = ((0, 1.0), (1, 1.0), *((seed, gain) for seed in range(2, 8) for gain in (3.0, -3.0)))
_USUAL_PASSES = 6  # the others follow only if those have explained most of the slices
_TIE_JITTERS = tuple((seed, sign * _LIMIT) for seed in range(4) for sign in (1, -1))
# Shares of the first output by which no rounding moves a model that it does not drown.
_PLAIN = {torch.float32: 0.02, torch.float16: 0.15, torch.bfloat16: 0.4}
_WEIGHTS_ALONE = 0.75  # of the jitter, where no activation is rounded with them
_HOPELESS = 25  # times the limit, in a whole output: no further pass would find so much noise
_UNEXPLAINED = 0.1  # of the integers that differ, since no few passes flip every near tie


class Side(NamedTuple):
    """One model's outputs."""

    outputs: Outputs
    dtype: torch.dtype  # in which it ran
    runner: Runner | None = None  # if it can run again
    others: Iterable[Outputs] | None = None  # its outputs on other inputs, read only if needed

    @classmethod
    def just_run(
        cls, runner: Runner, outputs: Outputs, others: Iterable[Outputs] | None = None
    ) -> "Side":
        seen = [*runner.dtypes, *runner.computed_in, *(one.dtype for one in outputs.values())]
        is_wide = {dtype for dtype in seen if dtype.is_floating_point} == {torch.float64}
        return cls(outputs, torch.float64 if is_wide else coarsest(seen), runner, others)


def judge(
    a: Side, b: Side, batch: Any, *, tolerance: float | None = None, same_weights: bool = False
) -> Judged:
    """Judge `a` against the reference `b`. If a side has `others`, those must differ."""
    gaps = gaps_of(a.outputs, b.outputs)
    found = Judged("differs", gaps, tolerance or 0.0, (bare_name(a.dtype), bare_name(b.dtype)))
    if odd := next((gap for gap in gaps if not math.isfinite(gap.max_abs)), None):
        return found._replace(fault=Fault(odd.a, math.inf))
    hearing = _Hearing(a, b, batch, gaps, same_weights=same_weights)
    if tolerance is None:
        excess, fault = hearing.excess()
        allowed = found.relative / excess if excess else _LIMIT * step_of(hearing.ran)
        found = found._replace(tolerance=allowed, rounding=bare_name(hearing.rounding), fault=fault)
    if found.fault or not found.relative <= found.tolerance:
        return found
    notes = hearing.doubts(may_drown=tolerance is None) + _empty_notes(a.outputs, gaps)
    is_void = any(note.level == "error" for note in notes)
    return found._replace(verdict="inconclusive" if is_void else "same", notes=notes)


def _empty_notes(outputs: Outputs, gaps: Sequence[OutputGap]) -> list[Note]:
    """A table without rows, as of a detector that found nothing, shows nothing of its layers."""
    names = [gap.a for gap in gaps if outputs[gap.a].ndim > 1 and not len(outputs[gap.a])]
    message = f"these outputs have no rows, so their agreeing proves nothing: {listed(names)}"
    hint = phrase("give input on which the model finds something, or a {forward} without them")
    return [Note("empty-outputs", message, hint)] * bool(names)


class _Pair(NamedTuple):
    gap: OutputGap
    slices: Slices


class _Hearing:
    """The evidence, of which the costly parts are gathered only if they are needed."""

    def __init__(
        self, a: Side, b: Side, batch: Any, gaps: Sequence[OutputGap], *, same_weights: bool
    ) -> None:
        self._a, self._b, self._batch, self._may_be_rounded = a, b, batch, not same_weights
        self.ran = self.rounding = coarsest([a.dtype, b.dtype])
        self._gaps = [gap for gap in gaps if a.outputs[gap.a].numel()]
        self._pairs = [
            _Pair(gap, Slices(gap.a, a.outputs[gap.a], b.outputs[gap.b]))
            for gap in self._gaps
            if not is_discrete(a.outputs[gap.a], b.outputs[gap.b])
        ]
        self._noise = [self._last_bit(pair.slices) for pair in self._pairs]
        # The coarser side shows the noise best, and the finer one the signal.
        sides = sorted((b, a), key=lambda side: -torch.finfo(side.dtype).eps)
        self._shakeable = [side for side in sides if side.runner]
        finer_first = sorted((b, a), key=lambda side: torch.finfo(side.dtype).eps)
        self._witness = next((side for side in finer_first if side.others is not None), None)
        self._unread = iter((self._witness or b).others or ())
        self._read: list[Outputs] = []

    def excess(self) -> tuple[float, Fault | None]:
        """The worst gap as a multiple of what rounding explains, and its place if over 1."""
        if not any(gap.max_abs for gap in self._gaps):
            return 0.0, None
        excess, fault = self._of_numbers() if self._pairs else (0.0, None)
        floats = [pair.gap for pair in self._pairs]
        unequal = [gap for gap in self._gaps if gap.max_abs and gap not in floats]
        if fault or not unequal:
            return excess, fault
        fault = self._of_integers(unequal)
        return math.inf if fault else 1.0, fault

    def _find_rounding(self) -> None:
        """Find out whether the weights themselves were rounded, as by a cast and back."""
        a, b = self._a.runner, self._b.runner
        if a and b and self._may_be_rounded:
            self.rounding = coarsest([self.ran, stored_in(a.model, b.model)])
        self._may_be_rounded = False

    def _of_numbers(self) -> tuple[float, Fault | None]:
        first = self._pairs[0].slices
        if first.whole_share > _PLAIN[self.rounding]:
            self._find_rounding()
        if len(first.gap) > 1 and first.whole_share > _PLAIN[self.rounding]:
            guess = first.steadied(first.size * step_of(self.rounding), first.size, reach=8)
            ratios = first.ratios(guess.maximum(self._noise[0]))
            return max(float(ratios.max()) / _LIMIT, 2.0), first.fault(ratios, _LIMIT)
        signals = self._signals(next(self._others(), None))
        for number, (pair, signal) in enumerate(zip(self._pairs, signals, strict=True)):
            least = _NEGLIGIBLE * signal.minimum(4 * pair.slices.size)
            least = least.maximum(pair.slices.size * step_of(torch.float32) / 4)
            least = pair.slices.steadied(least, signal, reach=8)
            self._noise[number] = self._noise[number].maximum(least)
        shaken, counts = self._shaken(_JITTERS), []
        worst, slices, ratios = self._worst()
        while worst > 1 and (moved := next(shaken, None)):
            side, outputs, gain = moved
            for number, (pair, signal) in enumerate(zip(self._pairs, signals, strict=True)):
                noise = pair.slices.steadied(
                    self._change(pair, side, outputs) / gain, signal, reach=1
                )
                self._noise[number] = self._noise[number].maximum(noise)
            worst, slices, ratios = self._worst()
            counts.append(int((ratios > _LIMIT).sum()))
            is_stuck = len(counts) >= _USUAL_PASSES and 2 * counts[-1] >= counts[1]
            if is_stuck or (len(ratios) > 1 and ratios[0] > _HOPELESS * _LIMIT):
                break
        return worst, slices.fault(ratios, _LIMIT) if worst > 1 else None

    def _worst(self) -> tuple[float, Slices, Tensor]:
        both = zip(self._pairs, self._noise, strict=True)
        found = ((pair.slices, pair.slices.ratios(noise)) for pair, noise in both)
        slices, ratios = max(found, key=lambda one: float(one[1].max()))
        return float(ratios.max()) / _LIMIT, slices, ratios

    def _of_integers(self, gaps: Sequence[OutputGap]) -> Fault | None:
        """Find a fault in integer outputs. A near tie, which jitter flips too, is none."""
        left = {gap: _unequal(self._a.outputs[gap.a], self._b.outputs[gap.b]) for gap in gaps}
        allowed = {gap: int(_UNEXPLAINED * int(own.sum())) for gap, own in left.items()}
        for side, outputs, _ in self._shaken(_TIE_JITTERS):
            for gap in gaps:
                name = self._name(gap, side)
                if name in outputs and outputs[name].shape == side.outputs[name].shape:
                    left[gap] &= ~_unequal(outputs[name], side.outputs[name])
            if all(int(left[gap].sum()) <= allowed[gap] for gap in gaps):
                return None
        worst = max(gaps, key=lambda gap: int(left[gap].sum()) - allowed[gap])
        return Fault(worst.a, worst.relative)

    def doubts(self, *, may_drown: bool) -> list[Note]:
        """Outputs that agree prove nothing unless another input moves them, well past the noise."""
        if self._witness is None:
            return []
        names = [self._name(gap, self._witness) for gap in self._gaps]
        own, is_alive = {name: self._witness.outputs[name] for name in names}, False
        signals = self._signals(None)
        for other in self._others():
            is_alive = is_alive or differ_at_all(own, other)
            signals = list(map(torch.maximum, signals, self._signals(other)))
            if is_alive and not (may_drown and self._drowned(signals)):
                return []
        notes = []
        if not self._read:
            message = (
                "no second input could be made, so the outputs' variety stood in for its effect"
            )
            notes.append(Note("one-input", message))
            signals = [pair.slices.variety(self._b.outputs[pair.gap.b]) for pair in self._pairs]
            is_alive = any(bool(one.any()) for one in own.values())
        if not is_alive:
            message = "the outputs are the same for another input, so their agreeing proves nothing"
            hint = (
                "look for a layer that is all zeros or dead, or give input like the training data"
            )
            return [Note("constant-outputs", message, hint)]
        return [*notes, *(self._drowned(signals) if may_drown else ())]

    def _drowned(self, signals: Sequence[Tensor]) -> list[Note]:
        """A lone number, such as a loss, or one that is exactly equal, counts only if all do."""
        both = zip(self._pairs, signals, self._noise, strict=True)
        found = [(pair, pair.slices.clearness(signal, noise)) for pair, signal, noise in both]
        moving = [(pair, clearness) for pair, clearness in found if clearness is not None]
        dim = [(pair, clearness) for pair, clearness in moving if clearness < _CLEAR]
        if len(dim) < len(moving):
            dim = [one for one in dim if one[0].gap.max_abs and len(one[0].slices.gap) > 1]
        if not dim:
            return []
        pair, clearness = dim[0]
        message = (
            f"another input moves {Fault(pair.gap.a, 0)} only {clearness:.2g} times as far as "
            f"rounding to {bare_name(self.rounding)} does, so a fault could hide in that"
        )
        hint = phrase(
            "{}give input like the training data, or a {forward} that returns earlier values",
            "check the two in float32, " * (self.rounding != torch.float32),
        )
        return [Note("drowned-outputs", message, hint)]

    def _others(self) -> Iterator[Outputs]:
        for number in itertools.count():
            self._read += itertools.islice(self._unread, int(number == len(self._read)))
            if number == len(self._read):
                return
            yield self._read[number]

    def _signals(self, other: Outputs | None) -> list[Tensor]:
        return [self._change(pair, self._witness or self._b, other or {}) for pair in self._pairs]

    def _change(self, pair: _Pair, side: Side, outputs: Outputs) -> Tensor:
        name = self._name(pair.gap, side)
        return pair.slices.change(side.outputs[name], outputs.get(name))

    def _name(self, gap: OutputGap, side: Side) -> str:
        return gap.a if side is self._a else gap.b

    def _last_bit(self, slices: Slices) -> Tensor:
        least = torch.finfo(self.ran)
        return (slices.size * step_of(self.ran) / 4).clamp(min=least.tiny * least.eps)

    def _shaken(
        self, jitters: Iterable[tuple[int, float]]
    ) -> Iterator[tuple[Side, Outputs, float]]:
        """A pass for each seed and gain, with the size of its gain. The seed picks the side."""
        self._find_rounding()
        for seed, gain in jitters if self._shakeable else ():
            side, outputs = self._shakeable[seed % len(self._shakeable)], None
            assert side.runner
            with may_fail():
                share = 1.0 if self.rounding == self.ran else _WEIGHTS_ALONE
                watcher = Jitter(side.runner.model, self.rounding, seed, share * gain)
                outputs = outputs_of(side.runner.run(self._batch, [watcher], is_repeat=True))
            if outputs:
                yield side, outputs, abs(gain)


def _unequal(a: Tensor, b: Tensor) -> Tensor:
    return a.cpu().flatten() != b.cpu().flatten()
