"""Running the new model again and again, with the likeliest change to what went wrong."""

import contextlib
import heapq
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from ckpttool._base.keys import parent, pattern
from ckpttool._base.progress import Progress
from ckpttool._base.text import listed, shape_text
from ckpttool._compare.activations import Origin, Reference, Trace
from ckpttool._compare.comparing import parting, recorded
from ckpttool._compare.result import LayerGap
from ckpttool._port.search.amending import amendments
from ckpttool._port.search.placing import Choice, Place
from ckpttool._port.search.survey import Survey
from ckpttool._port.search.trial import AMEND, ON_TRUST, OUTPUTS, Stuck, Trial
from ckpttool._run.passes.failures import is_fatal, may_fail
from ckpttool._run.verdict.outputs import gaps_of, outputs_of

# The search ends after so many runs that get no further, or after so many multiplications in all:
# those of this many whole passes, or for a small model a fixed number.
_PASSES, _LEAST_WORK = 60, 1.2e11
# Of those, the share for one place; the same in a last resort; and where a search gave up before.
_AT_ONE_PLACE, _AS_LAST_RESORT, _ONCE_MORE = 0.45, 0.12, 0.04
_PATIENCE = 250  # runs, at one place
_RIVAL_PASSES = 4  # for trying the rivals of a mapping that was found
_SUSPECTS, _OLD_SUSPECTS = 24, 6
_CHANGE_COST, _OLD_SUSPECT_COST, _MOST_COST = 0.4, 1.0, 7.0
_MOST_COST_AMENDED = 2.0  # of the changes that arithmetic may be added to

Pins = Mapping[Place, Hashable]
_Change = tuple[float, Place, Hashable]  # its cost, and a new label


class Found(NamedTuple):
    trial: Trial  # the one that got furthest
    pins: Pins  # with which it can be run again
    runs: int
    is_exhausted: bool = False  # it failed, and nothing was left to try


def search(
    old: Survey,
    new: Survey,
    batch: Any,
    hopeless: set[Place],
    progress: Progress,
    *,
    is_last_resort: bool,
) -> Found:
    """If it gives up, it adds that place to the `hopeless` ones."""
    with new.weights.replaced(new.values, widened=True):
        usual = _AS_LAST_RESORT if is_last_resort else _AT_ONE_PLACE
        found = _search(old, new, batch, hopeless, progress, usual)
    hopeless.update(filter(None, [found.trial.stuck]))
    return found


def _search(
    old: Survey, new: Survey, batch: Any, hopeless: set[Place], progress: Progress, usual: float
) -> Found:
    progress.start("matching weights", len(new.values), "key")
    work_left = all_work = max(_PASSES * new.work, _LEAST_WORK)
    runs, shown = 0, 0

    def attempt(pins: Pins) -> Trial:
        nonlocal work_left, runs, shown
        trial = _run(old, new, batch, pins)
        work_left, runs = work_left - trial.work, runs + 1
        progress.advance(more := max(len(trial.matched) - shown, 0))
        shown += more
        return trial

    pins: Pins = {}
    best = attempt(pins)
    while best.stuck:
        queue = _Queue(best, partial(amendments, old=old, new=new))
        share = _ONCE_MORE if best.stuck in hopeless else usual
        least = max(work_left - share * all_work, 0)
        for change, cost in itertools.islice(queue, _PATIENCE):
            if work_left <= least:
                return Found(best, pins, runs)
            trial = attempt({**pins, **change})
            if _is_past(trial, best.stuck) and not _silences(trial, change):
                best, pins = trial, {**pins, **change}
                break
            queue.add(trial, change, cost)
        else:
            return Found(best, pins, runs, is_exhausted=not queue.is_left)
    return Found(best, pins, runs)


