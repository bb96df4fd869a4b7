"""Choosing old weights for each new one, as a trial comes to it."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ckpttool._base.keys import pattern
from ckpttool._compare.activations import bits_in
from ckpttool._port.search.regions import Copy, View, copy_between, reach
from ckpttool._port.search.survey import Matrix, Survey, is_same_input
from ckpttool._port.search.watching import Held
from ckpttool._port.search.whole_tensors import ZEROS, Need, OtherRows, candidates, in_stacks
from ckpttool._port.search.wiring import (
    MatrixPart,
    Rotary,
    Wiring,
    copies_of,
    parts_of,
    rotaries,
    selected,
    wirings,
)
from ckpttool._weights.transforms.arithmetic import Plus, Reordering, Times

# The new model's weights as far as they are placed, and their values.


class Addend(NamedTuple):
    """Consecutive elements of an old weight, which are added to a new one."""

    key: str
    offset: int
    size: int


class Span(NamedTuple):
    """The rows of a new table that old ones fill. The others are zeros."""

    dim: int  # all dimensions before it have the size 1
    start: int
    count: int  # type: ignore[assignment]


class RowCounts(NamedTuple):
    """Of a table that the two models have in different sizes."""

    old: int
    new: int


Arithmetic = Times | Plus | Reordering | Addend  # done to a new weight once it is placed
Amendment = tuple[str, Arithmetic]
Amendments = tuple[Amendment, ...]


class Placed:
    """Values are built for one operation at a time, as views of the old ones if possible."""

    def __init__(self, old: Survey, new: Survey) -> None:
        self._old, self._new = old.values, new.values
        self.amended: dict[str, list[Arithmetic]] = {}
        self.padded: dict[str, Span] = {}
        self.cut_off: list[Addend] = []  # rows of old tables, for which the new ones are too short
        self.other_rows: dict[str, RowCounts] = {}  # of either kind, by the new key
        self.copies: dict[str, list[Copy]] = {}
        self.own: set[str] = set()  # buffers that keep the new model's values
        # For a new bias, the copies from biases of zeros that the old matrices do not have.
        self.zeros: dict[str, list[Copy]] = {}
        self.marks: dict[str, int] = {}  # for each key that was met, the choices behind it
        self.taken: dict[str, set[int]] = {}  # old keys, and the offsets of their parts in use
        self._filled: dict[str, int] = {}

    def add(self, copies: list[Copy], marks: int) -> None:
        for copy in copies:
            self.copies.setdefault(copy.target, []).append(copy)
            self._filled[copy.target] = self._filled.get(copy.target, 0) + copy.numel
            self.marks[copy.target] = self.marks.get(copy.target, 0) | marks
            self.taken.setdefault(copy.source, set()).add(copy.source_offset)

    def amend(self, key: str, change: Arithmetic) -> None:
        if change not in self.amended.setdefault(key, []):
            self.amended[key].append(change)
            self.amended[key].sort(key=lambda one: not isinstance(one, Addend))  # in the old order

    def copies_for(self, key: str) -> list[Copy]:
        """Return the copies that fill these weights, with zeros for what is left of a bias."""
        copies = self.copies.get(key, [])
        return copies if copies and self.is_full(key) else copies + self.zeros.get(key, [])

    def is_full(self, key: str) -> bool:
        return (
            key in self.own
            or key in self.padded
            or self._filled.get(key, 0) >= self._new[key].numel()
        )

    def instead_of(self, tensor: Tensor, held: Held) -> Tensor:
        """What a view of a stand-in would hold, if the weight had its placed values."""
        if held.key in self.own:
            return tensor
        start = int(tensor.storage_offset())
        if held.claim is None:
            memory = self._flat(held.key, start, start + reach(tensor.shape, tensor.stride()))
        else:
            memory = self.memory_of(held)
        memory = memory.to(tensor)
        return memory.as_strided(tensor.shape, tensor.stride(), memory.storage_offset() + start)

    def memory_of(self, held: Held) -> Tensor:
        """All that the storage would hold."""
        sizes, strides = [size for size, _ in held.axis], [stride for _, stride in held.axis]
        flat = self._flat(held.key, held.offset, held.offset + reach(sizes, strides))
        return flat.as_strided(sizes, strides, flat.storage_offset() + held.offset).reshape(-1)

    def _flat(self, key: str, start: int, end: int) -> Tensor:
        """The weight's elements in a row, right from `start` to `end`. What is unplaced is 0."""
        own, copies = self._new[key], self.copies.get(key, [])
        if key in self.own:
            return own.view(-1)
        if key not in self.amended:
            return self._copied(key, copies, start, end)
        values = self._copied(key, copies, 0, own.numel()).view(own.shape)
        for change in self.amended[key]:
            if isinstance(change, Reordering):
                values = values.index_select(
                    change.dim, values.new_tensor(change.index, dtype=torch.long)
                )
            elif isinstance(change, Addend):
                values = values + self._old[change.key].view(-1)[change.offset :][
                    : change.size
                ].view(own.shape)
            else:
                values = values * change.by if isinstance(change, Times) else values + change.by
        return values.view(-1)

    def _copied(self, key: str, copies: Sequence[Copy], start: int, end: int) -> Tensor:
        own = self._new[key]
        if len(copies) == 1 and copies[0].numel == own.numel():
            (copy,) = copies
            if copy.source_strides == copy.target_strides:
                flat = self._old[copy.source].view(-1)[copy.source_offset :][: copy.numel]
                return flat.clone() if own.ndim == 1 else flat  # a norm may update its buffers
        flat = torch.empty(own.numel(), dtype=own.dtype, device=own.device)
        if key in self.padded or not self.is_full(key):
            flat[start:end] = 0
        for copy in copies:
            first = copy.target_offset
            if first < end and first + reach(copy.sizes, copy.target_strides) > start:
                old = self._old[copy.source]
                values = old.as_strided(copy.sizes, copy.source_strides, copy.source_offset)
                flat.as_strided(copy.sizes, copy.target_strides, first).copy_(values)
        return flat


