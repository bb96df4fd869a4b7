"""Notes and warnings: telling the user, and stopping at what could make a result wrong."""

import contextlib
import re
import threading
import warnings
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ckpttool._base.codes import ERRORS, NOTES, REFUSALS, Level
from ckpttool._base.errors import CheckpointError, CheckpointWarning, bad_argument
from ckpttool._base.hints import (
    Reader,
    Words,
    hint_lines,
    phrase,
    read_by,
    reader,
    said,
    said_as_hint,
    spelt,
)
from ckpttool._base.options import Option
from ckpttool._base.text import wrapped

# Ignoring warnings in one thread, without disturbing the filters that all threads share.


class _InThisThread:
    """Stands where a filter has its message's pattern, and matches only in one thread."""

    def __init__(self, pattern: str) -> None:
        self.thread: int | None = threading.get_ident()
        self._pattern = pattern

    def match(self, text: str) -> bool:
        return threading.get_ident() == self.thread and bool(re.match(self._pattern, text))


@contextlib.contextmanager
def ignoring_warnings(pattern: str = "") -> Iterator[None]:
    """Ignore this thread's warnings whose text starts with the regular expression `pattern`.

    `warnings.catch_warnings` saves and restores the whole list of filters, so two threads that
    overlap in it leave one's filters behind.
    """
    matcher = _InThisThread(pattern)
    entry = ("ignore", matcher, Warning, None, 0)
    filters: Any = warnings.filters
    filters.insert(0, entry)
    try:
        yield
    finally:
        matcher.thread = None  # in case another thread has copied the list meanwhile
        current: Any = warnings.filters
        for table in (filters, current):
            with contextlib.suppress(ValueError):
                table.remove(entry)


# Things worth telling the user, and stopping at those that could make a result wrong.


@dataclass(frozen=True, init=False)
class Note:
    """Something that an operation tells: a step that it took, a doubt, or a failed check.

    Attributes:
        code: A stable name, such as ``"unwrapped"``.
        message: What happened.
        level: ``"info"`` for a step, ``"warning"`` for a doubt, ``"error"`` for a failure.
        hint: What to do about it, or None.
    """

    code: str
    message: str
    level: Level
    hint: str | None

    def __init__(
        self, code: str, message: Words, hint: Words | None = None, *, level: Level | None = None
    ) -> None:
        """The level is by default that of the code, in the table of codes."""
        with read_by(Reader(False, reader().call)):
            vars(self).update(message=said(message), hint=said_as_hint(hint))
        vars(self).update(code=code, level=level or NOTES[code][0], _phrases=(message, hint))

    @classmethod
    def of_error(cls, error: CheckpointError, level: Level = "warning") -> "Note":
        """An error as a note, where it does not stop the work or the report."""
        return cls(error.code, *error.phrases, level=level)

    @property
    def phrases(self) -> tuple[Words, Words | None]:
        """The message and the hint as records, which suit any reader."""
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


def withdrawn(notes: Iterable[Note], *codes: str) -> list[Note]:
    """Return the notes without those of these codes, which later work has made untrue or moot."""
    return [note for note in notes if note.code not in codes]


def warn_about(notes: Iterable[Note], depth: int = 1) -> None:
    """Raise each doubt as a warning, attributed to whoever called the public function.

    That function takes `depth` frames.
    """
    for note in notes:
        if note.level != "info":
            text = f"{note.message}; {note.hint}" if note.hint else note.message
            warnings.warn(text, CheckpointWarning, stacklevel=2 + depth)


def lines_of(notes: Iterable[Note]) -> list[str]:
    """Notes as reports show them."""
    lines = []
    for note in notes:
        (message, hint), label = note.phrases, "note" if note.level == "info" else note.level
        lines += wrapped(said(message), f"{label}: ") + hint_lines(hint, "  ")
    return lines


def notes_json(notes: Iterable[Note]) -> list[dict[str, Any]]:
    phrased = ((note, *note.phrases) for note in notes)
    return [
        {"code": note.code, "message": said(text), "level": note.level, "hint": said_as_hint(hint)}
        for note, text, hint in phrased
    ]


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
