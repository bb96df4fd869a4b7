"""Reading and writing safetensors.

The library needs every tensor in memory to write a file, and maps a file to read it, which kills
the process if the file shrinks. So both are done here, and the library checks each output.
"""

import sys
from collections.abc import Collection, Mapping
from typing import Any

from ckpttool._base import limits
from ckpttool._base.errors import OUR_FAULT, CheckpointError, damaged, truncated, unsupported
from ckpttool._base.hints import command, phrase, spelt
from ckpttool._base.keys import globs_for
from ckpttool._base.notes import Note
from ckpttool._base.options import Option
from ckpttool._base.progress import Progress
from ckpttool._base.text import byte_size, clipped, listed
from ckpttool._io import json_text
from ckpttool._io.atomic import Sink
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.pickle.reader import MALFORMED
from ckpttool._io.pickle.tensors import shape_of
from ckpttool._io.registry import Contents, Format, Source
from ckpttool._tensor import dtypes
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.storage import Storage
from ckpttool._tensor.tree import Ordered, describe
from ckpttool._tensor.views import Slice, check_expansion, packed

_CHECKED_IN_MEMORY = 16 * limits.MIB  # the largest output that the library is given as bytes


def check_fits(entries: Mapping[str, Any]) -> None:
    """Refuse, by key, whatever the format cannot hold."""
    unfit = [key for key, value in entries.items() if not _fits(key, value)]
    if unfit:
        named = listed([f"{key} ({describe(entries[key])})" for key in unfit[:50]] + unfit[50:])
        excluding = spelt([Option("exclude", (text,)) for text in globs_for(unfit, entries)])
        raise CheckpointError(
            f"safetensors cannot hold {named}",
            code="unsupported-value",
            hint=phrase("write a .pth file, or leave them out with {}", excluding),
        )
    check_expansion(entries.values())


def _fits(key: str, value: Any) -> bool:
    if not isinstance(value, LazyTensor) or not value.dtype.safetensors or key == "__metadata__":
        return False
    is_unicode = key.isascii() or not any("\ud800" <= char <= "\udfff" for char in key)
    return is_unicode and (value.dtype.safetensors != "F4" or bool(value.shape))


class Safetensors:
    """Tensors that are laid out and ready to be written."""

    def __init__(self, contents: Contents) -> None:
        tensors, metadata = contents.entries, contents.header
        check_fits(tensors)
        self._dtype_names = {tensor.dtype.safetensors for tensor in tensors.values()}
        # The data goes widest dtype first, which keeps every tensor aligned.
        self._storages, starts, self.nbytes = [], {}, 0
        for key, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
            self._storages.append(packed(tensor))
            starts[key] = self.nbytes
            self.nbytes += tensor.nbytes
        header: dict[str, Any] = {"__metadata__": {**metadata, "format": "pt"}}
        for key, tensor in tensors.items():
            shape = tensor.shape
            if tensor.dtype.safetensors == "F4":  # counted in halves of torch's elements
                shape = (*shape[:-1], 2 * shape[-1])
            offsets = starts[key], starts[key] + tensor.nbytes
            header[key] = {
                "dtype": tensor.dtype.safetensors,
                "shape": shape,
                "data_offsets": offsets,
            }
        text = json_text.compact(header)
        self._header = text + b" " * (-len(text) % 8)
        if len(self._header) > limits.HEADER_BYTES:
            raise CheckpointError(
                f"{len(tensors):,} tensors need a larger header than safetensors allows",
                code="unsupported-value",
                hint=phrase("write a .pth file, or shards with convert {max_shard_size}"),
            )

    def write(self, sink: Sink, progress: Progress) -> None:
        """Write the file, and have the library open it."""
        from ckpttool._tensor.blocks.parallel import streamed

        sink.write(len(self._header).to_bytes(8, "little") + self._header)
        with streamed(self._storages, progress) as storages:
            for _, blocks in storages:
                for block in blocks:
                    sink.write(block)
        sink.flush()
        _check_with_the_library(sink.path, sink.position, self._dtype_names)


def _check_with_the_library(path: str, nbytes: int, dtype_names: Collection[str | None]) -> None:
    """Raise unless the library opens the file. Skipped if it lacks a dtype, or cannot map it."""
    from safetensors import SafetensorError, deserialize, safe_open

    try:
        if nbytes <= _CHECKED_IN_MEMORY:  # `safe_open` imports numpy, which a short run would feel
            with open(path, "rb") as file:
                deserialize(file.read())
        elif _has_room_for_numpy(nbytes):
            with safe_open(path, framework="numpy"):
                pass
    except (OSError, MemoryError):  # no room to map it, or a file system that maps nothing
        return
    except SafetensorError as error:
        if all(map(_library_knows, dtype_names)):
            raise CheckpointError(
                f"the safetensors library cannot open what was written: {clipped(str(error), 200)}",
                code="unwritable",
                hint=f"nothing was replaced; if the disk is sound, {OUR_FAULT}",
            ) from None


