"""Flat weights, the plan that produced them, and the target that they should fit."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckpttool._base.notes import Note
from ckpttool._tensor.lazy import LazyTensor

Metadata = dict[str, dict[Any, Any]]  # module path -> {"version": n}


@dataclass(frozen=True, slots=True, kw_only=True)
class StateDict:
    """A state dict of records."""

    entries: dict[str, Any]
    metadata: Metadata | None = None
    # Plain values that were saved among the tensors but belong to no module, such as `epoch`.
    strays: dict[str, Any] = field(default_factory=dict)
    # From a pickled module: for each module path, its wrapper's name, or None if it is no wrapper.
    wrappers: dict[str, str | None] | None = None


class KeyEdit(NamedTuple):
    """What a plan does to one stored key, and why."""

    source: str
    destination: str | None  # None drops the key
    reasons: tuple[str, ...]  # a code for each step that touched it


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """The outcome of normalizing. Nothing has been written and few bytes have been read."""

    weights: StateDict
    selected: str  # the slash path of the weights; "." is the top level
    edits: Sequence[KeyEdit] = ()  # for keys that were touched
    wrappers: Sequence[str] = ()  # outermost first
    left_behind: Sequence[str] = ()  # slash paths
    notes: Sequence[Note] = ()
    # Each final key as `--rename` sees it, where that differs.
    rule_keys: Mapping[str, str] = field(default_factory=dict)
    target: "Target | None" = None  # less its excluded keys


class Rehearsal(NamedTuple):
    """What `load_state_dict` said of the keys of one module, where a hook has its own rules."""

    missing: Sequence[str]
    unexpected: Sequence[str]
    failure: str | None = None  # the exception, if it raised even with real values


@dataclass(frozen=True, slots=True, kw_only=True)
class Target:
    """What the weights must fit: a model, or a checkpoint that stands for one."""

    name: str
    weights: StateDict
    excluded: Sequence[str] = ()  # keys that `--exclude` took out of `weights`
    followers: frozenset[str] = frozenset()  # those of them that a tie loads all the same
    bare_keys: Mapping[str, str] = field(default_factory=dict)  # wrapped key -> unwrapped
    ties: Sequence[Sequence[str]] = ()  # keys that are one parameter
    counters: frozenset[str] = frozenset()  # the `num_batches_tracked` keys of its norm layers
    exempt: frozenset[str] | None = None  # paths whose version is harmless; None goes by keys
    hooked: Sequence[str] = ()  # prefixes of the outermost modules with their own loading rules
    # From the weights under some of those prefixes to each verdict. An absent one is unknown.
    rehearse: Callable[[Mapping[str, StateDict]], Mapping[str, Rehearsal]] = lambda weights: {}
    expanded: frozenset[str] = (
        frozenset()
    )  # keys whose tensors `expand` made, and torch cannot fill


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
