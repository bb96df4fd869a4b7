"""An open checkpoint, whatever its format."""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, NamedTuple

from ckpttool._base.errors import CheckpointError
from ckpttool._base.notes import Note
from ckpttool._base.text import clipped
from ckpttool._io import json_text
from ckpttool._io.folders.beside import ADAPTER_CONFIG, Beside
from ckpttool._io.location import OpenFile
from ckpttool._tensor.lazy import AnyTensor
from ckpttool._tensor.storage import DamagedData, MemoryStorage, Storage, reads_from
from ckpttool._tensor.tree import children, name_text, plain_tensors

ADAPTER_HEADER = "lora_adapter_metadata"
FOREIGN_FORMATS = ("onnx", "gguf", "keras", "flax")  # which are read, and never written
_FOREIGN_ENDS = (".kernel", "_kernel", ".gamma", ".vars.0")


class Breakage(NamedTuple):
    """What is wrong with a file of which only the remains were read."""

    error: CheckpointError  # with which the file is refused, unless it is salvaged
    lost: int  # how many storages are not all there
    is_certain: bool = True  # else the file opens, and only zeros at its end speak against it


@dataclass(kw_only=True)
class Checkpoint:
    """A tree of objects and the files behind it. Use it in a `with` block."""

    name: str  # what messages call it
    format: str
    root: Any
    inner_format: str | None = None  # of the weights, where `format` is an archive's
    is_archive: bool = False  # whether it was read from the members of a ZIP or a tar
    members: dict[str, "Checkpoint"] = field(default_factory=dict)  # those with tensors, by path
    # Of a pipeline, whose `members` are the models that were read: the config of each component
    # with weights, by the prefix of its keys; and the other components, such as its scheduler.
    components: dict[str, dict[str, Any]] = field(default_factory=dict)
    without_weights: Sequence[str] = ()
    turned_to: "Checkpoint | None" = None  # the member whose weights were chosen
    variants: set[str] = field(default_factory=set)  # that its folder has, read or not
    files: Sequence[OpenFile] = ()
    shards: Sequence[str] = ()  # the names of those that its index lists
    beside: Beside = field(default_factory=Beside)
    adapters: dict[str, "Checkpoint"] = field(default_factory=dict)  # to merge into it, by path
    companions: Sequence[Hashable] = ()  # identities of other inputs, such as a recipe
    header: dict[str, str] = field(default_factory=dict)  # safetensors' `__metadata__`
    blockers: Sequence[str] = ()  # whatever would stop `torch.load(weights_only=True)`
    notes: list[Note] = field(default_factory=list)
    allowed: Sequence[str] = ()  # the codes of the refusals that the user turned into warnings
    unread: list[CheckpointError] = field(default_factory=list)  # of checkpoints inside this one
    breakage: Breakage | None = None
    graph: Any = None  # how another framework's file connects its layers, in that format's own form
    # The views of matrices that lie as (in, out), each with whether that is certain.
    in_out: dict[Hashable, bool] = field(default_factory=dict)
    # Of a live peft model: the scale of each LoRA, by the view of its A. It is 0 once merged.
    lora_scales: dict[Hashable, float] = field(default_factory=dict)

    @property
    def weights_format(self) -> str:
        return self.inner_format or self.format

    @property
    def is_from_gguf(self) -> bool:
        """Whether it is a GGUF file, or was converted from one and still has its names."""
        root = (self.turned_to or self).root
        has_names = isinstance(root, dict) and "token_embd.weight" in root
        return has_names or self.weights_format == "gguf"

    @property
    def framework(self) -> str | None:
        """The other framework whose names the weights have, even if they were converted since."""
        if self.is_from_gguf:
            return "gguf"
        if self.weights_format in FOREIGN_FORMATS:
            return self.weights_format
        root = (self.turned_to or self).root
        # As one text, the keys of torch's own files are passed over quickly.
        lines = "\n".join(["", *map(str, root), ""]) if isinstance(root, dict) else ""
        if "\nonnx::" in lines:
            return "onnx"
        if not any(f"{end}\n" in lines for end in _FOREIGN_ENDS):
            return None
        from ckpttool._io.foreign.converted import framework_by_keys

        return framework_by_keys(root)

    @property
    def runs_elsewhere(self) -> bool:
        """Whether only another framework can run its model. One in ONNX does run here."""
        return bool(self.in_out) or self.framework not in (None, "onnx")

    @property
    def as_onnx(self) -> "Checkpoint | None":
        """The ONNX file that it is, or that is all it holds as an archive."""
        if len(self.members) == 1:
            return next(iter(self.members.values())).as_onnx
        return self if self.weights_format == "onnx" and not self.members else None

    @property
    def chosen_part(self) -> "Checkpoint":
        """The component of a pipeline that was selected; otherwise the checkpoint itself."""
        return self.turned_to if self.components and self.turned_to else self

    def models(self, above: str = "") -> Iterator[tuple[str, "Checkpoint"]]:
        """Each model that was read of a pipeline, under its path, as in `prior.unet`."""
        for name, part in self.members.items():
            yield from part.models(f"{above}{name}.") if part.components else [(above + name, part)]

    def adapter_settings(self, *, must_be_sound: bool = True) -> dict[str, Any] | None:
        """A LoRA's config: diffusers keeps it in the header, and peft beside the file."""
        if (text := self.header.get(ADAPTER_HEADER)) is None:
            read = self.beside.settings if must_be_sound else self.beside.settings_if_sound
            return read(ADAPTER_CONFIG)
        try:
            found = json_text.read_object(
                MemoryStorage(text.encode(errors="replace")), self.name, ADAPTER_HEADER
            )
        except CheckpointError:
            if must_be_sound:
                raise
            return None
        # A pipeline puts its component's name before each, as in `unet.lora_alpha`.
        is_of_one = len({name.rpartition(".")[0] for name in found}) == 1
        return {name.rpartition(".")[2]: one for name, one in found.items()} if is_of_one else found

    def turn_to(self, path: str) -> None:
        """Take the config, the metadata and the format from the member at `path`, if any."""
        for name, member in self.members.items():
            if not name or f"{path}/".startswith(f"{name}/"):
                member.turn_to(path[len(name) :].removeprefix("/"))
                self.beside, self.header = member.beside, member.header
                self.inner_format, self.turned_to = member.weights_format, member.chosen_part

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
                for checkpoint in (self, *self.adapters.values()):
                    checkpoint._explain(error)
        finally:
            for file in self.every_file():
                file.close()

    def every_file(self) -> list[OpenFile]:
        """Those of the weights, of their config, and of the adapters."""
        others = (file for adapter in self.adapters.values() for file in adapter.every_file())
        return [*self.files, *self.beside.files.files, *others]

    def _explain(self, error: DamagedData) -> None:
        for file in self.files:
            file.verify()  # a file that is being rewritten only looks damaged
        key = self._owner(error.storage)
        if key is not None:
            raise damage_in(self.files, error, f"tensor {clipped(key, 200)}", self.name) from None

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


def damage_in(
    files: Sequence[OpenFile], error: DamagedData, what: str, name: str
) -> CheckpointError:
    """The error for damage to `what`. It names the file at fault if that is known, else `name`."""
    name = next((file.name for file in files if reads_from(error.storage, file)), name)
    message = f"{name} is damaged: {what} {error.args[0]}"
    return CheckpointError(message, code=error.code, hint=error.phrases[1])


def _without_module_plumbing(path: str) -> str:
    """Spell a path through a pickled module as its state dict would."""
    for table in ("_modules/", "_parameters/", "_buffers/"):
        path = path.removeprefix(table).replace(f"/{table}", ".")
    return path
