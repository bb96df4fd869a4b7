"""Where output goes and in which format, and writing it there."""

import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.paths import as_seen_from, working_folder
from ckpttool._base.progress import SILENT, Progress
from ckpttool._base.urls import hidden, is_url
from ckpttool._io import atomic
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.formats import torch_zip
from ckpttool._io.formats.torch_zip_writer import TorchZip
from ckpttool._io.registry import Contents, Format, Layout, Listed, format_for

if TYPE_CHECKING:
    from ckpttool._io.folders.companions import Companions

SHARD_BYTES = 5 * 1000**3  # the most in one file of a model's folder

NOT_WRITTEN = (
    ".onnx", ".gguf", ".ggml", ".npz", ".npy", ".h5", ".hdf5", ".keras", ".msgpack", ".pb",
    ".tflite", ".pt2", ".json", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".engine", ".mlmodel",
)  # fmt: skip


@dataclass(frozen=True, slots=True, kw_only=True)
class Destination:
    path: str
    force: bool = False
    max_shard_bytes: int | None = None
    named_in: str = field(default_factory=working_folder)

    @property
    def place(self) -> str:
        """`path` for system calls: the user's code may have changed the working directory."""
        return as_seen_from(self.named_in, self.path)

    @property
    def is_model_folder(self) -> bool:
        return self.max_shard_bytes is None and self.path.endswith(("/", os.sep))

    @property
    def is_folder(self) -> bool:
        return self.is_model_folder or self.max_shard_bytes is not None

    @property
    def format(self) -> Format:
        if not self.is_folder:
            return format_for(self.path)
        return Listed("model_folder" if self.is_model_folder else "shards").load()


class Output(NamedTuple):
    """What was written, or in a dry run would be."""

    path: str
    format: str
    data_bytes: int
    written: bool
    shards: Sequence[str] = ()
    blockers: Sequence[str] = ()  # whatever would stop `torch.load(weights_only=True)`


def check_destination(destination: Destination, inputs: Sequence[Checkpoint]) -> None:
    """Refuse a file that will not be written. `write_weights` does; this is for doing it early."""
    path = destination.path
    if not path or "\0" in path:
        raise bad_argument("the output needs a name")
    check_local(path)
    if destination.is_folder:  # what is in its way depends on the weights
        return
    if destination.format is torch_zip.FORMAT and path.lower().endswith(NOT_WRITTEN):
        raise CheckpointError(
            f"{path} names a format that ckpttool does not write ({os.path.splitext(path)[1]})",
            code="unsupported-format",
            hint="end the name in .pth for torch's format, or in .safetensors",
        )
    with atomic.writing(path):
        atomic.check_destination(destination.place, identities(inputs), force=destination.force)


def check_local(path: str) -> None:
    if path == "-":
        hint = "stdout is for the report; name a file, or write ./- for one of that name"
        raise bad_argument("cannot write to -, the standard output", hint)
    if is_url(path):
        raise bad_argument(f"cannot write to {hidden(path)}", "write a local file, and upload that")


def write_weights(
    entries: Mapping[str, Any],
    metadata: Mapping[str, Any] | None,
    destination: Destination,
    inputs: Sequence[Checkpoint],
    progress: Progress = SILENT,
    *,
    dry_run: bool = False,
    companions: "Companions | None" = None,
) -> Output:
    """Write a bare state dict. The `inputs` are protected, and lend their safetensors metadata."""
    contents = Contents(entries, metadata, _shared_header(inputs))
    if not destination.is_folder:
        assert destination.format.write
        return _write_file(
            destination.format.write(contents), destination, inputs, progress, dry_run
        )
    from ckpttool._io.folders.companions import Companions
    from ckpttool._io.folders.writer import Folder  # shutil is slow to import

    check_destination(destination, inputs)
    folder = destination.path.rstrip("/" + os.sep) or destination.path
    place = as_seen_from(destination.named_in, folder)
    layout = Folder(
        contents,
        destination.max_shard_bytes or SHARD_BYTES,
        companions or Companions(),
        may_be_whole=destination.is_model_folder,
    )
    layout.check(place, identities(inputs), force=destination.force)
    if not dry_run:
        progress.start("writing", layout.nbytes)
        layout.write(place, progress, force=destination.force)
    return Output(
        path=folder,
        format=destination.format.name,
        data_bytes=layout.nbytes,
        written=not dry_run,
        shards=layout.shards,
    )


def write_container(
    root: Any, destination: Destination, source: Checkpoint, progress: Progress, *, dry_run: bool
) -> Output:
    """Write a whole tree as a torch ZIP, with every object as it was pickled."""
    return _write_file(TorchZip(root, faithful=True), destination, [source], progress, dry_run)


def _write_file(
    file: Layout,
    destination: Destination,
    inputs: Sequence[Checkpoint],
    progress: Progress,
    dry_run: bool,
) -> Output:
    check_destination(destination, inputs)
    if not dry_run:
        progress.start("writing", file.nbytes)
        with atomic.atomic_file(destination.place, force=destination.force) as sink:
            file.write(sink, progress)
    return Output(
        path=destination.path,
        format=destination.format.name,
        data_bytes=file.nbytes,
        written=not dry_run,
        blockers=file.blockers if isinstance(file, TorchZip) else (),
    )


def identities(inputs: Sequence[Checkpoint]) -> set[Hashable]:
    """Of the files that no output may replace."""
    files = {file.identity for checkpoint in inputs for file in checkpoint.every_file()}
    return files.union(*(checkpoint.companions for checkpoint in inputs))


def _shared_header(inputs: Sequence[Checkpoint]) -> Mapping[str, str]:
    """The metadata that every input agrees on."""
    first = inputs[0].header if inputs else {}
    return {k: v for k, v in first.items() if all(other.header.get(k) == v for other in inputs)}
