"""Keras 2 and 3: an HDF5 file, or a `.keras` ZIP around one.

h5py finds where each array lies, and the bytes are then read as any other file's are.
"""

import contextlib
import math
import re
import struct
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ckpttool._base import limits
from ckpttool._base.errors import CheckpointError, damaged, truncated, unsupported
from ckpttool._base.notes import Note
from ckpttool._base.text import byte_size, clipped, naturally
from ckpttool._io import json_text
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.folders.beside import CONFIG
from ckpttool._io.folders.names import KERAS_WEIGHTS
from ckpttool._io.foreign.libraries import library
from ckpttool._io.inflation import AsFile, allowance_for
from ckpttool._io.registry import Format, Source
from ckpttool._tensor import dtypes
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.storage import Bytes, DamagedData, Derived, MemoryStorage, Storage
from ckpttool._tensor.tree import Label, Ordered
from ckpttool._tensor.views import Slice, numpy_layout

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_WHOLE_MODEL = "model_weights"  # Keras 2's group for the weights, where there is also a config
_TRAINING_STATE = r"(^|_)(optimizers?|metrics?)(_|$)"
_SHARD = r".+_([0-9]{5})\.weights\.h5"
_OWN_FILTERS = {1, 2, 3, 32000}  # gzip, shuffle, Fletcher's checksum, LZF; others load a plugin
_SAVE_WHOLE = "load it in Keras, and save it again as one .keras file"


@dataclass(kw_only=True)
class KerasCheckpoint(Checkpoint):
    """With what the file says of its layers. All of that is plain data, and none of it is run."""

    weights: dict[str, Any]
    config: dict[str, Any] | None = None
    version: str = ""
    backend: str = ""
    is_listed: bool = False  # whether it lists its layers and their weights, as Keras 2 does
    is_sorted: bool = False  # whether a conversion has lost the order of that list
    # Keras 3's keys go by class, so these are the layers' own names, by their paths. Layers without
    # weights are among them, and a name is empty where the file has none.
    layer_names: dict[str, str] = field(default_factory=dict)


def _sniff(source: Source) -> bool:
    if source.head.startswith(_SIGNATURE):
        return True
    return source.archive is not None and KERAS_WEIGHTS in source.archive.entries


def _read(source: Source) -> Checkpoint:
    archive, name = source.archive, source.name
    data = archive.open(KERAS_WEIGHTS) if archive else source.data
    with _opened(data, name) as file:
        checkpoint = _Walk(file, data, name).checkpoint()
        has_its_start = "vars" in file
    if archive and CONFIG in archive.entries:
        document = archive.open_document(CONFIG, limits.HEADER_BYTES)
        checkpoint.config = json_text.read_object(document, name, CONFIG)
    elif source.location and source.beside and source.location.basename == KERAS_WEIGHTS:
        checkpoint.config = source.beside.settings_if_sound()  # a `.keras` that is not zipped
    shard = source.location and re.fullmatch(_SHARD, source.location.basename)
    if shard and not (has_its_start and int(shard[1])):  # else the number is an epoch's
        message = f"{name} is one shard of a Keras model, so it may have only a part of the weights"
        checkpoint.notes.append(Note("one-shard", message, _SAVE_WHOLE))
    return checkpoint


@contextlib.contextmanager
def _opened(data: Storage, name: str) -> Iterator[Any]:
    """Give h5py's file. It gets no path, so it knows of no folder to look in."""
    h5py = library("h5py", name)
    try:
        with h5py.File(_WithSoundHeaps(data, limits.GIB), "r") as file:
            yield file
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:  # h5py raises nearly every kind
        if "truncated file" in str(error):
            evidence = f"it ends after {byte_size(data.nbytes)}, before its HDF5 header says"
            raise truncated(name, evidence) from None
        raise damaged(name, f"h5py cannot read it ({clipped(str(error), 160)})") from None


