"""An open checkpoint, whatever its format."""

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.notes import Note
from ckpttool._base.text import clipped
from ckpttool._io.location import OpenFile
from ckpttool._tensor.lazy import AnyTensor
from ckpttool._tensor.storage import DamagedData, Storage, reads_from
from ckpttool._tensor.tree import children, name_text, plain_tensors


@dataclass(kw_only=True)
class Checkpoint:
    """A tree of objects and the files behind it. Use it in a `with` block."""

    name: str  # what messages call it
    format: str
    root: Any
    files: Sequence[OpenFile] = ()
    companions: Sequence[Hashable] = ()  # identities of other inputs, such as a recipe
    header: dict[str, str] = field(default_factory=dict)  # safetensors' `__metadata__`
    blockers: Sequence[str] = ()  # whatever would stop `torch.load(weights_only=True)`
    notes: list[Note] = field(default_factory=list)
    unread: list[CheckpointError] = field(default_factory=list)  # of checkpoints inside this one

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if isinstance(error, DamagedData):
                self._explain(error)
        finally:
            for file in self.files:
                file.close()

    def _explain(self, error: DamagedData) -> None:
        for file in self.files:
            file.verify()  # a file that is being rewritten only looks damaged
        key = self._owner(error.storage)
        if key is not None:
            raise CheckpointError(
                f"{self.name} is damaged: tensor {clipped(key, 200)} {error.args[0]}",
                code=error.code,
                hint=error.hint,
            ) from None

    def _owner(self, storage: Storage) -> str | None:
        """The path of a tensor that reads `storage`."""
        pending, seen = deque([("", self.root)]), set()
        while pending:
            path, value = pending.popleft()
            if isinstance(value, AnyTensor):
                if any(reads_from(part.storage, storage) for part in plain_tensors(value)):
                    return _without_module_plumbing(path[1:]) or "."
            elif id(value) not in seen:
                seen.add(id(value))
                pending += ((f"{path[-400:]}/{name_text(n)}", v) for n, v in children(value))
        return None


def _without_module_plumbing(path: str) -> str:
    """Spell a path through a pickled module as its state dict would."""
    for table in ("_modules/", "_parameters/", "_buffers/"):
        path = path.removeprefix(table).replace(f"/{table}", ".")
    return path
