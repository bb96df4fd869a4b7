"""What weights must fit: a model, or a checkpoint that stands for one. It is plain data."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import command, phrase
from ckpttool._base.keys import GlobSet, leaf
from ckpttool._base.options import Option
from ckpttool._base.text import listed
from ckpttool._conventions import norms
from ckpttool._diff.resized.resizing import Geometry
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.registry import keeps_order
from ckpttool._weights.finding import select
from ckpttool._weights.plan import Plan
from ckpttool._weights.state_dict import StateDict, tied_groups
from ckpttool._weights.wrappers.detect import unwrap


@dataclass(frozen=True, slots=True, kw_only=True)
class Target:
    name: str
    weights: StateDict  # its keys, shapes and module versions, less the excluded keys
    ties: Sequence[Sequence[str]] = ()  # groups of keys that are one parameter
    counters: frozenset[str] = frozenset()  # BatchNorm's, which old files may lack
    expanded: frozenset[str] = frozenset()  # keys that `expand` made, and torch cannot fill
    exempt: frozenset[str] | None = None  # paths whose version is harmless; None goes by keys
    hooked: Sequence[str] = ()  # prefixes of the outermost modules with their own loading code
    bare_keys: Mapping[str, str] = field(default_factory=dict)  # each key without its wrappers
    excluded: Sequence[str] = ()
    excluded_by: frozenset[str] = frozenset()  # the globs that matched those
    # Excluded keys that are still loaded, because they are tied to a key that is kept.
    followers: frozenset[str] = frozenset()
    is_ordered: bool = True  # whether its keys are in the model's order
    # Known only of a live model: each module's class, the records of `parameters()` in their order,
    # excluded ones too, and those that are not frozen.
    classes: Mapping[str, str] = field(default_factory=dict)
    parameters: Mapping[str, Any] = field(default_factory=dict)
    trained: Collection[str] = ()
    geometry: Geometry = field(default_factory=Geometry)
    config: Mapping[str, Any] = field(default_factory=dict)  # of transformers' model within it
    # Likewise for each module: the `base` of torch's that it comes from, and settings like `eps`.
    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    file: Checkpoint | None = None  # where a checkpoint stands for the model
    has_values: bool = False  # whether its values are compared too, and so may pair keys

    def excluding(self, globs: Sequence[str]) -> "Target":
        """Return the target without the keys that a glob matches, with or without wrappers."""
        target = dataclasses.replace(self, bare_keys=unwrap(self.weights).moves)
        matches = GlobSet(globs)
        target = target._leaving_out(matches, ()) if globs else target
        return dataclasses.replace(target, excluded_by=frozenset(matches.matched))

    def after(self, plan: Plan) -> "Target":
        """Return the target without the keys that the plan excludes, which keep their values."""
        return (
            self._leaving_out(GlobSet(plan.spared), plan.weights.entries) if plan.spared else self
        )

    def _leaving_out(self, matches: GlobSet, kept: Collection[str]) -> "Target":
        keys = (key for key in self.weights.entries if key not in kept)
        excluded = [key for key in keys if matches(key) or matches(self.bare_keys.get(key, key))]
        gone = set(excluded)
        partly_kept = (group for group in self.ties if not gone.issuperset(group))
        return dataclasses.replace(
            self.without(gone),
            excluded=[*self.excluded, *excluded],
            followers=self.followers | {k for group in partly_kept for k in group if k in gone},
            ties=[[key for key in group if key not in gone] for group in self.ties],
        )

    def without(self, keys: set[str]) -> "Target":
        entries = {key: value for key, value in self.weights.entries.items() if key not in keys}
        return dataclasses.replace(self, weights=self.weights.but(entries=entries))


def file_target(checkpoint: Checkpoint, path: str | None) -> Target:
    """Return the target that a checkpoint stands for, with its keys as they are stored."""
    candidates = select.whole_pipeline(checkpoint, path)
    candidates = candidates or select.choices(checkpoint, path, "select_b")
    if not candidates:
        raise select.no_weights(checkpoint, path)
    first, *others = (
        {key: getattr(value, "shape", None) for key, value in candidate.weights.entries.items()}
        for candidate in candidates
    )
    if any(other != first for other in others):  # only the layout matters, not the values
        raise CheckpointError(
            f"{checkpoint.name} holds sets of weights whose keys or shapes differ: "
            + listed([candidate.path for candidate in candidates]),
            code="ambiguous-weights",
            hint=phrase(
                "`{}` takes one out; pass that file to {like}",
                command("fix", options=[Option("select", ("PATH",))]),
            ),
        )
    weights = candidates[0].weights
    counters = frozenset(key for key in weights.entries if leaf(key) == norms.COUNTER)
    return Target(
        name=checkpoint.name,
        weights=weights,
        ties=tied_groups(weights.entries),
        counters=counters,
        is_ordered=keeps_order(checkpoint.format),
        file=checkpoint,
    )
