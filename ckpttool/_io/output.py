"""Where output goes and in which format, and writing it there."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.hints import phrase
from ckpttool._base.notes import Note, refuse_unless_allowed
from ckpttool._base.progress import SILENT, Progress
from ckpttool._base.urls import hidden, is_url
from ckpttool._base.values import as_seen_from, working_folder
from ckpttool._io import atomic, registry, suffixes
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.folders.beside import CONFIG
from ckpttool._io.formats import torch_zip
from ckpttool._io.guard import Guard
from ckpttool._io.local import LocalPath
from ckpttool._io.registry import Contents, Format, Layout, Listed, format_for
from ckpttool._io.suffixes import NOT_WRITTEN, last_name_in, names_a_folder

if TYPE_CHECKING:
    from ckpttool._io.folders.companions import Companions
    from ckpttool._io.folders.old_model import Present

SHARD_BYTES = 5 * 1000**3  # the most in one file of a model's folder


@dataclass(frozen=True, slots=True, kw_only=True)
class Destination:
    path: str
    force: bool = False
    max_shard_bytes: int | None = None
    guard: Guard = field(default_factory=Guard)  # of the inputs that the operation does not open
    named_in: str = field(default_factory=working_folder)

    @property
    def place(self) -> str:
        """`path` for system calls: the user's code may have changed the working directory."""
        return as_seen_from(self.named_in, self.name)

    @property
    def name(self) -> str:
        """`path`, but a folder's without the `/` or `/.` that would lead through a link."""
        return re.sub(r"(?<=.)(/\.?|\\)+$", "", self.path) if self.is_folder else self.path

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
    kept: Sequence[str] = ()  # what a folder held that was not the old model's
    removed: Sequence[str] = ()  # the old model's files that no new one replaces


def check_destination(destination: Destination, inputs: Sequence[Checkpoint]) -> None:
    """Refuse what will not be written. `write_weights` does; this is for doing it early."""
    _check_name(destination, inputs)
    if destination.is_folder:
        _check_folder(destination, inputs)
    else:
        check_file(destination, inputs, force=destination.force)


def check_file(destination: Destination, inputs: Sequence[Checkpoint], *, force: bool) -> None:
    with atomic.writing(destination.path):
        for guard in _guards(destination, inputs):
            guard.refuse(destination.place)
        atomic.check_file(destination.place, force=force)


def _check_folder(destination: Destination, inputs: Sequence[Checkpoint]) -> "Present":
    from ckpttool._io.folders.writer import check_folder  # shutil is slow to import

    with atomic.writing(destination.name):
        guards = _guards(destination, inputs)
        return check_folder(destination.place, guards, force=destination.force)


def _guards(destination: Destination, inputs: Sequence[Checkpoint]) -> list[Guard]:
    return [Guard.of_checkpoints(inputs, destination.named_in), destination.guard]


def check_apart(destinations: Iterable[Destination]) -> None:
    """Refuse outputs of one command of which one would replace another, or a part of it."""
    places: dict[str, Destination] = {}
    for one in destinations:
        place = os.path.normcase(os.path.realpath(one.place))
        if places.setdefault(place, one) is not one:
            raise bad_argument(f"two outputs would both be written as {one.path}")
    folders = [(os.path.join(place, ""), one) for place, one in places.items() if one.is_folder]
    for start, folder in folders:
        for place, one in places.items():
            if place.startswith(start) and not place.endswith(".toml"):  # no model has such a file
                message = f"{one.path} could replace a part of the output {folder.path}"
                raise bad_argument(message, "write it outside that folder, or name it *.toml")


def _check_name(destination: Destination, inputs: Sequence[Checkpoint]) -> None:
    path = destination.path
    if not path or "\0" in path:
        raise bad_argument("the output needs a name")
    check_local(path)
    if destination.format is torch_zip.FORMAT and path.lower().endswith(NOT_WRITTEN):
        raise CheckpointError(
            f"{path} names a format that ckpttool does not write ({os.path.splitext(path)[1]})",
            code="unsupported-format",
            hint="end the name in .pth for torch's format, or in .safetensors",
        )
    if inputs:
        refuse_unless_allowed(name_notes(destination, inputs[0]), inputs[0].allowed)


