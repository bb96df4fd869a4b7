"""What a format is, and reading a source with whichever one recognises it."""

import contextlib
import functools
import importlib
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ckpttool._base.errors import FETCH_AGAIN, CheckpointError, truncated, unsupported
from ckpttool._base.progress import Progress
from ckpttool._io.atomic import Sink
from ckpttool._io.checkpoint import FOREIGN_FORMATS, Checkpoint
from ckpttool._io.folders.beside import Beside
from ckpttool._io.folders.names import is_unzipped
from ckpttool._io.location import FileSet, Location
from ckpttool._io.zip.reader import SIGNATURE, Archive, Entries
from ckpttool._tensor.storage import MemoryStorage, Storage
from ckpttool._tensor.tree import Instance, walk

# Naming what we do not read, with a next step for each.

_ORIGINAL = "use the PyTorch checkpoint that it was made from"
_PORT = "load it in its own framework, and save the arrays with safetensors"


def _unpack(command: str) -> str:
    return f"unpack it with `{command}`, and pass the checkpoint inside"


_SIGNATURES = (
    (rb"\x93NUMPY", "a NumPy array", "wrap it with torch.from_numpy, and save a dict of tensors"),
    (rb"\x1f\x8b", "a gzip file inside a checkpoint", _unpack("gunzip")),
    (rb"PK\x03\x04", "a ZIP archive inside a checkpoint", _unpack("unzip")),
    (rb"BZh[1-9]", "a bzip2 archive", _unpack("bunzip2")),
    (rb"\xfd7zXZ", "an xz archive", _unpack("unxz")),
    (rb"\x28\xb5\x2f\xfd", "a zstd archive", _unpack("unzstd")),
    (rb"7z\xbc\xaf", "a 7-Zip archive", _unpack("7z x")),
    (rb"Rar!", "a RAR archive", _unpack("unrar x")),
    (rb"PK\x05\x06", "an empty ZIP archive", FETCH_AGAIN),
    (rb"....TFL3", "a TensorFlow Lite model", _ORIGINAL),
    (rb"[\x03\x04]\0\0\0\x01\0\0\0", "a Lua Torch7 file", "convert it with the torchfile package"),
)

_EXPORT = "a torch.export archive", "save torch.export.load(path).state_dict"
PACKAGE = "a torch.package archive", "import its model, and save the state_dict()"
_ZIP_MEMBERS = (
    ("archive_format", *_EXPORT),
    ("serialized_exported_program.json", *_EXPORT),
    ("extern_modules", *PACKAGE),
    ("model.weights.h5", "a Keras model in a folder of a ZIP", _unpack("unzip")),
    ("model.json", "TorchScript from before torch 1.3", "save its state_dict() with that torch"),
)


def refusal(head: bytes, name: str) -> CheckpointError:
    """The error for a file that no loader recognised."""
    if b"PK\x03\x04".startswith(head):
        return truncated(name, "it ends inside its first header")
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        return CheckpointError(
            f"{name} is a Git LFS pointer, not the checkpoint that it stands for",
            code="lfs-pointer",
            hint="run `git lfs pull` in its repository",
        )
    if re.match(rb"<(!doctype|html|head|body|\?xml|!--|meta|script|title)", text):
        return CheckpointError(
            f"{name} is a web page (HTML or XML), not a checkpoint",
            code="web-page",
            hint=_raw_link(name),
        )
    for signature, what, hint in _SIGNATURES:
        if re.match(signature, head, re.DOTALL):
            return unsupported(name, f"{what}, which ckpttool does not read", hint)
    if not any(head):
        what = "starts with nothing but zeros, as an unfinished download does"
    elif all(32 <= byte < 127 or byte in b"\t\r\n" for byte in head):
        what = f"is text, not a checkpoint: it starts {head[:40].decode()!r}"
    else:
        what = f"is in no format that ckpttool knows: it starts {head[:8].hex(' ')}"
    hint = "check that this is the file that torch.save or safetensors wrote, and that it is whole"
    return CheckpointError(f"{name} {what}", code="unknown-format", hint=hint)


def _raw_link(page: str) -> str:
    if site := re.match(r"https://(huggingface\.co|github\.com)/.*/blob/", page):
        return "use " + page.replace("/blob/", "/raw/" if "git" in site[1] else "/resolve/", 1)
    return "take it from its raw link, logged in if the site needs that"


