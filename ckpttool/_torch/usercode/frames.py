"""Finding the user's line among stack frames."""

import inspect
import os
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

import torch
from torch import nn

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
