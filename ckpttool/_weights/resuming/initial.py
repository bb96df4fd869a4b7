"""Giving new layers the model's initial weights, so that a trainer's strict load passes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool._base.keys import ancestors, folded
from ckpttool._base.notes import Note
from ckpttool._base.text import listed
from ckpttool._weights.finding import select
from ckpttool._weights.plan import Plan
from ckpttool._weights.resuming.placing import Destinations, Initial, Model
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Applied, Step, replacing
from ckpttool._weights.steps.complete import AddVersions


@dataclass(frozen=True, eq=False)
class AddInitial(Step):
    """Add the keys that only the model has values for."""

    name = "add-initial"

    values: Mapping[str, Any]

    def apply(self, state: StateDict) -> Applied:
        return replacing(self, state, self.values)

    def saved(self) -> dict[str, Any]:
        return {"keys": list(self.values)}


def with_initial_weights(fitted: Sequence[tuple[Plan, Model]], name: str) -> list[Plan]:
    """Return each plan with a value for every key of its model.

    A set that is only a part of another, such as an average of the trained layers, gets values
    only for the layers that it had.
    """
    mappings = [Destinations(plan, model) for plan, model in fitted]
    _refuse_other_models(mappings, name)
    stored = [set(filter(None, mapping.new.values())) for mapping in mappings]
    every, plans = set().union(*stored), []
    for (plan, model), own in zip(fitted, stored, strict=True):
        keys = [key for key in model.keys if key not in plan.weights.entries]
        if own != every:
            names = {final or key for key, final in plan.finals().items()}
            keys = [key for key in keys if key in own or key in names]
        plans.append(_filled(plan, keys, model.initial()) if keys and model.initial else plan)
    return plans


def _refuse_other_models(mappings: Sequence[Destinations], name: str) -> None:
    """Refuse sets whose replaced layers differ in size, as an actor's and a critic's do."""
    shapes: dict[str, Any] = {}
    for mapping in mappings:
        for key in mapping.old:
            shape, new = mapping.plan.stored.entries[key].shape, mapping.new[key]
            if new and key not in mapping.changed and shapes.setdefault(new, shape) != shape:
                paths = [one.plan.selected for one in mappings]
                raise select.ambiguous(name, paths, "select", f" that differ in the shape of {new}")


def _filled(plan: Plan, keys: Sequence[str], initial: Initial) -> Plan:
    entries, saved = plan.weights.entries, plan.weights.metadata
    kept = {
        key: entries[one] for own in initial.ties for one in own if one in entries for key in own
    }
    values = {key: kept[key] if key in kept else initial.value(key) for key in keys}
    new = [key for key in keys if key not in kept]
    # A replaced module has the model's version, unless some of its keys stay.
    paths = {path for key in new for path in ancestors(key)}
    paths -= {"", *(path for key in entries for path in ancestors(key))}
    versions = {
        path: one for path, one in (initial.weights.metadata or {}).items() if path in paths
    }
    plan = plan.then([AddInitial(values), AddVersions({} if saved is None else versions)])
    message = f"took the model's initial weights for {listed(folded(new), 6)}"
    return plan.noting(*[Note("initial-weights", message)] * bool(new))
