"""The steps that make new tensors from others: joining, cutting, rearranging, folding."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ckpttool._base.errors import CheckpointError
from ckpttool._base.text import clipped, listed
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.tree import describe
from ckpttool._weights.leftovers import reparametrized
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Applied, Edit, Step
from ckpttool._weights.transforms.base import Transform, Unsuited


class Job(NamedTuple):
    """The keys that one use of a transform takes away, and those that it makes."""

    sources: tuple[str, ...]
    destinations: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Rebuild(Step):
    """Do all the jobs at once. New keys take the place of a job's first source, and ties stay."""

    name = "rebuild"

    transform: Transform
    jobs: Sequence[Job]

    @property
    def reasons(self) -> tuple[str, ...]:  # type: ignore[override]
        return (self.transform.reason,)

    def apply(self, state: StateDict) -> Applied:
        if not self.jobs:
            return Applied(state)
        made: dict[Hashable, list[LazyTensor]] = {}
        new: dict[str, list[tuple[str, Any]]] = {k: [] for job in self.jobs for k in job.sources}
        for sources, destinations in self.jobs:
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
        return Applied(state.but(entries=entries), [Edit(*job, self) for job in self.jobs])

    def saved(self) -> dict[str, Any]:
        return {"verb": self.transform.verb, **self.transform.settings()}


def _plain(key: str, value: Any) -> LazyTensor:
    if not isinstance(value, LazyTensor):
        raise Unsuited(f"{clipped(key, 120)} is {describe(value)}, not a plain tensor with values")
    return value


def in_place(transforms: Mapping[str, Transform]) -> list[Rebuild]:
    """The steps that give each key its transform."""
    return rebuilds((Job((key,), (key,)), transform) for key, transform in transforms.items())


def rebuilds(work: Iterable[tuple[Job, Transform]]) -> list[Rebuild]:
    """One step for each distinct transform."""
    jobs: dict[Transform, list[Job]] = {}
    for job, transform in work:
        jobs.setdefault(transform, []).append(job)
    return [Rebuild(*pair) for pair in jobs.items()]


def folding_jobs(state: StateDict, kind: str) -> list[Job]:
    """A job for each weight that is stored in the parts of this kind of reparametrization."""
    found = reparametrized(state.entries).items()
    return [Job(keys, (plain,)) for plain, (scheme, keys) in found if scheme.kind == kind]
