"""`fix` of many files into one folder."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence

from ckpttool._base import interrupts
from ckpttool._base.errors import CheckpointError, bad_argument, no_such_file
from ckpttool._base.options import phrase
from ckpttool._base.paths import as_seen_from, working_folder
from ckpttool._base.urls import is_url
from ckpttool._io import atomic
from ckpttool._io.guard import Guard
from ckpttool._io.output import Destination, check_local
from ckpttool._io.output_names import kept_name
from ckpttool._ops.writing import Written


def destinations(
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


def fix_each(
    wanted: dict[str, Destination], fix: Callable[[str, Destination], Written]
) -> Iterator[tuple[str, Written | CheckpointError]]:
    """The outcome for each input. What is wrong with one does not stop the others."""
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
    """Make it, and take away again whatever part of it stays empty."""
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
