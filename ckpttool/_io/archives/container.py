"""A ZIP or a tar of files, read as dicts of what its folders and members hold."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from ckpttool._base import codes, limits
from ckpttool._base.errors import CheckpointError, restated, unsupported
from ckpttool._base.hints import Words, option, phrase
from ckpttool._base.text import byte_size, listed, naturally
from ckpttool._io import accounting, registry, suffixes
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.folders import names as rules
from ckpttool._io.folders.beside import Beside
from ckpttool._io.folders.names import weights_files
from ckpttool._io.formats import legacy, safetensors
from ckpttool._io.inflation import Unpacked, allowance_for
from ckpttool._io.location import SHARD_NAME, FileSet, Location
from ckpttool._io.registry import Format, Source, zip_refusal
from ckpttool._io.zip.reader import SIGNATURE
from ckpttool._tensor.lazy import AnyTensor
from ckpttool._tensor.storage import MemoryStorage, Storage
from ckpttool._tensor.tree import Label, walk


class Members:
    """The files and folders of a ZIP or a tar, by paths without `./` or a slash in front."""

    def __init__(self, source: Source) -> None:
        self.name = source.name
        self.allowance = (
            allowance_for(source.data) if not source.archive else source.archive.allowance
        )
        self.opened: dict[str, Unpacked] = {}
        self._source, self._zip, self._tar = source, source.archive, source.tar or {}
        self._stored = dict(_tidied(self._zip.entries if self._zip else self._tar))
        self.folders: dict[str, dict[str, None]] = {"": {}}
        for path in self._stored:
            limits.check_nesting(self.name, path.count("/"))
            while path:
                above, _, name = path.rpartition("/")
                path = "" if above in self.folders else above  # if so, all above it are listed
                self.folders.setdefault(above, {})[name] = None

    def __contains__(self, path: str) -> bool:
        return path in self._stored

    def size(self, path: str) -> int:
        stored = self._stored[path]
        return self._zip.entries[stored].size if self._zip else self._tar[stored].nbytes

    def head(self, path: str) -> bytes:
        stored, size = self._stored[path], min(512, self.size(path))
        return self._zip.head(stored, size) if self._zip else bytes(self._tar[stored].read(0, size))

    def open(self, path: str, name: str) -> Unpacked:
        if path not in self.opened:
            head = self.head(path)
            file = Unpacked(name, self._data(path, head), self._source.data, self.allowance)
            # Their tensors are checked as they are read, and a look must not read them all.
            file.is_checked_later = safetensors.matches(head) or legacy.matches(head)
            self.opened[path] = file
        return self.opened[path]

    def _data(self, path: str, head: bytes) -> Storage:
        if not self._zip:
            return self._tar[self._stored[path]]
        # torch's ZIP has a CRC for each tensor. Checking ours too would read its optimizer.
        return self._zip.open(self._stored[path], checked=not head.startswith(SIGNATURE))


def _tidied(paths: Iterable[str]) -> Iterable[tuple[str, str]]:
    for stored in paths:
        steps = [step for step in stored.replace("\\", "/").split("/") if step not in ("", ".")]
        # macOS adds a file of attributes for each member.
        is_noise = not steps or steps[0] == "__MACOSX" or steps[-1].startswith("._")
        if not is_noise and not stored.endswith(("/", "\\")):
            yield "/".join(steps), stored


class Member(Location):
    """A file or a folder in an archive, which every format can read as if it were on a disk."""

    def __init__(self, members: Members, path: str) -> None:
        super().__init__(f"{path} in {members.name}" if path else members.name)
        self.path, self._members = path, members

    def open(self) -> Unpacked:
        if self.path not in self._members:
            raise FileNotFoundError(2, "not in the archive", self.name)
        return self._members.open(self.path, self.name)

    def listing(self) -> list[str] | None:
        names = self._members.folders.get(self.path)
        return None if names is None else sorted(names)

    @property
    def basename(self) -> str:
        return self.path.rpartition("/")[2]

    def child(self, name: str) -> "Member":
        steps = (*self.path.split("/"), *name.split("/"))
        return Member(self._members, "/".join(step for step in steps if step not in ("", ".")))

    def parent(self) -> "Member":
        return Member(self._members, self.path.rpartition("/")[0])


def _sniff(source: Source) -> bool:
    return source.may_be_archive and (source.archive is not None or source.tar is not None)


def _read(source: Source) -> Checkpoint:
    if source.archive and (error := zip_refusal(source.archive.entries, source.name)):
        raise error
    members = Members(source)
    files = FileSet(check_crcs=source.data.wants_crcs)
    paths = list(_parts(members, files, source.wanted))
    named = [path for path in paths if f"{source.wanted}/".startswith(f"{path}/")]
    under = [path for path in paths if path.startswith(f"{source.wanted}/")]
    wanted = set(named or _without_copies(members, under or paths))
    root: dict[str, Any] = {}
    read: dict[str, Checkpoint] = {}
    refusals = []
    for path in paths:
        root[path] = Label(byte_size(members.size(path)) if path in members else "a folder")
        if path not in wanted or not _may_be_checkpoint(members, path):
            continue
        if not members.allowance.has_room_for_another():
            message = f"{source.name} has too many checkpoints inside it for all to be read"
            hint: Words = phrase("name one, as with {}", option("select", path))
            raise CheckpointError(message, code="limit", hint=hint)
        try:
            read[path] = _read_part(Member(members, path), files, source.wanted)
            root[path] = read[path].root
        except CheckpointError as error:
            if error.code in codes.OTHER_FORMAT and not path.endswith(suffixes.CHECKPOINTS):
                refusals.append(error)
            elif len(wanted) == 1 or error.code in codes.READING_STOPPED:
                raise
            else:  # it may be the model, so taking another would be a guess
                hint = phrase("{}; {select} reads another member alone", error.phrases[1])
                raise restated(error, hint=hint) from None
    for file in members.opened.values():
        if not file.is_checked_later:
            file.verify()
        file.is_checked_later = False
    if not read and not named:
        what = f"an archive without a checkpoint: it holds {listed(paths) or 'no file'}"
        hint = "pass the file that torch.save or safetensors wrote, or an archive that holds it"
        raise refusals[0] if refusals else unsupported(source.name, what, hint)
    return _joined(source, root, read)


def _parts(members: Members, files: FileSet, wanted: str | None) -> Iterator[str]:
    """The path of each file. Files that make up one checkpoint give their folder or their index."""
    pending = [Member(members, "")]
    while pending:
        folder = pending.pop()
        names = sorted(folder.listing() or [], key=naturally)
        has_index = any(re.search(rules.ANY_INDEX, name) for name in names)
        lacks_index = rules.has_shards(names) and not has_index and not rules.whole_files(names)
        if rules.is_hub_cache(names) and not wanted:
            names.remove("blobs")  # the same files, without their names
        has_modules = not wanted and _has_several_models(folder, files)
        if lacks_index or has_modules or registry.is_one_checkpoint(Source.at(folder, files)):
            yield folder.path
            continue
        inside = [folder.child(n) for n in names if not (has_index and re.search(SHARD_NAME, n))]
        yield from (one.path for one in inside if one.path not in members.folders)
        pending += reversed([one for one in inside if one.path in members.folders])


def _has_several_models(folder: Member, files: FileSet) -> bool:
    """Whether it is a diffusers pipeline, or has sentence-transformers' weights in a subfolder."""
    has_parts = any(weights_files(Beside(files=files), folder))
    return has_parts or folder.has_any(rules.PIPELINES)


