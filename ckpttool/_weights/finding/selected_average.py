"""The model that a selected average stands for.

A helper keeps counters beside its average, and often the raw model too. And an average may cover
only the parameters, or one part of the model, so that the raw weights must give the rest.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ckpttool._base.keys import first_segments, join
from ckpttool._conventions.names import AVERAGE, EMA_PYTORCH_MODELS
from ckpttool._weights.finding.averages import (
    averaged_copies,
    counterparts,
    is_counter,
    likeliest_sources,
    named_note,
    refuse_unless_alike,
    with_values,
)
from ckpttool._weights.finding.candidates import (
    Candidate,
    inner_models,
    models_among,
    path_text,
    tensor_sets,
    under_prefix,
)
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.wrappers.detect import unwrap

_HELPERS_CHILD = rf"{AVERAGE}|^(module|model)$"


class _Source(NamedTuple):
    """Raw weights of which the average is a copy."""

    raw: Candidate
    root: str  # what the keys of the averaged part start with
    names: dict[str, str]  # the average's key -> the raw key

    @property
    def path(self) -> str:
        prefix = join(self.raw.prefix, self.root[:-1])
        return path_text((*self.raw.steps, prefix) if prefix else self.raw.steps)


def as_model(selected: Candidate, root: Any, name: str) -> Candidate:
    """The average, with what it lacks. A target may still ask for one of its other `readings`."""
    average = _without_helper(selected)
    own = unwrap(average.weights).weights.entries
    sources = [
        _Source(raw, *found)
        for raw in _raw_sets(average, root, name)
        for found in counterparts(own, raw.weights.entries)
    ]
    readings = [average]
    if nearest := _nearest(sources, selected):
        parts = [_completed(average, source, is_whole=False) for source in nearest]
        if any(part.weights.entries.keys() == own.keys() for part in parts):
            # It is a module's own state dict, so only a target can ask for the parts around it.
            larger = [one for one in sources if one.root and _has_other_parts(one)]
            if len(around := _nearest(larger, selected)) == 1:
                readings.append(_completed(average, around[0], is_whole=True))
        else:
            refuse_unless_alike(
                [x.weights for x in parts], [x.path for x in nearest], selected.path
            )
            source = nearest[0]
            has_own_names = all(raw == source.root + key for key, raw in source.names.items())
            readings.insert(0, parts[0])
            if _has_other_parts(source):
                readings.insert(has_own_names, _completed(average, source, is_whole=True))
    helper = None if average is selected else selected
    return replace(readings[0], readings=readings[1:], helper=helper)


def _without_helper(selected: Candidate) -> Candidate:
    """`ema_model.fc.bias` becomes `fc.bias`, and `decay` and `online_model.fc.bias` go."""
    for inner in inner_models(selected):
        if inner.prefix.endswith(EMA_PYTORCH_MODELS[1]):
            return inner
    bare = replace(selected, weights=unwrap(selected.weights).weights)
    entries = bare.weights.entries
    children = first_segments(k for k, x in entries.items() if "." in k or not is_counter(x))
    if len(children) == 2:
        for copy in averaged_copies(entries):
            if {copy.prefix, copy.root[:-1]} == set(children):
                return under_prefix(bare, copy.prefix) or selected
    has_counters = len(first_segments(entries)) > len(children)
    if has_counters and len(children) == 1 and re.search(_HELPERS_CHILD, children[0]):
        return under_prefix(bare, children[0]) or selected
    return selected


def _raw_sets(average: Candidate, root: Any, name: str) -> list[Candidate]:
    """The file's sets of weights, unwrapped, and without the averages that lie among them."""
    found = []
    for one in models_among(tensor_sets(root, name)):
        if one.holder is average.holder and not average.prefix:
            continue
        if one.holder is not average.holder and re.search(AVERAGE, one.path):
            continue
        bare = unwrap(one.weights).weights
        gone = {key for copy in averaged_copies(bare.entries) for key in copy.keys}
        if one.holder is average.holder:
            starts = f"{average.prefix}.", f"{average.prefix}_"
            own = {id(value) for value in average.weights.entries.values()}
            gone.update(k for k, v in bare.entries.items() if id(v) in own and k.startswith(starts))
        entries = {key: value for key, value in bare.entries.items() if key not in gone}
        found.append(replace(one, weights=bare.but(entries=entries, strays={}, counters={})))
    return found


def _nearest(sources: Sequence[_Source], selected: Candidate) -> Sequence[_Source]:
    paths = likeliest_sources([one.path for one in sources], selected.path)
    return [one for one in sources if one.path in paths]


def _has_other_parts(source: _Source) -> bool:
    entries = source.raw.weights.entries.items()
    return any(not key.startswith(source.root) and not is_counter(value) for key, value in entries)


def _completed(average: Candidate, source: _Source, *, is_whole: bool) -> Candidate:
    """The raw weights with the average's values: all of them, or the part that it is of."""
    own = unwrap(average.weights).weights.entries
    values = {raw: own[key] for key, raw in source.names.items()}
    weights = source.raw.weights.but(entries=with_values(source.raw.weights.entries, values))
    if source.root and not is_whole:
        part = under_prefix(replace(source.raw, weights=weights), source.root[:-1])
        weights = part.weights if part else weights
    counters = {key: value for key, value in own.items() if key not in source.names}
    note = named_note(len(values), weights, "the raw weights")
    weights = weights.but(strays=average.weights.strays | counters)
    return replace(average, weights=weights, notes=[*average.notes, *source.raw.notes, note])


def flat_average(whole: Candidate, prefix: str, root: Any, name: str) -> Candidate | None:
    """The average whose keys are like `ema_stem_weight`, if `prefix` is that `ema`."""
    prefix, entries = prefix.rstrip("_"), unwrap(whole.weights).weights.entries
    start = f"{prefix}_"
    own = {key[len(start) :]: value for key, value in entries.items() if key.startswith(start)}
    if not any(counterparts(own, {k: v for k, v in entries.items() if not k.startswith(start)})):
        return None
    return as_model(replace(whole, weights=StateDict(entries=own), prefix=prefix), root, name)
