"""A constructor against a file: each build that is tried, and the bounds on them."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ckpttool._base.keys import is_extra_state
from ckpttool._base.progress import Progress
from ckpttool._identify import arguments, hollow
from ckpttool._identify.arguments import Argument
from ckpttool._identify.shapes import Measure, Shapes, Wanted, measures_of
from ckpttool._torch.usercode.configs import call_with

Values = Mapping[str, Any]  # the arguments that are passed

_MOST_BUILDS = 4000
_MOST_TENSORS = 50_000  # in a first build
_MOST_SECONDS = 20.0  # likewise


class GaveUp(Exception):
    """The search has used its builds or its time."""


@dataclass(eq=False)
class Build:
    """One build, or its failure."""

    values: Values
    shapes: Shapes = field(default_factory=dict)
    distance: float = float("inf")
    error: BaseException | None = None
    reached: tuple[int, ...] = ()  # how far a build came before it failed

    @functools.cached_property
    def measures(self) -> dict[Measure, int]:
        return measures_of(self.shapes)


class Budget:
    """Counts this thread's processor time, so that a busy machine changes no result."""

    def __init__(self, seconds: float, builds: int = _MOST_BUILDS) -> None:
        self._end, self._builds = time.thread_time() + seconds, builds

    def at_least(self, seconds: float) -> None:
        self._end = max(self._end, time.thread_time() + seconds)

    @property
    def is_spent(self) -> bool:
        return self._builds <= 0 or time.thread_time() > self._end

    def spend(self) -> None:
        if self.is_spent:
            raise GaveUp
        self._builds -= 1


class Builds:
    """Builds a constructor with any arguments, and remembers what came of each."""

    def __init__(
        self, function: Callable[..., Any], wanted: Wanted, given: Values, progress: Progress
    ) -> None:
        self.function, self.wanted, self.given, self._progress = function, wanted, given, progress
        self.arguments: dict[str, Argument] = {}
        self.budget = Budget(_MOST_SECONDS)
        self.latest: tuple[Build, nn.Module, list[Any]] | None = None  # with its hollow numbers
        self._known: dict[str, Build] = {}
        self._most_tensors, self._most_seconds = _MOST_TENSORS, _MOST_SECONDS

    def free(self) -> list[Argument]:
        """The arguments that may be varied."""
        own = (one for name, one in self.arguments.items() if name not in self.given)
        return [one for one in own if not one.is_left_alone]

    def value(self, built: Build, name: str) -> Any:
        return built.values[name] if name in built.values else self.arguments[name].default

    def varied(self, built: Build, changes: Values) -> Build:
        """The build with these changes. One that restores a default is not passed."""
        values = {**built.values, **changes}
        for name, value in changes.items():
            default = self.arguments[name].default if name in self.arguments else ()
            if type(default) is type(value) and repr(default) == repr(value):
                del values[name]
        found = self.of(values)
        for name in changes.keys() - built.values.keys() if found.error else ():
            if found.error and arguments.is_refused(found.error, name):
                self.arguments.pop(name, None)
        return found

    def of(self, values: Values) -> Build:
        key = repr(sorted(values.items()))
        if key not in self._known:
            self._known[key] = self.build(values)
        return self._known[key]

    def aim_at(self, wanted: Wanted) -> None:
        self.wanted = wanted
        self._known.clear()

    def build(self, values: Values, *, is_watched: bool = False) -> Build:
        """Build it anew. A watched build adds the arguments that lie behind `**kwargs`."""
        self.budget.spend()
        self._progress.advance(1)
        mode, start, seen = (
            hollow.Hollowing(self._most_tensors),
            time.monotonic(),
            list[tuple[Any, Argument]](),
        )
        watch = arguments.watching(self.function, seen) if is_watched else contextlib.nullcontext()

        def work() -> tuple[nn.Module, dict[str, Any]]:
            with mode, watch:
                model = call_with(self.function, copied(dict(values)))
            if not isinstance(model, nn.Module):
                raise TypeError(f"it returned a {type(model).__name__}, not an nn.Module")
            return model, model.state_dict(keep_vars=True)

        try:
            with hollow.unnoticed(), hollow.without_network():
                model, state = hollow.within(self._most_seconds, work)
        except (Exception, SystemExit, hollow.OutOfBounds) as error:
            return Build(values, error=error, reached=(mode.tensors, *_places(error)))
        seen += ((model, one) for one in arguments.read_while_running(model)) if is_watched else ()
        # A backbone that is built first may have an argument of the same name as the model.
        for _, one in sorted(seen, key=lambda pair: pair[0] is not None and pair[0] is not model):
            self.arguments.setdefault(one.name, one)
        shapes = self.wanted.as_saved(shapes_of(state), ties_of(state))
        built = Build(values, shapes, self.wanted.distance(shapes))
        self.latest = built, model, mode.numbers
        if is_watched:  # a guessed depth can be enormous
            self._most_tensors = 3 * max(mode.tensors, len(self.wanted.shapes)) + 500
            self._most_seconds = 3 + 5 * (time.monotonic() - start)
        return built


def shapes_of(state: Mapping[str, Any]) -> Shapes:
    def shape(key: str, value: Any) -> tuple[int, ...] | None:
        is_open = is_extra_state(key) or nn.parameter.is_lazy(value) or not hasattr(value, "shape")
        return None if is_open else tuple(value.shape)

    return {key: shape(key, value) for key, value in state.items()}


def ties_of(state: Mapping[str, Any]) -> list[list[str]]:
    groups: dict[int, list[str]] = {}
    for key, value in state.items():
        groups.setdefault(id(value), []).append(key)
    return [group for group in groups.values() if group[1:]]


def copied(value: Any) -> Any:
    """A constructor may change the lists that it is given."""
    if type(value) is dict:
        return {name: copied(one) for name, one in value.items()}
    return [*map(copied, value)] if type(value) is list else value


def _places(error: BaseException) -> Iterator[int]:
    step = error.__traceback__
    while step:
        yield step.tb_lasti
        step = step.tb_next
