"""The whole recipe of a port, and an account of every key."""

from collections.abc import Collection, Mapping, Sequence, Set
from typing import Any, NamedTuple

from ckpttool._base.keys import globs_for, join, leaf, parent
from ckpttool._port.recipe.amended import Amended
from ckpttool._port.recipe.opening import expectations, opening, stating
from ckpttool._port.recipe.steps import is_covered, steps_for
from ckpttool._port.recipe.unreached import Copies, by_advice, by_neighbours, shapes_of
from ckpttool._port.rewriting.plainer import Plainer
from ckpttool._port.search.placing import RowCounts
from ckpttool._port.search.regions import joined, reach
from ckpttool._port.search.stand_ins import Weights
from ckpttool._port.search.whole_tensors import ZEROS
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._weights.recipes.names import literal
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Step
from ckpttool._weights.steps.complete import FillTies
from ckpttool._weights.steps.keys import exclude_steps
from ckpttool._weights.steps.rebuild import Rebuild, rebuilds
from ckpttool._weights.transforms.base import Task
from ckpttool._weights.transforms.joins import Zeros

_FEW_TIES = 6


class Composed(NamedTuple):
    steps: list[dict[str, Any]]
    # New keys:
    proven: list[str]  # which the outputs depend on
    unproven: list[str]  # paired without that evidence, but for counters
    kept: list[str]  # buffers that the new model makes for itself
    unplaced: list[str]
    padded: list[str]  # tables that get rows of zeros
    cut: Sequence[str]  # old tables that lose rows
    other_rows: Mapping[str, RowCounts]  # new tables of either kind
    scaled: Sequence[str]  # by a factor from the code
    reordered: Sequence[str]  # by an order that the activations showed
    is_amended: bool  # by a factor, an offset or an order
    dropped: list[str]  # old keys that nothing needs
    misreads_saved: bool  # what `save_pretrained` writes has the same keys, and other values
    neutral_norms: Sequence[str]  # of the new model, which the old one has folded in


class Seen(NamedTuple):
    """The two models' own weights, and how the search saw each."""

    old: Weights
    new: Weights
    seen_old: Plainer
    seen_new: Plainer