def interchangeable(old: Survey, new: Survey, batch: Any, found: Found) -> set[str]:
    """The new keys for which another old weight does as well, on this input.

    Tables of height and of width do, on a square image. One choice of each family is tried.
    """
    trial, keys = found.trial, set[str]()
    work_left = max(_RIVAL_PASSES * new.work, _LEAST_WORK / 6)
    rivalled = [choice for choice in trial.chooser.behind(trial.behind) if choice.rivals]
    firsts = {(one.place.kind, pattern(one.place.key)): one for one in rivalled}  # the earliest
    with new.weights.replaced(new.values, widened=True):
        for choice in reversed(firsts.values()):
            for label in choice.rivals() if choice.rivals else ():
                if label == choice.label or choice.place.key in keys or work_left <= 0:
                    continue
                other = _run(old, new, batch, {**found.pins, choice.place: label})
                work_left -= other.work
                ours, theirs = trial.placed.copies, other.placed.copies
                if other.stuck is None:
                    keys.update(key for key in ours if ours[key] != theirs.get(key))
    return keys


def _run(old: Survey, new: Survey, batch: Any, pins: Pins) -> Trial:
    trial = Trial(old, new, pins)
    try:
        outputs = outputs_of(new.runner.run(batch, [trial], is_repeat=True))
    except Stuck:
        return trial
    except Exception as error:
        if is_fatal(error):
            raise
        if not trial.stuck:  # TorchScript turns `Stuck` into an error of its own
            trial.broke(error)
        return trial
    trial.finish(outputs)
    return trial


def _is_past(trial: Trial, place: Place) -> bool:
    """Whether it got beyond that place, and not just on trust that was then disappointed."""
    if trial.stuck is None:
        return True
    if place == OUTPUTS or place not in trial.passed or trial.stuck == place:
        return False
    return all(one.place != place for one in trial.chooser.behind(trial.behind & ~trial.confirmed))


def _silences(trial: Trial, change: Pins) -> bool:
    """Whether it got on by leaving a layer at zero that the rest of the model depends on."""
    behind = trial.chooser.behind(trial.behind | trial.confirmed)
    changed = (one.place for one in behind if one.place in change and one.place.kind == "rows")
    return any(place.key not in trial.placed.copies for place in changed)


class _Queue:
    """Sets of changed choices, the cheapest first. Each is tried once."""

    def __init__(self, start: Trial, amend: Callable[[Trial], Iterable[tuple[float, Any]]]) -> None:
        self._amend = amend
        # With each, the further changes to the same trial, which cost more.
        self._heap: list[tuple[float, int, Pins, Pins, list[_Change]]] = []
        self._numbers = itertools.count()
        self._seen: set[frozenset[Any]] = set()
        self._outcomes: set[frozenset[Any]] = set()
        self.add(start, {}, 0.0)

    @property
    def is_left(self) -> bool:
        return bool(self._heap)

    def __iter__(self) -> Iterator[tuple[Pins, float]]:
        while self._heap:
            cost, _, change, base, rest = heapq.heappop(self._heap)
            self._push(base, rest)
            if (key := frozenset(change.items())) not in self._seen:
                self._seen.add(key)
                yield change, cost

    def add(self, trial: Trial, change: Pins, cost: float) -> None:
        """Add each single further change that might help the trial that failed."""
        made = ((choice.place, choice.label) for choice in trial.chooser.made if choice)
        outcome = frozenset([*made, *trial.amendments])
        if outcome in self._outcomes:
            return
        self._outcomes.add(outcome)
        further: list[_Change] = []
        for choice, more, label in _suspects(trial):
            total = cost + _CHANGE_COST + more
            if choice.place not in change and label != choice.label and total <= _MOST_COST:
                further.append((total, choice.place, label))
        may_amend = cost <= _MOST_COST_AMENDED or [*change.values()] == [ON_TRUST]
        for more, own in self._amend(trial) if may_amend else ():
            # One weight gets one change of each kind, and so no search goes on amending for ever.
            place = Place(AMEND, f"{type(own[0][1]).__name__} {own[0][0]}")
            if not any(
                place.key == f"{type(one[0][1]).__name__} {one[0][0]}" for one in trial.amendments
            ):
                further.append((cost + _CHANGE_COST + more, place, own))
        self._push(change, sorted(further, key=lambda one: one[0])[::-1])

    def _push(self, base: Pins, rest: list[_Change]) -> None:
        if rest:
            cost, place, label = rest.pop()
            entry = cost, next(self._numbers), {**base, place: label}, base, rest
            heapq.heappush(self._heap, entry)


