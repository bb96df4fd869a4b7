"""What makes a function an operation, which Python calls and a command stands for."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from ckpttool._base.errors import CheckpointError, no_such_file
from ckpttool._base.hints import Call, Reader, read_by
from ckpttool._base.notes import warn_about
from ckpttool._base.options import SETTINGS, Option, name_for, showing_options
from ckpttool._base.results import Result
from ckpttool._base.spec import import_path
from ckpttool._base.values import bad_value, is_path, path_of
from ckpttool._io.suffixes import names_a_folder
from ckpttool._weights.rules import KeyRules, Keys, checked_keys

if TYPE_CHECKING:
    from typing_extensions import Unpack

_Parameters = ParamSpec("_Parameters")
_Returned = TypeVar("_Returned")


def operation(
    *, warns: bool = False
) -> Callable[[Callable[_Parameters, _Returned]], Callable[_Parameters, _Returned]]:
    """Check the arguments, and let hints repeat them. One that `warns` does so for each doubt.

    The function's `**keys` become the keywords of `checked_keys`. A command calls the bare
    function, `__wrapped__`, since it words errors and doubts for itself.
    """

    def decorate(function: Callable[_Parameters, _Returned]) -> Callable[_Parameters, _Returned]:
        @functools.wraps(function)
        def run(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Returned:
            try:
                arguments = signature.bind(*args, **kwargs).arguments
            except TypeError as error:
                raise TypeError(f"{function.__name__}(): {error}") from None
            call = call_of(function, arguments)
            with read_by(Reader(False, call)), import_path.restored():
                try:
                    result = function(*args, **kwargs)
                except CheckpointError as error:
                    if (diff := getattr(error, "diff", None)) is not None:
                        vars(diff)["_call"] = call
                    raise
                except (FileNotFoundError, RecursionError) as error:
                    raise as_our_error(error) from None
            if isinstance(result, Result):
                vars(result)["_call"] = call
                warn_about(result.notes if warns else ())
            return result

        signature = vars(run)["__signature__"] = signature_of(function)
        return run

    return decorate


def as_our_error(error: FileNotFoundError | RecursionError) -> CheckpointError:
    if isinstance(error, FileNotFoundError):
        return no_such_file(error)
    return CheckpointError("the checkpoint nests too deeply to be handled", code="limit")


@functools.cache
def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Return the function's signature, with `**keys` spelt out."""
    signature = inspect.signature(function)
    parameters = dict(signature.parameters)
    if parameters.pop("keys", None):
        parameters.update(inspect.signature(checked_keys).parameters)
    return signature.replace(parameters=list(parameters.values()))


def call_of(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Call:
    """Record what hints may repeat of a call, and refuse a bad number or switch."""
    parameters = signature_of(function).parameters
    names = {parameter: name for parameter in parameters if (name := name_for(parameter))}
    given = [
        option
        for parameter, value in arguments.items()
        if parameter in names and value is not parameters[parameter].default
        for option in _options(names[parameter], value)
    ]
    name = function.__name__.partition("_file")[0]
    takes = frozenset([*names.values(), *showing_options(name)])
    first: Any = next(iter(arguments.values()), None)
    files = list(first) if isinstance(first, (list, tuple)) else [first]
    is_alone = len(files) == 1 and arguments.get("b") is None and "from" not in takes
    file = path_of(files[0]) if is_alone and is_path(files[0]) else None
    paths: list[Any] = [one for one in (*files, arguments.get("source")) if is_path(one)]
    is_folder = bool(file and names_a_folder(file))
    return Call(name, takes, tuple(given), file, is_folder, path_of(paths[0]) if paths else None)


def _options(name: str, value: Any) -> Iterator[Option]:
    """Yield an argument as uses of its option, if a flag could say it, unlike a live model."""
    setting = SETTINGS[name]
    if not setting.metavar:
        if isinstance(value, str):  # "false" would be true
            raise bad_value(name, value, "True or False")
        yield from [Option(name)] * (bool(value) != name.startswith("no_"))
        return
    if isinstance(value, Mapping) and setting.kind in ("pair", "argument"):
        pairs = value.items()
        value = list(pairs) if setting.kind == "pair" else [f"{k}={v!r}" for k, v in pairs]
    is_listed = setting.is_repeated and isinstance(value, (list, tuple))
    for one in value if is_listed else [] if value is None else [value]:
        if setting.kind in ("count", "integer", "number"):
            _check_number(name, one)
        elif setting.kind == "pair" and isinstance(one, (list, tuple)):
            yield Option(name, tuple(map(str, one)))
            continue
        if setting.kind in ("path", "spec") and is_path(one):
            yield Option(name, (path_of(one),))
        elif isinstance(one, (str, Real)) and setting.kind != "pair":
            yield Option(name, (str(one),))


def _check_number(name: str, value: Any) -> None:
    kind = SETTINGS[name].kind
    is_whole = isinstance(value, Integral) and (kind != "count" or int(value) > 0)
    is_number = isinstance(value, Real) and math.isfinite(value) if kind == "number" else is_whole
    if not is_number or isinstance(value, bool):
        wanted = {"count": "a whole number from 1 up", "integer": "a whole number"}
        raise bad_value(name, value, wanted.get(kind, "a finite number"))


def key_rules(**keys: Unpack[Keys]) -> KeyRules:
    """Check the `Keys`, and read the recipe."""
    rules, recipe = checked_keys(**keys), keys.get("recipe")
    if recipe is None:
        return rules
    from ckpttool._weights.recipes.files import recipe_from

    named: Any = recipe
    return rules._replace(recipe=recipe_from(path_of(named) if is_path(named) else named))
