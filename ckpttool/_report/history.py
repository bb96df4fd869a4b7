"""The history of a run, as text and as JSON."""

import os
from glob import escape
from typing import Any

from ckpttool._base.notes import hint_lines, lines_of
from ckpttool._base.text import bar, clipped, counted, shell_word, table, wrapped
from ckpttool._diff.chart import scale
from ckpttool._ops.runs.history import History
from ckpttool._ops.runs.row import Row
from ckpttool._report.report import Report, error_json


def history_report(found: History) -> Report:
    first = next((row for row in found.rows if row.is_sound is False), None)
    last = next((row for row in reversed(found.rows) if row.is_sound), None)
    jump = next((at for at, row in enumerate(found.rows) if row.is_jump), 0)
    calm = next((row for row in reversed(found.rows[:jump]) if row.is_sound), None)

    def lines() -> list[str]:
        text = [*_table(found), *lines_of(found.notes), *_verdict(found, first)]
        if calm and calm is not last:
            text.append(f"last file before a jump: {calm.path}")
        return [*text, f"last sound file: {last.path}" if last else "no file is sound"]

    return Report(
        ok=first is None,
        notes=found.notes,
        lines=lines,
        result=lambda: {
            "files": [_row_json(row) for row in found.rows],
            "first_unsound": first and first.path,
            "first_layer": first and first.first_layer,
            "before_jump": calm and calm.path,
            "last_sound": last and last.path,
        },
    )


def _table(found: History) -> list[str]:
    """The bars leave out the jumps and what is unsound, beside which all else would vanish."""
    rows = found.rows
    shared = os.path.commonprefix([row.path.rstrip("/") for row in rows])  # noqa: RUF071
    folder = shared[: max(shared.rfind("/"), shared.rfind(os.sep)) + 1]
    usual = [row.moved for row in rows if row.moved and row.is_sound and not row.is_jump]
    full = scale(max(usual, default=0))
    counters = [
        (place, name)
        for place, name in enumerate(("epoch", "step"))
        if any(row.counters[place] is not None for row in rows)
    ]
    cells = [
        (
            row.path[len(folder) :],
            *("" if row.counters[at] is None else f"{row.counters[at]}" for at, _ in counters),
            "" if row.moved is None else f"{row.moved:.2g}",
            bar((row.moved or 0) / full, 10) + ">" * ((row.moved or 0) > full),
            clipped(row.layer or "", 36),
            _remark(row),
        )
        for row in rows
    ]
    headers = "file", *(name for _, name in counters), "moved", f"0 to {full:g}", "most in", "state"
    return table(cells, headers, "l" + "r" * (len(counters) + 1) + "lll")


def _remark(row: Row) -> str:
    if row.error:
        return "passed over" if row.is_passed_over else row.error.code
    found = row.not_finite.values()
    counts = {"NaN": sum(one.nans for one in found), "inf": sum(one.infinities for one in found)}
    said = [f"{count:,} {what}" for what, count in counts.items() if count]
    return ", ".join(said + ["jump"] * row.is_jump) or "ok"


def _verdict(found: History, first: Row | None) -> list[str]:
    if first is None:
        count = sum(bool(row.is_sound) for row in found.rows)
        return [f"passed: no NaN, infinity or damage in {counted(count, 'file')}"]
    start = f"first unsound file: {first.path}"
    if first.error:
        said = error_json(first.error)
        return [start, *wrapped(said["message"], "  "), *hint_lines(said["hint"], "  ")]
    key, own = next(iter(first.not_finite.items()))
    others = f", the first of {len(first.not_finite):,} such tensors" * (len(first.not_finite) > 1)
    text = [start, *wrapped(f"{'NaN' if own.nans else 'infinity'} in {key}{others}", "  ")]
    is_everywhere = all(key in row.not_finite for row in found.rows if not row.error)
    if is_everywhere and not own.nans and key != first.first_layer:
        text += hint_lines(f"if that is by design, pass --exclude {shell_word(escape(key))}", "  ")
    return text


def _row_json(row: Row) -> dict[str, Any]:
    return {
        "path": row.path,
        "sound": row.is_sound,
        "epoch": row.counters.epoch,
        "step": row.counters.step,
        "moved": row.moved,
        "layer": row.layer,
        "layer_moved": row.layer_moved,
        "jump": row.is_jump,
        "not_finite": [
            {"key": key, "nan": found.nans, "inf": found.infinities}
            for key, found in row.not_finite.items()
        ],
        "error": row.error and error_json(row.error),
    }
