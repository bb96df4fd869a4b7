"""Running the user's own code, named by a SPEC, and reporting its errors as theirs."""

import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from ckpttool._core.errors import CheckpointError
from ckpttool._core.spec import Spec
from ckpttool._torch.frames import raising_line


def resolve(spec: Spec) -> Callable[..., Any]:
    """Import the callable that `spec` names."""
    location, _, name = spec.text.rpartition(":")
    if not location or not name:
        raise _bad(spec, "is not a SPEC", "write package.module:callable or file.py:callable")
    if location.endswith(".py") and not os.path.isfile(location):
        raise _bad(spec, f"names no such file: {location}", "check the path before the colon")
    _make_importable(os.getcwd())
    with blamed(spec):
        found: Any = (
            _import_file(Path(location).resolve())
            if location.endswith(".py")
            else importlib.import_module(location)
        )
    for attribute in name.split("."):
        if not hasattr(found, attribute):
            raise _bad(spec, f"names nothing: {location} has no {name}", _similar(found, attribute))
        found = getattr(found, attribute)
    if isinstance(found, ModuleType) or not callable(found):
        raise _bad(spec, f"is a {type(found).__name__}, not a callable", "name a function or class")
    return found  # type: ignore[no-any-return]


def call(spec: Spec) -> Any:
    """Call what `spec` names with its arguments."""
    function = resolve(spec)
    with blamed(spec):
        return function(**spec.arguments)


@contextlib.contextmanager
def blamed(spec: Spec) -> Iterator[None]:
    """Turn an exception from the user's code into an error that shows where it arose."""
    try:
        yield
    except (Exception, SystemExit) as error:
        hint = f"the error is in the code that {spec.flag} names"
        if isinstance(error, SystemExit):
            hint = 'put argument parsing and training under `if __name__ == "__main__":`'
        elif not raising_line(error):
            hint = f"check the name, and the arguments given with {spec.flag}-arg NAME=VALUE"
        raise _bad(spec, f"failed: {describe(error)}", hint) from error


def describe(error: BaseException) -> str:
    """One line: the exception, then the user's file and line where there is one."""
    text, where = one_line(error), raising_line(error)
    return f"{text} ({where})" if where else text


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}".removesuffix(": ")


def _import_file(path: Path) -> ModuleType:
    _make_importable(str(path.parent))  # as `python file.py` would, for the file's own imports
    name = path.stem
    while name in sys.modules:
        loaded = getattr(sys.modules[name], "__file__", None)
        if loaded and Path(loaded).resolve() == path:
            return sys.modules[name]
        name += "_"
    found = importlib.util.spec_from_file_location(name, path)
    if found is None or found.loader is None:
        raise ImportError(f"cannot import {path}")
    module = sys.modules[name] = importlib.util.module_from_spec(found)
    try:
        found.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _make_importable(folder: str) -> None:
    if folder not in sys.path:
        sys.path.insert(0, folder)


def _similar(owner: object, name: str) -> str:
    import difflib

    close = difflib.get_close_matches(name, dir(owner))
    return f"did you mean {' or '.join(close)}?" if close else "check the name after the colon"


def _bad(spec: Spec, problem: str, hint: str) -> CheckpointError:
    code = f"bad-{spec.flag.removeprefix('--')}"
    return CheckpointError(f"{spec.flag} {spec.text} {problem}", code=code, hint=hint)
