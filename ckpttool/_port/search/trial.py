"""One run of the new model, which places each weight as it is first used.

The input of each matrix must be one that the old model had too. That confirms the choices behind
it. If it is none, the run stops, and those choices are the suspects.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from ckpttool._port.lineage import Lineage, memory_id, tensors_among
from ckpttool._port.outputs import Outputs, paired
from ckpttool._port.search.channels import Habits
from ckpttool._port.search.choices import Chooser, Place
from ckpttool._port.search.mapping import ZEROS, Placed
from ckpttool._port.search.profiles import profile_of, reordering
from ckpttool._port.search.regions import Copy, View, copy_between
from ckpttool._port.search.survey import Matrix, Survey, is_same_input, summary_if_any
from ckpttool._port.search.watching import Product, WeightWatch, name_of, written_by
from ckpttool._port.search.whole_tensors import Need, candidates, in_stacks
from ckpttool._port.search.wiring import (
    Part,
    Rotary,
    Wiring,
    copies_of,
    parts_of,
    rotaries,
    selected,
    wirings,
)

# Relative distances between activations.
_SAME = 2e-4  # above float32's rounding, and below what the faintest weight does
_NEAR = 5e-2  # what another `eps` or an approximate GELU can do
_GROWTH = 6  # of the distance so far, from one matrix to the next

_AHEAD = 24  # turns of the old model, within which a layer's counterpart is expected

OUTPUTS = Place("input", "")
STOP, NEAR, ON_TRUST, NONE = "stop", "near", "on trust", "none"


class Stuck(BaseException):
    """Ends a run. It is no `Exception`, which the model's own code might catch."""


