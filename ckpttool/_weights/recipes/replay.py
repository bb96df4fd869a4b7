"""The step that applies a recipe, and the limits on what that may make."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from ckpttool._base import limits
from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import phrase
from ckpttool._base.notes import Note
from ckpttool._base.text import byte_size, clipped, counted, listed
from ckpttool._weights.doubts import unproven
from ckpttool._weights.lora.merging import MergeAdapters, MergeOwn
from ckpttool._weights.recipes.fields import shown
from ckpttool._weights.recipes.verbs import VERBS, Binder, binder_for
from ckpttool._weights.recipes.working import Working
from ckpttool._weights.rules import Recipe
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Applied, Edit, Step
from ckpttool._weights.steps.exclude import Exclude
from ckpttool._weights.steps.rebuild import Rebuild
from ckpttool._weights.steps.scales import ApplyScales
from ckpttool._weights.transforms.base import Unsuited

_HINT = "docs/recipes.md lists the steps and their fields"


def checked(recipe: Recipe) -> list[Binder]:
    """Refuse a recipe with a malformed step, whatever the weights."""
    if len(recipe.steps) > limits.RECIPE_STEPS:
        raise limits.exceeded(recipe.name, f"it has more than {limits.RECIPE_STEPS:,} steps")
    binders = []
    for number, data in enumerate(recipe.steps):
        with _naming(recipe, number):
            binders.append(binder_for(data))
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
            notes += (
                done.notes
                if isinstance(step, Exclude | ApplyScales | MergeAdapters | MergeOwn)
                else ()
            )
        message = f"applied {counted(len(recipe.steps), 'step')} of {recipe.name}"
        notes.insert(0, Note("recipe", message))
        if recipe.is_unproven:
            notes.append(unproven(f"{recipe.name} says that its mapping"))
        return Applied(working.whole(), edits, notes, frozenset([Replay]), spared)

    def saved(self) -> dict[str, Any]:
        return {"steps": self.recipe.steps}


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
