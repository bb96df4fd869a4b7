"""Telling an optimizer's groups apart by their settings, which is all that plain SGD saves."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from ckpttool._tensor.lazy import LazyTensor
from ckpttool._weights.resuming.extras import is_numpy_number, number_of
from ckpttool._weights.resuming.placing import Settings, flat

_NO_SETTINGS = ("params", "param_names")
_RATES = ("lr", "initial_lr")


def paired(
    saved: Sequence[Settings], own: Sequence[Settings], sizes: Sequence[int], *, is_sure: bool
) -> list[int] | None:
    """Return for each saved group the number of the user's that it is, or None if that is open.

    A setting is evidence if both sides have the same values of it, and the rates are if they are
    in the same proportions, since a schedule may have scaled them. `sizes` are those of the user's
    groups. Unless it `is_sure` that both trained the same parameters, the settings must show that.
    """
    if len(saved) != len(own):
        return None
    columns = [
        ([_plain(group[name]) for group in saved], [_plain(group[name]) for group in own])
        for name in _others(saved, own)
    ]
    rates = [*map(_first_rate, saved)], [*map(_first_rate, own)]
    shares = _shares(rates[0]), _shares(rates[1])
    evidence: list[tuple[Sequence[Hashable], Sequence[Hashable]]]
    evidence = [pair for pair in (shares, *columns) if _are_alike(*pair)]
    if not (is_sure or _are_alike(*rates) or any(len(set(one)) > 1 for one, _ in evidence)):
        return None
    counts = [len(group["params"]) for group in saved], list(sizes)
    if _are_alike(*shares) and _are_alike(*counts):  # sizes alone are no evidence
        evidence.append(counts)
    old, new = (
        [tuple(pair[side][at] for pair in evidence) for at in range(len(own))] for side in (0, 1)
    )
    # Groups that nothing tells apart may go by their place only if that makes no difference.
    outcomes = set(zip(old, map(_everything, saved), strict=True))
    if Counter(old) != Counter(new) or len(outcomes) > len(set(old)):
        return None
    places = {mark: iter([at for at, one in enumerate(new) if one == mark]) for mark in set(new)}
    return [next(places[mark]) for mark in old]


def unchanged(
    saved: Sequence[Settings], own: Sequence[Settings], sizes: Sequence[int]
) -> list[int | None]:
    """Return for each saved group the only one of the user's that is built just as it was."""
    names = _others(saved, own)

    def marks(group: Settings, size: int) -> Hashable:
        return size, _first_rate(group), *(_plain(group[name]) for name in names)

    old = [marks(group, len(group["params"])) for group in saved]
    new = list(map(marks, own, sizes))
    return [new.index(one) if old.count(one) == new.count(one) == 1 else None for one in old]


def _others(saved: Sequence[Settings], own: Sequence[Settings]) -> list[Any]:
    """Return the names of the settings that every group has, other than its rates."""
    names = Counter(flat([list(group) for group in (*saved, *own)]))
    shared = (name for name, count in names.items() if count == len(saved) + len(own))
    return [name for name in shared if name not in (*_NO_SETTINGS, *_RATES)]


def _are_alike(saved: Sequence[Hashable], own: Sequence[Hashable]) -> bool:
    return None not in saved and Counter(saved) == Counter(own)


def _first_rate(group: Settings) -> Hashable:
    """Return the rate with which it was built, if a scheduler noted that; else its present one."""
    return _plain(group.get("initial_lr", group.get("lr")))


def _shares(rates: Sequence[Any]) -> list[Hashable]:
    """Return each rate as a share of the largest, without the noise of rounding."""
    if not all(isinstance(rate, float) for rate in rates) or not max(rates) > 0:
        return [None] * len(rates)
    # Shares in logarithms seldom lie at the edge of a digit, as 0.0625 does.
    return [round(math.log(rate) - math.log(max(rates)), 3) if rate > 0 else "" for rate in rates]


def _everything(group: Settings) -> Hashable:
    return frozenset((name, _plain(one)) for name, one in group.items() if name not in _NO_SETTINGS)


def _plain(setting: Any, *, is_inner: bool = False) -> Hashable:
    """Return a setting in a form that can be compared, or None if it has none."""
    if isinstance(setting, LazyTensor) or is_numpy_number(setting):
        setting = number_of(setting)
    if isinstance(setting, (list, tuple)) and not is_inner:
        return tuple(_plain(one, is_inner=True) for one in setting)
    if isinstance(setting, (int, float)) and abs(setting) < 1e300:
        return float(setting)
    return setting if isinstance(setting, str) else None
