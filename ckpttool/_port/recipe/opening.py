"""The first steps of a port's recipe, which say what files it serves."""

import itertools
import math
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ckpttool._base.errors import CheckpointError
from ckpttool._base.keys import join, parent, pattern
from ckpttool._port.recipe.steps import is_covered, steps_for
from ckpttool._port.recipe.unreached import Copies, Shapes, shapes_of
from ckpttool._port.search.regions import Copy
from ckpttool._port.search.stand_ins import Weights
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._torch.recording import Recorder
from ckpttool._weights.recipes.names import Rule, as_is, families, for_names
from ckpttool._weights.recipes.replay import Replay
from ckpttool._weights.rules import Recipe
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import RecipeStep, Unsuited, one_or_list
from ckpttool._weights.steps.keys import Move

# The layout in which transformers saves a model, and the steps back to the model's own.
#
# Since version 5, `save_pretrained` renames, cuts, joins and turns weights. What it does is learnt
# by giving it tensors whose values are their own positions.

_Convert = Callable[[dict[str, Tensor]], dict[str, Tensor]]


class SavedLayout(NamedTuple):
    state: StateDict  # its keys and shapes, without values
    kept: dict[str, str]  # saved key -> the model's own, for the tensors that are saved as they are
    copies: list[Copy]  # from the other saved keys to the model's own


def as_saved(old: Weights) -> SavedLayout | None:
    """Learn how `save_pretrained` lays out the model. Returns None if it changes nothing.

    Raises `Unsuited` if it does more than move values.
    """
    library = sys.modules.get("transformers.core_model_loading")
    models = (one for one in old.model.modules() if hasattr(one, "save_pretrained"))
    model = next(models, None)
    if not library or model is None or model.state_dict().keys() != old.state.entries.keys():
        return None

    def convert(state: dict[str, Tensor]) -> dict[str, Tensor]:
        try:
            return dict(library.revert_weight_conversion(model, state))
        except Exception as error:
            raise Unsuited(f"its conversion raised {type(error).__name__}") from None

    shapes = {k: v.shape for k, v in old.state.entries.items() if isinstance(v, LazyTensor)}
    hollow = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    keys, saved = {id(tensor): key for key, tensor in hollow.items()}, convert(dict(hollow))
    kept = {key: keys[id(tensor)] for key, tensor in saved.items() if id(tensor) in keys}
    if all(kept.get(key) == key for key in shapes):
        return None
    blocks: dict[tuple[str, ...], dict[str, Shape]] = {}  # one at a time, to spare memory
    own = set(kept.values())
    for key in (key for key in shapes if key not in own):
        blocks.setdefault(tuple(re.findall(r"\.\d+\.", key)[:1]), {})[key] = shapes[key]
    copies = [copy for block in blocks.values() for copy in _copies(block, convert)]
    zeros = {key: torch.zeros(()).expand(tensor.shape) for key, tensor in saved.items()}
    return SavedLayout(
        StateDict(entries=dict(Recorder("the saved model").record(zeros))), kept, copies
    )


def _copies(shapes: Mapping[str, Shape], convert: _Convert) -> Iterator[Copy]:
    bounds = itertools.accumulate(map(math.prod, shapes.values()), initial=0)
    spans = dict(zip(shapes, itertools.pairwise(bounds), strict=True))
    numbered = {key: torch.arange(*spans[key], device="cpu").view(shapes[key]) for key in shapes}
    for source, tensor in convert(numbered).items():
        values = tensor.flatten()
        if values.is_floating_point():
            raise Unsuited(f"it computes {source}")
        for target, (start, end) in spans.items():
            if len(places := ((values >= start) & (values < end)).nonzero().flatten()):
                yield _strided(source, places, target, values[places] - start)


def _strided(source: str, sources: Tensor, target: str, targets: Tensor) -> Copy:
    """Return the copy that takes each position in `sources` to the one in `targets`."""
    places = torch.stack([sources, targets])
    sizes: list[int] = []
    strides: list[list[int]] = []
    while places.shape[1] > 1:
        steps = places.diff()
        breaks = (steps != steps[:, :1]).any(0).nonzero()
        size = 1 + (int(breaks[0]) if len(breaks) else steps.shape[1])
        is_regular = places.shape[1] % size == 0 and steps[1, 0] > 0
        if not is_regular or (places.view(2, -1, size).diff() != steps[:, :1, None]).any():
            raise Unsuited(f"it orders {source} in a way that no step can")
        sizes.insert(0, size)
        strides.insert(0, steps[:, 0].tolist())
        places = places[:, ::size].contiguous()
    old, new = zip(*strides or [[1, 1]], strict=True)
    return Copy(source, int(sources[0]), target, int(targets[0]), tuple(sizes or [1]), old, new)


