"""What a command hands back to be printed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckpttool._base.notes import Note


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    """`result` and `lines` are functions, since a run needs only one of them."""

    ok: bool  # false exits 1
    result: Callable[[], Mapping[str, Any]]  # for --json
    lines: Callable[[], Sequence[str]]  # the report, with the notes where they belong in it
    notes: Sequence[Note] = field(default_factory=list)
    silent: bool = False  # another process reports, as rank 0 does under torchrun
