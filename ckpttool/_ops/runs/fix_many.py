"""`fix` of many files into one folder."""

import contextlib
import gc
import itertools
import json
import os
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from ckpttool._base import interrupts
from ckpttool._base.errors import CheckpointError, bad_argument, error_json, no_such_file
from ckpttool._base.hints import Reader, phrase, read_by, reader
from ckpttool._base.notes import Note, lines_of, notes_json
from ckpttool._base.results import Result, SomeFailed
from ckpttool._base.spec import Spec
from ckpttool._base.text import counted, listed, naturally, wrapped
from ckpttool._base.urls import is_url
from ckpttool._base.values import as_seen_from, working_folder
from ckpttool._diff.result import Diff, diff_lines, verdict_of
from ckpttool._io import atomic
from ckpttool._io.guard import Guard
from ckpttool._io.output import Destination, check_local, kept_name
from ckpttool._ops.goal import Goal
from ckpttool._ops.runs.order import files_of
from ckpttool._ops.writing import Written, output_line
from ckpttool._weights.rules import KeyRules

_MOST_ALIKE = 2  # errors of one code that are told in full; each file has its line anyway


class FixedFiles(Result):
    """What `fix` wrote into a folder. Only each file's report is kept, so that memory stays small.

    Attributes:
        ok: Whether every file was written.
        notes: Each note once, with the files that it is about.
    """

    def __init__(self, folder: str) -> None:
        self.errors: list[CheckpointError] = []
        self.failed: list[str] = []
        self._folder, self._verb = folder, "wrote"
        self._misfits: list[str] = []
        self._text: list[tuple[str, str | Diff]] = []  # on each path
        self._packed_json: list[bytes] = []
        self._alike: dict[tuple[str, str], tuple[Note, list[str]]] = {}

    @property
    def ok(self) -> bool:
        return not self.failed and not self._misfits

    @property
    def notes(self) -> list[Note]:
        count = len(self._packed_json)
        return [
            note.about("every file" if len(paths) == count > 1 else listed(paths, 2))
            for note, paths in self._alike.values()
        ]

    def _add(self, path: str, done: Written) -> None:
        with read_by(Reader(True, reader().call)):
            own = {"input": path, "ok": done.ok, "error": None, "notes": notes_json(done.notes)}
            self._keep({**done._json(), **own})
        for note in done.notes:
            self._alike.setdefault((note.code, note.message), (note, []))[1].append(path)
        if done.output:
            self._verb = "wrote" if done.output.written else "would write"
            self._text.append((path, output_line(done.output, done.keys)))
        elif done.diff is not None:  # the causes are most likely the same for all
            self._text.append((path, verdict_of(done.diff) if self._misfits else done.diff))
            self._misfits.append(path)

    def _add_failure(self, path: str, error: CheckpointError) -> None:
        self.failed.append(path)
        if sum(other.code == error.code for other in self.errors) < _MOST_ALIKE:
            message, hint = error.phrases
            message = message if path in error.args[0] else phrase("{}: {}", path, message)
            self.errors.append(CheckpointError(message, code=error.code, hint=hint))
        empty: dict[str, Any] = {"output": None, "clean": False, "weights": [], "diff": None}
        with read_by(Reader(True, reader().call)):
            self._keep(
                {"input": path, **empty, "ok": False, "error": error_json(error), "notes": []}
            )
        self._text.append((path, f"failed: {path} ({error.code})"))

    def _keep(self, fields: dict[str, Any]) -> None:
        self._packed_json.append(zlib.compress(json.dumps(fields).encode(), 1))

    def _lines(self) -> list[str]:
        count, misfits, failed = len(self._packed_json), len(self._misfits), len(self.failed)
        summary = f"{self._verb} {count - misfits - failed:,} of {counted(count, 'file')}"
        summary += f" to {self._folder}" + f"; {misfits:,} did not fit" * bool(misfits)
        summary += f"; {failed:,} failed" * bool(failed)
        ordered = sorted(self._text, key=lambda pair: naturally(pair[0]))
        parts = ([one] if isinstance(one, str) else diff_lines(one) for _, one in ordered)
        return [*itertools.chain(*parts), *lines_of(self.notes), *wrapped(summary)]

    def _json(self) -> dict[str, Any]:
        return {"files": [json.loads(zlib.decompress(one)) for one in self._packed_json]}


