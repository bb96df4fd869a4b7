"""What a comparison finds, as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ckpttool._base.notes import Note
from ckpttool._base.options import Option
from ckpttool._weights.steps.base import Step

Kind = Literal["missing", "unexpected", "shape", "dtype", "value"]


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
    """One explanation for a group of changes."""

    code: str
    message: str
    keys: Sequence[str]
    remedy: Sequence[Step] = ()  # the steps that would mend it
    advice: str | None = None

    @property
    def options(self) -> list[Option]:
        return [option for step in self.remedy for option in step.options()]


@dataclass(frozen=True, slots=True, kw_only=True)
class Findings:
    """All that a comparison of a with b found. `Diff` is its public face."""

    ok: bool
    changes: Sequence[Change]
    notes: Sequence[Note]
    a: str
    b: str
    keys: int  # on either side
    values_compared: bool
    causes: Sequence[Cause] = ()
    sizes: Mapping[str, int] = field(default_factory=dict)  # elements of each compared tensor
    is_as_stored: bool = True  # whether a needed no step first
