"""Solving for the numbers among the arguments, from the sizes and the counts that each moves."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from ckpttool._base.keys import leaf
from ckpttool._identify.builds import Build, Builds, Values
from ckpttool._identify.choices import is_list, is_number
from ckpttool._identify.shapes import COUNT, Measure, masked

DEPTH = re.compile(r"(layers?|depths?|blocks?|repeats?|stages?|experts?)(_|$)|block_config")
DIVISOR = re.compile(r"heads?$|head_?(dim|size|channels)|groups?$")
_NO_SIZE = re.compile(r"drop|(^|[._])eps|momentum|_(token_)?(id|index|idx)$|std$|theta")
_MOST_IN_A_LIST = 64
_LARGEST = 1 << 31


class Slot(NamedTuple):
    """An argument, or one place in its list."""

    name: str
    path: tuple[int, ...] = ()
    twins: tuple[int, ...] = ()  # other places in a flat list, which hold the same number

    def holding(self, whole: Any, value: Any) -> Any:
        """The argument's value, with another in this place."""
        if not self.path:
            return value
        places, inner = (self.path[0], *self.twins), Slot(self.name, self.path[1:])
        items = (inner.holding(one, value) if at in places else one for at, one in enumerate(whole))
        return type(whole)(items)


def slots_in(name: str, value: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[Slot, Any]]:
    if not is_list(value):
        yield Slot(name, path), value
    elif len(value) <= _MOST_IN_A_LIST:
        for at, one in enumerate(value):
            yield from slots_in(name, one, (*path, at))


def _twins_in(name: str, value: Any) -> Iterator[tuple[Slot, Any]]:
    """Equal numbers often change together, as a window's height and width do."""
    if is_list(value) and len(value) > 1 and all(map(is_number, value)):
        places = [at for at, one in enumerate(value) if one == value[-1]]
        if places[1:]:
            yield Slot(name, tuple(places[:1]), tuple(places[1:])), value[-1]
        if len(places) > 2 and value[0] == value[-1]:  # channels, then a height and a width
            yield Slot(name, (places[-2],), (places[-1],)), value[-1]


def resized(items: Any, length: int) -> Any:
    """The list, cut short or with its last item repeated."""
    return type(items)([*items[:length], *items[-1:] * (length - len(items))])


class Probe(NamedTuple):
    """What another value in one slot did."""

    value: Any
    built: Build
    moved: list[Measure]


