"""The sets of weights that a run's files hold, from which candidates are made."""

import re
from collections.abc import Hashable
from typing import NamedTuple

from ckpttool._base import codes
from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import phrase
from ckpttool._base.keys import first_segments
from ckpttool._base.notes import Note
from ckpttool._conventions.names import AVERAGE
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._ops.best.trials import NotFinite, Trials
from ckpttool._ops.runs.order import last_name
from ckpttool._weights.finding import select
from ckpttool._weights.finding.averages import is_usual_name
from ckpttool._weights.finding.candidates import path_text
from ckpttool._weights.finding.passed_over import every_set
from ckpttool._weights.plan import Plan
from ckpttool._weights.resuming.trained import LIGHTNINGS_RAW, is_average
from ckpttool._weights.wrappers.detect import unwrap

# These errors say nothing about one file, so they end the search.
_OF_THE_RUN = codes.READING_STOPPED - codes.UNREADABLE | {"missing-driver", "meta-model", "usage"}
_MOST_PREFIXES = 8


class MemberSet(NamedTuple):
    """One set of weights in one file, which fits the model and is finite."""

    name: str  # the file's short name, with the set's path if it has several
    time: int  # the file's place in the run
    file: Checkpoint
    plan: Plan
    is_average: bool  # by its name or its counter, so its statistics are probably stale

    @property
    def layout(self) -> Hashable:
        """Equal for the sets that `average` takes together."""
        entries = unwrap(self.plan.stored).weights.entries.items()
        return hash(frozenset((key, getattr(value, "dtype", None)) for key, value in entries))


class Sets(NamedTuple):
    members: list[MemberSet]  # the one that a trainer would load comes first
    notes: list[Note]
    is_plain: bool  # whether the file has just one set, which needs no selecting


def sets_of(file: Checkpoint, name: str, time: int, trials: Trials, selected: str | None) -> Sets:
    """Try each set of the file in the model. Raises if none fits, or if any is unsound."""
    paths = every_set(file, selected)
    if not paths:
        raise select.no_weights(file, selected)
    plans, misfits = {}, {}
    for path in paths:  # which may grow
        try:
            plans[path] = trials.fit(file, path)
        except CheckpointError as error:
            if isinstance(error, NotFinite) or error.code in codes.BROKEN or is_of_the_run(error):
                raise
            misfits[path] = error
            if error.code == "ambiguous-weights":
                paths += (one for one in _parts_of(file, path) if one not in paths)
    if not plans:
        raise next(iter(misfits.values()))
    names = {path: f"{name} ({path})" if len(plans) > 1 else name for path in plans}
    members = [
        MemberSet(names[path], time, file, plan, _seems_averaged(name, file, plan))
        for path, plan in plans.items()
    ]
    members.sort(key=lambda one: (one.is_average, not is_usual_name(one.plan.selected)))
    notes = [
        Note("candidate-left-out", phrase("{} was not tried: {}", path, error.phrases[0]))
        for path, error in misfits.items()
        if not any(one.startswith(path.removesuffix(".") + "/" * (path != ".")) for one in plans)
    ]
    return Sets(members, notes, len(paths) == 1 and selected is None)


def places_in(member: MemberSet, trials: Trials) -> list[Plan]:
    """Its own set, and each that a trainer may load as the model. A teacher, say, is none."""
    found = sets_of(member.file, member.name, member.time, trials, None).members
    paths = [one.plan.selected for one in found]
    usual = [path for path in paths if is_usual_name(path) or path.startswith(LIGHTNINGS_RAW)]
    own = [*usual, member.plan.selected]
    plans = [one.plan for one in found if one.is_average or one.plan.selected in own]
    return plans or [member.plan]


def is_of_the_run(error: CheckpointError) -> bool:
    return error.code in _OF_THE_RUN


def _parts_of(file: Checkpoint, path: str) -> list[str]:
    """The paths of the first segments of a set that holds the model several times."""
    whole = [one for one in select.choices(file, path) if not one.prefix][:1]
    return [
        path_text((*one.steps, segment))
        for one in whole
        for segment in first_segments(unwrap(one.weights).weights.entries)[:_MOST_PREFIXES]
    ]


def _seems_averaged(name: str, file: Checkpoint, plan: Plan) -> bool:
    """Also by the file's name, and by a counter under a wrapper."""
    is_marked = re.search(AVERAGE, last_name(name)) or unwrap(plan.stored).counters
    return bool(is_marked) or is_average(file, plan.selected)
