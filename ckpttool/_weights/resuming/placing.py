"""Finding which parameter each slot of an optimizer's state belongs to, and where that went."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool._conventions.names import OPTIMIZER_SLOTS
from ckpttool._tensor.lazy import AnyTensor, Shape
from ckpttool._weights.finding.averages import averaged_copies
from ckpttool._weights.finding.parameters import placings, possible_parameters
from ckpttool._weights.plan import Plan
from ckpttool._weights.wrappers.detect import without_transparent

Groups = list[list[str]]  # the stored key of each parameter, for each group

_ONLY_NAMES = {"unwrapped", "renamed", "fitted", "excluded"}  # the reasons that keep values


class Model(NamedTuple):
    """What is known of the model with which training goes on."""

    parameters: Mapping[str, Any]  # their records, in the order of `parameters()`
    keys: Collection[str]
    ties: Sequence[Sequence[str]]
    bare_keys: Mapping[str, str]
    trained: Collection[str]  # the parameters that are not frozen


def groups_of(optimizer: Mapping[Any, Any]) -> list[dict[Any, Any]]:
    groups = optimizer["param_groups"]
    return [group for group in groups if isinstance(group, dict)] if type(groups) is list else []


class Destinations:
    """From a set's stored keys to the parameters of the model that its plan fits."""

    def __init__(self, plan: Plan, model: Model | None) -> None:
        self.plan, self.model = plan, model
        self.new: dict[str, str | None] = {}  # None for a parameter that the model lacks
        self.fresh: set[str] = set()  # excluded, so that the model's own starts without a past
        self.changed: set[str] = set()
        known: dict[str, bool] = {}
        if model:
            fates = plan.fates()
            names = plan._replace(edits=[e for e in plan.edits if e.destinations]).fates()
            own, keys = set(model.parameters), set(model.keys)
            spelt = {bare: key for key, bare in model.bare_keys.items()}
            tied = {k: first for g in model.ties for first in own.intersection(g) for k in g}
            for key in plan.stored.entries:
                name = (names[key].destination if key in names else key) or key
                name = name if name in keys else spelt.get(name, name)
                self.new[key] = new if (new := tied.get(name, name)) in own else None
                reasons = fates[key].reasons if key in fates else ()
                self.fresh.update([key] * (key in fates and fates[key].destination is None))
                self.changed.update([key] * (not _ONLY_NAMES.issuperset(reasons)))
                if name in keys and key not in self.changed:
                    known[key] = self.new[key] is not None
        self.old = possible_parameters(plan.stored.entries, known)

    def trained(self, count: int) -> list[str]:
        """The old parameters; without frozen ones and an average's, if that leaves this many."""
        copies = {key for copy in averaged_copies(self.plan.stored.entries) for key in copy.keys}
        own = self.model.trained if self.model else ()
        frozen = {key for key in self.old if (new := self.new.get(key)) and new not in own}
        options = (
            [key for key in self.old if key not in gone]
            for gone in (frozen, copies, frozen | copies)
        )
        return next((keys for keys in options if len(keys) == count), self.old)

    @property
    def is_needless(self) -> bool:
        """Whether every parameter is where it was."""
        is_same = self.model and [self.new[key] for key in self.old] == list(self.model.parameters)
        return bool(is_same) and (self.fresh | self.changed).isdisjoint(self.old)


def flat(groups: Groups) -> list[str]:
    return [key for group in groups for key in group]


def readings_of(optimizer: Mapping[Any, Any], mapping: Destinations) -> Iterator[Groups]:
    """Ways in which the groups may be this set's parameters. Several mean that it is open."""
    groups, plan = groups_of(optimizer), mapping.plan
    names = [group.get("param_names", group["params"]) for group in groups]
    if all(type(own) is list and all(type(name) is str for name in own) for own in names):
        stored = {bare: key for key, bare in plan.rule_keys.items()}
        stored |= {key: key for key in plan.stored.entries}

        def key_of(name: str) -> str:
            bare = without_transparent(name)
            return (
                stored.get(name) or stored.get(bare) or stored.get(bare.removeprefix("module."), "")
            )

        found = [list(map(key_of, own)) for own in names]
        if not all(flat(found)):  # the names of a submodule's optimizer
            tails = [name for own in names for name in own]
            starts = (key[: -len(tails[0])] for key in stored if key.endswith(f".{tails[0]}"))
            fitting = [s for s in starts if all(s + name in stored for name in tails)]
            if len({stored[start + tails[0]] for start in fitting}) == 1:
                found = [[stored[fitting[0] + name] for name in own] for own in names]
        sizes_agree = [len(own) for own in found] == [len(group["params"]) for group in groups]
        if all(flat(found)) and sizes_agree:
            yield found
            return
    if plan.is_ordered:
        slots = [[_shape(optimizer["state"].get(one)) for one in g["params"]] for g in groups]
        keys = mapping.trained(sum(map(len, slots)))
        yield from _by_shapes(slots, {key: plan.stored.entries[key].shape for key in keys})


def _shape(state: Any) -> Shape | None:
    """That of the parameter, if its state has a tensor for each of its values."""
    tensors = {
        k: v
        for k, v in (state if isinstance(state, dict) else {}).items()
        if isinstance(v, AnyTensor)
    }
    return next((v.shape for k, v in tensors.items() if k in OPTIMIZER_SLOTS or k == "sum"), None)


def _by_shapes(slots: list[list[Shape | None]], shapes: Mapping[str, Shape]) -> Iterator[Groups]:
    """Each group lists some of the parameters, in their order, and no two share one."""
    fixed: dict[int, list[str]] = {}
    left, ways = dict(shapes), {0: [[""]]}
    while ways:
        ways = {at: placings(own, left) for at, own in enumerate(slots) if at not in fixed}
        if not all(ways.values()):
            return
        if (at := next((at for at, own in ways.items() if len(own) == 1), None)) is None:
            break
        fixed[at] = ways[at][0]
        for key in fixed[at]:
            del left[key]
    if not ways:
        yield [fixed[at] for at in range(len(slots))]
        return
    # Nothing shows which layers a group has, unless it spares biases or all vectors their decay.
    usual = [
        found
        for found in _by_kind(left, {at: len(slots[at]) for at in ways})
        if all(placings(slots[at], {key: left[key] for key in found[at]}) for at in ways)
    ]
    for found in usual or [{at: own[end] for at, own in ways.items()} for end in (0, -1)]:
        yield [{**fixed, **found}[at] for at in range(len(slots))]


def _by_kind(
    shapes: Mapping[str, Shape], sizes: Mapping[int, int]
) -> Iterator[dict[int, list[str]]]:
    biases = {key for key in shapes if key.endswith("bias")}
    vectors = {key for key, shape in shapes.items() if len(shape) < 2}
    if len(sizes) != 2 or sum(sizes.values()) != len(shapes):
        return
    for order, spared in itertools.product(itertools.permutations(sizes), (biases, vectors)):
        if len(spared) == sizes[order[0]]:
            halves = (
                [key for key in shapes if (key in spared) == is_in] for is_in in (True, False)
            )
            yield dict(zip(order, halves, strict=True))
