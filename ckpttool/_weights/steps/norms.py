"""The step that folds BatchNorms into the layers before them."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool._base.keys import GlobSet, join, leaf, parent
from ckpttool._conventions.norms import COUNTER, MEAN, VARIANCE
from ckpttool._io.registry import keeps_order
from ckpttool._weights.recipes.fields import Fields
from ckpttool._weights.recipes.names import Rule, as_is, families
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import (
    Applied,
    Binder,
    Bound,
    RecipeStep,
    Step,
    Unsuited,
    one_after_another,
)
from ckpttool._weights.steps.keys import Drop
from ckpttool._weights.steps.rebuild import Rebuild, rebuilds
from ckpttool._weights.transforms.base import Task
from ckpttool._weights.transforms.joins import Zeros
from ckpttool._weights.transforms.norms import NormFold, eps_in

Pairs = Sequence[tuple[str, str]]  # each norm's path, with that of its layer


@dataclass(frozen=True, eq=False)
class FoldNorms(Step):
    """`conv.weight` and all of `bn` become `conv.weight` and `conv.bias`."""

    name = "fold-norms"
    reasons = ("folded",)

    transform: NormFold
    pairs: Pairs

    def apply(self, state: StateDict) -> Applied:
        entries, biases, tasks = state.entries, [], []
        if len({layer for _, layer in self.pairs}) < len(self.pairs):
            raise Unsuited("two norms would go into one layer")
        for norm, layer in self.pairs:
            weight, bias = own = join(layer, "weight"), join(layer, "bias")
            statistics = join(norm, MEAN), join(norm, VARIANCE)
            if lacking := [key for key in (weight, *statistics) if key not in entries]:
                raise Unsuited(f"there is no {lacking[0]}")
            if bias not in entries:
                biases.append(
                    (Task((weight,), own), Zeros(getattr(entries[statistics[0]], "numel", 1)))
                )
            affine = itertools.takewhile(
                entries.__contains__, (join(norm, n) for n in ("weight", "bias"))
            )
            tasks.append(Task((*own, *statistics, *affine), own))
        counters = tuple(key for norm, _ in self.pairs if (key := join(norm, COUNTER)) in entries)
        done = [Applied(state)]
        for step in (*rebuilds(biases), Rebuild(self.transform, tasks), Drop(counters)):
            done.append(step.apply(done[-1].state))
        return one_after_another(state, done)

    def in_recipe(self, state: StateDict) -> list[RecipeStep]:
        settings = {"kind": "batchnorm", "eps": self.transform.eps}
        settings |= {"dim": self.transform.dim} if self.transform.dim else {}
        names = []
        for family in families(list(self.pairs)):
            is_exact = set(_named(Rule(family.pattern[0], family.pattern[1:]), state)) == {
                *family.rows
            }
            names += [family.pattern] if is_exact else [as_is(row).pattern for row in family.rows]
        return [{"fold": norm, "into": layer, **settings} for norm, layer in names]

    @staticmethod
    def read(fields: Fields) -> Binder:
        if (dim := fields.integer("dim")) not in (0, 1):
            raise Unsuited("dim is 0, or 1 for a transposed convolution")
        transform, names = NormFold(eps_in(fields), dim), fields.texts("fold")
        rule = Rule(fields.text("fold"), [fields.text("into")]) if fields.has("into") else None

        def bind(state: StateDict) -> Bound:
            globs = GlobSet(names)
            pairs = list(_named(rule, state) if rule else _in_order(globs, state))
            unmatched = (
                names * (not pairs) if rule else [g for g in names if g not in globs.matched]
            )
            return Bound(FoldNorms(transform, pairs), unmatched)

        return bind


def _norms(entries: Mapping[str, Any]) -> list[str]:
    return [parent(key) for key in entries if leaf(key) == VARIANCE]


def _named(rule: Rule, state: StateDict) -> Iterator[tuple[str, str]]:
    for norm, found in rule.matches(_norms(state.entries)):
        if not found.get(""):
            yield norm, rule.new_keys(norm, found)[0]


def _in_order(globs: GlobSet, state: StateDict) -> Iterator[tuple[str, str]]:
    """Each norm that the globs name, with the layer that the file has just before it."""
    modules, norms = list(dict.fromkeys(map(parent, state.entries))), set(_norms(state.entries))
    is_ordered = not state.origin or keeps_order(state.origin.weights_format)
    layers = {path for path in modules if _outputs(state, path)}
    for at, norm in enumerate(modules):
        if norm in norms and sum(map(globs, (norm, join(norm, VARIANCE)))):
            row = [*itertools.takewhile(layers.__contains__, reversed(modules[:at]))]
            if not is_ordered or not row or not _surely_feeds(row, norm, state):
                raise Unsuited(
                    f"the file does not show the layer before {norm}; name it with `into`"
                )
            yield norm, row[0]


def _outputs(state: StateDict, layer: str) -> int | None:
    shape: Sequence[int] = getattr(state.entries.get(join(layer, "weight")), "shape", ())
    return shape[0] if len(shape) > 1 else None


def _surely_feeds(row: Sequence[str], norm: str, state: StateDict) -> bool:
    """Whether nothing speaks against the first of `row`, the layers before a norm, nearest first.

    A gap in a Sequential's numbers is a layer without weights, such as a ReLU.
    """
    ours, theirs = (re.findall(r"\d+", leaf(path)) for path in (row[0], norm))
    if leaf(row[0]).isdecimal() and leaf(norm).isdecimal():
        return parent(row[0]) == parent(norm) and int(ours[0]) + 1 == int(theirs[0])
    rivals = (
        one
        for one in row[1:]
        if parent(one) == parent(norm) and _outputs(state, one) == _outputs(state, row[0])
    )
    return bool(ours and ours == theirs) or not any(rivals)
