"""Finding which parameter each slot of an optimizer's state belongs to, and where that went."""

import copy
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import Words, is_available, phrase
from ckpttool._base.keys import parent
from ckpttool._conventions.names import OPTIMIZER_SLOTS
from ckpttool._tensor.lazy import AnyTensor, Hollow, Shape
from ckpttool._tensor.tree import walk
from ckpttool._weights.finding import averages
from ckpttool._weights.finding.averages import averaged_copies, placings, possible_parameters
from ckpttool._weights.plan import Plan
from ckpttool._weights.state_dict import StateDict, prefixes_with, tied_groups
from ckpttool._weights.wrappers.detect import without_transparent

Groups = list[list[str]]  # the stored key of each parameter, for each group
Slots = list[list[Shape | None]]  # likewise the shape of each, where its state shows one
Settings = Mapping[Any, Any]  # of one group, such as its `lr`
Item = TypeVar("Item")

_FULL_SLOTS = OPTIMIZER_SLOTS | {"sum", "z"}  # with a value for each of the parameter's
_ONLY_NAMES = {"unwrapped", "renamed", "fitted", "excluded"}  # the reasons that keep values


def cannot_place(why: Words, remedy: Words = "") -> CheckpointError:
    message = phrase("the optimizer's state cannot be put in the model's order: {}", why)
    return CheckpointError(message, code="optimizer-unplaced", hint=or_without(remedy))


def or_without(remedy: Words) -> Words:
    """Return the hint that ends with the way to do without the optimizer's state."""
    name = "{keep_container}" if is_available("keep_container") else "{optimizer}"
    hint = phrase(f"drop {name}, and resume with a new optimizer")
    return phrase("{}; or {}", remedy, hint) if remedy else hint


class Built(NamedTuple):
    """What is known of the optimizer with which training goes on."""

    kind: str  # the name of its class
    groups: Groups  # of the model's keys
    settings: Sequence[Settings]  # for each group, as records
    defaults: Collection[str]  # the names of the settings that its class has
    outside: Mapping[str, Any]  # the records of parameters that are not the model's, by made-up key
    # Of one that a SPEC builds: the same, were the model to list its parameters in a given order,
    # and, given True, were none of them frozen.
    rebuilt: "Callable[[Sequence[str], bool], Built] | None" = None
    has_own_settings: bool = True  # unlike a bare class, which has only its defaults


class Initial(NamedTuple):
    """The values with which the model is built."""

    weights: StateDict
    ties: Sequence[Sequence[str]]

    def value(self, key: str) -> Any:
        if isinstance(value := self.weights.entries[key], Hollow):
            raise CheckpointError(
                f"the model has no initial weights for {key}, which is {value.reason}",
                code="meta-model",
                hint="build the model with memory, and run one batch through any lazy layers",
            )
        return value


class Model(NamedTuple):
    """What is known of the model with which training goes on."""

    parameters: Mapping[str, Any]  # their records, in the order of `parameters()`
    keys: Collection[str]
    ties: Sequence[Sequence[str]]
    bare_keys: Mapping[str, str]
    trained: Collection[str]  # the parameters that are not frozen
    optimizer: Built | None = None
    # Where new layers are to get values. Each call gives new records, so no two sets share memory.
    initial: Callable[[], Initial] | None = None


def groups_of(optimizer: Mapping[Any, Any]) -> list[dict[Any, Any]]:
    groups = optimizer["param_groups"]
    return [group for group in groups if isinstance(group, dict)] if type(groups) is list else []