class Trial(WeightWatch):
    def __init__(self, old: Survey, new: Survey, pins: Mapping[Place, Hashable]) -> None:
        super().__init__(new.values)
        self._old, self._new = old, new
        self.chooser, self.placed = Chooser(pins), Placed(old, new)
        self.passed: set[Place] = set()
        self.confirmed = 0  # the marks of the choices that a later match has borne out
        self.stuck: Place | None = None
        self.stuck_input: Tensor | None = None
        self.behind = 0  # the marks of the choices behind where it ended
        self._lineage = Lineage()
        self._wired: dict[tuple[str, int], set[Matrix]] = {}  # for each new matrix, its old ones
        self._met: dict[str, int] = {}  # a mark for each new key
        self._idle = 0  # the marks of what fed scores that could make no difference
        self._claimed: set[Matrix] = set()
        self.turn = 0  # how far the old model had come at this point
        self._drift = 0.0  # the largest distance that has matched
        self._run: _SameInput | None = None

    @property
    def _limit(self) -> float:
        return min(max(_SAME, _GROWTH * self._drift), _NEAR)

    @property
    def matched(self) -> list[str]:
        """The new keys whose values a later activation, or the outputs, bore out."""
        good, placed = self.confirmed if self.stuck else self.behind, self.placed
        met = (key for key, mark in self._met.items() if mark & good)
        return [key for key in met if placed.copies_for(key) or key in placed.own]

    @property
    def idle(self) -> set[str]:
        """The new keys that may have matched only since they had no effect."""
        return {key for key, mark in self._met.items() if mark & self._idle}

    def finish(self, outputs: Outputs) -> None:
        """Judge the outputs of a run that came to its end."""
        pairs = paired(outputs, self._old.outputs)
        wrong = [gap.a for gap in pairs.gaps if not gap.relative <= max(10 * self._limit, _SAME)]
        self.behind = self._lineage.of(outputs[n] for n in wrong or [gap.a for gap in pairs.gaps])
        if wrong or not pairs.gaps:
            verdicts = [(0.0, STOP), *[(2.0, NEAR)] * (pairs.relative <= _NEAR)]
            verdict, mark = self.chooser.choose(OUTPUTS, (), lambda: verdicts, lambda label: label)
            if verdict == STOP or not pairs.relative <= _NEAR:
                self.stuck, self.behind = OUTPUTS, self.behind | mark
            else:
                self.behind = self._lineage.of(outputs[gap.a] for gap in pairs.gaps)

    def broke(self) -> None:
        """The model raised, on values that the choices since the last match gave it."""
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
                self._place_whole(Need(held.key, roles[held.key], None), marks)
                product = product._replace(input=self.placed.instead_of(product.input, held))
                marks |= self.placed.marks[held.key]
            marks |= self._place_matrix(product, marks)
        if needed := [key for key in roles if key not in self.placed.marks]:
            summary = None if product else summary_if_any(other)
            for key in needed:
                self._place_whole(Need(key, roles[key], summary, key in self.placed.zeros), marks)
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
        weight, profile = product.weight, profile_of(product)
        known = self._new.first_use(weight)
        habits = known.habits if known else Habits(weight.shape[0], bias=product.bias)
        own = Matrix(0, weight, profile, product.input.numel(), habits)
        olds, doubt = self._counterparts(own, product, marks)
        free = [one for one in olds if one[0] not in self._claimed]
        if self._is_wired(own):  # a weight that is shared, or was cut from a fused one
            fed = self._wired.get((weight.key, weight.offset), set())
            views = {one.weight for one in fed}
            again = {m.weight: m for m, _ in reversed(free) if m.weight in views}
            self._claimed.update(() if doubt or self._is_first(own) else again.values())
            self.passed.add(Place("wired", weight.key, weight.offset))
            return doubt
        self.passed.add(Place("wired", weight.key, weight.offset))
        later = {m.weight: m for m in (self._new.siblings(known) if known else ())}
        others = [m for m in later.values() if m.weight != weight and not self._is_wired(m)]
        # Experts that get other tokens in the two models are known by their numbers instead.
        is_stacked = doubt and any(in_stacks(weight.key, self._new.weights, self._old, self.turn))
        self._wire([own, *others], [] if is_stacked else free)
        return doubt

    def _is_first(self, matrix: Matrix) -> bool:
        return Place("wired", matrix.weight.key, matrix.weight.offset) not in self.passed

    def _is_wired(self, matrix: Matrix) -> bool:
        key = matrix.weight.key
        return (key, matrix.weight.offset) in self._wired or self.placed.is_full(key)

    def _counterparts(
        self, own: Matrix, product: Product, marks: int
    ) -> tuple[list[tuple[Matrix, View]], int]:
        """The old matrices with this input, each with its columns in our order."""
        place, columns = Place("input", own.weight.key, own.weight.offset), own.weight.shape[1]
        near, limit = self._old.near(columns, own.profile), self._limit
        # A silent layer leads back to an input that is long past, which is no progress.
        is_next = self._is_wired(own) or (
            self._run and is_same_input(self._run.profile, own.profile)
        )
        near = [(gap, one) for gap, one in near if is_next or one not in self._claimed]
        found = [(one, one.weight) for gap, one in near if gap <= limit]
        ahead = [
            (gap, one)
            for gap, one in near
            if one not in self._claimed and abs(one.turn - self.turn) <= _AHEAD
        ]
        for _, one in ahead if not found and columns == own.profile.shape[1] else ():
            factors = reordering(one.profile, own.profile, limit)
            if factors and (view := one.weight.taking(1, 0, factors)):
                found.append((one, view))
        least = min((gap for gap, _ in near), default=1.0)
        if found:
            self.confirmed |= marks
            self._drift = max(self._drift, least if least <= limit else 0.0)
            self.turn = next((m for m, _ in found if m not in self._claimed), found[0][0]).turn
            self.passed.add(place)
            return found, 0
        # The old model may have had no such input: it may drop tokens earlier, or fuse this layer.
        is_expected = any(one.numel == own.numel for _, one in ahead)
        verdicts = [(0.0, STOP), (3.0, ON_TRUST)] if is_expected else [(0.0, ON_TRUST)]
        verdicts += [(1.5, NEAR)] * (least <= _NEAR)
        verdict, mark = self.chooser.choose(
            place, (), lambda: verdicts, lambda v: None if v == NEAR and least > _NEAR else v
        )
        if verdict == STOP:
            self.stuck, self.stuck_input, self.behind = place, product.input, marks | mark
            raise Stuck
        self.passed.add(place)
        if verdict == NEAR:
            self._drift = max(self._drift, least)
            return self._counterparts(own, product, marks)
        return [(one, one.weight) for _, one in ahead], mark

    def _wire(self, news: Sequence[Matrix], found: Sequence[tuple[Matrix, View]]) -> None:
        olds, views, weight = [one for one, _ in found], dict(found), news[0].weight
        run = self._run_of(news[0])
        is_alone = len(news) == 1 and not run.parts

        def options() -> Iterator[tuple[float, Wiring | str]]:
            yield from wirings(olds, news, is_alone=is_alone)
            yield 2.5, NONE

        def realised(wiring: Wiring | str) -> tuple[list[Part], list[Copy]] | None:
            if isinstance(wiring, str):
                return [], []
            parts, copies = parts_of(wiring, olds, news), []
            for number, part in enumerate(parts or (), len(run.parts)):
                rotary = run.rotary_for(number, part.size)
                if not (own := copies_of(part, views[part.old], part.new.weight, rotary)):
                    return None
                if part.new.bias and not self.placed.is_full(part.new.bias.key):
                    own += copies_of(part, part.old.bias, part.new.bias, rotary) or ()
                copies += own
            return (parts, copies) if parts else None

        place = Place("rows", weight.key, weight.offset)
        result, mark = self.chooser.choose(
            place, weight.shape, options, realised, has_rivals=len(olds) + len(news) > 2
        )
        parts, copies = result or ([], [])
        self.placed.add(copies, mark | run.mark)
        run.parts += parts
        for part in parts:
            self._claimed.add(part.old)
            self._allow_zeros(part)
            new = part.new.weight
            self._wired.setdefault((new.key, new.offset), set()).add(part.old)
        if not parts:  # it may still be a whole tensor that the old model used in another way
            if weight.key not in self.placed.marks:
                self._place_whole(Need(weight.key, ("", 0), None), 0)
            self.placed.marks[weight.key] |= mark
            self._wired[weight.key, weight.offset] = set()

    def _allow_zeros(self, part: Part) -> None:
        old, bias = part.old.weight, part.new.bias
        if bias and not part.old.bias and math.prod(old.shape) == self._old.values[old.key].numel():
            zeros = View(old.key + ZEROS, 0, (((part.old.rows, 1),),))
            self.placed.zeros.setdefault(bias.key, []).extend(
                copies_of(part, zeros, bias, None) or ()
            )

    def _run_of(self, matrix: Matrix) -> "_SameInput":
        if self._run is None or not is_same_input(self._run.profile, matrix.profile):
            run = self._run = _SameInput(matrix.profile)
            place = Place("rotary", matrix.weight.key, matrix.weight.offset)
            label, run.mark = self.chooser.choose(
                place, matrix.weight.shape, lambda: [(0, NONE), *rotaries(run.parts)], lambda x: x
            )
            run.rotary = label if isinstance(label, Rotary) else None
        return self._run

    def _place_whole(self, need: Need, marks: int) -> None:
        if need.key in self.placed.marks:
            return
        new, numel = self._new.weights, self._new.values[need.key].numel()
        found = candidates(need, new, self._old, self.turn, self.placed.taken, self._limit)
        chosen, mark = self.chooser.choose(
            Place("whole", need.key),
            (numel,),
            lambda: ((one.cost, pick) for pick, one in found.items()),
            found.get,
        )
        self.placed.marks[need.key] = mark
        if chosen is None or not chosen.parts:
            self.placed.own.update({need.key} & new.buffers)
            return
        orders = dict(enumerate(chosen.orders))
        order, more = self.chooser.choose(
            Place("axes", need.key), (numel,), lambda: ((0.2 * n, n) for n in orders), orders.get
        )
        self.turn, size = chosen.turn or self.turn, numel // len(chosen.parts)
        rotary = self._run and self._run.rotary_of_norm(size, marks, self.placed.marks)
        for number, (key, offset) in enumerate(chosen.parts):
            view = View(key, offset, (order or (),))
            own = View(need.key, number * size, (((size, 1),),))
            for old_rows, new_rows in rotary.pieces(size) if rotary else [((), ())]:
                source, target = selected(view, old_rows), selected(own, new_rows)
                copy = source and target and copy_between(source, target)
                self.placed.add([copy] if copy else [], mark | more)


