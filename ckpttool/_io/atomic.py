"""Outputs that appear whole or not at all: staged beside their place, synced, then renamed."""

import contextlib
import errno
import os
import re
import stat
from collections.abc import Iterator

from ckpttool._base import interrupts
from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import phrase
from ckpttool._base.limits import MIB
from ckpttool._base.text import shell_word
from ckpttool._tensor.storage import Bytes

_WRITE_BACK_EVERY = 8 * MIB


class Sink:
    """A new file that is written from start to end."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.position = 0
        self._written_back = 0
        self._file = open(path, "xb", buffering=256 << 10)  # noqa: SIM115

    def write(self, data: Bytes) -> None:
        self.position += self._file.write(data)
        if self.position - self._written_back >= _WRITE_BACK_EVERY:
            self._start_write_back()

    def flush(self) -> None:
        """Make all that was written visible to a reader of `path`."""
        self._file.flush()

    def _start_write_back(self) -> None:
        """Let the disk work while we copy, which leaves the final fsync little to wait for."""
        start, self._written_back = self._written_back, self.position
        if hasattr(os, "posix_fadvise"):  # Linux starts writing dirty pages on this advice
            with contextlib.suppress(OSError):
                size = self.position - start
                os.posix_fadvise(self._file.fileno(), start, size, os.POSIX_FADV_DONTNEED)

    def __enter__(self) -> "Sink":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self.flush()
                _sync(self._file.fileno())
        finally:
            with contextlib.suppress(OSError):  # a full disk fails again on closing
                self._file.close()


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems have no such call. Any other error means lost data.
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP):
            raise


def check_file(path: str, *, force: bool) -> None:
    """Refuse a file that cannot be written, before any work is done."""
    check_parent(path)
    if os.path.exists(path) and not stat.S_ISREG(os.stat(path).st_mode):
        message = f"{path} is {'a folder' if os.path.isdir(path) else 'not a regular file'}"
        raise CheckpointError(
            message, code="unwritable", hint="name a file; a folder's name ends in /"
        )
    if os.path.lexists(path) and not force:
        raise exists(path)
    probe = staging_name(path)  # permissions alone do not tell, on NFS say
    try:
        with writing(path), open(probe, "xb"):
            pass
    finally:
        remove(probe)


def check_parent(path: str) -> None:
    folder = os.path.dirname(path) or "."
    if not os.path.isdir(folder):
        message = f"cannot write {path}: there is no folder {folder}"
        raise CheckpointError(message, code="unwritable", hint="create it, or write elsewhere")


def exists(path: str) -> CheckpointError:
    hint = phrase("replace it with {force}, or choose another name")
    return CheckpointError(f"{path} already exists", code="output-exists", hint=hint)


def behind_a_link(link: str) -> CheckpointError:
    """The error for replacing through a link such as `latest`, whose target changes over time."""
    real = shell_word(os.path.join(os.path.realpath(link), ""))
    hint = phrase("remove the link; or, to replace what is there, name {} with {force}", real)
    message = f"{link} is a link, and nothing is replaced behind one"
    return CheckpointError(message, code="output-exists", hint=hint)


def staging_name(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name[:40]}.{os.urandom(4).hex()}.partial")


def staging_pattern(path: str) -> re.Pattern[str]:
    """Matches the last part of each `staging_name` of `path`."""
    return re.compile(rf"\.{re.escape(os.path.basename(path)[:40])}\.[0-9a-f]{{8}}\.partial")


@contextlib.contextmanager
def atomic_file(path: str, *, force: bool) -> Iterator[Sink]:
    """Give a sink that becomes `path` as the block exits. From then on, signals are ignored."""
    staged = staging_name(path)
    try:
        with writing(path):
            with Sink(staged) as sink:
                yield sink
            interrupts.finish_regardless()
            if force:
                os.replace(staged, path)
            else:
                _rename_without_replacing(staged, path)
    finally:
        remove(staged)
    sync_folder(os.path.dirname(path))


def _rename_without_replacing(staged: str, path: str) -> None:
    try:
        os.link(staged, path)  # unlike a rename, this fails if another run got there first
    except OSError:  # that, or the file system has no hard links
        if os.path.lexists(path):
            raise exists(path) from None
        os.rename(staged, path)
    remove(staged)  # here and again by the caller, in case a signal falls on one of the two


def with_parent(folder: str, name: str) -> str:
    """The path of `name` in `folder`, once the folders that lead to it are made."""
    os.makedirs(os.path.dirname(path := os.path.join(folder, name)), exist_ok=True)
    return path


def remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def sync_folder(folder: str) -> None:
    """Make a rename survive a crash. Windows and some network file systems cannot, and need not."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder or ".", os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise CheckpointError(
            f"cannot write {path}: {error.strerror or error}",
            code="disk-full" if full else "unwritable",
            hint="free some space, or write elsewhere" if full else "write to another folder",
        ) from None
