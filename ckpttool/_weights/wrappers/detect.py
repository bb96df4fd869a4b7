"""Finding the wrappers in keys, by whole segments and by the shape of the module tree."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool._base import limits
from ckpttool._base.keys import leaf, parent
from ckpttool._conventions.names import AVERAGED, AVERAGED_COUNTER, CHILD, PARALLEL, TRANSPARENT
from ckpttool._tensor import dtypes
from ckpttool._tensor.lazy import AnyTensor
from ckpttool._weights.state_dict import Metadata, StateDict, moved


class Unwrapped(NamedTuple):
    weights: StateDict
    moves: Mapping[str, str]  # stored key -> new key, for all but the counters
    wrappers: Sequence[str] = ()  # outermost first
    counters: Sequence[str] = ()  # stored keys of AveragedModel's own counter
    inner: Sequence[str] = ()  # new paths with a sole `module`, left alone
    only_scalars_beside: bool = False  # a leading `module` stayed for these, as for a `best_acc`


class _Node:
    """A module on the way to something that may be a wrapper."""

    def __init__(self) -> None:
        self.children: dict[str, _Node] = {}
        self.leaves: list[str] = []  # stored keys
        self.has_other_children = False
        self.transparent: tuple[str, ...] = ()
        self.wrapper: str | None = None  # known from a pickled class
        self.has_tensors = False
        self.prefix = ""  # after unwrapping, with its trailing dot


class _Tree:
    """The modules on the way to anything that could be a wrapper, which are usually few."""

    def __init__(self) -> None:
        self.root = _Node()
        self._nodes = {"": self.root}

    def at(self, prefix: str) -> _Node:
        """Return the node of a module. A transparent wrapper's segment shares its parent's node."""
        node = self._nodes.get(prefix)
        if node is None:
            limits.check_nesting("a key in the checkpoint", prefix.count("."))
            above, dot, name = prefix[:-1].rpartition(".")
            node = self.at(above + dot)
            if name in TRANSPARENT:
                node.transparent += (TRANSPARENT[name],)
            else:
                node = node.children.get(name) or node.children.setdefault(name, _Node())
            self._nodes[prefix] = node
        return node

    def grow(self, names: Iterable[str]) -> list[tuple[_Node, str]]:
        """Add the names, and return for each the node of its last possible wrapper and the rest."""
        places, head, node = [], "", self.root
        segments = "|".join(map(re.escape, (CHILD, *TRANSPARENT)))
        has_wrapper = re.compile(segments).search
        to_the_last_wrapper = re.compile(rf"(?:.*\.)?(?:{segments})\.", re.S).match
        for name in names:
            rest = name[len(head) :]
            # Neighbours nearly always share their wrappers, which spares the search.
            if not name.startswith(head) or has_wrapper(rest):
                head = name[: match.end()] if (match := to_the_last_wrapper(name)) else ""
                node, rest = self.at(head), name[len(head) :]
            places.append((node, rest))
        return places


def may_hold_a_wrapper(name: str) -> bool:
    return any(segment in name for segment in (CHILD, *TRANSPARENT))


def _descend(node: _Node, rest: str) -> tuple[_Node, str]:
    """Follow `rest` as far as the tree goes."""
    while node.children:
        name, dot, deeper = rest.partition(".")
        if not dot or name not in node.children:
            break
        node, rest = node.children[name], deeper
    return node, rest


def unwrap(
    weights: StateDict, *, everywhere: bool = False, keep_averaged: bool = False
) -> Unwrapped:
    """Remove every wrapper that the weights themselves give evidence of.

    `everywhere` removes whatever could be one, judged by tensor keys alone; two spellings of one
    model then coincide. `keep_averaged` leaves AveragedModel's level, which resuming needs.
    """
    if (question := ("unwrap", everywhere, keep_averaged)) not in weights.cache:
        weights.cache[question] = _unwrap(weights, everywhere, keep_averaged)
    found: Unwrapped = weights.cache[question]
    return found


def _unwrap(weights: StateDict, everywhere: bool, keep_averaged: bool) -> Unwrapped:
    """Build a tree of the modules that lead to a wrapper's name, and judge each by its siblings."""
    entries, metadata = weights.entries, weights.metadata
    if not may_hold_a_wrapper(".".join((*entries, *(metadata or ())))):
        return Unwrapped(weights=weights, moves={key: key for key in entries})
    tree = _Tree()
    keys = tree.grow(entries)
    _mark_tensors(tree.root)
    is_stale = metadata is not None and _is_stale(metadata, entries)
    evidence = {} if everywhere or is_stale else metadata or {}
    classes = None if everywhere else weights.wrappers
    # A sibling without tensors shows only in these paths.
    paths = tree.grow(path and f"{path}." for path in evidence)
    for path, name in (classes or {}).items():
        node = tree.at(path and f"{path}.")
        node.wrapper = node.wrapper or name
    keys, paths = (
        [_descend(*place) if place[0].children else place for place in places]
        for places in (keys, paths)
    )
    for key, (node, rest) in zip(entries, keys, strict=True):
        node.has_tensors = True
        if "." in rest:
            node.has_other_children = True
        else:
            node.leaves.append(key)
    for node, rest in paths:
        node.has_other_children |= bool(rest)
    found = _place(tree.root, entries, everywhere, keep_averaged, by_class=classes is not None)
    moves = {key: node.prefix + rest for key, (node, rest) in zip(entries, keys, strict=True)}
    for counter in found["counters"]:
        del moves[counter]
    if metadata is not None and not everywhere:
        new_paths = ((node.prefix + rest)[:-1] for node, rest in paths)
        metadata = _mended(metadata, moves.values()) if is_stale else _renamed(metadata, new_paths)
    counters = {key: entries[key] for key in found["counters"]}
    bare = weights.but(
        entries=moved(entries, moves), metadata=metadata, counters=counters, wrappers=None
    )
    return Unwrapped(weights=bare, moves=moves, **found)


