"""Running the user's own code, named by a SPEC, and reporting its errors as theirs."""

import contextlib
import importlib
import importlib.util
import inspect
import os
import re
import symtable
import sys
import sysconfig
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import (
    register_module_forward_pre_hook,
    register_module_parameter_registration_hook,
)

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import Text, Words, named, option, phrase
from ckpttool._base.notes import ignoring_warnings
from ckpttool._base.options import SETTINGS
from ckpttool._base.spec import NAMES_AN_OBJECT, Spec, import_path
from ckpttool._base.text import listed
from ckpttool._torch.model_copy import copy_of, own_tensors
from ckpttool._torch.usercode import files, libraries
from ckpttool._torch.usercode.configs import call_with

# Finding the user's line among stack frames.

_PACKAGE = f"{Path(__file__).parents[2]}{os.sep}"
_NOT_USERS = (_PACKAGE, f"{Path(torch.__file__).parent}{os.sep}")
_PYTHON = (sysconfig.get_path("stdlib"), "<")


def current_line() -> str | None:
    """The innermost line of the model that is running now."""
    frames = list(traceback.walk_stack(inspect.currentframe()))
    # Beyond our outermost frame lies only whoever started us.
    while frames and not frames.pop()[0].f_code.co_filename.startswith(_PACKAGE):
        pass
    return _first_of_users(frames)


def raising_line(error: BaseException) -> str | None:
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}:{error.lineno}"
    return _first_of_users(reversed(list(traceback.walk_tb(error.__traceback__))))


def forward_line(module: nn.Module) -> str | None:
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    if code is None or not _is_users(code.co_filename):
        return None
    return f"{code.co_filename}:{code.co_firstlineno}"


