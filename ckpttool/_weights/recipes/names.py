"""A recipe's names: `blocks.{n}.attn` stands for every key under each such module."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from ckpttool._base.keys import ancestors, join
from ckpttool._weights.recipes.index import ANY, KeyIndex, for_names, regex_outline
from ckpttool._weights.steps.rename import REGEX
from ckpttool._weights.transforms.base import Unsuited

_PIECE = re.compile(
    r"\{\{|\}\}|\{([A-Za-z_]\w{0,40})(?: ?([+-]) ?([0-9]{1,9}))?\}|[{}]|[^{}]+", re.A
)
_MOST_IN_A_SEGMENT = 3  # placeholders; each more multiplies the cost of a failed match

_Piece = str | tuple[str, int | None]  # text, or a placeholder and its offset


def literal(key: str) -> str:
    """The name that means just this text."""
    return key.replace("{", "{{").replace("}", "}}")


def placeholders(name: str) -> list[str]:
    """Those of a name that is no regular expression."""
    return list(dict.fromkeys(piece[0] for piece in _pieces(name) if isinstance(piece, tuple)))


def outline(name: str) -> str:
    """What a `KeyIndex` needs to know of a name."""
    if name.startswith(REGEX):
        return regex_outline(name.removeprefix(REGEX))
    return "".join(piece if isinstance(piece, str) else ANY for piece in _pieces(name))


def _pieces(name: str) -> list[_Piece]:
    pieces: list[_Piece] = []
    for match in _PIECE.finditer(name.removesuffix(".")):
        if match[1]:
            pieces.append((match[1], int(match[2] + match[3]) if match[2] else None))
        elif match[0] in ("{", "}"):
            raise Unsuited(f"{name} has a brace that is neither like {{n}} nor like {{n+1}}")
        else:
            pieces.append(match[0][0] if match[0] in ("{{", "}}") else match[0])
    return pieces


class Rule:
    """Finds keys by one name, and gives each its keys under some other names."""

    def __init__(self, source: str, to: Sequence[str] = (), *, counter: str | None = None) -> None:
        """`counter` is a placeholder that only one side has, and that stands for a number."""
        self.source, self._to = source, to
        self.is_regex = source.startswith(REGEX)
        self.start = ""  # how every matching key starts
        self.is_literal = False
        if self.is_regex:
            self._regex = _compiled(source, to)
            return
        pieces, self._targets = _pieces(source), [_pieces(name) for name in to]
        if not pieces:
            raise Unsuited('a name is empty; "re:^" matches the start of every key')
        names = placeholders(source)
        wanted = [p for target in self._targets for p in target if isinstance(p, tuple)]
        if unknown := [name for name, _ in wanted if name not in (*names, counter)]:
            raise Unsuited(f"{{{unknown[0]}}} is not in {source}")
        numbers = {name for name, offset in wanted if offset is not None} | {counter}
        expression = _expression(source, pieces, numbers)
        self.start, self.is_literal = outline(source).partition(ANY)[0], not names
        if names:  # thousands of literal names would be slow to compile
            self._regex = re.compile(expression)

    def match(self, key: str) -> Mapping[str, str] | None:
        """The text of each placeholder, and under "" the rest of the key; None for no match."""
        if self.is_regex:
            return {} if self._regex.search(key) else None
        if not key.startswith(self.start):
            return None
        if self.is_literal:
            rest = key[len(self.start) :]
            return {"": rest[1:]} if rest[:1] in ("", ".") else None
        found = self._regex.match(key)
        return found and {**found.groupdict(), "": key[found.end() + 1 :]}

    def matches(self, keys: Iterable[str]) -> Iterator[tuple[str, Mapping[str, str]]]:
        keys = keys.near(outline(self.source)) if isinstance(keys, KeyIndex) else keys
        near = (key for key in keys if key.startswith(self.start))
        return ((key, found) for key in near if (found := self.match(key)) is not None)

    def new_keys(self, key: str, found: Mapping[str, str]) -> tuple[str, ...]:
        if self.is_regex:
            keys = tuple(self._regex.sub(name, key) for name in self._to)
        else:
            keys = tuple(
                join("".join(_filled(piece, found) for piece in target), found[""])
                for target in self._targets
            )
        if "" in keys:
            raise Unsuited(f"{key} would get an empty name")
        return keys


def _compiled(source: str, replacements: Sequence[str]) -> re.Pattern[str]:
    try:
        regex = re.compile(source.removeprefix(REGEX))
        for replacement in replacements:
            regex.sub(replacement, "")  # checks its escapes and groups
    except (re.error, IndexError, OverflowError, RecursionError, ValueError) as error:
        raise Unsuited(f"{source} is not a valid regular expression: {error}") from None
    return regex


def _expression(source: str, pieces: Sequence[_Piece], numbers: set[str | None]) -> str:
    parts: list[str] = []
    seen: set[str] = set()
    in_segment = 0
    for before, piece in zip(["", *pieces], pieces, strict=False):
        if isinstance(piece, str):
            parts.append(re.escape(piece))
            in_segment *= "." not in piece
            continue
        name, offset = piece
        in_segment += 1
        if offset is not None:
            raise Unsuited(f"{source} has an offset, which only `to` may have")
        if isinstance(before, tuple) or in_segment > _MOST_IN_A_SEGMENT:
            most = _MOST_IN_A_SEGMENT
            raise Unsuited(f"{source} has placeholders side by side, or over {most} in a segment")
        text = "[0-9]{1,18}" if name in numbers else "[^.]+"
        parts.append(f"(?P={name})" if name in seen else f"(?P<{name}>{text})")
        seen.add(name)
    return "".join(parts) + r"(?=\.|\Z)"


def _filled(piece: _Piece, found: Mapping[str, str]) -> str:
    if isinstance(piece, str):
        return piece
    name, offset = piece
    if offset is None:
        return found[name]
    if (number := int(found[name]) + offset) < 0:
        raise Unsuited(f"{{{name}{offset:+}}} would be {number}")
    return str(number)


def first_matches(rules: Sequence[Rule], keys: Collection[str]) -> dict[str, tuple[int, str]]:
    """For each key that a rule matches, the number of the first such rule, and the new key."""
    plain = {rule.start: n for n, rule in reversed(list(enumerate(rules))) if rule.is_literal}
    others = [(number, rule) for number, rule in enumerate(rules) if not rule.is_literal]
    filed = for_names(len(others), keys)
    patterned = {key: number for number, rule in others[::-1] for key, _ in rule.matches(filed)}
    result = {}
    for key in keys:
        paths = (key, *ancestors(key)) if plain else ()
        first = min((plain[path] for path in paths if path in plain), default=len(rules))
        if (first := min(first, patterned.get(key, first))) < len(rules):
            result[key] = first, rules[first].new_keys(key, rules[first].match(key) or {})[0]
    return result