# The choices that one run makes, and what else it could have chosen.

T = TypeVar("T")
Options = Callable[[], Iterable[tuple[float, Any]]]  # costs and labels, with the default first
# Labels of the old weights that had this very input, so that a match does not clear a choice.
Rivals = Callable[[], Iterable[Hashable]]


class Place(NamedTuple):
    """What a choice is about. It is the same in every run."""

    kind: str
    key: str
    offset: int = 0


class Choice(NamedTuple):
    place: Place
    label: Hashable
    options: Options  # asked only if this choice is suspected
    rivals: Rivals | None


class Chooser:
    """Takes the pinned label, else what was pinned in the last such block, else the default."""

    def __init__(self, pins: Mapping[Place, Hashable]) -> None:
        self.made: list[Choice | None] = []
        self._pins = pins
        self._habits: dict[Hashable, Hashable] = {}

    def choose(
        self,
        place: Place,
        shape: tuple[int, ...],
        options: Options,
        realised: Callable[[Any], T | None],
        *,
        rivals: Rivals | None = None,
    ) -> tuple[T | None, int]:
        """The first result of `realised` that is not None, and the choice's mark: one bit."""
        family = place.kind, pattern(place.key)
        habits = (*family, shape, *place.key.split(".")[-2:]), (*family, shape), family
        labels = [self._habits[habit] for habit in habits if habit in self._habits]
        if place in self._pins:
            labels.insert(0, self._pins[place])
            self._habits.update(dict.fromkeys(habits, labels[0]))
        label = result = None
        for label in _chained(labels, options):
            if (result := realised(label)) is not None:
                break
        self.made.append(Choice(place, label, options, rivals))
        return result, 1 << (len(self.made) - 1)

    def new_mark(self) -> int:
        """Return a mark that stands for no choice."""
        self.made.append(None)
        return 1 << (len(self.made) - 1)

    def behind(self, marks: int) -> Iterator[Choice]:
        """The choices with these marks, the latest first."""
        return filter(None, (self.made[number] for number in bits_in(marks)))


def _chained(labels: list[Hashable], options: Options) -> Iterable[Hashable]:
    yield from labels
    yield from (label for _, label in options())


_NONE = "none"
_PLAIN = 0.3  # the most that a wiring costs which only takes the same layers in another order

Counterparts = Sequence[tuple[Matrix, View]]  # old matrices, each with its columns in the new order


