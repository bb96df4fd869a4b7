"""Putting a folder that was built aside in the place of a model's folder.

The work is done in a hidden `.NAME.xxxx.partial`, which its run keeps locked:

    new/      the new model; once swapped, the old folder
    record    the files in `new/` that may be deleted, whichever of the two it is
    old/      the old model's files, where the folder itself has to stay

What is kept never leaves its path: it is hard-linked into `new/` before the swap. The next run
clears up after one that was killed, just as that one would have.
"""

import contextlib
import errno
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence

from ckpttool._base.values import working_folder
from ckpttool._io import atomic
from ckpttool._io.folders.old_model import Present, files_under, is_a_models_name
from ckpttool._io.location import SHARD_NAME

_NEW, _RECORD, _OLD = "new", "record", "old"


def work_folders(folder: str, *, inside: bool) -> list[str]:
    """The work folders, `inside` or beside `folder`, of runs that write it or were killed."""
    home = folder if inside else os.path.dirname(folder)
    with contextlib.suppress(OSError):
        names = filter(atomic.staging_pattern(folder).fullmatch, os.listdir(home))
        paths = (os.path.join(home, name) for name in names)
        return [path for path in paths if os.path.isdir(path) and not os.path.islink(path)]
    return []


def was_cut_short(folder: str) -> bool:
    """Whether a run was killed while it moved the old model's files out."""
    works = work_folders(folder, inside=True) + work_folders(folder, inside=False)
    return any(os.path.isdir(os.path.join(work, _OLD)) for work in works)


def check_writable(folder: str) -> None:
    """Make and remove a work folder. Permissions alone do not tell, on NFS say."""
    probe = _first_place(atomic.staging_name(folder), folder)
    try:
        os.mkdir(probe)
    finally:
        with contextlib.suppress(OSError):
            os.rmdir(probe)


def _first_place(work: str, folder: str) -> str:
    """Where to make a work folder: inside the folder, to inherit its group and access lists."""
    return os.path.join(folder, os.path.basename(work)) if os.path.isdir(folder) else work


class Swap:
    """A place to build the successor of `folder`, a real path. Use it in a `with` block."""

    def __init__(self, folder: str) -> None:
        self._folder, self._work = folder, atomic.staging_name(folder)
        self._alive = contextlib.ExitStack()

    @property
    def new(self) -> str:
        return os.path.join(self._work, _NEW)

    def __enter__(self) -> "Swap":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._alive, contextlib.suppress(OSError):
            old = os.path.join(self._work, _OLD)
            if not (kind and os.path.isdir(old) and any(files_under(old))):  # it could not go back
                _clear(self._work, self._folder)

    def turn(self) -> contextlib.AbstractContextManager[bool]:
        """A lock that keeps other runs from changing the folder."""
        return _locked(os.path.dirname(self._folder), wait=True)

    def begin(self) -> None:
        folder, beside = self._folder, self._work
        with self.turn():
            self.clear_killed_runs(is_done=False)
            self._work = _first_place(beside, folder)
            os.mkdir(self._work)
            self._alive.enter_context(_locked(self._work, wait=False))
            # It cannot leave a mount point; and a swap would leave the shell in a deleted folder.
            if not os.path.join(working_folder(), "").startswith(os.path.join(folder, "")):
                with contextlib.suppress(OSError):
                    os.rename(self._work, beside)
                    self._work = beside
        os.mkdir(self.new)

    def clear_killed_runs(self, *, is_done: bool) -> None:
        """Delete what killed runs left. One that holds an old model stays until ours `is_done`."""
        for inside in (True, False):
            for work in work_folders(self._folder, inside=inside):
                if is_done or not os.path.isdir(os.path.join(work, _OLD)):
                    with contextlib.suppress(OSError), _locked(work, wait=False) as is_dead:
                        if is_dead:
                            _clear(work, self._folder)

    def replace(self, present: Present, names: Sequence[str]) -> None:
        """Put the new files, `names`, in place. Loaders find the weights by the last of them."""
        folder = self._folder
        # With no old model, the folder may be a whole home, which is not worth a link to each file.
        may_swap = bool(present.model or not present.kept) and not work_folders(folder, inside=True)
        if not os.path.lexists(folder):
            os.rename(self.new, folder)
        elif not (may_swap and self._swapped(present)):
            self._move_in(present, names)
        atomic.sync_folder(os.path.dirname(folder))

    def _swapped(self, present: Present) -> bool:
        """Exchange the two folders in one step. False if the system cannot, as NFS and macOS."""
        folder, new = self._folder, self.new
        try:
            for path in present.kept:
                _link_tree(os.path.join(folder, path), atomic.with_parent(new, path))
            _copy_rights(folder, new)
        except OSError:
            return False
        inodes = [(path, _inode(new, path)) for path in files_under(new)]
        inodes += [(path, _inode(folder, path)) for path in present.model]
        with atomic.atomic_file(os.path.join(self._work, _RECORD), force=True) as sink:
            sink.write(json.dumps([os.path.basename(folder), inodes]).encode())
        atomic.sync_folder(new)
        if not _exchanged(new, folder):
            return False
        for path in present.kept:  # the very same folders come back: a job may be working in one
            if os.path.isdir(own := os.path.join(new, path)):
                _exchanged(own, os.path.join(folder, path))
        return True

    def _move_in(self, present: Present, names: Sequence[str]) -> None:
        """Replace the model a file at a time, and undo that if a move fails.

        The old weights go first and the new come last, so neither ever has the other's config.
        """
        folder, old = self._folder, os.path.join(self._work, _OLD)
        moves = [(folder, old, path) for path in sorted(present.weights, key=_is_shard)]
        moves += [(folder, old, path) for path in reversed(present.settings)]
        moves += [(self.new, folder, name) for name in names]
        os.mkdir(old)
        with contextlib.ExitStack() as undoing:
            for start, end, path in moves:
                source, target = os.path.join(start, path), atomic.with_parent(end, path)
                if os.path.lexists(target):
                    raise atomic.exists(target)
                os.rename(source, target)
                undoing.callback(os.rename, target, source)
            undoing.pop_all()
        for path in present.model:
            with contextlib.suppress(OSError):  # the folder of a sub-model, once it is empty
                os.removedirs(os.path.dirname(os.path.join(folder, path)))
        atomic.sync_folder(folder)


