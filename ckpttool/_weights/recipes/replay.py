"""The step that applies a recipe, and the limits on what that may make."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from ckpttool._base import limits
from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import phrase
from ckpttool._base.notes import Note
from ckpttool._base.text import byte_size, clipped, counted, listed, shape_text
from ckpttool._conventions.names import FOLDABLE, SCHEMES
from ckpttool._weights.dequantizing.step import Dequantize
from ckpttool._weights.doubts import unproven
from ckpttool._weights.lora.merging import MergeAdapters, MergeOwn
from ckpttool._weights.recipes.fields import Fields, shown
from ckpttool._weights.recipes.names import FEW, KeyIndex, Rule, for_names, glob_outline, outline
from ckpttool._weights.rules import Recipe
from ckpttool._weights.state_dict import StateDict, moved_metadata
from ckpttool._weights.steps.base import Applied, Binder, Bound, Edit, RecipeStep, Step, Unsuited
from ckpttool._weights.steps.complete import CarryCounters, FillTies
from ckpttool._weights.steps.folding import ApplyScales, FoldAll
from ckpttool._weights.steps.keys import Exclude, Move
from ckpttool._weights.steps.norms import FoldNorms
from ckpttool._weights.steps.rebuild import Rebuild
from ckpttool._weights.transforms.arithmetic import Chained, Padding, Plus, Reordering, Times, Total
from ckpttool._weights.transforms.folds import WeightNorm
from ckpttool._weights.transforms.joins import Concat, Split, Stack, Unstack, Zeros
from ckpttool._weights.transforms.norms import NeutralNorm, PassThrough
from ckpttool._weights.transforms.rearrange import Rearrange
from ckpttool._weights.transforms.resizing import Resample, Resize


def _read_expect(fields: Fields) -> Binder:
    """Read `expect`, which only checks shapes, and so has no step of its own."""
    rules, shape = [Rule(name) for name in fields.texts("expect")], fields.shape("shape")

    def bind(state: StateDict) -> Bound:
        keys = for_names(len(rules), state.entries)
        found = {rule.source: [key for key, _ in rule.matches(keys)] for rule in rules}
        for key in (key for own in found.values() for key in own):
            if (own := getattr(state.entries[key], "shape", None)) != shape:
                has = "no shape" if own is None else f"the shape {shape_text(own)}"
                raise CheckpointError(
                    f"{clipped(key, 120)} has {has}, but the recipe is for {shape_text(shape)}",
                    code="bad-recipe",
                    hint=phrase(
                        "at another size the same steps can give weights that fit and are wrong; "
                        "`{port}` makes a recipe for models of this size"
                    ),
                )
        return Bound(Move({}), [name for name, own in found.items() if not own])

    return bind


def _read_fold(fields: Fields) -> Binder:
    readers = {"quantized": Dequantize.read, "batchnorm": FoldNorms.read}
    return readers.get(fields.choice("kind", (*FoldAll.KINDS, *readers)), FoldAll.read)(fields)


_TRANSFORMS = (
    Concat, Split, Stack, Unstack, Rearrange, WeightNorm, Zeros, Resize, Resample,
    Times, Plus, Total, Chained, Padding, Reordering, PassThrough, NeutralNorm,
)  # fmt: skip
# What reads each kind of step. It checks the fields, as far as that needs no weights.
VERBS: dict[str, Callable[[Fields], Binder]] = {
    "expect": _read_expect,
    "rename": Move.read,
    "exclude": Exclude.read,
    **{kind.verb: partial(Rebuild.read, kind) for kind in _TRANSFORMS},
    "fold": _read_fold,
    "lora": MergeAdapters.read,
    "tie": FillTies.read,
    "restore": CarryCounters.read,
}
# The steps that read no other keys than those that their first field names.
_BY_NAME = ("expect", "rename", "tie", *(kind.verb for kind in _TRANSFORMS))
_LITTLE_WORK = 50_000  # steps times keys
_PART_ENDS = {key.partition("{}")[2] for scheme in SCHEMES for key in scheme.keys}

_Place = tuple[int, ...]  # in the order of the keys; a tensor's parts lie within its own place


class Working:
    """The weights while a recipe is replayed. Each step gets only the keys that it could name.

    A step copies the state dict that it is given, so with all keys the cost would be steps x keys.
    """

    def __init__(self, state: StateDict, steps: int) -> None:
        """Index the keys if there is enough work for that to pay. If not, steps get all keys."""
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
        """Return the part of the weights that a recipe's step could name, and the keys `also`."""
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
        """Return the keys that a step made, but that already exist outside its part."""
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
        """Return each new key with its place in the order, and the name that `_metadata` knows."""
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
    """Return the names that a field looks up: one, a list, or the left sides of a list of pairs."""
    items = [field] if isinstance(field, str) else field
    return [item if isinstance(item, str) else item[0] for item in items]


