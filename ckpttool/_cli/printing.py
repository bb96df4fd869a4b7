"""Printing a report or an error, as text or as JSON, on streams that may be closed or full."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TextIO

import click

from ckpttool._base.errors import CheckpointError, error_json
from ckpttool._base.hints import hint_lines
from ckpttool._base.notes import Note, notes_json
from ckpttool._base.results import Result, finite
from ckpttool._base.text import printable, wrapped

# Keeping stdout for the report alone, and writing to streams that may be closed or full.


class _Reserved:
    stream: TextIO | None = None  # the real stdout, once descriptor 1 leads to stderr
    copy: TextIO | None = None  # the same, if it had to be opened anew
    is_for_good = False


def report_stream() -> TextIO:
    return _Reserved.stream or sys.stdout


def reserve_stdout() -> None:
    """Send to stderr whatever else is printed: by the user's code, in C, or by child processes."""
    sys.stdout.flush()
    _Reserved.stream = sys.stdout
    if sys.stdout is sys.__stdout__:  # else whoever runs the command captures it elsewhere
        _Reserved.stream = _Reserved.copy = open(  # noqa: SIM115
            os.dup(1), "w", encoding=_Reserved.stream.encoding, errors="backslashreplace"
        )
    os.dup2(2, 1)
    sys.stdout = sys.stderr


def give_up_stdout() -> None:
    """Send the report to stderr too, since another process has the same stdout."""
    _Reserved.stream = sys.stderr


def expect_user_code() -> None:
    """The user's code may print as late as the exit, from a hook or a thread."""
    _Reserved.is_for_good = True


@contextlib.contextmanager
def restored(owns_process: bool) -> Iterator[None]:
    """Flush the streams after the block, and undo `reserve_stdout` if nothing may print later."""
    stdout, saved, _Reserved.is_for_good = sys.stdout, os.dup(1), False
    try:
        yield
    finally:
        for stream in (stdout, sys.stderr):
            try:
                stream.flush()
            except (OSError, ValueError):
                discard(stream)  # or Python would try again as it exits, and change the exit code
        if not (owns_process and _Reserved.is_for_good):
            os.dup2(saved, 1)
            if _Reserved.copy:
                _Reserved.copy.close()
            sys.stdout, _Reserved.stream, _Reserved.copy = stdout, None, None
        os.close(saved)


def write(text: str, stream: TextIO) -> None:
    """Print `text`. Only a report that is lost, on a full disk say, is an error."""
    try:
        click.echo(text, stream)
    except OSError as error:
        discard(stream)
        # `| head` has seen enough, and the exit code still tells the result.
        if stream is not sys.stderr and not isinstance(error, BrokenPipeError):
            raise LostReport(f"cannot write the report: {error.strerror}") from None


class LostReport(CheckpointError):
    def __init__(self, message: str) -> None:
        hint = "send it elsewhere; any output file has been written"
        super().__init__(message, code="system", hint=hint)


def discard(stream: TextIO) -> None:
    with contextlib.suppress(OSError, ValueError), open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), stream.fileno())


# Printing a report or an error, as text or as JSON.

DONE, FAILED, COULD_NOT_RUN = 0, 1, 2
SCHEMA = 1

_COLOURS = {
    "error:": "red", "does not fit:": "red", "differs:": "red", "failed:": "red",
    "inconclusive:": "red",
    "warning:": "yellow",
    "wrote ": "green", "same:": "green", "fits:": "green", "passed:": "green", "ported:": "green",
    "winner:": "green",
    "hint:": "cyan", "  hint:": "cyan", "  try:": "cyan",
}  # fmt: skip


def show(
    result: Result,
    errors: Sequence[CheckpointError],
    command: str,
    showing: Mapping[str, Any],
    last_lines: Sequence[str],
) -> None:
    """Print a result. Of the `errors` that left it standing, JSON has only the last."""
    if showing["json"]:
        error = error_json(errors[-1]) if errors else None
        _show_json(command, result.ok and not errors, error, result.notes, result._json())
        return
    if not showing["quiet"]:
        lines = result._all_lines() if showing.get("all") else result._lines()
        _show_lines([*lines, *last_lines], to_stderr=False)
    for failure in errors:
        show_error(failure, command, as_json=False)


def show_error(error: CheckpointError, command: str | None, *, as_json: bool) -> None:
    fields, diff = error_json(error), getattr(error, "diff", None)
    if as_json and not isinstance(error, LostReport):
        notes, result = ([], None) if diff is None else (diff.notes, diff._json())
        with contextlib.suppress(LostReport):  # then stderr gets the error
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
    write(text, report_stream())


def _show_lines(lines: Sequence[str], *, to_stderr: bool) -> None:
    stream = sys.stderr if to_stderr else report_stream()
    shown = [printable(line) for line in lines]
    if stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
        shown = [_coloured(line) for line in shown]
    write("\n".join(shown), stream)


def _coloured(line: str) -> str:
    for start, colour in _COLOURS.items():
        if line.startswith(start):
            return click.style(start, fg=colour, bold=True) + line[len(start) :]
    return line
