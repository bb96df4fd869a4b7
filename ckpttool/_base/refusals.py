"""Stopping at a finding that could make the result wrong, and the one way past it."""

from collections.abc import Collection, Iterable

from ckpttool._base.codes import ERRORS, REFUSALS
from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.notes import Note
from ckpttool._base.options import Option, phrase, spelt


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
