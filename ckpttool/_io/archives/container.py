"""A ZIP or a tar of files, read as dicts of what its folders and members hold."""

import re
from collections.abc import Iterator
from typing import Any

from ckpttool._base import limits
from ckpttool._base.errors import CheckpointError, restated, unsupported
from ckpttool._base.hints import Words, option, phrase
from ckpttool._base.text import byte_size, listed, naturally
from ckpttool._io import accounting, refused, registry
from ckpttool._io.archives.members import Member, Members
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.file_set import SHARD_NAME, FileSet
from ckpttool._io.folders import names as rules
from ckpttool._io.folders import sub_models
from ckpttool._io.folders.beside import Beside
from ckpttool._io.registry import Format, Source
from ckpttool._tensor.lazy import AnyTensor
from ckpttool._tensor.storage import MemoryStorage
from ckpttool._tensor.tree import Label, walk

_NOT_OURS = ("unknown-format", "unsupported-format", "web-page")
_OF_THE_ARCHIVE = ("limit", "input-changed", "unreachable", "unreadable", "no-access")
_WEIGHTS_NAME = r"\.(pth|pt|ckpt|safetensors|pth\.tar)$"
_ANY_INDEX = r"\.index(\.[^.]+)?\.json$"


def _sniff(source: Source) -> bool:
    return source.may_be_archive and (source.archive is not None or source.tar is not None)


def _read(source: Source) -> Checkpoint:
    if source.archive and (error := refused.zip_refusal(source.archive.entries, source.name)):
        raise error
    members = Members(source)
    files = FileSet(check_crcs=source.data.wants_crcs)
    paths = list(_parts(members, files, source.wanted))
    named = [path for path in paths if f"{source.wanted}/".startswith(f"{path}/")]
    under = [path for path in paths if path.startswith(f"{source.wanted}/")]
    wanted = set(named or under or paths)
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
            if error.code in _NOT_OURS and not re.search(_WEIGHTS_NAME, path):
                refusals.append(error)
            elif len(wanted) == 1 or error.code in _OF_THE_ARCHIVE:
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
    """Each file; but where several are one checkpoint, their folder or their index."""
    pending = [Member(members, "")]
    while pending:
        folder = pending.pop()
        names = sorted(folder.listing() or [], key=naturally)
        has_index = any(re.search(_ANY_INDEX, name) for name in names)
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
    """As a pipeline has, or sentence-transformers' model with weights in a subfolder."""
    has_parts = any(sub_models.weights_files(Beside(files=files), folder))
    return has_parts or folder.has_any(rules.PIPELINES)


def _may_be_checkpoint(members: Members, path: str) -> bool:
    """By its first bytes, so that other files are never inflated."""
    if path not in members or re.search(f"{_ANY_INDEX}|{_WEIGHTS_NAME}", path):
        return True
    head = members.head(path)
    if head.startswith((b"PK\x03\x04", b"\x1f\x8b")) or head[257:262] == b"ustar":
        return True
    return bool(head) and registry.format_of(Source(path, MemoryStorage(head))) is not None


def _read_part(place: Member, files: FileSet, wanted: str | None) -> Checkpoint:
    source = Source.at(place, files)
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
