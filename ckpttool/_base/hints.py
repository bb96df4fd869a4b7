"""Messages and hints as records, which become words once it is known who reads them.

`phrase("{} needs {select}", path)` reads "a.pth needs --select" on the command line, and
"a.pth needs select=" in Python.
"""

import contextlib
import string
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple, NoReturn

from ckpttool._base.options import KEYS, SETTINGS, Option, flag, keyword_arguments, words
from ckpttool._base.options import keyword as keyword_of
from ckpttool._base.text import printable, shell_line, wrapped

_OF_MANY = ("average", "history", "best")  # whose sources are one list in Python

# What a suggested command says where the user has named no model or data.
_EXAMPLES = {"model": "your_model.py:Net", "data": "your_data.py:loader"}


class Call(NamedTuple):
    """The running operation, as far as a hint may repeat it."""

    operation: str
    takes: frozenset[str]  # the names of all its options
    given: tuple[Option, ...] = ()
    file: str | None = None  # if it works on just one, and `fix` could take the same options
    is_folder: bool = False  # whether that is a folder, whose output has no default name
    first: str | None = None  # of its files

    def options(self, *names: str) -> list[Option]:
        return [option for name in names for option in self.given if option.name == name]


class Reader(NamedTuple):
    is_shell: bool = False  # else they write Python
    call: Call | None = None


_reader: ContextVar[Reader] = ContextVar("reader", default=Reader())  # noqa: B039


def reader() -> Reader:
    return _reader.get()


def become_reader(who: Reader) -> None:
    """Word everything for this reader, from now on in this context."""
    _reader.set(who)


@contextlib.contextmanager
def read_by(who: Reader) -> Iterator[None]:
    """Word everything for this reader, within the block."""
    token = _reader.set(who)
    try:
        yield
    finally:
        _reader.reset(token)


class Text:
    """Prose with options and commands in it. `+` and `phrase` join it, and `said` words it."""

    __slots__ = ("parts",)

    def __init__(self, *parts: "Words | _Part") -> None:
        nested = (one.parts if isinstance(one, Text) else [one] for one in parts if one != "")
        self.parts: tuple[str | _Part, ...] = tuple(part for own in nested for part in own)

    def __add__(self, other: "Words") -> "Text":
        return Text(self, other)

    def __radd__(self, other: str) -> "Text":
        return Text(other, self)

    def __mul__(self, is_wanted: bool) -> "Text":
        return self if is_wanted else Text()

    def __bool__(self) -> bool:
        return bool(self.parts)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Text) and self.parts == other.parts

    def __hash__(self) -> int:
        return hash(self.parts)

    def __repr__(self) -> str:
        return f"Text({said(self)!r})"

    def __format__(self, _: str) -> NoReturn:
        raise TypeError("an f-string would fix the wording for one reader; use phrase()")


Words = str | Text


class _Name(NamedTuple):
    """An option without a value."""

    name: str

    def worded(self, is_shell: bool) -> str:
        if is_shell:
            return flag(self.name)
        if SETTINGS[self.name].metavar:
            return f"{keyword_of(self.name)}="
        return keyword_arguments([Option(self.name)])[0]


class _Given(NamedTuple):
    options: tuple[Option, ...]

    def worded(self, is_shell: bool) -> str:
        if is_shell:
            return shell_line(words(self.options))
        return ", ".join(keyword_arguments(self.options))


class _Command(NamedTuple):
    operation: str
    paths: tuple[str, ...] = ()
    options: tuple[Option, ...] = ()

    def worded(self, is_shell: bool) -> str:
        if is_shell:
            return shell_line(["ckpttool", self.operation, *self.paths, *words(self.options)])
        if not self.paths and not self.options:
            return f"ckpttool.{self.operation}"
        paths = [list(self.paths)] if self.operation in _OF_MANY else self.paths
        arguments = [*(list(map(repr, paths)) or ["..."]), *keyword_arguments(self.options)]
        return f"ckpttool.{self.operation}({', '.join(arguments)})"


class _Either(NamedTuple):
    python: Words
    shell: Words

    def resolved(self, who: Reader) -> Words:
        return self.shell if who.is_shell else self.python


class _UsersOwn(NamedTuple):
    """A command that needs a model and data, which are the user's own where they are known."""

    command: _Command

    def resolved(self, who: Reader) -> Words:
        call, options = who.call, []
        for name, example in _EXAMPLES.items():
            is_known = call and (name == "model" or call.operation == self.command.operation)
            own = call.options(name, f"{name}_arg") if call and is_known else []
            options += own or [Option(name, (example,))]
        *first, last = self.command.options
        return Text(self.command._replace(options=(*first, *options, last)))