def _without_copies(members: Members, paths: list[str]) -> list[str]:
    """Beside torch's own files, another framework's are read only if they are selected."""
    if not any(path.endswith((*suffixes.WEIGHTS, rules.INDEX_SUFFIX)) for path in paths):
        return paths
    others = (path for path in paths if path.endswith(suffixes.OTHER_WEIGHTS) and path in members)
    heads = (Source(path, MemoryStorage(members.head(path))) for path in others)
    # The head of a ZIP, such as a `.keras`, does not show what it is.
    copies = {one.name for one in heads if one.name.endswith(".keras") or registry.is_foreign(one)}
    return [path for path in paths if path not in copies]


def _may_be_checkpoint(members: Members, path: str) -> bool:
    """Whether a member is worth opening, by its name or first bytes. Others are never inflated."""
    if (
        path not in members
        or path.endswith(suffixes.CHECKPOINTS)
        or re.search(rules.ANY_INDEX, path)
    ):
        return True
    head = members.head(path)
    if head.startswith((b"PK\x03\x04", b"\x1f\x8b")) or head[257:262] == b"ustar":
        return True
    return bool(head) and registry.format_of(Source(path, MemoryStorage(head))) is not None


def _read_part(place: Member, files: FileSet, wanted: str | None) -> Checkpoint:
    source = Source.at(place, files)
    if registry.format_of(source) == "pipeline":
        hint = phrase("unpack it; or name the folder of one model with {select}")
        raise unsupported(source.name, "a diffusers pipeline inside an archive", hint)
    if wanted and wanted.startswith(f"{place.path}/"):
        source.wanted = wanted[len(place.path) + 1 :]
    return accounting.read(source)


def _joined(source: Source, root: dict[str, Any], read: dict[str, Checkpoint]) -> Checkpoint:
    root = root[""] if "" in root else _as_folders(root)  # "" if its files are one checkpoint
    whole = Checkpoint(name=source.name, format="zip" if source.archive else "tar", root=root)
    whole.is_archive, whole.blockers = True, ["the archive around it"]
    counts = {
        path: sum(isinstance(value, AnyTensor) for value in walk(one.root))
        for path, one in read.items()
    }
    limits.check_tensor_count(source.name, sum(counts.values()))
    whole.notes = [note for one in read.values() for note in one.notes]
    whole.members = {path: one for path, one in read.items() if counts[path]}
    for one in whole.members.values():
        one.beside.belongs_to(source.beside)
    whole.beside = source.beside or whole.beside
    return whole


def _as_folders(parts: dict[str, Any]) -> dict[str, Any]:
    """Dicts within dicts, so that a folder can be selected too."""
    root: dict[str, Any] = {}
    folders = {"": root}
    for path, value in parts.items():
        *steps, name = path.split("/")
        here = ""
        for step in steps:
            above, here = here, f"{here}/{step}"
            if here not in folders:
                folders[here] = folders[above][step] = {}
        folders[here][name] = value
    return root


ZIP = Format("zip", "ZIP archive", lambda s: _sniff(s) and s.archive is not None, _read)
TAR = Format("tar", "tar archive", _sniff, _read)
