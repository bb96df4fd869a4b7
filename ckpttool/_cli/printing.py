"""Printing a report or an error, as text or as JSON."""

import contextlib
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import click

from ckpttool._base.errors import CheckpointError, error_json
from ckpttool._base.hints import hint_lines
from ckpttool._base.notes import Note, notes_json
from ckpttool._base.results import Result, finite
from ckpttool._base.text import printable, wrapped
from ckpttool._cli import streams

DONE, FAILED, COULD_NOT_RUN = 0, 1, 2
SCHEMA = 1

_COLOURS = {
    "error:": "red", "does not fit:": "red", "differs:": "red", "failed:": "red",
    "inconclusive:": "red",
    "warning:": "yellow",
    "wrote ": "green", "same:": "green", "fits:": "green", "passed:": "green", "ported:": "green",
    "hint:": "cyan", "  hint:": "cyan", "  try:": "cyan",
}  # fmt: skip


def show(
    result: Result, errors: Sequence[CheckpointError], command: str, showing: Mapping[str, bool]
) -> None:
    """`errors` are those of some inputs, and then their sum."""
    if showing["json"]:
        error = error_json(errors[-1]) if errors else None
        _show_json(command, result.ok, error, result.notes, result._json())
        return
    if not showing["quiet"]:
        _show_lines(result._all_lines() if showing.get("all") else result._lines(), to_stderr=False)
    for failure in errors:
        show_error(failure, command, as_json=False)


def show_error(error: CheckpointError, command: str | None, *, as_json: bool) -> None:
    fields, diff = error_json(error), getattr(error, "diff", None)
    if as_json and not isinstance(error, streams.LostReport):
        notes, result = ([], None) if diff is None else (diff.notes, diff._json())
        with contextlib.suppress(streams.LostReport):  # then stderr gets the error
            _show_json(command, False, fields, notes, result)
            return
    message, hint = fields["message"], fields["hint"]
    if sys.stderr.isatty():
        lines = wrapped(message, "error: ") + hint_lines(error.phrases[1])
    else:  # in a log, whole lines are easier to search
        lines = [f"error: {message}", *([f"hint: {hint}"] if hint else [])]
    if diff is not None:
        from ckpttool._diff.result import diff_lines

        lines += diff_lines(diff)
    _show_lines(lines, to_stderr=True)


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
        text = json.dumps(finite(document))
    streams.write(text, streams.report_stream())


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
