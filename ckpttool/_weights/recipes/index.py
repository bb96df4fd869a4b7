"""Finding the keys that a name could match, without trying it on every key.

Keys are filed under their words: `blocks.17.fc1` has `blocks`, `17`, `fc` and `1`. A name's outline
is its text with `ANY` wherever it can vary, so a key that it matches has the outline's words.
"""

import re
from collections.abc import Collection, Iterable, Iterator

ANY = "\0"
FEW = 16  # with no more names than this, filing the keys costs more than it saves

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
    pieces, depth = [], 0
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
        self._filed: dict[str, set[str]] = {}
        self._places: dict[str, int] = {}
        self._added = 0
        for key in keys:
            self.add(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def add(self, key: str) -> None:
        self._added = self._places[key] = self._added + 1
        for word in _WORD.findall(key):
            self._filed.setdefault(word, set()).add(key)

    def remove(self, key: str) -> None:
        del self._places[key]
        for word in set(_WORD.findall(key)):
            self._filed[word].remove(key)
            if not self._filed[word]:
                del self._filed[word]

    def near(self, outline: str) -> list[str]:
        """Every key that a name with this outline matches, and maybe more, in the order added."""
        whole, parts = [], []
        for word in _WORD.finditer(outline):
            if ANY in outline[max(word.start() - 1, 0) : word.end() + 1]:
                parts.append(word[0])
            else:
                whole.append(self._filed.get(word[0], set()))
        keys: Collection[str] = self._places
        if whole:
            whole.sort(key=len)
            keys = whole[0].intersection(*whole[1:]) if len(whole[0]) > FEW else whole[0]
        for part in parts:
            if len(keys) > FEW:
                keys = [key for key in keys if part in key]
        return sorted(keys, key=self._places.__getitem__)


def for_names(count: int, keys: Collection[str]) -> Iterable[str]:
    """The keys, filed if that pays for so many names."""
    return KeyIndex(keys) if count > FEW else keys