def fix_many(
    sources: Sequence[Any],
    folder: str,
    fix_one: Callable[..., Written],
    rules: KeyRules,
    specs: Sequence[Spec | None],
    *,
    force: bool,
) -> FixedFiles:
    """Fix each file, and go on past those that fail. The first of `specs` is the model."""
    paths, found = files_of(sources), FixedFiles(folder)
    wanted = _destinations(paths, folder, Guard(paths, specs), force=force)
    if specs[0]:
        fix_one = partial(fix_one, built=Goal.of_spec(specs[0], rules))
    for path, done in _fix_each(wanted, fix_one):
        if isinstance(done, CheckpointError):
            found._add_failure(path, done)
        else:
            found._add(path, done)
        gc.collect(0)  # the command line has switched the collector off
    if failed := found.failed:
        message = f"{len(failed):,} of {counted(len(wanted), 'file')} failed: {listed(failed)}"
        raise SomeFailed(message, found, found.errors)
    return found


def _destinations(
    paths: Sequence[str], folder: str, guard: Guard, *, force: bool
) -> dict[str, Destination]:
    """Where each input goes. Refuses two that would go to one place."""
    check_local(folder)
    if not folder or "\0" in folder:
        raise bad_argument("the output folder needs a name")
    if paths[1:] and guard.is_source_folder(folder):  # a new file there could hide its weights
        message = f"{folder} is one of the inputs, and the others would be written into it"
        raise CheckpointError(message, code="output-is-input", hint="choose another folder")
    found = {}
    owners: dict[str, str] = {}
    for path in paths:
        name = kept_name(path)
        alike = name.casefold() if sys.platform in ("darwin", "win32") else name
        if (alike := alike.rstrip("/")) in owners:
            message = f"{owners[alike]} and {path} would both be written as {name}"
            raise bad_argument(message, phrase("give each an {output_dir} of its own"))
        owners[alike] = path
        found[path] = Destination(path=os.path.join(folder, name), force=force, guard=guard)
    return found


def _fix_each(
    wanted: dict[str, Destination], fix: Callable[[str, Destination], Written]
) -> Iterator[tuple[str, Written | CheckpointError]]:
    first = next(iter(wanted.values()))
    places = {path: path if is_url(path) else as_seen_from(first.named_in, path) for path in wanted}
    folder = os.path.dirname(first.place)
    with _folder(folder):
        for path, destination in wanted.items():
            interrupts.resume()
            outcome: Written | CheckpointError
            try:
                if os.path.islink(folder) and os.path.lexists(destination.place):
                    raise atomic.behind_a_link(folder)
                outcome = fix(places[path], destination)
            except CheckpointError as error:
                outcome = error.with_traceback(None)
            except FileNotFoundError as error:
                outcome = no_such_file(error)
            yield path, outcome


@contextlib.contextmanager
def _folder(path: str) -> Iterator[None]:
    """Make a folder and its parents, and afterwards remove those that stayed empty."""
    made, above = [], os.path.normpath(os.path.join(working_folder(), path))
    while not os.path.lexists(above):
        made.append(above)
        above = os.path.dirname(above)
    try:
        with atomic.writing(path):
            if not os.path.isdir(above):
                message = f"cannot write into {path}: {above} is no folder"
                raise CheckpointError(message, code="unwritable", hint="name a folder")
            os.makedirs(path, exist_ok=True)
        yield
    finally:
        with contextlib.suppress(OSError):
            for folder in made:
                os.rmdir(folder)
