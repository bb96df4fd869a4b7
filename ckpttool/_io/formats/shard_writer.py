"""Writing a folder of safetensors shards and their index, whole or not at all."""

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
from ckpttool._io.formats import shards
from ckpttool._io.formats.safetensors_writer import Safetensors, check_fits
from ckpttool._io.local import File
from ckpttool._io.registry import Contents, Source
from ckpttool._tensor.lazy import LazyTensor

INDEX = "model.safetensors.index.json"

_UNSHARDED = "model.safetensors"
_OWN_SHARD = re.compile(r"model-\d+-of-\d+(\.[0-9a-f]{8})?\.safetensors")


class Shards:
    """Tensors dealt into shards, in order. One larger than `most_bytes` gets its own."""

    def __init__(self, contents: Contents, most_bytes: int) -> None:
        tensors = contents.entries
        check_fits(tensors)
        groups: list[dict[str, LazyTensor]] = [{}]
        used = 0
        for key, tensor in tensors.items():
            if groups[-1] and used + tensor.nbytes > most_bytes:
                groups.append({})
                used = 0
            groups[-1][key] = tensor
            used += tensor.nbytes
        self.names = [
            f"model-{n + 1:05}-of-{len(groups):05}.safetensors" for n in range(len(groups))
        ]
        self._groups = groups
        self._files = [Safetensors(contents._replace(entries=group)) for group in groups]
        self.nbytes = sum(file.nbytes for file in self._files)

    def check(self, folder: str, inputs: Collection[Hashable], *, force: bool) -> None:
        """Raise if writing here would replace an input, or a file that is not an earlier shard."""
        atomic.check_parent(folder)
        if not os.path.lexists(folder):
            atomic.check_writable(folder)
            return
        if not os.path.isdir(folder):
            message = phrase("{} is a file, but {max_shard_size} writes a folder", folder)
            raise CheckpointError(message, code="unwritable", hint="name a folder for the shards")
        with atomic.writing(folder):
            present, own = set(os.listdir(folder)), _own_shards(folder)
        for name in present & {INDEX, *own, *self.names}:
            with contextlib.suppress(FileNotFoundError):
                atomic.refuse_input(os.path.join(folder, name), inputs)
        if _UNSHARDED in present:
            raise CheckpointError(
                f"{folder} holds {_UNSHARDED}, which loaders would take instead of the shards",
                code="output-exists",
                hint=phrase("{force} does not delete it; move it away, or write to another folder"),
            )
        if present and not force:
            raise atomic.exists(folder)
        if foreign := sorted(present & set(self.names) - own):
            raise CheckpointError(
                f"{os.path.join(folder, foreign[0])} is in the way, and no index there lists it",
                code="output-exists",
                hint=phrase(
                    "{force} replaces only an earlier index and its shards; move that file away"
                ),
            )
        atomic.check_writable(os.path.join(folder, INDEX))

    def write(self, folder: str, progress: Progress, *, force: bool) -> None:
        # In a folder that exists, staging inside it needs no right to its parent.
        inside = os.path.isdir(folder)
        staged = atomic.staging_name(os.path.join(folder, "shards") if inside else folder)
        try:
            with atomic.writing(folder):
                os.mkdir(staged)
                for name, file in zip(self.names, self._files, strict=True):
                    with atomic.Sink(os.path.join(staged, name)) as sink:
                        file.write(sink, progress)
                self._write_index(staged, self.names)
                if inside or not _rename_folder(staged, folder):
                    with _locked(folder):
                        interrupts.finish_regardless()
                        if os.path.lexists(os.path.join(folder, INDEX)) and not force:
                            raise atomic.exists(folder)
                        self._move_in(staged, folder)
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def _write_index(self, folder: str, names: list[str]) -> None:
        weight_map = {
            key: name for name, keys in zip(names, self._groups, strict=True) for key in keys
        }
        index = {"metadata": {"total_size": self.nbytes}, "weight_map": weight_map}
        with atomic.atomic_file(os.path.join(folder, INDEX), force=True, is_last=False) as sink:
            sink.write(json.dumps(index, indent=2).encode() + b"\n")

    def _move_in(self, staged: str, folder: str) -> None:
        """Replace the shards in a folder that may hold other files, which stay where they are.

        Replacing the index is the only atomic step there is, and the new shards may have the old
        ones' names. So they go in under spare names first, and take their own names afterwards.
        At every moment the index lists one whole checkpoint.
        """
        token = os.urandom(4).hex()
        spares = [name.replace(".safetensors", f".{token}.safetensors") for name in self.names]
        disposable = {*_own_shards(folder), *spares}
        try:
            for name, spare in zip(self.names, spares, strict=True):
                os.rename(os.path.join(staged, name), os.path.join(folder, spare))
            self._write_index(folder, spares)
            for name, spare in zip(self.names, spares, strict=True):
                try:
                    os.link(os.path.join(folder, spare), os.path.join(staged, name))
                except OSError:
                    return  # without hard links, the spare names serve as well
                disposable.add(name)
                os.replace(os.path.join(staged, name), os.path.join(folder, name))
            self._write_index(folder, self.names)
        finally:
            for name in disposable - _own_shards(folder):
                atomic.remove(os.path.join(folder, name))


def _own_shards(folder: str) -> set[str]:
    """The shards that the folder's index lists, where their names are of our making."""
    try:
        with contextlib.closing(File(os.path.join(folder, INDEX))) as index:
            return set(
                filter(
                    _OWN_SHARD.fullmatch, shards.weight_map(Source(index.name, index))[0].values()
                )
            )
    except (FileNotFoundError, CheckpointError):
        return set()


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