class Numbers:
    def __init__(self, builds: Builds) -> None:
        self._builds = builds
        self._moves: dict[Slot, set[str]] = {}  # the patterns that each was seen to move

    def forget(self) -> None:
        self._moves.clear()

    def slots(self, built: Build, held: Collection[str] = ()) -> dict[Slot, Any]:
        """The numbers that may be varied. Depths come first, as they make builds quicker."""
        names = [one.name for one in self._builds.free() if one.name not in held]
        names.sort(key=lambda name: not DEPTH.search(name))
        values = ((name, self._builds.value(built, name)) for name in names)
        own = (pair for item in values for pair in (*_twins_in(*item), *slots_in(*item)))
        return {slot: value for slot, value in own if is_number(value)}

    def with_value(self, built: Build, slot: Slot, value: Any, held: Collection[str]) -> Build:
        """The build with another number. If that does not build, others may change with it."""
        if slot.name not in self._builds.arguments:
            return built
        own = {slot.name: slot.holding(self._builds.value(built, slot.name), value)}
        found = self._builds.varied(built, own)
        if found.error is None or not value or slot.name not in self._builds.arguments:
            return found
        for others in self._companions(built, slot, value, held):
            if (mended := self._builds.varied(built, {**others, **own})).error is None:
                return mended
        return found

    def _companions(
        self, built: Build, slot: Slot, new: Any, held: Collection[str]
    ) -> Iterator[Values]:
        """Other changes that one number may call for, as a new width does for other heads."""
        others = self.slots(built, held)
        old = others.pop(slot, 0)
        whole = {s: n for s, n in others.items() if type(n) is int and s.name != slot.name}
        if type(new) is not int:
            return

        def changes(numbers: dict[Slot, int]) -> Iterator[Values]:
            found: dict[str, Any] = {}
            for one, number in numbers.items():
                before = found.get(one.name, self._builds.value(built, one.name))
                found[one.name] = one.holding(before, number)
            yield from [found] * bool(found)

        divisors = {s: math.gcd(n, new) for s, n in whole.items() if n > 1 and new % n}
        named = {s: n for s, n in divisors.items() if DIVISOR.search(s.name)}
        indices = {s: 0 for s, n in whole.items() if new <= n < old and _NO_SIZE.search(s.name)}
        yield from changes(indices)
        yield from changes(indices | {s: n for s, n in named.items() if s.path == slot.path})
        yield from changes(indices | named)
        lists = {one.name: self._builds.value(built, one.name) for one in self._builds.free()}
        lists = {k: v for k, v in lists.items() if is_list(v) and len(v) == old and k not in held}
        if lists and not slot.path and new <= _MOST_IN_A_LIST:
            yield {name: resized(items, new) for name, items in lists.items()}
        yield from changes(
            {s: new for s, n in whole.items() if n == old and not DEPTH.search(s.name)}
        )
        dividing = [s for s in divisors if old % whole[s] == 0 and s not in named]
        for one in sorted(dividing, key=lambda s: bool(self._moves.get(s)))[:3]:
            yield from changes({one: divisors[one]})
        yield from changes(dict.fromkeys(named, 1))
        if DIVISOR.search(slot.name) and old:  # what it divides may have to grow with it
            grown = {s: n * new // old for s, n in whole.items() if n % new and not s.path}
            yield from ({one.name: size} for one, size in list(grown.items())[:3])

    def probe(self, built: Build, slot: Slot, value: Any, held: Collection[str]) -> Probe | None:
        """Try a near value that builds."""
        for other in near(slot, value):
            if slot.name not in self._builds.arguments:
                break
            own = {slot.name: slot.holding(self._builds.value(built, slot.name), other)}
            if (found := self._builds.varied(built, own)).error is None:
                return self._probe_of(built, slot, other, found)
        if (found := self.with_value(built, slot, 2 * value or 1, held)).error is None:
            return self._probe_of(built, slot, 2 * value or 1, found)
        self._moves[slot] = set()
        return None

    def _probe_of(self, built: Build, slot: Slot, value: Any, found: Build) -> Probe:
        moved: list[Measure] = []
        if found.shapes != built.shapes:
            moved = [one for one, n in built.measures.items() if found.measures.get(one, n) != n]
        self._moves[slot] = {masked(start) for start, _ in moved}
        return Probe(value, found, moved)

    def wrong(self, built: Build) -> dict[Measure, int]:
        """The measures that differ from the file's, with the file's values."""
        theirs = self._builds.wanted.measures
        return {one: theirs[one] for one, n in built.measures.items() if theirs.get(one, n) != n}

    def substituted(self, built: Build, held: Collection[str]) -> Build | None:
        """The quick way: where the model has 768 and the file 48, an argument of 768 becomes 48."""
        pairs: dict[tuple[int, int, bool], float] = {}
        for measure, size in self.wrong(built).items():
            pair = built.measures[measure], size, measure[1] == COUNT
            pairs[pair] = pairs.get(pair, 0) + self._builds.wanted.weight(measure)
        slots = self.slots(built, held)
        for old, new, is_count in sorted(pairs, key=lambda pair: (-pair[2], -pairs[pair]))[:8]:
            own = [s for s, n in slots.items() if n == old and not _NO_SIZE.search(s.name)]
            own = [s for s in own if bool(DEPTH.search(s.name)) == is_count] or own
            own = [s for s in own if self._moves.get(s, True)]
            tried = [self.with_value(built, one, new, held) for one in own[:6]]
            if tried and (best := min(tried, key=by_distance)).distance < built.distance:
                return best
        return None

    def solved(self, built: Build, held: Collection[str], misses: list[Build]) -> Build | None:
        """Probe each number, and try the values that would mend the most. Adds to the `misses`."""
        wrong = self.wrong(built)
        patterns, plans = {masked(start) for start, _ in wrong}, []
        for slot, value in self.slots(built, held).items() if wrong else ():
            if _NO_SIZE.search(slot.name) or not self._moves.get(slot, patterns) & patterns:
                continue
            if (probe := self.probe(built, slot, value, held)) and wrong.keys() & probe.moved:
                if not probe.built.distance:
                    return probe.built
                plans += [(*one, slot, value, probe) for one in self._votes(built, value, probe)]
        plans.sort(key=lambda plan: -plan[0])
        best = built
        for gain, guess, slot, value, _ in plans:
            if best is not built and gain < 0.9 * plans[0][0]:
                break
            misses.append(self._nearest(built, slot, value, guess, held))
            best = min(best, misses[-1], key=by_distance)
        if best is not built:
            return best
        for slot, (value, probe) in {plan[2]: plan[3:] for plan in plans}.items():
            found = self._closing_in(built, slot, value, probe, held)
            if found.distance < built.distance:
                return found
        return None

    def _votes(self, built: Build, value: Any, probe: Probe) -> list[tuple[float, float]]:
        """The likeliest values, each after the weight that it would mend less what it spoils."""
        wanted, spoilt = self._builds.wanted, 0.0
        cases: dict[tuple[int, int, int], float] = {}
        for one in (one for one in probe.moved if one in wanted.measures):
            sizes = built.measures[one], probe.built.measures[one], wanted.measures[one]
            if sizes[0] == sizes[2]:
                spoilt += wanted.weight(one)
            else:
                cases[sizes] = cases.get(sizes, 0) + wanted.weight(one)
        votes: dict[float, float] = {}
        exact: dict[float, float] = {}
        for sizes, weight in cases.items():
            own: dict[float, float] = {}
            for rank, guess in enumerate(_roots(value, probe.value, *sizes)):
                is_whole = abs(guess - round(guess)) < 1e-6
                if is_whole or type(value) is float or (value < 9 and not rank):
                    own.setdefault(round(guess, 2), 1 if is_whole or type(value) is float else 0.2)
                    exact.setdefault(round(guess, 2), guess)
                elif not rank:
                    own.setdefault(round(guess), 0.3)
            for place, (guess, share) in enumerate(own.items()):
                votes[guess] = votes.get(guess, 0) + weight * share * (1 - place / 20)
        best = Counter(votes).most_common(3)
        return [
            (weight - spoilt, exact.get(guess, guess)) for guess, weight in best if guess != value
        ]

    def _nearest(
        self, built: Build, slot: Slot, value: Any, guess: float, held: Collection[str]
    ) -> Build:
        """Of the guess and its roundings, the shortest that does as well as any."""
        if type(value) is int and abs(guess - round(guess)) < 1e-6:
            return self.with_value(built, slot, round(guess), held)
        forms = dict.fromkeys(round(float(guess), digits) for digits in (2, 1, 3, 6, 15))
        best = built
        for form in forms:
            found = self.with_value(built, slot, form, held)
            best = min(best, found, key=by_distance) if best is not built else found
            if found.error or not best.distance:
                break
        return best

    def _closing_in(
        self, built: Build, slot: Slot, value: Any, probe: Probe, held: Collection[str]
    ) -> Build:
        """For a size that follows no simple law, as a flattened image's: a few secant steps."""
        wrong = self.wrong(built)
        measure = max((one for one in probe.moved if one in wrong), key=self._builds.wanted.weight)
        points = [(probe.value, probe.built.measures[measure]), (value, built.measures[measure])]
        for _ in range(6):
            (before, other), (now, size) = points[-2:]
            roots = [*_roots(now, before, size, other, wrong[measure])] if size != other else []
            guess = next(iter(roots[1:2] or roots), now)
            guess = round(guess) if type(value) is int else round(guess, 3)
            if guess in dict(points):
                break
            found = self.with_value(built, slot, guess, held)
            if found.distance < built.distance or measure not in found.measures:
                return found
            points.append((guess, found.measures[measure]))
        return built


def by_distance(built: Build) -> float:
    return built.distance


def near(slot: Slot, value: Any) -> list[Any]:
    """Values to probe with. Doubling comes first, since a small step may be rounded away."""
    if type(value) is float:
        return [value / 2, value * 2] if value else [0.5]
    if value <= 0:
        return [1, 2]
    fewer = [value // 2] * (value > 1)
    first = [*fewer, 2 * value] if DEPTH.search(leaf(slot.name)) else [2 * value, *fewer]
    steps = (value + step for step in (1, 2, 3, 4, 6, 9))
    return [one for one in dict.fromkeys([*first, *steps, 1]) if one != value]


def _roots(x: float, other: float, size: int, moved: int, wanted: int) -> Iterator[float]:
    """Where `size` becomes `wanted`, by each law that takes it to `moved` at `other`."""
    along = (wanted - size) / (moved - size)
    found = [x + along * (other - x)]
    if x > 0 and other > 0:
        for extra in (0, 1, 2):  # such as a class token beside the patches
            if min(size, moved, wanted) > extra:
                share = math.log((wanted - extra) / (size - extra))
                share /= math.log((moved - extra) / (size - extra))
                found += [x * (other / x) ** min(share, 30), x + share * (other - x)][
                    : 2 - (extra > 0)
                ]
        found.append(x * (other / x) ** max(min(along, 30), -30))
    yield from (one for one in found if 0 < one < _LARGEST)
