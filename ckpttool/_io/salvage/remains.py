"""The remains of a broken file: its whole tree, in which some storages may be `Lost`."""

from collections.abc import Iterator

from ckpttool._base import codes, limits
from ckpttool._base.errors import CheckpointError, restated
from ckpttool._base.hints import phrase
from ckpttool._io.accounting import accounted_for
from ckpttool._io.checkpoint import Breakage, Checkpoint
from ckpttool._io.formats import legacy, safetensors
from ckpttool._io.registry import Source
from ckpttool._io.salvage.cut_zip import zip_remains
from ckpttool._io.salvage.no_checksums import legacy_remains, safetensors_remains
from ckpttool._io.zip.reader import SIGNATURE
from ckpttool._tensor.distant import SMALLEST, is_distant
from ckpttool._tensor.storage import Bytes, DamagedData, Derived, Run, Storage

GLANCE_BYTES = 64 * limits.MIB  # the most that is read for the sake of a hint
_GLANCE_REQUESTS = 64  # likewise of a distant file


def remains_of(source: Source, error: CheckpointError, *, is_a_glance: bool) -> Checkpoint:
    """Read what is left of a file that was refused with `error`. Raises that if nothing is."""
    if source.listing is not None or isinstance(error, DamagedData):
        raise error
    skips = is_a_glance and is_distant(source.data)
    try:
        found = _read(source, _Rationed(source.data) if is_a_glance else source.data, skips=skips)
    except CheckpointError as second:
        if second.code in codes.BROKEN:
            hint = phrase("{}; no weights can be recovered from this copy", error.phrases[1])
            raise restated(error, hint=hint) from None
        raise (error if is_a_glance else second) from None
    if found is None:
        raise error
    checkpoint, lost = found
    checkpoint.breakage = Breakage(error, lost)
    return checkpoint


def without_a_zero_tail(checkpoint: Checkpoint, source: Source) -> Checkpoint:
    """Return a checkpoint that opened, or its remains if its end seems never to have been written.

    Only a format without checksums can open so.
    """
    is_unchecked = checkpoint.format in ("torch-legacy", "safetensors") and source.listing is None
    if not is_unchecked or any(source.data.read((source.end or source.data.nbytes) - 1, 1)):
        return checkpoint
    remains, lost = _read(source, source.data, skips=False) or (checkpoint, 0)
    if not lost:
        return checkpoint
    error = CheckpointError(
        f"{source.name} ends in zeros, as a file does that was allocated and never filled",
        code="damaged",
        hint=phrase("if those zeros are true values, the file is sound: leave {salvage} out"),
    )
    remains.breakage = Breakage(error, lost, is_certain=False)
    return remains


def _read(given: Source, data: Storage, *, skips: bool) -> tuple[Checkpoint, int] | None:
    """Return the remains and how many storages are lost, or None for a format that leaves none.

    Where it `skips`, a storage counts as whole, unseen, if a later one was begun.
    """
    source = Source(given.name, data, given.location, given.files, beside=given.beside)
    found: tuple[Checkpoint, int] | None = None
    if safetensors.matches(source.head):
        found = safetensors_remains(source)
    elif source.head.startswith(SIGNATURE):
        found = zip_remains(source, skips=skips)
    elif legacy.matches(source.head):
        found = legacy_remains(source, skips=skips)
    if found:
        checkpoint = found[0]
        checkpoint.beside = source.beside or checkpoint.beside
        accounted_for(checkpoint, source)
    return found


class _Rationed(Derived):
    """A file that raises once too much of it was read, so that no hint holds up its error."""

    __slots__ = ("_most_pages", "_page_size", "_pages")

    def __init__(self, source: Storage) -> None:
        super().__init__(source)
        is_far = is_distant(source)
        self._page_size = SMALLEST if is_far else 1024
        self._most_pages = _GLANCE_REQUESTS if is_far else GLANCE_BYTES // self._page_size
        self._pages: set[int] = set()

    def runs(self, start: int, size: int) -> Iterator[Run]:
        yield self._source, start, min(size, SMALLEST)  # or much could be fetched ahead, unread

    def read(self, start: int, size: int) -> Bytes:
        pages = range(start // self._page_size, -(-(start + size) // self._page_size))
        self._pages.update(pages[: self._most_pages + 1])
        if len(self._pages) > self._most_pages:
            raise CheckpointError("a glance does not suffice", code="limit")
        return self._source.read(start, size)
