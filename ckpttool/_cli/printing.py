"""What a command hands back, and printing it as text or as JSON."""

import contextlib
import json
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import click

from ckpttool._base.errors import CheckpointError
from ckpttool._base.notes import Note, hint_lines
from ckpttool._base.text import printable, wrapped
from ckpttool._cli import streams

DONE, FAILED, COULD_NOT_RUN = 0, 1, 2
SCHEMA = 1

_COLOURS = {
    "error:": "red", "does not fit:": "red", "differs:": "red", "failed:": "red",
    "warning:": "yellow",
    "wrote ": "green", "same:": "green", "fits:": "green", "passed:": "green",
    "hint:": "cyan", "  hint:": "cyan", "  try:": "cyan",
}  # fmt: skip


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    """`result` and `lines` are functions, since a run needs only one of them."""

    ok: bool  # false exits 1
    result: Callable[[], Mapping[str, Any]]  # for --json
    lines: Callable[[], Sequence[str]]  # the report, with the notes where they belong in it
    notes: Sequence[Note] = field(default_factory=list)
    silent: bool = False  # another process reports, as rank 0 does under torchrun


def show(outcome: Report, command: str, *, as_json: bool, quiet: bool) -> None:
    if outcome.silent:
        return
    if as_json:
        _show_json(command, outcome.ok, None, outcome.notes, outcome.result())
    elif not quiet:
        _show_lines(outcome.lines(), to_stderr=False)


def show_error(error: CheckpointError, command: str | None, *, as_json: bool) -> None:
    from ckpttool._diff import report
    from ckpttool._report.json_fields import diff_json

    diff = getattr(error, "diff", None)
    if as_json and not isinstance(error, streams.LostReport):
        fields = {"code": error.code, "message": error.args[0], "hint": error.hint}
        notes, result = ([], None) if diff is None else (diff.notes, diff_json(diff))
        with contextlib.suppress(streams.LostReport):  # then stderr gets the error
            _show_json(command, False, fields, notes, result)
            return
    if sys.stderr.isatty():
        lines = wrapped(error.args[0], "error: ") + hint_lines(error.hint)
    else:  # in a log, whole lines are easier to search
        lines = [f"error: {error.args[0]}", *([f"hint: {error.hint}"] if error.hint else [])]
    _show_lines(lines + ([] if diff is None else report.lines(diff)), to_stderr=True)


def _show_json(
    command: str | None, ok: bool, error: Any, notes: Sequence[Note], result: Any
) -> None:
    document = {
        "schema": SCHEMA,
        "command": command,
        "ok": ok,
        "error": error,
        "notes": [
            {"code": n.code, "message": n.message, "level": n.level, "hint": n.hint} for n in notes
        ],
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
