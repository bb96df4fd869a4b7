"""What every operation returns: one result, shown as text, as JSON and in a notebook."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import Call, Reader, read_by
from ckpttool._base.notes import Note
from ckpttool._base.text import counted, printable


class Result:
    """What an operation found or did. ``str()`` gives its report.

    Attributes:
        ok: False where the command would exit with 1.
        notes: The steps that were taken, and the doubts.
    """

    if TYPE_CHECKING:  # a field or a property of each result

        @property
        def ok(self) -> bool: ...

        @property
        def notes(self) -> Sequence[Note]: ...

    _call: Call | None = None  # that made it, which its hints may repeat

    def _lines(self) -> list[str]:
        """The report, for the present reader."""
        raise NotImplementedError

    def _all_lines(self) -> list[str]:
        """The report with nothing left out."""
        return self._lines()

    def _json(self) -> dict[str, Any]:
        """Field by field, so that no internal name becomes a promise by accident."""
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        """Return the ``result`` that the command prints with ``--json``."""
        with read_by(Reader(True, self._call)):
            return dict(finite(self._json()))

    def __str__(self) -> str:
        with read_by(Reader(False, self._call)):
            return "\n".join(map(printable, self._lines()))

    def _repr_html_(self) -> str:
        import html

        return f"<pre>{html.escape(str(self))}</pre>"  # keys come from strangers' files

    def __repr__(self) -> str:
        return f"<{type(self).__name__} ok={self.ok}, {counted(len(self.notes), 'note')}>"

    def __bool__(self) -> bool:
        return self.ok


class SomeFailed(CheckpointError):
    """Some of many inputs failed. `result` tells of all, and `errors` has the first causes."""

    def __init__(self, message: str, result: Result, errors: Sequence[CheckpointError]) -> None:
        super().__init__(message, code="some-failed")
        self.result, self.errors = result, errors

    def __str__(self) -> str:
        return "\n".join([super().__str__(), *map(str, self.errors)])


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings that `float()` reads."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    return [finite(item) for item in value] if isinstance(value, (list, tuple)) else value
