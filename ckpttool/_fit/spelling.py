"""Letting a target settle what a file cannot: spelling, prefix, tied keys, trailing 1s."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from ckpttool._base.keys import ancestors, folded, is_extra_state, join, leaf
from ckpttool._base.notes import Note
from ckpttool._base.text import listed
from ckpttool._tensor.equality import same_value
from ckpttool._tensor.lazy import AnyTensor, LazyTensor, Shape
from ckpttool._weights.state_dict import Metadata, StateDict, Target
from ckpttool._weights.wrappers.detect import unwrap, without_transparent


def score(keys: Any, target: Target) -> int:
    """Keys that the target has, less keys that it has not."""
    return sum(1 if key in target.weights.entries else -1 for key in keys)


def respell(
    weights: StateDict,
    target: Target,
    bare_keys: Mapping[str, str],
    several: Callable[[list[str]], Exception],
) -> tuple[dict[str, str], list[Note]]:
    """Each key as the target spells it. Keys outside a prefix that fits are left out.

    `bare_keys` maps the target's keys to their spelling without anything that could be a wrapper.
    """
    ours = unwrap(weights, everywhere=True).moves
    theirs = {bare: key for key, bare in bare_keys.items()}
    notes: list[Note] = []
    needed = _needs(theirs, target)
    present = set(ours.values())
    if not all(any(key in present for key in group) for group in needed):
        ours, notes = _by_prefix(weights, ours, theirs, needed, target, several)
    # Keys that the target lacks are spelt like their neighbours, for hooks and for the report.
    paths: dict[str, str] = {}
    for bare, key in theirs.items() if not theirs.keys() >= set(ours.values()) else ():
        for bare_path, path in zip(ancestors(bare), ancestors(key), strict=False):
            paths.setdefault(bare_path, path)
            if leaf(bare_path) != leaf(path):
                break

    def spell(bare: str) -> str:
        if bare in theirs:
            return theirs[bare]
        above = next((path for path in ancestors(bare) if path in paths), "")
        return join(paths.get(above, ""), bare[len(above) :].removeprefix("."))

    return {key: spell(bare) for key, bare in ours.items()}, notes


def _needs(theirs: Mapping[str, str], target: Target) -> list[list[str]]:
    """Groups of bare keys; the target needs one key of each."""
    bare_of = {key: bare for bare, key in theirs.items()}
    tied = [[bare_of[key] for key in group if key in bare_of] for group in target.ties]
    optional = {key for group in target.ties for key in group} | target.counters
    return [[bare] for bare, key in theirs.items() if key not in optional] + list(
        filter(None, tied)
    )


def _by_prefix(
    weights: StateDict,
    ours: Mapping[str, str],
    theirs: Mapping[str, str],
    needed: list[list[str]],
    target: Target,
    several: Callable[[list[str]], Exception],
) -> tuple[Mapping[str, str], list[Note]]:
    """Look for one constant prefix, on either side, with which every target key is found."""
    values = {bare: weights.entries[key] for key, bare in ours.items()}
    ends = tuple(f".{key}" for key in needed[0])
    prefixes = [
        prefix
        for prefix in dict.fromkeys(
            bare[: -len(end) + 1] for bare in values for end in ends if bare.endswith(end)
        )
        if all(any(prefix + key in values for key in group) for group in needed)
    ]

    def under(prefix: str) -> dict[str, Any]:
        return {bare: values[prefix + bare] for bare in theirs if prefix + bare in values}

    def shapes_fit(prefix: str) -> list[bool]:
        wanted = target.weights.entries
        return [_fits(value, wanted[theirs[bare]]) for bare, value in under(prefix).items()]

    # A replaced head must not hide the prefix, but names alone are no evidence for one.
    prefixes = [prefix for prefix in prefixes if any(shapes_fit(prefix))]
    if len(prefixes) > 1:
        prefixes = [prefix for prefix in prefixes if all(shapes_fit(prefix))] or prefixes
        if not all(same_value(under(prefixes[0]), under(other)) for other in prefixes[1:]):
            raise several([prefix[:-1] for prefix in prefixes])
    if prefixes:
        prefix = prefixes[0]
        inside = {key: bare[len(prefix) :] for key, bare in ours.items() if bare.startswith(prefix)}
        notes = [Note("prefix", f"removed the prefix {prefix} so that the keys fit {target.name}")]
        if outside := [key for key in ours if key not in inside]:
            message = f"left out what is not under {prefix[:-1]}: {listed(folded(outside))}"
            notes.append(Note("outside-prefix", message, "warning"))
        return inside, notes
    anchor = needed[0][0]
    for prefix in (f"{path}." for path in ancestors(anchor) if path):
        if all(
            any(k.startswith(prefix) and k[len(prefix) :] in values for k in group)
            for group in needed
        ):
            note = Note("prefix", f"added the prefix {prefix} so that the keys fit {target.name}")
            return {key: prefix + bare for key, bare in ours.items()}, [note]
    return ours, []


def _fits(value: Any, wanted: Any) -> bool:
    if not isinstance(value, AnyTensor) or not isinstance(wanted, AnyTensor):
        return True
    return wanted.shape is None or _squeezed(value.shape or ()) == _squeezed(wanted.shape)


def _squeezed(shape: Shape) -> Shape:
    while shape and shape[-1] == 1:
        shape = shape[:-1]
    return shape


def reshaped(entries: Mapping[str, Any], target: Target) -> dict[str, LazyTensor]:
    """The tensors whose shapes differ from the target's only by trailing dimensions of size 1."""
    result = {}
    for key, value in entries.items():
        shape = getattr(target.weights.entries.get(key), "shape", None)
        if not isinstance(value, LazyTensor) or shape is None or shape == value.shape:
            continue
        if _squeezed(shape) == _squeezed(value.shape) and not is_extra_state(key):
            stride = (*value.stride, *[1] * len(shape))[: len(shape)]
            result[key] = dataclasses.replace(value, shape=shape, stride=stride)
    return result


def tied_fills(entries: Mapping[str, Any], target: Target) -> dict[str, str]:
    """For each absent key of a tied group, a key of that group that is present."""
    fills = {}
    for group in target.ties:
        source = next((key for key in group if key in entries), None)
        if source is not None:
            fills.update({key: source for key in group if key not in entries})
    return fills


def metadata_for(metadata: Metadata | None, target: Target) -> Metadata | None:
    """Add the paths under which the target's wrappers will look a module's version up."""
    if metadata is None:
        return None
    completed = dict(metadata)
    wanted = target.weights.metadata or {}
    for path, entry in wanted.items():
        if path not in metadata:
            if without_transparent(path) in metadata and without_transparent(path) != path:
                completed[path] = metadata[without_transparent(path)]
            elif join(path, "module") in wanted or join(path, "_orig_mod") in wanted:
                completed[path] = entry
    return completed
