"""What a checkpoint holds, as text and as JSON."""

from collections.abc import Mapping
from typing import Any

from ckpttool._base.notes import lines_of
from ckpttool._base.text import (
    LONGEST_PATH,
    byte_size,
    clipped,
    counted,
    listed,
    table,
    tie_text,
    wrapped,
)
from ckpttool._io.registry import title_of
from ckpttool._ops.inspect import Inspection, ModuleTotals, SetSummary
from ckpttool._ops.value_stats import Statistics, merged
from ckpttool._report.report import Report
from ckpttool._tensor.tree import summary

_MOST_PARTS, _MOST_SETS, _MOST_MODULES, _MOST_TIES = 20, 3, 24, 2


def inspect_report(found: Inspection, depth: int | None) -> Report:
    return Report(
        ok=True, notes=found.notes, lines=lambda: _lines(found, depth), result=lambda: _json(found)
    )


def _lines(found: Inspection, depth: int | None) -> list[str]:
    lines = [f"{found.name}: {title_of(found.format)}, {byte_size(found.file_bytes)}"]
    if found.header:
        lines += wrapped(
            listed([f"{key}={value}" for key, value in found.header.items()]), "metadata: "
        )
    if found.blockers:
        lines += wrapped(listed(found.blockers, 8), "weights_only=True would stop at: ")
    if [(part.path, part.is_weights) for part in found.parts] not in ([], [(".", True)]):
        first = sorted(found.parts, key=lambda part: not part.is_weights)[:_MOST_PARTS]
        shown = first if len(found.parts) > _MOST_PARTS else found.parts
        rows = [
            (
                part.path if part.is_weights else clipped(part.path, LONGEST_PATH),
                clipped(part.content, 42),
            )
            for part in shown
        ]
        lines += [
            "",
            *table(rows, ("--select", "holds")),
            *_more(len(found.parts) - len(shown), "--json"),
        ]
    for weights in found.sets[:_MOST_SETS]:
        lines += ["", *_set_lines(weights, depth)]
    lines += _more(len(found.sets) - _MOST_SETS, "--select")
    if found.crcs_checked is not None:
        checked = f"all {found.crcs_checked:,} match" if found.crcs_checked else "none was checked"
        lines.append(f"CRCs: {checked}")
    return lines + lines_of(found.notes)


def _more(count: int, flag: str) -> list[str]:
    return [f"and {count:,} more; see {flag}"] if count > 0 else []


def _set_lines(weights: SetSummary, depth: int | None) -> list[str]:
    plan, total, statistics = weights.plan, weights.total, weights.statistics
    where = "weights" if plan.selected == "." else plan.selected
    size = f"{counted(len(total.keys), 'tensor')}, {counted(total.elements, 'parameter')}"
    lines = wrapped(f"{where}: {size} (buffers too), {byte_size(total.nbytes)}")
    facts = {
        "wrappers": " > ".join(plan.wrappers) or "none",
        "dtypes": _tally(weights.dtypes),
        "devices": _tally(weights.devices),
    }
    lines += [line for name, text in facts.items() if text for line in wrapped(text, f"{name}: ")]
    lines += [f"tied: {tie_text(group)}" for group in weights.ties[:_MOST_TIES]]
    lines += _more(len(weights.ties) - _MOST_TIES, "--json")
    shown = weights.modules if depth else weights.modules[:_MOST_MODULES]
    if statistics is None:
        rows = [
            (
                m.name if depth else clipped(m.name, 42),
                f"{len(m.keys):,}",
                f"{m.elements:,}",
                byte_size(m.nbytes),
            )
            for m in shown
        ]
        lines += table(rows, ("module", "tensors", "parameters", "size"), "lrrr")
    else:
        headers = "module", "params", "min", "max", "mean", "NaN", "Inf"
        lines += table([_statistics_row(m, weights, depth) for m in shown], headers, "lrrrrrr")
    return lines + _more(len(weights.modules) - len(shown), "--depth")


def _tally(counts: Mapping[str, int]) -> str:
    return listed(
        [f"{name} ({count:,})" if len(counts) > 1 else name for name, count in counts.items()], 8
    )


def _statistics_row(
    module: ModuleTotals, weights: SetSummary, depth: int | None
) -> tuple[str, ...]:
    statistics, entries = weights.statistics or {}, weights.plan.weights.entries
    keys = [key for key in module.keys if key in statistics]
    # A step counter would swamp the range of the weights beside it.
    found = merged(
        statistics[k] for k in [k for k in keys if entries[k].dtype.kind != "int"] or keys
    )
    numbers = ("-" if n is None else f"{n:.3g}" for n in (found.minimum, found.maximum, found.mean))
    name = module.name if depth else clipped(module.name, 22)
    return name, f"{module.elements:,}", *numbers, f"{found.nans:,}", f"{found.infinities:,}"


def _json(found: Inspection) -> dict[str, Any]:
    return {
        "input": found.name,
        "format": found.format,
        "file_bytes": found.file_bytes,
        "metadata": dict(found.header),
        "weights_only_blockers": list(found.blockers),
        "crcs_checked": found.crcs_checked,
        "parts": [
            {"path": p.path, "holds": p.content, "is_weights": p.is_weights} for p in found.parts
        ],
        "weights": [_set_json(weights) for weights in found.sets],
    }


def _set_json(weights: SetSummary) -> dict[str, Any]:
    def totals(module: ModuleTotals) -> dict[str, int]:
        return {"tensors": len(module.keys), "parameters": module.elements, "bytes": module.nbytes}

    statistics = weights.statistics or {}
    return {
        "path": weights.plan.selected,
        "wrappers": list(weights.plan.wrappers),
        **totals(weights.total),
        "dtypes": dict(weights.dtypes),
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
