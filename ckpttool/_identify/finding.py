"""From a constructor and a file to a fit, or to the nearest miss."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool._base.keys import leaf
from ckpttool._base.progress import Progress
from ckpttool._identify.arguments import Argument, fields_of
from ckpttool._identify.builds import Budget, Build, Builds, GaveUp, Values
from ckpttool._identify.choices import is_list
from ckpttool._identify.hollow import OutOfBounds
from ckpttool._identify.numbers import slots_in
from ckpttool._identify.shapes import Leftovers, Shapes, Wanted
from ckpttool._identify.solving import Solver
from ckpttool._identify.undetermined import undetermined
from ckpttool._torch.usercode.libraries import Refused

PATIENCE = 8.0  # seconds after the last step forward
_MOST_SECONDS_EXAMINING = 10.0
# A run's settings may hold these for its optimizer or its loss, and not for the model.
_ALSO_OF_TRAINING = (
    "eps",
    "epsilon",
    "momentum",
    "alpha",
    "beta",
    "gamma",
    "scale",
    "mode",
    "type",
)


class Fit(NamedTuple):
    """A model that was built, and how it stands to the file."""

    spec: str
    function: Callable[..., Any]
    arguments: Values
    shapes: Shapes
    distance: float
    leftovers: Leftovers
    prefix: str = ""  # that the file's keys have
    recorded: Sequence[str] = ()  # the arguments that the file's own record gave
    overruled: Sequence[str] = ()  # recorded ones that the shapes, or the constructor, did not bear
    # Gives the arguments that shapes leave open, with their values. It builds many more models.
    examine: Callable[[], Values] = dict

    @property
    def is_exact(self) -> bool:
        return not any(self.leftovers)


def fit_of(search: Solver, built: Build, spec: str, prefix: str, settled: Sequence[str]) -> Fit:
    builds = search.builds

    def examine() -> Values:
        builds.budget = Budget(_MOST_SECONDS_EXAMINING)
        return {name: builds.value(built, name) for name in undetermined(search, built, settled)}

    order = [*builds.arguments, *built.values]
    arguments = {name: built.values[name] for name in order if name in built.values}
    leftovers = builds.wanted.leftovers(built.shapes)
    found = Fit(spec, builds.function, arguments, built.shapes, built.distance, leftovers, prefix)
    return found._replace(examine=examine)


def solved_for(
    function: Callable[..., Any],
    spec: str,
    given: Values,
    wanted: Wanted,
    records: Sequence[Values],
    progress: Progress,
) -> Fit:
    """Solve the user's constructor. Raises what it does, if no guess makes it build."""
    search = Solver(builds := Builds(function, wanted, given, progress), PATIENCE)
    with contextlib.suppress(GaveUp):
        search.start({name: one for table in reversed(records) for name, one in table.items()})
    if (start := search.best).error or not start.shapes:
        error = start.error or ValueError("it builds a model without weights")
        if isinstance(error, OutOfBounds):
            hint = "give arguments with which it builds quickly, and downloads nothing"
            raise Refused(f"cannot be tried: {str(error) or 'it takes too long to build'}", hint)
        raise error
    if spec.startswith("hf:") and builds.latest and not builds.free():  # a folder's own config
        config = getattr(builds.latest[1], "config", None)
        builds.arguments |= {one.name: one for one in fields_of(config) if "." not in one.name}
    return solved(search, start, spec, records)


def solved(
    search: Solver, start: Build, spec: str, records: Sequence[Values], seconds: float = PATIENCE
) -> Fit:
    """Solve from a first build. `records` are the tables of settings that the file holds."""
    builds, whole = search.builds, search.builds.wanted
    prefix = min(whole.prefixes(), key=lambda one: whole.under(one).distance(start.shapes))
    builds.budget = Budget(seconds)
    if prefix:
        builds.aim_at(whole.under(prefix))
        start = builds.of(start.values)
    recorded, doubted = recorded_values(records, builds.arguments)
    recorded = {one.name: recorded[one.name] for one in builds.free() if one.name in recorded}
    with contextlib.suppress(GaveUp):
        start = _with_record(search, start, recorded)
    builds.budget.at_least(seconds)
    built = search.solve(start)
    recorded = {name: value for name, value in recorded.items() if name in builds.arguments}
    kept = {k: v for k, v in recorded.items() if _plain(builds.value(built, k)) == _plain(v)}
    builds.budget = Budget(PATIENCE / 2)
    built = search.tidied(built, [*builds.given, *kept])
    found = fit_of(search, built, spec, prefix, [name for name in kept if name not in doubted])
    used = [name for name in kept if name in built.values]
    overruled = [name for name in recorded if name not in kept and recorded[name] is not None]
    return found._replace(recorded=used, overruled=overruled)


def _plain(value: Any) -> Any:
    return [*map(_plain, value)] if is_list(value) else value


def recorded_values(
    records: Sequence[Values], arguments: Mapping[str, Argument]
) -> tuple[dict[str, Any], set[str]]:
    """Each argument's value in the table that has the most of them; and those that are in doubt."""
    found: dict[str, Any] = {}
    doubted: set[str] = set()
    for table in sorted(records, key=lambda one: -len(one.keys() & arguments.keys())):
        for name in (name for name in table if name in arguments):
            is_mixed = leaf(name) in _ALSO_OF_TRAINING and not table.keys() <= arguments.keys()
            if _plain(found.setdefault(name, table[name])) != _plain(table[name]) or is_mixed:
                doubted.add(name)
    return found, doubted


def _with_record(search: Solver, built: Build, recorded: Values) -> Build:
    """Take what the constructor builds with. A string must be one that its own code knows."""
    builds, usable = search.builds, {}
    for name, value in recorded.items():
        if not (argument := builds.arguments.get(name)):
            continue
        words = {one for _, one in slots_in(name, value) if isinstance(one, str)}
        if words and _plain(value) != _plain(argument.default):
            known = {*map(str, search.choices.of(built, argument, "")), "", str(argument.default)}
            if name in search.choices.takes_any_word:  # so the constructor looks nothing up by it
                known |= {one for one in words if one.isidentifier() and not os.path.lexists(one)}
            if not words <= known:
                continue
        is_tuple = is_list(value) and type(argument.default) is tuple
        usable[name] = tuple(value) if is_tuple else value
    if (whole := builds.varied(built, usable)).error is None:
        return whole
    for _ in range(2):  # a number of heads may build only after the width has changed
        for name, value in usable.items():
            if name in builds.arguments:
                found = builds.varied(built, {name: value})
                if found.error and type(value) is int:
                    slot = next(slots_in(name, value))[0]
                    found = search.numbers.with_value(built, slot, value, ())
                built = built if found.error else found
    return built