class Destinations:
    """Maps the stored keys of a set of weights to the parameters of the model that it fits."""

    def __init__(self, plan: Plan, model: Model | None) -> None:
        self.plan, self.model = plan, model
        self.new: dict[str, str | None] = {}  # None for a parameter that the model lacks
        self.fresh: set[str] = set()  # excluded or resized, so that it starts without a past
        self.changed: set[str] = set()
        known: dict[str, bool] = {}
        if model:
            fates = plan.fates()
            names = plan._replace(edits=[e for e in plan.edits if e.destinations]).finals()
            own, keys = set(model.parameters), set(model.keys)
            spelt = {bare: key for key, bare in model.bare_keys.items()}
            tied = {k: first for g in model.ties for first in own.intersection(g) for k in g}
            for key in plan.stored.entries:
                name = names[key] or key
                name = name if name in keys else spelt.get(name, name)
                self.new[key] = new if (new := tied.get(name, name)) in own else None
                reasons = fates[key].reasons if key in fates else ()
                is_gone = key in fates and fates[key].destination is None
                self.fresh.update([key] * (is_gone or "resized" in reasons))
                self.changed.update([key] * (not _ONLY_NAMES.issuperset(reasons)))
                if name in keys and key not in self.changed:
                    known[key] = self.new[key] is not None
        self.old = possible_parameters(plan.stored.entries, known)
        if model:
            self._follow_ties()

    def _follow_ties(self) -> None:
        """Leave each of the model's parameters one old key, which is one whose values it gets."""
        for first, *others in tied_groups(self.plan.stored.entries):
            kept = next((key for key in others if key not in self.fresh and self.new[key]), None)
            if kept and first in self.fresh:
                self.new[first] = self.new[kept]
                self.fresh.remove(first)
        firsts: dict[str | None, str] = {}
        for key in self.old:
            if self.new[key] and key not in self.fresh:
                firsts.setdefault(self.new[key], key)
        # A dropped key may have the name that another one takes.
        taken = [key for key in self.fresh - self.changed if self.new[key] in firsts]
        self.new.update(dict.fromkeys(taken))
        # Copying a state dict, as to the CPU, makes two tensors of a tied one.
        self.old = [
            key
            for key in self.old
            if firsts.get(self.new[key], key) == key or key in self.changed or key in self.fresh
        ]

    def including(self, outside: Mapping[str, Any]) -> "Destinations":
        """Return a mapping in which the weights and the model both end with these parameters."""
        assert self.model
        wider, stored, model = copy.copy(self), self.plan.stored, self.model
        wider.plan = self.plan._replace(stored=stored.but(entries={**stored.entries, **outside}))
        wider.model = model._replace(
            parameters={**model.parameters, **outside}, trained={*model.trained, *outside}
        )
        wider.new = self.new | {key: key for key in outside}
        wider.old = [*dict.fromkeys([*self.old, *outside])]
        return wider

    def shapes(self, count: int) -> dict[str, Shape]:
        """Return the shapes of the old parameters that an optimizer or EMA of `count` may cover."""
        return {key: self.plan.stored.entries[key].shape for key in self._trained(count)}

    def _trained(self, count: int) -> list[str]:
        """Return the old parameters, less frozen or averaged ones if that leaves `count`."""
        copies = {key for one in averaged_copies(self.plan.stored.entries) for key in one.keys}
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


def flat(groups: Sequence[Sequence[Item]]) -> list[Item]:
    return [key for group in groups for key in group]


def states_of(optimizer: Mapping[Any, Any]) -> list[list[dict[Any, Any]]]:
    """Return each parameter's state, by group. A distributed checkpoint numbers them in text."""
    table = optimizer["state"]
    found = ([table.get(x, table.get(str(x))) for x in g["params"]] for g in groups_of(optimizer))
    return [[one if isinstance(one, dict) else {} for one in own] for own in found]


def is_plain(optimizer: Mapping[Any, Any]) -> bool:
    """Whether it has the form of `optimizer.state_dict()`."""
    lists = [group.get("params") for group in groups_of(optimizer)]
    return bool(lists and isinstance(optimizer.get("state"), dict)) and all(
        type(own) is list and all(type(one) in (int, str) for one in own) for own in lists
    )


def by_names(optimizer: Mapping[Any, Any], plan: Plan) -> Groups | None:
    """Return the stored keys that the optimizer names, if it has names and all are this set's."""
    groups = groups_of(optimizer)
    names = [group.get("param_names", group["params"]) for group in groups]
    if not all(type(own) is list and all(type(name) is str for name in own) for own in names):
        return None
    stored = {bare: key for key, bare in plan.rule_keys.items()}
    stored |= {key: key for key in plan.stored.entries}
    if "/" in plan.selected:  # they may start with the prefix that was selected
        start = f"{plan.selected.rpartition('/')[2]}."
        stored = {start + name: key for name, key in stored.items()} | stored

    def key_of(name: str) -> str:
        bare = without_transparent(name)
        return stored.get(name) or stored.get(bare) or stored.get(bare.removeprefix("module."), "")

    found = [list(map(key_of, own)) for own in names]
    if not all(flat(found)):  # the names of a submodule's optimizer
        tails = flat(names)
        fitting = prefixes_with([[name] for name in tails], stored)
        if len({stored[start + tails[0]] for start in fitting}) == 1:
            found = [[stored[fitting[0] + name] for name in own] for own in names]
    sizes_agree = [len(own) for own in found] == [len(group["params"]) for group in groups]
    return found if all(flat(found)) and sizes_agree else None


def slots_of(optimizer: Mapping[Any, Any]) -> Slots:
    return [list(map(_shape, own)) for own in states_of(optimizer)]


def has_values(state: Mapping[Any, Any]) -> bool:
    """Whether a parameter's state has more than a count of steps."""
    rest = [value for name, value in state.items() if name != "step"]
    return any(isinstance(one, AnyTensor) for one in walk(rest))


def is_stateless(states: Iterable[Mapping[Any, Any]]) -> bool:
    """Whether these states hold nothing. Those of SGD without momentum may hold a None."""
    return all(value is None for state in states for value in state.values())