def zip_refusal(paths: Collection[str], name: str) -> CheckpointError | None:
    """The error for a ZIP that is another tool's own format."""
    names = {path.rpartition("/")[2] for path in paths if path.count("/") < 3}
    for member, what, hint in _ZIP_MEMBERS:
        is_ours = member == "model.json" and not any("/code/" in path for path in paths)
        if member in names and not is_ours:
            return unsupported(name, f"{what}, which ckpttool does not read", hint)
    return None


def refuse_other_pickles(root: object, name: str) -> None:
    """Raise if a plain pickle comes from Flax or JAX."""
    for value in walk(root):
        if isinstance(value, Instance) and value.class_name.startswith(
            ("flax.", "jax.", "jaxlib.")
        ):
            raise unsupported(name, "a Flax or JAX pickle, which ckpttool does not read", _PORT)


class Source:
    """Something to read: a file, a folder, or bytes inside another checkpoint."""

    def __init__(
        self,
        name: str,
        data: Storage | None,
        location: Location | None = None,
        files: FileSet | None = None,
        listing: Sequence[str] | None = None,
        beside: Beside | None = None,
        *,
        is_packed: bool = False,
    ) -> None:
        self.name = name
        self.data = data or MemoryStorage(b"")  # a folder has none
        self.head = bytes(self.data.read(0, min(self.data.nbytes, 512)))
        self.location = location  # bytes inside another checkpoint have none
        self.files = files or FileSet()  # opens the files beside it, and closes them in the end
        self.listing = listing  # of a folder
        self.beside = beside
        self.may_be_archive = is_packed or location is not None  # a shard or a chunk may not
        self.wanted: str | None = None  # the selected path; an archive reads no other member
        self.variant: str | None = None  # of a folder's files, to be read where it has them
        # What its format has read. Any other weights that it holds stop an operation.
        self.taken: set[str] = set()  # of a folder's names
        self.end: int | None = None  # of a file's bytes, where the format stops short of them
        self.is_a_guess = False  # whether that was taken only because there was no other
        self.has_library_config = False  # whether a config said which file that is

    @classmethod
    def at(cls, location: Location, files: FileSet, **around: Any) -> "Source":
        """Open a file, or list a folder. `around` is passed to its `Beside`."""
        listing = location.listing()
        data = files.open(location) if listing is None else None
        beside = Beside(location, listing is not None, **around)
        return cls(location.name, data, location, files, listing, beside)

    def inner(self, name: str) -> "Source":
        """A file or a folder in this folder."""
        assert self.location
        source = Source.at(self.location.child(name), self.files, outer=self.beside)
        source.wanted, source.variant = self.wanted, self.variant
        if source.listing is None:
            source.beside = self.beside
        return source

    @functools.cached_property
    def archive(self) -> Archive | None:
        """Its directory, if it is a ZIP."""
        if not self.head.startswith(SIGNATURE):
            return None
        archive = Archive(self.data, self.name)
        self.end = archive.end
        return archive

    @functools.cached_property
    def entries(self) -> Entries | None:
        """The entries of a ZIP, or of torch's after unzipping, given its folder or `data.pkl`."""
        folder, names = self.location, self.listing
        if folder and names is None and folder.basename == "data.pkl" and not self.archive:
            folder = folder.parent()
            names = folder.listing()
        if not (folder and names and is_unzipped(names)):
            return self.archive
        from ckpttool._io.zip.unzipped import Unzipped

        self.taken.update(("data", "data.pkl", "code", "constants", "constants.pkl"))
        return Unzipped(folder, self.files, self.name)

    @functools.cached_property
    def tar(self) -> dict[str, Storage] | None:
        """Its members, if it is a tar."""
        if self.head[257:262] != b"ustar":
            return None
        from ckpttool._io.archives.tar_listing import members_of  # tarfile is slow to import

        members, self.end = members_of(self.data, self.name)
        return members


@contextlib.contextmanager
def opened(place: Location) -> Iterator[Source]:
    """Open a file or a folder for a short look, and close it again."""
    with contextlib.closing(FileSet()) as files:
        yield Source.at(place, files)


class Contents(NamedTuple):
    """A state dict to be written."""

    entries: Mapping[str, Any]
    metadata: Mapping[str, Any] | None  # torch's `_metadata`
    header: Mapping[str, str]  # text about the whole file