class Opening(NamedTuple):
    """How a recipe deals with what `save_pretrained` writes for the old model."""

    steps: Sequence[
        RecipeStep
    ] = ()  # which give it the model's own layout, and leave that one alone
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


def _steps_back(saved: SavedLayout, own: StateDict, spare: str) -> list[RecipeStep]:
    """Return optional steps that turn the saved layout into the model's own.

    Tensors are first made under the prefix `spare`, so that no step matches one of the model's own
    keys.
    """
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
    data, state = list[RecipeStep](), saved.state
    for step in (*steps, Move(moves)):
        if (after := step.apply(state).state) is not state:
            both = StateDict(entries={**own.entries, **state.entries})
            data += ({**one, "optional": True} for one in step.in_recipe(both))
        state = after
    replay = Replay(Recipe("the recipe", data))
    if replay.apply(own).edits or shapes_of(replay.apply(saved.state).state) != shapes:
        raise Unsuited("the two layouts have keys in common")
    return data


def expectations(
    copies: Sequence[Copy],
    old: Shapes,
    new: Shapes,
    telltales: Collection[str],
    padded: Collection[str],
) -> list[RecipeStep]:
    """State the shape of each weight that is cut, joined, shuffled or padded, and of some others.

    Those are inner layers, since a fine-tune may have other classes, tokens or channels.
    """
    own = [copy for copy in copies if copy.source in old]
    sized = {c.source: None for c in own if not _is_whole(c, old[c.source], new[c.target])}
    layers = {parent(key) for key in sized if len(old[key]) > 1}
    keys = [key for key in sized if len(old[key]) > 1 or parent(key) not in layers]
    used = {copy.source for copy in own}
    keys += [key for key in telltales if key in used and key not in keys][:1]
    matrices = {key: shape for key, shape in old.items() if key in used and len(shape) > 1}
    keys += _sample(matrices, {old[key] for key in keys})
    keys += (copy.source for copy in own if copy.target in padded and copy.source in matrices)
    return stating(keys or [*matrices, *(copy.source for copy in own)][:1], old)


def stating(keys: Iterable[str], old: Shapes) -> list[RecipeStep]:
    """The steps that refuse a file in which these keys have other shapes."""
    by_shape: dict[Shape, list[str]] = {}
    for key in dict.fromkeys(keys):
        by_shape.setdefault(old[key], []).append(key)
    return [_expect(keys, shape, old) for shape, keys in by_shape.items()]


def _is_whole(copy: Copy, old: Shape, new: Shape) -> bool:
    """Whether it is all of a weight, at most transposed, which holds at any size."""
    is_plain = len(copy.sizes) <= 1 or sorted(copy.sizes) == sorted(old)
    return is_plain and copy.numel == math.prod(old) == math.prod(new)


def _sample(matrices: Mapping[str, Shape], stated: set[Shape]) -> Iterator[str]:
    """Yield a key for each shape of the inner layers that is not `stated`, from the first block."""
    outputs, inputs = ({shape[dim] for shape in matrices.values()} - {1} for dim in (0, 1))
    firsts: dict[str, str] = {}
    for key in matrices:
        firsts.setdefault(pattern(key), key)
    for key in firsts.values():
        shape = matrices[key]
        if shape[0] in inputs and shape[1] in outputs and {shape, shape[::-1]}.isdisjoint(stated):
            stated.add(shape)
            yield key


def _expect(keys: Sequence[str], shape: Shape, old: Shapes) -> RecipeStep:
    found = families([(key,) for key in keys])
    names, filed = list[str](), for_names(len(found), old)
    for family in found:
        is_true = all(old[key] == shape for key, _ in Rule(family.pattern[0]).matches(filed))
        names += family.pattern if is_true else (as_is(row).pattern[0] for row in family.rows)
    return {"expect": one_or_list(names), "shape": list(shape)}
