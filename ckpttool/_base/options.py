"""Naming an option in a message: as a flag on the command line, and as a keyword in Python."""

import re
from collections.abc import Collection, Iterable, Sequence
from contextvars import ContextVar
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
    "allow": "allow=",
    "grid": "grid=",
}


class Phrase(str):
    """Text for a Python caller, which also knows its wording for the `command_line`."""

    command_line: str


class Option(NamedTuple):
    """One use of an option, such as `Option("rename", ("backbone", "encoder"))`."""

    name: str
    values: tuple[str, ...]


class Asked(NamedTuple):
    """The command that is running, in the words that a hint may repeat."""

    flags: Collection[str]  # all that it has
    model: str = ""  # the options that gave each, if any did
    data: str = ""
    fix: str = ""  # the arguments with which `fix` would take the same file to the same target


asked: ContextVar[Asked | None] = ContextVar("asked", default=None)

# What a hint says until it is known what the user gave.
SOME_MODEL, SOME_DATA = "your_model.py:Net", "your_data.py:loader"
# The command that has an option, where that is not `fix`.
_OWNERS = {
    **dict.fromkeys(("dtype", "keep_dtype", "config_from", "max_shard_size"), "convert"),
    **dict.fromkeys(("select_b", "no_values", "all"), "diff"),
    **dict.fromkeys(("data", "forward", "update_bn", "batches"), "validate"),
}


def hint_for_command(hint: str) -> str:
    """A hint on the command line: with the user's own file and SPECs, and no stranger's flag."""
    text, given = on_command_line(hint), asked.get()
    if given is None:
        return text
    for name, example, own in (("model", SOME_MODEL, given.model), ("data", SOME_DATA, given.data)):
        text = text.replace(f"{flag(name)} {example}", own) if own else text
    for name in ("auto", "adapt"):
        bare = f"`ckpttool fix {flag(name)}`"
        if given.fix:
            text = text.replace(bare, f"`ckpttool fix {given.fix} {flag(name)}`")
        elif flag(name) in given.flags:  # as for many files
            text = text.replace(bare, f"adding {flag(name)}")
    prose = re.sub(r"`[^`]*`|(?<!\w)'[^']*'|ckpttool [a-z]+ .*", "", text)
    named = re.findall(r"(?<!\S)-{2}([a-z][a-z-]*)", prose)
    others = [name.replace("-", "_") for name in named if flag(name) not in given.flags]
    if others and others[0] not in ("help", "nproc_per_node"):
        return f"with `ckpttool {_OWNERS.get(others[0], 'fix')}`: {text}"
    return text


def is_available(name: str) -> bool:
    """Whether the running command has that option."""
    given = asked.get()
    return given is None or flag(name) in given.flags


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
        elif name in ("exclude", "allow"):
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
