"""The changes that still await an explanation, and what is known about both sides.

Each remedy is applied here as it is found, so that later ones build on it and all work together.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ckpttool._base.errors import CheckpointError
from ckpttool._base.keys import ancestors, globs_for
from ckpttool._base.options import Option
from ckpttool._diff.changes import (
    Cause,
    Change,
    Kind,
    Wording,
    fits_but_for_last_ones,
    kind_of_change,
)
from ckpttool._diff.resized.resizing import Geometry
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.tree import same_value
from ckpttool._weights.rules import RenameRule
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Step, Unsuited
from ckpttool._weights.steps.keys import Exclude, Move, Rename, exclude_steps

if TYPE_CHECKING:
    from ckpttool._diff.pairing.joins import Cutting, FusedLayers


class RuleSpelling:
    """Spells the keys of a diff as the user's options and recipe would see them.

    Those apply before a target's prefix and wrappers are settled, and a diff is made after. So for
    a DataParallel target, the diff's `module.fc.bias` is `fc.bias` in a rule.
    """

    def __init__(self, ours: Mapping[str, str], theirs: Mapping[str, str]) -> None:
        self._ours = dict(ours)
        self._theirs = {key: spelt for key, spelt in theirs.items() if key != spelt}

    def of(self, keys: Iterable[str]) -> list[str]:
        """Return these keys of a as a rule must spell them."""
        return [self._ours.get(key, key) for key in keys]

    def in_every_way(self, keys: Collection[str]) -> list[str]:
        """Return the keys, of either side, in each spelling against which a glob is tried."""
        others = (side[key] for side in (self._ours, self._theirs) for key in keys if key in side)
        return [*keys, *others]

    def moves(self, moves: Mapping[str, str], b: Collection[str]) -> Mapping[str, str]:
        """Return the moves with both ends as a rule must spell them."""
        if not self._ours and not self._theirs:
            return moves
        return {self._ours.get(old, old): self._goal(old, new, b) for old, new in moves.items()}

    def undone(self, moves: Mapping[str, str], b: Collection[str]) -> list[str]:
        """Return the keys that these moves would take back to where the user's own rule found them.

        The first rule that matches a key wins, so no further option can make such a move.
        """
        return [old for old, new in self.moves(moves, b).items() if old == new]

    def key_in_b(self) -> Mapping[str, str]:
        return {spelt: key for key, spelt in self._theirs.items()}

    def _goal(self, old: str, new: str, b: Collection[str]) -> str:
        """Return how a rule spells `new`. A key that b lacks is spelt like its source."""
        if new != old and (new in self._theirs or (new in b and old not in self._ours)):
            return self._theirs.get(new, new)
        spelt = self._ours.get(old, old)
        shared = next(path for path in (old, *ancestors(old)) if f"{new}.".startswith(path))
        if new != old and (new in b or not spelt.endswith(old[len(shared) :])):
            return new
        return spelt.removesuffix(old[len(shared) :]) + new[len(shared) :]

    def follow(self, moves: Iterable[tuple[str, str]], b: Collection[str]) -> None:
        """Remember how to spell new keys, given pairs of an old key and one made from it."""
        if self._ours or self._theirs:
            self._ours.update({new: self._goal(old, new, b) for old, new in moves})

    def respelt(self, step: Step, b: Collection[str]) -> Step:
        """Return the step in the rules' spelling, and remember how its new keys are spelt."""
        from ckpttool._weights.steps.rebuild import Rebuild
        from ckpttool._weights.transforms.base import Task

        if isinstance(step, Move):
            spelt = replace(step, keys=self.moves(step.keys, b))
            self.follow(step.keys.items(), b)
            return spelt
        if not isinstance(step, Rebuild):
            return step
        sources = [tuple(self.of(task.sources)) for task in step.tasks]
        self.follow(((t.sources[0], new) for t in step.tasks for new in t.destinations), b)
        made = (tuple(self.of(task.destinations)) for task in step.tasks)
        return replace(step, tasks=list(map(Task, sources, made)))

    def excluding(self, step: Exclude, keys: Sequence[str], a: Collection[str]) -> Wording:
        """Return the wording of a step that leaves these keys out of both sides."""
        own, globs = self.of(a), list(step.globs)
        if any(key in self._ours for key in keys):
            globs += globs_for(self.of(key for key in keys if key in a), own)
        return Wording(step.options(), exclude_steps(list(dict.fromkeys(globs)), own))


