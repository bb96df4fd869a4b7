"""Reading a `torch.distributed.checkpoint` folder: tensors in chunks, each a torch ZIP."""

import math
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ckpttool._base import limits
from ckpttool._base.errors import CheckpointError, damaged, truncated, unsupported
from ckpttool._base.text import clipped
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.folders.names import whole_files
from ckpttool._io.formats.torch_zip import DCP_PART
from ckpttool._io.location import FileSet, Location
from ckpttool._io.pickle.objects import Builder
from ckpttool._io.pickle.reader import MALFORMED, EndOfData, PickleReader
from ckpttool._io.pickle.tensors import dtype_of, shape_of
from ckpttool._io.ranks import joining
from ckpttool._io.registry import Format, Source, read_bytes
from ckpttool._tensor.assembled import assembled, cover_exactly
from ckpttool._tensor.dtypes import DType
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._tensor.storage import Alias, Run, Storage
from ckpttool._tensor.tree import Instance
from ckpttool._tensor.views import Slice, check_expansion, packed

METADATA = ".metadata"

# `use_collectives=False` has each rank save a metadata file of its own.
_RANK_METADATA = re.compile(r"__(0|[1-9][0-9]{0,6})\.metadata")
_RANK_DATA = re.compile(DCP_PART)
_OPENING = threading.RLock()  # a chunk that two threads opened would have two sets of checks


def _sniff(source: Source) -> bool:
    """Recognise the folder or a file of it by name, as the files have no signature."""
    if source.location is None:
        return False
    if source.listing is None:
        name = source.location.basename
        return name == METADATA or bool(
            _RANK_METADATA.fullmatch(name) or _RANK_DATA.fullmatch(name)
        )
    # A folder with each rank's metadata and a gathered file beside it is read as that file.
    has_ranks = any(map(_RANK_METADATA.fullmatch, source.listing))
    return METADATA in source.listing or (has_ranks and not whole_files(source.listing))


def _metadata_names(folder: str, names: Sequence[str]) -> list[str]:
    """The folder's one metadata file, or each rank's in order if the ranks saved on their own."""
    if METADATA in names:
        return [METADATA]
    ranks = {int(match[1]) for match in map(_RANK_METADATA.fullmatch, names) if match}
    if ranks:
        ranks_with_data = {int(match[1]) for match in map(_RANK_DATA.fullmatch, names) if match}
        count = 1 + max(ranks | ranks_with_data)
        if (absent := next((r for r in range(count) if r not in ranks), None)) is not None:
            raise CheckpointError(
                f"{folder} lacks __{absent}{METADATA}, which rank {absent} should have saved",
                code="missing-shard",
                hint="copy the files of every rank into the one folder",
            )
    return [f"__{rank}{METADATA}" for rank in sorted(ranks)]


def _read(source: Source) -> Checkpoint:
    place, name = source.location, source.name
    assert place
    named = None
    if source.listing is None:
        if _RANK_DATA.fullmatch(place.basename):  # it would read as its last chunk alone
            raise unsupported(name, "one part of a distributed checkpoint", "pass its folder")
        named, place = place.basename, place.parent()
    names = [METADATA] if named == METADATA else place.listing()
    if names is None:  # each rank has one, and nothing else tells how many there are
        raise unsupported(name, "one rank's metadata", "its folder must be one that is listed")
    metadata = list(map(place.child, _metadata_names(place.name, names)))
    folder = _Folder(metadata[0], source.files)
    try:
        for file in map(source.files.open, metadata):
            folder.add(PickleReader(file, Builder(file.name)).load().attributes)
        root = folder.tree()
    except EndOfData:
        raise truncated(file.name, "its pickle ends early") from None
    except MALFORMED:
        raise damaged(file.name, "it does not describe a distributed checkpoint") from None
    source.taken.update(filter(_RANK_DATA.fullmatch, names))
    notes = joining.disputed_notes(folder.disputed) + joining.twice_notes(folder.rivals())
    return Checkpoint(name=name, format="dcp", root=root, notes=notes)


