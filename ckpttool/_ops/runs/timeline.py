"""What a picture calls each of a run's files."""

from collections.abc import Sequence

from ckpttool._ops.runs.order import Counters, short_names
from ckpttool._plot.sheet import Timeline


def timeline_of(paths: Sequence[str], counters: Sequence[Counters]) -> Timeline:
    """Use the epochs or the steps if they tell nearly all files apart, and else the names."""
    for unit, numbers in zip(Counters._fields, zip(*counters, strict=True), strict=True):
        if len(set(numbers) - {None}) > 0.75 * len(paths):
            return Timeline(unit, ["" if one is None else f"{one:,.10g}" for one in numbers])
    return Timeline("", short_names(paths))