def _is_shard(path: str) -> bool:
    return bool(re.search(SHARD_NAME, path))


def _clear(work: str, folder: str) -> None:
    """Delete a work folder. A file that came into the old folder too late for a link is saved."""
    new, record = os.path.join(work, _NEW), os.path.join(work, _RECORD)
    if os.path.exists(record):
        with open(record, "rb") as file:
            name, inodes = json.load(file)
        if name != os.path.basename(folder):  # long names that start alike
            return
        known = {(path, inode) for path, inode in inodes}
        for path in files_under(new):
            if (path, _inode(new, path)) not in known:
                target = atomic.with_parent(folder, path)
                is_taken = os.path.lexists(target) and (path, _inode(folder, path)) not in known
                if is_taken or is_a_models_name(path):
                    target += f".{os.urandom(4).hex()}.kept"
                os.replace(os.path.join(new, path), target)
        os.unlink(record)
    shutil.rmtree(work, ignore_errors=True)


def _inode(folder: str, path: str) -> int:
    return os.lstat(os.path.join(folder, path)).st_ino


def _link_tree(source: str, target: str) -> None:
    if os.path.islink(source) or not os.path.isdir(source):
        os.link(source, target, follow_symlinks=False)
        return
    if not os.access(source, os.W_OK):  # it could not be moved out of the old folder again
        raise PermissionError(errno.EACCES, source)
    os.mkdir(target)
    _copy_rights(source, target)
    for name in os.listdir(source):
        _link_tree(os.path.join(source, name), os.path.join(target, name))


def _copy_rights(source: str, target: str) -> None:
    status = os.stat(source)
    if hasattr(os, "chown"):
        os.chown(target, status.st_uid, status.st_gid)
    shutil.copystat(source, target)
    os.utime(target)


def _exchanged(first: str, second: str) -> bool:
    """Swap two paths in one step, which Linux does on local disks."""
    import ctypes

    working_directory, exchange = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
    try:
        rename = ctypes.CDLL(None).renameat2
    except (AttributeError, OSError, TypeError):
        return False
    a, b = os.fsencode(first), os.fsencode(second)
    return not rename(working_directory, a, working_directory, b, exchange)


@contextlib.contextmanager
def _locked(folder: str, *, wait: bool) -> Iterator[bool]:
    """Lock a folder. Gives False if another run holds the lock, or the system has no locks."""
    is_held = False
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            is_held = True
        yield is_held
