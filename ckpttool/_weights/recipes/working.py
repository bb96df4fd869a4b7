"""The weights while a recipe is replayed. Each step gets only the keys that it could name.

A step copies the state dict that it is given, so with all the keys the cost would be steps x keys.
"""

import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ckpttool._conventions.reparametrizations import FOLDABLE, SCHEMES
from ckpttool._weights.moves import moved_metadata
from ckpttool._weights.recipes.index import FEW, KeyIndex, glob_outline
from ckpttool._weights.recipes.names import outline
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Applied, Edit
from ckpttool._weights.steps.complete import CarryCounters
from ckpttool._weights.steps.rebuild import Rebuild
from ckpttool._weights.steps.rename import Move

# The steps that read no other keys than those that their first field names.
_BY_NAME = (
    "expect", "rename", "concat", "split", "stack", "unstack", "rearrange", "weight_norm", "tie",
    "zeros", "resize", "resample",
)  # fmt: skip
_LITTLE_WORK = 50_000  # steps times keys
_PART_ENDS = {key.partition("{}")[2] for scheme in SCHEMES for key in scheme.keys}

_Place = tuple[int, ...]  # in the order of the keys; a tensor's parts lie within its own place


class Working:
    """Hands out parts of a state dict, and takes back what a step made of each."""

    def __init__(self, state: StateDict, steps: int) -> None:
        """Unless the keys are filed, which pays only for much work, each part is the whole."""
        self._is_filed = steps > FEW and steps * len(state.entries) > _LITTLE_WORK
        self._begin(state)

    def _begin(self, state: StateDict) -> None:
        self._start = self._whole = state
        self._is_changed = False
        self._entries, self._strays = dict(state.entries), dict(state.strays)
        self._counters = state.counters
        keys = state.entries if self._is_filed else ()
        self._index = KeyIndex(keys)
        self._places: dict[str, _Place] = {key: (number,) for number, key in enumerate(keys)}
        self._later = itertools.count(len(keys) + 1)
        self._firsts = {key: key for key in keys}  # as `_metadata` still knows each key

    def __len__(self) -> int:
        return len(self._entries)

    def whole(self) -> StateDict:
        if self._is_changed:
            entries = self._in_order(self._entries)
            moves = {self._firsts[key]: key for key in entries}
            self._is_changed = False
            self._whole = self._start.but(
                entries=entries,
                metadata=moved_metadata(self._start.metadata, moves),
                strays=dict(self._strays),
                counters=self._counters,
            )
        return self._whole

    def part_for(self, data: Mapping[str, Any], also: Iterable[str]) -> StateDict:
        """What a step needs, with the keys `also`."""
        if not self._is_filed or (keys := self._keys_for(data)) is None:
            return self.whole()
        stray = data.get("restore", "")
        return self._start.but(
            entries=self._in_order({*keys, *also}),
            metadata=None,
            strays={stray: self._strays[stray]} if stray in self._strays else {},
            counters=self._counters,
        )

    def overlooked(self, part: StateDict, done: Applied) -> list[str]:
        """The keys that a step made without knowing that they exist."""
        return [k for k in done.state.entries if k in self._entries and k not in part.entries]

    def update(self, part: StateDict, done: Applied) -> None:
        if done.state is part:
            return
        if part is self._whole:
            self._begin(done.state)
            return
        self._is_changed, self._counters = True, done.state.counters
        for key in part.strays.keys() - done.state.strays.keys():
            del self._strays[key]
        made = [one for edit in done.edits for one in self._made_by(edit)]
        for key in part.entries.keys() - done.state.entries.keys():
            del self._entries[key]
            self._index.remove(key)
        for key, place, first in made:
            if key not in self._entries:
                self._index.add(key)
            self._entries[key] = done.state.entries[key]
            self._places[key], self._firsts[key] = place, first

    def _made_by(self, edit: Edit) -> list[tuple[str, _Place, str]]:
        """Each new key with its place, and what it would have been called at the start."""
        sources, keys, step = edit
        if not isinstance(step, Move | Rebuild):
            sign = -1 if isinstance(step, CarryCounters) else 1
            new = (key for key in keys if key not in self._entries)
            return [(key, (sign * next(self._later),), key) for key in new]
        place, first = self._places[sources[0]], self._firsts[sources[0]]
        if isinstance(step, Move):
            return [(keys[0], place, first)]
        return [(key, (*place, next(self._later)), _beside(first, sources[0], key)) for key in keys]

    def _in_order(self, keys: Iterable[str]) -> dict[str, Any]:
        return {key: self._entries[key] for key in sorted(keys, key=self._places.__getitem__)}

    def _keys_for(self, data: Mapping[str, Any]) -> Collection[str] | None:
        if "restore" in data:
            return [key for key in [data.get("to", data["restore"])] if key in self._entries]
        if "exclude" in data:
            return self._near(map(glob_outline, _names(data["exclude"])))
        if "fold" in data and data["kind"] in FOLDABLE:  # a glob may name just one of the parts
            keys = self._near(map(glob_outline, _names(data["fold"])))
            return self._near(k.removesuffix(e) for k in keys for e in _PART_ENDS if k.endswith(e))
        verb = next((name for name in data if name in _BY_NAME), None)
        return self._near(map(outline, _names(data[verb]))) if verb else None

    def _near(self, outlines: Iterable[str]) -> set[str]:
        return {key for one in set(outlines) for key in self._index.near(one)}


def _names(field: Any) -> list[str]:
    """Those of a name, of a list of them, or of the left sides of a list of pairs."""
    items = [field] if isinstance(field, str) else field
    return [item if isinstance(item, str) else item[0] for item in items]


def _beside(first: str, source: str, made: str) -> str:
    """If `new.weight_g` was `old.weight_g` at the start, `new.weight` counts as `old.weight`."""
    own, other = source.split("."), made.split(".")
    shared = sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, own, other)))
    return ".".join(first.split(".")[: shared - len(own) or None] + other[shared:])
