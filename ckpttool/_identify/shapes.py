"""How far a model's keys and shapes are from a file's. This module imports no torch."""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ckpttool._base.keys import leaf
from ckpttool._conventions.layouts import CONSTANTS, MASKS
from ckpttool._conventions.norms import COUNTER
from ckpttool._tensor.lazy import Shape

Shapes = Mapping[str, Shape | None]  # None fits any shape, as a lazy layer's does
# One number that a model shows: a key with an axis, or the start of keys with `COUNT`.
Measure = tuple[str, int]
COUNT = -1  # of the indices that follow that start

_NUMBER = re.compile(r"[0-9]+")
_ABSENT = 2.0  # the cost of a pattern that only one side has; one of a wrong shape costs below 1


@functools.lru_cache(1 << 16)
def masked(key: str) -> str:
    """The key without its numbers, so that twelve equal layers count once."""
    return _NUMBER.sub("#", key)


@functools.lru_cache(1 << 16)
def _indices(key: str) -> tuple[tuple[str, str], ...]:
    return tuple((key[: found.start()], found[0]) for found in _NUMBER.finditer(key))


def measures_of(shapes: Shapes) -> dict[Measure, int]:
    found = {(key, axis): n for key, shape in shapes.items() for axis, n in enumerate(shape or ())}
    counts = Counter(start for start, _ in {pair for key in shapes for pair in _indices(key)})
    return found | {(start, COUNT): counts[start] for start in sorted(counts)}


def words_in(names: Iterable[str]) -> set[str]:
    return {word for name in names for word in re.findall(r"[a-z]{2,}", name.lower())}


class Leftovers(NamedTuple):
    missing: list[str]  # from the file
    unexpected: list[str]
    other_shapes: dict[str, tuple[Shape | None, Shape | None]]  # the file's, then the model's


class Wanted:
    """A file's keys and shapes."""

    def __init__(self, shapes: Shapes, tied: Iterable[Iterable[str]] = ()) -> None:
        self.shapes, self.measures = shapes, measures_of(shapes)
        self.tied = [frozenset(group) for group in tied]
        self.patterns = Counter(map(masked, shapes))
        self._alike = Counter((masked(start), axis) for start, axis in self.measures)
        sizes = Counter[int]()
        for pattern in {(masked(key), shape) for key, shape in shapes.items()}:
            sizes.update(pattern[1] or ())
        self.sizes = sorted(sizes, key=lambda size: (size < 4, -sizes[size], size))
        # Old files hold buffers that today's models compute. `auto` drops those.
        self.constants = {
            key
            for key, shape in shapes.items()
            if leaf(key) in CONSTANTS or (leaf(key) in MASKS and (shape or ())[:-2] == (1, 1))
        }

    def as_saved(self, shapes: Shapes, ties: Iterable[list[str]]) -> Shapes:
        """A model's shapes, without the keys that a file may lack: counters and tied keys."""
        spare = {key for key in shapes if key.endswith(COUNTER)}
        for tie in ties:  # but a further copy of a shared block makes a deeper model
            saved = set(map(masked, self.shapes.keys() & tie))
            spare.update(key for key in tie if saved and masked(key) not in saved)
        spare -= self.shapes.keys()
        return {key: shape for key, shape in shapes.items() if key not in spare}

    def weight(self, measure: Measure) -> float:
        """All measures of one pattern weigh 1 together. A count stands for many keys."""
        return (1 + 2 * (measure[1] == COUNT)) / self._alike[masked(measure[0]), measure[1]]

    def distance(self, shapes: Shapes) -> float:
        """Zero if they fit."""
        keys, costs, own = Counter(self.patterns), dict[str, float](), set()
        for key, shape in shapes.items():
            own.add(pattern := masked(key))
            if key not in self.shapes:
                keys[pattern] += 1
                costs[pattern] = costs.get(pattern, 0) + 1
            elif shape != (theirs := self.shapes[key]) and None not in (shape, theirs):
                assert shape is not None and theirs is not None
                wrong = sum(a != b for a, b in zip(shape, theirs, strict=False))
                share = wrong / len(shape) if len(shape) == len(theirs) else 1
                costs[pattern] = costs.get(pattern, 0) + 0.1 + 0.6 * share
        for key in self.shapes.keys() - shapes.keys() - self.constants:
            costs[masked(key)] = costs.get(masked(key), 0) + 1
        shared = own & self.patterns.keys()
        parts = (cost / keys[one] if one in shared else _ABSENT for one, cost in costs.items())
        return round(sum(sorted(parts)), 9)

    def leftovers(self, shapes: Shapes) -> Leftovers:
        pairs = ((key, own, shapes[key]) for key, own in self.shapes.items() if key in shapes)
        return Leftovers(
            [key for key in shapes if key not in self.shapes],
            [key for key in self.shapes if key not in shapes],
            {key: (a, b) for key, a, b in pairs if a != b and None not in (a, b)},
        )

    def under(self, prefix: str) -> "Wanted":
        """The same weights, of which every key loses this start."""
        if not prefix:
            return self
        shapes = {key.removeprefix(prefix): shape for key, shape in self.shapes.items()}
        return Wanted(shapes, ([key.removeprefix(prefix) for key in tie] for tie in self.tied))

    def prefixes(self) -> list[str]:
        """No prefix, and each that all keys have, such as Lightning's `model.`."""
        found, segments = [""], next(iter(self.shapes)).split(".")[:-1]
        for segment in segments[:4]:
            if not all(key.startswith(f"{found[-1]}{segment}.") for key in self.shapes):
                break
            found.append(f"{found[-1]}{segment}.")
        return found
