"""Things worth telling the user, and stopping at those that could make a result wrong."""

import warnings
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ckpttool._base.codes import ERRORS, NOTES, REFUSALS, Level
from ckpttool._base.errors import CheckpointError, CheckpointWarning, bad_argument
from ckpttool._base.options import (
    Option,
    hint_for_command,
    made_printable,
    on_command_line,
    phrase,
    spelt,
)
from ckpttool._base.text import wrapped


@dataclass(frozen=True, init=False)
class Note:
    """A step that was taken (`info`), a doubt (`warning`) or a failed check (`error`)."""

    code: str
    message: str
    level: Level
    hint: str | None

    def __init__(
        self, code: str, message: str, hint: str | None = None, *, level: Level | None = None
    ) -> None:
        """The level is by default that of the code, in the table of codes."""
        phrases = made_printable(message), hint and made_printable(hint)
        plain = {"message": str(phrases[0]), "hint": hint and str(phrases[1])}
        vars(self).update(code=code, level=level or NOTES[code][0], _phrases=phrases, **plain)

    @classmethod
    def of_error(cls, error: CheckpointError, level: Level = "warning") -> "Note":
        """An error as a note, where it does not stop the work or the report."""
        return cls(error.code, *error._phrases, level=level)

    @property
    def phrases(self) -> tuple[str, str | None]:
        """The message and the hint, each with its wording for the command line too."""
        message, hint = vars(self)["_phrases"]
        return message, hint

    @property
    def is_refusal(self) -> bool:
        """Whether it stops whatever writes or loads, unless its code is allowed."""
        return self.code in REFUSALS and self.level != "info"

    def about(self, subject: str) -> "Note":
        """The same note, saying which file or set of weights it concerns."""
        message, hint = self.phrases
        return Note(self.code, phrase("{}: {}", subject, message), hint, level=self.level)

    def provided(self, condition: str) -> "Note":
        """The same note, saying that its hint works only on a condition."""
        message, hint = self.phrases
        return Note(
            self.code, message, hint and phrase("if {}: {}", condition, hint), level=self.level
        )

    def with_flags(self) -> "Note":
        """The same note, worded for the command line."""
        message, hint = self.phrases
        flags = on_command_line(message), hint and hint_for_command(hint)
        return Note(self.code, *flags, level=self.level)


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
    """Notes as the command line shows them."""
    return [line for note in notes for line in note_lines(note.with_flags())]


def hint_lines(hint: str | None, indent: str = "") -> list[str]:
    """Prose is wrapped, but a line with options in it stays whole, so that they can be pasted."""
    if not hint:
        return []
    start = f"{indent}hint: "
    return [start + hint] if "--" in hint or "=" in hint else wrapped(hint, start, f"{indent}  ")


def allowed_codes(given: str | Iterable[str] | None) -> tuple[str, ...]:
    """The codes of `allow`, as people type them: `one-rank`, or `ONE_RANK,one-shard`."""
    try:
        text = given if isinstance(given, str) else " ".join(given or ())
    except TypeError:
        raise bad_argument("allow lists codes", 'write allow=["one-shard"]') from None
    codes = tuple(dict.fromkeys(text.lower().replace("_", "-").replace(",", " ").split()))
    for code in codes:
        if code not in REFUSALS:
            why = "cannot be allowed" if code in ERRORS else "is not the code of a refusal"
            raise bad_argument(
                f"{code} {why}", phrase("{allow} takes {}", ", ".join(sorted(REFUSALS)))
            )
    return codes


def refuse_unless_allowed(notes: Iterable[Note], allowed: Collection[str]) -> None:
    """Raise the first of the notes that is a refusal. Its hint ends with the way past it."""
    stopping = [note for note in notes if note.is_refusal and note.code not in allowed]
    if stopping:
        message, hint = stopping[0].phrases
        codes = dict.fromkeys(note.code for note in stopping)
        way = spelt([Option("allow", (code,)) for code in codes])
        advice = phrase("{}; or, if you know better, add {}", hint, way) if hint else None
        raise CheckpointError(
            message, code=stopping[0].code, hint=advice or phrase("if you know better, add {}", way)
        )
