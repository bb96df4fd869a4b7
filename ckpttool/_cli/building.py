"""Making a click command from a function: it parses, calls and prints."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import click

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import Call, Reader, become_reader
from ckpttool._base.options import SETTINGS, Setting, flag, name_for, showing_options
from ckpttool._base.results import Result, SomeFailed
from ckpttool._base.values import at_most_one, path_of, several
from ckpttool._cli.manual import Command
from ckpttool._cli.printing import (
    COULD_NOT_RUN,
    DONE,
    FAILED,
    expect_user_code,
    give_up_stdout,
    reserve_stdout,
    show,
)
from ckpttool._ops.operation import call_of, signature_of

if TYPE_CHECKING:
    from ckpttool._plot.output import Drawable, PictureOutput


class _Text(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """Text that the function checks for itself. Here the shell only learns how to complete it."""

    name = "text"

    def __init__(self, setting: Setting) -> None:
        self._setting = setting

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if self._setting.kind not in ("key", "pair"):
            return str(value)
        # Keys are UTF-8, even where the locale is ASCII.
        return str(value).encode("utf-8", "surrogateescape").decode("utf-8", "surrogateescape")

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> Any:
        from click.shell_completion import CompletionItem

        if self._setting.kind in ("path", "spec"):
            return click.Path().shell_complete(ctx, param, incomplete)
        return [
            CompletionItem(one) for one in self._setting.completions if one.startswith(incomplete)
        ]


def built(name: str, command: Command) -> click.Command:
    module, _, attribute = command.function.partition(":")
    function = inspect.unwrap(getattr(importlib.import_module(module), attribute))
    parameters = signature_of(function).parameters
    positional = dict(zip(parameters, command.arguments.split(), strict=False))
    params: list[click.Parameter] = [_argument(*pair) for pair in positional.items()]
    for parameter, own in parameters.items():
        if option := name_for(parameter):
            is_required = own.default is own.empty and parameter not in positional
            params.append(_flag(option, parameter, name, is_required=is_required))
    params += (_flag(option, f"show_{option}", name) for option in showing_options(name))

    def callback(**parsed: Any) -> int:
        showing = {option: parsed.pop(f"show_{option}") for option in showing_options(name)}
        arguments = _arguments(parsed, positional)
        sources = [one for place in positional for one in several(arguments[place])]
        return _called(name, function, arguments, showing, sources)

    return click.Command(name, params=params, callback=callback, help=command.help)


def _argument(parameter: str, metavar: str) -> click.Argument:
    return click.Argument(
        [f"{parameter}_in_place"],
        metavar=metavar,
        type=_Text(SETTINGS["output"]),
        required=not metavar.startswith("["),
        nargs=-1 if metavar.endswith("...") else 1,
    )


def _flag(option: str, parameter: str, command: str, *, is_required: bool = False) -> click.Option:
    setting = SETTINGS[option]
    names = [*["-o"] * (option == "output"), flag(option), parameter]
    text, _, default = setting.other_helps.get(command, setting.help).partition("  [")
    text += " Repeatable." * setting.is_repeated + f"  [{default}" * bool(default)
    if not setting.metavar:
        return click.Option(names, is_flag=True, help=text)
    return click.Option(
        names,
        type={"count": int, "integer": int, "number": float}.get(setting.kind, _Text(setting)),
        metavar=setting.metavar,
        nargs=2 if setting.kind == "pair" else 1,
        multiple=setting.is_repeated,
        required=is_required,
        help=text,
    )


def _arguments(parsed: dict[str, Any], positional: Mapping[str, str]) -> dict[str, Any]:
    """Return the arguments that were given, so that the function's defaults hold for the rest."""
    arguments = {}
    for parameter, metavar in positional.items():
        value, as_flag = parsed.pop(f"{parameter}_in_place"), parsed.pop(parameter, None)
        if name_for(parameter):  # it may be given in either way
            at_most_one(**{metavar.strip("[]"): value, parameter: as_flag})
            if value is None and (value := as_flag) is None:
                raise click.UsageError(
                    f"give {metavar.strip('[]')}, in its place or with {flag(parameter)}"
                )
        arguments[parameter] = None if value == () else value
    for parameter, value in parsed.items():
        if value is not None and value is not False and value != ():
            is_negated = (name_for(parameter) or "").startswith("no_")
            arguments[parameter] = False if is_negated else value
    return arguments


def _called(
    name: str,
    function: Callable[..., Result],
    arguments: dict[str, Any],
    showing: Mapping[str, Any],
    sources: Sequence[str],
) -> int:
    parameters, call = signature_of(function).parameters, call_of(function, arguments)
    reserve_stdout()
    if name in ("compare", "identify") or any(
        SETTINGS[option.name].kind == "spec" for option in call.given
    ):
        expect_user_code()
    if "progress" in parameters:
        arguments["progress"] = sys.stderr.isatty() and not showing["quiet"]
    is_silent = False
    if "distributed" in parameters:
        from ckpttool._run.workers.launch import torchrun_rank

        arguments["distributed"], member = True, torchrun_rank()
        if is_silent := member is not None and member.rank > 0:
            give_up_stdout()  # the ranks share one, which must hold a single JSON object
    become_reader(Reader(True, call))  # for good, as an error is worded after this has ended
    is_drawn = showing.get("plot") is not None and not is_silent
    picture = _picture_output(showing["plot"], sources, call) if is_drawn else None
    try:
        result, errors = function(**arguments), []
    except SomeFailed as error:
        result, errors = error.result, [*error.errors, error]
    last_lines = []
    try:
        last_lines += [picture.write(cast("Drawable", result))] if picture else []
    except CheckpointError as error:  # the work is done, so its report is still shown
        errors.append(error)
    if not is_silent:
        show(result, errors, name, showing, last_lines)
    return COULD_NOT_RUN if errors else DONE if result.ok else FAILED


def _picture_output(path: str, sources: Sequence[str], call: Call) -> "PictureOutput":
    """Check the picture's file against all else that the command names."""
    from ckpttool._io.guard import Guard
    from ckpttool._io.output import Destination
    from ckpttool._plot.output import PictureOutput

    written = call.options("output", "save_recipe")
    read = [one for one in call.given if SETTINGS[one.name].kind == "path" and one not in written]
    inputs = [*map(path_of, sources), *(one.values[0] for one in read)]
    # A run's folder is the usual place for its picture, and no other file there is replaced.
    guard = Guard(one for one in inputs if not os.path.isdir(one))
    others = [Destination(path=one.values[0]) for one in written]
    return PictureOutput(Destination(path=path_of(path, "plot"), guard=guard), others)
