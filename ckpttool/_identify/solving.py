"""The search for arguments that give a file's keys and shapes."""

import contextlib
import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from ckpttool._identify import arguments
from ckpttool._identify.arguments import DOWNLOADS, REQUIRED, Argument
from ckpttool._identify.builds import Build, Builds, GaveUp, Values
from ckpttool._identify.choices import Choices, is_list, is_number, likeness, may_be
from ckpttool._identify.numbers import DIVISOR, Numbers, Slot, by_distance, resized, slots_in
from ckpttool._identify.shapes import COUNT, masked, words_in

_FIRST_GUESSES = (8, 32, 2, 1, 64, 224, 3)
_INDICES = re.compile(r"skip|_at$|_in$|ind(ex|ices)|idx|ids$")  # lists that pick layers
_MOST_DETOURS = 16
_MOST_CHOICES = 40  # of one argument, in one pass


class Solver:
    """`best` is the nearest build so far, also once the search has given up."""

    def __init__(self, builds: Builds, patience: float = 0) -> None:
        self.builds, self.choices, self.numbers = builds, Choices(builds), Numbers(builds)
        self._patience = patience  # the seconds that each step forward earns
        self._inert: set[str] = set()  # switches that changed no shape
        self._failures = Counter[str]()
        self.best = Build({})

    # A first build.

    def plain_start(self) -> Build:
        """Build it with what was given, and with no download."""
        builds = self.builds
        builds.arguments |= {one.name: one for one in arguments.stated_by(builds.function)}
        values = {
            name: False if isinstance(one.default, bool) else None
            for name, one in builds.arguments.items()
            if DOWNLOADS.search(name) and one.default and one.default is not REQUIRED
            if not is_list(one.default)
        }
        self.best = builds.of({**values, **builds.given})
        return self.best

    def start(self, recorded: Values) -> Build:
        """Likewise, with guesses where that is not enough; and find the arguments it passes on."""
        builds = self.builds
        built = self._completed(self.plain_start().values, recorded)
        while built.error and (further := self._further(built)):
            built = self._completed(further.values, recorded) if further.error else further
        self.best = built if built.error else builds.build(built.values, is_watched=True)
        return self.best

    def _completed(self, values: Values, recorded: Values) -> Build:
        """Add a value for each required argument, including those that only an error names."""
        known, latest = self.builds.arguments, ""
        while True:
            absent = [n for n, one in known.items() if one.default is REQUIRED and n not in values]
            guesses = {name: self._first_guess(known[name], recorded) for name in absent}
            parts = {name.rpartition(".")[0] for name in guesses}
            values = {name: one for name, one in values.items() if name not in parts} | guesses
            built = self.builds.of(values)
            if built.error and latest and arguments.wants_a_part(built.error):
                inner = self.builds.of({**values, latest: {}})
                if inner.error is None or arguments.asked_for(inner.error):
                    del known[latest]
                    built, values = inner, inner.values
            asked = arguments.asked_for(built.error) if built.error else []
            if not (new := [name for name in asked if name not in known and name not in values]):
                return built
            known.update((name, Argument(name, REQUIRED)) for name in new)
            latest = new[-1]

    def _first_guess(self, argument: Argument, recorded: Values) -> Any:
        name, value = argument.name, recorded.get(argument.name, REQUIRED)
        if is_number(value) or (is_list(value) and all(map(is_number, value))):
            return value
        if argument.is_left_alone:
            return {"device": "cpu", "lr": 1e-3, "learning_rate": 1e-3}.get(name)
        if re.search(r"drop|_(id|idx|index)$", name):
            return 0.0 if "drop" in name else 0
        if may_be(argument, "bool") or re.match(r"(use|is|has|with)_|bias$|bidirectional", name):
            return False
        if may_be(argument, "int") or argument.annotation is REQUIRED:
            return 1 if DIVISOR.search(name) and "dim" not in name else _FIRST_GUESSES[0]
        return next(iter(self.choices.of(Build({}), argument, REQUIRED)), None)

    def _further(self, built: Build) -> Build | None:
        """One change with which a failed build comes further."""
        builds = self.builds
        given = [one for one in builds.given.values() if type(one) is int and one > 1]
        free = sorted(builds.free(), key=lambda one: one.default is not REQUIRED)
        guessed = [one.name for one in free if type(built.values.get(one.name)) is int]
        moves: list[Values] = [
            {name: self._scaled(name, size) for name in guessed} for size in _FIRST_GUESSES[1:3]
        ]
        for one in free:
            value, others = builds.value(built, one.name), list[Any]()
            if value is None or value == -1:  # it may be required after all
                others = self.choices.of(built, one, REQUIRED)[:2] if value is None else [8]
            elif type(value) is int and one.default is not REQUIRED:  # it may clash with one given
                others = [math.lcm(value, *given), math.gcd(value, *given)] * bool(given)
                others += builds.wanted.sizes[:1] * (value > 16)
            elif is_list(value):
                lengths = [len(own) for own in builds.given.values() if is_list(own)]
                lengths += [] if one.default is not REQUIRED else [1, 2, 3, 4, 5, 6]
                others = [resized(value, length) for length in lengths]
                others += [[size] * len(value) for size in (8, 32) if one.default is REQUIRED]
            if one.default is REQUIRED:
                others += self.choices.of(built, one, REQUIRED)[:_MOST_CHOICES]
                others += [*_FIRST_GUESSES, [8, 8], [8] * 4, (3, 32, 32), 0.5]
            moves += ({one.name: other} for other in others)
        lists = [(one.name, builds.value(built, one.name)) for one in free]
        for length in {len(one) for one in builds.given.values() if is_list(one)}:
            moves.append({k: resized(one, length) for k, one in lists if is_list(one) and one})
        best = built
        for move in filter(None, moves):
            if (found := builds.varied(built, move)).error is None:
                return found
            is_fault = isinstance(found.error, Exception)  # or else it was too large
            if is_fault and (found.reached > best.reached or not isinstance(best.error, Exception)):
                best = found
        return None if best is built else best

    @staticmethod
    def _scaled(name: str, size: int) -> int:
        return 1 if DIVISOR.search(name) else min(size, 2) if "layer" in name else size

    # The way to a fit.

    def solve(self, built: Build, *, takes_detours: bool = True) -> Build:
        """Come as near as the budget allows."""
        self.best = built
        with contextlib.suppress(GaveUp):
            while self.best.distance:
                misses: list[Build] = []
                self._descend(self.best, misses)
                if not (takes_detours and self.best.distance):
                    break
                if not (
                    self._detour(self.best, misses) or any(map(self._afresh, (self.best, built)))
                ):
                    break
        return self.best

    def by_numbers(self, built: Build, held: Collection[str] = ()) -> Build:
        """Where changing numbers alone leads."""
        numbers = self.numbers
        while built.distance and (
            better := numbers.substituted(built, held) or numbers.solved(built, held, [])
        ):
            built = better
        return built

    def _descend(self, built: Build, misses: list[Build]) -> None:
        """Take steps forward until there is none, even with all that seemed inert tried again."""
        is_thorough = False
        while built.distance:
            misses.clear()
            better = (
                self.numbers.substituted(built, ())
                or self._first_better(built, self._lengths(built), misses)
                or self._best_hinted(built, misses)
                or self.numbers.solved(built, (), misses)
                or self._first_better(built, self._switches(built, False), misses)
            )
            if better:
                built, is_thorough = self._noting(better), False
            elif is_thorough:
                return
            else:
                is_thorough = True
                self.numbers.forget()
                self._inert.clear()

    def _noting(self, built: Build) -> Build:
        if built.distance < self.best.distance:
            self.best = built
            self.builds.budget.at_least(self._patience)
        return built

    def _best_hinted(self, built: Build, misses: list[Build]) -> Build | None:
        """Several switches may each mend a part of what one mends whole."""
        moves = self._switches(built, True)
        better = iter(lambda: self._first_better(built, moves, misses), None)
        best = None
        for found in better:
            best = min(best or found, found, key=by_distance)
            if found.shapes.keys() == self.builds.wanted.shapes.keys():
                break
        return best

    def _first_better(
        self, built: Build, moves: Iterator[Values], misses: list[Build]
    ) -> Build | None:
        for move in moves:
            if not move.keys() <= self.builds.arguments.keys() or repr(move) in self._inert:
                continue
            found = self.builds.varied(built, move)
            if found.shapes == built.shapes:
                self._inert.add(repr(move))
            elif found.error is None:
                name, *others = move
                was_nothing = not others and not self.builds.value(built, name)
                if was_nothing and found.distance and self._may_help(built, found, move[name]):
                    found = self.by_numbers(found)  # its first value was only a guess
                if found.distance < built.distance:
                    return found
                misses.append(found)
            self._failures[repr(move)] += 1
        return None

    def _may_help(self, before: Build, after: Build, value: Any) -> bool:
        """Whether a number in place of None gives keys of the file's, or moves a wrong size."""
        if not (is_number(value) or is_list(value)):
            return False
        new = {masked(key) for key in after.shapes.keys() - before.shapes.keys()}
        if new:
            return new <= self.builds.wanted.patterns.keys()
        wrong = self.numbers.wrong(before)
        return any(after.measures.get(one) not in (None, before.measures[one]) for one in wrong)

    def _lengths(self, built: Build) -> Iterator[Values]:
        """Lists at other lengths. Those of one length change together, and so may a count."""
        builds = self.builds
        if built.shapes.keys() == builds.wanted.shapes.keys():
            return
        values = {one.name: builds.value(built, one.name) for one in builds.free()}
        lists = {name: value for name, value in values.items() if is_list(value)}
        wrong = self.numbers.wrong(built).items()
        gaps = Counter(size - built.measures[one] for one, size in wrong if one[1] == COUNT)
        steps = dict.fromkeys([*(gap for gap, _ in gaps.most_common(2)), -1, 1, -2, 2])
        for length in dict.fromkeys(map(len, lists.values())):
            own = {name: one for name, one in lists.items() if len(one) == length}
            counts = [name for name, one in values.items() if type(one) is int and one == length]
            for new in (length + step for step in steps):
                if not 0 <= new <= 32:
                    continue
                move = {name: resized(one or type(one)([2]), new) for name, one in own.items()}
                yield move
                if 1 < new < length:  # the last may be that of the outputs
                    yield {name: one[: new - 1] + one[-1:] for name, one in own.items()}
                if builds.varied(built, move).error:
                    yield from ({**move, name: new} for name in counts[:3])
                if len(own) > 1 and abs(new - length) == 1:
                    yield from ({name: one} for name, one in move.items())

    def _switches(self, built: Build, is_hinted: bool) -> Iterator[Values]:
        """Other choices, for the arguments whose names the wrong keys hint at, or for the rest."""
        builds, wanted = self.builds, self.builds.wanted
        lone = {*map(masked, built.shapes)} ^ {
            *map(masked, wanted.shapes.keys() - wanted.constants)
        }
        shared = {*map(masked, built.shapes)} & wanted.patterns.keys()
        hints = words_in(lone) - words_in(shared) | words_in(lone) & {"bias", "norm", "head"}
        free = [one for one in builds.free() if bool(hints & words_in([one.name])) == is_hinted]
        later: list[Values] = []
        for one in sorted(free, key=lambda one: self._failures[one.name]):
            if one.name in builds.arguments:
                moves = list(self._moves(built, one, words_in(lone)))
                yield from moves[:2]
                later += moves[2:]
                self._failures[one.name] += 1
        yield from sorted(later, key=lambda move: self._failures[repr(move)])

    def _moves(self, built: Build, argument: Argument, hints: set[str]) -> Iterator[Values]:
        name, whole = argument.name, self.builds.value(built, argument.name)
        has_other_keys = built.shapes.keys() != self.builds.wanted.shapes.keys()
        places, ranked = list(slots_in(name, whole)), []
        for slot, value in places:
            others = self.choices.of(built, argument, value)
            if is_number(value) and has_other_keys and not slot.path:  # 0 and 1 may drop a layer
                others += [0.1 if type(value) is float else 1] if not value else [type(value)(0), 1]
            if type(value) is int and DIVISOR.search(name) and self.numbers.wrong(built):
                width = self.builds.wanted.sizes[0]
                others += [size for size in (8, 4, 2, 1) if width % size == 0][:2]
            if type(value) is int and slot.path and _INDICES.search(name) and len(whole) <= 4:
                others += [index for index in range(16) if index != value]
            scores = [self._promise(one, value, whole, hints) for one in others]
            order = sorted(range(len(others)), key=lambda at: -scores[at])[:_MOST_CHOICES]
            ranked += [(rank, slot, others[at]) for rank, at in enumerate(order)]
        for _, slot, other in sorted(ranked, key=lambda move: move[0]):
            yield {name: slot.holding(whole, other)}

    @staticmethod
    def _promise(other: Any, value: Any, whole: Any, hints: set[str]) -> float:
        """Of hundreds of names, those like the present one or like the file's keys come first."""
        if not isinstance(other, str):
            return 0
        similar = likeness(str(value), other)
        return similar + (is_list(whole) and other in whole) + bool(words_in([other]) & hints) / 2

    def _detour(self, built: Build, misses: list[Build]) -> bool:
        """When stuck, take a worse step and solve again. Returns whether that led nearer."""
        builds = self.builds
        for name in built.values.keys() - builds.given.keys():
            if (own := builds.arguments.get(name)) and own.default is not REQUIRED:
                misses.append(builds.varied(built, {name: own.default}))
        distinct = {str(one.shapes): one for one in reversed(misses) if one.error is None}
        distinct.pop(str(built.shapes), None)
        nearest = sorted(distinct.values(), key=by_distance)[:_MOST_DETOURS]
        for start in (*self._as_lists(built), *nearest):
            names = built.values.keys() | start.values.keys()
            changed = {n for n in names if repr(built.values.get(n)) != repr(start.values.get(n))}
            numbers = {
                n for n in changed & builds.arguments.keys() if is_number(builds.value(start, n))
            }
            self.numbers.forget()
            if self._noting(self.by_numbers(start, numbers)).distance < built.distance:
                return True
        for start in nearest[:3]:  # two switches may help only together
            moves = self._switches(start, False)
            while found := self._first_better(start, moves, []):
                if self._noting(self.by_numbers(found)).distance < built.distance:
                    return True
        return False

    def _afresh(self, first: Build) -> bool:
        """Go on from here with one or two switches thrown, which a longer list may have aped."""
        builds, before = self.builds, self.best.distance
        moves = itertools.chain(self._switches(first, True), self._switches(first, False))
        plain = itertools.islice(moves, 4 * _MOST_DETOURS)
        own = {
            str(one.shapes): move for move in plain if (one := builds.varied(first, move)).shapes
        }
        own.pop(str(first.shapes), None)
        singles = list(own.values())[:_MOST_DETOURS]
        pairs = ({**a, **b} for a, b in itertools.combinations(singles[:6], 2))
        for move in (*singles, *pairs):
            built = builds.varied(first, move)
            self.numbers.forget()
            self._inert.clear()
            while built.shapes and (longer := self._first_better(built, self._lengths(built), [])):
                built = longer
            if built.shapes and self._noting(self.by_numbers(built)).distance < before:
                return True
        return False

    def _as_lists(self, built: Build) -> Iterator[Build]:
        """One number may stand for a list, as a kernel's size does for its height and width."""
        builds, wrong = self.builds, self.numbers.wrong(built)
        values = (builds.value(built, name) for name in list(builds.arguments))
        lengths = dict.fromkeys([2, *(len(one) for one in values if is_list(one)), 3])
        for slot, value in self.numbers.slots(built).items() if wrong else ():
            probe = None if slot.path else self.numbers.probe(built, slot, value, ())
            for length in lengths if probe and wrong.keys() & probe.moved else ():
                found = builds.varied(built, {slot.name: (value,) * length})
                if found.shapes == built.shapes:
                    yield found
                    break

    # The plainest form of a fit.

    def tidied(self, built: Build, kept: Collection[str]) -> Build:
        """Drop each change that the shapes do not need, but for those that are `kept`."""
        builds = self.builds
        with contextlib.suppress(GaveUp):
            for name in reversed([name for name in built.values if name not in kept]):
                if (own := builds.arguments.get(name)) and not own.is_left_alone:
                    for plainer in self._plainer(built, own):
                        found = builds.varied(built, {name: plainer})
                        if found.distance <= built.distance:
                            built = found
                            break
            for slot, value in self.numbers.slots(built, kept).items():
                built = self._dividing(built, slot, value)
        return built

    def _plainer(self, built: Build, argument: Argument) -> Iterator[Any]:
        value = built.values[argument.name]
        if argument.default is not REQUIRED:
            yield argument.default
        if is_list(value) and is_number(argument.default) and len(set(map(repr, value))) == 1:
            yield value[0]
        if type(value) is int and value > 16 and value not in self.builds.wanted.sizes:
            rounder = (round(value / step) * step for step in (32, 16, 8, 4) if value % step)
            yield from dict.fromkeys(one for one in rounder if abs(one - value) < value / 4)
        if type(value) is float:
            yield from dict.fromkeys(round(value * n) / n for n in (2, 4, 10) if value * n % 1)

    def _dividing(self, built: Build, slot: Slot, heads: Any) -> Build:
        """Many a model builds with heads that do not divide its new width, and then cannot run."""
        if not re.search(r"heads?$", slot.name) or slot.path or type(heads) is not int or heads < 2:
            return built
        for name, width in built.values.items():
            usual = getattr(self.builds.arguments.get(name), "default", None)
            is_width = width == self.builds.wanted.sizes[0] and type(usual) is int
            if is_width and usual % heads == 0 and width % heads:  # type: ignore[operator]
                found = self.builds.varied(built, {slot.name: math.gcd(heads, width)})
                return found if found.distance <= built.distance else built
        return built
