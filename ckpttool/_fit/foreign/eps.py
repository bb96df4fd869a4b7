"""A norm's eps in another framework against the model's."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ckpttool._base.keys import folded
from ckpttool._base.notes import Note
from ckpttool._base.text import listed
from ckpttool._conventions import norms
from ckpttool._fit.target import Target

_TORCHS_DEFAULT = 1e-5


class PlacedNorm(NamedTuple):
    path: str  # of its module in the model
    eps: float
    is_stated: bool = True  # else that is only the framework's default
    is_taken_up: bool = False  # its variance makes up for another eps


def other_eps(eps: float | None, settings: Mapping[str, Any]) -> float | None:
    """The eps of a module with these settings, if both are known and they differ."""
    theirs: float | None = settings.get("eps")
    return theirs if eps and theirs and not math.isclose(eps, theirs, rel_tol=1e-4) else None


def eps_notes(placed: Iterable[PlacedNorm], framework: str, target: Target) -> list[Note]:
    """Refuse an eps that the file states, or Keras' large default where the model has torch's.

    One that the model's author or its config chose is better evidence than a framework's default,
    and Flax's changes a variance by less than 0.00001. Those only warn.
    """
    found: dict[tuple[float, float, bool, bool], list[str]] = {}
    for path, ours, is_stated, is_taken_up in placed:
        if theirs := other_eps(ours, target.settings.get(path, {})):
            found.setdefault((ours, theirs, is_stated, is_taken_up), []).append(path)
    notes = []
    for (ours, theirs, is_stated, is_taken_up), paths in found.items():
        source = "the file" if is_stated else f"{framework}, by default"
        message = f"{listed(folded(paths), 3)}: eps is {ours:g} in {source}, but {theirs:g} in "
        hint = f"build those layers with eps={ours:g}"
        if is_taken_up:
            message += f"the model; {norms.VARIANCE} makes up for that, which is right in eval mode"
            notes.append(Note("other-eps", message, f"to train, {hint}, and convert again"))
            continue
        message += "the model, so the outputs differ" + " unless it was set so" * (not is_stated)
        is_wrong = is_stated or (ours > theirs == _TORCHS_DEFAULT and not target.config)
        notes.append(Note("other-settings" if is_wrong else "other-eps", message, hint))
    return notes
