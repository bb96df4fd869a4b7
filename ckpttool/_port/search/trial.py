"""One run of the new model, which places each weight as it is first used.

The input of each matrix must be one that the old model had too. That confirms the choices behind
it. If it is none, the run stops, and those choices are the suspects.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ckpttool._compare.activations import Lineage
from ckpttool._port.search.orders import permutation, reordering_of
from ckpttool._port.search.placing import Chooser, Counterparts, Place, Placer
from ckpttool._port.search.survey import (
    Matrix,
    Profile,
    Survey,
    distances,
    is_same_input,
    norms_profile,
    profile_of,
    reordering,
    summary_if_any,
)
from ckpttool._port.search.watching import Habits, Product, WeightWatch
from ckpttool._port.search.whole_tensors import Need
from ckpttool._run.verdict.outputs import Outputs, further_than, gaps_of
from ckpttool._torch.operations import memory_id, name_of, tensors_among, written_by
from ckpttool._torch.usercode.specs import describe
from ckpttool._weights.transforms.arithmetic import Reordering, Times

# Relative distances between activations.
_SAME = 2e-4  # above float32's rounding, and below what the faintest weight does
_NEAR = 5e-2  # what another `eps` or an approximate GELU can do
_GROWTH = 6  # of the distance so far, from one matrix to the next

_AHEAD = 24  # turns of the old model, within which a layer's counterpart is expected

OUTPUTS = Place("input", "")
AMEND = "amend"  # the kind of a pin that holds amendments
# What to do about an input that matches none.
STOP, NEAR, ON_TRUST, MAKE_UP = "stop", "near", "on trust", "make up for it"


class Stuck(BaseException):
    """Ends a run. It is no `Exception`, which the model's own code might catch."""


