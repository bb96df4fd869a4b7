"""The steps that give a target what it needs beyond the right names."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckpttool._base.keys import folded
from ckpttool._base.notes import Note
from ckpttool._base.text import listed
from ckpttool._tensor.lazy import Shape
from ckpttool._weights.recipes.fields import Fields
from ckpttool._weights.recipes.names import Rule, literal
from ckpttool._weights.state_dict import Metadata, StateDict
from ckpttool._weights.steps.base import (
    Applied,
    Binder,
    Bound,
    Edit,
    RecipeStep,
    Step,
    Unsuited,
    replacing,
)
from ckpttool._weights.steps.rebuild import in_place
from ckpttool._weights.transforms.rearrange import Rearrange


@dataclass(frozen=True, eq=False)
class CarryCounters(Step):
    """Give an AveragedModel the file's own `n_averaged`, as its first key."""

    name = "carry-counters"
    reasons = ("fitted",)

    keys: Mapping[str, str]  # as stored -> as the target has it

    def apply(self, state: StateDict) -> Applied:
        if not self.keys:
            return Applied(state)
        counters = {new: state.counters[old] for old, new in self.keys.items()}
        edits = [Edit((old,), (new,), self) for old, new in self.keys.items()]
        return Applied(state.but(entries={**counters, **state.entries}, counters={}), edits)

    def in_recipe(self, state: StateDict) -> list[RecipeStep]:
        return [{"restore": old, "to": new} for old, new in self.keys.items()]

    @staticmethod
    def read(fields: Fields) -> Binder:
        """Read `restore`, which names either a counter or a plain value for `AdoptStrays`."""
        key = fields.text("restore")
        new = fields.text("to") if fields.has("to") else key

        def bind(state: StateDict) -> Bound:
            if new in state.entries:
                raise Unsuited(f"two values would both become {new}")
            if key in state.strays and new == key:
                return Bound(AdoptStrays((key,)))
            is_there = key in state.counters
            return Bound(CarryCounters({key: new} if is_there else {}), [] if is_there else [key])

        return bind


@dataclass(frozen=True, eq=False)
class AdoptStrays(Step):
    """Count plain values among the weights after all, since the target has such keys."""

    name = "adopt"
    mends = False

    keys: tuple[str, ...]

    def apply(self, state: StateDict) -> Applied:
        done = replacing(self, state, {key: state.strays[key] for key in self.keys})
        strays = {key: value for key, value in state.strays.items() if key not in self.keys}
        return done._replace(state=done.state.but(strays=strays)) if self.keys else done

    def in_recipe(self, state: StateDict) -> list[RecipeStep]:
        return [{"restore": key} for key in self.keys]


@dataclass(frozen=True, eq=False)
class Reshape(Step):
    """Add or remove trailing dimensions of size 1: `[C, 1, 1]` becomes `[C]`."""

    name = "reshape"
    reasons = ("reshaped",)

    shapes: Mapping[str, Shape]

    def apply(self, state: StateDict) -> Applied:
        values = {}
        for key, shape in self.shapes.items():
            stride = (*state.entries[key].stride, *[1] * len(shape))[: len(shape)]
            values[key] = dataclasses.replace(state.entries[key], shape=shape, stride=stride)
        message = f"changed trailing dimensions of size 1 to fit: {listed(folded(values))}"
        notes = [Note("reshaped", message)] if values else []
        return replacing(self, state, values)._replace(notes=notes)

    def in_recipe(self, state: StateDict) -> list[RecipeStep]:
        shapes = self.shapes.items()
        turns = {key: Rearrange.squeezing(state.entries[key].shape, new) for key, new in shapes}
        return [data for step in in_place(turns) for data in step.in_recipe(state)]


@dataclass(frozen=True, eq=False)
class FillTies(Step):
    """Add keys that are tied to others: `out.weight` becomes another name for `embed.weight`."""

    name = "fill-ties"

    sources: Mapping[str, str]  # for each new key

    def apply(self, state: StateDict) -> Applied:
        if not self.sources:
            return Applied(state)
        filled = {key: state.entries[source] for key, source in self.sources.items()}
        edits = [Edit((source,), (source, key), self) for key, source in self.sources.items()]
        pairs = listed([f"{key} from {source}" for key, source in self.sources.items()], 2)
        note = Note("tie-filled", f"filled in what the target ties: {pairs}")
        return Applied(state.but(entries={**state.entries, **filled}), edits, [note])

    def in_recipe(self, state: StateDict) -> list[RecipeStep]:
        return [{"tie": literal(old), "to": literal(new)} for new, old in self.sources.items()]

    @staticmethod
    def read(fields: Fields) -> Binder:
        rule = Rule(fields.text("tie"), [fields.text("to")])

        def bind(state: StateDict) -> Bound:
            groups = rule.by_new_key(state.entries)
            if fields.is_optional:
                groups = {new: keys for new, keys in groups.items() if new not in state.entries}
            if taken := [new for new, keys in groups.items() if new in state.entries or keys[1:]]:
                raise Unsuited(f"two tensors would both become {taken[0]}")
            sources = {new: keys[0] for new, keys in groups.items()}
            return Bound(FillTies(sources), [] if sources else [rule.source])

        return bind


@dataclass(frozen=True, eq=False)
class AddVersions(Step):
    """Add paths to `_metadata`, under which a target's wrappers look a module's version up."""

    name = "add-versions"
    mends = False

    versions: Metadata

    def apply(self, state: StateDict) -> Applied:
        metadata = {**(state.metadata or {}), **self.versions}
        return Applied(state.but(metadata=metadata) if self.versions else state)

    def saved(self) -> dict[str, Any]:
        return {"paths": list(self.versions)}