def _attends_to_one(name: str, inputs: Sequence[Tensor], result: Any) -> bool:
    """Whether it is attention over a single position, which gives that one whatever q and k are."""
    if "scaled_dot_product" in name:
        return inputs[1].shape[-2] == 1
    return name.endswith("softmax") and inputs[0].shape[-1:] == (1,) and bool((result == 1).all())


class _SameInput:
    """The matrices that follow each other on one input, as q, k and v do."""

    def __init__(self, profile: Any) -> None:
        self.profile = profile
        self.parts: list[Part] = []
        self.rotary: Rotary | None = None
        self.mark = 0

    def rotary_for(self, number: int, rows: int) -> Rotary | None:
        rotary = self.rotary
        is_turned = rotary and number < 3 and number != rotary.spared and rows % rotary.head == 0
        return rotary if is_turned else None

    def rotary_of_norm(self, numel: int, marks: int, placed: Mapping[str, int]) -> Rotary | None:
        """A norm of q or of k has their channels. One that comes after v has joined in has not."""
        if self.rotary is None or not marks & self.mark:
            return None
        behind = [n for n, p in enumerate(self.parts) if not placed[p.new.weight.key] & ~marks]
        sizes = {self.parts[n].size for n in behind if self.rotary_for(n, self.parts[n].size)}
        is_mixed = len({placed[self.parts[n].new.weight.key] for n in behind}) > 1
        return (
            self.rotary if sizes and numel in (self.rotary.head, *sizes) and not is_mixed else None
        )
