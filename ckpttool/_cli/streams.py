"""Keeping stdout for the report alone, and writing to streams that may be closed or full."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TextIO

import click

from ckpttool._base.errors import CheckpointError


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
