"""The causes for positions that were trained on another grid or window."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import option, phrase
from ckpttool._base.keys import folded, join, parent
from ckpttool._base.text import listed
from ckpttool._diff.changes import Cause
from ckpttool._diff.evidence import Evidence
from ckpttool._diff.resized.geometry import Geometry
from ckpttool._diff.resized.grids import read_grid
from ckpttool._diff.resized.readings import Reading, Sides
from ckpttool._diff.resized.windows import read_window
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._weights.steps.base import Step
from ckpttool._weights.steps.exclude import Exclude
from ckpttool._weights.steps.rebuild import in_place
from ckpttool._weights.transforms.base import Unsuited
from ckpttool._weights.transforms.resizing import Resample

Readings = dict[Reading, list[str]]


def is_floating(value: Any) -> bool:
    return isinstance(value, LazyTensor) and value.dtype.kind == "float" and value.numel > 0


def read_positions(evidence: Evidence, keys: Iterable[str]) -> Readings:
    """Those of the keys that hold positions, by what their change of shape means."""
    return _readings(Sides(evidence.a, evidence.b, evidence.geometry, evidence.origin), keys)


def _readings(sides: Sides, keys: Iterable[str]) -> Readings:
    found: Readings = {}
    for key in keys:
        is_sound = is_floating(sides.a[key]) and 0 not in sides.b[key].shape
        if is_sound and (reading := read_window(key, sides) or read_grid(key, sides)):
            found.setdefault(_tried(reading, sides.a[key], key), []).append(key)
    return found


def _tried(reading: Reading, tensor: LazyTensor, key: str) -> Reading:
    """The reading, less its remedy if that is past a limit."""
    try:
        for turn in reading.turns:
            (tensor,) = turn.make([tensor], [key])
    except Unsuited as error:
        return Reading(reading.code, f"{reading.words}; {error}")
    return reading


def explain_positions(evidence: Evidence, readings: Readings) -> None:
    for reading, keys in readings.items():
        message = _message(reading, keys)
        if not reading.turns:
            evidence.explain(reading.code, message, keys, hint=reading.advice)
            continue
        steps, indices = _remedy(reading, keys, evidence.a)
        certainty = "likely" if evidence.guessed.isdisjoint(keys) else "guess"
        evidence.mend(
            reading.code, message, steps, certainty=certainty, lossy=True, adapts=True,
            hint=reading.advice,
        )  # fmt: skip
        evidence.absorb(indices)


def with_given_grids(
    causes: Sequence[Cause], entries: Mapping[str, Any], geometry: Geometry
) -> list[Cause]:
    """Add the causes that no shape shows, where the user's grids are as 2 x 8 and 4 x 4.

    Raises if nothing has those grids, as the weights would otherwise pass for resampled.
    """
    readings = _readings(Sides(entries, entries, geometry), entries)
    unseen = [
        Cause(
            code=reading.code, message=_message(reading, keys), keys=keys, lossy=True, adapts=True,
            remedy=_remedy(reading, keys, entries)[0],
        )
        for reading, keys in readings.items()
        if any(isinstance(turn, Resample) and turn.grid != turn.size for turn in reading.turns)
    ]  # fmt: skip
    found, given = [*unseen, *causes], geometry.given
    would_pass = all(cause.is_taken(adapt=True) or cause.code == "dtype" for cause in found)
    is_used = any(cause.code in ("grid-resized", "window-resized") for cause in found)
    if given and given.old != given.new and would_pass and not is_used:
        raise CheckpointError(
            phrase("{} matches no position embeddings", option("grid", str(given))),
            code="bad-rule",
            hint="leave it out if the file has none, or has the model's grid already; "
            "a recipe's `resample` step takes a key of any name",
        )
    return found


def _message(reading: Reading, keys: Sequence[str]) -> str:
    return f"{listed(folded(keys), 3)}: {reading.words}"


def _remedy(
    reading: Reading, keys: Sequence[str], entries: Mapping[str, Any]
) -> tuple[list[Step], list[str]]:
    """The steps, and the keys that they leave out: an old table's index may fit, but is wrong."""
    steps: list[Step] = [s for turn in reading.turns for s in in_place(dict.fromkeys(keys, turn))]
    beside = (join(parent(key), "relative_position_index") for key in keys)
    if indices := [key for key in beside if key in entries]:
        steps.append(Exclude.just(indices, entries))
    return steps, indices
