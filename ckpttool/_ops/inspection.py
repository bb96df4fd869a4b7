"""The result of `inspect`, as text and as JSON."""

from __future__ import annotations

import functools
import math
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from ckpttool._base.hints import named, said
from ckpttool._base.keys import parent
from ckpttool._base.notes import Note, lines_of
from ckpttool._base.results import Result
from ckpttool._base.text import (
    LONGEST_PATH,
    byte_size,
    clipped,
    counted,
    first_that_fit,
    listed,
    printable,
    table,
    tie_text,
    wrapped,
)
from ckpttool._io.registry import title_of
from ckpttool._tensor.lazy import AnyTensor
from ckpttool._tensor.tree import summary
from ckpttool._weights.finding.select import ambiguous
from ckpttool._weights.plan import Plan

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ckpttool._tensor.blocks.statistics import Statistics

_MOST_PARTS, _MOST_SETS, _MOST_MODULES, _MOST_TIES = 20, 3, 24, 2
_NARROWEST = 60  # columns; below that the rows may wrap


class TensorInfo(NamedTuple):
    shape: tuple[int, ...] | None  # None where the file does not say
    dtype: str | None


class Part(NamedTuple):
    path: str
    content: str
    is_weights: bool


class ModuleTotals(NamedTuple):
    """One module, or a run of repeated ones, with its totals. A tied tensor counts once."""

    name: str
    keys: Sequence[str]
    elements: int
    nbytes: int


class SetSummary(NamedTuple):
    plan: Plan
    total: ModuleTotals
    modules: Sequence[ModuleTotals]
    dtypes: Mapping[str, int]  # tensors of each
    devices: Mapping[str, int]
    ties: Sequence[Sequence[str]]
    schemes: Mapping[str, int]  # quantized layers of each
    statistics: Mapping[str, Statistics] | None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Inspection(Result):
    """What a checkpoint holds. ``str()`` gives the report.

    Attributes:
        tensors: Each key of the weights, unwrapped, with its ``shape`` and ``dtype``. Where the
            file has several sets of weights and none was selected, this raises.
        format: The file's format, such as ``"torch-zip"``.
        notes: What `fix` would say about the weights.
    """

    name: str
    format: str
    file_bytes: int
    header: Mapping[str, str]
    blockers: Sequence[str]
    parts: Sequence[Part]
    paths: Sequence[str]  # of all sets of weights
    sets: Sequence[SetSummary]  # the first of those
    depth: int | None
    crcs_checked: int | None  # None without `stats`
    notes: Sequence[Note]

    @property
    def ok(self) -> bool:
        return True  # it only looks

    @functools.cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        if self.paths[1:]:
            raise ambiguous(self.name, self.paths, "select")
        return {
            key: TensorInfo(value.shape, value.dtype.name if value.dtype else None)
            for weights in self.sets
            for key, value in weights.plan.weights.entries.items()
            if isinstance(value, AnyTensor)
        }

    def plot(self) -> Figure:
        """Draw where the parameters are. This needs the extra ``plot``."""
        from ckpttool._plot.parameters import draw_parameters

        sets = {one.plan.selected: _bars(one, self.depth) for one in self.sets}
        return draw_parameters(self._first_line, sets)

    @property
    def _first_line(self) -> str:
        return f"{self.name}: {title_of(self.format)}, {byte_size(self.file_bytes)}"

    def _lines(self) -> list[str]:
        lines = [self._first_line]
        if self.header:
            lines += wrapped(
                listed([f"{key}={value}" for key, value in self.header.items()]), "metadata: "
            )
        if self.blockers:
            lines += wrapped(listed(self.blockers, 8), "weights_only=True would stop at: ")
        if [(part.path, part.is_weights) for part in self.parts] not in ([], [(".", True)]):
            first = sorted(self.parts, key=lambda part: not part.is_weights)[:_MOST_PARTS]
            shown = first if len(self.parts) > _MOST_PARTS else self.parts
            rows = [
                (
                    part.path if part.is_weights else clipped(part.path, LONGEST_PATH),
                    clipped(part.content, 42),
                )
                for part in shown
            ]
            lines += [
                "",
                *table(rows, (said(named("select")), "holds")),
                *_more(len(self.parts) - len(shown), "json"),
            ]
        most = len(self.sets) if self.format == "pipeline" else _MOST_SETS
        for weights in self.sets[:most]:
            lines += ["", *_set_lines(weights, self.depth)]
        lines += _more(len(self.sets) - most, "select")
        if (count := self.crcs_checked) is not None:
            lines.append(f"CRCs: all {count:,} match" if count else "CRCs: none was checked")
        return lines + lines_of(self.notes)

    def _json(self) -> dict[str, Any]:
        return {
            "input": self.name,
            "format": self.format,
            "file_bytes": self.file_bytes,
            "metadata": dict(self.header),
            "weights_only_blockers": list(self.blockers),
            "crcs_checked": self.crcs_checked,
            "parts": [
                {"path": p.path, "holds": p.content, "is_weights": p.is_weights} for p in self.parts
            ],
            "weights": [_set_json(weights) for weights in self.sets],
        }


def _bars(weights: SetSummary, depth: int | None) -> list[tuple[str, int]]:
    """Each module's parameters. A Sequential that folds into a row or two gives each layer's."""
    modules, layers = [(one.name, one.elements) for one in weights.modules], dict[str, int]()
    if depth or len(modules) > 3:
        return modules
    repeats = {key for group in weights.ties for key in group[1:]}
    for key in weights.total.keys:
        count = 0 if key in repeats else weights.plan.weights.entries[key].numel
        layers[parent(key) or key] = layers.get(parent(key) or key, 0) + count
    return list(layers.items()) if len(layers) <= _MOST_MODULES else modules


