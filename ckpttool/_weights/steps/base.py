"""What every step has in common."""

import abc
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from ckpttool._base.notes import Note
from ckpttool._base.options import Option
from ckpttool._weights.state_dict import StateDict, moved, moved_metadata

RecipeStep = dict[str, Any]  # such as {"rename": "old", "to": "new"}


class Unsuited(Exception):
    """A step cannot be read or applied. Whoever catches this says which step it was."""


class Step(abc.ABC):
    """One change to a state dict, as a frozen dataclass. Applying it reads no tensor data.

    A step that recipes can state writes that form with `in_recipe`, perhaps in another step's verb.
    Those listed in `VERBS` also have a static method `read`, which takes the `Fields` of such a
    form and returns a `Binder`.
    """

    name: ClassVar[str]  # in JSON
    mends: ClassVar[bool] = True  # whether a file that needs it would not have loaded as it is
    precedes_rules: ClassVar[bool] = False  # whether the user's renames see its result
    reasons: tuple[str, ...] = ()  # its codes in JSON's `edits`, where it has any

    @abc.abstractmethod
    def apply(self, state: StateDict) -> "Applied": ...

    def options(self) -> list[Option]:
        """Return the options that ask for this step, if there are any."""
        return []

    def in_recipe(self, state: StateDict) -> list[RecipeStep]:
        """Return the steps of a recipe that do to `state` what this step does."""
        return []

    def saved(self) -> dict[str, Any]:
        """Return the step's settings, as JSON shows them."""
        fields: Any = self
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(fields)}


class Edit(NamedTuple):
    """A record that some keys became some others.

    A key that keeps its name is both a source and a destination. A dropped one is only a source.
    """

    sources: tuple[str, ...]
    destinations: tuple[str, ...]
    step: Step


class Applied(NamedTuple):
    """What a step did. `state` is the very one that it was given if it did nothing."""

    state: StateDict
    edits: Sequence[Edit] = ()
    notes: Sequence[Note] = ()
    matched: frozenset[Hashable] = frozenset()  # those of its rules that matched a key
    spared: Sequence[str] = ()  # globs of a target's keys that may then go without a value


class Bound(NamedTuple):
    """A recipe's step, once its patterns have been matched against the keys of some weights."""

    step: Step
    unmatched: Sequence[str] = ()  # those of its names that found no key


Binder = Callable[[StateDict], Bound]


def one_or_list(names: Sequence[str]) -> str | list[str]:
    """Return the names as a recipe's field has them: a single one needs no list."""
    return list(names) if names[1:] else names[0]


def moving(step: Step, state: StateDict, moves: Mapping[str, str]) -> Applied:
    """Give each key its new name, `_metadata` too. A key that is not in `moves` is dropped."""
    edits = edits_of(step, state, moves)
    if not edits:
        return Applied(state)
    metadata = moved_metadata(state.metadata, moves)
    return Applied(state.but(entries=moved(state.entries, moves), metadata=metadata), edits)


def edits_of(step: Step, state: StateDict, moves: Mapping[str, str]) -> list[Edit]:
    pairs = ((key, moves.get(key)) for key in state.entries)
    return [Edit((old,), () if new is None else (new,), step) for old, new in pairs if old != new]


def replacing(step: Step, state: StateDict, values: Mapping[str, Any]) -> Applied:
    """Give these keys new values. One that is not there yet goes last."""
    edits = [Edit((key,) * (key in state.entries), (key,), step) for key in values]
    return Applied(state.but(entries={**state.entries, **values}) if values else state, edits)


def one_after_another(state: StateDict, results: Iterable[Applied]) -> Applied:
    """Combine the results of several steps, each applied to the result of the one before."""
    done = [Applied(state), *results]
    edits = [edit for one in done for edit in one.edits]
    return Applied(done[-1].state, edits, [note for one in done for note in one.notes])