class Layout(Protocol):
    """A file that is laid out and checked, and ready to be written."""

    nbytes: int  # of tensor data

    def write(self, sink: Sink, progress: Progress) -> None: ...


class Format(NamedTuple):
    name: str  # in JSON
    title: str  # in reports
    sniff: Callable[[Source], bool]
    read: Callable[[Source], Checkpoint]
    # For one that is written too:
    write: Callable[[Contents], Layout] | None = None
    keeps_ties: bool = False
    keeps_versions: bool = False
    keeps_order: bool = True  # whether keys come back in the order in which they were saved


class Listed(NamedTuple):
    """A line of the registry. A format's module is imported only once it is asked."""

    module: str  # whose `FORMAT` it is; in `formats/` unless the name has a dot
    suffixes: tuple[str, ...] = ()  # of the outputs that get it
    only_folders: bool = False
    constant: str = "FORMAT"

    def load(self) -> Format:
        name = self.module if "." in self.module else f".formats.{self.module}"
        form: Format = getattr(importlib.import_module(name, __package__), self.constant)
        return form


# The first whose `sniff` says yes reads a source, so the usual ones come first.
FORMATS = [
    Listed("safetensors", (".safetensors",)),  # its length field can spell any other signature
    Listed("torch_zip"),  # also every output that no suffix claims
    Listed("dcp"),
    Listed("pipeline", only_folders=True),
    Listed(".ranks.deepspeed", only_folders=True),
    Listed(".ranks.consolidated", only_folders=True),
    Listed(".ranks.slices", only_folders=True),
    Listed(".ranks.rank_files", only_folders=True),
    Listed("torchscript"),
    Listed("model_folder", only_folders=True),  # every other folder
    Listed("legacy"),
    Listed("tar"),
    Listed("plain_pickle"),
    Listed(".foreign.onnx_file"),
    Listed(".foreign.gguf_file"),
    Listed("shards"),
    Listed(".archives.npz"),
    Listed(".archives.gzip_file"),
    Listed(".foreign.keras_file"),
    Listed(".archives.container", constant="ZIP"),
    Listed(".archives.container", constant="TAR"),
    Listed(".foreign.flax_file"),
]


def read(source: Source) -> Checkpoint:
    if source.listing is None and not source.head:
        hint = f"the save or the download never got going (a full disk?); {FETCH_AGAIN}"
        raise CheckpointError(f"{source.name} is empty", code="empty", hint=hint)
    for form in _formats(with_folders=source.listing is not None):
        if form.sniff(source):
            checkpoint = form.read(source)
            if source.beside and not checkpoint.beside.own_folders:  # an inner one is nearer
                checkpoint.beside = source.beside
            return checkpoint

    raise refusal(source.head, source.name)


def format_of(source: Source) -> str | None:
    """The name of the format that would read it."""
    forms = _formats(with_folders=source.listing is not None)
    return next((form.name for form in forms if form.sniff(source)), None)


def is_foreign(source: Source) -> bool:
    """Whether it is another framework's file, which beside torch's weights is only a copy."""
    return format_of(source) in FOREIGN_FORMATS


def is_one_checkpoint(folder: Source) -> bool:
    """Whether its files are the pieces of one, as a trainer's ranks write them."""
    return format_of(folder) not in ("folder", "pipeline")


def _formats(*, with_folders: bool) -> Iterator[Format]:
    return (listed.load() for listed in FORMATS if with_folders or not listed.only_folders)


def read_bytes(data: Storage, name: str) -> Checkpoint:
    """Read a checkpoint that is a part of another: a shard, a chunk, or a nested one."""
    return read(Source(name, data))


def format_for(output: str) -> Format:
    """The format that an output's name asks for."""
    named = (listed for listed in FORMATS if output.lower().endswith(listed.suffixes))
    return next(named, Listed("torch_zip")).load()


def _named(name: str) -> Format | None:
    forms = itertools.chain(_formats(with_folders=False), _formats(with_folders=True))
    return next((form for form in forms if form.name == name), None)


def title_of(name: str) -> str:
    return form.title if (form := _named(name)) else name


def keeps_order(name: str) -> bool:
    return form.keeps_order if (form := _named(name)) else True
