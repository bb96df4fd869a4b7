"""Relative change by module, so that frozen and retrained parts stand out."""

import math
from collections.abc import Mapping, Sequence

from ckpttool._base.keys import is_index, leaf, parent, ranges
from ckpttool._diff.changes import Change

Row = tuple[str, float]


def by_module(
    changes: Sequence[Change], sizes: Mapping[str, int], most_rows: int | None
) -> list[Row]:
    """Each module's mean relative L2 change, weighted by elements, as deep as the rows allow."""
    relative = {c.key: c.rel_l2 if math.isfinite(c.rel_l2) else 1.0 for c in changes if c.rel_l2}
    if relative.keys().isdisjoint(sizes):
        return []
    totals: dict[str, list[float]] = {}
    for key, size in sizes.items():
        total = totals.setdefault(parent(key) or key, [0.0, 0.0])
        total[0] += relative.get(key, 0.0) * size
        total[1] += size
    if most_rows is None:
        return [(path, change / size) for path, (change, size) in totals.items() if size]
    rows = _rows(totals, 1)
    for depth in range(2, min(6, max(path.count(".") for path in totals) + 1) + 1):
        deeper = _rows(totals, depth)
        if len(deeper) > most_rows:
            break
        rows = deeper
    if len(rows) > most_rows:
        shown = {label for label, _ in sorted(rows, key=lambda row: -row[1])[: most_rows - 1]}
        rest = [change for label, change in rows if label not in shown]
        rows = [row for row in rows if row[0] in shown] + [
            (f"{len(rest):,} more, at most", max(rest))
        ]
    return rows


def scale(largest: float) -> float:
    """The round number that a full bar stands for."""
    power = 10.0 ** math.floor(math.log10(largest)) if 1e-300 < largest < 1e300 else largest or 1.0
    return next(step * power for step in (1, 2, 5, 10) if step * power >= largest * (1 - 1e-9))


def _rows(totals: Mapping[str, list[float]], depth: int) -> list[Row]:
    merged: dict[str, list[float]] = {}
    for path, (change, size) in totals.items():
        total = merged.setdefault(".".join(path.split(".")[:depth]), [0.0, 0.0])
        total[0] += change
        total[1] += size
    rows = [(path, change / size) for path, (change, size) in merged.items() if size]
    # Numbered siblings fold where they changed alike, so a frozen run stays apart.
    runs: dict[tuple[str, object], list[Row]] = {}
    for path, change in rows:
        level = round(math.log10(change)) if change else None
        runs.setdefault((parent(path), level) if is_index(leaf(path)) else (path, path), []).append(
            (path, change)
        )
    return [_folded(run) for run in runs.values()]


def _folded(run: Sequence[Row]) -> Row:
    if len(run) == 1:
        return run[0]
    numbers = ranges(int(leaf(path)) for path, _ in run)
    return f"{parent(run[0][0])}.{numbers}".lstrip("."), sum(change for _, change in run) / len(run)
