"""An archive's members as files and folders, so that every format reads them as on a disk."""

from collections.abc import Iterable

from ckpttool._base import limits
from ckpttool._io.formats import legacy, safetensors
from ckpttool._io.inflation import Unpacked, allowance_for
from ckpttool._io.location import Location
from ckpttool._io.registry import Source
from ckpttool._io.zip.reader import SIGNATURE
from ckpttool._tensor.storage import Storage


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