class _WithSoundHeaps(AsFile):
    """HDF5 loops for ever, deaf to Ctrl-C, on a heap of texts in which an entry has no size.

    Zeros are such an entry. So each heap is walked here, as the library comes to read it.
    """

    def read(self, size: int = -1) -> bytes:
        start, data = self._position, super().read(size)
        if data.startswith(b"GCOL\x01"):
            size = min(int.from_bytes(data[8:16], "little"), self._storage.nbytes - start)
            heap, at = bytes(self._storage.read(start, min(size, limits.HEADER_BYTES))), 16
            while at + 16 <= len(heap):
                index, own = struct.unpack_from("<H6xQ", heap, at)
                if not own + index or own > size:
                    raise ValueError("a heap of texts is damaged")
                at += 16 + -(-own // 8) * 8 if index else own  # the index 0 is its free space
        return data


class _Walk:
    """Visits every link of a file, and follows only those that stay inside it."""

    def __init__(self, file: Any, data: Storage, name: str) -> None:
        self._h5py, self._file = library("h5py", name), file
        self._data, self._name = data, name
        self._allowance = allowance_for(data)
        self._seen: set[Hashable] = set()
        self._layer_names: dict[str, str] = {}
        self._stored_bytes = 0

    def checkpoint(self) -> KerasCheckpoint:
        top = dict(self._children(self._file))
        home = top.get(_WHOLE_MODEL, self._file)
        for own, item in top.items() if home is not self._file else ():
            if own != _WHOLE_MODEL:  # only to refuse what points elsewhere
                list(self._tensors(item, (own,)))
        listed = _names_in(home, "layer_names")
        if not listed and not self._is_keras(top):
            what = "an HDF5 file that Keras did not write"
            raise unsupported(self._name, what, "save its arrays with safetensors")
        inside = top if home is self._file else dict(self._children(home))
        found: dict[str, Any] = {}
        for own, item in inside.items():
            tensors = dict(self._tensors(item, (own,)))
            is_other = not listed and _is_training_state(own, tensors)
            found |= {own: Label("training state")} if is_other else tensors
        # Every link was checked by now, so a layer may be looked up by its name, slashes and all.
        order = [f"{own}/{one}" for own in listed for one in _names_in(home[own], "weight_names")]
        weights = Ordered()
        for path in dict.fromkeys([*order, *found]):
            if path not in found:
                raise damaged(self._name, f"it lists {clipped(path, 120)}, which it does not have")
            if weights.setdefault(_key(path), found[path]) is not found[path]:
                raise damaged(self._name, f"two arrays are named {clipped(_key(path), 120)}")
        others = {own: Label("training state") for own in top if own != _WHOLE_MODEL}
        return KerasCheckpoint(
            name=self._name,
            format=FORMAT.name,
            root=weights if home is self._file else {_WHOLE_MODEL: weights, **others},
            blockers=["Keras' format"],
            weights=weights,
            config=self._config(),
            version=_text(home.attrs.get("keras_version")),
            backend=_text(home.attrs.get("backend")),
            is_listed=bool(listed),
            layer_names=dict.fromkeys(map(_key, listed), "") | self._layer_names,
        )

    def _is_keras(self, top: dict[str, Any]) -> bool:
        """Whether it has Keras 3's groups. A later shard has them only further in."""
        groups = (one for one in top.values() if isinstance(one, self._h5py.Group))
        return bool({"vars", "layers"} & top.keys()) or any("vars" in list(one) for one in groups)

    def _config(self) -> dict[str, Any] | None:
        if not (text := _text(self._file.attrs.get("model_config"))):
            return None
        stored = MemoryStorage(text.encode(errors="replace"))
        return json_text.read_object(stored, self._name, "model_config")

    def _children(self, group: Any) -> Iterator[tuple[str, Any]]:
        limits.check_tensor_count(self._name, len(self._seen) + len(group))
        for name in sorted(group, key=naturally):
            if not isinstance(group.get(name, getlink=True), self._h5py.HardLink):
                raise self._points_elsewhere(f"{group.name}/{name}", "is a link")
            child = group[name]
            if (address := self._h5py.h5o.get_info(child.id).addr) in self._seen:
                raise damaged(self._name, f"{clipped(child.name, 120)} occurs in it twice")
            self._seen.add(address)
            yield name, child

    def _tensors(self, item: Any, steps: tuple[str, ...]) -> Iterator[tuple[str, LazyTensor]]:
        limits.check_nesting(self._name, len(steps))
        if not isinstance(item, self._h5py.Group):
            yield "/".join(steps), self._tensor(item)
            return
        if steps[-1] == "vars":
            self._layer_names[_key("/".join(steps[:-1]))] = _text(item.attrs.get("name"))
        for name, child in self._children(item):
            yield from self._tensors(child, (*steps, name))

    def _tensor(self, dataset: Any) -> LazyTensor:
        array, settings = f"its array {clipped(dataset.name, 120)}", dataset.id.get_create_plist()
        if settings.get_layout() == self._h5py.h5d.VIRTUAL or settings.get_external_count():
            raise self._points_elsewhere(dataset.name, "has its values elsewhere")
        code, shape = dataset.dtype.str, tuple(map(int, dataset.shape))
        dtype = dtypes.of_numpy_code(code[1:])
        if code[1:] == "V2" and _text(dataset.attrs.get("dtype")) == "bfloat16":
            dtype = dtypes.BY_NAME["bfloat16"]
        filters = {settings.get_filter(number)[0] for number in range(settings.get_nfilters())}
        if dtype is None or not filters <= _OWN_FILTERS:
            why = "is compressed by a plugin" if dtype else f"has the dtype {code}"
            hint = "save the model's weights from Keras, as arrays of numbers"
            raise unsupported(self._name, f"an HDF5 file, and {array} {why}", hint)
        if math.prod(filter(None, shape)) >= 1 << 48:
            raise limits.exceeded(self._name, f"{array} has an impossible shape")
        nbytes, start = math.prod(shape) * dtype.itemsize, dataset.id.get_offset()
        data: Storage = MemoryStorage(b"")
        is_plain = dataset.id.get_type() == self._h5py.h5t.py_create(dataset.dtype)
        if nbytes and start is not None and is_plain:
            self._stored_bytes += nbytes
            if max(start + nbytes, self._stored_bytes) > self._data.nbytes:
                raise damaged(self._name, f"{array} has not the bytes that its shape needs")
            data = Slice(self._data, start, nbytes)
        elif nbytes:
            chunk = math.prod(dataset.chunks or ()) * dtype.itemsize
            self._allowance.spend(self._name, max(nbytes, chunk))
            if not dataset.id.get_storage_size():
                raise damaged(self._name, f"{array} was never written")
            row = nbytes // shape[0] if shape else nbytes
            data = _Decoded(self._data, self._name, dataset.name, nbytes, row)
        return numpy_layout(dtype, shape, data, is_big_endian=code[0] == ">", is_fortran=False)

    def _points_elsewhere(self, path: str, how: str) -> CheckpointError:
        return CheckpointError(
            f"{self._name} may point to other files: {clipped(path.lstrip('/'), 120)} {how}",
            code="bad-index",
            hint=f"Keras writes no such thing; if you trust the file, {_SAVE_WHOLE}",
        )


class _Decoded(Derived):
    """An array that lies in chunks, perhaps compressed, which only h5py can put together."""

    __slots__ = ("_name", "_path", "_row")

    def __init__(self, source: Storage, name: str, path: str, nbytes: int, row: int) -> None:
        self._source, self.nbytes = source, nbytes
        self._name, self._path, self._row = name, path, row

    @property
    def block_size(self) -> int:
        return 16 * limits.MIB  # each read opens the file anew

    def read(self, start: int, size: int) -> Bytes:
        first, end = start // self._row, -(-(start + size) // self._row)
        with _opened(self._source, self._name) as file:
            dataset = file[self._path]
            try:
                data: bytes = dataset[slice(first, end) if dataset.shape else ...].tobytes()
            except OSError:
                raise DamagedData(self, "cannot be decoded") from None
        return data[start - first * self._row :][:size]


def _key(path: str) -> str:
    """`dense/kernel:0` gives `dense.kernel`. On Windows, early versions wrote backslashes."""
    return re.sub(r"[/\\]", ".", path.removesuffix(":0"))


def _is_training_state(name: str, tensors: dict[str, LazyTensor]) -> bool:
    """Whether one of a Keras 3 model's attributes is an optimizer, or a metric."""
    if name in ("layers", "vars"):
        return False
    if tensors and all(not tensor.shape for tensor in tensors.values()):
        return bool(re.search(f"{_TRAINING_STATE}|tracker", name))
    steps, rate = (tensors.get(f"{name}/vars/{number}") for number in (0, 1))
    counts_steps = steps and rate and not steps.shape and steps.dtype.kind == "int"
    return bool(counts_steps or re.fullmatch(r"optimizer|_?(compile_)?metrics", name))


def _names_in(item: Any, attribute: str) -> list[str]:
    """A list of names, which Keras 2 cuts into `layer_names0` and so on if it is long."""
    parts, attributes = [attribute] * (attribute in item.attrs), item.attrs
    while attribute not in attributes and (part := f"{attribute}{len(parts)}") in attributes:
        parts.append(part)
    return [_text(name) for part in parts for name in attributes[part]]


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str) else ""


FORMAT = Format("keras", "Keras", _sniff, _read, keeps_order=False)
