"""The steps that only change keys: unwrapping, renaming and leaving out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.hints import Words, option, phrase, spelt
from ckpttool._base.keys import GlobSet, folded, globs_for
from ckpttool._base.notes import Note
from ckpttool._base.options import Option
from ckpttool._base.text import counted, listed
from ckpttool._weights.rules import KeyRules, RenameRule
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import (
    Applied,
    Binder,
    Bound,
    RecipeStep,
    Step,
    Unsuited,
    edits_of,
    moving,
    one_or_list,
)
from ckpttool._weights.wrappers.detect import unwrap

# Every command imports this module, and few need the recipes' modules, so those are imported late.
if TYPE_CHECKING:
    from ckpttool._weights.recipes.fields import Fields
    from ckpttool._weights.recipes.names import Rule


@dataclass(frozen=True, eq=False, repr=False)
class Exclude(Step):
    """Leave out the keys that any glob matches, such as `head.*`."""

    name = "exclude"
    reasons = ("excluded",)

    globs: tuple[str, ...]
    # Whether a target's keys that match, and that no later step makes, keep their own values.
    # Where the user's rules ask for the step, the target has lost those keys already.
    spares: bool = False

    @classmethod
    def from_rules(cls, rules: KeyRules) -> "Exclude | None":
        return cls(tuple(rules.excludes)) if rules.excludes else None

    @classmethod
    def just(cls, keys: Sequence[str], among: Iterable[str]) -> "Exclude":
        """Return the step that excludes all of `keys`, and no other key of `among`."""
        return cls(tuple(globs_for(keys, among)), spares=True)

    def apply(self, state: StateDict) -> Applied:
        globs = GlobSet(self.globs)
        done = moving(self, state, {key: key for key in state.entries if not globs(key)})
        notes = excluded_notes([edit.sources[0] for edit in done.edits])
        if self.spares:
            return done._replace(notes=notes, spared=self.globs)
        return done._replace(notes=notes, matched=frozenset(globs.matched))

    def saved(self) -> dict[str, Any]:
        return {"globs": self.globs}

    def options(self) -> list[Option]:
        return [Option("exclude", (text,)) for text in self.globs]

    def in_recipe(self, state: StateDict) -> list[RecipeStep]:
        return exclude_steps(self.globs, state.entries)

    @staticmethod
    def read(fields: "Fields") -> Binder:
        step = Exclude(tuple(fields.texts("exclude")), spares=True)
        return lambda state: Bound(step, _unmatched(step.globs, state.entries))


@dataclass(frozen=True, eq=False, repr=False)
class Drop(Step):
    """Leave out exactly these keys, where a target settles which they are."""

    name = "drop"

    keys: tuple[str, ...]
    reasons: tuple[str, ...] = ("fitted",)

    def apply(self, state: StateDict) -> Applied:
        gone = set(self.keys)
        return moving(self, state, {key: key for key in state.entries if key not in gone})

    def saved(self) -> dict[str, Any]:
        return {"keys": self.keys}

    def in_recipe(self, state: StateDict) -> list[RecipeStep]:
        return exclude_steps(globs_for(self.keys, state.entries), state.entries)


def _unmatched(globs: Sequence[str], keys: Iterable[str]) -> list[str]:
    matcher = GlobSet(globs)
    for key in keys:
        matcher(key)
    return [glob for glob in globs if glob not in matcher.matched]


def exclude_steps(globs: Sequence[str], keys: Iterable[str]) -> list[RecipeStep]:
    """Return a recipe's steps that exclude these globs.

    A glob that matches none of `keys` is there for a target's own keys, so its step is optional.
    """
    unmatched, steps = set(_unmatched(globs, keys)), []
    for extra in ({}, {"optional": True}):
        if own := [glob for glob in globs if (glob in unmatched) == bool(extra)]:
            steps.append({"exclude": one_or_list(own), **extra})
    return steps


def excluded_notes(keys: Sequence[str]) -> list[Note]:
    if not keys:
        return []
    return [Note("excluded", f"excluded {counted(len(keys), 'key')}: {listed(folded(keys))}")]


def how_to_exclude(keys: Sequence[str], among: Iterable[str]) -> Words:
    """Return the options that exclude just these keys, for a hint."""
    return spelt(Exclude.just(keys, among).options())


@dataclass(frozen=True, eq=False, repr=False)
class Rename(Step):
    """Rename by rules: with `("old", "new")`, `old.0.bias` becomes `new.0.bias`."""

    name = "rename"
    reasons = ("renamed",)

    rules: tuple[RenameRule, ...]

    @classmethod
    def from_rules(cls, rules: KeyRules) -> "Rename | None":
        return cls(tuple(rules.renames)) if rules.renames else None

    def apply(self, state: StateDict) -> Applied:
        from ckpttool._weights.recipes.names import rename

        moves, unmatched = rename(list(map(_checked, self.rules)), state.entries)
        done = moving(self, state, {key: moves.get(key, key) for key in state.entries})
        notes = [
            Note("renamed", f"renamed {counted(len(done.edits), 'key')}, such as {old} to {new}")
            for (old,), (new,), _ in done.edits[:1]
        ]
        matched = frozenset(self.rules).difference(self.rules[number] for number in unmatched)
        return done._replace(notes=notes, matched=matched)

    def options(self) -> list[Option]:
        return [Option("rename", rule) for rule in self.rules]

    def in_recipe(self, state: StateDict) -> list[RecipeStep]:
        from ckpttool._weights.recipes import names, renaming

        return renaming.rename_step(list(map(names.as_pattern, self.rules)))


def _checked(rule: RenameRule) -> "Rule":
    """Compile a rule that the user gave, or refuse it."""
    from ckpttool._weights.recipes.names import Rule

    old, new = rule
    if not old.removesuffix("."):
        hint = phrase("to add a prefix, use {}", option("rename", "re:^", f"{new.rstrip('.')}."))
        raise bad_argument(phrase("{rename} needs a non-empty OLD"), hint)
    try:
        return Rule.of_option(rule)
    except Unsuited as error:
        given = option("rename", *rule)
        raise CheckpointError(
            phrase("{} is not a valid regular expression: {}", given, error.__cause__),
            code="bad-rule",
            hint="see Python's `re` module; quote the rule so that the shell leaves it alone",
        ) from None


@dataclass(frozen=True, eq=False, repr=False)
class Move(Step):
    """Rename many keys at once, each to the name that a target has for it."""

    name = "move"

    keys: Mapping[str, str]
    reasons: tuple[str, ...] = ("fitted",)
    rules: Sequence[RenameRule] = ()  # for the `rename` option, if a diff advises that

    def apply(self, state: StateDict) -> Applied:
        return moving(self, state, {key: self.keys.get(key, key) for key in state.entries})

    def saved(self) -> dict[str, Any]:
        return {"keys": self.keys}

    def in_recipe(self, state: StateDict) -> list[RecipeStep]:
        from ckpttool._weights.recipes.renaming import FoldedRules, prefix_rules

        if not (moves := {old: new for old, new in self.keys.items() if old != new}):
            return []
        rules = prefix_rules(moves, [key for key in state.entries if key not in moves])
        return FoldedRules(rules, state.entries).in_recipe()

    @staticmethod
    def read(fields: "Fields") -> Binder:
        from ckpttool._weights.recipes.names import Rule, rename

        rules = [Rule(old, [new]) for old, new in fields.pairs()]

        def bind(state: StateDict) -> Bound:
            moves, unmatched = rename(rules, state.entries)
            return Bound(Move(moves, Rename.reasons), [rules[at].source for at in unmatched])

        return bind


@dataclass(frozen=True, eq=False, repr=False)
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
