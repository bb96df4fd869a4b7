"""Writing a folder of safetensors files, with their index and config, whole or not at all."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Collection, Hashable, Iterator

from ckpttool._base import interrupts
from ckpttool._base.errors import CheckpointError
from ckpttool._base.options import phrase
from ckpttool._base.progress import Progress
from ckpttool._io import atomic
from ckpttool._io.folders.companions import Companions
from ckpttool._io.folders.names import INDEX_SUFFIX
from ckpttool._io.formats import shards
from ckpttool._io.formats.safetensors_writer import Safetensors, check_fits
from ckpttool._io.local import File
from ckpttool._io.registry import Contents, Source
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.storage import shared_checks_last, spans


class Folder:
    """Tensors dealt into shards, in order. One larger than `most_bytes` gets its own.

    Where they fit one file and `may_be_whole`, that is `model.safetensors`, with no index.
    """

    def __init__(
        self, contents: Contents, most_bytes: int, companions: Companions, *, may_be_whole: bool
    ) -> None:
        tensors, stem = contents.entries, companions.stem
        check_fits(tensors)
        groups: list[dict[str, LazyTensor]] = [{}]
        used = 0
        for key, tensor in tensors.items():
            if groups[-1] and used + tensor.nbytes > most_bytes:
                groups.append({})
                used = 0
            groups[-1][key] = tensor
            used += tensor.nbytes
        self._whole, self._may_be_whole = f"{stem}.safetensors", may_be_whole
        self._index = self._whole + INDEX_SUFFIX
        self._own_shard = re.compile(stem + r"-\d+-of-\d+(\.[0-9a-f]{8})?\.safetensors")
        count = 0 if may_be_whole and len(groups) == 1 else len(groups)
        self.shards = [f"{stem}-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
        self._groups, self._companions = groups, companions.files
        self._files = [Safetensors(contents._replace(entries=group)) for group in groups]
        self.nbytes = sum(file.nbytes for file in self._files)

    def check(self, folder: str, inputs: Collection[Hashable], *, force: bool) -> None:
        """Raise if writing here would replace an input, or a file that ckpttool does not write."""
        atomic.check_parent(folder)
        if not os.path.lexists(folder):
            atomic.check_writable(folder)
            return
        if not os.path.isdir(folder):
            message = f"{folder} is a file, but the output is a folder"
            raise CheckpointError(message, code="unwritable", hint="name a folder")
        with atomic.writing(folder):
            present, own = set(os.listdir(folder)), self._own_shards(folder)
        whole = [self._whole] * self._may_be_whole
        for name in (self._index, *whole, *own, *self.shards, *self._companions):
            if os.path.exists(path := os.path.join(folder, name)):
                with atomic.writing(path):
                    atomic.check_destination(path, inputs, force=True)
        if self._whole in present and not self._may_be_whole:
            raise CheckpointError(
                f"{folder} holds {self._whole}, which loaders would take instead of the shards",
                code="output-exists",
                hint=phrase("{force} does not delete it; move it away, or write to another folder"),
            )
        if present and not force:
            raise atomic.exists(folder)
        if foreign := sorted(present & set(self.shards) - own):
            raise CheckpointError(
                f"{os.path.join(folder, foreign[0])} is in the way, and no index there lists it",
                code="output-exists",
                hint=phrase(
                    "{force} replaces only an earlier index and its shards; move that file away"
                ),
            )
        atomic.check_writable(os.path.join(folder, self._index))

    def write(self, folder: str, progress: Progress, *, force: bool) -> None:
        # In a folder that exists, staging inside it needs no right to its parent.
        inside = os.path.isdir(folder)
        staged = atomic.staging_name(os.path.join(folder, "shards") if inside else folder)
        try:
            with atomic.writing(folder):
                self._stage(staged, progress)
                if inside or not _rename_folder(staged, folder):
                    with _locked(folder):
                        interrupts.finish_regardless()
                        if not force and {self._index, self._whole} & set(os.listdir(folder)):
                            raise atomic.exists(folder)
                        self._move_in(staged, folder)
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def _stage(self, staged: str, progress: Progress) -> None:
        os.mkdir(staged)
        with shared_checks_last():
            for name, file in zip(self.shards or [self._whole], self._files, strict=True):
                with atomic.Sink(os.path.join(staged, name)) as sink:
                    file.write(sink, progress)
        for name, data in self._companions.items():
            with atomic.Sink(_with_parent(staged, name)) as sink:
                for span in spans(data.nbytes):
                    sink.write(data.read(*span))
            data.verify()
        if self.shards:
            self._write_index(staged, self.shards)
        atomic.sync_folder(staged)

    def _write_index(self, folder: str, names: list[str]) -> None:
        weight_map = {
            key: name for name, keys in zip(names, self._groups, strict=True) for key in keys
        }
        index = {"metadata": {"total_size": self.nbytes}, "weight_map": weight_map}
        with atomic.atomic_file(
            os.path.join(folder, self._index), force=True, is_last=False
        ) as sink:
            sink.write(json.dumps(index, indent=2).encode() + b"\n")

    def _move_in(self, staged: str, folder: str) -> None:
        """Replace our own files in a folder that may hold others, which stay where they are."""
        if self.shards:
            self._move_shards_in(staged, folder)
            stale = {self._whole}
        else:
            os.replace(os.path.join(staged, self._whole), os.path.join(folder, self._whole))
            stale = {self._index, *self._own_shards(folder)}
        for name in self._companions:
            os.replace(os.path.join(staged, name), _with_parent(folder, name))
        for name in stale if self._may_be_whole else ():
            atomic.remove(os.path.join(folder, name))
        atomic.sync_folder(folder)

    def _move_shards_in(self, staged: str, folder: str) -> None:
        """At every moment the index lists one whole checkpoint.

        Replacing the index is the only atomic step there is, and the new shards may have the old
        ones' names. So they go in under spare names first, and take their own names afterwards.
        """
        token = os.urandom(4).hex()
        spares = [name.replace(".safetensors", f".{token}.safetensors") for name in self.shards]
        disposable = {*self._own_shards(folder), *spares}
        try:
            for name, spare in zip(self.shards, spares, strict=True):
                os.rename(os.path.join(staged, name), os.path.join(folder, spare))
            self._write_index(folder, spares)
            for name, spare in zip(self.shards, spares, strict=True):
                try:
                    os.link(os.path.join(folder, spare), os.path.join(staged, name))
                except OSError:
                    return  # without hard links, the spare names serve as well
                disposable.add(name)
                os.replace(os.path.join(staged, name), os.path.join(folder, name))
            self._write_index(folder, self.shards)
        finally:
            for name in disposable - self._own_shards(folder):
                atomic.remove(os.path.join(folder, name))

    def _own_shards(self, folder: str) -> set[str]:
        """The shards that the folder's index lists, where their names are of our making."""
        try:
            with contextlib.closing(File(os.path.join(folder, self._index))) as index:
                listed = shards.weight_map(Source(index.name, index))[0].values()
        except (FileNotFoundError, CheckpointError):
            return set()
        return set(filter(self._own_shard.fullmatch, listed))


def _with_parent(folder: str, name: str) -> str:
    os.makedirs(os.path.dirname(path := os.path.join(folder, name)), exist_ok=True)
    return path


def _rename_folder(staged: str, folder: str) -> bool:
    """False if another run made the folder first."""
    interrupts.finish_regardless()
    try:
        os.rename(staged, folder)
    except OSError:
        if not os.path.isdir(folder):
            raise
        return False
    atomic.sync_folder(os.path.dirname(folder))
    return True


@contextlib.contextmanager
def _locked(folder: str) -> Iterator[None]:
    """Take turns with other runs, where the system can lock a folder."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
