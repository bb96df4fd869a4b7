"""The members of a tar file, as storages."""

import posixpath
import tarfile

from ckpttool._base import limits
from ckpttool._base.errors import damaged, truncated, unsupported
from ckpttool._base.text import clipped
from ckpttool._io.inflation import AsFile
from ckpttool._io.pickle.reader import MALFORMED
from ckpttool._tensor.storage import MemoryStorage, Storage
from ckpttool._tensor.views import Slice

_LARGEST_HEADER = 64 << 10
_LONGEST_CHAIN = 8
_LAST_ZEROS = 2 * tarfile.RECORDSIZE  # more than pad the end of a tar


def members_of(source: Storage, name: str) -> tuple[dict[str, Storage], int]:
    """The tar's files by name, and the position at which it ends.

    If two files have one name, the last is taken. Links are followed only to other members.
    """
    members: dict[str, Storage] = {}
    links: dict[str, str] = {}
    end = 0
    try:
        with tarfile.open(fileobj=AsFile(source, _LARGEST_HEADER), mode="r:") as archive:
            for count, member in enumerate(archive, 1):
                if count > limits.ARCHIVE_MEMBERS:
                    raise limits.exceeded(name, f"it has over {limits.ARCHIVE_MEMBERS:,} members")
                if member.size < 0 or archive.offset <= end:
                    raise ValueError("a negative size")
                end = archive.offset
                if member.issparse():
                    what = f"a tar with the sparse member {clipped(member.name, 120)}"
                    raise unsupported(name, what, "unpack it with `tar -xf`")
                if member.issym() or member.islnk():
                    folder = posixpath.dirname(member.name) if member.issym() else ""
                    links[member.name] = posixpath.join(folder, member.linkname)
                if not member.isreg():
                    continue
                if member.offset_data + member.size > source.nbytes:
                    raise truncated(name, f"it ends inside its member {clipped(member.name, 120)}")
                members[member.name] = Slice(source, member.offset_data, member.size)
    except (tarfile.TarError, OSError, *MALFORMED) as error:
        raise damaged(name, f"its tar headers are unreadable ({error})") from None
    # `tarfile` stops in silence at a broken header, and the rest may have held other weights.
    left = min(_LAST_ZEROS, source.nbytes - end)
    after = bytes(source.read(end, left)) if left > 0 else b""
    if "storages" not in members:  # torch's oldest format needs all of its members anyway
        if len(after) < tarfile.BLOCKSIZE:
            raise truncated(name, "it lacks the zeros that end a tar, so members may be missing")
        if any(after[: tarfile.BLOCKSIZE]):
            raise damaged(name, "one of its headers is broken")
    return members | _followed(links, members), end + len(after) - len(after.lstrip(b"\0"))


def _followed(links: dict[str, str], members: dict[str, Storage]) -> dict[str, Storage]:
    """The data behind each link. A dead link becomes text, so that it is reported and not lost."""
    files = {posixpath.normpath(path): data for path, data in members.items()}
    further = {posixpath.normpath(path): target for path, target in links.items()}
    found = {}
    for path, target in links.items():
        for _ in range(_LONGEST_CHAIN):
            target = further.get(posixpath.normpath(target), target)
        words = MemoryStorage(f"a link to {target!a}".encode())
        found[path] = files.get(posixpath.normpath(target), words)
    return found
