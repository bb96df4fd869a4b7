"""Things worth telling the user that are not errors."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from ckpttool._base.errors import CheckpointWarning
from ckpttool._base.text import printable, wrapped

Level = Literal["info", "warning", "error"]


@dataclass(frozen=True, slots=True)
class Note:
    """A step that was taken (`info`), a doubt (`warning`) or a failed check (`error`)."""

    code: str
    message: str
    level: Level = "info"
    hint: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "message", printable(self.message))
        object.__setattr__(self, "hint", self.hint and printable(self.hint))

    def about(self, subject: str) -> "Note":
        """The same note, saying which file or set of weights it concerns."""
        return Note(self.code, f"{subject}: {self.message}", self.level, self.hint)


def warn_about(notes: Iterable[Note]) -> None:
    """Raise each doubt as a warning, attributed to whoever called the public function."""
    for note in notes:
        if note.level != "info":
            text = f"{note.message}; {note.hint}" if note.hint else note.message
            warnings.warn(text, CheckpointWarning, stacklevel=3)


def note_lines(note: Note) -> list[str]:
    """A note as reports show it."""
    label = {"info": "note", "warning": "warning", "error": "error"}[note.level]
    return wrapped(note.message, f"{label}: ") + hint_lines(note.hint, "  ")


def lines_of(notes: Iterable[Note]) -> list[str]:
    return [line for note in notes for line in note_lines(note)]


def hint_lines(hint: str | None, indent: str = "") -> list[str]:
    """Prose is wrapped, but a line with flags in it stays whole, so that they can be pasted."""
    if not hint:
        return []
    start = f"{indent}hint: "
    return [start + hint] if "--" in hint else wrapped(hint, start, f"{indent}  ")
