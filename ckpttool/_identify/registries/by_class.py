"""transformers' models, where a class and the fields of its config are to be found."""

import contextlib
import importlib
from collections.abc import Sequence
from typing import Any

from ckpttool._base.progress import Progress
from ckpttool._identify import hollow
from ckpttool._identify.builds import Budget, Build, Builds, GaveUp, Values
from ckpttool._identify.finding import Fit, fit_of, solved
from ckpttool._identify.registries import outlines
from ckpttool._identify.registries.sources import folder_of
from ckpttool._identify.shapes import Wanted
from ckpttool._identify.solving import Solver
from ckpttool._torch.conversions import renamed_on_loading

_MOST_CLASSES = 60
_MOST_SOLVED = 4  # that get the whole search, if the quick way fits none
_SECONDS_BUILDING, _SECONDS_SOLVING, _MOST_SECONDS = 12.0, 3.0, 18.0
# Once a class fits, those whose score is nearly as good get a little time to fit too.
_NEARLY_AS_GOOD, _SECONDS_FOR_TIES = 0.3, 3.5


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
    whole = Budget(_MOST_SECONDS)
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
                built = _quickly(search)
                near.append((built, search, rank.name))
                found.append(fit_of(search, built, f"hf:{rank.name}", "", ()))
            if not found[-1].distance and rank.name in named:
                break
            if not first and not found[-1].distance:
                first, budget = rank, Budget(_SECONDS_FOR_TIES)
        near.sort(key=lambda one: one[0].distance)
        for built, search, name in near[:_MOST_SOLVED]:
            if all(one.distance for one in found) and not whole.is_spent:
                found.append(solved(search, built, f"hf:{name}", records, _SECONDS_SOLVING))
    return [_under_its_own_keys(one, wanted) for one in found]


def _score(rank: outlines.Ranked) -> float:
    return 8 * rank.strangeness + rank.other_sizes


def _started(name: str, wanted: Wanted, progress: Progress) -> Solver | None:
    """A search with its first build. It aims at the file's keys as the class would rename them."""
    try:
        kind: Any = getattr(importlib.import_module("transformers"), name)
    except Exception:  # it needs a library that is absent, which shows in many ways
        return None
    if not hasattr(kind, "config_class"):
        return None
    search = Solver(builds := Builds(kind, wanted, {}, progress), _SECONDS_SOLVING / 2)
    if (built := search.plain_start()).error or not builds.latest:
        return None
    if built.shapes.keys() != wanted.shapes.keys():
        moves = renamed_on_loading(builds.latest[1], wanted.shapes)
        renamed = Wanted({moves[key]: shape for key, shape in wanted.shapes.items()})
        if len(renamed.shapes) == len(moves) and renamed.distance(built.shapes) < built.distance:
            builds.aim_at(renamed)
            search.best = builds.of(built.values)
    return search


def _quickly(search: Solver) -> Build:
    """Put the file's sizes where the defaults have others, if the keys are alike."""
    built, search.builds.budget = search.best, Budget(_SECONDS_SOLVING, 12)
    patterns = search.builds.wanted.patterns
    with contextlib.suppress(GaveUp):
        while 0 < built.distance < len(patterns) and (
            better := search.numbers.substituted(built, ())
        ):
            built = better
    return built


def _under_its_own_keys(fit: Fit, wanted: Wanted) -> Fit:
    """A model that fits only once its keys are renamed is a near miss."""
    return fit if fit.prefix else fit._replace(leftovers=wanted.leftovers(fit.shapes))
