"""A norm's eps in another framework against the model's."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from ckpttool._base.hints import phrase
from ckpttool._base.keys import folded, join
from ckpttool._base.notes import Note
from ckpttool._base.text import listed
from ckpttool._conventions.norms import VARIANCE
from ckpttool._fit.target import Target
from ckpttool._weights.plan import Plan
from ckpttool._weights.steps.rebuild import Rebuild
from ckpttool._weights.transforms.arithmetic import Plus

_TORCHS_DEFAULT = 1e-5


class PlacedNorm(NamedTuple):
    path: str  # of its module in the model
    eps: float
    is_stated: bool = True  # else that is only the framework's default
    is_adaptable: bool = False  # the remedies will let its variance make up for another eps


def differ(ours: float, theirs: float) -> bool:
    return not math.isclose(ours, theirs, rel_tol=1e-4, abs_tol=1e-15)


class _Gap(NamedTuple):
    ours: float
    suited: float  # the eps for which the variance is right
    theirs: float
    is_stated: bool


def eps_notes(
    placed: Iterable[PlacedNorm], framework: str, plan: Plan, target: Target
) -> list[Note]:
    offsets, found = _offsets(plan), dict[_Gap, list[str]]()
    for path, ours, is_stated, is_adaptable in placed:
        if theirs := target.settings.get(path, {}).get("eps"):
            suited = theirs if is_adaptable else ours - offsets.get(join(path, VARIANCE), 0)
            if differ(ours, theirs) or differ(suited, theirs):
                found.setdefault(_Gap(ours, suited, theirs, is_stated), []).append(path)
    return [_note(listed(folded(paths), 3), gap, framework, target) for gap, paths in found.items()]


def _offsets(plan: Plan) -> dict[str, float]:
    """What the steps have added to each key."""
    found: dict[str, float] = {}
    for step in {id(edit.step): edit.step for edit in plan.edits}.values():
        if isinstance(step, Rebuild) and isinstance(step.transform, Plus):
            for key in filter(None, (fate.destination for fate in plan.fates_after(step))):
                found[key] = found.get(key, 0) + step.transform.by
    return found


def _note(names: str, gap: _Gap, framework: str, target: Target) -> Note:
    """Refuse an eps that the file states, or Keras' large default where the model has torch's.

    One that the model's author or its config chose is better evidence than a framework's default,
    and Flax's changes a variance by less than 0.00001. Those only warn.
    """
    ours, suited, theirs, is_stated = gap
    source = "the file" if is_stated else f"{framework}, by default"
    message = f"{names}: eps is {ours:g} in {source}, but {theirs:g} in the model"
    hint = f"build those layers with eps={ours:g}"
    if not differ(suited, theirs):
        message += f"; {VARIANCE} makes up for that, which is right in eval mode"
        return Note("other-eps", message, f"to train, {hint}, and convert again without a recipe")
    if suited != ours:
        message = (
            f"{names}: the recipe's offset is for eps={suited:g}, and the model has {theirs:g}"
        )
        return Note("other-settings", message, phrase("use {auto} in place of that recipe"))
    message += ", so the outputs differ" + " unless it was set so" * (not is_stated)
    hint += "" if is_stated else ", or with the one that the original's code gives each"
    is_wrong = is_stated or (ours > theirs == _TORCHS_DEFAULT and not target.config)
    return Note("other-settings" if is_wrong else "other-eps", message, hint)
