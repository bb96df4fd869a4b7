"""The other values that an argument may have. All come from code, and none from the file."""

import difflib
import enum
import functools
import inspect
import re
import sys
import typing
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

from torch import nn
from torch.nn import functional

from ckpttool._base.keys import leaf
from ckpttool._identify.arguments import REQUIRED, Argument
from ckpttool._identify.builds import Build, Builds

NONSENSE = "nonesuch"
_WORD = r"[A-Za-z0-9][\w+.-]{0,63}"

_ACTIVATIONS = ("ReLU", "GELU", "SiLU", "Tanh", "PReLU", "LeakyReLU", "ELU", "Sigmoid", "Mish")
_NORMS = (
    "BatchNorm2d", "BatchNorm1d", "BatchNorm3d", "LayerNorm", "RMSNorm", "InstanceNorm2d",
    "Identity",
)  # fmt: skip
_FAMILIES = (_ACTIVATIONS, _NORMS, ("LSTM", "GRU", "RNN"), ("MaxPool2d", "AvgPool2d"))
_BY_NAME = {r"act|nonlin": _ACTIVATIONS, r"norm": _NORMS, r"rnn|cell": _FAMILIES[2]}
_LIKE_A_LIST = r"(layers|dims|sizes|channels|depths|widths|blocks|filters|features|units|_list)$"
_MOST_CLASSES = 24


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def is_list(value: Any) -> bool:
    return type(value) in (list, tuple)


@functools.lru_cache(1 << 14)
def likeness(a: Any, b: Any) -> float:
    return difflib.SequenceMatcher(None, str(a), str(b)).ratio()


def may_be(argument: Argument, kind: str) -> bool:
    """Whether its annotation names such a type, at its outermost level."""
    text = (
        argument.annotation if isinstance(argument.annotation, str) else repr(argument.annotation)
    )
    text = re.sub(r"(?i)(list|tuple|sequence|dict|callable|type|literal)\[.*\]", r"\1", text)
    return bool(re.search(rf"(?i)\b({kind})\b", text))


def _stated(annotation: Any) -> Iterator[Any]:
    """The values that an annotation lists: as a `Literal`, an `Enum`, or classes of modules."""
    inner = typing.get_args(annotation)
    if typing.get_origin(annotation) is typing.Literal:
        yield from inner
    elif isinstance(annotation, enum.EnumMeta):
        yield from annotation
    elif _is_module_class(annotation) and annotation is not nn.Module:
        yield annotation
    elif typing.get_origin(annotation) is not dict:
        yield from (value for one in inner for value in _stated(one))


def _is_module_class(value: Any) -> bool:
    return inspect.isclass(value) and not typing.get_args(value) and issubclass(value, nn.Module)


class _Spy(str):
    """A string that notes what it is compared with, and the tables that it is looked up in."""

    seen: list[list[str]]

    def _note(self, *others: Any) -> None:
        flat = (one for other in others for one in (other if is_list(other) else [other]))
        self.seen[0] += (one for one in flat if type(one) is str)

    def _like(self, text: str) -> "_Spy":
        other = _Spy(text)
        other.seen = self.seen
        return other

    def __eq__(self, other: object) -> bool:
        self._note(other)
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        self.seen += _tables_in(sys._getframe(1))
        return super().__hash__()

    def __contains__(self, other: Any) -> bool:
        self._note(other)
        return super().__contains__(other)

    def startswith(self, start: Any, *more: Any) -> bool:
        self._note(start)
        return super().startswith(start, *more)

    def endswith(self, end: Any, *more: Any) -> bool:
        self._note(end)
        return super().endswith(end, *more)

    def lower(self) -> str:
        return self._like(super().lower())

    def upper(self) -> str:
        return self._like(super().upper())

    def strip(self, characters: str | None = None) -> str:
        return self

    def __deepcopy__(self, _: Any) -> str:
        return self


def _tables_in(frame: FrameType) -> Iterator[list[str]]:
    code = frame.f_code
    own = frame.f_locals.get("".join(code.co_varnames[:1]))  # a method's `self`
    owners = (frame.f_globals, getattr(own, "__dict__", {}), vars(type(own)))
    named = (owner.get(name) for owner in owners for name in code.co_names)
    for table in (code.co_consts, *code.co_consts, *frame.f_locals.values(), *named):
        if isinstance(table, Mapping | tuple | list | set | frozenset):
            words = [one for one in table if type(one) is str]
            yield sorted(words) if isinstance(table, set | frozenset) else words


def _model_names(known: set[str]) -> Iterator[list[str]]:
    """For a string that names a backbone: the registry that has it, of those that are in use."""
    for library in filter(None, map(sys.modules.get, ("torchvision.models", "timm"))):
        yield from [names] if known & {*(names := library.list_models())} else []


def _torchs_names(name: str, known: set[str], now: str) -> list[str]:
    """For a string that is used as in `getattr(nn, name)`."""
    for family in _FAMILIES:
        if known & {one.lower() for one in family}:
            return [one if now in family else one.lower() for one in family]
    named = (own for pattern, own in _BY_NAME.items() if not known and re.search(pattern, name))
    return [form for own in named for one in own for form in (one, one.lower())]


