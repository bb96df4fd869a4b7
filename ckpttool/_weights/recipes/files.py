"""Recipes as TOML files: reading one, and wording one."""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool._base import limits, urls
from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.hints import Words, phrase
from ckpttool._base.text import byte_size, clipped, decoded, wrapped
from ckpttool._weights.recipes.fields import shown
from ckpttool._weights.recipes.replay import checked
from ckpttool._weights.rules import Recipe

VERSION = 1

_FORM = 'a recipe is TOML: version = 1, and then steps = [ { rename = "old", to = "new" } ]'
_WIDTH = 100
_LONG = 1 << 16  # characters, which is more than a person types
_DEEP_KEY = r"""(\.[ \t]*([\w-]+|"(\\.|[^"\\\n])*"|'[^'\n]*')[ \t]*){40}"""


def recipe_from(source: Any) -> Recipe:
    """Read and check a file, or a list of steps as dicts."""
    if isinstance(source, (str, os.PathLike)):
        recipe = _read(os.fsdecode(source))
    elif isinstance(source, (list, tuple)):
        recipe = Recipe("the recipe", _with_adapters(source, urls.hidden))
    else:
        message = f"a recipe is a path or a list of steps, not a {type(source).__name__}"
        raise bad_argument(message, 'write recipe=[{"rename": "old", "to": "new"}]')
    checked(recipe)
    return recipe


def _parsed(text: str) -> dict[str, Any]:
    """Parse TOML, or raise `ValueError`.

    tomlkit also knows TOML 1.1, but takes 200 bytes for each character, so long texts try tomllib
    first.
    """
    # On a key of many parts, tomllib's cost is quadratic.
    if len(text) > _LONG and sys.version_info >= (3, 11) and not re.search(_DEEP_KEY, text):
        import tomllib

        with contextlib.suppress(tomllib.TOMLDecodeError):
            return tomllib.loads(text)
    import tomlkit

    try:
        return tomlkit.parse(text).unwrap()
    except tomlkit.exceptions.TOMLKitError as error:
        raise ValueError(error) from None


def _read(path: str) -> Recipe:
    def bad(what: str, hint: Words = _FORM) -> CheckpointError:
        return CheckpointError(f"{path} {what}", code="bad-recipe", hint=hint)

    if urls.is_url(path):
        raise bad_argument(f"the recipe {urls.hidden(path)} is no local file", "download it first")
    try:
        with open(path, "rb") as file:
            data, status = file.read(limits.RECIPE_BYTES + 1), os.fstat(file.fileno())
    except FileNotFoundError:
        raise
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", None) or error
        raise CheckpointError(f"cannot read {path}: {why}", code="unreadable") from None
    if len(data) > limits.RECIPE_BYTES:
        raise bad(f"is larger than {byte_size(limits.RECIPE_BYTES)}, which no recipe is")
    try:
        text = decoded(data)
        document = _parsed(text)
    except UnicodeDecodeError:
        raise bad("is not text in UTF-8") from None
    except (ValueError, RecursionError, OverflowError) as error:
        raise bad(f"is not valid TOML: {clipped(str(error), 200)}") from None
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise bad(f"has version {shown(version)}, and this release reads {VERSION}", "upgrade it")
    if type(version) is not int or version != VERSION:
        raise bad(f"must start with version = {VERSION}")
    if unknown := [name for name in document if name not in ("version", "unproven", "steps")]:
        raise bad(f"has the unknown field {clipped(unknown[0], 80)}")
    if not isinstance(document.get("steps"), list):
        raise bad("has no list of steps")
    if not isinstance(is_unproven := document.get("unproven", False), bool):
        raise bad("must have true or false for unproven")

    def beside_it(adapter: str) -> str:
        if urls.is_url(adapter):
            hint = phrase("a file never causes a request; remove that step, and give it to {lora}")
            raise bad("names a URL as an adapter", hint)
        return os.path.join(os.path.dirname(path) or os.curdir, adapter)

    steps = _with_adapters(document["steps"], beside_it)
    return Recipe(path, steps, is_unproven, (status.st_dev, status.st_ino))


def _with_adapters(steps: Sequence[Any], respell: Callable[[str], str]) -> list[Any]:
    def has_path(step: Any) -> bool:
        return isinstance(step, Mapping) and isinstance(step.get("lora"), str) and step["lora"]

    return [{**step, "lora": respell(step["lora"])} if has_path(step) else step for step in steps]


class Section(NamedTuple):
    """Some steps of a recipe, with a comment above them."""

    comment: str
    steps: Sequence[Mapping[str, Any]]
    is_active: bool = True  # else the steps are a comment too


def recipe_text(
    title: str, sections: Sequence[Section], *, is_unproven: bool, folder: str = ""
) -> str:
    """Return the text of a recipe. Adapters' paths are made relative to its `folder`."""

    def from_there(path: str) -> str:
        return path if os.path.isabs(path) else os.path.relpath(path, folder or os.curdir)

    lines = [*wrapped(title, "# ", "# ", _WIDTH), f"version = {VERSION}"]
    if is_unproven:
        lines.append("unproven = true  # remove this line once you have compared the outputs")
    lines.append("steps = [")
    for comment, steps, is_active in sections:
        lines += wrapped(comment, "  # ", "  # ", _WIDTH) if comment else []
        start = "  " if is_active else "  # "
        lines += (
            start + line for step in _with_adapters(steps, from_there) for line in _step_lines(step)
        )
    return "\n".join([*lines, "]", ""])


def _step_lines(step: Mapping[str, Any]) -> list[str]:
    """Return the step as one line, or if its first field is a long list, a line for each item."""
    (verb, first), *rest = step.items()
    line = f"{_toml(step)},"
    if len(line) <= _WIDTH or not isinstance(first, (list, tuple)):
        return [line]
    fields = "".join(f", {name} = {_toml(value)}" for name, value in rest)
    return [f"{{ {verb} = [", *(f"  {_toml(item)}," for item in first), f"]{fields} }},"]


def _toml(value: Any) -> str:
    """Write a value as TOML, escaping the invisible characters that tomlkit would leave in."""
    if isinstance(value, Mapping):
        fields = (f"{n if n.isascii() else _toml(n)} = {_toml(v)}" for n, v in value.items())
        return f"{{ {', '.join(fields)} }}"
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_toml, value))}]"
    if not isinstance(value, str):
        return str(value).lower()
    if "\\" in value and "'" not in value and value.isprintable():
        return f"'{value}'"
    return '"' + "".join(map(_escaped, value)) + '"'


def _escaped(char: str) -> str:
    if "\ud800" <= char <= "\udfff":
        message = "a key is not valid Unicode, so a recipe cannot name it"
        raise CheckpointError(message, code="unsupported-value")
    if char in '"\\':
        return f"\\{char}"
    return char if char.isprintable() else f"\\U{ord(char):08X}"
