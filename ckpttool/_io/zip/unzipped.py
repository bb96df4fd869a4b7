"""A ZIP that an archive tool has unpacked, as browsers and Kaggle do, read as if it had not."""

from ckpttool._base import limits
from ckpttool._base.errors import damaged
from ckpttool._io.location import FileSet, Location, check_inside
from ckpttool._tensor.storage import Storage

_DEEPEST = 12  # TorchScript keeps its code in folders named after its packages


class Unzipped:
    has_crcs = False

    def __init__(self, folder: Location, files: FileSet, name: str) -> None:
        self.name, self._folder, self._files = name, folder, files
        self.entries = paths = dict.fromkeys(folder.listing() or ())
        pending: list[str] = [name for name in ("code", "constants", ".data") if name in paths]
        while pending:
            path = pending.pop()
            inside = [f"{path}/{name}" for name in folder.child(path).listing() or ()]
            paths.update(dict.fromkeys(inside))
            limits.check_tensor_count(self.name, len(paths))
            pending += inside if path.count("/") < _DEEPEST else ()

    def open(self, path: str) -> Storage:
        check_inside(self.name, path)
        try:
            return self._files.open(self._folder.child(path.encode(errors="replace").decode()))
        except FileNotFoundError:
            raise damaged(self.name, f"its file {path} is missing") from None

    def open_document(self, path: str, most_bytes: float = limits.PICKLE_BYTES) -> Storage:
        if (document := self.open(path)).nbytes > most_bytes:
            raise limits.exceeded(self.name, f"its file {path} is enormous")
        return document
