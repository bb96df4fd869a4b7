"""Finding the arguments that a file's shapes leave open, although they may change the outputs."""

import contextlib
import re
from collections.abc import Collection, Iterator
from typing import Any

from ckpttool._identify.arguments import REQUIRED, Argument
from ckpttool._identify.behaviour import behaviour_of, is_dropout
from ckpttool._identify.builds import Build, GaveUp, Values, ties_of
from ckpttool._identify.choices import NONSENSE, is_list, is_number
from ckpttool._identify.numbers import Slot, slots_in
from ckpttool._identify.shapes import Measure
from ckpttool._identify.solving import Solver

_ONLY_IN_TRAINING = re.compile(
    r"loss|momentum|stochastic_depth|(bos|eos)_token|^output_(att|hid|rou)"
)
_MOST_TRIED = 12  # other values of one argument


def undetermined(search: Solver, fit: Build, settled: Collection[str]) -> list[str]:
    """Their names. An argument that there was no time to examine is among them."""
    return _Examination(search, fit, settled).run()


class _Examination:
    def __init__(self, search: Solver, fit: Build, settled: Collection[str]) -> None:
        self._search, self._builds, self._fit = search, search.builds, fit
        own = (one for one in self._builds.free() if one.name not in settled)
        self._open = {one.name: one for one in own if not _is_for_training(one)}
        self._found: set[str] = set()
        self._moved: dict[Slot, set[Measure]] = {}  # by the numbers that shapes show
        self._idle: list[Values] = []  # switches that changed nothing
        self._usual: dict[str, str] = {}
        self._unsteady: set[str] = set()

    def run(self) -> list[str]:
        pending = sorted(self._open, key=lambda name: name not in self._fit.values)
        with contextlib.suppress(GaveUp):
            first, second = (self._behaviour(self._builds.build(self._fit.values)) for _ in "12")
            self._usual, self._unsteady = first, {k for k in first if first[k] != second.get(k)}
            while pending:
                self._examine(self._open[pending[0]])
                del pending[0]
            self._examine_together()
        return [
            n for n in self._open if n in (*self._found, *pending) and n in self._builds.arguments
        ]

    def _behaviour(self, built: Build) -> dict[str, str]:
        if not self._builds.latest or self._builds.latest[0] is not built:
            self._builds.build(built.values)
        assert self._builds.latest
        _, model, numbers = self._builds.latest
        found, wanted = behaviour_of(model, numbers), self._builds.wanted
        # Tying what the file holds apart may lose a tensor. The reverse changes no output.
        for tie in ties_of(model.state_dict(keep_vars=True)) if self._is_tying(built) else ():
            held = wanted.shapes.keys() & tie
            if len(held) > 1 and not any(held <= own for own in wanted.tied):
                found[f"tie {min(held)}"] = "tied"
        return found

    def _is_tying(self, built: Build) -> bool:
        return not self._usual or any(place.startswith("tie ") for place in self._usual)

    def _differs(self, built: Build) -> bool:
        """Whether it fits as well, and may compute something else."""
        if built.shapes != self._fit.shapes:
            return False
        other = self._behaviour(built)
        places = (other.keys() | self._usual.keys()) - self._unsteady
        return any(other.get(place) != self._usual.get(place) for place in places)

    def _examine(self, argument: Argument) -> None:
        name, whole = argument.name, self._builds.value(self._fit, argument.name)
        for slot, value in slots_in(name, whole):
            if name not in self._builds.arguments or name in self._found:
                return
            examine = self._examine_number if is_number(value) else self._examine_choice
            if examine(argument, slot, value):
                self._found.add(name)

    def _with(self, slot: Slot, value: Any) -> Build:
        whole = self._builds.value(self._fit, slot.name)
        return self._builds.varied(self._fit, {slot.name: slot.holding(whole, value)})

    def _examine_number(self, argument: Argument, slot: Slot, value: Any) -> bool:
        probe = self._search.numbers.probe(self._fit, slot, value, self._builds.given)
        if probe is None or slot.name not in self._builds.arguments:
            return True  # nothing shows that it is the only value
        if probe.built.shapes == self._fit.shapes:
            if self._differs(probe.built):
                return True
            others = [value // 2 if type(value) is int else 2 * value] * (
                value > 1 or value % 1 > 0
            )
        else:
            self._moved[slot] = set(probe.moved)
            # A size may be rounded, so that the shapes only bound it.
            is_open = slot.name in self._fit.values and type(value) is int
            others = [value + 1] * is_open
        return any(self._differs(self._with(slot, other)) for other in others)

    def _examine_choice(self, argument: Argument, slot: Slot, value: Any) -> bool:
        choices, was_built = self._search.choices, False
        others = choices.of(self._fit, argument, value)
        if isinstance(value, str) and slot.name in choices.takes_any_word:
            others = [*others[: _MOST_TRIED - 1], NONSENSE]  # it may be compared only in `forward`
        if argument.example is not None and is_number(argument.example) and value is None:
            others = [2 * argument.example or 1, *others]
        for other in sorted(others, key=lambda one: one is None)[:_MOST_TRIED]:
            if slot.name not in self._builds.arguments:
                return False
            found = self._with(slot, other)
            if self._differs(found):
                return True
            was_built |= found.error is None
            if found.shapes == self._fit.shapes and isinstance(other, bool) and not slot.path:
                self._idle.append({slot.name: other})
            if value is None and is_number(other) and found.error is None:
                self._note_moves(slot, found)
        is_guessed = argument.default is REQUIRED or isinstance(value, str) or callable(value)
        return not was_built and is_guessed

    def _note_moves(self, slot: Slot, other: Build) -> None:
        own = self._fit.measures.items() if other.shapes.keys() == self._fit.shapes.keys() else ()
        if moved := {one for one, size in own if other.measures.get(one, size) != size}:
            self._moved[slot] = moved

    def _examine_together(self) -> None:
        """Shapes may give only the product of two numbers, or be had by either of two switches."""
        loose = {slot: own for slot, own in self._moved.items() if own}
        while pinned := [slot for slot in loose if _moves_one_alone(slot, loose)]:
            loose = {slot: own for slot, own in loose.items() if slot not in pinned}
        names = {slot.name for slot in loose}
        for slot in loose:
            held = (self._builds.arguments.keys() - names) | {slot.name}
            for start in self._starts(slot) if slot.name not in self._found else ():
                self._search.numbers.forget()
                other = self._search.by_numbers(start, held)
                if self._differs(other):
                    self._found |= self._changed_in(other)
                    break
        for name, value in self._fit.values.items():
            own = self._open.get(name)
            if not own or own.default is REQUIRED or is_number(value) or is_list(value):
                continue
            for switch in (one for one in self._idle if name not in one):
                other = self._builds.varied(self._fit, {**switch, name: own.default})
                if self._differs(other):
                    self._found |= self._changed_in(other)

    def _starts(self, slot: Slot) -> Iterator[Build]:
        value = dict(slots_in(slot.name, self._builds.value(self._fit, slot.name)))[slot]
        if is_number(value):
            smaller = (
                [value / 2]
                if type(value) is float
                else [value // n for n in (2, 3) if value % n == 0]
            )
            builds = (self._with(slot, other) for other in (2 * value, *smaller))
            yield from (one for one in builds if one.error is None)

    def _changed_in(self, other: Build) -> set[str]:
        value = self._builds.value
        known = (name for name in self._open if name in self._builds.arguments)
        return {name for name in known if value(other, name) != value(self._fit, name)}


def _is_for_training(argument: Argument) -> bool:
    return is_dropout(argument.name, argument.default) or bool(
        _ONLY_IN_TRAINING.search(argument.name)
    )


def _moves_one_alone(slot: Slot, moved: dict[Slot, set[Measure]]) -> bool:
    return bool(moved[slot].difference(*(own for other, own in moved.items() if other != slot)))
