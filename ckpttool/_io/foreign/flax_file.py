"""Flax's msgpack: nested maps of arrays. msgpack walks them, and only their places are kept."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool._base import limits
from ckpttool._base.errors import CheckpointError, damaged, truncated, unsupported
from ckpttool._base.text import byte_size, clipped
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.foreign.libraries import library
from ckpttool._io.inflation import AsFile
from ckpttool._io.location import Location
from ckpttool._io.registry import Format, Source, opened
from ckpttool._tensor import dtypes
from ckpttool._tensor.assembled import Chain
from ckpttool._tensor.dtypes import DType
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._tensor.tree import Label, Ordered, walk
from ckpttool._tensor.views import Slice

PARAMS = "params"

_START = rb"(?s)(?:[\x81-\x8f]|\xde..)(?:([\xa1-\xbf])|\xd9(.))([ -~]+)"  # a map, and a short key
_ARRAYS = (1, 3)  # the codes of Flax's extensions for an array and a scalar
_CHUNKED = "__msgpack_chunked_array__"
_LARGEST_VALUE = 2 * limits.GIB  # Flax cuts arrays at 1 GiB
_LONGEST_HEAD = 1024  # of an array: its shape and its dtype
_OPTIMIZER = r"(.*_)?opt(imizer)?_states?(_.*)?"
_BOOKKEEPING = r"(.*_)?(rngs?|keys?|step|epoch|metrics|dynamic_scale)"
_ORBAX_FILES = frozenset({"_METADATA", "_CHECKPOINT_METADATA", "manifest.ocdbt"})


def _sniff(source: Source) -> bool:
    start = re.match(_START, source.head)
    return bool(start and len(start[3]) >= (ord(start[2]) if start[2] else ord(start[1]) - 0xA0))


def _read(source: Source) -> Checkpoint:
    tree = _Walk(source).tree()
    if not _has_arrays(tree):
        what = "a msgpack file without any of Flax's arrays"
        raise unsupported(source.name, what, "save the weights with safetensors, from their tool")
    return Checkpoint(name=source.name, format="flax", root=_sets(tree), blockers=["Flax's format"])


def refuse_orbax(folder: Location, names: Sequence[str]) -> None:
    """Raise if a folder without other weights is Orbax's, or holds its numbered steps."""
    steps = [name for name in names if re.fullmatch(r"(checkpoint_)?[0-9]+", name)]
    is_orbax = any(place.has_any([*_ORBAX_FILES]) for place in map(folder.child, steps[-1:]))
    if "checkpoint" in names:  # the oldest layout has no other sign
        with opened(folder.child("checkpoint")) as source:
            is_orbax |= _sniff(source)
    if is_orbax or not _ORBAX_FILES.isdisjoint(names):
        raise _orbax(folder.name, "an Orbax checkpoint")


def _orbax(name: str, what: str) -> CheckpointError:
    hint = "restore it with Orbax, and write what flax.serialization.to_bytes gives to a file"
    return unsupported(name, f"{what}, which ckpttool does not read", hint)


class _Array(NamedTuple):
    """An array whose bytes end where its value in the file does."""

    dtype: DType
    shape: Shape


class _Walk:
    def __init__(self, source: Source) -> None:
        self._msgpack = library("msgpack", source.name)
        self._data, self._name = source.data, source.name
        self._values = 0
        self._unpacker = self._msgpack.Unpacker(
            AsFile(source.data),
            read_size=limits.MIB,
            max_buffer_size=_LARGEST_VALUE,
            max_array_len=limits.TENSORS,
            max_map_len=limits.TENSORS,
            ext_hook=self._extension,
        )

    def tree(self) -> dict[str, Any]:
        name, size = self._name, self._data.nbytes
        try:
            tree: dict[str, Any] = self._value(0)
        except self._msgpack.OutOfData:
            raise truncated(name, f"its msgpack ends early, after {byte_size(size)}") from None
        except self._msgpack.BufferFull:
            raise limits.exceeded(name, f"a value takes over {byte_size(_LARGEST_VALUE)}") from None
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            raise damaged(name, f"msgpack cannot read it ({clipped(str(error), 120)})") from None
        if rest := size - self._unpacker.tell():
            raise damaged(name, f"it has {rest:,} bytes after its last value")
        return tree

    def _value(self, depth: int) -> Any:
        """The next value. A list becomes a dict by its indices, as in Flax's own state dicts."""
        limits.check_nesting(self._name, depth)
        unpacker = self._unpacker
        for read_header in (unpacker.read_map_header, unpacker.read_array_header):
            try:
                count = read_header()
            except ValueError:  # it is of another type
                continue
            self._values += count
            limits.check_tensor_count(self._name, self._values)
            has_keys, found = read_header == unpacker.read_map_header, {}
            for number in range(count):
                key = str(unpacker.unpack() if has_keys else number)
                found[key] = self._value(depth + 1)
            if len(found) < count:
                raise ValueError("a key occurs twice")
            return _joined(found) if _CHUNKED in found else found
        value = unpacker.unpack()
        if isinstance(value, str) and value.startswith("PLACEHOLDER://"):
            raise _orbax(self._name, "a part of an Orbax checkpoint")
        if not isinstance(value, _Array):
            return value if isinstance(value, (str, int, float, type(None))) else Label("bytes")
        nbytes = math.prod(value.shape) * value.dtype.itemsize
        return LazyTensor.dense(*value, Slice(self._data, unpacker.tell() - nbytes, nbytes))

    def _extension(self, code: int, data: bytes) -> _Array | Label:
        if code not in _ARRAYS:
            return Label("a msgpack extension")
        head = self._msgpack.Unpacker(max_buffer_size=_LONGEST_HEAD)
        head.feed(data[:_LONGEST_HEAD])
        try:
            count, shape, name = head.read_array_header(), _shape(head.unpack()), head.unpack()
        except self._msgpack.OutOfData:
            raise ValueError("an array has a broken header") from None
        if (dtype := dtypes.BY_NAME.get(name)) is None or dtype.kind == "opaque":
            what = f"a Flax file with the dtype {clipped(str(name), 20)}, which torch lacks"
            raise unsupported(self._name, what, "convert those arrays in Flax, and save it again")
        # What lies between the dtype and the bytes is their length, in one of three widths.
        between = len(data) - head.tell() - math.prod(shape) * dtype.itemsize
        if count != 3 or between not in (2, 3, 5):
            raise ValueError("an array has not the bytes that its shape needs")
        return _Array(dtype, shape)


