"""A diff as text. The default fits a screen."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from ckpttool._base.notes import lines_of
from ckpttool._base.text import bar, clipped, counted, shape_text, shell_line, table, wrapped
from ckpttool._diff import chart
from ckpttool._diff.changes import Cause, Change, Diff

_CAUSES, _CHART_ROWS, _FLAG_WORDS = 6, 10, 36
# After any of these, stock torch would not load the file as it is stored.
_STEPS = {
    "unwrapped",
    "renamed",
    "prefix",
    "fitted",
    "reshaped",
    "tie-filled",
    "selected",
    "left-behind",
}


def full_text(diff: Diff) -> str:
    return "\n".join(lines_of(diff.notes) + lines(diff))


def lines(diff: Diff, *, everything: bool = False) -> list[str]:
    """The verdict, the causes and the chart; the notes are the caller's to place."""
    details = diff._details
    text = wrapped(verdict(diff))
    for cause in details.causes if everything else details.causes[:_CAUSES]:
        text += _cause_lines(cause, everything)
    if not everything and len(details.causes) > _CAUSES:
        text.append(f"- {counted(len(details.causes) - _CAUSES, 'more cause')}; --all lists them")
    rows = chart.by_module(diff.changes, details.sizes, None if everything else _CHART_ROWS)
    if len(rows) > 1:
        largest = max(change for _, change in rows) or 1.0
        cells = [
            (
                label if everything else clipped(label, 44),
                f"{change:.2g}" if change else "same",
                bar(change / largest),
            )
            for label, change in rows
        ]
        text += ["", *table(cells, ("module", "rel. change", ""), "lrl")]
    if everything and diff.changes:
        headers = "key", "change", "a", "b", "max abs", "rel. L2"
        text += ["", *table([_change_row(change) for change in diff.changes], headers, "llllrr")]
    return text


def verdict(diff: Diff) -> str:
    details = diff._details
    kinds = Counter(change.kind for change in diff.changes)
    counts = ", ".join(
        f"{count:,} {kind}" if len(kinds) > 1 else kind for kind, count in kinds.items()
    )
    keys = counted(details.keys, "key")
    share = f"{len(diff.changes):,} of {keys} ({counts})"
    if details.values_compared:
        if diff.ok:
            return f"same: {details.a} and {details.b} agree in all {keys}"
        return f"differs: {details.a} against {details.b}, in {share}"
    if diff.ok:
        once = " once normalized" if any(note.code in _STEPS for note in diff.notes) else ""
        return f"fits: {details.a} loads into {details.b}{once} ({keys}; values not compared)"
    return f"does not fit: {details.a} into {details.b}, in {share}"


def _cause_lines(cause: Cause, everything: bool) -> list[str]:
    text = wrapped(cause.message, "- ")
    if len(cause.flags) > _FLAG_WORDS and not everything:
        text.append("  it takes many flags to mend; --all prints them")
    elif cause.flags:
        text.append(f"  try: {shell_line(cause.flags)}")
    return text + (wrapped(cause.advice, "  hint: ", "    ") if cause.advice else [])


def _change_row(change: Change) -> tuple[str, ...]:
    numbers = (
        "" if number is None else f"{number:.3g}" for number in (change.max_abs, change.rel_l2)
    )
    return change.key, change.kind, _side(change.a), _side(change.b), *numbers


def _side(side: Mapping[str, Any] | None) -> str:
    if side is None:
        return "-"
    if "value" in side:
        return str(side["value"])
    return " ".join(filter(None, (side.get("layout"), side["dtype"], shape_text(side["shape"]))))
