"""From a file's layers to causes: the steps that are sure, the guesses, and what nothing mends."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from ckpttool._base.hints import Words, phrase
from ckpttool._base.keys import folded, join, leaf, parent
from ckpttool._base.text import counted, listed
from ckpttool._conventions import norms
from ckpttool._diff.changes import SETTLE_ELSEWHERE, Cause
from ckpttool._fit.foreign.eps import PlacedNorm, differ
from ckpttool._fit.foreign.layered import layouts
from ckpttool._fit.foreign.layered.by_values import seated_by_values, with_other_values
from ckpttool._fit.foreign.layered.flattening import Flattened, Remains, flattened
from ckpttool._fit.foreign.layered.layouts import Conversion, ForeignLayer, Tensors
from ckpttool._fit.foreign.layered.readings import other_readings
from ckpttool._fit.foreign.layered.seating import Seated, seated
from ckpttool._fit.foreign.layered.seats import Seat, seats_of
from ckpttool._fit.target import Target
from ckpttool._tensor.lazy import LazyTensor, without_ones
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Step
from ckpttool._weights.steps.keys import Move, Rename
from ckpttool._weights.steps.rebuild import rebuilds
from ckpttool._weights.transforms.base import Task, Transform
from ckpttool._weights.transforms.joins import Concat

_CODE = "other-framework"
_PROVEN = "proven"  # in place of a doubt
_MUST_AGREE = ("norm", "num_groups", "num_heads", "nonlinearity")  # which no shape shows


class Translation:
    """The layers of a framework's file against a target.

    A layer is known by its tensors, whatever their keys are by now. Those that a recipe has dealt
    with, or that fit as they are, are left alone.
    """

    def __init__(
        self,
        framework: str,
        layers: Sequence[ForeignLayer],
        stored: Tensors,
        state: StateDict,
        target: Target,
        remains: Remains,
    ) -> None:
        self._layers, self._remains = layers, remains
        self._framework, self._stored, self._target = framework, stored, target
        self._present = set(state.entries)
        views = {v.view: key for key, v in state.entries.items() if isinstance(v, LazyTensor)}
        self._now = {key: views[one.view] for key, one in stored.items() if one.view in views}
        self._pending = [layer for layer in layers if self._is_pending(layer)]
        self._seats = seats_of(target) if self._pending else []
        self._filled = self._present - set(self._keys(self._pending))
        self._free = [s for s in self._seats if not self._filled >= set(s.layer.keys.values())]
        self._proven: dict[ForeignLayer, Seated] = {}
        if target.has_values and self._pending:
            self._proven = seated_by_values(self._pending, self._free, target)
            taken = {one.seat for one in self._proven.values()}
            self._free = [seat for seat in self._free if seat not in taken]
            # Where only some values agree, the diff's own search finds more than names would.
            self._pending = with_other_values(self._pending, target)
        self._seated = seated(self._pending, self._free, self._seats, target)
        # What is already converted still tells of the others' order and neighbours.
        self._all = self._seated
        if self._seated and len(self._pending) < len(layers):
            self._all = seated(layers, self._seats, self._seats, target)
        self._seated = self._seated | self._proven

    def _is_pending(self, layer: ForeignLayer) -> bool:
        if not all(key in self._now for key in layer.keys):
            return False
        if any(self._now[key] not in self._target.weights.entries for key in layer.keys):
            return True
        work = (task for one in layer.conversions[:1] for task, _ in one.work)
        changed = (key for task in work for key in task.sources if key in layer.keys)
        return any(  # renamed, and still in its framework's layout
            leaf(self._now[key]) != leaf(key) and without_ones(self._stored[key].shape)[1:]
            for key in changed
        )

    def _keys(self, layers: Iterable[ForeignLayer]) -> list[str]:
        return [self._now[key] for layer in layers for key in layer.keys]

    def _names(self, layers: Iterable[ForeignLayer]) -> str:
        keys = ((layer, self._now[layer.keys[0]]) for layer in layers)
        paths = (parent(key).removesuffix(".vars") or key for _, key in keys)
        return listed(folded(dict.fromkeys(paths)), 3)

    def norms(self) -> Iterator[PlacedNorm]:
        """Each norm with its module: where the remedies would put it, or where it is by now."""
        for layer in (layer for layer in self._layers if "eps" in layer.settings):
            keys = [self._now[key] for key in layer.keys if key in self._now]
            one = self._seated.get(layer)
            for key in (_keys_of(one.seat) if one else keys)[:1]:
                is_adaptable = bool(one and _takes_up_eps(layer, one.seat))
                yield PlacedNorm(
                    parent(key), layer.settings["eps"], layer.has_stated_eps, is_adaptable
                )

    def causes(self) -> list[Cause]:
        """One cause for all that is sure, one for each doubt, and one for each obstacle."""
        places = {layer: one.seat for layer, one in (self._all | self._seated).items()}
        reshaped = flattened(places, self._seats, self._target, self._remains) if places else {}
        obstacles = {layer: self._obstacle(layer) for layer in self._pending}
        doubts = {
            layer: self._doubt(layer, reshaped) for layer, why in obstacles.items() if not why
        }
        doubts |= dict.fromkeys(self._proven, _PROVEN)
        batches: dict[str, list[ForeignLayer]] = {_PROVEN: [], "": []}
        for layers in self._sharing_keys(doubts):
            own = [doubts[layer] for layer in layers]
            doubt = max(own, key=lambda one: (one != _PROVEN, bool(one)))
            batches.setdefault(doubt, []).extend(layers)
        causes, done, taken = [], set[ForeignLayer](), set(self._present)
        for doubt, layers in batches.items():
            taken -= set(self._keys(layers))
            if not layers or not taken.isdisjoint(self._destinations(layers)):
                taken.update(self._keys(layers))
                continue
            taken.update(self._destinations(layers))
            done.update(layers)
            causes.append(self._cause(layers, doubt, reshaped))
        left: dict[str, list[ForeignLayer]] = {}
        for layer in (layer for layer in self._pending if layer not in done):
            why = obstacles[layer] or "its place in the model depends on layers that have none"
            left.setdefault(why, []).append(layer)
        empty = [key for seat in self._free for key in _keys_of(seat) if key not in taken]
        for why, layers in left.items():
            causes.append(self._refusal(layers, why, empty))
            empty = []
        return causes

    def _obstacle(self, layer: ForeignLayer) -> str:
        name = self._target.name
        if layer.obstacle or not layer.conversions:
            return layer.obstacle or "no kind of layer whose layout in torch is known"
        if not (one := self._seated.get(layer)):
            return f"{name} has not as many layers of this kind and these shapes"
        if lone := one.conversion.keys.keys() - one.seat.shapes.keys():
            return f"{one.seat.layer.path} in {name} has no {listed(sorted(lone))}"
        for setting in _MUST_AGREE:
            ours, theirs = layer.settings.get(setting), one.seat.settings.get(setting)
            if ours and theirs and ours != theirs:
                return f"{setting} is {ours}, but {theirs} in {name}"
        return ""

    def _doubt(self, layer: ForeignLayer, reshaped: Collection[Seat]) -> str:
        one, name = self._seated[layer], self._target.name
        earlier = self._all.get(layer, one)
        if one.is_guess or earlier.is_guess:
            rivals = one.rivals or earlier.rivals or [layer]
            seats = ((self._seated.get(x) or self._all[x]).seat.layer.path for x in rivals)
            return f"nothing shows which is which of {listed(folded(seats), 3)}"
        if one.others:
            kinds = {way.kind for way in (one.conversion, *one.others)}
            if kinds == {layouts.TRANSPOSED}:
                return "no file shows whether transpose_kernel was set"
            return f"nothing shows which kind of layer it is: {' or '.join(sorted(kinds))}"
        if one.seat in reshaped:
            return (
                f"beside a flatten or a reshape, where {self._framework} puts the channels last, "
                f"and nothing shows where {name} does"
            )
        sizes = without_ones(one.seat.weight or one.seat.shapes.get(""))
        is_own_code = not one.seat.is_plain or one.seat.kind == layouts.PARAMETER
        if len(set(sizes)) < len(sizes) and (is_own_code or layer.doubt):
            return layer.doubt or f"no shape shows in which order {name} has its axes"
        return ""

    def _sharing_keys(self, layers: Collection[ForeignLayer]) -> Iterator[list[ForeignLayer]]:
        """The layers that fill one tensor together, if all are there; and each other one alone."""
        by_seat = {self._seated[layer].seat: layer for layer in layers}
        groups: dict[str, list[Seat]] = {}
        for seat in self._seats:
            shared = (key for key in seat.layer.keys.values() if leaf(key).startswith("in_proj_"))
            groups.setdefault(next(shared, seat.layer.path), []).append(seat)
        for seats in groups.values():
            if all(seat in by_seat for seat in seats):
                yield [by_seat[seat] for seat in sorted(seats, key=lambda seat: seat.third)]

    def _destinations(self, layers: Iterable[ForeignLayer]) -> list[str]:
        return [key for layer in layers for key in _keys_of(self._seated[layer].seat)]

    def _cause(
        self, layers: list[ForeignLayer], doubt: str, reshaped: Mapping[Seat, list[Flattened]]
    ) -> Cause:
        known = self._target.weights.entries.keys() - self._filled
        keys = [*self._keys(layers), *(key for key in self._destinations(layers) if key in known)]
        message = (
            f"{counted(len(layers), 'layer')} named and laid out as in {self._framework}, such as "
            f"{self._names(layers[:1])} for {self._seated[layers[0]].seat.layer.path}"
        )
        cause = Cause(
            code=_CODE,
            message=message,
            keys=list(dict.fromkeys(keys)),
            remedy=self._steps(layers),
        )
        if doubt in ("", _PROVEN):
            return dataclasses.replace(cause, certainty="proven" if doubt else "likely")
        return dataclasses.replace(
            cause,
            message=f"{self._names(layers)}: {doubt}",
            certainty="guess",
            alternatives=other_readings({x: self._seated[x] for x in layers}, reshaped),
            hint=SETTLE_ELSEWHERE,
        )

    def _refusal(self, layers: list[ForeignLayer], why: str, empty: list[str]) -> Cause:
        hint: Words = phrase(
            "build the model as the file's was, or map these with a {recipe}; "
            "{exclude} leaves out what the model does not need"
        )
        if weights := [key for key in empty if leaf(key) != norms.COUNTER]:
            why += f"; nothing fills {listed(folded(weights), 3)}"
        known = self._target.weights.entries
        keys = [*self._keys(layers), *(key for key in empty if key in known)]
        return Cause(code=_CODE, message=f"{self._names(layers)}: {why}", keys=keys, hint=hint)

    def _steps(self, layers: Sequence[ForeignLayer]) -> list[Step]:
        """Transform the tensors under the keys that they have, and then rename all at once."""
        work: list[tuple[Task, Transform]] = []
        parts: dict[str, list[str]] = {}
        for layer in layers:
            seat = self._seated[layer].seat
            conversion = _completed(layer, self._seated[layer].conversion, seat)
            work += conversion.work
            for name, key in seat.layer.keys.items():
                parts.setdefault(key, []).extend(
                    [conversion.keys[name]] if name in conversion.keys else []
                )
        moves = {keys[0]: new for new, keys in parts.items() if len(keys) == 1}
        for new, keys in parts.items():
            if keys[1:]:
                work.append((Task(tuple(keys), (f"{keys[0]}_all",)), Concat()))
                moves[f"{keys[0]}_all"] = new
        rounds: dict[int, list[tuple[Task, Transform]]] = {}
        depths: dict[str, int] = {}
        for task, transform in work:
            depth = max(depths.get(key, 0) for key in task.sources)
            depths.update(dict.fromkeys(task.destinations, depth + 1))
            spelt = (tuple(self._now.get(key, key) for key in keys) for keys in task)
            rounds.setdefault(depth, []).append((Task(*spelt), transform))
        steps = [step for depth in sorted(rounds) for step in rebuilds(rounds[depth])]
        moves = {self._now.get(old, old): new for old, new in moves.items()}
        return [*steps, Move({o: n for o, n in moves.items() if o != n}, Rename.reasons)]


def _keys_of(seat: Seat) -> list[str]:
    keys = seat.layer.keys
    counter = [join(parent(keys[norms.MEAN]), norms.COUNTER)] if norms.MEAN in keys else []
    return [*keys.values(), *counter]


def _completed(layer: ForeignLayer, conversion: Conversion, seat: Seat) -> Conversion:
    """With all that the seat has and the layer lacks, and with the seat's eps."""
    conversion = conversion.filled_for(seat.shapes)
    ours, theirs = layer.settings.get("eps"), seat.settings.get("eps")
    if ours and theirs and differ(ours, theirs) and _takes_up_eps(layer, seat):
        conversion.shift_eps(ours, theirs)
    return conversion


def _takes_up_eps(layer: ForeignLayer, seat: Seat) -> bool:
    """Whether a variance can make up for another eps, as only their sum counts."""
    return layer.has_stated_eps and norms.VARIANCE in seat.shapes