def _first_of_users(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    lines = ((frame.f_code.co_filename, line) for frame, line in frames)
    return next((f"{file}:{line}" for file, line in lines if _is_users(file)), None)


def _is_users(file: str) -> bool:
    """Libraries of models count as the user's; torch, Python and this package do not."""
    installed = "site-packages" in file or "dist-packages" in file
    return not file.startswith(_NOT_USERS) and (installed or not file.startswith(_PYTHON))


def resolve(spec: Spec) -> Callable[..., Any]:
    """Import the callable that `spec` names."""
    if spec.live is not None:
        return _live(spec)
    found = _library_builder(spec) or _named_by(spec)
    if isinstance(found, ModuleType) or not callable(found):
        raise _bad(spec, f"is a {type(found).__name__}, not a callable", "name a function or class")
    return found


def constructor_of(spec: Spec) -> Callable[..., Any]:
    """As `resolve`, but for `hf:CLASS` the class itself, whose signature shows its config."""
    function, (library, _, name) = resolve(spec), spec.text.partition(":")
    is_ours = library == "hf" and function.__module__ == libraries.__name__
    return (libraries.transformers_class(name, spec) if is_ours else None) or function


def _named_by(spec: Spec) -> Any:
    location, name = _location_and_name(spec)
    path = Path(spec.named_in, location) if location.endswith(".py") else None
    if path and not os.path.isfile(path):
        raise _bad(spec, f"names no such file: {location}", "check the path of the file")
    import_path.put_first(spec.named_in)
    with blamed(spec):
        if path:
            found: Any = files.import_file(path.resolve())
        elif ":" in spec.text:
            found = importlib.import_module(location)
        else:
            found, name = _longest_module(spec.text)
    if not name:
        return _only_module_class(found, spec)
    for attribute in name.split("."):
        if not hasattr(found, attribute):
            raise _bad(spec, f"names nothing: {location} has no {name}", _similar(found, attribute))
        found = getattr(found, attribute)
    return found


def arguments_of(spec: Spec) -> dict[str, Any]:
    """Its arguments, with each `@package.module:name` replaced by the object of that name."""

    def resolved(value: Any) -> Any:
        if type(value) in (list, tuple) and any(isinstance(one, str) for one in value):
            return type(value)(map(resolved, value))
        if not (isinstance(value, str) and re.fullmatch(NAMES_AN_OBJECT, value)):
            return value
        own = Spec(spec.name, value[1:])
        own.named_in = spec.named_in
        return _named_by(own)

    return {name: resolved(value) for name, value in spec.arguments.items()}


def _live(spec: Spec) -> Callable[..., Any]:
    """Return what builds a live object. Only a class is sure to give a model that is not in use."""
    live = spec.live

    def copied(**arguments: Any) -> Any:
        model = live if isinstance(live, nn.Module) else call_with(live, arguments)
        if not isinstance(model, nn.Module):
            return model
        if any(one.is_meta for one in (*model.parameters(), *model.buffers())):
            return model  # nothing loads into it, and a copy would make up its values
        if any(one.is_meta for one in own_tensors(model)):
            raise ValueError("it cannot be copied, as an attribute is on the meta device")
        spec.originals.update((id(one), one) for one in model.modules())
        return copy_of(model)

    if spec.kind == "model" and callable(live) and not isinstance(live, type):
        return copied
    if spec.kind == "data" and not callable(live):
        return lambda: live
    if not callable(live):
        raise _bad(spec, "is not callable", "give a function, a class or a SPEC")
    return live  # type: ignore[no-any-return]


@contextlib.contextmanager
def only_copies_running(spec: Spec) -> Iterator[None]:
    """Refuse a copy that still calls the caller's own layers, whose weights are not the file's."""
    thread = threading.get_ident()

    def refuse(module: nn.Module, _: Any) -> None:
        if threading.get_ident() == thread and id(module) in spec.originals:
            hint = "give the model's class or its SPEC, so that a new one is built"
            raise _bad(spec, "cannot be copied: the copy calls the original's layers", hint)

    with contextlib.ExitStack() as stack:
        if spec.live is not None and not isinstance(spec.live, type):
            stack.enter_context(register_module_forward_pre_hook(refuse))
        yield


def _location_and_name(spec: Spec) -> tuple[str, str]:
    """Split a SPEC. Without a colon, `pkg.Class` and a model's `net.py` are understood too."""
    text = spec.text
    if text.endswith(".py") and spec.kind == "model":
        return text, ""
    is_dotted = all(map(str.isidentifier, text.split("."))) and not text.endswith(".py")
    location, _, name = text.rpartition("." if is_dotted else ":")
    if not location or not name:
        hint = "write package.module:callable or file.py:callable"
        others = {"model": ", timm:NAME, hf:CLASS or hf:FOLDER", "metric": ", accuracy or loss"}
        raise _bad(spec, "is not a SPEC", hint + others.get(spec.kind, ""))
    if "(" in name:
        advice = phrase("give each argument as {}", _an_argument(spec))
        raise _bad(spec, "has a call in it", advice if _has_arguments(spec) else "leave it out")
    return location, name


def _longest_module(dotted: str) -> tuple[ModuleType, str]:
    """Import as much of `a.b.c` as is a module, and return the rest."""
    first, *rest = dotted.split(".")
    module = importlib.import_module(first)
    while rest[1:] and hasattr(module, "__path__"):
        if not importlib.util.find_spec(name := f"{module.__name__}.{rest[0]}"):
            break
        module, rest = importlib.import_module(name), rest[1:]
    return module, ".".join(rest)


def _only_module_class(file: ModuleType, spec: Spec) -> type[torch.nn.Module]:
    classes = {
        value: name
        for name, value in reversed(vars(file).items())
        if isinstance(value, type)
        and issubclass(value, torch.nn.Module)
        and value.__module__ == file.__name__
    }
    if len(classes) == 1:
        return next(iter(classes))
    if not classes:
        raise _bad(spec, "defines no nn.Module", f"name what builds it, as in {spec.text}:build")
    names = list(classes.values())  # the last comes first, as it is usually the whole model
    hint = phrase("name one, such as {}", option(spec.name, f"{spec.text}:{names[0]}"))
    raise _bad(spec, f"defines {len(names)} module classes: {listed(names[::-1], 8)}", hint)


def _library_builder(spec: Spec) -> Callable[..., Any] | None:
    """Return the builder for `timm:NAME` or `hf:FOLDER`, unless a module has such a callable."""
    library, _, name = spec.text.partition(":")
    if spec.kind != "model" or library not in libraries.BUILDERS or not name:
        return None
    import_path.put_first(spec.named_in)
    if all(part.isidentifier() for part in name.split(".")) and _may_define(library, name, spec):
        with blamed(spec):
            found: Any = importlib.import_module(library)
        for attribute in name.split("."):
            found = getattr(found, attribute, None)
        if callable(found):
            return None
    with blamed(spec):
        return libraries.BUILDERS[library](name, spec)


def _may_define(library: str, name: str, spec: Spec) -> bool:
    """Importing a script that only happens to be called `hf.py` could start a training run."""
    if not libraries.is_installed(library):
        return False
    if library in sys.modules or not Path(spec.named_in, name, "config.json").is_file():
        return True
    origin = getattr(importlib.util.find_spec(library), "origin", None) or ""
    try:
        names = symtable.symtable(Path(origin).read_text("utf-8", "replace"), origin, "exec")
    except (OSError, SyntaxError, ValueError):
        return False
    wanted = (one for one in names.get_symbols() if one.get_name() == name.partition(".")[0])
    return any(one.is_assigned() or one.is_imported() for one in wanted)


def call(spec: Spec) -> Any:
    """Call what `spec` names with its arguments."""
    function, arguments = resolve(spec), arguments_of(spec)
    with blamed(spec):
        return call_with(function, arguments) if spec.kind == "model" else function(**arguments)


@contextlib.contextmanager
def blamed(spec: Spec) -> Iterator[None]:
    """Turn an exception from the user's code into an error that shows where it arose."""
    try:
        yield
    except libraries.Refused as refusal:
        raise _bad(spec, *refusal.args) from None
    except (Exception, SystemExit) as error:
        hint: Words = phrase("the error is in the code that {} names", named(spec.name))
        if isinstance(error, SystemExit):
            hint = 'put argument parsing and training under `if __name__ == "__main__":`'
        elif spec.kind == "optimizer" and not raising_line(error):
            hint = "name an optimizer's class, or a function that builds one from the model"
        elif spec.kind == "metric" and not raising_line(error):
            hint = (
                "name a function metric(output, batch), which gets the whole batch; or one "
                "without arguments that returns a torchmetrics metric"
            )
        elif isinstance(spec.live, nn.Module) and spec.kind == "model":
            hint = "it could not be copied; give its class or its SPEC"
        elif _has_arguments(spec) and not raising_line(error):
            hint = phrase("check the name, and the arguments given with {}", _an_argument(spec))
        raise _bad(spec, f"failed: {describe(error)}", hint) from error


def describe(error: BaseException) -> str:
    """One line: the exception, then the user's file and line where there is one."""
    text, where = one_line(error), raising_line(error)
    return f"{text} ({where})" if where else text


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}".removesuffix(": ")