class Trial(WeightWatch):
    def __init__(self, old: Survey, new: Survey, pins: Mapping[Place, Hashable]) -> None:
        super().__init__(new.values)
        self._old, self._new = old, new
        self.chooser = Chooser(pins)
        self._placer = Placer(old, new, self.chooser)
        self.placed, self.parts = self._placer.placed, self._placer.parts
        self.amendments: list[Any] = [own for place, own in pins.items() if place.kind == AMEND]
        for key, change in (one for own in self.amendments for one in own):
            self.placed.amend(key, change)
        self.outputs: Outputs = {}
        self.normed: list[tuple[list[str], Profile]] = []  # each norm's keys, with its input
        self.passed: set[Place] = set()
        self.confirmed = 0  # the marks of the choices that a later match has borne out
        self.stuck: Place | None = None
        self.stuck_input: Tensor | None = None
        self.error: str | None = None  # what the model raised
        self.behind = 0  # the marks of the choices behind where it ended
        self._lineage = Lineage()
        self._met: dict[str, int] = {}  # a mark for each new key
        self._idle = 0  # the marks of what fed scores that could make no difference
        self._drift = 0.0  # the largest distance that has matched

    @property
    def limit(self) -> float:
        return min(max(_SAME, _GROWTH * self._drift), _NEAR)

    @property
    def matched(self) -> list[str]:
        """The new keys whose values a later activation, or the outputs, bore out."""
        good, placed = self.confirmed if self.stuck else self.behind, self.placed
        met = (key for key, mark in self._met.items() if mark & good)
        return [key for key in met if placed.copies_for(key) or key in placed.own]

    def keys_behind(self, marks: int) -> list[str]:
        return [key for key, mark in self._met.items() if mark & marks]

    @property
    def turn(self) -> int:
        """How far the old model had come, at the point where this run is."""
        return self._placer.turn

    @property
    def idle(self) -> set[str]:
        """The new keys that may have matched only since they had no effect."""
        return {key for key, mark in self._met.items() if mark & self._idle}

    def finish(self, outputs: Outputs) -> None:
        """Judge the outputs of a run that came to its end."""
        gaps, self.outputs = gaps_of(outputs, self._old.outputs), outputs
        wrong = further_than(max(10 * self.limit, _SAME), outputs, self._old.outputs, gaps)
        self.behind = self._lineage.of(outputs[n] for n in wrong or [gap.a for gap in gaps])
        if wrong or not gaps:
            is_near = bool(gaps) and all(gap.relative <= _NEAR for gap in gaps)
            verdicts = [(0.0, STOP), *[(2.0, NEAR)] * is_near]
            verdict, mark = self.chooser.choose(OUTPUTS, (), lambda: verdicts, lambda label: label)
            if verdict == STOP or not is_near:
                self.stuck, self.behind = OUTPUTS, self.behind | mark
            else:
                self.behind = self._lineage.of(outputs[gap.a] for gap in gaps)

    def broke(self, error: Exception) -> None:
        """The model raised, on values that the choices since the last match gave it."""
        self.error = describe(error.__cause__ or error)
        self.stuck, self.behind = OUTPUTS, (1 << len(self.chooser.made)) - 1

    def computed(self, func: Any, inputs: Sequence[Tensor], result: Any) -> None:
        if _attends_to_one(name_of(func), inputs, result):
            self._idle |= self._lineage.of(inputs[:2]) & ~self.confirmed
        self._lineage.give(result, self._lineage.of(inputs))

    def used(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        everything = *args, *kwargs.values()
        marks = self._lineage.of(t for t in tensors_among(everything) if not self._held_by(t))
        roles, other = self.roles(func, everything)
        if product := self.product_of(func, args):
            if held := self._held_by(product.input):  # such as learnt queries
                self._placer.place_whole(Need(held.key, roles[held.key], None), marks, 0.0)
                product = product._replace(input=self.placed.instead_of(product.input, held))
                marks |= self.placed.marks[held.key]
            marks |= self._place_matrix(product, marks)
        if needed := [key for key in roles if key not in self.placed.marks]:
            summary = None if product else summary_if_any(other)
            for key in needed:
                need = Need(key, roles[key], summary, key in self.placed.zeros)
                self._placer.place_whole(need, marks, self.limit)
            if other is not None and needed[0] in self._new.normed:
                self.normed.append((needed, norms_profile(name_of(func), other)))
        for key in roles:
            self._met[key] = self._met.get(key) or self.chooser.new_mark()
            marks |= self.placed.marks[key] | self._met[key]
        args, kwargs = self._with_placed_values(func, args, kwargs)
        self._lineage.give(result := func(*args, **kwargs), marks)
        self.work += result.numel() * product.weight.shape[1] if product else 0
        return result

    def _held_by(self, tensor: Tensor) -> Any:
        return self.held.get(memory_id(tensor))

    def _with_placed_values(self, func: Any, args: Sequence[Any], kwargs: Any) -> Any:
        written = written_by(func, args)
        for tensor in written:
            held = self._held_by(tensor)
            if held and (held.claim or held.key in self._new.weights.buffers):
                memory = self.placed.memory_of(held)  # from now on, it is an activation
                tensor.as_strided(memory.shape, (1,), 0).copy_(memory.clone())
                del self.held[memory_id(tensor)]

        def value(tensor: Any) -> Any:
            if isinstance(tensor, list | tuple):
                return [value(item) for item in tensor]
            if not isinstance(tensor, Tensor) or (held := self._held_by(tensor)) is None:
                return tensor
            placed = self.placed.instead_of(tensor, held)
            return placed.clone() if any(tensor is one for one in written) else placed

        return value(args), {name: value(item) for name, item in kwargs.items()}

    def _place_matrix(self, product: Product, marks: int) -> int:
        """Check the input, and wire the weight to old ones. Returns the mark of any doubt."""
        weight, profile = product.weight, profile_of(product.input, product.channels)
        known = self._new.first_use(weight)
        habits = known[0].habits if known else Habits(weight.shape[0], bias=product.bias)
        own = Matrix(0, weight, profile, product.input.numel(), habits)
        olds, doubt = self._counterparts(own, product, marks)
        self._placer.place_matrix(own, olds, is_doubted=bool(doubt))
        return doubt

    def _counterparts(self, own: Matrix, product: Product, marks: int) -> tuple[Counterparts, int]:
        """The old matrices with this input, each with its columns in our order."""
        place, columns = Place("input", own.weight.key, own.weight.offset), own.weight.shape[1]
        near, limit = self._old.near(columns, own.profile), self.limit
        # A silent layer leads back to an input that is long past, which is no progress.
        placer = self._placer
        is_next = placer.may_share_input(own)
        near = [(gap, one) for gap, one in near if is_next or one not in placer.claimed]
        found = [(one, one.weight) for gap, one in near if gap <= limit]
        ahead = [
            (gap, one)
            for gap, one in near
            if one not in placer.claimed and abs(one.turn - placer.turn) <= _AHEAD
        ]
        for _, one in ahead if not found and columns == own.profile.shape[1] else ():
            factors = reordering(one.profile, own.profile, limit)
            if factors and (view := one.weight.taking(1, 0, factors)):
                found.append((one, view))
        least = min((gap for gap, _ in near), default=1.0)
        if found:
            self._drift = max(self._drift, least if least <= limit else 0.0)
            return self._matched(place, found, marks), 0
        changes, theirs = self._made_up_for(own, near if is_next else ahead)
        # The old model may have had no such input: it may drop tokens earlier, or fuse this layer.
        is_expected = any(one.numel == own.numel for _, one in ahead)
        verdicts = [(0.0, STOP), (3.0, ON_TRUST)] if is_expected else [(0.0, ON_TRUST)]
        verdicts += [(1.5, NEAR)] * (least <= _NEAR)
        verdicts += [(0.5, MAKE_UP)] * bool(changes)
        impossible = [NEAR] * (least > _NEAR) + [MAKE_UP] * (not changes)
        verdict, mark = self.chooser.choose(
            place, (), lambda: verdicts, lambda label: None if label in impossible else label
        )
        if verdict == MAKE_UP:
            for change in changes:
                self.placed.amend(own.weight.key, change)
            return self._matched(place, theirs, marks), 0
        if verdict == STOP:
            self.stuck, self.stuck_input, self.behind = place, product.input, marks | mark
            raise Stuck
        self.passed.add(place)
        if verdict == NEAR:
            self._drift = max(self._drift, least)
            return self._counterparts(own, product, marks)
        return [(one, one.weight) for _, one in ahead], mark

    def _matched(self, place: Place, found: Counterparts, marks: int) -> Counterparts:
        placer = self._placer
        self.confirmed |= marks
        placer.turn = next((m for m, _ in found if m not in placer.claimed), found[0][0]).turn
        self.passed.add(place)
        return found

    def _made_up_for(
        self, own: Matrix, olds: Sequence[tuple[float, Matrix]]
    ) -> tuple[list[Reordering | Times], Counterparts]:
        """Old matrices whose input had another order, scale or both, and what makes up for that."""
        ours = math.prod(self._new.factors_before(self._new.first_turn(own.weight.key)))
        shape = tuple(self._new.values[own.weight.key].shape)
        for _, one in olds[:_AHEAD]:
            ratio = math.prod(self._old.factors_before(one.turn)) / ours
            for factor in dict.fromkeys((ratio, 1.0)):
                scaled = one.profile / np.array([[factor], [abs(factor)]])
                changes: list[Reordering | Times] = [Times(factor)] * (factor != 1)
                if not changes or distances(scaled, own.profile) > self.limit:
                    index = permutation(scaled, own.profile, self.limit)
                    order = index and reordering_of(own.weight, 1, index, shape)
                    changes = [*changes, order] if order else []
                if changes:
                    same = (x for _, x in olds if is_same_input(x.profile, one.profile))
                    return changes, [(x, x.weight) for x in same]
        return [], []


def _attends_to_one(name: str, inputs: Sequence[Tensor], result: Any) -> bool:
    """Whether it is attention over a single position, which gives that one whatever q and k are."""
    if "scaled_dot_product" in name:
        return inputs[1].shape[-2] == 1
    return name.endswith("softmax") and inputs[0].shape[-1:] == (1,) and bool((result == 1).all())
