"""Averaged weights that are no state dict of their own: among the raw ones, or in a bare list."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool._base.errors import CheckpointError
from ckpttool._base.keys import ancestors, leaf, parent
from ckpttool._base.notes import Note
from ckpttool._base.text import counted, listed
from ckpttool._conventions import norms
from ckpttool._conventions.layouts import CONSTANTS
from ckpttool._conventions.names import AVERAGE, CHILD, PROFILER_BUFFERS
from ckpttool._tensor.lazy import AnyTensor, LazyTensor, Shape
from ckpttool._tensor.tree import same_value
from ckpttool._weights.doubts import unproven
from ckpttool._weights.finding import parts
from ckpttool._weights.finding.candidates import Candidate, Path, path_text
from ckpttool._weights.state_dict import StateDict, tied_groups
from ckpttool._weights.wrappers.detect import unwrap

# Telling which tensors a list without names stands for, as an optimizer or an EMA keeps one.

SAMPLE = 512  # values of a tensor, by which it finds its name

_BUFFERS = {
    *norms.STATISTICS,
    *CONSTANTS,
    *PROFILER_BUFFERS,
    "weight_mask",
    "bias_mask",
    "weight_u",
}


def possible_parameters(
    entries: Mapping[str, Any], known: Mapping[str, bool] | None = None
) -> list[str]:
    """The keys that `parameters()` may have given, in its order. `known` says for sure of some."""
    repeats: Collection[str] = {key for group in tied_groups(entries) for key in group[1:]}
    return [
        key
        for key, value in entries.items()
        if isinstance(value, AnyTensor) and key not in repeats
        and (known or {}).get(key, _may_be_trained(key, value))
    ]  # fmt: skip


def _may_be_trained(key: str, value: AnyTensor) -> bool:
    return (
        bool(value.dtype and value.dtype.kind in ("float", "complex")) and leaf(key) not in _BUFFERS
    )


def placings(wanted: Sequence[Shape | None], shapes: Mapping[str, Shape]) -> list[list[str]]:
    """The earliest and the latest keys that have these shapes in this order. None is any shape.

    There are none if the shapes do not occur so, and one list if there is only one way.
    """
    found: list[list[str]] = []
    for step in (1, -1):
        keys = iter(list(shapes)[::step])
        picks = [
            next((k for k in keys if one in (None, shapes[k])), None) for one in wanted[::step]
        ]
        chosen = [key for key in picks[::step] if key is not None]
        if len(chosen) == len(wanted) and chosen not in found:
            found.append(chosen)
    return found


def in_any_order(
    wanted: Sequence[Shape | None], shapes: Mapping[str, Shape], known: Mapping[int, str]
) -> list[str] | None:
    """Place each shape on the only key that has it, or in the layer of the one before it.

    `known` has the keys of some, by their number. A shape of None gets the key "".
    """
    found = dict(known)
    left: dict[Shape | None, list[str]] = {}
    for key in shapes.keys() - set(known.values()):
        left.setdefault(shapes[key], []).append(key)
    count = -1
    while count < (count := len(found)):
        for at, shape in enumerate(wanted):
            keys = [] if at in found else left.get(shape, [])
            if len(keys) > 1 and shape and len(shape) == 1 and at - 1 in found:
                keys = [key for key in keys if parent(key) == parent(found[at - 1])]
            if len(keys) == 1:
                found[at] = keys[0]
                left[shape].remove(keys[0])
    if any(shape is not None and at not in found for at, shape in enumerate(wanted)):
        return None
    return [found.get(at, "") for at in range(len(wanted))]


def distances(
    unnamed: Mapping[int, LazyTensor], named: Mapping[str, LazyTensor]
) -> dict[int, dict[str, float]]:
    """For each unnamed tensor, its squared distance from each named one of its shape."""
    import numpy as np

    from ckpttool._tensor.blocks.numbers import first_values

    alike: dict[Shape, list[str]] = {}
    for key, tensor in named.items():
        alike.setdefault(tensor.shape, []).append(key)
    found: dict[int, dict[str, float]] = {at: {} for at in unnamed}
    for shape in alike.keys() & {tensor.shape for tensor in unnamed.values()}:
        samples = np.stack([first_values(named[key], SAMPLE) for key in alike[shape]])
        for at, tensor in unnamed.items():
            if tensor.shape == shape:
                with np.errstate(all="ignore"):
                    squares = ((samples - first_values(tensor, SAMPLE)) ** 2).sum(1)
                found[at] = dict(zip(alike[shape], squares.tolist(), strict=True))
    return found


def nearest(gaps: Mapping[str, float]) -> str | None:
    return min(gaps, key=gaps.__getitem__, default=None)


def clearly_nearest(gaps: Mapping[str, float], tensor: LazyTensor) -> str | None:
    """The key that is far nearer than any other, in more values than chance explains."""
    first, second, *_ = *sorted(gaps.values()), math.inf, math.inf
    return nearest(gaps) if tensor.numel >= 16 and 3 * first < second else None


_MOST_PREFIXES = 8
_MOST_ROOTS = 32
_USUAL_NAME = r"(?i)(model|net|network|module)?_?(state_dict|state)?"


class InnerAverage(NamedTuple):
    """An average that lies in one flat dict with the raw weights."""

    prefix: str  # by which it is selected
    keys: Sequence[str]  # its counters too
    names: Mapping[str, str]  # its key -> the raw weights' key
    root: str  # what the raw keys start with
    glob: str  # that matches just its keys, or "" if that is not known


def averaged_copies(entries: Mapping[str, Any]) -> list[InnerAverage]:
    """Keys under a name such as `ema` that repeat the names and shapes of other keys."""
    starts: dict[str, None] = {}
    for key in filter(re.compile(AVERAGE).search, entries):
        above, dot, name = key.rpartition(".")
        starts.update((f"{p}.", None) for p in ancestors(key) if _is_average(p))
        if flat := re.match(r"(?i)(ema|swa|shadow)_", name):
            starts[above + dot + flat[0]] = None
    found = (_copy_under(start, entries) for start in list(starts)[:_MOST_PREFIXES])
    return list(filter(None, found))


def _is_average(path: str) -> bool:
    return bool(re.search(AVERAGE, path.rpartition(".")[2]))


def _bare(key: str) -> str:
    return key.removeprefix(f"{CHILD}.").replace(".", "").replace("_", "")


def _copy_under(start: str, entries: Mapping[str, Any]) -> InnerAverage | None:
    own = {key[len(start) :]: value for key, value in entries.items() if key.startswith(start)}
    others = {key: value for key, value in entries.items() if not key.startswith(start)}
    for root, names in counterparts(own, others):
        if 4 * len(names) > sum(key.startswith(root) for key in others):
            glob = "" if re.search(r"[*?[]", start) else f"{start}*"
            keys = [start + key for key in own]
            return InnerAverage(
                start[:-1], keys, {start + k: raw for k, raw in names.items()}, root, glob
            )
    return None


def is_counter(value: Any) -> bool:
    """Whether it is a single number, as the decay and the step of an EMA's helper are."""
    return not isinstance(value, AnyTensor) or value.numel == 1


