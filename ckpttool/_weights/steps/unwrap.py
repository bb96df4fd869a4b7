"""The step that takes wrappers out of keys."""

from dataclasses import dataclass

from ckpttool._weights.rules import KeyRules
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Applied, Step, edits_of
from ckpttool._weights.wrappers.detect import unwrap


@dataclass(frozen=True, eq=False)
class Unwrap(Step):
    """Remove the wrappers that the keys give evidence of: `module.fc.bias` becomes `fc.bias`.

    What there is to say of it depends on later steps, so its notes come from `wrappers.wording`.
    """

    name = "unwrap"
    precedes_rules = True
    reasons = ("unwrapped",)

    keep_averaged: bool = False  # AveragedModel's own level, which resuming needs

    @classmethod
    def from_rules(cls, rules: KeyRules) -> "Unwrap | None":
        return cls(rules.keep_averaged) if rules.unwrap else None

    def apply(self, state: StateDict) -> Applied:
        found = unwrap(state, keep_averaged=self.keep_averaged)
        return Applied(found.weights, edits_of(self, state, found.moves) if found.wrappers else ())