def _more(count: int, name: str) -> list[str]:
    return [f"and {count:,} more; see {said(named(name))}"] if count > 0 else []


def _set_lines(weights: SetSummary, depth: int | None) -> list[str]:
    plan, total, statistics = weights.plan, weights.total, weights.statistics
    where = "weights" if plan.selected == "." else plan.selected
    size = f"{counted(len(total.keys), 'tensor')}, {counted(total.elements, 'parameter')}"
    lines = wrapped(f"{where}: {size} (buffers too), {byte_size(total.nbytes)}")
    facts = {
        "wrappers": " > ".join(plan.wrappers) or "none",
        "dtypes": _tally(weights.dtypes),
        "quantized": listed([f"{k} ({counted(n, 'layer')})" for k, n in weights.schemes.items()]),
        "devices": _tally(weights.devices),
    }
    lines += [line for name, text in facts.items() if text for line in wrapped(text, f"{name}: ")]
    lines += [f"tied: {tie_text(group)}" for group in weights.ties[:_MOST_TIES]]
    lines += _more(len(weights.ties) - _MOST_TIES, "json")
    shown = weights.modules if depth else weights.modules[:_MOST_MODULES]
    if statistics is None:
        headers: tuple[str, ...] = "module", "tensors", "parameters", "size"
        rows: list[tuple[str, ...]] = [
            (m.name, f"{len(m.keys):,}", f"{m.elements:,}", byte_size(m.nbytes)) for m in shown
        ]
    else:
        headers = "module", "params", "min", "max", "mean", "NaN", "Inf"
        rows = [_statistics_row(module, weights) for module in shown]
    shapes = [_shapes(module, plan) for module in shown]
    lines += _fitted_table(rows, headers, shapes, has_whole_names=bool(depth))
    return lines + _more(len(weights.modules) - len(shown), "depth")


def _shapes(module: ModuleTotals, plan: Plan) -> list[str]:
    """The different shapes of its tensors, the largest first: `64x3x7x7`."""
    shapes = filter(None, dict.fromkeys(plan.weights.entries[key].shape for key in module.keys))
    return ["x".join(map(str, shape)) for shape in sorted(shapes, key=math.prod, reverse=True)]


def _fitted_table(
    rows: Sequence[Sequence[str]],
    headers: Sequence[str],
    shapes: Sequence[Sequence[str]],
    *,
    has_whole_names: bool,
) -> list[str]:
    """A table as wide as the terminal, at most. The names and the shapes share what is left."""
    if not rows:
        return []
    align = "l" + "r" * (len(headers) - 1)
    numbers = len(table([row[1:] for row in rows], headers[1:], align[1:])[1])
    room = max(shutil.get_terminal_size().columns, _NARROWEST) - numbers - 4
    longest = max(len(headers[0]) + 2, *(len(printable(row[0])) for row in rows))
    first_shapes = max(len("shapes") + 2, *(len(first_that_fit(own[:2], 20)) for own in shapes))
    width = longest if has_whole_names else min(longest, max(room - first_shapes, 22))
    cells = [(clipped(printable(row[0]), width), *row[1:]) for row in rows]
    if room - width < len("shapes") + 2 and not has_whole_names:
        return table(cells, headers, align)
    texts = (
        first_that_fit(own, max(room - width, first_shapes * has_whole_names)) for own in shapes
    )
    cells = [(*row, text) for row, text in zip(cells, texts, strict=True)]
    return table(cells, (*headers, "shapes"), align + "l")


def _tally(counts: Mapping[str, int]) -> str:
    return listed(
        [f"{name} ({count:,})" if len(counts) > 1 else name for name, count in counts.items()], 8
    )


def _statistics_row(module: ModuleTotals, weights: SetSummary) -> tuple[str, ...]:
    from ckpttool._tensor.blocks.statistics import merged

    statistics, entries = weights.statistics or {}, weights.plan.weights.entries
    keys = [key for key in module.keys if key in statistics]
    # A step counter would swamp the range of the weights beside it.
    found = merged(
        statistics[k] for k in [k for k in keys if entries[k].dtype.kind != "int"] or keys
    )
    numbers = ("-" if n is None else f"{n:.3g}" for n in (found.minimum, found.maximum, found.mean))
    return module.name, f"{module.elements:,}", *numbers, f"{found.nans:,}", f"{found.infinities:,}"


def _set_json(weights: SetSummary) -> dict[str, Any]:
    def totals(module: ModuleTotals) -> dict[str, int]:
        return {"tensors": len(module.keys), "parameters": module.elements, "bytes": module.nbytes}

    statistics = weights.statistics or {}
    return {
        "path": weights.plan.selected,
        "wrappers": list(weights.plan.wrappers),
        **totals(weights.total),
        "dtypes": dict(weights.dtypes),
        "quantized": dict(weights.schemes),
        "devices": dict(weights.devices),
        "ties": [list(group) for group in weights.ties],
        "modules": [{"name": module.name, **totals(module)} for module in weights.modules],
        "entries": [
            {"key": key, **summary(value), "stats": _statistics_json(statistics.get(key))}
            for key, value in weights.plan.weights.entries.items()
        ],
    }


def _statistics_json(found: Statistics | None) -> dict[str, Any] | None:
    if found is None:
        return None
    return {
        "min": found.minimum,
        "max": found.maximum,
        "mean": found.mean,
        "nan": found.nans,
        "inf": found.infinities,
    }
