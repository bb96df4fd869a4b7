"""Naming an option in a message: as a flag on the command line, and as a keyword in Python."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ckpttool._base.text import printable, shell_line

# How Python spells the options that it has. The others are flags for every reader.
_KEYWORDS = {
    "select": "select=",
    "select_b": "select_b=",
    "rename": "rename=",
    "exclude": "exclude=",
    "forward": "forward=",
    "no_unwrap": "unwrap=False",
    "no_values": "values=False",
    "recipe": "recipe=",
    "auto": "auto=True",
    "adapt": "adapt=True",
    "tolerance": "tolerance=",
}


class Phrase(str):
    """Text for a Python caller, which also knows its wording for the `command_line`."""

    command_line: str


class Option(NamedTuple):
    """One use of an option, such as `Option("rename", ("backbone", "encoder"))`."""

    name: str
    values: tuple[str, ...]


def either(python: str, command_line: str) -> str:
    text = Phrase(python)
    text.command_line = str(command_line)
    return text


def on_command_line(text: str) -> str:
    return text.command_line if isinstance(text, Phrase) else text


def phrase(template: str, *parts: object) -> str:
    """Fill each `{}` with a part, and each `{name}` with that option's name.

    `phrase("{} needs {select}", path)` reads "a.pth needs --select" or "a.pth needs select=".
    """
    flags = (on_command_line(part) if isinstance(part, str) else part for part in parts)
    return either(_fill(template, parts, _KEYWORDS), _fill(template, tuple(flags), {}))


def _fill(template: str, parts: Sequence[object], keywords: dict[str, str]) -> str:
    names = re.findall(r"{(\w+)}", template)
    return template.format(*parts, **{name: keywords.get(name) or flag(name) for name in names})


def joined(separator: str, parts: Iterable[str]) -> str:
    parts = list(parts)
    return either(separator.join(parts), separator.join(map(on_command_line, parts)))


def made_printable(text: str) -> str:
    return either(printable(text), printable(on_command_line(text)))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def words(options: Iterable[Option]) -> list[str]:
    """The options as unquoted command-line words."""
    return [word for name, values in options for word in (flag(name), *values)]


def spelt(options: Sequence[Option]) -> str:
    """The options, ready to paste: `--exclude 'head.*'` or `exclude=['head.*']`."""
    arguments: dict[str, Any] = {}
    for name, values in options:
        if name == "rename":
            arguments.setdefault(name, {}).setdefault(*values)
        elif name == "exclude":
            arguments.setdefault(name, []).append(*values)
        elif name == "no_unwrap":
            arguments["unwrap"] = False
        elif name == "fold":  # which is one of the things that this does
            arguments["auto"] = True
        else:
            arguments[name] = float(values[0]) if name == "tolerance" else values[0]
    keywords = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    return either(keywords, shell_line(words(options)))


def option(name: str, *values: str) -> str:
    return spelt([Option(name, values)])
