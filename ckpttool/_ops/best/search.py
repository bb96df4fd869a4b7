"""Which candidates are tried, and in which order. Each costs a pass over the validation data."""

import math
import statistics
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import option, phrase
from ckpttool._base.notes import Note, refuse_unless_allowed
from ckpttool._base.progress import Progress
from ckpttool._base.text import counted
from ckpttool._batchnorm.recalibration import BadStatistics
from ckpttool._ops.best.members import MemberSet
from ckpttool._ops.best.trials import Trials
from ckpttool._run.metrics.meters import Measured
from ckpttool._run.metrics.score import TwoScores
from ckpttool._tensor.tree import same_value
from ckpttool._weights.averaging import mean_of
from ckpttool._weights.plan import Plan

_PASSES_PER_FILE = 5
_SIZES = (2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)  # of the means


class Tried(NamedTuple):
    """A candidate that has a score."""

    name: str
    members: Sequence[MemberSet]  # oldest first
    is_renewed: bool  # whether it has new BatchNorm statistics
    scores: TwoScores  # its own, against the last epoch's

    @property
    def merit(self) -> float:
        return self.scores.scale.merit(self.scores.first.value)

    @property
    def rank(self) -> tuple[float, ...]:
        """The best sorts first. Of equal scores the simpler one does, and then the later."""
        last = self.members[-1]
        return -self.merit, len(self.members), self.is_renewed, last.is_average, -last.time