def _suspects(trial: Trial) -> Iterator[tuple[Choice, float, Hashable]]:
    """Each choice that may be at fault, with each of its labels and what that costs."""
    doubted = list(trial.chooser.behind(trial.behind & ~trial.confirmed))[::-1]
    open_ones = (one for one in doubted[:-1] if len([*itertools.islice(one.options(), 2)]) > 1)
    for choice in (*itertools.islice(open_ones, _SUSPECTS), *doubted[-1:]):
        options = list(choice.options())
        yield from ((choice, max(cost - options[0][0], 0), label) for cost, label in options)
    # Two branches of one shape on one input match all the way if swapped, until they meet.
    cleared = trial.chooser.behind(trial.behind & trial.confirmed)
    for choice in itertools.islice((one for one in cleared if one.rivals), _OLD_SUSPECTS):
        for label in choice.rivals() if choice.rivals else ():
            yield choice, _OLD_SUSPECT_COST, label


# Naming the layer at which a search got stuck, which may be one without weights.

_NEXT_USES = 2  # of the old model, which may be what the new one lacks
_ROUNDING = 1e-5  # small differences that the search let pass are not the cause


def first_unexplained(old: Survey, new: Survey, batch: Any, found: Found) -> LayerGap:
    """Run the best trial again, and compare all activations up to where it ends."""
    reference = Reference(old.runner.model, are_twins=False)
    with old.weights.replaced(old.values, widened=True):
        recorded(old.runner, batch, reference)
    trial, trace = Trial(old, new, found.pins), Trace(new.runner.model, reference)
    ends: dict[int, float] = {}
    with new.weights.replaced(new.values, widened=True), contextlib.suppress(Stuck), may_fail():
        outputs = outputs_of(new.runner.run(batch, [trial, trace.tracing()]))
        for gap in gaps_of(outputs, old.outputs):
            trace.record(outputs[gap.a], Origin())
            ends.update(dict.fromkeys(trace.behind(outputs[gap.a]), min(gap.relative, 1.0)))
    if trial.stuck_input is not None:
        trace.record(trial.stuck_input, Origin(trace.current or "", is_input=True))
        last = trace.behind(trial.stuck_input)
        ends = {number: min(trace.activations[number].gap, 1.0) for number in last}
    where = parting(
        trace.activations,
        reference.activations,
        ends,
        rounding=_ROUNDING,
        tolerance=1e-3,
        are_twins=False,
    )
    if where.first is not None:
        return where.layers[where.first]
    stuck = found.trial.stuck
    return LayerGap(trace.current or parent(stuck.key if stuck else ""), False, 1.0)


def clues(old: Survey, new: Survey, trial: Trial) -> Iterator[str]:
    """What the trial raised, and the weights that had no counterpart up to where it got stuck."""
    placed = trial.placed
    if trial.error:
        yield f"the run ended with {trial.error}"
    lacking = [key for key in placed.marks if not placed.copies_for(key) and key not in placed.own]
    until = min(old.next_input(trial.turn) - 1, trial.turn + _NEXT_USES)
    left = [key for key in old.reached(until) if key not in placed.taken]
    for keys, survey, words in (
        (lacking, new, "no old weight fits"),
        (left, old, "the old model has also used"),
    ):
        if keys:
            shapes = [f"{key} {shape_text(survey.values[key].shape)}" for key in keys]
            yield f"{words} {listed(shapes, 3)}"
