"""The public result of a comparison, and the error that carries one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from ckpttool._base.errors import CheckpointError
from ckpttool._base.notes import Note
from ckpttool._base.text import as_html
from ckpttool._diff import report
from ckpttool._diff.changes import Change, Findings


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
    _findings: Findings

    def __str__(self) -> str:
        return report.for_python(self._findings)

    def _repr_html_(self) -> str:
        return as_html(str(self))

    def __repr__(self) -> str:
        return f"<Diff ok={self.ok}, {len(self.changes)} changes, {len(self.notes)} notes>"

    def __bool__(self) -> NoReturn:
        raise TypeError("a Diff could be true for 'matches' or for 'differs': use .ok or .changes")


def public(findings: Findings) -> Diff:
    return Diff(ok=findings.ok, changes=findings.changes, notes=findings.notes, _findings=findings)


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