class Search:
    """`add` each file's sets, the newest first; then `combine` them."""

    def __init__(self, trials: Trials, progress: Progress) -> None:
        self._trials, self._progress = trials, progress
        self._members: list[MemberSet] = []  # those that have a score, and repeat no other
        self._tried: dict[Hashable, Tried | None] = {}  # None has no finite score
        self._last: Measured | None = None
        self._budget, self._skipped = 0, 0
        self.last_epoch: Tried | None = None
        self.leader: tuple[Tried, Plan] | None = None  # no other plan is kept
        self.left_out: list[Note] = []
        self.notes: list[Note] = []

    @property
    def ranked(self) -> list[Tried]:
        return sorted(filter(None, self._tried.values()), key=lambda one: one.rank)

    def add(self, members: Sequence[MemberSet]) -> None:
        self._budget += _PASSES_PER_FILE
        for member in members:
            is_renewed = member.is_average and self._trials.can_renew
            ways = [False, True] if is_renewed and not self.last_epoch else [is_renewed]
            found = [self._attempt(member.name, [member], way) for way in ways]
            if any(found):
                self._members.append(member)

    def combine(self, *, is_plain: bool) -> None:
        """Try other statistics, means and a soup. `is_plain` says that each file has one set."""
        self._check_direction()
        series: dict[tuple[Hashable, ...], list[MemberSet]] = {}
        for one in reversed(self._members):
            kind = is_plain or one.plan.selected, one.is_average, one.layout
            series.setdefault(kind, []).append(one)
        every = sorted(series.values(), key=lambda own: -max(map(self._merit, own)))
        for members in every if self._trials.can_renew else ():
            self._other_statistics(members)
        long = [own for own in every if own[1:]]
        raw = [own for own in long if not own[0].is_average] or long
        if len({kind for kind, _, _ in series}) < len({(kind, keys) for kind, _, keys in series}):
            message = "files with other dtypes or keys than the rest are in no mean with them"
            self.notes.append(Note("untried", message, phrase("`{convert}` can cast them")))
        for members in [own for own in raw if self._have_a_mean(own)]:
            self._means(members)
            self._soup(members)
        self._note_the_untried()

    def _other_statistics(self, members: Sequence[MemberSet]) -> None:
        """Names prove little, so try the newest and the best set the other way too.

        If new statistics clearly help the newest, this may be an average under another name.
        """
        newest, is_renewed = members[-1], not members[-1].is_average
        usual = self._tried.get(_key([newest], not is_renewed))
        other = self._if_affordable(newest.name, [newest], is_renewed)
        gain = other.merit - usual.merit if other and usual else 0
        is_stale = is_renewed and usual and gain > 2 * (usual.scores.first.error or 0)
        for member in self._by_merit(members)[: None if is_stale else 1]:
            self._if_affordable(member.name, [member], is_renewed)

    def _have_a_mean(self, members: Sequence[MemberSet]) -> bool:
        try:
            _mean(members, self._trials.rules.allow)
        except CheckpointError as error:
            message, hint = error.phrases
            self.notes.append(Note("untried", phrase("no means were tried: {}", message), hint))
            return False
        return True

    def _means(self, members: Sequence[MemberSet]) -> None:
        means = list(_means_of(members, self._by_merit(members)))
        self._progress.start("means", len(means), "mean")
        for name, chosen in means:
            self._if_affordable(name, chosen, self._trials.can_renew)
            self._progress.advance(1)

    def _soup(self, members: Sequence[MemberSet]) -> None:
        """Start from the best set, and add each next best that makes the mean better."""
        first, *others = self._by_merit(members)
        soup, merit = [first], self._merit(first)
        self._progress.start("soup", len(others), "file")
        for other in others:
            name = f"soup of {len(soup) + 1}, adding {other.name}"
            found = self._if_affordable(name, [*soup, other], self._trials.can_renew)
            if found and found.merit > merit:
                soup, merit = [*soup, other], found.merit
            self._progress.advance(1)

    def _merit(self, member: MemberSet) -> float:
        own = (self._tried.get(_key([member], way)) for way in (False, True))
        return max(one.merit for one in own if one)

    def _by_merit(self, members: Sequence[MemberSet]) -> list[MemberSet]:
        return sorted(members, key=lambda one: (-self._merit(one), -one.time))

    def _if_affordable(
        self, name: str, members: Sequence[MemberSet], is_renewed: bool
    ) -> Tried | None:
        if self._trials.passes >= self._budget and _key(members, is_renewed) not in self._tried:
            self._skipped += 1
            return None
        return self._attempt(name, members, is_renewed)

    def _attempt(self, name: str, members: Sequence[MemberSet], is_renewed: bool) -> Tried | None:
        """Score a candidate, once. It is None if that gives no number, or repeats another set."""
        if (key := _key(members, is_renewed)) in self._tried:
            return self._tried[key]
        self._tried[key], trials = None, self._trials
        members, name = sorted(members, key=lambda one: one.time), name + " + new BN" * is_renewed
        plan = _mean(members, trials.rules.allow) if members[1:] else members[0].plan
        try:
            plan = trials.renewed(plan) if is_renewed else plan
        except BadStatistics as error:
            if error.code == "batch-too-small":
                raise
            return self._leave_out(name, error.args[0])
        found = trials.score(plan)
        if not math.isfinite(found.value):
            return self._leave_out(name, "its outputs or its score hold NaN or infinity")
        self._last = self._last or found
        tried = Tried(name, members, is_renewed, found.against(self._last, trials.metric.scale))
        if twin := self._twin_of(tried):
            return self._leave_out(name, f"it has the weights of {twin.name}")
        self._tried[key], self.last_epoch = tried, self.last_epoch or tried
        if not self.leader or tried.rank < self.leader[0].rank:
            self.leader = tried, plan
        return tried

    def _leave_out(self, name: str, why: str) -> Tried | None:
        self.left_out.append(Note("candidate-left-out", f"{name} is left out: {why}"))
        return None

    def _twin_of(self, tried: Tried) -> Tried | None:
        """A set with the same weights, as `last.ckpt` has. It would count twice in a mean."""
        alike = (
            one
            for one in filter(None, self._tried.values())
            if (one.merit, one.is_renewed) == (tried.merit, tried.is_renewed)
            and len(one.members) == len(tried.members) == 1
        )
        own = tried.members[0].plan.weights.entries
        return next((x for x in alike if same_value(x.members[0].plan.weights.entries, own)), None)

    def _check_direction(self) -> None:
        """Refuse to look for the highest score if a model that has learnt nothing gets it."""
        metric = self._trials.metric
        if metric.has_direction:
            return
        scores = [one.scores.first for one in self.ranked]
        usual = statistics.median(one.value for one in scores)
        scrambled = self._trials.score_scrambled().estimate
        error = max(one.error or 0 for one in (scrambled, scores[len(scores) // 2]))
        if scrambled.value > usual + 3 * error:
            message = (
                f"{metric.scale.name} gives a scrambled model {scrambled.value:.4g}, and a usual "
                f"file only {usual:.4g}, so it seems to measure an error"
            )
            note = Note("metric-direction", message, phrase("add {}", option("lower_is_better")))
            refuse_unless_allowed([note], self._trials.rules.allow)
            self.notes.append(note)

    def _note_the_untried(self) -> None:
        if self._trials.has_statistics and not self._trials.can_renew:
            message = (
                "new BatchNorm statistics were not tried: an EMA has its stored ones, and a mean "
                "the mean of its files'"
            )
            hint = phrase("give the training data as {bn_data}; that often gains the most")
            self.notes.append(Note("untried", message, hint))
        if self._skipped:
            message = (
                f"{counted(self._skipped, 'more candidate')} would have taken over "
                f"{_PASSES_PER_FILE} passes for each file"
            )
            self.notes.append(Note("untried", message, level="info"))


def _key(members: Sequence[MemberSet], is_renewed: bool) -> Hashable:
    return frozenset((one.time, one.plan.selected) for one in members), is_renewed


def _mean(members: Sequence[MemberSet], allowed: Sequence[str]) -> Plan:
    """The very plan that `average` makes of them. Each is known to be finite."""
    states, names = [one.plan.weights for one in members], [one.file.name for one in members]
    plan = mean_of(states, names, [1.0] * len(members), lambda key: None)
    refuse_unless_allowed(plan.notes, allowed)
    return plan


def _means_of(
    in_time: Sequence[MemberSet], by_merit: Sequence[MemberSet]
) -> Iterator[tuple[str, Sequence[MemberSet]]]:
    """For each size, the last files, the best ones, and those around the best."""
    count, best = len(in_time), by_merit[0]
    middle = [one.time for one in in_time].index(best.time)
    of = f" ({best.plan.selected})"
    of *= best.name.endswith(of)  # where a file has several sets
    for size in (size for size in _SIZES if size < count):
        start = min(max(middle - size // 2, 0), count - size)
        yield f"mean of the last {size}{of}", in_time[-size:]
        yield f"mean of the best {size}{of}", by_merit[:size]
        yield f"mean of {size} around {best.name}", in_time[start : start + size]
    yield f"mean of all {count}{of}", in_time