def _similar(owner: object, name: str) -> str:
    import difflib

    close = difflib.get_close_matches(name, dir(owner))
    return f"did you mean {' or '.join(close)}?" if close else "check the last part of the name"


def _has_arguments(spec: Spec) -> bool:
    return f"{spec.name}_arg" in SETTINGS


def _an_argument(spec: Spec) -> Text:
    return option(f"{spec.name}_arg", "NAME=VALUE")


def _bad(spec: Spec, problem: str, hint: Words) -> CheckpointError:
    return CheckpointError(phrase("{} {}", spec.label, problem), code=f"bad-{spec.kind}", hint=hint)


# Building the model that `--model` names, with or without memory for its weights.


def build_model(spec: Spec) -> nn.Module:
    """The real model, as its constructor makes it."""
    model = call(spec)
    if not isinstance(model, nn.Module):
        raise CheckpointError(
            phrase("{} returned a {}, not an nn.Module", spec.label, type(model).__name__),
            code="bad-model",
            hint="name a model class, or a function that returns the model",
        )
    return model


def build_hollow_model(spec: Spec) -> nn.Module:
    """The model with its parameters on the meta device, where they take no memory."""
    resolve(spec)  # tensors made at import time must stay real
    # A factory that loads weights would warn once for each, about a device that we chose.
    with ignoring_warnings(".*copying from a non-meta parameter"):
        model = _build_as_hollow_as_possible(spec)
    # torch's orthogonal parametrization registers its `base` only where it can compute it.
    is_incomplete = any(type(one).__name__ == "_Orthogonal" for one in model.modules())
    return build_model(spec) if is_incomplete else model


def _build_as_hollow_as_possible(spec: Spec) -> nn.Module:
    with contextlib.suppress(CheckpointError), torch.device("meta"):
        return build_model(spec)
    try:
        # A constructor that calls .item() or .to(device) needs its other tensors real.
        with parameters_on_meta():
            return build_model(spec)
    except CheckpointError as error:
        # The meta device shows in too many kinds of error to tell. These it never causes.
        if isinstance(error.__cause__, ImportError | NameError | OSError | SystemExit | None):
            raise
    return build_model(spec)


@contextlib.contextmanager
def parameters_on_meta() -> Iterator[None]:
    def move(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if parameter.is_meta or nn.parameter.is_lazy(parameter):
            return parameter
        if id(parameter) not in moved:  # one Parameter registered twice stays tied
            hollow = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
            moved[id(parameter)] = hollow
            weakref.finalize(parameter, moved.pop, id(parameter), None)
        return moved[id(parameter)]

    moved: dict[int, nn.Parameter] = {}
    with register_module_parameter_registration_hook(move):  # type: ignore[arg-type]
        yield
