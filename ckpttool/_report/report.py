"""What a command hands back to be printed."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool._base.errors import CheckpointError
from ckpttool._base.notes import Note
from ckpttool._base.options import hint_for_command, on_command_line


class Report(NamedTuple):
    """`result` and `lines` are functions, since a run needs only one of them."""

    ok: bool  # false exits 1
    result: Callable[[], Mapping[str, Any]]  # for --json
    lines: Callable[[], Sequence[str]]  # the report, with the notes where they belong in it
    notes: Sequence[Note] = ()
    silent: bool = False  # another process reports, as rank 0 does under torchrun
    errors: Sequence[CheckpointError] = ()  # of some inputs, then their sum; any exits 2


def error_json(error: CheckpointError) -> dict[str, Any]:
    message, hint = error._phrases
    worded = on_command_line(message), hint and hint_for_command(hint)
    return {"code": error.code, "message": worded[0], "hint": worded[1]}


def notes_json(notes: Sequence[Note]) -> list[dict[str, Any]]:
    return [
        {"code": n.code, "message": n.message, "level": n.level, "hint": n.hint}
        for n in map(Note.with_flags, notes)
    ]
