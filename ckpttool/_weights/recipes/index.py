"""Finding the keys that a name could match, without trying it on every key.

Keys are filed under their words: `blocks.17.fc1` has `blocks`, `17`, `fc` and `1`. A name's outline
is its text with `ANY` wherever it can vary, so a key that it matches has the outline's words.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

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
    """A set of keys that may change."""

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
        """Every key that a name with this outline matches, and maybe more, in the order added."""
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
    """The keys, filed if that pays for so many names."""
    return KeyIndex(keys) if count > FEW else keys
