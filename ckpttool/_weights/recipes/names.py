"""A recipe's names: `blocks.{n}.attn` stands for every key under each such module."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from ckpttool._base.keys import ancestors, join
from ckpttool._weights.rules import RenameRule
from ckpttool._weights.steps.base import Unsuited

REGEX = "re:"  # starts a name that is a regular expression

# Finding the keys that a name could match, without trying it on every key.
#
# Keys are filed under their words: `blocks.17.fc1` has `blocks`, `17`, `fc` and `1`. A name's
# outline is its text with `ANY` wherever it can vary, so a key that it matches has the outline's
# words.

ANY = "\0"
FEW = 16  # with no more names than this, filing the keys costs more than it saves

_DIGITS = 4
_WORD = re.compile(r"[0-9]+|[^\W\d_]+")
_GLOB_WILDCARD = re.compile(r"[*?]|\[.*", re.S)
_SEGMENT_ENDS = re.compile(r"\((\?[=:])?\\\.\|(\$|\\Z)\)|[$^]|\\[AZb]")
_REGEX_PIECE = re.compile(
    rf"(?P<end>{_SEGMENT_ENDS.pattern})|(?P<repeat>[*+?]|\{{[0-9,]*\}})"
    r"|\\(?P<escaped>\W)|(?P<any>\.|\\[dDsSwWB]|\[\^?\]?(\\.|[^]\\])*\])"
    r"|(?P<open>\((?!\?)|\(\?[:=!<P])|(?P<unknown>\\|\()|.",
    re.S,
)


def glob_outline(glob: str) -> str:
    """`*.17.fc?` has the outline `ANY.17.fcANY`."""
    return _GLOB_WILDCARD.sub(ANY, glob)


def regex_outline(regex: str) -> str:
    r"""`^h\.17\.(q|k)` has the outline `ANY.h.17.ANY`. What is not understood may be anything."""
    pieces, depth = list[str](), 0
    for match in _REGEX_PIECE.finditer(regex):
        if match["unknown"] or (match[0] == "|" and not depth):
            return ANY
        depth += bool(match["open"]) - (match[0] == ")")
        if match["repeat"]:
            pieces[-1:] = [ANY]
        elif depth or match["any"] or match[0] == ")":
            pieces.append(ANY)
        else:
            pieces.append("." if match["end"] else match["escaped"] or match[0])
    return "".join([ANY, *pieces, ANY])


class KeyIndex:
    """A changing set of keys, filed under their words so that a name is tried on only a few."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._words = defaultdict[str, set[str]](set)
        self._numbers = defaultdict[str, set[str]](set)  # by any few digits of a number in them
        self._places: dict[str, int] = {}
        self._added = 0
        for key in keys:
            self.add(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def add(self, key: str) -> None:
        self._added = self._places[key] = self._added + 1
        for keys in self._files(key):
            keys.add(key)

    def remove(self, key: str) -> None:
        del self._places[key]
        for keys in self._files(key):
            keys.discard(key)

    def _files(self, key: str) -> Iterator[set[str]]:
        for word in _WORD.findall(key):
            yield self._words[word]
            for start in range(len(word) if word.isdigit() else 0):
                ends = range(start + 1, min(start + _DIGITS, len(word)) + 1)
                yield from (self._numbers[word[start:end]] for end in ends)

    def near(self, outline: str) -> list[str]:
        """Return every key that a name with this outline matches, and maybe more, in order."""
        files, parts = [], []
        for word in _WORD.finditer(outline):
            if ANY not in outline[max(word.start() - 1, 0) : word.end() + 1]:
                files.append(self._words[word[0]])
                continue
            parts.append(word[0])  # a key's word may be longer
            files += [self._numbers[word[0][:_DIGITS]]] if word[0].isdigit() else []
        files.sort(key=len)
        keys: Collection[str] = files[0].intersection(*files[1:]) if files else self._places
        for part in parts:
            keys = [key for key in keys if part in key]
        return sorted(keys, key=self._places.__getitem__)


def for_names(count: int, keys: Collection[str]) -> Iterable[str]:
    """Return the keys, as a `KeyIndex` if looking up `count` names makes that worthwhile."""
    return KeyIndex(keys) if count > FEW else keys


_PIECE = re.compile(
    r"\{\{|\}\}|\{([A-Za-z_]\w{0,40})(?: ?([+-]) ?([0-9]{1,9}))?\}|[{}]|[^{}]+", re.A
)
_MOST_IN_A_SEGMENT = 3  # placeholders; each more multiplies the cost of a failed match

_Piece = str | tuple[str, int | None]  # text, or a placeholder and its offset


def literal(key: str) -> str:
    """Return the name that matches just this text, with its braces escaped."""
    return key.replace("{", "{{").replace("}", "}}")


def as_pattern(rule: RenameRule) -> RenameRule:
    """Return a rule of the `rename` option as a recipe spells it."""
    return rule if rule[0].startswith(REGEX) else (literal(rule[0]), literal(rule[1]))


def placeholders(name: str) -> list[str]:
    """Return the placeholders of a name that is no regular expression: `n` for `h.{n}`."""
    return list(dict.fromkeys(piece[0] for piece in _pieces(name) if isinstance(piece, tuple)))


def outline(name: str) -> str:
    """Return the name's text with `ANY` wherever it can vary, for `KeyIndex.near`."""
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
    """Matches keys against one name, and makes their new keys from the names in `to`.

    `Rule("h.{n}", ["blocks.{n+1}"])` makes `blocks.1.fc.bias` from `h.0.fc.bias`.
    """

    allows_empty_key = False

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
        self.start = "".join(map(str, takewhile(lambda piece: isinstance(piece, str), pieces)))
        self.is_literal = not names
        if names:  # thousands of literal names would be slow to compile
            self._regex = re.compile(_expression(source, pieces, numbers))

    @classmethod
    def of_option(cls, rule: RenameRule) -> "Rule":
        """Return a rule of the `rename` option, in which braces are plain text."""
        old, new = as_pattern(rule)
        made = cls(old, [new])
        made.allows_empty_key = True
        return made

    def match(self, key: str) -> Mapping[str, str] | None:
        """Return each placeholder's text, and the key's rest under "". None means no match."""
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
        if "" in keys and not self.allows_empty_key:
            raise Unsuited(f"{key} would get an empty name")
        return keys

    def by_new_key(self, keys: Iterable[str]) -> dict[str, list[str]]:
        """Return the matching keys, grouped by the first new key that each gets."""
        groups: dict[str, list[str]] = {}
        for key, found in self.matches(keys):
            groups.setdefault(self.new_keys(key, found)[0], []).append(key)
        return groups


def _compiled(source: str, replacements: Sequence[str]) -> re.Pattern[str]:
    try:
        regex = re.compile(source.removeprefix(REGEX))
        for replacement in replacements:
            regex.sub(replacement, "")  # checks its escapes and groups
    except (re.error, IndexError, OverflowError, RecursionError, ValueError) as error:
        raise Unsuited(f"{source} is not a valid regular expression: {error}") from error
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


class Renamed(NamedTuple):
    moves: dict[str, str]  # old key -> new key, for each key that a rule matches
    unmatched: list[int]  # the numbers of the rules that match no key


def rename(rules: Sequence[Rule], keys: Collection[str]) -> Renamed:
    """Rename the keys, each by the first rule that matches it. Options and recipes both do this."""
    literals: dict[str, list[int]] = {}  # indexed, since there may be thousands
    matches: dict[str, list[int]] = {}
    filed = for_names(sum(not rule.is_literal for rule in rules), keys)
    for number, rule in enumerate(rules):
        if rule.is_literal:
            literals.setdefault(rule.start, []).append(number)
        else:
            for key, _ in rule.matches(filed):
                matches.setdefault(key, []).append(number)
    moves, matched = {}, set()
    for key in keys:
        paths = (key, *ancestors(key)) if literals else ()
        if numbers := matches.get(key, []) + [n for path in paths for n in literals.get(path, ())]:
            matched.update(numbers)
            first = rules[min(numbers)]
            moves[key] = first.new_keys(key, first.match(key) or {})[0]
    return Renamed(moves, [number for number in range(len(rules)) if number not in matched])


def moves_by(rules: Sequence[RenameRule], keys: Collection[str]) -> dict[str, str]:
    """Return the new key for each key that these rules of the `rename` option change."""
    moves = rename(list(map(Rule.of_option, rules)), keys).moves if keys else {}
    return {old: new for old, new in moves.items() if old != new}


# Folding names that recur in numbered blocks: `h.0.q`, `h.1.q` and so on become `h.{n}.q`.

Names = tuple[str, ...]

_NUMBER = re.compile(r"(?<![0-9])(0|[1-9][0-9]{0,8})(?![0-9])")
_PLACEHOLDERS = "nmkjihgfedcba"


class Family(NamedTuple):
    """Rows of names, and the one row of a recipe's names that stands for them."""

    pattern: Names
    rows: list[Names]


def families(rows: Sequence[Names], known: int = 1) -> list[Family]:
    """Group rows that differ only in their numbers.

    The first `known` names of a row are looked up, and must all show every number that varies. The
    others are made from them, so each of their numbers is one of those, with some offset.
    """
    groups: dict[tuple[Names, ...], list[tuple[Names, list[int]]]] = {}
    for row in rows:
        pieces = [_NUMBER.split(name) for name in row]
        numbers = [int(number) for name in pieces for number in name[1::2]]
        groups.setdefault(tuple(tuple(name[::2]) for name in pieces), []).append((row, numbers))
    return [one for texts, members in groups.items() for one in _folded(texts, members, known)]


def as_is(row: Names) -> Family:
    return Family(tuple(map(literal, row)), [row])


def _folded(
    texts: tuple[Names, ...], members: list[tuple[Names, list[int]]], known: int
) -> Iterator[Family]:
    if len(members) == 1:
        yield as_is(members[0][0])
        return
    columns = list(zip(*(numbers for _, numbers in members), strict=True))
    owners = [place for place, name in enumerate(texts) for _ in name[1:]]
    variables: dict[tuple[int, ...], tuple[str, int]] = {}  # by the steps from the first row
    spelt = []
    for place, (column, owner) in enumerate(zip(columns, owners, strict=True)):
        steps = tuple(number - column[0] for number in column)
        if not any(steps):
            spelt.append(str(column[0]))
            continue
        if owner == 0 and steps not in variables and len(variables) < len(_PLACEHOLDERS):
            variables[steps] = _PLACEHOLDERS[len(variables)], column[0]
        name, first = variables.get(steps, ("", 0))
        if not name or (owner < known and first != column[0]):
            parts: dict[int, list[tuple[Names, list[int]]]] = {}
            for member in members:
                parts.setdefault(member[1][place], []).append(member)
            yield from (one for part in parts.values() for one in _folded(texts, part, known))
            return
        spelt.append(f"{{{name}{column[0] - first:+}}}" if first != column[0] else f"{{{name}}}")
    numbers = iter(spelt)
    pattern = (
        literal(name[0]) + "".join(next(numbers) + literal(text) for text in name[1:])
        for name in texts
    )
    yield Family(tuple(pattern), [row for row, _ in members])
