"""Reading what `pickle.dump` wrote: each storage is a small legacy file inside the pickle."""

from collections.abc import Callable
from typing import Any

from ckpttool._base.errors import CheckpointError, truncated, unsupported
from ckpttool._base.text import byte_size
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.formats import legacy
from ckpttool._io.pickle.fast_path import refuse_a_flood_of_tensors
from ckpttool._io.pickle.reader import EndOfData, PickleReader
from ckpttool._io.pickle.tensors import TensorBuilder
from ckpttool._io.registry import Format, Source, refuse_other_pickles
from ckpttool._tensor.storage import MemoryStorage, Storage
from ckpttool._tensor.tree import ByteString, Global

_FROM_BYTES = Global("torch.storage", "_load_from_bytes")


def _sniff(source: Source) -> bool:
    head = source.head
    if head[:1] == b"\x80":
        return head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05")
    # Protocols 0 and 1 have no header; these are how they open a dict or an object.
    return head.startswith((b"(dp", b"}q", b"(lp", b"]q", b"ccollections\n", b"ccopy_reg\n"))


def _read(given: Source) -> Checkpoint:
    source, name = given.data, given.name
    refuse_a_flood_of_tensors(source, name)
    builder = _EmbeddedBuilder(name)
    reader = PickleReader(source, builder)
    try:
        root = reader.load()
    except EndOfData:
        raise truncated(name, f"its pickle ends early, after {byte_size(source.nbytes)}") from None
    except CheckpointError:
        if ("joblib.numpy_pickle", "NumpyArrayWrapper") not in builder.globals:
            raise
        # It writes each array's bytes into the middle of the pickle.
        hint = "load it with joblib.load, and torch.save the model's state_dict()"
        raise unsupported(name, "a joblib file, which ckpttool does not read", hint) from None
    given.end = reader.position
    refuse_other_pickles(root, name)
    return Checkpoint(name=name, format="pickle", root=root, blockers=["the plain pickle format"])


class _EmbeddedBuilder(TensorBuilder):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._read: dict[int, tuple[Any, Any]] = {}

    def embeds_storage(self, maker: Any) -> bool:
        return isinstance(maker, Global) and maker == _FROM_BYTES

    def maker_of(self, name: str) -> Callable[..., Any] | None:
        return self._from_bytes if name == str(_FROM_BYTES) else super().maker_of(name)

    def _from_bytes(self, data: Any) -> Any:
        if id(data) not in self._read:
            source = data.raw if isinstance(data, ByteString) else data
            if not isinstance(source, (Storage, bytes)):
                raise TypeError("a storage that is not bytes")
            storage = MemoryStorage(source) if isinstance(source, bytes) else source
            inner = legacy.read(Source(self.name, storage))
            self._read[id(data)] = data, self.storage_of(inner.root)
        return self._read[id(data)][1]


FORMAT = Format("pickle", "plain pickle", _sniff, _read)
