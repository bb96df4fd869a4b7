"""How the user names their code, or hands it over."""

import contextlib
import re
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any
from weakref import WeakValueDictionary

from ckpttool._base.hints import Text, named, option, phrase
from ckpttool._base.options import Option
from ckpttool._base.values import (
    bad_value,
    is_module,
    is_path,
    need,
    path_of,
    several,
    working_folder,
)

Arguments = Mapping[str, Any] | Iterable[str] | None

NAMES_AN_OBJECT = r"@[^\s:]+:[A-Za-z_][\w.]*"  # as an argument's value

_WORDS = {"true": "True", "false": "False", "none": "None", "null": "None"}


class Spec:
    """`package.module:callable` or `file.py:callable`, with keyword arguments for the call.

    From Python it may be `live` instead: the callable itself, or what that would return.
    """

    def __init__(
        self, name: str, text: str, arguments: Mapping[str, Any] | None = None, live: Any = None
    ) -> None:
        self.name = name  # of the option that gave it, such as `model`
        self.text = text
        self.arguments = arguments or {}
        self.live = live
        # The modules of a live model, by their ids, once it has been copied.
        self.originals: MutableMapping[int, Any] = {} if live is None else WeakValueDictionary()
        self.named_in = working_folder()  # what a relative path starts from

    @classmethod
    def of(cls, name: str, given: Any, arguments: Arguments = None) -> "Spec | None":
        """From the values of the options `name` and `name_arg`."""
        if not isinstance(arguments, Mapping):
            arguments = dict(_argument(name, text) for text in several(arguments))
        need(named(name), given is not None, **{f"{name}_arg": arguments or None})
        if given is None:
            return None
        if is_path(given):
            return cls(name, path_of(given), arguments)
        is_built = is_module(given) or not callable(given)
        need("a class, a function or a SPEC", not is_built, **{f"{name}_arg": arguments or None})
        return cls(name, getattr(given, "__name__", type(given).__name__), arguments, given)

    @property
    def kind(self) -> str:
        """`model`, `data`, `forward`, `metric` or `optimizer`."""
        last = self.name.rpartition("_")[2]
        return last if last in ("data", "forward", "metric", "optimizer") else "model"

    def is_same_as(self, other: "Spec") -> bool:
        """Whether both name one thing, with the same arguments."""

        def meaning(spec: Spec) -> tuple[int, str, str]:
            dotted = re.sub(r"^\./|\.py(?=:)", "", spec.text).replace("/", ".").replace(":", ".")
            return id(spec.live), dotted, repr(spec.arguments)

        return meaning(self) == meaning(other)

    @property
    def label(self) -> Text:
        """What errors call it: `--model net.py:Net`."""
        if self.live is None:
            return option(self.name, self.text)
        return phrase("{}{}", named(self.name), self.text)

    def options(self, name: str) -> list[Option]:
        """The same SPEC as the option `name`, with its arguments."""
        arguments = (f"{key}={value!r}" for key, value in self.arguments.items())
        return [Option(name, (self.text,)), *(Option(f"{name}_arg", (a,)) for a in arguments)]


def _argument(name: str, pair: str) -> tuple[str, Any]:
    """A Python literal, or else a string. `true`, `false`, `none` and `null` have any case."""
    import ast

    key, equals, text = str(pair).partition("=")
    if not equals or not all(map(str.isidentifier, key.split("."))):
        raise bad_value(f"{name}_arg", pair, "NAME=VALUE")

    class Words(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return ast.parse(_WORDS.get(node.id.lower(), node.id), mode="eval").body

    try:
        return key, ast.literal_eval(Words().visit(ast.parse(text.strip(), mode="eval")))
    except (ValueError, SyntaxError, TypeError):
        return key, text


class _ImportPath:
    """The folders that were put first in `sys.path`, so that SPECs can be imported."""

    def __init__(self) -> None:
        self._folders: list[str] = []
        self._users, self._lock = 0, threading.Lock()

    def put_first(self, folder: str) -> None:
        """Make a folder's modules importable, ahead of all others. A second call moves nothing."""
        if folder not in self._folders or folder not in sys.path:
            self._folders.append(folder)
            sys.path.insert(0, folder)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Take them out again, once the last of the calls that overlap has ended."""
        with self._lock:
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                while not self._users and self._folders:
                    with contextlib.suppress(ValueError):
                        sys.path.remove(self._folders.pop())


import_path = _ImportPath()
