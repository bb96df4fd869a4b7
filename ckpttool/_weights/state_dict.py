"""A state dict whose tensors are records."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import phrase
from ckpttool._base.keys import ancestors, join, leaf, parent
from ckpttool._base.text import clipped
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
        """Return the JSON file of this name beside the weights, if there is one."""
        return self.origin.beside.settings(name) if self.origin else None

    def models(self) -> list["StateDict"]:
        """Each model of a whole pipeline, with its own config and its keys as they are here.

        Any other weights are one model.
        """
        if not self.origin or not self.origin.components or self.origin.turned_to:
            return [self]
        left, found = dict(self.entries), []
        for path, member in self.origin.models():
            keys = [key for key in left if key.startswith(f"{path}.")]
            found.append(self.but(entries={key: left.pop(key) for key in keys}, origin=member))
        return [*found, self.but(entries=left)]

    def but(self, **fields: Any) -> "StateDict":
        return dataclasses.replace(self, **fields)


def saved_version(metadata: Metadata | None, path: str) -> int | None:
    version = (metadata or {}).get(path, {}).get("version")
    return version if isinstance(version, int) else None


def tied_groups(entries: Mapping[str, Any]) -> list[list[str]]:
    """Return the groups of keys that name one and the same tensor."""
    uses = Counter(value.storage for value in entries.values() if type(value) is LazyTensor)
    groups: dict[Hashable, list[str]] = {}
    if len(uses) < len(entries):
        for key, value in entries.items():
            if type(value) is LazyTensor and uses[value.storage] > 1:
                groups.setdefault(value.view, []).append(key)
    return [group for group in groups.values() if len(group) > 1]


def prefixes_with(needed: Sequence[Sequence[str]], keys: Collection[str]) -> list[str]:
    """Return each prefix under which `keys` has one name of every `needed` group.

    For `[["fc.bias"]]`, the key `model.net.fc.bias` gives `model.net.`, with its dot.
    """
    ends = tuple(f".{name}" for name in needed[0])
    found = (key for key in keys if key.endswith(ends))
    prefixes = (key.removesuffix(end) + "." for key in found for end in ends if key.endswith(end))
    return [
        prefix
        for prefix in dict.fromkeys(prefixes)
        if all(any(prefix + name in keys for name in group) for group in needed)
    ]


def moved(entries: Mapping[str, Any], moves: Mapping[str, str]) -> dict[str, Any]:
    """Return the entries that `moves` names, in its order, under their new keys.

    Raises if two would get the same key.
    """
    result = {new: entries[old] for old, new in moves.items()}
    if len(result) < len(moves):
        sources: dict[str, str] = {}
        for old, new in moves.items():
            if (first := sources.setdefault(new, old)) != old:
                raise CheckpointError(
                    f"{clipped(first, 120)} and {clipped(old, 120)} "
                    f"would both become {clipped(new, 120)}",
                    code="collision",
                    hint=phrase(
                        "use a narrower {rename}; where unwrapping causes it, "
                        "pass {no_unwrap} and then {rename} or {exclude} one of them"
                    ),
                )
    return result


def moved_metadata(metadata: Metadata | None, moves: Mapping[str, str]) -> Metadata | None:
    """Return `_metadata` with each module's version under the path that its keys moved to.

    If `old.0.bias` becomes `new.0.bias`, then `old.0` becomes `new.0` and `old` becomes `new`. A
    module without keys of its own, such as `old.1`, follows its parent.
    """
    if metadata is None or all(old == new for old, new in moves.items()):
        return metadata
    # new path -> (how strong the claim is, old path). A module's own keys claim most strongly,
    # and after that the deeper path, as it is the model and the other its wrapper.
    claims: dict[str, tuple[tuple[bool, int], str]] = {}
    went_to: dict[str, str] = {}
    for old, new in dict.fromkeys((parent(old), parent(new)) for old, new in moves.items()):
        is_own = True
        while True:
            went_to.setdefault(old, new)
            if old in metadata and (new not in claims or claims[new][0] < (is_own, len(old))):
                claims[new] = (is_own, len(old)), old
            if not old or not new or (leaf(old) != leaf(new) and parent(old) != parent(new)):
                break
            old, new, is_own = parent(old), parent(new), False
    claimed: dict[str, list[str]] = {}
    for new, (_, old) in claims.items():
        claimed.setdefault(old, []).append(new)
    result: Metadata = {}
    for path, entry in metadata.items():
        if path in went_to:
            result.update(dict.fromkeys(claimed.get(path, ()), entry))
            continue
        above = next((above for above in ancestors(path) if above in went_to), None)
        new = path if above is None else join(went_to[above], path[len(above) :].removeprefix("."))
        if new not in claims:
            result[new] = entry
    return result
