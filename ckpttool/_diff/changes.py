"""What a comparison finds, as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ckpttool._base.hints import Words, phrase, said_as_hint
from ckpttool._base.options import Option
from ckpttool._weights.steps.base import Step

Kind = Literal["missing", "unexpected", "shape", "dtype", "value"]
Certainty = Literal["proven", "likely", "guess"]

# The advice for a guess.
SETTLE = phrase("`{port}` settles it; or choose a reading in the file that {save_recipe} writes")


@dataclass(frozen=True, slots=True, kw_only=True)
class Change:
    """How one key differs. Each key has at most one, of the first kind that applies.

    Attributes:
        key: The key, after normalizing.
        kind: ``missing`` (only in b), ``unexpected`` (only in a), ``shape``, ``dtype``, ``value``.
        a: ``{"dtype", "shape"}`` for a tensor, ``{"value"}`` for anything else, None if absent.
        b: The same for the reference.
        max_abs: The largest ``|a - b|``, where numbers were compared and differ.
        rel_l2: ``||a - b|| / ||b||``, likewise.
    """

    key: str
    kind: Kind
    a: Mapping[str, Any] | None = None
    b: Mapping[str, Any] | None = None
    max_abs: float | None = None
    rel_l2: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Cause:
    """One explanation for a group of changes. The remedies of a diff work one after the other."""

    code: str
    message: str
    keys: Sequence[str]
    certainty: Certainty = "likely"
    remedy: Sequence[Step] = ()  # the steps that would mend it; for a guess, its first reading
    lossy: bool = False  # the remedy drops or changes trained values, or leaves a layer untrained
    adapts: bool = False  # it is lossy in a way that transfer learning means
    # The remedy as options and as a recipe's steps, where it is no guess and can be said so.
    options: Sequence[Option] = ()
    steps: Sequence[Mapping[str, Any]] = ()
    alternatives: Sequence[tuple[str, Sequence[Step]]] = ()  # words, and steps after the remedy
    hint: Words | None = None

    @property
    def advice(self) -> str | None:
        """What to do where the steps do not settle it."""
        return said_as_hint(self.hint)

    def is_taken(self, *, adapt: bool) -> bool:
        """Whether `auto` takes the remedy, or with `adapt`, whether that does."""
        is_wanted = not self.lossy or (adapt and self.adapts)
        return bool(self.remedy) and self.certainty != "guess" and is_wanted
