"""The first steps of a port's recipe, which say what files it serves."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool._base.errors import CheckpointError
from ckpttool._base.keys import join, parent, pattern
from ckpttool._port.recipe.as_saved import Saved, as_saved
from ckpttool._port.recipe.steps import is_covered, steps_for
from ckpttool._port.recipe.unreached import Copies, Shapes, shapes_of
from ckpttool._port.search.regions import Copy
from ckpttool._port.search.stand_ins import Weights
from ckpttool._tensor.lazy import Shape
from ckpttool._weights.recipes.index import for_names
from ckpttool._weights.recipes.names import Rule
from ckpttool._weights.recipes.patterns import as_is, families
from ckpttool._weights.recipes.replay import Replay
from ckpttool._weights.recipes.wording import Data, worded
from ckpttool._weights.rules import Recipe
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.rename import Move
from ckpttool._weights.transforms.base import Unsuited


class Opening(NamedTuple):
    """How a recipe deals with what `save_pretrained` writes for the old model."""

    steps: Sequence[Data] = ()  # which give it the model's own layout, and leave that one alone
    telltales: Sequence[str] = ()  # or else, keys that it lacks or has in another shape
    is_misread: bool = False  # there are neither, so it would be taken for the model's own


def opening(old: Weights) -> Opening:
    try:
        saved = as_saved(old)
    except Unsuited:
        return Opening(is_misread=True)
    if saved is None:
        return Opening()
    for spare in ("", "ported"):
        try:
            return Opening(_steps_back(saved, old.state, spare))
        except (Unsuited, CheckpointError):
            continue
    theirs = shapes_of(saved.state)
    telltales = [key for key, shape in shapes_of(old.state).items() if theirs.get(key) != shape]
    return Opening(telltales=telltales, is_misread=not telltales)


def _steps_back(saved: Saved, own: StateDict, spare: str) -> list[Data]:
    """Tensors are made under the prefix `spare`, where no step can find the model's own."""
    shapes = shapes_of(own)
    made: Copies = {}
    for copy in saved.copies:
        made.setdefault(copy.target, []).append(copy._replace(target=join(spare, copy.target)))
    if not all(is_covered(shapes[key], copies) for key, copies in made.items()):
        raise Unsuited("values are left out as they are saved")
    flat = [copy for copies in made.values() for copy in copies]
    new = {join(spare, key): shapes[key] for key in made}
    steps = steps_for(flat, shapes_of(saved.state), new, saved.kept)
    moves = {**saved.kept, **{join(spare, key): key for key in made}}
    data, state = list[Data](), saved.state
    for step in (*steps, Move(moves)):
        if (after := step.apply(state).state) is not state:
            both = StateDict(entries={**own.entries, **state.entries})
            data += ({**one, "optional": True} for one in worded(step, both))
        state = after
    replay = Replay(Recipe("the recipe", data))
    if replay.apply(own).edits or shapes_of(replay.apply(saved.state).state) != shapes:
        raise Unsuited("the two layouts have keys in common")
    return data


def expectations(
    copies: Sequence[Copy], old: Shapes, new: Shapes, telltales: Collection[str]
) -> list[Data]:
    """State the shape of each weight that is cut, joined or shuffled, and a sample of the others.

    The sample is of inner layers, since a fine-tune may have other classes, tokens or channels.
    """
    own = [copy for copy in copies if copy.source in old]
    sized = {c.source: None for c in own if not _is_whole(c, old[c.source], new[c.target])}
    layers = {parent(key) for key in sized if len(old[key]) > 1}
    keys = [key for key in sized if len(old[key]) > 1 or parent(key) not in layers]
    used = {copy.source for copy in own}
    keys += [key for key in telltales if key in used and key not in keys][:1]
    matrices = {key: shape for key, shape in old.items() if key in used and len(shape) > 1}
    keys += _sample(matrices, {old[key] for key in keys})
    by_shape: dict[Shape, list[str]] = {}
    for key in keys or [*matrices, *(copy.source for copy in own)][:1]:
        by_shape.setdefault(old[key], []).append(key)
    return [_expect(keys, shape, old) for shape, keys in by_shape.items()]


def _is_whole(copy: Copy, old: Shape, new: Shape) -> bool:
    """Whether it is all of a weight, at most transposed, which holds at any size."""
    is_plain = len(copy.sizes) <= 1 or sorted(copy.sizes) == sorted(old)
    return is_plain and copy.numel == math.prod(old) == math.prod(new)


def _sample(matrices: Mapping[str, Shape], stated: set[Shape]) -> Iterator[str]:
    """A key for each further shape of the inner layers, in the first block of each kind."""
    outputs, inputs = ({shape[dim] for shape in matrices.values()} - {1} for dim in (0, 1))
    firsts: dict[str, str] = {}
    for key in matrices:
        firsts.setdefault(pattern(key), key)
    for key in firsts.values():
        shape = matrices[key]
        if shape[0] in inputs and shape[1] in outputs and {shape, shape[::-1]}.isdisjoint(stated):
            stated.add(shape)
            yield key


def _expect(keys: Sequence[str], shape: Shape, old: Shapes) -> dict[str, Any]:
    found = families([(key,) for key in keys])
    names, filed = list[str](), for_names(len(found), old)
    for family in found:
        is_true = all(old[key] == shape for key, _ in Rule(family.pattern[0]).matches(filed))
        names += family.pattern if is_true else (as_is(row).pattern[0] for row in family.rows)
    return {"expect": names if names[1:] else names[0], "shape": list(shape)}
