"""What a format is, and reading a source with whichever one recognises it."""

import functools
import importlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ckpttool._base.errors import FETCH_AGAIN, CheckpointError
from ckpttool._base.progress import Progress
from ckpttool._io.atomic import Sink
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.file_set import FileSet
from ckpttool._io.folders.beside import Beside
from ckpttool._io.folders.names import is_unzipped
from ckpttool._io.location import Location
from ckpttool._io.zip.reader import SIGNATURE, Archive, Entries
from ckpttool._tensor.storage import MemoryStorage, Storage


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
        # What its format has read. Any other weights that it holds stop an operation.
        self.taken: set[str] = set()  # of a folder's names
        self.end: int | None = None  # of a file's bytes, where the format stops short of them
        self.is_a_guess = False  # whether only the lack of a rival made that the folder's model
        self.has_library_config = False  # whether a config said which file that is

    @classmethod
    def at(cls, location: Location, files: FileSet, **around: Any) -> "Source":
        """`around` is for its `Beside`."""
        listing = location.listing()
        data = files.open(location) if listing is None else None
        beside = Beside(location, listing is not None, **around)
        return cls(location.name, data, location, files, listing, beside)

    def inner(self, name: str) -> "Source":
        """A file or a folder in this folder."""
        assert self.location
        source = Source.at(self.location.child(name), self.files, outer=self.beside)
        source.wanted = self.wanted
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
        """Those of a ZIP; or of torch's when it is unzipped, given its folder or its pickle."""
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
    Listed(".ranks.deepspeed", only_folders=True),
    Listed(".ranks.consolidated", only_folders=True),
    Listed(".ranks.slices", only_folders=True),
    Listed(".ranks.rank_files", only_folders=True),
    Listed("torchscript"),
    Listed("model_folder", only_folders=True),  # every other folder
    Listed("legacy"),
    Listed("tar"),
    Listed("plain_pickle"),
    Listed("shards"),
    Listed(".archives.npz"),
    Listed(".archives.gzip_file"),
    Listed(".archives.container", constant="ZIP"),
    Listed(".archives.container", constant="TAR"),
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
    from ckpttool._io import refused

    raise refused.refusal(source.head, source.name)


def format_of(source: Source) -> str | None:
    """The name of the format that would read it."""
    forms = _formats(with_folders=source.listing is not None)
    return next((form.name for form in forms if form.sniff(source)), None)


def is_one_checkpoint(folder: Source) -> bool:
    """Whether its files are the pieces of one, as a trainer's ranks write them."""
    return format_of(folder) != "folder"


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