def _has_room_for_numpy(mapped_bytes: int) -> bool:
    """Under a tight `ulimit -v`, numpy's BLAS ends the process as it loads."""
    if "numpy" in sys.modules or sys.platform == "win32":
        return True
    import resource

    most, _ = resource.getrlimit(resource.RLIMIT_AS)
    return most == resource.RLIM_INFINITY or most > mapped_bytes + 4 * limits.GIB


def _library_knows(dtype_name: str | None) -> bool:
    """Whether the installed version opens a file with one empty tensor of that dtype."""
    from safetensors import SafetensorError, deserialize

    header = json_text.compact({"a": {"dtype": dtype_name, "shape": [0], "data_offsets": [0, 0]}})
    try:
        deserialize(len(header).to_bytes(8, "little") + header)
    except SafetensorError:
        return False
    return True


def matches(head: bytes) -> bool:
    return head[6:8] == b"\0\0" and head[8:].lstrip()[:1] == b"{"


def _read(given: Source) -> Checkpoint:
    checkpoint, origin, ranges = read_header(given)
    covered, size = max(ranges.values(), default=(0, 0))[1], given.data.nbytes - origin
    if covered > size:
        raise truncated(given.name, f"it has {size:,} of its {covered:,} bytes of data")
    if covered < size:
        raise damaged(given.name, f"it has {size - covered:,} bytes after its last tensor")
    return checkpoint


def read_header(given: Source) -> tuple[Checkpoint, int, dict[str, tuple[int, int]]]:
    """Return the checkpoint, where its data starts, and each key's range within that data."""
    source, name = given.data, given.name
    header_size = int.from_bytes(source.read(0, 8), "little")
    if header_size > limits.HEADER_BYTES:
        raise limits.exceeded(name, f"its header takes {byte_size(header_size)}")
    origin = 8 + header_size
    if origin > source.nbytes:
        raise truncated(name, f"it ends inside its header, after {byte_size(source.nbytes)}")
    header = json_text.read_object(Slice(source, 8, header_size), name, "header")
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise damaged(name, "its __metadata__ holds more than text")
    limits.check_tensor_count(name, len(header))
    state, ranges = Ordered(), {}
    for key, entry in header.items():
        try:
            start, end = entry["data_offsets"]
            if type(start) is not int or type(end) is not int:
                raise TypeError
            state[key] = _tensor(entry, Slice(source, origin + start, end - start), name)
        except MALFORMED:
            raise damaged(name, f"its header entry for {clipped(key, 120)} is wrong") from None
        ranges[key] = start, end
    _check_cover(ranges.values(), name)
    notes = dropped_ties(metadata, state)
    found = Checkpoint(name=name, format="safetensors", root=state, header=metadata, notes=notes)
    return found, origin, ranges


def dropped_ties(metadata: dict[str, Any], state: dict[str, Any]) -> list[Note]:
    """The note on tied keys that `save_model` left out, and recorded as `dropped: kept`."""
    dropped = [
        key
        for key, kept in metadata.items()
        if isinstance(kept, str) and kept in state and key not in state
    ]
    if not dropped:
        return []
    # The record does not say which view of the kept tensor each one was.
    message = f"tied keys were left out when this was saved: {listed(dropped)}"
    fix = command("fix", options=[Option("model", ("SPEC",))])
    hint = phrase("load_into, and `{}`, fill in what the model ties", fix)
    return [Note("ties-dropped", message, hint)]


def _tensor(entry: Any, storage: Storage, name: str) -> LazyTensor:
    dtype, shape = dtypes.BY_SAFETENSORS_NAME.get(entry["dtype"]), shape_of(entry["shape"])
    if dtype is None:
        what = f"safetensors with the dtype {clipped(entry['dtype'], 20)}, which torch lacks"
        raise unsupported(name, what, "convert those tensors with the tool that wrote them")
    if dtype.safetensors == "F4":  # torch packs two to an element
        if shape[-1] % 2:
            raise ValueError
        shape = (*shape[:-1], shape[-1] // 2)
    tensor = LazyTensor.dense(dtype, shape, storage)
    if tensor.nbytes != storage.nbytes:
        raise ValueError
    return tensor


def _check_cover(ranges: Collection[tuple[int, int]], name: str) -> None:
    covered = 0
    for start, end in sorted(ranges):
        if start != covered:
            raise damaged(name, "its tensors overlap or leave a hole")
        covered = end


FORMAT = Format(
    "safetensors",
    "safetensors",
    sniff=lambda source: matches(source.head),
    read=_read,
    write=Safetensors,
    keeps_order=False,
)