class Placer:
    def __init__(self, old: Survey, new: Survey, chooser: Chooser) -> None:
        self._old, self._new, self._chooser = old, new, chooser
        self.placed = Placed(old, new)
        self.claimed: set[Matrix] = set()  # the old uses that have their counterparts
        self.parts: list[MatrixPart] = []
        self.turn = 0  # how far the old model had come at this point
        self._wired: dict[tuple[str, int], set[Matrix]] = {}  # for each new matrix, its old ones
        self._used: set[tuple[str, int]] = set()
        self._run: _SameInput | None = None

    def may_share_input(self, matrix: Matrix) -> bool:
        """Whether its counterpart may be claimed already, as after the cut of a fused matrix."""
        is_sibling = self._run is not None and is_same_input(self._run.profile, matrix.profile)
        return is_sibling or self._is_wired(matrix)

    def place_matrix(self, own: Matrix, olds: Counterparts, *, is_doubted: bool) -> None:
        """`olds` had its input; or if that `is_doubted`, they are simply the next ones."""
        weight, known = own.weight, self._new.first_use(own.weight)
        name, free = (
            (weight.key, weight.offset),
            [one for one in olds if one[0] not in self.claimed],
        )
        if not self._is_wired(own):
            later = {m.weight: m for m in (known[1] if known else ())}
            others = [m for m in later.values() if m.weight != weight and not self._is_wired(m)]
            # Experts that get other tokens in the two models are known by their numbers instead.
            stacks = in_stacks(weight.key, self._new.weights, self._old, self.turn)
            self._wire([own, *others], [] if is_doubted and any(stacks) else free)
        elif name in self._used and not is_doubted:  # a shared weight claims each use in turn
            views = {one.weight for one in self._wired.get(name, ())}
            self.claimed.update(
                {m.weight: m for m, _ in reversed(free) if m.weight in views}.values()
            )
        self._used.add(name)

    def _is_wired(self, matrix: Matrix) -> bool:
        key = matrix.weight.key
        return (key, matrix.weight.offset) in self._wired or self.placed.is_full(key)

    def _wire(self, news: Sequence[Matrix], found: Counterparts) -> None:
        olds, views, weight = [one for one, _ in found], dict(found), news[0].weight
        run = self._run_of(news[0])
        is_alone = len(news) == 1 and not run.parts

        def options() -> Iterator[tuple[float, Wiring | str]]:
            yield from wirings(olds, news, is_alone=is_alone)
            yield 2.5, _NONE

        def realised(wiring: Wiring | str) -> tuple[list[MatrixPart], list[Copy]] | None:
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

        def rivals() -> Iterator[Wiring]:
            found = wirings(olds, news, is_alone=False)
            return (wiring for cost, wiring in found if cost <= _PLAIN)

        place, is_rivalled = Place("rows", weight.key, weight.offset), len(olds) + len(news) > 2
        result, mark = self._chooser.choose(
            place, weight.shape, options, realised, rivals=rivals if is_rivalled else None
        )
        parts, copies = result or ([], [])
        self.placed.add(copies, mark | run.mark)
        run.parts += parts
        self.parts += parts
        for part in parts:
            self.claimed.add(part.old)
            self._allow_zeros(part)
            self._allow_padding(part, len(parts))
            new = part.new.weight
            self._wired.setdefault((new.key, new.offset), set()).add(part.old)
        if not parts:  # it may still be a whole tensor that the old model used in another way
            if weight.key not in self.placed.marks:
                self.place_whole(Need(weight.key, ("", 0), None), 0, 0.0)
            self.placed.marks[weight.key] |= mark
            self._wired[weight.key, weight.offset] = set()

    def _allow_padding(self, part: MatrixPart, count: int) -> None:
        """A head for a padded vocabulary has rows that no old one fills."""
        for view in (
            (part.new.weight, part.new.bias) if count == 1 and part.size < part.new.rows else ()
        ):
            is_a_table = view and len(self._new.values[view.key]) == part.new.rows == view.shape[0]
            if view and is_a_table and part.new_rows == [(0, [(part.size, 1)])]:
                self.placed.padded[view.key] = Span(0, 0, part.size)

    def _allow_zeros(self, part: MatrixPart) -> None:
        old = part.old.weight
        zeros = View(old.key + ZEROS, 0, (((part.old.rows, 1),),))
        for bias, theirs in (
            (part.new.bias, part.old.bias),
            (part.new.habits.second_bias, part.old.habits.second_bias),
        ):
            if bias and not theirs and math.prod(old.shape) == self._old.values[old.key].numel():
                copies = copies_of(part, zeros, bias, None)
                self.placed.zeros.setdefault(bias.key, []).extend(copies or ())

    def _run_of(self, matrix: Matrix) -> "_SameInput":
        if self._run is None or not is_same_input(self._run.profile, matrix.profile):
            run = self._run = _SameInput(matrix.profile)
            place = Place("rotary", matrix.weight.key, matrix.weight.offset)
            label, run.mark = self._chooser.choose(
                place, matrix.weight.shape, lambda: [(0, _NONE), *rotaries(run.parts)], lambda x: x
            )
            run.rotary = label if isinstance(label, Rotary) else None
        return self._run

    def place_whole(self, need: Need, marks: int, limit: float) -> None:
        """`marks` are those of its input, which is an old one if their gap is within `limit`."""
        if need.key in self.placed.marks:
            return
        new, numel = self._new.weights, self._new.values[need.key].numel()
        found = candidates(need, new, self._old, self.turn, self.placed.taken, limit)
        taken = self.placed.taken
        same = [pick for pick, one in found.items() if one.turn and one.parts[0][0] not in taken]
        chosen, mark = self._chooser.choose(
            Place("whole", need.key),
            (numel,),
            lambda: ((one.cost, pick) for pick, one in found.items()),
            found.get,
            rivals=same.copy if len(same) > 1 else None,
        )
        self.placed.marks[need.key] = mark
        if chosen is None or not chosen.parts:
            self.placed.own.update({need.key} & new.buffers)
            return
        first = chosen.parts[0][0]
        changes = self.placed.amended.get(need.key, ())
        factor = math.prod(one.by for one in changes if isinstance(one, Times))
        if offset := self._old.offset(first) * factor - self._new.offset(need.key):
            self.placed.amend(need.key, Plus(offset))
        if chosen.rows:
            self.turn = chosen.turn or self.turn
            self._place_rows(need.key, first, chosen.rows, mark)
            return
        orders = dict(enumerate(chosen.orders))
        order, more = self._chooser.choose(
            Place("axes", need.key), (numel,), lambda: ((0.2 * n, n) for n in orders), orders.get
        )
        self.turn, size = chosen.turn or self.turn, numel // len(chosen.parts)
        rotary = self._run and self._run.rotary_of_norm(size, marks, self.placed.marks)
        for number, (key, start) in enumerate(chosen.parts):
            view = View(key, start, (order or (),))
            own = View(need.key, number * size, (((size, 1),),))
            for old_rows, new_rows in rotary.pieces(size) if rotary else [((), ())]:
                source, target = selected(view, old_rows), selected(own, new_rows)
                copy = source and target and copy_between(source, target)
                if copy and key.endswith(ZEROS):
                    self.placed.zeros[need.key] = [copy]
                elif copy:
                    self.placed.add([copy], mark | more)

    def _place_rows(self, key: str, source: str, rows: OtherRows, mark: int) -> None:
        """One table is the first or the last rows of the other."""
        ours, theirs = self._new.values[key], self._old.values[source]
        width, size = ours.numel() // ours.shape[rows.dim], min(ours.numel(), theirs.numel())
        old, new = ((one.numel() - size) * rows.is_last for one in (theirs, ours))
        self.placed.add([Copy(source, old, key, new, (size,), (1,), (1,))], mark)
        self.placed.other_rows[key] = RowCounts(theirs.numel() // width, ours.shape[rows.dim])
        if size < ours.numel():
            self.placed.padded[key] = Span(rows.dim, new // width, size // width)
        else:
            self.placed.cut_off.append(Addend(source, 0 if old else size, theirs.numel() - size))


class _SameInput:
    """The matrices that follow each other on one input, as q, k and v do."""

    def __init__(self, profile: Any) -> None:
        self.profile = profile
        self.parts: list[MatrixPart] = []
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