def _mark_tensors(node: _Node) -> None:
    node.has_tensors = True
    for child in node.children.values():
        _mark_tensors(child)


def _place(
    root: _Node,
    entries: Mapping[str, Any],
    everywhere: bool,
    keep_averaged: bool,
    *,
    by_class: bool,
) -> dict[str, Any]:
    """Give each node its new prefix, and return the other fields of `Unwrapped`.

    A `module` child goes if a pickled class says that its parent is a wrapper, if only
    `n_averaged` stands beside it, or if nothing does and it leads the key.
    """
    wrappers: list[str] = []
    counters, inner, only_scalars = [], [], False
    pending = [(root, True)]
    while pending:
        node, is_leading = pending.pop()
        wrappers += (name for name in node.transparent if is_leading or name not in wrappers)
        child = node.children.get(CHILD)
        has_siblings = node.has_other_children or len(node.children) > 1
        is_only = child is not None and child.has_tensors and not has_siblings
        name, is_averaged = node.wrapper, is_only and _is_counter(node.leaves, entries)
        if is_averaged:
            name = None if keep_averaged else AVERAGED
            counters += [] if keep_averaged else node.leaves
        elif is_only and not node.leaves and not by_class:
            if is_leading or everywhere:
                name = PARALLEL
            else:
                inner.append(node.prefix[:-1])
        elif is_only and not node.prefix and not by_class:
            only_scalars = all(getattr(entries[key], "shape", None) == () for key in node.leaves)
        if name and (is_leading or name not in wrappers):
            wrappers.append(name)
        for segment, below in reversed(node.children.items()):
            vanishes = name is not None and below is child
            below.prefix = node.prefix if vanishes else f"{node.prefix}{segment}."
            pending.append((below, is_leading and (vanishes or is_averaged)))
    return {
        "wrappers": wrappers,
        "counters": counters,
        "inner": inner,
        "only_scalars_beside": only_scalars,
    }


def _is_counter(keys: list[str], entries: Mapping[str, Any]) -> bool:
    if len(keys) != 1 or leaf(keys[0]) != AVERAGED_COUNTER:
        return False
    value = entries[keys[0]]
    return isinstance(value, AnyTensor) and value.dtype is dtypes.INT64 and value.shape == ()


def _renamed(metadata: Metadata, new_paths: Iterable[str]) -> Metadata:
    """Return `_metadata` under the new paths. A model's entry wins over its wrapper's."""
    renamed: Metadata = {}
    depths: dict[str, int] = {}
    for (path, entry), new in zip(metadata.items(), new_paths, strict=True):
        if len(path) >= depths.get(new, 0):
            renamed[new], depths[new] = entry, len(path)
    return renamed


def without_transparent(path: str) -> str:
    return ".".join(segment for segment in path.split(".") if segment not in TRANSPARENT)


def _is_stale(metadata: Metadata, keys: Iterable[str]) -> bool:
    """Whether someone renamed the keys by hand and left `_metadata` as it was."""
    if any(path and path in metadata for path in map(parent, keys)):
        return False
    if not (paths := {parent(key) for key in keys} - {""}):
        return False
    return {*map(without_transparent, paths)}.isdisjoint(map(without_transparent, metadata))


def _mended(metadata: Metadata, keys: Iterable[str]) -> Metadata:
    """Strip leading wrappers from stale paths until they meet the keys again."""
    paths = {parent(key) for key in keys} - {""}
    mended = {without_transparent(path): entry for path, entry in metadata.items()}
    for _ in range(8):
        if not paths.isdisjoint(mended):
            return mended
        inside = (
            (path, entry) for path, entry in mended.items() if f"{path}.".startswith("module.")
        )
        mended = {path[len("module.") :]: entry for path, entry in inside}
    return metadata
