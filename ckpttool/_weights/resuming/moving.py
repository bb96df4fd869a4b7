"""Rewriting an optimizer's saved state for other groups, once it is known whose each slot is."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool._base.hints import phrase
from ckpttool._base.keys import folded
from ckpttool._base.notes import Note
from ckpttool._base.text import listed
from ckpttool._weights.resuming import placing
from ckpttool._weights.resuming.placing import (
    Destinations,
    Groups,
    Settings,
    cannot_place,
    flat,
    groups_of,
)

# A schedule-free optimizer keeps its progress among the settings, and apex's optimizers their step.
_SCHEDULE_FREE = ("train_mode", "k", "weight_sum", "lr_max", "scheduled_lr")
_WITH_STATE = ("amsgrad", "centered", "momentum", "beta1")  # switching one on takes more state


class Moved(NamedTuple):
    resumed: Sequence[str]  # the model's keys that got a state
    fresh: Sequence[str]  # those that had no slot, or whose weights are not the saved ones
    dropped: Sequence[str]  # the stored keys whose state went
    homes: Sequence[int | None]  # for each new group, the old one whose settings it has

    def fresh_notes(self) -> list[Note]:
        message = f"the optimizer starts without state for {listed(folded(self.fresh), 6)}"
        return [Note("fresh-state", message)] * bool(self.fresh)


def move_state(
    optimizer: dict[Any, Any],
    keys: Groups,
    mapping: Destinations,
    wanted: Groups,
    settings: Sequence[Settings] = (),
) -> Moved:
    """Give the state of the stored `keys` to the model's keys, listed as in `wanted`.

    A group that is none of the old ones takes its own `settings`, and is refused without any.
    """
    old, trained = groups_of(optimizer), set(flat(wanted))
    states = dict(zip(flat(keys), flat(placing.states_of(optimizer)), strict=True))
    news = {key: new for key in states if (new := mapping.new.get(key)) in trained and new}
    news = {key: new for key, new in news.items() if key not in mapping.fresh}
    _refuse_changed(news, mapping)
    if [[news.get(key) for key in own] for own in keys] != wanted:
        _refuse_state_by_position(optimizer)
    pasts = {new: states[key] for key, new in news.items() if states[key]}
    homes = _homes(keys, mapping, wanted)
    if not settings and Counter(homes) != Counter(range(len(old))):
        raise cannot_place(
            phrase("{optimizer} groups the parameters in another way"),
            "name a function that builds the groups with their settings",
        )
    sources = {news.get(key): group for group, own in zip(old, keys, strict=True) for key in own}
    groups = []
    for at, (home, names) in enumerate(zip(homes, wanted, strict=True)):
        if home is None:
            source = next((sources[name] for name in names if name in sources), None)
            groups.append({**settings[at], **_progress(source, old[0])})
            # SGD, which counts no steps, starts its momentum at any time.
            counting = [sources[name] for name in names if "step" in pasts.get(name, ())]
            _refuse_switched_on(settings[at], counting)
        else:
            groups.append(old[home])
    _renumber(optimizer, groups, wanted, pasts)
    placed = set(news.values())
    return Moved(
        resumed=list(pasts),
        fresh=[name for name in flat(wanted) if name not in placed] if any(states.values()) else [],
        dropped=[key for key, state in states.items() if key and state and key not in news],
        homes=homes,
    )


def _refuse_changed(news: Mapping[str, str], mapping: Destinations) -> None:
    if changed := [key for key in news if key in mapping.changed]:
        raise cannot_place(
            f"the values of {listed(folded(changed), 3)} are changed, not only moved"
        )
    if merged := [key for key, count in Counter(news.values()).items() if count > 1]:
        raise cannot_place(f"several of its parameters are one in the model: {listed(merged, 3)}")


def _refuse_state_by_position(optimizer: Mapping[Any, Any]) -> None:
    """Refuse what holds only for the very list of parameters that it was saved with."""
    if placing.joint_size(optimizer) is not None:
        raise cannot_place("LBFGS has one history for all of its parameters, which have changed")
    for name, value in optimizer.items():  # a second table, such as Lookahead's `slow_state`
        is_table = name != "state" and isinstance(value, dict) and value
        if is_table and all(type(number) is int for number in value):
            raise cannot_place("it keeps more by position than its state")


def _homes(keys: Groups, mapping: Destinations, wanted: Groups) -> list[int | None]:
    """Return, for each new group, the number of the old group that it is, or None.

    Two groups are the same if they agree in the parameters that both optimizers have. A group
    that has none of those takes the place of one whose parameters have left the model.
    """
    trained = set(flat(wanted))
    before = [trained.intersection(map(mapping.new.get, own)) for own in keys]
    shared, homes = set().union(*before), list[int | None]()
    places = {frozenset(own): at for at, own in enumerate(before)}
    for at, own in enumerate(wanted):
        if members := frozenset(shared.intersection(own)):
            homes.append(places.get(members))
        else:
            is_vacant = len(keys) == len(wanted) and not any(map(mapping.new.get, keys[at]))
            homes.append(at if is_vacant else None)
    return homes


def _progress(source: Settings | None, first: Settings) -> Settings:
    """Return what a new group takes from the `source` of its parameters, as it is no setting."""
    names = ("step", *_SCHEDULE_FREE * ("weight_sum" in first))
    if source is None:  # all groups are in one mode
        return {name: first[name] for name in ["train_mode"] if name in first}
    return {name: source[name] for name in names if name in source}


def _refuse_switched_on(settings: Settings, sources: Sequence[Settings]) -> None:
    """Refuse a new group's setting that needs a state which the old groups did not keep."""
    for name in _WITH_STATE:
        if settings.get(name) and not all(source.get(name) for source in sources):
            why = f"a new group sets {name}, for which no state was saved"
            raise cannot_place(why, f"build the optimizer without {name}")


def _renumber(
    optimizer: dict[Any, Any],
    groups: list[dict[Any, Any]],
    wanted: Groups,
    pasts: Mapping[str, Any],
) -> None:
    """Edit the optimizer, so that these groups list the `wanted` keys, each with its past."""
    old, state, numbers = groups_of(optimizer), optimizer["state"], itertools.count()
    ids = {one for group in old for one in group["params"]}
    is_by_name = any(type(one) is str for one in ids)
    has_names = any("param_names" in group for group in old)
    ids |= set(map(str, ids))
    common = {name: one for name, one in state.items() if type(name) is str and name not in ids}
    state.clear()
    optimizer["param_groups"] = groups
    for group, names in zip(groups, wanted, strict=True):
        group["params"] = list(names) if is_by_name else [next(numbers) for _ in names]
        pairs = zip(group["params"], names, strict=True)
        state.update((number, pasts[name]) for number, name in pairs if name in pasts)
        if has_names:
            group["param_names"] = list(names)
    state.update(common)  # of no parameter, such as MADGRAD's count of steps