def _shape(sizes: Any) -> Shape:
    shape = tuple(sizes)
    are_sizes = all(type(size) is int and size >= 0 for size in shape)
    if not are_sizes or len(shape) > limits.DIMENSIONS or math.prod(filter(None, shape)) >= 1 << 48:
        raise ValueError("an array has an impossible shape")
    return shape


def _joined(chunked: Mapping[str, Any]) -> LazyTensor:
    """The array that Flax has cut into flat chunks."""
    shape, chunks = (
        [own[str(number)] for number in range(len(own))]
        for own in (chunked["shape"], chunked["chunks"])
    )
    storage = Chain([one.storage for one in chunks])
    tensor = LazyTensor.dense(chunks[0].dtype, _shape(shape), storage)
    if tensor.nbytes != storage.nbytes or any(one.dtype is not tensor.dtype for one in chunks):
        raise ValueError("the chunks of an array do not make up its shape")
    return tensor


def _sets(tree: dict[str, Any]) -> dict[str, Any]:
    """Flatten each model's variables, as in `params.Dense_0.kernel`, and leave the rest around it.

    A tree beside `params` with the same keys, such as their average, is a model of its own.
    """
    if not _is_a_container(tree):
        return _flat(tree)
    found, own = Ordered(), dict[str, Any]()
    for name, value in tree.items():
        if not isinstance(value, dict):
            is_a_score = isinstance(value, LazyTensor) and not value.shape
            is_other = is_a_score or (_has_arrays(value) and re.fullmatch(_BOOKKEEPING, name))
            found[name] = Label("training state") if is_other else value
        elif re.fullmatch(f"{_OPTIMIZER}|{_BOOKKEEPING}", name) or "param_states" in value:
            found[name] = Label("training state")
        elif not _has_params(tree) or not _has_arrays(value):
            found[name] = _sets(value)
        else:
            own[name] = value
    keys = _flat(own.get(PARAMS, {})).keys()
    copies = [name for name in own if name != PARAMS and _flat(own[name]).keys() == keys]
    model = {name: value for name, value in own.items() if name not in copies}
    found.update(_flat(model))
    found.update({name: _flat({**model, PARAMS: own[name]}) for name in copies})
    return found


def _has_params(tree: Mapping[str, Any]) -> bool:
    return isinstance(tree.get(PARAMS), dict) and _has_arrays(tree[PARAMS])


def _is_a_container(tree: Mapping[str, Any]) -> bool:
    """Whether it is more than one model's bare parameters."""
    if _has_params(tree) or any(re.fullmatch(_OPTIMIZER, name) for name in tree):
        return True
    inner = (value for value in tree.values() if isinstance(value, dict))
    return any("param_states" in value or _is_a_container(value) for value in inner)


def _has_arrays(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_has_arrays, value.values()))
    return isinstance(value, LazyTensor)


def _has_floats(tree: dict[str, Any]) -> bool:
    return any(isinstance(one, LazyTensor) and one.dtype.kind == "float" for one in walk(tree))


def _flat(tree: Mapping[str, Any]) -> dict[str, Any]:
    pairs = list(_leaves(tree, ""))
    if len(flat := Ordered(pairs)) < len(pairs):
        message = "two of the file's arrays would have the same key"
        hint = "rename the modules in Flax, so that no name has a dot or a slash"
        raise CheckpointError(message, code="collision", hint=hint)
    return flat


def _leaves(tree: Mapping[str, Any], above: str) -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        key = above + name.replace("/", ".")
        if name == "rngs" and isinstance(value, dict) and not _has_floats(value):
            # NNX keeps these in a Dropout. Without dots, their path is not that of a weight.
            yield key.replace(".", "/"), Label("random keys")
        elif isinstance(value, dict):
            yield from _leaves(value, f"{key}.")
        elif value is not None:  # as for a bias that is switched off
            yield key, value


FORMAT = Format("flax", "Flax msgpack", _sniff, _read, keeps_order=False)
