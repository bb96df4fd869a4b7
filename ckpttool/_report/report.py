"""What a command hands back to be printed."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool._base.notes import Note


class Report(NamedTuple):
    """`result` and `lines` are functions, since a run needs only one of them."""

    ok: bool  # false exits 1
    result: Callable[[], Mapping[str, Any]]  # for --json
    lines: Callable[[], Sequence[str]]  # the report, with the notes where they belong in it
    notes: Sequence[Note] = ()
    silent: bool = False  # another process reports, as rank 0 does under torchrun