class _Repair(NamedTuple):
    """The running call again as a repair, with `auto` or `adapt`."""

    name: str

    def resolved(self, who: Reader) -> Words:
        call = who.call
        has_it = call is not None and self.name in call.takes
        if not who.is_shell:
            return f"{call.operation if call and has_it else 'load_into'}(..., {self.name}=True)"
        if call and call.file:
            same = call.options("model", "model_arg", *KEYS, "grid", "like", "keep_container")
            outputs = call.options("output", "output_dir") * (call.operation == "fix")
            same += outputs or [Option("output", ("fixed/",))] * call.is_folder
            return phrase("`{}`", command("fix", call.file, options=[*same, Option(self.name)]))
        if has_it:  # as for many files
            return "adding " + named(self.name)
        return phrase("`{}`", command("fix", options=[Option(self.name)]))


class _Identifying(NamedTuple):
    """`identify` for the file and the model of the running call."""

    def resolved(self, who: Reader) -> Words:
        call = who.call
        # Not the model's arguments, as one of them may be what is wrong.
        same = call.options("model", *KEYS) if call else []
        file = call and call.first
        if who.is_shell or (call and call.options("model")):
            return command("identify", file or "FILE", options=same)
        return f"ckpttool.identify({repr(file) if file else 'source'}, type(model))"


_Part = _Identifying | _Name | _Given | _Command | _Either | _UsersOwn | _Repair


def phrase(template: str, *parts: object) -> Text:
    """Fill each `{}` with a part, and each `{name}` with that option or that operation."""
    left, found = iter(parts), list[Words]()
    for prose, field, _, _ in string.Formatter().parse(template):
        found.append(prose)
        if field:
            found.append(named(field) if field in SETTINGS else command(field))
        elif field is not None:
            found.append(part if isinstance(part := next(left), Text) else str(part))
    return Text(*found)


def named(name: str) -> Text:
    """An option's name: `--select`, or `select=`."""
    return Text(_Name(name))


def spelt(options: Iterable[Option]) -> Text:
    """Options that are ready to paste: `--exclude 'head.*'`, or `exclude=['head.*']`."""
    return Text(_Given(own)) if (own := tuple(options)) else Text()


def option(name: str, *values: str) -> Text:
    return spelt([Option(name, values)])


def command(operation: str, *paths: str, options: Iterable[Option] = ()) -> Text:
    """A whole command: `ckpttool fix a.pth --auto`, or `ckpttool.fix('a.pth', auto=True)`."""
    return Text(_Command(operation, paths, tuple(options)))


def command_with_model_and_data(operation: str, path: str, options: Sequence[Option]) -> Text:
    """The model and the data go before the last of the options."""
    return Text(_UsersOwn(_Command(operation, (path,), tuple(options))))


def repairing(name: str) -> Text:
    """What takes the advice with the option `auto` or `adapt`."""
    return Text(_Repair(name))


def identifying() -> Text:
    """The advice where a model was built at another width or depth than a file's."""
    return phrase("find the arguments that the file was saved with: `{}`", Text(_Identifying()))


def either(python: Words, shell: Words) -> Text:
    """For where the two readers need other advice, and not only another spelling."""
    return Text(_Either(python, shell))


def joined_by(separator: Words, parts: Iterable[Words]) -> Text:
    return Text(*[one for part in parts for one in (separator, part)][1:])


def _plain_parts(text: Words, who: Reader) -> Iterator[str | _Name | _Given | _Command]:
    for part in Text(text).parts:
        if isinstance(part, _Either | _UsersOwn | _Repair | _Identifying):
            yield from _plain_parts(part.resolved(who), who)
        else:
            yield part


def said(text: Words) -> str:
    """The text for the present reader. What comes from a file cannot act on a terminal."""
    who = reader()
    parts = _plain_parts(text, who) if isinstance(text, Text) else [text]
    return printable("".join(p if isinstance(p, str) else p.worded(who.is_shell) for p in parts))


def said_as_hint(hint: Words | None) -> str | None:
    """A hint with an option that the running operation lacks also names one that has it."""
    if not hint:
        return None
    for part in _plain_parts(hint, reader()):
        given = [one.name for one in part.options] if isinstance(part, _Given) else []
        for name in [part.name] if isinstance(part, _Name) else given:
            if not is_available(name):
                return said(phrase("with `{}`: {}", command(SETTINGS[name].home), hint))
    return said(hint)


def is_available(name: str) -> bool:
    """Whether the running operation has that option."""
    call = reader().call
    return call is None or name in call.takes


def hint_lines(hint: Words | None, indent: str = "") -> list[str]:
    """Prose is wrapped, but a hint with something to paste stays on one line."""
    if not hint or not (text := said_as_hint(hint)):
        return []
    start, parts = f"{indent}hint: ", _plain_parts(hint, reader())
    if any(isinstance(p, _Given) or (isinstance(p, _Command) and p.paths) for p in parts):
        return [start + text]
    return wrapped(text, start, f"{indent}  ")
