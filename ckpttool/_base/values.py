"""Paths and other values as people type them, and the rules on which options go together."""

import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ckpttool._base import urls
from ckpttool._base.errors import bad_argument
from ckpttool._base.hints import Words, named, phrase

# Relative paths that keep their meaning when the user's code changes the working directory.


def working_folder() -> str:
    """The working directory, or "" if it has been deleted."""
    try:
        return os.getcwd()
    except OSError:
        return ""


def as_seen_from(folder: str, path: str) -> str:
    """The path that now leads where `path` led while `folder` was the working directory."""
    return path if folder == working_folder() else os.path.join(folder, path)


# Options' values as people type them, and the rules on which options go together.

FilePath = str | os.PathLike[str]

DTYPE_ALIASES = {
    "fp64": "float64", "f64": "float64", "double": "float64",
    "fp32": "float32", "f32": "float32", "float": "float32",
    "fp16": "float16", "f16": "float16", "half": "float16", "bf16": "bfloat16",
    "long": "int64", "int": "int32", "short": "int16",
}  # fmt: skip


def is_path(value: object) -> bool:
    return isinstance(value, (str, os.PathLike))


def is_module(value: object) -> bool:
    """Whether it is a live `nn.Module`. If torch was never imported, nothing can be."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def path_of(given: FilePath, name: str | None = None) -> str:
    """The path with its `~` expanded, or the URL without its secrets. `name` is the option's."""
    if not is_path(given):
        subject = named(name) if name else "each source"
        raise bad_argument(phrase("{} is a path, not a {}", subject, type(given).__name__))
    text = os.fsdecode(given)
    is_real = text.startswith("~") and os.path.lexists(re.split(r"[/\\]", text)[0])
    return urls.without_secrets(text if is_real else os.path.expanduser(text))


def several(given: Any) -> list[Any]:
    """A lone value counts as a list of one. Iterated, "head.*" would hold the glob "*"."""
    if given is None:
        return []
    is_lone = isinstance(given, (str, bytes, Mapping)) or hasattr(given, "read")
    return [given] if is_lone or not isinstance(given, Iterable) else list(given)


def dtype_name(name: str, given: object, allowed: Sequence[str]) -> str:
    """`bfloat16` for `bf16` or `torch.bfloat16`, as the value of the option `name`."""
    text = str(given).strip().lower().removeprefix("torch.")
    if (text := DTYPE_ALIASES.get(text, text)) not in allowed:
        raise bad_value(name, given, f"one of {', '.join(allowed)}")
    return text


def byte_count(name: str, given: str | int) -> int:
    """The bytes in `5GB` or `2GiB`."""
    text = str(given).strip().upper()
    if match := re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?(?:([KMGT])(I)?)?B?", text):
        power = " KMGT".index(match[2] or " ")
        if size := int(float(match[1]) * (1024 if match[3] else 1000) ** power):
            return size
    raise bad_value(name, given, "a size such as 5GB, 500MB or 2GiB")


def sizes_in(text: str) -> tuple[int, ...] | None:
    """`1,3,32,32`, `1x3x32x32`, `(1, 3, 32, 32)` or `torch.Size([1, 3, 32, 32])`."""
    text = text.strip().removeprefix("torch.Size")
    for brackets in ("()", "[]"):
        if text[:1] + text[-1:] == brackets:
            text = text[1:-1].strip().removesuffix(",")
    parts = re.split(r" *[,xX*\u00d7] *| +", text.strip())
    is_valid = all(re.fullmatch("[1-9][0-9]{0,11}", part) for part in parts)
    return tuple(map(int, parts)) if is_valid else None


def bad_value(name: str, given: object, wanted: str) -> Exception:
    return bad_argument(phrase("{} takes {}, not {}", named(name), wanted, repr(given)))


def at_most_one(**given: object) -> None:
    """Refuse options that exclude each other. None and False mean that one was not given."""
    names = [name if name.isupper() else named(name) for name in _present(given)]
    if len(names) > 1:
        raise bad_argument(phrase("{} and {} cannot be used together", *names))


def need(wanted: Words, is_there: object, **given: object) -> None:
    """Refuse options that would do nothing without what is `wanted`."""
    for name in () if is_there else _present(given):
        raise bad_argument(phrase("{} needs {}", named(name), wanted))


def _present(given: Mapping[str, object]) -> list[str]:
    return [name for name, value in given.items() if value is not None and value is not False]
