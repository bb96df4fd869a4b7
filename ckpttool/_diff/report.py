"""A diff as text. The default fits a screen."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ckpttool._base.notes import hint_lines, note_lines
from ckpttool._base.options import (
    either,
    flag,
    hint_for_command,
    is_available,
    on_command_line,
    phrase,
    spelt,
)
from ckpttool._base.text import bar, clipped, counted, shape_text, table, wrapped
from ckpttool._diff import chart
from ckpttool._diff.changes import Cause, Change, Findings

_CAUSES, _CHART_ROWS = 6, 10
_LONGEST_FLAGS = 300  # characters
_PORT = either(
    "with the old model's code, ckpttool.port(old_model, model, batch) finds the mapping by "
    "running both",
    "with the old model's code, `ckpttool port` finds the mapping by running both, and proves it",
)
_TOO_LONG = "the rules are too long to show; load_into takes them with auto=True"
_SAVING = f"{flag('save_recipe')} recipe.toml"


def for_python(diff: Findings) -> str:
    notes = [line for note in diff.notes for line in note_lines(note)]
    return "\n".join(notes + lines(diff, as_flags=False))


def lines(diff: Findings, *, everything: bool = False, as_flags: bool = True) -> list[str]:
    """The verdict, the causes and the chart; the notes are the caller's to place."""
    text = wrapped(verdict(diff))
    # Python has no way to ask for more, so it gets every cause.
    causes = diff.causes if everything or not as_flags else diff.causes[:_CAUSES]
    for cause in causes:
        text += _cause_lines(cause, everything, as_flags)
    if more := len(diff.causes) - len(causes):
        text.append(f"- {counted(more, 'more cause')}; {_lists_all()} lists them")
    if hint := _next_step(diff):
        text += _hint(hint_for_command(hint) if as_flags else str(hint), "")
    rows = chart.by_module(diff.changes, diff.sizes, None if everything else _CHART_ROWS)
    if len(rows) > 1:
        largest = chart.scale(max(change for _, change in rows))
        cells = [
            (
                label if everything else clipped(label, 44),
                f"{change:.2g}" if change else "same",
                bar(change / largest),
            )
            for label, change in rows
        ]
        text += ["", *table(cells, ("module", "rel. change", f"0 to {largest:g}".ljust(18)), "lrl")]
    if everything and diff.changes:
        headers = "key", "change", "a", "b", "max abs", "rel. L2"
        text += ["", *table([_change_row(change) for change in diff.changes], headers, "llllrr")]
    return text


def verdict(diff: Findings) -> str:
    kinds = Counter(change.kind for change in diff.changes)
    counts = ", ".join(
        f"{count:,} {kind}" if len(kinds) > 1 else kind for kind, count in kinds.items()
    )
    keys = counted(diff.keys, "key")
    share = f"{len(diff.changes):,} of {keys} ({counts})"
    if diff.values_compared:
        if diff.ok:
            return f"same: {diff.a} and {diff.b} agree in all {keys}"
        return f"differs: {diff.a} against {diff.b}, in {share}"
    if diff.ok:
        once = " once normalized" if not diff.is_as_stored else ""
        return f"fits: {diff.a} loads into {diff.b}{once} ({keys}; values not compared)"
    return f"does not fit: {diff.a} into {diff.b}, in {share}"


def _next_step(diff: Findings) -> str | None:
    """What takes all of the advice at once, where flags would not do or would be many."""
    causes = [cause for cause in diff.causes if cause.code not in ("value", "dtype")]
    safe, adapted = ([c for c in causes if c.is_taken(adapt=adapt)] for adapt in (False, True))
    if any(cause.code == "several-copies" for cause in causes):
        return None
    if not adapted:
        is_open = any(c.certainty == "guess" and c.code != "averaged-copy" for c in causes)
        return _PORT if is_open else None
    saving = either(f"`ckpttool diff {_SAVING}`", _SAVING)
    if not is_available("save_recipe"):
        saving = f"`ckpttool diff {_SAVING}`"
    if not diff.is_target:
        template = "{} writes these steps, and {recipe} applies them to any such file"
        return phrase(template, saving) if safe else None
    if len(adapted) < len(causes):
        template = "{} writes what has one reading as steps, and the rest as comments"
        return phrase(template, saving) if safe and not diff.is_repaired else None
    name = "auto" if len(safe) == len(causes) else "adapt"
    call = either(f"load_into(..., {name}=True)", f"`ckpttool fix {flag(name)}`")
    purpose = "all of this" if name == "auto" else "all of this, for transfer learning"
    review = either("", f"; {_SAVING} writes the steps for review" * is_available("save_recipe"))
    is_mixed = len({bool(cause.options) for cause in causes}) > 1
    start = "what to try above mends only a part; " * is_mixed
    return phrase("{}{} does {}{}", start, call, purpose, review)


def _cause_lines(cause: Cause, everything: bool, as_flags: bool) -> list[str]:
    worded = on_command_line if as_flags else str
    labels: list[str] = [cause.certainty] * (bool(cause.remedy) or cause.certainty == "guess")
    labels += ["lossy"] * cause.lossy
    text = wrapped(cause.message + (f" [{', '.join(labels)}]" if labels else ""), "- ")
    flags = worded(spelt(cause.options))
    if not as_flags and any(option.name == "fold" for option in cause.options):
        flags = f"recipe={list(cause.steps)!r}"
    if len(flags) > _LONGEST_FLAGS and not everything and not cause.lossy:
        too_long = f"the flags are too long to show, but {_lists_all()} has them"
        text += wrapped(too_long if as_flags else _TOO_LONG, "  ")
    elif flags:
        text.append(f"  try: {flags}")
    return text + _hint(
        cause.advice and (hint_for_command if as_flags else str)(cause.advice), "  "
    )


def _hint(text: str | None, indent: str) -> list[str]:
    """One with a whole command in it is not wrapped, so that it can be pasted."""
    if text and re.search(r"`ckpttool \w+ [^-`]", text):
        return hint_lines(text, indent)
    return wrapped(text, f"{indent}hint: ", f"{indent}  ") if text else []


def _lists_all() -> str:
    return flag("all" if is_available("all") else "json")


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