def joint_size(optimizer: Mapping[Any, Any]) -> int | None:
    """Return the size of all parameters together, if they share one state, as in LBFGS."""
    vectors = (state.get("prev_flat_grad") for state in flat(states_of(optimizer)))
    return next((one.numel for one in vectors if isinstance(one, AnyTensor)), None)


def _shape(state: Mapping[Any, Any]) -> Shape | None:
    """Return the shape of a parameter, if its optimizer state shows it."""
    shapes = {name: one.shape for name, one in state.items() if isinstance(one, AnyTensor)}
    if "prev_flat_grad" in shapes:
        return None
    if known := [shape for name, shape in shapes.items() if name in _FULL_SLOTS]:
        return known[0]
    # Adafactor keeps a mean over the rows and one over the columns, with or without that axis.
    if (rows := shapes.get("exp_avg_sq_row")) and (columns := shapes.get("exp_avg_sq_col")):
        return (*rows, columns[-1])
    rest = {shape for shape in shapes.values() if shape}
    if len(set(map(len, rest))) != 1:
        return None
    axes = [set(sizes) - {1} for sizes in zip(*rest, strict=True)]
    return None if any(len(own) > 1 for own in axes) else tuple(max(x, default=1) for x in axes)


def agrees(slots: Slots, keys: Groups, entries: Mapping[str, Any]) -> bool:
    """Whether the groups have as many parameters as keys, and their shapes."""
    return [*map(len, slots)] == [*map(len, keys)] and all(
        shape in (None, getattr(entries[key], "shape", None))
        for shape, key in zip(flat(slots), flat(keys), strict=True)
    )


def in_any_order(
    slots: Slots, shapes: Mapping[str, Shape], known: Mapping[int, str]
) -> Groups | None:
    """Place slots by their shapes. `known` has the keys of some, by their number among all."""
    if (found := averages.in_any_order(flat(slots), shapes, known)) is None:
        return None
    keys = iter(found)
    return [[next(keys) for _ in own] for own in slots]


def unproven_keys(
    optimizer: Mapping[Any, Any], keys: Groups, shapes: Mapping[str, Shape]
) -> list[str]:
    """The keys whose state could be another's, had the optimizer been given a list by hand.

    A vector goes with the matrix of its layer. A norm's go with the matrices around it.
    """
    states = dict(zip(flat(keys), flat(states_of(optimizer)), strict=True))
    shown = {key for key, state in states.items() if _shape(state) is not None}
    counts = Counter(shapes.values())
    matrices = [key for key in shapes if len(shapes[key]) > 1]
    sure = {key for key in shown if counts[shapes[key]] == 1}
    layers = set(map(parent, matrices))
    open_layers = {parent(key) for key in matrices if key not in sure}
    all_differ = bool(matrices) and not any(k in shown and k not in sure for k in matrices)
    neighbours: dict[tuple[int, Shape], list[str]] = {}
    passed = 0
    for key, shape in shapes.items():
        passed += len(shape) > 1
        if len(shape) < 2 and parent(key) not in layers:
            neighbours.setdefault((passed, shape), []).append(key)
        elif len(shape) < 2 and parent(key) not in open_layers:
            sure.add(key)
    if all_differ:
        sure.update(*(own for own in neighbours.values() if len(set(map(parent, own))) == 1))
    sure &= shown
    return [key for key, state in states.items() if key not in sure and has_values(state)]


def in_order(slots: Slots, shapes: Mapping[str, Shape]) -> Iterator[Groups]:
    """Yield the ways in which each group could list some of the keys, in the keys' order.

    If there are several, the shapes do not settle it.
    """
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
    # Nothing shows which layers a group has, unless it spares one kind of vector its decay.
    usual = [
        found
        for found in _by_kind(left, {at: len(slots[at]) for at in ways})
        if not fixed
        and all(placings(slots[at], {key: left[key] for key in found[at]}) for at in ways)
    ]
    for found in usual or [{at: own[end] for at, own in ways.items()} for end in (0, -1)]:
        yield [{**fixed, **found}[at] for at in range(len(slots))]


def _by_kind(
    shapes: Mapping[str, Shape], sizes: Mapping[int, int]
) -> Iterator[dict[int, list[str]]]:
    biases = {key for key in shapes if key.endswith("bias")}
    vectors = {key for key, shape in shapes.items() if len(shape) < 2}
    layers = set(map(parent, shapes.keys() - vectors))
    norms = {key for key in vectors if parent(key) not in layers}
    if len(sizes) != 2 or sum(sizes.values()) != len(shapes):
        return
    for order, spared in itertools.product(itertools.permutations(sizes), (biases, vectors, norms)):
        if len(spared) == sizes[order[0]]:
            halves = (
                [key for key in shapes if (key in spared) == is_in] for is_in in (True, False)
            )
            yield dict(zip(order, halves, strict=True))