class _Folder:
    def __init__(self, index: Location, files: FileSet) -> None:
        self.disputed: dict[str, None] = {}  # keys of which two ranks hold different copies
        self._index, self._name = index, index.name
        self._files = files
        self._items: dict[Any, Instance] = {}
        self._paths: dict[Any, Any] = {}
        self._chunks: dict[Any, dict[Shape, Shape]] = {}  # key -> origin -> sizes
        self._places: dict[tuple[str, Shape | None], list[dict[str, Any]]] = {}
        self._with_parts: dict[str, Storage] = {}  # the files that hold a part of some matrix

    def add(self, fields: dict[str, Any]) -> None:
        """Take in one metadata file."""
        items, places = fields["state_dict_metadata"], fields["storage_data"]
        limits.check_tensor_count(self._name, len(self._places) + max(len(items), len(places)))
        self._paths.update(fields.get("planner_data") or {})
        for key, item in items.items():
            first = self._items.setdefault(key, item)
            if first.attributes.get("size") != item.attributes.get("size"):
                raise damaged(self._name, f"its ranks disagree on the shape of {clipped(key, 120)}")
            for chunk in item.attributes.get("chunks", ()):
                origin, sizes = (shape_of(chunk.attributes[name]) for name in ("offsets", "sizes"))
                if 0 not in sizes:  # else a rank with no share
                    self._chunks.setdefault(key, {}).setdefault(origin, sizes)
        for index, place in places.items():
            offset = index.attributes.get("offset")
            at = "" + index.attributes["fqn"], None if offset is None else shape_of(offset)
            self._places.setdefault(at, []).append(place.attributes)

    def tree(self) -> Any:
        """The nested state dict that was flattened for saving."""
        root = _Branch()
        for key, item in self._items.items():
            *path, last = steps = self._paths.get(key) or (key,)
            limits.check_nesting(self._name, len(steps))
            if not all(isinstance(step, (str, int)) for step in steps):
                raise TypeError
            branch = root
            for step in path:
                branch = branch.setdefault(step, _Branch())
                if not isinstance(branch, _Branch):
                    raise TypeError
            is_tensor = "chunks" in item.attributes
            branch[last] = self._tensor(key, item) if is_tensor else self._saved(key)
        return root.settled()

    def rivals(self) -> dict[str, list[Storage]]:
        """The ranks' files that are as long as another, so that one may be a copy."""
        sizes = Counter(file.nbytes for file in self._with_parts.values())
        return {name: [file] for name, file in self._with_parts.items() if sizes[file.nbytes] > 1}

    def _saved(self, key: str) -> Any:
        """An entry that is no tensor."""
        return self._open(key, self._bytes_at(key, self._places.pop((key, None))[0]))

    def _bytes_at(self, key: str, place: dict[str, Any]) -> Slice:
        if place.get("transform_descriptors"):
            what = "a distributed checkpoint with encoded (compressed or encrypted) chunks"
            raise unsupported(self._name, what, "save it without stream extensions")
        file = self._files.member(self._index, place["relative_path"])
        start, size = shape_of((place["offset"],))[0], shape_of((place["length"],))[0]
        if start + size > file.nbytes:
            raise truncated(file.name, f"it ends before the end of {clipped(key, 120)}")
        return Slice(file, start, size)

    def _open(self, key: str, data: Slice) -> Any:
        file: Any = data.sources[0]
        return read_bytes(data, f"{file.name} ({clipped(key, 120)})").root

    def _chunk(self, key: str, dtype: DType, origin: Shape, sizes: Shape) -> LazyTensor:
        first, *copies = (self._bytes_at(key, place) for place in self._places.pop((key, origin)))

        def open_chunk(data: Slice = first) -> LazyTensor:
            piece = self._open(key, data)
            if not isinstance(piece, LazyTensor) or (piece.dtype, piece.shape) != (dtype, sizes):
                raise damaged(self._name, f"a chunk of {clipped(key, 120)} is not what it lists")
            return piece

        if len(sizes) > 1 and len(self._chunks[key]) > 1 and not copies:
            file: Any = first.sources[0]
            self._with_parts[file.name] = file
        # Copies are compared by the CRCs that they declare, so that no data is read.
        if copies and len({open_chunk(data).storage.crc for data in (first, *copies)}) > 1:
            self.disputed[key] = None
        nbytes = math.prod(sizes) * dtype.itemsize
        if nbytes > first.nbytes:  # only an expanded view can be that, and it has a limit
            return open_chunk()
        return LazyTensor.dense(dtype, sizes, _Chunk(nbytes, open_chunk, first))

    def _tensor(self, key: str, item: Instance) -> LazyTensor:
        properties = item.attributes["properties"].state
        dtype = dtype_of(properties["dtype"] if isinstance(properties, dict) else properties[0])
        shape, chunks = shape_of(item.attributes["size"]), self._chunks.get(key, {})
        pieces = [(at, self._chunk(key, dtype, at, sizes)) for at, sizes in chunks.items()]
        if not cover_exactly(shape, pieces):
            raise damaged(self._name, f"the chunks of {clipped(key, 120)} overlap or leave a hole")
        if len(pieces) == 1:
            return pieces[0][1]
        check_expansion(piece for _, piece in pieces)
        return assembled(dtype, shape, pieces)


class _Branch(dict[Any, Any]):
    def settled(self) -> Any:
        """Plain dicts, and lists where the steps were indices."""
        items = {k: v.settled() if isinstance(v, _Branch) else v for k, v in self.items()}
        if items and items.keys() == set(range(len(items))):
            return [items[index] for index in range(len(items))]
        return items


class _Chunk(Alias):
    """A chunk's elements in row-major order. Its own small ZIP is opened on the first use."""

    __slots__ = ("_open", "_packed", "_saved")

    def __init__(self, nbytes: int, open_chunk: Callable[[], LazyTensor], saved: Storage) -> None:
        self.nbytes = nbytes
        self._saved = saved
        self._open = open_chunk
        self._packed: Storage | None = None

    @property
    def sources(self) -> Sequence[Storage]:
        with _OPENING:
            self._packed = self._packed or packed(self._open())
        return (self._packed,)

    def runs(self, start: int, size: int) -> Iterator[Run]:
        first, end = (at * self._saved.nbytes // self.nbytes for at in (start, start + size))
        yield self._saved, first, end - first


FORMAT = Format("dcp", "distributed checkpoint", _sniff, _read, keeps_order=False)