class Compared(NamedTuple):
    """One of the two sides."""

    kind: Kind  # of the keys that only this side has
    entries: Mapping[str, Any]
    name: str


@dataclass(slots=True, kw_only=True)
class Evidence:
    """What the explainers work on: both sides as the remedies so far leave them, and the causes."""

    a: Mapping[str, Any]
    b: Mapping[str, Any]
    changes: dict[str, Change]  # each explanation takes its own away
    a_name: str
    b_name: str
    is_target: bool
    read_values: bool  # equal bytes may serve as evidence
    spelling: RuleSpelling
    selected: str  # the slash path of a's weights
    are_ordered: tuple[bool, bool]  # whether each side's format keeps the model's order
    origin: Checkpoint | None = None  # of a, for what lies beside it
    b_ties: Sequence[Sequence[str]] = ()  # those that loading fills in
    b_classes: Mapping[str, str] = field(default_factory=dict)  # by module path, for a live model
    geometry: Geometry = field(default_factory=Geometry)
    b_cutting: "Cutting | None" = None  # for a live model

    causes: list[Cause] = field(default_factory=list)
    origins: dict[str, str] = field(default_factory=dict)  # key of a -> what it was before a move
    guessed: set[str] = field(default_factory=set)  # keys of a that rest on a guess
    flagless: set[str] = field(default_factory=set)  # keys of a that no flag would have made
    held: set[str] = field(default_factory=set)  # keys that no flag may move, as they would fit
    of_squares: set[str] = field(default_factory=set)  # keys of a made from square matrices
    last_steps: list[Callable[[], None]] = field(default_factory=list)  # see `pretend`
    stands_for: dict[str, list[str]] = field(default_factory=dict)  # key -> first changes
    _not_freed: set[str] = field(default_factory=set)  # names that options alone leave taken
    _unclaimed: set[str] = field(default_factory=set)
    _first: tuple[Mapping[str, Any], ...] = ()  # a and b, before any remedy

    def __post_init__(self) -> None:
        self._unclaimed, self._first = set(self.changes), (self.a, self.b)

    def start_afresh(self) -> None:
        """Go on as if a had been stored as it is now, which is how rules see it after `select`."""
        self._first = self.a, self._first[1]
        for marks in (self.origins, self.guessed, self.flagless, self._not_freed):
            marks.clear()

    def is_ordered(self, side: int) -> bool:
        """Whether the keys of a (0) or b (1) are in the model's order.

        A format that keeps order is not enough, since the file may have been converted from one
        that sorts.
        """
        from ckpttool._diff.pairing.order import looks_ordered

        is_live = side == 1 and bool(self.b_classes)
        return self.are_ordered[side] and (is_live or looks_ordered(self._first[side]))

    def fused_layers(self) -> tuple["FusedLayers", "FusedLayers"]:
        """Return, for a and for b, what tells the order of the parts within a fused layer."""
        from ckpttool._diff.pairing.joins import FusedLayers

        a, b = self._first
        return FusedLayers(a, self.a), FusedLayers(b, self.b, self.b_cutting)

    def both_ways(self) -> list[tuple[Compared, Compared]]:
        """Return (a, b) and (b, a), for an explanation that holds in either direction."""
        a, b = Compared("unexpected", self.a, self.a_name), Compared("missing", self.b, self.b_name)
        return [(a, b), (b, a)]

    def tried(self, steps: Iterable[Step]) -> Mapping[str, Any] | None:
        """Return what a would be after these steps, or None if they do not apply to it."""
        state = StateDict(entries=dict(self.a), origin=self.origin)
        try:
            for step in steps:
                state = step.apply(state).state
        except (Unsuited, CheckpointError):
            return None
        return state.entries

    def keys(self, kind: Kind) -> list[str]:
        return [key for key, change in self.changes.items() if change.kind == kind]

    def is_a(self, key: str, kind: Kind) -> bool:
        return key in self.changes and self.changes[key].kind == kind

    def is_loose_on_both_sides(self) -> bool:
        """Whether there are both unexpected and missing keys left to explain."""
        changes = self.changes.values()  # those of a come first
        return any(c.kind == "unexpected" for c in changes) and any(
            c.kind == "missing" for c in reversed(changes)
        )

    def stored(self, keys: Iterable[str]) -> list[str]:
        """Return the keys as they were before any move, which is how the user knows them."""
        return [self.origins.get(key, key) for key in keys]

    def mostly_matches(self) -> bool:
        """Whether at least half of the smaller side's keys are on both sides."""
        return 2 * sum(key in self.b for key in self.a) >= min(len(self.a), len(self.b))

    def explain(self, code: str, message: str, keys: Iterable[str], **fields: Any) -> None:
        """Record a cause for those of `keys` that no earlier cause has taken."""
        if taken := [key for key in keys if self.changes.pop(key, None)]:
            self._record(code, message, self._claimed(taken) or taken, **fields)

    def exclude(self, code: str, message: str, keys: Sequence[str], **fields: Any) -> None:
        """Explain these keys, with the remedy of leaving them out of both sides."""
        if any(key in self.changes for key in keys):
            # A glob may be pasted without the remedies before it, so it spares the first keys too.
            own = {*keys, *self.stored(keys)}
            others = [key for key in {**self._first[0], **self.a, **self.b} if key not in own]
            step = Exclude.just(keys, self.spelling.in_every_way(others))
            wording = self.spelling.excluding(step, keys, self.a)
            self.explain(code, message, keys, remedy=[step], wording=wording, **fields)

    def mend(
        self,
        code: str,
        message: str,
        remedy: Sequence[Step],
        *,
        carried: Collection[str] = (),
        also: Sequence[str] = (),
        with_options: bool = True,
        **fields: Any,
    ) -> None:
        """Record a cause, and go on as if its remedy were applied.

        `carried` keys move with the others, but await an explanation of their own. The cause names
        the keys that the remedy mends, and those in `also`. Unless a certainty is given, the remedy
        is proven if the values then agree. Without `with_options`, only a recipe can ask for it.
        """
        wordings, touched = [], dict[str, None]()
        for step in remedy:
            wordings.append(self._worded(step))
            touched.update(dict.fromkeys(self._apply(step, carried)))
        has_options = with_options and all(one.options for one in wordings)
        options = [option for one in wordings for option in one.options if has_options]
        wording = Wording(options, [data for one in wordings for data in one.steps])
        made = [key for key in touched if key in self.a]
        if fields.get("certainty") == "guess":
            self.guessed.update(made)
        elif "certainty" not in fields and self.read_values and not fields.get("lossy"):
            agree = (key in self.b and same_value(self.a[key], self.b[key]) for key in made)
            fields["certainty"] = "proven" if all(agree) else "likely"
        if not options:
            self.flagless.update(made)
            self._not_freed.update(touched.keys() & self._first[0].keys())
        is_proven = fields.get("certainty") == "proven" and not carried
        keys = self._claimed(self._settled(touched.keys(), is_proven=is_proven))
        keys = list(dict.fromkeys((*keys, *also))) or made
        self._record(code, message, keys, remedy=remedy, wording=wording, **fields)

    def rules_for(self, moves: Mapping[str, str], staying: Collection[str]) -> list[RenameRule]:
        """Return rename rules for the moves. They spare what is `staying`, or already matches b."""
        from ckpttool._weights.recipes.renaming import prefix_rules

        others = [*(self.a.keys() & self.b.keys() | {*staying}) - moves.keys()]
        return prefix_rules(self.spelling.moves(moves, self.b), self.spelling.of(others))

    def _worded(self, step: Step) -> Wording:
        """Derive the options and the recipe's steps for a step that is about to be applied to a."""
        state = StateDict(entries=dict(zip(self.spelling.of(self.a), self.a.values(), strict=True)))
        if isinstance(step, Move) and step.rules:
            wording = self._by_rules(step, state.entries)
            self.spelling.follow(step.keys.items(), self.b)
            return wording
        options = step.options()
        if Option("fold") in options and not self._may_fold_all():
            options = []
        return Wording(options, self.spelling.respelt(step, self.b).in_recipe(state))

    def _may_fold_all(self) -> bool:
        """Whether b keeps none of the kinds of parts that a has, since `fold` folds them all."""
        from ckpttool._weights.steps.folding import kinds_in_parts

        return kinds_in_parts(self.a).isdisjoint(kinds_in_parts(self.b))

    def _by_rules(self, step: Move, keys: Collection[str]) -> Wording:
        from ckpttool._weights.recipes.renaming import FoldedRules

        rules = for_option = FoldedRules(step.rules, keys)
        own = {old: new for old, new in step.keys.items() if old not in self.flagless}
        if self.flagless:  # an option can only move what the file itself has
            staying = [*(key for key in self.a if key not in self.flagless), *self.held]
            for_option = FoldedRules(self.rules_for(own, staying) if own else [], keys)
        if not self._not_freed.isdisjoint(own.values()):  # the option would make two keys collide
            return Wording((), rules.in_recipe())
        return Wording(Rename(tuple(for_option.for_option())).options(), rules.in_recipe())

    def absorb(self, keys: Sequence[str]) -> None:
        """Add these changes to the last cause with a remedy, since that mends them too."""
        at = max((at for at, cause in enumerate(self.causes) if cause.remedy), default=None)
        if keys and at is not None:
            for key in keys:
                self.changes.pop(key, None)
            own = self._claimed(keys)
            self.causes[at] = replace(self.causes[at], keys=[*self.causes[at].keys, *own])

    def conclude(self) -> list[Cause]:
        """Return the causes. Changes that a remedy mended on the side go to the last remedy."""
        self.absorb(sorted(self._unclaimed))
        return self.causes

    def pretend(self, swaps: Mapping[tuple[str, ...], Mapping[str, Any]]) -> None:
        """Go on as if b had other entries for some keys, such as one `qkv` for `q`, `k` and `v`.

        Whoever asks for that adds to `last_steps` what makes the real keys once all else is done.
        """
        places: dict[str, Mapping[str, Any]] = {key: {} for keys in swaps for key in keys}
        places.update((keys[0], new) for keys, new in swaps.items())
        items = (places.get(key, {key: value}).items() for key, value in self.b.items())
        self.b = {key: value for own in items for key, value in own}
        for key in (*places, *(key for new in swaps.values() for key in new)):
            self._recheck(key)

    def _record(self, code: str, message: str, keys: list[str], **fields: Any) -> None:
        self.causes.append(Cause(code=code, message=message, keys=keys, **fields))

    def _claimed(self, keys: Iterable[str]) -> list[str]:
        """Claim the original changes that these keys stand for, and return those that were free."""
        if self.stands_for:
            keys = (one for key in keys for one in (*self.stands_for.pop(key, ()), key))
        found = list(dict.fromkeys(filter(self._unclaimed.__contains__, keys)))
        self._unclaimed.difference_update(found)
        return found

    def _apply(self, step: Step, carried: Collection[str]) -> list[str]:
        """Apply the step to a, and return the keys that it removed or made."""
        pairs: Sequence[tuple[Sequence[str], Sequence[str]]]
        if isinstance(step, Move):  # the usual step, which may move every key
            moves = step.keys
            self.a = {moves.get(key, key): value for key, value in self.a.items()}
            self.origins.update({new: self.origins.get(old, old) for old, new in moves.items()})
            for old in carried:
                self.changes.pop(old, None)
                self.stands_for[moves[old]] = [*self.stands_for.pop(old, ()), old]
            touched = [*(old for old in moves if old not in carried), *moves.values()]
            has_marks = self.guessed or self.flagless or self.of_squares
            pairs = [((old,), (new,)) for old, new in moves.items()] if has_marks else []
        else:
            done = step.apply(StateDict(entries=dict(self.a)))
            self.a, pairs = done.state.entries, [edit[:2] for edit in done.edits]
            touched = [key for pair in pairs for keys in pair for key in keys]
        for marked in (self.guessed, self.flagless, self.of_squares):
            heirs = [new for old, news in pairs if not marked.isdisjoint(old) for new in news]
            marked.difference_update(key for old, _ in pairs for key in old)
            marked.update(heirs)
        return touched

    def _settled(self, keys: Collection[str], *, is_proven: bool) -> list[str]:
        """Bring the keys' changes up to date, and return those that no longer stop loading."""
        if is_proven and self.a.keys() == self.b.keys() and self.changes.keys() == keys:
            self.changes.clear()  # the usual case, which may have a million keys
            return list(keys)
        return [key for key in keys if not self._recheck(key)]

    def _recheck(self, key: str) -> bool:
        """Bring the key's change up to date, and say whether it has one that would stop loading."""
        kind: Kind | None = None
        if key not in self.a:
            kind = "missing" if key in self.b else None
        elif key not in self.b:
            kind = "unexpected"
        elif (kind := kind_of_change(ours := self.a[key], self.b[key])) == "shape":
            fits = self.is_target and isinstance(ours, LazyTensor)  # fitting mends trailing 1s
            kind = None if fits and fits_but_for_last_ones(ours.shape, self.b[key].shape) else kind
        if kind in (None, "dtype"):
            self.changes.pop(key, None)
            return False
        self.changes[key] = Change(key=key, kind=kind)
        return True
