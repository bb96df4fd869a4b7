"""The entry point: finding the command, and turning every failure into a message and a code."""

import gc
import importlib
import io
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

import click

import ckpttool
from ckpttool._cli.outcome import COULD_NOT_RUN, DONE, INTERRUPTED, show_error
from ckpttool._core.errors import CheckpointError

COMMANDS = ("inspect", "fix", "diff", "validate", "convert", "average")


class _Commands(click.Group):
    """Imports a command only when it is named."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"ckpttool._cli.{cmd_name}").command
        return command


@click.group("ckpttool", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(ckpttool.__version__, message="ckpttool %(version)s")
def cli() -> None:
    """Make a PyTorch checkpoint load, and prove that it loaded right.

    \b
    Examples:
      ckpttool fix swa_model.pth
      ckpttool diff swa_model.pth last_epoch_model.pth

    Exit codes: 0 done, same or fits; 1 differs, does not fit or failed validation; 2 could not
    run; 130 interrupted.
    """


def run(arguments: Sequence[str]) -> int:
    """Run one command line, and return its exit code."""
    try:
        # Not `cli.main`, which has its own exit codes for Ctrl-C and closed pipes.
        with cli.make_context("ckpttool", list(arguments) or ["--help"]) as context:
            code: int = cli.invoke(context)
        return code
    except click.exceptions.Exit:
        return DONE if arguments else COULD_NOT_RUN
    except BrokenPipeError:  # while printing --help
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return DONE
    except (Exception, KeyboardInterrupt) as error:
        command = next((word for word in arguments[:1] if word in COMMANDS), None)
        show_error(_explained(error, command), command, as_json="--json" in arguments)
        return INTERRUPTED if isinstance(error, KeyboardInterrupt) else COULD_NOT_RUN


def _explained(error: BaseException, command: str | None) -> CheckpointError:
    if isinstance(error, CheckpointError):
        return error
    if isinstance(error, KeyboardInterrupt):
        return CheckpointError("interrupted", code="interrupted")
    if isinstance(error, click.ClickException):
        hint = f"see `ckpttool {command} --help`" if command else "see `ckpttool --help`"
        return CheckpointError(" ".join(error.format_message().split()), code="usage", hint=hint)
    if isinstance(error, FileNotFoundError):
        return CheckpointError(
            f"there is no file {error.filename}", code="not-found", hint="check the path"
        )
    if isinstance(error, MemoryError):
        return CheckpointError(
            "out of memory", code="out-of-memory", hint="free some, and try again"
        )
    if isinstance(error, OSError):
        return CheckpointError(f"the system refused: {error}", code="system")
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = f"internal error: {type(error).__name__}: {error} ({frame.filename}:{frame.lineno})"
    return CheckpointError(
        message, code="internal", hint="this is a fault in ckpttool; please report it"
    )


def _interrupt(*_: object) -> NoReturn:
    # A second signal must not cut short the clean-up that the first one starts.
    for number in _STOPPING:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


_STOPPING = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]


def main() -> NoReturn:
    for number in _STOPPING:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _interrupt)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # non-ASCII keys, in an ASCII locale
            stream.reconfigure(errors="backslashreplace")
    if sys.argv[1:2] != ["validate"]:  # a large file's records are many, and none is garbage
        gc.disable()
    code = run(sys.argv[1:])
    gc.freeze()  # spares the interpreter a last walk over them
    sys.exit(code)