def _beside(first: str, source: str, made: str) -> str:
    """If `new.weight_g` was `old.weight_g` at the start, `new.weight` counts as `old.weight`."""
    own, other = source.split("."), made.split(".")
    shared = sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, own, other)))
    return ".".join(first.split(".")[: shared - len(own) or None] + other[shared:])


_HINT = "docs/recipes.md lists the steps and their fields"


def checked(recipe: Recipe) -> list[Binder]:
    """Read each step of a recipe, and refuse a malformed one. This needs no weights."""
    if len(recipe.steps) > limits.RECIPE_STEPS:
        raise limits.exceeded(recipe.name, f"it has more than {limits.RECIPE_STEPS:,} steps")
    binders = []
    for number, data in enumerate(recipe.steps):
        with _naming(recipe, number):
            fields = Fields(data, list(VERBS))
            binders.append(VERBS[fields.verb](fields))
            fields.refuse_the_rest()
    return binders


@dataclass(frozen=True, eq=False)
class Replay(Step):
    """Apply a recipe's steps in order.

    A file may hold other sets of weights that it was not meant for. So a step that matches nothing
    only stops the replay, and `matched` then lacks the recipe's name; `refuse` raises the error.
    """

    name = "recipe"
    precedes_rules = True

    recipe: Recipe

    def apply(self, state: StateDict) -> Applied:
        try:
            return self._apply(state)
        except _Unmatched:
            return Applied(state)

    def refuse(self, state: StateDict) -> None:
        try:
            self._apply(state)
        except _Unmatched as error:
            raise error.args[0] from None

    def _apply(self, state: StateDict) -> Applied:
        recipe, growth = self.recipe, _Growth(state)
        working = Working(state, len(recipe.steps))
        edits: list[Edit] = []
        notes: list[Note] = []
        spared: list[str] = []
        for number, bind in enumerate(checked(recipe)):
            data, taken = recipe.steps[number], list[str]()
            with _naming(recipe, number):
                while True:
                    step, unmatched = bind(part := working.part_for(data, taken))
                    if unmatched and not data.get("optional"):
                        whole = working.whole()
                        raise _Unmatched(_matches_nothing(recipe, number, unmatched[0], whole))
                    if not (more := working.overlooked(part, done := step.apply(part))):
                        break
                    taken += more
                working.update(part, done)
                growth.check(part, done, len(working))
            edits += done.edits
            spared += done.spared
            has_decoded = isinstance(step, ApplyScales | Dequantize) and done.edits
            if has_decoded or isinstance(step, Exclude | MergeAdapters | MergeOwn):
                notes += done.notes
        message = f"applied {counted(len(recipe.steps), 'step')} of {recipe.name}"
        notes.insert(0, Note("recipe", message))
        if recipe.is_unproven:
            notes.append(unproven(f"{recipe.name} says that its mapping", state))
        return Applied(working.whole(), edits, notes, frozenset([Replay]), spared)

    def saved(self) -> dict[str, Any]:
        return {"steps": self.recipe.steps}

    def in_recipe(self, state: StateDict) -> list[RecipeStep]:
        return [dict(data) for data in self.recipe.steps]