def name_notes(destination: Destination, source: Checkpoint) -> list[Note]:
    """The refusal for an output whose name suggests another format, such as `a.safetensor`."""
    stem, suffix = os.path.splitext(destination.name.lower())
    is_safetensors = bool(re.match(r"\.(safe.?t|sft$|st$)", suffix))
    hint = "end the name in .pth for torch's format, or in exactly .safetensors"
    if destination.is_folder:
        is_bundle = suffix in suffixes.BUNDLES
        is_file = not destination.path.endswith(("/", os.sep)) and suffix in (*NOT_WRITTEN, ".pth")
        is_odd, what = is_safetensors or is_bundle or is_file, "a folder of safetensors files"
        hint = "name it without that suffix"
    elif not suffix and source.beside.is_folder and source.beside.folder_with(CONFIG):
        is_odd, what = True, "one file, without the model's config"
        hint = "end the name in / for a folder, or in .pth or .safetensors for a file"
    elif stem.endswith(suffixes.SCRIPTED):  # as in yolo.torchscript.pt
        is_odd, what, hint = True, "a state dict, and no TorchScript", "leave that word out"
    else:
        is_odd = is_safetensors or (source.is_archive and suffix == ".zip")
        is_odd, what = is_odd and destination.format is torch_zip.FORMAT, "in torch's format"
    message = f"{destination.path} would be {what}, whatever its name suggests"
    return [Note("misleading-name", message, hint)] * is_odd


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
    contents = Contents(entries, metadata, shared_header(inputs))
    if not destination.is_folder:
        assert destination.format.write
        return _write_file(
            destination.format.write(contents), destination, inputs, progress, dry_run
        )
    from ckpttool._io.folders.companions import Companions
    from ckpttool._io.folders.writer import Folder

    _check_name(destination, inputs)
    present = _check_folder(destination, inputs)
    layout = Folder(
        contents,
        destination.max_shard_bytes or SHARD_BYTES,
        companions or Companions(),
        may_be_whole=destination.is_model_folder,
    )
    with atomic.writing(destination.name):
        layout.check(destination.place, present)
        if not dry_run:
            progress.start("writing", layout.nbytes)
            present = layout.write(destination.place, present, progress, force=destination.force)
    return Output(
        path=destination.name,
        format=destination.format.name,
        data_bytes=layout.nbytes,
        written=not dry_run,
        shards=layout.shards,
        kept=present.kept,
        removed=[name for name in present.model if name not in layout.names],
    )


def write_container(
    root: Any, destination: Destination, source: Checkpoint, progress: Progress, *, dry_run: bool
) -> Output:
    """Write a whole tree as a torch ZIP, with every object as it was pickled."""
    from ckpttool._io.zip.writer import TorchZip

    return _write_file(TorchZip(root, faithful=True), destination, [source], progress, dry_run)


def _write_file(
    file: Layout,
    destination: Destination,
    inputs: Sequence[Checkpoint],
    progress: Progress,
    dry_run: bool,
) -> Output:
    from ckpttool._io.zip.writer import TorchZip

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


def shared_header(inputs: Sequence[Checkpoint]) -> Mapping[str, str]:
    """The metadata that every input agrees on."""
    first = inputs[0].header if inputs else {}
    return {k: v for k, v in first.items() if all(other.header.get(k) == v for other in inputs)}


def default_path(source: str, tag: str) -> str:
    """`swa.pth` becomes `swa.<tag>.pth`: beside it, or for a URL in the working folder."""
    if names_a_folder(source):
        what = "may be a folder" if is_url(source) else "is a folder"
        raise bad_argument(
            f"{source} {what} or its index", phrase("name the output file with {output}")
        )
    stem, suffix = _stem_and_suffix(source)
    return f"{stem}.{tag}{suffix}"


def kept_name(source: str) -> str:
    """The source's name for its output in another folder: `a.npz` gives `a.pth`, a folder `a/`."""
    if names_a_folder(source):
        name = last_name_in(source) if is_url(source) else os.path.basename(os.path.abspath(source))
        if name.endswith(suffixes.INDEXES):
            raise bad_argument(f"{source} is a folder's index", "pass the folder")
        return f"{name}/"
    return os.path.basename("".join(_stem_and_suffix(source)))


def _stem_and_suffix(source: str) -> tuple[str, str]:
    """Split the output's name. `.pth.tar` is one suffix, and an archive's becomes `.pth`."""
    name = last_name_in(source) if is_url(source) else source
    is_zipped = name.lower().endswith(".gz")
    stem, suffix = os.path.splitext(name[:-3] if is_zipped else name)
    inner_stem, inner = os.path.splitext(stem)
    if suffix == ".tar" and inner in suffixes.TORCH:
        return inner_stem, inner + suffix
    if suffix.lower() == ".gguf":  # any file of a split one stands for the whole
        stem = re.sub(r"-\d{5}-of-\d{5}$", "", stem)
    if inner.lower() in suffixes.SCRIPTED or inner + suffix == ".weights.h5":  # yolo.torchscript.pt
        stem = inner_stem
    if suffix.lower() in suffixes.ARCHIVES and (is_zipped or is_url(source) or _is_archive(source)):
        return (inner_stem if inner in suffixes.READ else stem), ".pth"
    return stem, ".pth" if suffix.lower() in NOT_WRITTEN or (is_zipped and not suffix) else suffix


def _is_archive(path: str) -> bool:
    """Whether a file really is an archive, since `torch.save` may be given any name."""
    with contextlib.suppress(CheckpointError, OSError), registry.opened(LocalPath(path)) as source:
        return registry.format_of(source) in ("zip", "tar", "gzip")
    return False