def compose(
    found: Copies, own: Collection[str], idle: Set[str], sides: Seen, amended: Amended
) -> Composed:
    """`found` is what the search placed, and `own` the buffers that it left as they are.

    The `idle` keys were placed, but other values would have done as well.
    """
    old, new = sides.old, sides.seen_new.weights
    writing, start = _Writing(old.state), opening(old)
    writing.data += start.steps
    # A file may have a tied weight under any of its keys. Whole shared blocks are saved in full.
    for key, first in old.first_of.items() if len(old.first_of) <= _FEW_TIES else ():
        writing.data.append({"tie": literal(key), "to": literal(first), "optional": True})
    writing.exclude(list(old.first_of))
    shapes = shapes_of(writing.state)  # an adapter's factor mostly comes from its rank
    writing.data += stating((key for key in sides.seen_old.adapters if key in shapes), shapes)
    writing.take(sides.seen_old.steps)
    stored, place = shapes_of(writing.state), len(writing.data)
    found, new_shapes = amended.before(_with_zero_biases(found, writing))
    old_shapes = shapes_of(writing.state)
    copies = by_neighbours(found, old_shapes, new_shapes)
    flat = [copy for key in new_shapes if key in copies for copy in joined(copies[key])]
    writing.data[place:place] = expectations(
        flat, stored, new_shapes, start.telltales, amended.padded
    )
    needed = {copy.source for copy in flat}
    others = [key for key in writing.state.entries if key not in needed]
    writing.take(steps_for(flat, old_shapes, new_shapes, others))
    writing.take(list(amended.steps(list(copies))))
    copies = {key: one for key, one in copies.items() if key in writing.state.entries}
    wanted = [key for key in new.state.entries if key not in own and key not in new.first_of]
    steps, advised = by_advice(writing.state, _only(new.state, wanted), copies.keys())
    writing.take(steps)
    advised = [key for key in advised if not amended.has_addend(key)]  # which names do not show
    writing.take(list(amended.steps([key for key in advised if key not in found])))
    placed = {*copies, *advised}
    dropped = [key for key in writing.state.entries if key not in placed]
    writing.exclude(dropped)
    proven = {key for key, own in found.items() if is_covered(new_shapes[key], own)} - idle
    doubted = {key for key in placed - proven if not _is_counter(new.state.entries[key])}
    for step in sides.seen_new.steps:  # a layer that got no values is reported as unplaced
        writing.take([step.within(writing.state) if isinstance(step, Rebuild) else step])
    new, made = sides.new, writing.state.entries
    proven |= made.keys() - placed
    writing.take([FillTies({k: first for k, first in new.first_of.items() if first in made})])
    absent = [key for key in new.state.entries if key not in writing.state.entries]
    writing.exclude(absent)
    unplaced = {k for k in absent if new.first_of.get(k, k) in new.parameters or k in found}
    unplaced.difference_update(sides.seen_new.kept)
    return Composed(
        steps=writing.data,
        proven=[key for key in new.state.entries if key in proven],
        unproven=[k for k in new.state.entries if k in doubted],
        kept=[key for key in absent if key not in unplaced],
        unplaced=[key for key in absent if key in unplaced],
        padded=[key for key in found if key in amended.padded],
        cut=amended.cut,
        other_rows=amended.other_rows,
        scaled=[*amended.scaled, *sides.seen_old.scaled],
        reordered=amended.reordered,
        is_amended=amended.has_numbers,
        dropped=[key.removeprefix("unused.") for key in dropped],
        misreads_saved=start.is_misread,
        neutral_norms=sides.seen_new.norms,
    )


def _is_counter(value: Any) -> bool:
    return isinstance(value, LazyTensor) and value.numel == 1 and value.dtype.kind != "float"


def _with_zero_biases(found: Copies, writing: "_Writing") -> Copies:
    """Give the old matrices the biases of zeros that the copies take, and name those."""
    sizes: dict[str, int] = {}
    for copy in (copy for own in found.values() for copy in own if copy.source.endswith(ZEROS)):
        end = copy.source_offset + reach(copy.sizes, copy.source_strides)
        sizes[copy.source] = max(end, sizes.get(copy.source, 0))
    names, taken = {}, set(writing.state.entries)
    for key in sizes:
        names[key] = join(parent(key), "bias")
        while names[key] in taken:
            names[key] = f"{key[:-1]}_{leaf(names[key])}"
        taken.add(names[key])
    tasks = ((Task((k[:-1],), (k[:-1], names[k])), Zeros(size)) for k, size in sizes.items())
    writing.take(rebuilds(tasks))
    return {
        key: [copy._replace(source=names.get(copy.source, copy.source)) for copy in own]
        for key, own in found.items()
    }


def _only(state: StateDict, keys: Sequence[str]) -> StateDict:
    return StateDict(entries={key: state.entries[key] for key in keys})


class _Writing:
    """Writes a recipe, applying each step so that the next is worded for the right keys."""

    def __init__(self, state: StateDict) -> None:
        self.state = state
        self.data: list[dict[str, Any]] = []

    def take(self, steps: Sequence[Step]) -> None:
        for step in steps:
            after = step.apply(self.state).state
            self.data += step.in_recipe(self.state) if after is not self.state else ()
            self.state = after

    def exclude(self, keys: Sequence[str]) -> None:
        """Exclude the keys in an optional step, so that a file without them is served too."""
        gone = set(keys)
        staying = [key for key in self.state.entries if key not in gone]
        self.data += exclude_steps(globs_for(keys, [*staying, *keys]), ()) if keys else ()
        self.state = _only(self.state, staying)