def counterparts(
    average: Mapping[str, Any], raw: Mapping[str, Any]
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each start of raw keys that has all of the average's tensors, and the raw key of each.

    The average's keys may have lost their dots: `fc_weight` may be `model.fc.weight`.
    """
    needed = [key for key, value in average.items() if not is_counter(value)]
    anchor = _bare(needed[0]) if needed else None
    alike = (key for key in raw if anchor and _bare(key).endswith(anchor))
    roots = (
        p and f"{p}." for key in alike for p in ancestors(key) if _bare(key[len(p) :]) == anchor
    )
    for root in list(dict.fromkeys(roots))[:_MOST_ROOTS]:
        inside = {key[len(root) :]: key for key in raw if key.startswith(root)}
        spellings = {_bare(key): old for key, old in inside.items()}
        spellings |= {key.replace(".", "_"): old for key, old in inside.items()} | inside
        names = {
            key: old
            for key, value in average.items()
            if (old := spellings.get(key) or spellings.get(_bare(key)))
            and getattr(value, "shape", None) == getattr(raw[old], "shape", None)
        }
        is_a_model = len(set(map(parent, names.values()))) > 1 or 4 * len(names) > len(raw)
        if is_a_model and names.keys() >= set(needed) and len({*names.values()}) == len(names):
            yield root, names


def with_values(entries: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """`entries` with some new `values`. A key that is tied to one of those gets its value too."""
    tied = {key: values[g[0]] for g in tied_groups(entries) if g[0] in values for key in g}
    return {**entries, **tied, **values}


def named_note(count: int, weights: StateDict, source: str) -> Note:
    message = f"named {counted(count, 'averaged tensor')} after {source}"
    if others := len(weights.entries) - count:
        message += (
            f", which also gave {counted(others, 'buffer or other key', 'buffers or other keys')}"
        )
    return Note("average-named", message)


def is_usual_name(path: str) -> bool:
    """Whether the path ends in a name such as `model` or `state_dict`, or is the whole file."""
    return bool(re.fullmatch(_USUAL_NAME, re.split("[/.]", path)[-1]))


def likeliest_sources(paths: Sequence[str], average: str) -> Sequence[str]:
    """The sets that an average most likely came from: `net` for `net_ema`, or else `model`."""
    stems = {re.sub(AVERAGE, "", name).strip("_") for name in re.split("[/.]", average)} - {""}
    names = {path: re.split("[/.]", path)[-1] for path in paths}
    named = [path for path in paths if names[path] in stems]
    return named or list(filter(is_usual_name, paths)) or paths


def refuse_unless_alike(results: Sequence[StateDict], sources: Sequence[str], average: str) -> None:
    """Refuse an average that each of several sets would complete in another way."""
    if not all(same_value(results[0].entries, one.entries) for one in results[1:]):
        raise CheckpointError(
            f"{average} is no whole model, and the rest could come from {listed(sources)}",
            code="ambiguous-weights",
            hint="save it in a file with just the weights that it is an average of",
        )


def unnamed_list(value: Any, steps: Path) -> tuple[Path, Sequence[LazyTensor]] | None:
    """The list of tensors that `value` is, or that it holds as `shadow_params`."""
    if "shadow_params" in (mapping := parts.mapping_of(value) or {}):
        value, steps = mapping["shadow_params"], (*steps, "shadow_params")
    is_list = isinstance(value, (list, tuple)) and value
    return (steps, value) if is_list and all(isinstance(x, LazyTensor) for x in value) else None


def named_list(
    steps: Path,
    tensors: Sequence[LazyTensor],
    neighbours: Sequence[Candidate],
    lists: Sequence[Mapping[str, Any]],
) -> Candidate | None:
    """Name tensors in `parameters()` order after the set beside them, or a model's parameters."""
    wanted = [tensor.shape for tensor in tensors]
    parameters = next((own for own in lists if len(own) >= len(wanted)), {})
    readings: list[tuple[Candidate | None, list[str]]] = []
    for neighbour in neighbours:
        entries = neighbour.weights.entries
        bare = unwrap(neighbour.weights).moves
        is_same = parameters and {*bare.values()} >= parameters.keys()
        known = {key: bare.get(key) in parameters for key in entries} if is_same else None
        own = possible_parameters(entries, known)
        raw = {key: entries[key] for key in own if isinstance(entries[key], LazyTensor)}
        readings += ((neighbour, keys) for keys in _by_order_or_values(tensors, raw, steps))
    if not readings:
        shapes = {k: v.shape or () for k, v in parameters.items() if isinstance(v, AnyTensor)}
        readings = [(None, keys) for keys in placings(wanted, shapes)]
    if not readings:
        return None
    (_, keys), *others = readings
    if rivals := [own for _, own in others if own != keys]:
        differ = sorted({*keys} ^ {*rivals[0]})
        raise CheckpointError(
            f"{path_text(steps)} has no names, and its shapes fit several: with or without "
            + listed(differ),
            code="ambiguous-weights",
            hint="name the model as a target, with the parameters frozen that were so in training",
        )
    values = dict(zip(keys, tensors, strict=True))
    bases = {one.path: one.weights for one, _ in readings if one}
    sources = likeliest_sources(list(bases), path_text(steps))
    results = [
        base.but(entries=with_values(base.entries, values), strays={})
        for base in [bases[path] for path in sources] or [StateDict(entries={})]
    ]
    refuse_unless_alike(results, sources, path_text(steps))
    weights = results[0]
    note = named_note(len(values), weights, sources[0] if sources else "the model")
    doubts = [] if sources else [unproven("naming them by the model's order")]
    return Candidate(steps=steps, holder=tensors, weights=weights, notes=[note, *doubts])


def _by_order_or_values(
    tensors: Sequence[LazyTensor], raw: Mapping[str, LazyTensor], steps: Path
) -> list[list[str]]:
    """Each list of keys that the tensors may have: by order, checked against the nearest values."""
    wanted, shapes = [one.shape for one in tensors], {key: one.shape for key, one in raw.items()}
    ways = placings(wanted, shapes)
    matrices = {at: one for at, one in enumerate(tensors) if len(one.shape) > 1}
    gaps = distances(matrices, raw)
    known = {at: key for at in gaps if (key := clearly_nearest(gaps[at], tensors[at]))}
    if agreeing := [way for way in ways if all(way[at] == key for at, key in known.items())]:
        return agreeing
    is_whole = sorted(wanted) == sorted(shapes.values()) and len({*known.values()}) == len(known)
    if is_whole and (keys := in_any_order(wanted, shapes, known)):
        return [keys]
    if ways or is_whole:
        raise CheckpointError(
            f"{path_text(steps)} has no names, and is not in the order of the weights beside it",
            code="ambiguous-weights",
            hint="load it with the code that made the list, copy it into the model, and save that",
        )
    return []
