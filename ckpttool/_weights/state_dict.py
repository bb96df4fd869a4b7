"""A state dict whose tensors are records."""

import dataclasses
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.folders.beside import CONFIG
from ckpttool._tensor.lazy import LazyTensor

Metadata = dict[str, dict[Any, Any]]  # module path -> {"version": n}


@dataclass(frozen=True, kw_only=True, eq=False)
class StateDict:
    """Key to lazy value. Nothing changes one: a step makes another."""

    entries: dict[str, Any]
    metadata: Metadata | None = None
    # Plain values that were saved among the tensors but belong to no module, such as `epoch`.
    strays: dict[str, Any] = field(default_factory=dict)
    # AveragedModel's counters under their stored keys, once unwrapping has set them aside.
    counters: dict[str, Any] = field(default_factory=dict)
    # From a pickled module: for each module path, its wrapper's name, or None if it is no wrapper.
    wrappers: dict[str, str | None] | None = None
    # The checkpoint that it came from, for steps that need its config or an adapter.
    origin: Checkpoint | None = None
    # Results that are worth working out only once, such as where the wrappers are.
    cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def settings(self, name: str = CONFIG) -> dict[str, Any] | None:
        """The JSON file of this name beside the weights, if there is one."""
        return self.origin.beside.settings(name) if self.origin else None

    def but(self, **fields: Any) -> "StateDict":
        return dataclasses.replace(self, **fields)


def saved_version(metadata: Metadata | None, path: str) -> int | None:
    version = (metadata or {}).get(path, {}).get("version")
    return version if isinstance(version, int) else None


def tied_groups(entries: Mapping[str, Any]) -> list[list[str]]:
    """Groups of keys that name one tensor."""
    uses = Counter(value.storage for value in entries.values() if type(value) is LazyTensor)
    groups: dict[Hashable, list[str]] = {}
    if len(uses) < len(entries):
        for key, value in entries.items():
            if type(value) is LazyTensor and uses[value.storage] > 1:
                groups.setdefault(value.view, []).append(key)
    return [group for group in groups.values() if len(group) > 1]
