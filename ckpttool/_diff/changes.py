"""The result of a comparison."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

from ckpttool._base.errors import CheckpointError
from ckpttool._base.notes import Note
from ckpttool._tensor.lazy import AnyTensor, Composite, LazyTensor
from ckpttool._tensor.tree import describe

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


def summary(value: Any) -> dict[str, Any]:
    """A value as `Change.a` and `Change.b` give it."""
    if type(value) is LazyTensor:
        return {"dtype": value.dtype.name, "shape": list(value.shape)}
    if not isinstance(value, AnyTensor):
        return {"value": describe(value)}
    shape = None if value.shape is None else list(value.shape)
    layout = {"layout": value.layout} if isinstance(value, Composite) else {}
    return {"dtype": value.dtype and value.dtype.name, "shape": shape, **layout}


@dataclass(frozen=True, slots=True, kw_only=True)
class Cause:
    """One explanation for a group of changes."""

    code: str
    message: str
    keys: Sequence[str]
    flags: Sequence[str] = ()  # command-line words that would mend it
    advice: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Details:
    """What the report shows beyond the public fields."""

    a: str
    b: str
    keys: int  # on either side
    values_compared: bool
    causes: Sequence[Cause] = ()
    sizes: Mapping[str, int] = field(default_factory=dict)  # elements of each compared tensor


@dataclass(frozen=True, slots=True, kw_only=True, eq=False, repr=False)
class Diff:
    """What differs between a and b, the reference. ``str()`` gives the report.

    Attributes:
        ok: With values compared, that nothing differs. Without, that a would load into b.
        changes: A `Change` for each key that differs.
        notes: What was done to either side first, and doubts. Each has ``code`` and ``message``.
    """

    ok: bool
    changes: Sequence[Change]
    notes: Sequence[Note]
    _details: Details

    def __str__(self) -> str:
        from ckpttool._diff import report

        return report.full_text(self)

    def __repr__(self) -> str:
        return f"<Diff ok={self.ok}, {len(self.changes)} changes, {len(self.notes)} notes>"

    def __bool__(self) -> NoReturn:
        raise TypeError("a Diff could be true for 'matches' or for 'differs': use .ok or .changes")


class MismatchError(CheckpointError):
    """The weights do not fit.

    Attributes:
        diff: What differs, and why.
    """

    def __init__(
        self, message: str, *, diff: Diff, code: str = "mismatch", hint: str | None = None
    ) -> None:
        super().__init__(message, code=code, hint=hint)
        self.diff = diff

    def __str__(self) -> str:
        return f"{super().__str__()}\n\n{self.diff}"
