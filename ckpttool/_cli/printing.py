"""Printing a report or an error, as text or as JSON."""

import contextlib
import math
import os
import sys
from collections.abc import Sequence
from typing import Any

import click

from ckpttool._base.errors import CheckpointError
from ckpttool._base.notes import Note, hint_lines
from ckpttool._base.text import printable, wrapped
from ckpttool._cli import streams
from ckpttool._report.report import Report, error_json, notes_json

DONE, FAILED, COULD_NOT_RUN = 0, 1, 2
SCHEMA = 1

_COLOURS = {
    "error:": "red", "does not fit:": "red", "differs:": "red", "failed:": "red",
    "inconclusive:": "red",
    "warning:": "yellow",
    "wrote ": "green", "same:": "green", "fits:": "green", "passed:": "green", "ported:": "green",
    "hint:": "cyan", "  hint:": "cyan", "  try:": "cyan",
}  # fmt: skip


def show(report: Report, command: str, *, as_json: bool, quiet: bool) -> None:
    if report.silent:
        return
    if as_json:
        error = error_json(report.errors[-1]) if report.errors else None
        _show_json(command, report.ok, error, report.notes, report.result())
        return
    if not quiet:
        _show_lines(report.lines(), to_stderr=False)
    for failure in report.errors:
        show_error(failure, command, as_json=False)


def show_error(error: CheckpointError, command: str | None, *, as_json: bool) -> None:
    fields = error_json(error)
    message, hint = fields["message"], fields["hint"]
    found = error.diff._findings if hasattr(error, "diff") else None
    if found:
        from ckpttool._diff.report import lines as diff_lines
        from ckpttool._report.findings import diff_json
    if as_json and not isinstance(error, streams.LostReport):
        notes, result = (found.notes, diff_json(found)) if found else ([], None)
        with contextlib.suppress(streams.LostReport):  # then stderr gets the error
            _show_json(command, False, fields, notes, result)
            return
    if sys.stderr.isatty():
        lines = wrapped(message, "error: ") + hint_lines(hint)
    else:  # in a log, whole lines are easier to search
        lines = [f"error: {message}", *([f"hint: {hint}"] if hint else [])]
    _show_lines(lines + (diff_lines(found) if found else []), to_stderr=True)


def _show_json(
    command: str | None, ok: bool, error: Any, notes: Sequence[Note], result: Any
) -> None:
    import json

    document = {
        "schema": SCHEMA,
        "command": command,
        "ok": ok,
        "error": error,
        "notes": notes_json(notes),
        "result": result,
    }
    try:
        text = json.dumps(document, allow_nan=False)
    except ValueError:
        text = json.dumps(_finite(document))
    streams.write(text, streams.report_stream())


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings that `float()` reads."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return [_finite(item) for item in value] if isinstance(value, (list, tuple)) else value


def _show_lines(lines: Sequence[str], *, to_stderr: bool) -> None:
    stream = sys.stderr if to_stderr else streams.report_stream()
    shown = [printable(line) for line in lines]
    if stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
        shown = [_coloured(line) for line in shown]
    streams.write("\n".join(shown), stream)


def _coloured(line: str) -> str:
    for start, colour in _COLOURS.items():
        if line.startswith(start):
            return click.style(start, fg=colour, bold=True) + line[len(start) :]
    return line
