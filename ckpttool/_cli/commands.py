"""Finding the command, and turning every failure into a message and a code."""

import contextvars
import os
import sys
from collections.abc import Sequence

import click

import ckpttool
from ckpttool._base import interrupts, urls
from ckpttool._base.errors import OUR_FAULT, CheckpointError, bad_argument, restated
from ckpttool._base.hints import Reader, become_reader
from ckpttool._cli.building import built
from ckpttool._cli.manual import COMMANDS
from ckpttool._cli.printing import COULD_NOT_RUN, DONE, discard, restored, show_error
from ckpttool._ops.operation import as_our_error

_COMPLETE = "_CKPTTOOL_COMPLETE"


class _Commands(click.Group):
    """Imports a command only when it is named."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return built(cmd_name, COMMANDS[cmd_name]) if cmd_name in COMMANDS else None


@click.group("ckpttool", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(ckpttool.__version__, message="ckpttool %(version)s")
def cli() -> None:
    """Make a PyTorch checkpoint load, and prove that it loaded right.

    \b
    Examples:
      ckpttool fix swa_model.pth
      ckpttool diff swa_model.pth last_epoch_model.pth

    Exit codes: 0 done, same or fits; 1 differs, does not fit, failed validation, has no
    mapping or is unsound; 2 could not run; 130 interrupted.
    """


def run(arguments: Sequence[str], *, owns_process: bool = False) -> int:
    """Run one command line, and return its exit code.

    If it `owns_process`, signals stop it, and stdout stays the report's alone until the exit.
    """
    if owns_process and (instruction := os.environ.get(_COMPLETE)):
        from click.shell_completion import shell_complete

        return shell_complete(cli, {}, "ckpttool", _COMPLETE, instruction)
    return contextvars.copy_context().run(_run, arguments, owns_process)


def _run(arguments: Sequence[str], owns_process: bool) -> int:
    arguments = list(map(urls.without_secrets, arguments))  # before a usage error can quote one
    become_reader(Reader(is_shell=True))
    command = next((word for word in arguments[:1] if word in COMMANDS), None)
    with restored(owns_process):
        try:
            if owns_process:
                interrupts.allow()
            # Not `cli.main`, which has its own exit codes for Ctrl-C and closed pipes.
            with cli.make_context("ckpttool", _expanded(arguments) or ["--help"]) as context:
                code: int = cli.invoke(context)
            interrupts.finish_regardless()
            return code
        except click.exceptions.Exit:
            return DONE if arguments else COULD_NOT_RUN
        except BrokenPipeError:  # while printing --help
            discard(sys.stdout)
            return DONE
        except (Exception, KeyboardInterrupt) as raised:
            interrupts.finish_regardless()
            error = _explained(KeyboardInterrupt() if interrupts.has_arrived() else raised, command)
        show_error(error, command, as_json="--json" in arguments)
        return interrupts.EXIT_CODE if error.code == "interrupted" else COULD_NOT_RUN


def _expanded(arguments: Sequence[str]) -> list[str]:
    """Expand patterns of file names on Windows, whose shells leave that to the program."""
    if sys.platform != "win32" or not arguments or arguments[0] not in COMMANDS:
        return list(arguments)
    import glob

    command = cli.get_command(click.Context(cli), arguments[0])
    options = [p for p in (command.params if command else ()) if isinstance(p, click.Option)]
    arity = {flag: option.nargs for option in options if not option.is_flag for flag in option.opts}
    words, values_left = [], 0
    for word in arguments:
        if values_left or word.startswith("-"):  # `--exclude 'head.*'` is about keys
            words.append(word)
            values_left = values_left - 1 if values_left else arity.get(word, 0)
        else:
            path = os.path.expanduser(word)
            words += [path] if os.path.exists(path) else sorted(glob.glob(path)) or [path]
    return words


def _explained(error: BaseException, command: str | None) -> CheckpointError:
    see_help = f"see `ckpttool {command} --help`" if command else "see `ckpttool --help`"
    if isinstance(error, CheckpointError):
        return restated(error, hint=see_help) if error.code == "usage" and not error.hint else error
    if isinstance(error, KeyboardInterrupt):
        return CheckpointError("interrupted", code="interrupted")
    if isinstance(error, click.ClickException):
        return bad_argument(" ".join(error.format_message().split()), see_help)
    if isinstance(error, FileNotFoundError | RecursionError):
        return as_our_error(error)
    if isinstance(error, MemoryError):
        return CheckpointError(
            "out of memory", code="out-of-memory", hint="free some, and try again"
        )
    if isinstance(error, OSError):
        return CheckpointError(f"the system refused: {error}", code="system")
    import traceback

    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = f"internal error: {type(error).__name__}: {error} ({frame.filename}:{frame.lineno})"
    return CheckpointError(message, code="internal", hint=OUR_FAULT)