class Choices:
    """The choices of one constructor's arguments. Strings are found by one build with a spy."""

    def __init__(self, builds: Builds) -> None:
        self._builds = builds
        self._words: dict[str, list[str]] = {}
        self.takes_any_word: set[str] = set()  # the arguments that were built with nonsense

    def of(self, built: Build, argument: Argument, value: Any) -> list[Any]:
        """Other values than this one, which is the argument's or one in its list."""
        stated = list(_stated(argument.annotation))
        found: list[Any]
        if isinstance(value, bool):
            found = [not value, *stated]
        elif isinstance(value, enum.Enum):
            found = list(type(value))
        elif isinstance(value, str):
            found = [one for one in stated if not callable(one)] or self.words(built, argument)
            found = sorted(found, key=lambda one: -likeness(value, one))
        elif value is None or value is REQUIRED:
            found = stated or self._for_nothing(built, argument)
        elif callable(value):
            found = [*stated, *self._like(value, argument)]
        else:
            found = stated
        is_optional = argument.default is None or may_be(argument, "None|NoneType|Optional")
        if is_optional and not is_list(self._builds.value(built, argument.name)):
            found = [*found, None]
        unique = {repr(one): one for one in found}
        return [one for text, one in unique.items() if text != repr(value)]

    def words(self, built: Build, argument: Argument) -> list[str]:
        """The strings that the constructor compares this argument with, or names in its error."""
        if argument.name not in self._words:
            self._words[argument.name] = self._spied(built, argument)
        return self._words[argument.name]

    def _spied(self, built: Build, argument: Argument) -> list[str]:
        spy, now = _Spy(NONSENSE), self._builds.value(built, argument.name)
        spy.seen = [[]]
        value = type(now)([spy] * len(now)) if is_list(now) else spy
        error = self._builds.build({**built.values, argument.name: value}).error
        usual = (*(now if is_list(now) else [now]), argument.example)
        known = {one.lower() for one in usual if isinstance(one, str)}
        compared, *tables = spy.seen
        if error is None:
            self.takes_any_word.add(argument.name)
        elif isinstance(error, AttributeError | TypeError):
            tables = []
        else:
            tables.append(re.findall(rf"""['"`]({_WORD})['"`]""", str(error)))
        prose = re.findall(_WORD, str(error or "").replace(". ", " ").rstrip("."))
        own = [one for one in (*tables, prose) if known & {word.lower() for word in one}]
        if error and not own:
            longest = [] if compared else sorted(tables, key=len, reverse=True)
            own = [*_model_names(known), *longest][:1]
        found = [*compared, *(word for table in own[:2] for word in table)]
        usable = (one for one in found if re.fullmatch(f"{_WORD}|", one))
        words = [one for one in dict.fromkeys(usable) if one.lower() != NONSENSE]
        return words or _torchs_names(argument.name, known, str(now))

    def _for_nothing(self, built: Build, argument: Argument) -> list[Any]:
        """What may take the place of None, or be given for a required argument."""
        name, is_open = leaf(argument.name).lower(), argument.annotation is REQUIRED
        size, found = self._builds.wanted.sizes[0], list[Any]()
        if (example := argument.example) is not None:
            if is_list(example) or is_number(example):
                return [2, example] if type(example) is int else [example]
            return [example, *self.of(built, argument, example)]
        if may_be(argument, "bool"):
            found += [True, False]
        if may_be(argument, "int"):
            found += [2, size]
        elif may_be(argument, "float"):
            found.append(0.5)
        if may_be(argument, "list|tuple|sequence") or (is_open and re.search(_LIKE_A_LIST, name)):
            others = (self._builds.value(built, one) for one in self._builds.arguments)
            lengths = dict.fromkeys([*(len(one) for one in others if is_list(one)), 2, 4, 3])
            found += ([2] * length for length in lengths if length)
        is_named = any(re.search(pattern, name) for pattern in (*_BY_NAME, "block|layer$"))
        if may_be(argument, "callable|type|module") or (is_open and is_named):
            found += self._like(None, argument)
        is_untold = is_open and not found
        if may_be(argument, "str") or is_open:
            found += self.words(built, argument)
        return [2, *found, size, False] if is_untold else found

    def _like(self, value: Any, argument: Argument) -> list[Any]:
        """Classes of the same kind, in the form that the value has: class, module or function."""
        kind = type(value) if isinstance(value, nn.Module) else getattr(value, "func", value)
        title = getattr(kind, "__name__", "").replace("_", "").lower()
        families: list[Sequence[str]] = [one for one in _FAMILIES if title in map(str.lower, one)]
        families += (one for pattern, one in _BY_NAME.items() if re.search(pattern, argument.name))
        if not families:
            return self._siblings(None if argument.default is REQUIRED else kind)
        if isinstance(value, nn.Module):
            return [getattr(nn, name)() for name in _ACTIVATIONS] * (families[0] is _ACTIVATIONS)
        if inspect.isroutine(value) and families[0] is _ACTIVATIONS:
            return [functional.relu, functional.gelu, functional.silu]
        return [getattr(nn, name) for name in families[0]]

    def _siblings(self, kind: Any) -> list[Any]:
        """The classes beside this one, or beside the constructor, that take similar arguments."""
        function = self._builds.function
        homes = filter(None, map(inspect.getmodule, (kind or function, function)))
        own = [one for home in homes for one in vars(home).values() if _is_module_class(one)]
        own = [one for one in dict.fromkeys(own) if one is not function]
        alike = [one for one in own if kind and _first_names(one) == _first_names(kind)]
        beside = [one for one in own if one.__module__ == getattr(function, "__module__", None)]
        return (alike if alike[1:] else beside)[:_MOST_CLASSES]


def _first_names(kind: Any) -> Sequence[str]:
    code = getattr(getattr(kind, "__init__", None), "__code__", None)
    return code.co_varnames[:2] if code else ()
