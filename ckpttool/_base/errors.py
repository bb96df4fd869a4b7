"""What the library raises and warns with."""

from typing import Any

from ckpttool._base.hints import Reader, Words, phrase, read_by, reader, said, said_as_hint


class CheckpointError(Exception):
    """A checkpoint could not be read, understood, loaded or written.

    Attributes:
        code: A stable name for the cause, such as ``"ambiguous-weights"``.
        hint: The next step, or None.
    """

    def __init__(self, message: Words, *, code: str = "error", hint: Words | None = None) -> None:
        self.phrases = message, hint
        with read_by(Reader(False, reader().call)):
            super().__init__(said(message))
            self.hint = said_as_hint(hint)
        self.code = code

    def __str__(self) -> str:
        return f"{self.args[0]}\nhint: {self.hint}" if self.hint else str(self.args[0])

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses take other arguments, and errors cross process boundaries.
        return _restore, (type(self), self.args), self.__dict__


def _restore(kind: type[CheckpointError], args: tuple[Any, ...]) -> CheckpointError:
    error = kind.__new__(kind)
    error.args = args
    return error


def error_json(error: CheckpointError) -> dict[str, Any]:
    message, hint = error.phrases
    return {"code": error.code, "message": said(message), "hint": said_as_hint(hint)}


def restated(
    error: CheckpointError, template: str = "{}", hint: Words | None = None
) -> CheckpointError:
    """A plain error with the same code: its message put into `template`, or with another hint."""
    message, own_hint = error.phrases
    return CheckpointError(phrase(template, message), code=error.code, hint=hint or own_hint)


class CheckpointWarning(UserWarning):
    """A doubt about a checkpoint that does not stop it from loading."""


OUR_FAULT = "this is a fault in ckpttool; please report it"
FETCH_AGAIN = "download or copy it again; if a job is still writing it, wait until that ends"


def damaged(name: str, evidence: str) -> CheckpointError:
    return CheckpointError(f"{name} is damaged: {evidence}", code="damaged", hint=FETCH_AGAIN)


def truncated(name: str, evidence: str) -> CheckpointError:
    return CheckpointError(f"{name} is truncated: {evidence}", code="truncated", hint=FETCH_AGAIN)


def changed(name: str) -> CheckpointError:
    hint = "wait until the job that writes it has finished saving, then try again"
    return CheckpointError(
        f"{name} changed while it was being read", code="input-changed", hint=hint
    )


def unsupported(name: str, what: str, hint: Words) -> CheckpointError:
    return CheckpointError(f"{name} is {what}", code="unsupported-format", hint=hint)


def bad_argument(message: Words, hint: Words | None = None) -> CheckpointError:
    return CheckpointError(message, code="usage", hint=hint)


class NoSuchFileError(CheckpointError, FileNotFoundError):
    """Either of the two catches it."""


def no_such_file(error: FileNotFoundError) -> CheckpointError:
    hint = "check the path"
    if str(error.filename).startswith(("http://", "https://")):
        hint = (
            "check the address; of a folder that the server does not list, name the file or index"
        )
    if "://" in str(error.filename) and "*" in error.filename:
        hint = "a * in a URL is not expanded; name each file, or their folder"
    found = NoSuchFileError(f"there is no file {error.filename}", code="not-found", hint=hint)
    found.errno, found.filename = error.errno, error.filename
    return found
