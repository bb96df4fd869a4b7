"""From the gap at each activation to the layer at which two models part.

Many activations have no counterpart and are harmless, such as a convolution's output where the
other model has folded its BatchNorm in. So what counts is the gap that lasts: the smallest one on
the way to the outputs, along the way that keeps it largest.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ckpttool._compare.activations import UNRELATED, Activation
from ckpttool._compare.result import Growth, LayerGap
from ckpttool._compare.summary import Summary, merged

_STEP = 10  # times the gap before it, for a step to be sudden
_SUMMARY_NOISE = 2e-5  # from adding float32 numbers in another order


class Parting(NamedTuple):
    layers: list[LayerGap]  # the activations that lead to an output, in order
    first: int | None  # in `layers`
    growth: Growth | None


def parting(
    own: Sequence[Activation],
    others: Sequence[Activation],
    ends: Mapping[int, float],
    *,
    rounding: float,
    tolerance: float,
    are_twins: bool,
) -> Parting:
    """`ends` has the gap of each activation that is an output. `rounding` is that of one step."""
    gaps = _with_summaries(own, others, rounding)
    lasting = _lasting(own, gaps, ends)

    def jump(number: int, values: Mapping[int, float]) -> float:
        return values[number] / max([rounding, *(values[p] for p in own[number].parents)])

    jumps = {number: jump(number, lasting) for number in lasting}
    if are_twins:  # each has its counterpart, so a step counts even if a residual waters it down
        raw = dict(enumerate(gaps))
        jumps.update({n: max(size, jump(n, raw)) for n, size in jumps.items() if size > 1})
    steps = [number for number in lasting if jumps[number] >= _STEP]
    large = [number for number in lasting if lasting[number] > tolerance]
    growth: Growth = "sudden" if steps else "gradual"
    if steps:
        # An early, harmless step, such as another `eps`, is not blamed for a large gap.
        least = min(tolerance, max(lasting[number] for number in steps) / _STEP)
        first = next(number for number in steps if lasting[number] >= least)
    else:
        first = next(iter(large), -1)
    layers = [LayerGap(own[n].layer, own[n].is_input, gap) for n, gap in lasting.items()]
    if first < 0:
        return Parting(layers, None, None)
    return Parting(layers, list(lasting).index(first), growth)


def _lasting(
    own: Sequence[Activation], gaps: Sequence[float], ends: Mapping[int, float]
) -> dict[int, float]:
    onward, lasting = dict(ends), {}
    for number in reversed(range(len(own))):
        if number in onward:
            # An output's own gap is exact, while a sample may miss a few wrong elements.
            gap = ends[number] if number in ends else min(gaps[number], onward[number])
            lasting[number] = gap
            for parent in own[number].parents:
                onward[parent] = max(onward.get(parent, 0.0), gap)
    return dict(reversed(lasting.items()))


def _with_summaries(
    own: Sequence[Activation], others: Sequence[Activation], rounding: float
) -> list[float]:
    """Each gap, also where the other model has the values in another order, or fused otherwise."""
    known: dict[int, list[Summary]] = {}
    for _, summary in _runs(others):
        known.setdefault(summary.numel, []).append(summary)
    loose: dict[int, float] = {}
    for numbers, summary in _runs(own):
        gap = min(map(summary.gap, known.get(summary.numel, ())), default=1.0)
        loose.update({number: min(gap, loose.get(number, gap)) for number in numbers})
    gaps: list[float] = []
    levels: list[float] = []  # the gap so far, among the activations that were recognised
    for number, one in enumerate(own):
        level = max((levels[parent] for parent in one.parents), default=0.0)
        # Unrelated activations have similar summaries too, so only a close one is believed.
        is_close = loose.get(number, 1.0) <= min(max(4 * level, rounding, _SUMMARY_NOISE), 0.02)
        gaps.append(min(loose[number], max(level, rounding)) if is_close else min(one.gap, 1.0))
        levels.append(gaps[-1] if gaps[-1] < UNRELATED else level)
    return gaps


def _runs(activations: Sequence[Activation]) -> Iterator[tuple[list[int], Summary]]:
    """Each summary, and that of each two or three layers in a row that have the same input."""
    siblings: dict[tuple[int, ...], list[tuple[int, Summary]]] = {}
    for number, one in enumerate(activations):
        if one.summary:
            row = siblings.setdefault(tuple(one.parents), [])
            row.append((number, one.summary))
            for length in range(1, min(len(row), 3) + 1):
                numbers, summaries = zip(*row[-length:], strict=True)
                yield list(numbers), merged(summaries)