class _Unmatched(Exception):
    """Holds the error for a step that matched nothing."""


def _title(recipe: Recipe, number: int) -> str:
    data = recipe.steps[number]
    verbs = [name for name in data if name in VERBS] if isinstance(data, Mapping) else []
    what = f" ({verbs[0]} = {shown(data[verbs[0]])})" if verbs else ""
    return f"step {number + 1} of {recipe.name}{what}"


@contextmanager
def _naming(recipe: Recipe, number: int) -> Iterator[None]:
    try:
        yield
    except Unsuited as error:
        message = f"{_title(recipe, number)}: {clipped(str(error), 400)}"
        raise CheckpointError(message, code="bad-recipe", hint=_HINT) from None
    except CheckpointError as error:
        cause, hint = error.phrases
        if error.code == "collision":
            hint = "rename or exclude one in an earlier step; a list of pairs renames all at once"
        located = phrase("{}: {}", _title(recipe, number), cause)
        raise CheckpointError(located, code=error.code, hint=hint) from None


def _matches_nothing(recipe: Recipe, number: int, name: str, state: StateDict) -> CheckpointError:
    import difflib

    keys = state.entries
    near = difflib.get_close_matches(name[:200], [k[:200] for k in islice(keys, 2000)], 2, 0.3)
    examples = listed(near or list(islice(keys, 2))) or "(there are none)"
    is_glob = not {"exclude", "fold"}.isdisjoint(recipe.steps[number])
    start = "this step takes globs, such as 'head.*'; " * is_glob
    return CheckpointError(
        f"{_title(recipe, number)}: {clipped(name, 120)} matches no key",
        code="bad-recipe",
        hint=f"{start}by then the keys are unwrapped, and like {examples}; "
        "optional = true is for a step that not every file needs",
    )


class _Cost(NamedTuple):
    depth: int = 0  # transforms, one on another
    reads: int = 1  # stored tensors behind it, each as often as it is used


class _Growth:
    """Keeps a short recipe from making a flood of bytes, keys or work out of small weights."""

    def __init__(self, state: StateDict) -> None:
        self._nbytes = _nbytes(state, list(state.entries))
        adapters = state.origin.adapters.values() if state.origin else ()
        added = sum(file.nbytes for adapter in adapters for file in adapter.files)
        self._most = 4 * (self._nbytes + added) + limits.EXPANSION_BYTES
        self._costs: dict[str, _Cost] = {}

    def check(self, before: StateDict, done: Applied, keys: int) -> None:
        limits.check_tensor_count("its result", keys)
        costs = {}
        for sources, destinations, step in done.edits:
            self._nbytes += _nbytes(done.state, destinations) - _nbytes(before, sources)
            own = [self._costs.get(key, _Cost()) for key in sources] or [_Cost()]
            depth = max(cost.depth for cost in own) + isinstance(step, Rebuild)
            cost = _Cost(depth, sum(cost.reads for cost in own))
            if cost.depth > limits.RECIPE_DEPTH or cost.reads > limits.RECIPE_READS:
                raise limits.exceeded("its result", "a tensor has been through too many steps")
            if max(map(len, destinations), default=0) > max(
                [limits.RECIPE_NAME, *map(len, sources)]
            ):
                raise limits.exceeded("its result", "a key has grown too long")
            costs.update(dict.fromkeys(destinations, cost))
        self._costs.update(costs)
        if self._nbytes > self._most:
            raise limits.exceeded("its result", f"it is larger than {byte_size(self._most)}")


def _nbytes(state: StateDict, keys: Sequence[str]) -> int:
    return sum(getattr(state.entries.get(key), "nbytes", 0) for key in keys)
