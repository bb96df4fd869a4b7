"""transformers' models, where a class and the fields of its config are to be found."""

import contextlib
import importlib
from collections.abc import Sequence
from typing import Any

from ckpttool._base.progress import Progress
from ckpttool._identify import hollow
from ckpttool._identify.finding import Fit, fit_of, solved
from ckpttool._identify.registries import outlines
from ckpttool._identify.registries.sources import folder_of
from ckpttool._identify.shapes import Wanted
from ckpttool._identify.solving import Search
from ckpttool._identify.trials import Budget, GaveUp, Trial, Trials, Values
from ckpttool._torch.conversions import renamed_on_loading

_MOST_CLASSES = 60
_MOST_SOLVED = 4  # that get the whole search, if the quick way fits none
_SECONDS_BUILDING, _SECONDS_SOLVING = 12.0, 4.0
_NEARLY_AS_GOOD = 0.15  # in score, beside the first class that fitted


def fits_by_class(
    whole: Wanted, records: Sequence[Values], named: Sequence[str], progress: Progress
) -> list[Fit]:
    """Those that fit, and those that come near. The file's own config has `named` some classes."""
    root, found = folder_of("transformers"), list[Fit]()
    for prefix in whole.prefixes() if root else ():
        assert root
        wanted = whole.under(prefix)
        ranks = outlines.ranked(root, wanted)
        own = _searched(wanted, ranks, records, named, progress) if ranks else []
        found += (one._replace(prefix=prefix + one.prefix) for one in own)
        if any(not one.distance for one in found):
            break
    return found


def _searched(
    wanted: Wanted,
    ranks: Sequence[outlines.Ranked],
    records: Sequence[Values],
    named: Sequence[str],
    progress: Progress,
) -> list[Fit]:
    progress.start("transformers", None, " models")
    ranks = sorted(ranks, key=lambda one: (one.name not in named, _score(one)))[:_MOST_CLASSES]
    budget, found, near = Budget(_SECONDS_BUILDING), list[Fit](), []
    first: outlines.Ranked | None = None  # that fitted
    with hollow.unnoticed(), hollow.without_network():
        for rank in ranks:
            if budget.is_spent or (first and _score(rank) > _score(first) + _NEARLY_AS_GOOD):
                break
            if not (search := _started(rank.name, wanted, progress)):
                continue
            if rank.name in named:
                found.append(solved(search, search.best, f"hf:{rank.name}", records))
            else:
                trial = _quickly(search)
                near.append((trial, search, rank.name))
                found.append(fit_of(search, trial, f"hf:{rank.name}", "", ()))
            if not found[-1].distance and rank.name in named:
                break
            first = first or (None if found[-1].distance else rank)
        near.sort(key=lambda one: one[0].distance)
        for trial, search, name in near[:_MOST_SOLVED]:
            if all(one.distance for one in found):
                found.append(solved(search, trial, f"hf:{name}", records, _SECONDS_SOLVING))
    return [_under_its_own_keys(one, wanted) for one in found]


def _score(rank: outlines.Ranked) -> float:
    return 8 * rank.strangeness + rank.other_sizes


def _started(name: str, wanted: Wanted, progress: Progress) -> Search | None:
    """A search with its first build. It aims at the file's keys as the class would rename them."""
    try:
        kind: Any = getattr(importlib.import_module("transformers"), name)
    except Exception:  # it needs a library that is absent, which shows in many ways
        return None
    if not hasattr(kind, "config_class"):
        return None
    search = Search(trials := Trials(kind, wanted, {}, progress), _SECONDS_SOLVING / 2)
    if (trial := search.plain_start()).error or not trials.latest:
        return None
    if trial.shapes.keys() != wanted.shapes.keys():
        moves = renamed_on_loading(trials.latest[1], wanted.shapes)
        renamed = Wanted({moves[key]: shape for key, shape in wanted.shapes.items()})
        if len(renamed.shapes) == len(moves) and renamed.distance(trial.shapes) < trial.distance:
            trials.aim_at(renamed)
            search.best = trials.of(trial.values)
    return search


def _quickly(search: Search) -> Trial:
    """Put the file's sizes where the defaults have others, if the keys are alike."""
    trial, search.trials.budget = search.best, Budget(_SECONDS_SOLVING, 12)
    patterns = search.trials.wanted.patterns
    with contextlib.suppress(GaveUp):
        while 0 < trial.distance < len(patterns) and (
            better := search.numbers.substituted(trial, ())
        ):
            trial = better
    return trial


def _under_its_own_keys(fit: Fit, wanted: Wanted) -> Fit:
    """A model that fits only once its keys are renamed is a near miss."""
    return fit if fit.prefix else fit._replace(leftovers=wanted.leftovers(fit.shapes))
