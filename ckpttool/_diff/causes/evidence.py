"""The changes that still await an explanation, and what is known about both sides."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckpttool._diff.changes import Cause, Change, Kind
from ckpttool._diff.structure import kind_of_change
from ckpttool._tensor.lazy import Shape
from ckpttool._weights.steps.base import Step
from ckpttool._weights.steps.exclude import Exclude


@dataclass(slots=True, kw_only=True)
class Evidence:
    a: Mapping[str, Any]
    b: Mapping[str, Any]
    changes: dict[str, Change]  # each explanation takes its own away
    a_name: str
    b_name: str
    is_target: bool
    read_values: bool  # equal bytes may serve as evidence
    a_rule_keys: Mapping[str, str]  # keys as a rename sees them, where that differs
    b_rule_keys: Mapping[str, str]
    causes: list[Cause] = field(default_factory=list)
    # A key as a suggested rename would leave it -> the changes that it stands for.
    stands_for: dict[str, list[str]] = field(default_factory=dict)

    def keys(self, kind: Kind) -> list[str]:
        return [key for key, change in self.changes.items() if change.kind == kind]

    def is_a(self, key: str, kind: Kind) -> bool:
        return key in self.changes and self.changes[key].kind == kind

    def explain(
        self,
        code: str,
        message: str,
        keys: Iterable[str],
        *,
        remedy: Sequence[Step] = (),
        advice: str | None = None,
    ) -> None:
        """Record a cause for those of `keys` that no earlier cause has taken."""
        taken = [key for key in keys if self.changes.pop(key, None)]
        if self.stands_for:
            taken = [stored for key in taken for stored in self.stands_for.get(key, [key])]
        if taken:
            self.causes.append(
                Cause(code=code, message=message, keys=taken, remedy=remedy, advice=advice)
            )

    def assume(self, moves: Mapping[str, str]) -> None:
        """Go on as if the suggested renames were applied, so that all remedies work together."""
        carried = {old: new for old, new in moves.items() if self.changes.pop(old, None)}
        self.a = {moves.get(key, key): value for key, value in self.a.items()}
        for old, new in carried.items():
            self.stands_for[new] = [old, new] if new in self.changes else [old]
            kind = kind_of_change(self.a[new], self.b[new]) if new in self.b else "unexpected"
            self.changes[new] = Change(key=new, kind=kind or "value")

    def stored(self, keys: Iterable[str]) -> list[str]:
        """Keys as they were before `assume`, which is how the user knows them."""
        return [self.stands_for.get(key, [key])[0] for key in keys]

    def mostly_matches(self) -> bool:
        """Whether the two sides are one model, give or take."""
        return 2 * sum(key in self.b for key in self.a) >= min(len(self.a), len(self.b))

    def excluding(self, keys: Sequence[str]) -> list[Step]:
        return [Exclude.just(keys, {**self.a, **self.b})]


def shape_of(value: Any) -> Shape | None:
    return getattr(value, "shape", None)
