"""Reading the fields of one step of a recipe, which a person may have typed."""

from collections.abc import Mapping, Sequence
from typing import Any

from ckpttool._base import limits
from ckpttool._base.text import clipped
from ckpttool._weights.steps.base import Unsuited

_LARGEST = 1 << 40


class Fields:
    """Hands each field out in its type, or raises `Unsuited`."""

    def __init__(self, data: Any, verbs: Sequence[str]) -> None:
        if not isinstance(data, Mapping):
            raise Unsuited('a step is a table, such as { rename = "old", to = "new" }')
        named = [name for name in data if name in verbs]
        if len(named) != 1:
            found = f"it has {' and '.join(named)}" if named else "it has none"
            raise Unsuited(f"a step has one of {', '.join(verbs)}; {found}")
        self.verb: str = named[0]
        self._data = data
        self._known = [self.verb]
        self.is_optional = self.has("optional") and self.truth("optional")

    def has(self, name: str) -> bool:
        self._known.append(name)
        return name in self._data

    def refuse_the_rest(self) -> None:
        if unknown := [name for name in self._data if name not in self._known]:
            known = ", ".join(list(dict.fromkeys(self._known))[1:])
            raise Unsuited(f"{unknown[0]} is no field of this step, which takes {known}")

    def text(self, name: str) -> str:
        return self._text(name, self._get(name), "text in quotes")

    def texts(self, name: str) -> list[str]:
        """Return a field that is one text or a list of them, as a list."""
        value = self._get(name)
        values = value if isinstance(value, (list, tuple)) and value else [value]
        return [self._text(name, item, "text in quotes, or a list of such") for item in values]

    def any_texts(self, name: str) -> list[str]:
        """Return what `texts` does, but allow an empty list."""
        return [] if self._get(name) in ([], ()) else self.texts(name)

    def truth(self, name: str) -> bool:
        if not isinstance(value := self._get(name), bool):
            raise self._wrong(name, "true or false")
        return value

    def number(self, name: str) -> float:
        value = self._get(name)
        if type(value) not in (int, float) or not abs(value) <= _LARGEST:
            raise self._wrong(name, "a number")
        return float(value)

    def several(self, name: str) -> list[str]:
        if len(values := self.texts(name)) < 2:
            raise self._wrong(name, "a list of two or more names")
        return values

    def pairs(self) -> list[tuple[str, str]]:
        """Return a rename's pairs: its name with `to`, or its list of [old, new] pairs."""
        value = self._get(self.verb)
        if not isinstance(value, (list, tuple)):
            return [(self.text(self.verb), self.text("to"))]
        what = "a name, or a list of [old, new] pairs"
        if not value or not all(isinstance(p, (list, tuple)) and len(p) == 2 for p in value):
            raise self._wrong(self.verb, what)
        return [(self._text(self.verb, a, what), self._text(self.verb, b, what)) for a, b in value]

    def choice(self, name: str, choices: Sequence[str]) -> str:
        if not self.has(name) or self._data[name] not in choices:
            raise Unsuited(f"{name} must be one of {', '.join(choices)}")
        return str(self._data[name])

    def integer(self, name: str) -> int:
        """Return a whole number, or 0 if the field is left out."""
        value = self._data[name] if self.has(name) else 0
        if type(value) is not int or abs(value) > _LARGEST:
            raise self._wrong(name, "a whole number")
        return value

    def size(self, name: str) -> int:
        return self._size(name, self._get(name), "a whole number above 0")

    def sizes(self, name: str) -> tuple[int, ...]:
        value, what = self._get(name), "a list of whole numbers above 0"
        if not isinstance(value, (list, tuple)) or not value:
            raise self._wrong(name, what)
        return tuple(self._size(name, item, what) for item in value)

    def shape(self, name: str) -> tuple[int, ...]:
        """Return what `sizes` does, but allow the empty shape of a scalar."""
        return () if self._get(name) in ([], ()) else self.sizes(name)

    def counts(self, name: str) -> tuple[int, ...]:
        value = self._get(name)
        if not isinstance(value, (list, tuple)) or not all(map(_is_count, value)):
            raise self._wrong(name, "a list of whole numbers from 0 up")
        return tuple(value)

    def runs(self, name: str) -> tuple[tuple[int, int], ...]:
        """Return a list of indices as runs. `[8, 16]` within it stands for 8 to 15."""
        value = self._get(name)
        items: Sequence[Any] = value if isinstance(value, (list, tuple)) and value else [None]
        runs = [(one, one + 1) if _is_count(one) else one for one in items]
        are_pairs = all(isinstance(one, (list, tuple)) and len(one) == 2 for one in runs)
        if not are_pairs or not all(_is_count(a) and _is_count(b) and a < b for a, b in runs):
            raise self._wrong(name, "a list of indices, or of [first, after the last] pairs")
        return tuple((start, end) for start, end in runs)

    def sizes_by_name(self, name: str) -> tuple[tuple[str, int], ...]:
        value = self._data[name] if self.has(name) else {}
        what = "a table of sizes above 0, such as { h = 8 }"
        if not isinstance(value, Mapping):
            raise self._wrong(name, what)
        return tuple((str(axis), self._size(name, size, what)) for axis, size in value.items())

    def _get(self, name: str) -> Any:
        if not self.has(name):
            raise Unsuited(f"it lacks `{name}`")
        return self._data[name]

    def _text(self, name: str, value: Any, what: str) -> str:
        if not isinstance(value, str):
            raise self._wrong(name, what)
        if len(value) > limits.RECIPE_NAME:
            raise Unsuited(f"{name} is longer than {limits.RECIPE_NAME:,} characters")
        return value

    def _size(self, name: str, value: Any, what: str) -> int:
        if type(value) is not int or not 0 < value <= _LARGEST:
            raise self._wrong(name, what)
        return value

    def _wrong(self, name: str, what: str) -> Unsuited:
        return Unsuited(f"{name} must be {what}, not {shown(self._data[name])}")


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value <= _LARGEST


def shown(value: Any) -> str:
    """Return a few characters of any value, however large or deep, for a message."""
    import reprlib

    try:
        return clipped(repr(value[:200]) if isinstance(value, str) else reprlib.repr(value), 80)
    except ValueError:  # an integer too long for Python to print
        return "a very long number"
