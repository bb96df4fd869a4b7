"""The steps that make new tensors from others: joining, cutting, rearranging, folding."""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.keys import leaf, parent, pattern
from ckpttool._base.text import clipped, listed
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.tree import describe
from ckpttool._weights.recipes.fields import Fields
from ckpttool._weights.recipes.names import Family, Names, as_is, families
from ckpttool._weights.recipes.renaming import exactly, replacement
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Applied, Binder, Bound, Edit, RecipeStep, Step, Unsuited
from ckpttool._weights.transforms.base import Task, Transform
from ckpttool._weights.transforms.joins import Joining

_Rows = Mapping[Names, list[Task]]  # the tasks that each row of a recipe's names stands for


@dataclass(frozen=True, eq=False)
class Rebuild(Step):
    """Do all the tasks at once. New keys take the place of a task's first source, and ties stay."""

    name = "rebuild"

    transform: Transform
    tasks: Sequence[Task]

    @property
    def reasons(self) -> tuple[str, ...]:  # type: ignore[override]
        return (self.transform.reason,)

    def within(self, state: StateDict) -> "Rebuild":
        """The same step without the tasks whose sources the weights lack."""
        tasks = [task for task in self.tasks if state.entries.keys() >= set(task.sources)]
        return dataclasses.replace(self, tasks=tasks)

    def apply(self, state: StateDict) -> Applied:
        if not self.tasks:
            return Applied(state)
        made: dict[Hashable, list[LazyTensor]] = {}
        new: dict[str, list[tuple[str, Any]]] = {k: [] for task in self.tasks for k in task.sources}
        for sources, destinations in self.tasks:
            inputs = [_plain(key, state.entries[key]) for key in sources]
            views = tuple(tensor.view for tensor in inputs)
            try:
                made[views] = made.get(views) or self.transform.make(inputs, destinations)
            except Unsuited as error:
                raise Unsuited(f"for {listed(sources, 3)}, {error}") from None
            new[sources[0]] += zip(destinations, made[views], strict=True)
        entries: dict[str, Any] = {}
        for old, value in state.entries.items():
            for key, result in new.get(old, [(old, value)]):
                if key in entries:
                    message = f"two tensors would both become {clipped(key, 120)}"
                    raise CheckpointError(message, code="collision")
                entries[key] = result
        return Applied(state.but(entries=entries), [Edit(*task, self) for task in self.tasks])

    def saved(self) -> dict[str, Any]:
        return {"verb": self.transform.verb, **self.transform.settings()}

    @staticmethod
    def read(kind: type[Transform], fields: Fields) -> Binder:
        transform, find = kind.read(fields)

        def bind(state: StateDict) -> Bound:
            tasks = find(state.entries)
            return Bound(Rebuild(transform, tasks), [] if tasks else fields.texts(kind.verb)[:1])

        return bind

    def in_recipe(self, state: StateDict) -> list[RecipeStep]:
        """State the tasks with patterns, and by their modules, where that finds no other task."""
        by_row: dict[Names, list[Task]] = {}
        for task in self.tasks:
            row = self.transform.names(task)
            are_alike = len(set(map(leaf, row))) == 1 and all(map(parent, row))
            row = tuple(map(parent, row)) if are_alike and self.transform.takes_modules else row
            by_row.setdefault(row, []).append(task)
        return list(self._by_families(by_row, state))

    def _by_families(self, by_row: _Rows, state: StateDict) -> Iterator[RecipeStep]:
        # A concat looks up all names of a row but the last, and any other step just the first.
        is_concat = isinstance(self.transform, Joining)
        for known in sorted({len(row) - 1 for row in by_row}) if is_concat else [1]:
            rows = [row for row in by_row if not is_concat or len(row) - 1 == known]
            for family in families(rows, known):
                yield from self._exact(family, by_row, state)

    def _exact(self, family: Family, by_row: _Rows, state: StateDict) -> Iterator[RecipeStep]:
        """Yield one step for the family, or narrower ones if its pattern finds other tasks too."""
        transform, tasks = self.transform, [task for row in family.rows for task in by_row[row]]
        data = transform.written(family.pattern)
        with contextlib.suppress(Unsuited):
            _, find = transform.read(Fields(data, [transform.verb]))
            if sorted(find(state.entries)) == sorted(tasks):
                yield data
                return
        rows = {transform.names(task): [task] for task in tasks}
        if list(rows) != family.rows:  # it named modules, so try their keys
            yield from self._by_families(rows, state)
        elif len(kinds := {pattern(row[0]): None for row in rows}) > 1:  # `w1` and `w3`, not `w2`
            for kind in kinds:
                own = {row: one for row, one in rows.items() if pattern(row[0]) == kind}
                yield from self._by_families(own, state)
        elif len(tasks) > 1:
            yield from (one for row in rows for one in self._exact(as_is(row), rows, state))
        else:
            (row,), count = rows, len(tasks[0].sources)
            spelt = (*map(exactly, row[:count]), *map(replacement, row[count:]))
            yield transform.written(as_is(row).pattern if "stack" in transform.verb else spelt)


def _plain(key: str, value: Any) -> LazyTensor:
    if not isinstance(value, LazyTensor):
        raise Unsuited(f"{clipped(key, 120)} is {describe(value)}, not a plain tensor with values")
    return value


def in_place(transforms: Mapping[str, Transform]) -> list[Rebuild]:
    """Return the steps that give each key its transform."""
    return rebuilds((Task((key,), (key,)), transform) for key, transform in transforms.items())


def rebuilds(work: Iterable[tuple[Task, Transform]]) -> list[Rebuild]:
    """Return one step for each distinct transform, with all of its tasks."""
    tasks: dict[Transform, list[Task]] = {}
    for task, transform in work:
        tasks.setdefault(transform, []).append(task)
    return [Rebuild(*pair) for pair in tasks.items()]
