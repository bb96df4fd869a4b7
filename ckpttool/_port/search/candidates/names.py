"""What names suggest. They only settle what the search tries first, and prove nothing."""

import functools
import re

from ckpttool._base.keys import leaf
from ckpttool._conventions.words import SYNONYMS

_FUSED_ORDER = ("q", "k", "v", "gate", "up")


@functools.lru_cache(maxsize=4096)
def _last_words(key: str) -> frozenset[str]:
    words = re.findall("[a-z]+", " ".join(key.lower().split(".")[-2:]))
    return frozenset(SYNONYMS.get(word, word) for word in words)


@functools.lru_cache(maxsize=1 << 14)
def unlikeness(a: str, b: str) -> float:
    """From 0 to 0.5; and 0.5 more for `q` against `v`, or less for `q` against `query`."""
    ours, theirs, places = _last_words(a), _last_words(b), (fused_place(a), fused_place(b))
    share = len(ours ^ theirs) / max(len(ours | theirs), 1)
    role = 0.0 if None in places else 0.5 if places[0] != places[1] else -0.5
    return (leaf(a) != leaf(b)) / 6 + share / 3 + role


def fused_place(key: str) -> int | None:
    """Where convention puts this layer in a fused one: 0 for `to_q.weight`, 1 for `key.bias`."""
    places = [place for place, word in enumerate(_FUSED_ORDER) if word in _last_words(key)]
    return places[0] if len(places) == 1 else None


def numbered(key: str) -> list[tuple[str, int]]:
    """Each list that the key may be in, the innermost first, with the key's number there."""
    found = re.finditer(r"(?<![^._])\d{1,6}(?![^.])", key)
    return [(f"{key[: one.start()]}\0{key[one.end() :]}", int(one[0])) for one in found][::-1]
