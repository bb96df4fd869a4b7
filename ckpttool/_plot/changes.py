"""Which layers moved, and where keys do not match: a row for each module, in the model's order."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ckpttool._base.keys import fold, is_index, leaf, parent, pattern
from ckpttool._base.text import counted
from ckpttool._conventions.norms import STATISTICS
from ckpttool._plot.sheet import (
    BLACK,
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PURPLE,
    RED,
    ROW,
    SKY,
    Heading,
    format_ticks,
    heading_alone,
    in_prose,
    name_rows,
    percent,
    remark_on_rows,
    sheet,
    stress_row,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FEWEST_ROWS, _MOST_ROWS, _DEEPEST = 10, 36, 12
_MOST_DOTS = 60  # in a row, evenly chosen by size

# The changes that have no distance, with their words and colours.
_FAULTS = {
    "missing": ("missing", RED),
    "unexpected": ("unexpected", ORANGE),
    "shape": ("of another shape", PURPLE),
    "dtype": ("of another dtype", GREEN),
    "not finite": ("with NaN or infinity", BLACK),
    "value": ("with other values", GREY),
}


class KeyChange(Protocol):
    @property
    def key(self) -> str: ...
    @property
    def kind(self) -> str: ...
    @property
    def max_abs(self) -> float | None: ...
    @property
    def rel_l2(self) -> float | None: ...


class _Found(NamedTuple):
    sizes: Mapping[str, int]  # of the keys whose distances are drawn
    moved: Mapping[str, float]  # those of them that differ
    faults: Mapping[str, str]
    hidden: frozenset[str]  # running statistics that differ, and are not drawn

    def mean(self, keys: Iterable[str]) -> float:
        """The relative change, weighted by elements, as in the text report."""
        sizes = {key: self.sizes.get(key, 0) for key in keys}
        total = sum(sizes.values()) or 1
        return sum(self.moved.get(key, 0) * (size / total) for key, size in sizes.items())

    def layers(self, keys: Iterable[str]) -> dict[str, float]:
        members: dict[str, list[str]] = {}
        for key in filter(self.sizes.get, keys):
            members.setdefault(parent(key) or key, []).append(key)
        return {layer: self.mean(own) for layer, own in members.items()}

    def most_moved(self) -> str:
        layers = self.layers(self.sizes)
        return max(layers, key=layers.__getitem__)


def draw_changes(verdict: str, changes: Sequence[KeyChange], sizes: Mapping[str, int]) -> Figure:
    """`sizes` has the elements of each floating tensor whose values were compared."""
    if not changes:
        title = "No layer moved" if sizes else "All keys and shapes match"
        return heading_alone(Heading(title, [verdict]))
    found = _sorted_out(changes, sizes)
    rows = _rows(_in_order({**sizes, **found.faults, **dict.fromkeys(sorted(found.hidden))}))
    details = [verdict]
    if found.hidden:
        details.append(
            f"not drawn: {counted(len(found.hidden), 'running statistic')} with other values"
        )
    panels = [_distances] * bool(found.moved) + [_counts] * bool(found.faults)
    with sheet(Heading(_title(found, rows), details), ROW * len(rows) + 1.2) as figure:
        widths = [2, 1][: len(panels)]
        grid = figure.subplots(1, len(panels), squeeze=False, sharey=True, width_ratios=widths)
        name_rows(grid[0, 0], [name for name, _ in rows])
        for axes, panel in zip(grid[0], panels, strict=True):
            panel(axes, found, [keys for _, keys in rows])
            axes.grid(axis="x")
            axes.tick_params(axis="y", length=0)
        if any(axes.get_legend_handles_labels()[1] for axes in grid[0]):
            figure.legend(loc="outside lower center", ncols=4)
    return figure


def _sorted_out(changes: Sequence[KeyChange], sizes: Mapping[str, int]) -> _Found:
    moved, faults = {}, {}
    for one in changes:
        if one.max_abs is not None and not math.isfinite(one.max_abs):
            faults[one.key] = "not finite"
            continue
        if one.rel_l2 and sizes.get(one.key):
            moved[one.key] = one.rel_l2
        if one.kind != "value" or one.key not in moved:
            faults[one.key] = one.kind
    # Running statistics always move most, so they would hide what was learnt.
    is_learnt = any(leaf(key) not in STATISTICS for key in moved)
    undrawn = [key for key, kind in faults.items() if kind == "value" and moved]
    hidden = {key for key in (*undrawn, *(moved if is_learnt else ())) if leaf(key) in STATISTICS}
    # A bias that was all zeros has no size to go by, so the rest of its layer speaks for it.
    measured = {parent(k) for k, one in moved.items() if one < math.inf and k not in hidden}
    from_zero = {k for k, one in moved.items() if one == math.inf and parent(k) in measured}
    drawn = {
        key: size
        for key, size in sizes.items()
        if key not in from_zero and not (is_learnt and leaf(key) in STATISTICS)
    }
    return _Found(
        drawn,
        {
            key: min(one, 1e30) if one < math.inf else 1.0
            for key, one in moved.items()
            if key in drawn
        },
        {key: kind for key, kind in faults.items() if key not in hidden or kind != "value"},
        frozenset(hidden),
    )


def _title(found: _Found, rows: Sequence[tuple[str, Sequence[str]]]) -> str:
    parts = []
    if kinds := Counter(found.faults.values()):
        texts = [f"{counted(count, 'key')} {_FAULTS[kind][0]}" for kind, count in kinds.items()]
        places = [in_prose(name) for name, keys in rows if any(key in found.faults for key in keys)]
        parts.append(", ".join(texts) + f", in {' and '.join(places)}" * (len(places) < 3))
    if found.moved:
        layers, most = found.layers(found.sizes), found.most_moved()
        moved = [layer for layer, change in layers.items() if change]
        subject = f"{len(moved):,} of {counted(len(layers), 'layer')} moved"
        names = dict.fromkeys(map(leaf, moved))
        if all(leaf(key) in STATISTICS for key in found.moved):
            subject = "Only running statistics moved"
        elif len(names) <= 2 < len(moved) < len(layers) and not any(map(is_index, names)):
            subject += f", all named {' or '.join(names)}"  # as after a LoRA
        leader = in_prose(most) + " most" * (len(moved) > 1)
        parts.append(f"{subject}: {leader}, by {percent(layers[most])}")
    return "; ".join(parts)


def _in_order(keys: Iterable[str]) -> list[str]:
    """Keep the keys' order, but put a module's together, and `layers.2` before `layers.10`."""
    seen: dict[tuple[int, str], int] = {}

    def place(key: str) -> list[tuple[int, int]]:
        path, at = [], -1
        for segment in key.split(".", _DEEPEST):
            number = int(segment) if is_index(segment) else -1
            at = seen.setdefault((at, segment if number < 0 else "#"), len(seen))
            path.append((at, number))
        return path

    return sorted(keys, key=place)


def _rows(keys: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Group the keys by module, as deep as fits. Where too many are alike, neighbours join."""
    modules: dict[str, list[str]] = {}
    for depth in range(1, _DEEPEST):
        deeper: dict[str, list[str]] = {}
        for key in keys:
            deeper.setdefault(".".join((parent(key) or key).split(".")[:depth]), []).append(key)
        if len(deeper) > _MOST_ROWS and len(modules) >= _FEWEST_ROWS:
            break
        if len(modules := deeper) > _MOST_ROWS:
            break
    runs = [list(run) for _, run in itertools.groupby(modules, pattern)]
    runs = runs if len(runs) <= _MOST_ROWS else [list(modules)]
    size = next(
        size
        for size in itertools.count(max(len(modules) // _MOST_ROWS, 1))
        if sum(math.ceil(len(run) / size) for run in runs) <= _MOST_ROWS
    )
    joined = (run[at : at + size] for run in runs for at in range(0, len(run), size))
    return [(_name(paths), [key for path in paths for key in modules[path]]) for paths in joined]


def _name(paths: Sequence[str]) -> str:
    (name, own), *others = fold(paths)
    return f"{name} and {len(paths) - len(own):,} more" if others else name


def _distances(axes: Axes, found: _Found, rows: Sequence[Sequence[str]]) -> None:
    means = list(map(found.mean, rows))
    layers, most = list(map(found.layers, rows)), found.most_moved()
    dots = [
        (change, row)
        for row, own in enumerate(layers)
        if len(own) > 1 and (moved := sorted(filter(None, own.values())))
        for change in moved[:: -math.ceil(len(moved) / _MOST_DOTS)]
    ]
    colours = [BLUE if most in own else SKY for own in layers]
    label = "the module's mean" if dots else None
    axes.barh(range(len(rows)), means, 0.7, color=colours, label=label)
    stress_row(axes, colours.index(BLUE), BLUE)
    if dots:
        x, y = zip(*dots, strict=True)
        axes.plot(x, y, "o", ms=3.5, color=BLACK, alpha=0.6, mew=0, label="a layer that moved")
    remarks = [_remark(found, keys, mean) for keys, mean in zip(rows, means, strict=True)]
    remark_on_rows(axes, remarks, [BLACK if mean else GREY for mean in means])
    axes.set(xlim=(0, None), xlabel="relative change")
    axes.locator_params(axis="x", nbins=5)
    format_ticks(axes.xaxis, percent)


def _remark(found: _Found, keys: Sequence[str], mean: float) -> str:
    if mean:
        return percent(mean)
    if any(key in found.faults for key in keys):
        return ""
    return "same" if found.hidden.isdisjoint(keys) else "only statistics"


def _counts(axes: Axes, found: _Found, rows: Sequence[Sequence[str]]) -> None:
    counts, ends = [Counter(map(found.faults.get, keys)) for keys in rows], [0] * len(rows)
    for kind, (words, colour) in _FAULTS.items():
        if any(widths := [own[kind] for own in counts]):
            axes.barh(range(len(rows)), widths, 0.7, left=ends, color=colour, label=words)
            ends = [end + width for end, width in zip(ends, widths, strict=True)]
    remark_on_rows(axes, [counted(end, "key") if end else "" for end in ends], [BLACK] * len(rows))
    axes.set(xlim=(0, 1.03 * max(ends)), xlabel="keys")
    axes.locator_params(axis="x", integer=True, nbins=5)
