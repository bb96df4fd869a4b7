"""The data beside the weights, such as the epoch or a scheduler's state, as ordinary values."""

import collections
import contextlib
import pathlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from ckpttool._base import limits
from ckpttool._base.errors import CheckpointError
from ckpttool._base.notes import Note
from ckpttool._base.text import clipped, listed
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._tensor.blocks import numbers
from ckpttool._tensor.lazy import AnyTensor, LazyTensor
from ckpttool._tensor.tree import (
    SCALARS,
    ByteString,
    Foreign,
    Global,
    Instance,
    Label,
    is_torch_constant,
    name_text,
    saved_metadata,
)
from ckpttool._tensor.views import packed
from ckpttool._weights.finding import numpy_arrays, parts, select

_LEFT_OUT: Any = object()
_NO_EXTRA: Any = object()  # the weights that are loaded, or an optimizer: nobody misses them there
_LONGEST_READ = 64  # items of a list with tensors, since each is a read of its own
_LARGEST, _ALL_TOGETHER = limits.MIB, 4 * limits.MIB  # of tensors and arrays
_SETTINGS_CLASSES = ("argparse.Namespace", "types.SimpleNamespace")
_DEFAULTS = {kind.__name__: kind for kind in (list, dict, set, int, float)} | {"long": int}


class Extras(NamedTuple):
    values: dict[Any, Any]
    notes: list[Note]


def extras_of(checkpoint: Checkpoint, selected: str, build: Callable[[Any], Any]) -> Extras:
    """Return the checkpoint's data, without the weights at `selected` and the optimizers.

    `build` makes torch's own object of a record. A note names whatever else is left out.
    """
    root = {} if checkpoint.components else parts.mapping_of(checkpoint.root) or {}
    found = {name: text for name, text in checkpoint.header.items() if name != "format"}
    if checkpoint.beside.is_folder:
        found |= checkpoint.beside.settings_if_sound("trainer_state.json") or {}
    if "param_groups" in root:  # the weights were saved into the optimizer's own dict
        root = {key: one for key, one in root.items() if key not in ("state", "param_groups")}
    values = _Values(select.follow(checkpoint.root, selected)[1], build)
    if isinstance(own := values.of(root, _Place()), dict):
        found |= own
    message = f"extras has only small, plain data, and so lacks {listed(values.left_out, 12)}"
    return Extras(found, [Note("left-behind", message)] * bool(values.left_out))


def is_numpy_number(value: Any) -> bool:
    name = value.class_name if isinstance(value, Instance) else ""
    return name.startswith("numpy.") and name.endswith(".scalar")


def number_of(value: LazyTensor | Instance) -> Any:
    """Return the Python number in a tensor without axes or in a NumPy scalar, or else None."""
    tensor = (
        numpy_arrays.array_as_tensor(value, "", "a number")
        if isinstance(value, Instance)
        else value
    )
    if tensor is None or tensor.shape or tensor.dtype.kind == "opaque":
        return None
    number = numbers.values(packed(tensor).read_all(), tensor.dtype).item()
    return bool(number) if tensor.dtype.kind == "bool" else number


class _Place(NamedTuple):
    """Where a value lies."""

    keys: tuple[Any, ...] = ()
    is_in_scheduler: bool = False  # which computes with its numbers, so they keep their types

    def below(self, key: Any) -> "_Place":
        return _Place((*self.keys, key), self.is_in_scheduler)

    def __str__(self) -> str:
        return "/".join(clipped(name_text(key), 60) for key in self.keys) or "the top"


class _Values:
    """Makes Python values of records. What is shared is made once, and a cycle is left out."""

    def __init__(self, loaded: Any, build: Callable[[Any], Any]) -> None:
        self.left_out: list[str] = []
        self._loaded = parts.mapping_of(loaded) or loaded  # what holds the weights that are loaded
        self._build = build
        self._room = _ALL_TOGETHER
        # The record is held, so that its id stays its own.
        self._made: dict[tuple[int, bool], tuple[Any, Any]] = {}

    def of(self, value: Any, place: _Place) -> Any:
        if isinstance(value, Label) or len(place.keys) > limits.NESTING // 2:
            return _LEFT_OUT
        if isinstance(value, SCALARS):
            return str(value) if isinstance(value, ByteString) else value
        if (key := (id(value), place.is_in_scheduler)) not in self._made:
            self._made[key] = value, _LEFT_OUT
            try:
                self._made[key] = value, self._make(value, place)
            except CheckpointError as error:  # the weights are sound without it
                if error.code not in ("damaged", "unsupported-value"):
                    raise
        return self._made[key][1]

    def _make(self, value: Any, place: _Place) -> Any:
        if isinstance(value, dict):
            return self._mapping(value, place)
        if value is self._loaded:
            return _NO_EXTRA
        if isinstance(value, LazyTensor):
            return self._tensor(value, place, self._build)
        if isinstance(value, Foreign):  # the caller's own object
            return value.value
        if isinstance(value, Instance):
            return self._object(value, place)
        for kind in (list, tuple, set, frozenset):
            if isinstance(value, kind):
                return self._items(kind, value, place)
        return self._build(value) if is_torch_constant(value) else _LEFT_OUT

    def _tensor(self, tensor: LazyTensor, place: _Place, build: Callable[[Any], Any]) -> Any:
        if tensor.dtype.kind == "opaque":
            return _LEFT_OUT
        if not tensor.shape:
            return build(tensor) if place.is_in_scheduler else number_of(tensor)
        if (size := _size(tensor)) > min(_LARGEST, self._room):
            return _LEFT_OUT
        self._room -= size
        return build(tensor)

    def _items(self, kind: Callable[[Any], Any], items: Collection[Any], place: _Place) -> Any:
        """Return all of the items or none, since their places matter."""
        sizes = [_size(one) for one in items if isinstance(one, LazyTensor)]
        if sizes and (len(items) > _LONGEST_READ or sum(sizes) > _LARGEST):
            return _LEFT_OUT
        named = len(self.left_out)
        made = [self.of(one, place.below(at)) for at, one in enumerate(items)]
        if made and all(one is _NO_EXTRA for one in made):
            return _NO_EXTRA
        is_whole = all(one is not _LEFT_OUT and one is not _NO_EXTRA for one in made)
        if is_whole and (kind in (list, tuple) or all(map(_is_plain_key, made))):
            return kind(made)
        del self.left_out[named:]  # the whole is named instead
        return _LEFT_OUT

    def _object(self, value: Instance, place: _Place) -> Any:
        name, arguments = value.class_name, value.arguments
        first = arguments[0] if arguments else None
        if name.startswith("numpy."):
            tensor = numpy_arrays.array_as_tensor(value, "", "an array")
            return self._tensor(tensor, place, _array) if tensor else _numpy_text(value)
        if name == "torch.device" and all(type(one) in (str, int) for one in arguments):
            return self._build(value)
        if name in _SETTINGS_CLASSES:
            return self._mapping(value.attributes, place)
        if name == "collections.Counter" and isinstance(first, dict):  # MultiStepLR has one
            return _as(collections.Counter, self._mapping(first, place))
        if name == "collections.defaultdict":
            default = _DEFAULTS.get(first.name) if isinstance(first, Global) else None
            made = self._mapping(value.entries, place)
            return _as(lambda own: collections.defaultdict(default, own), made)
        if name == "collections.deque":
            made = self._items(list, value.items, place)
            return _as(lambda own: collections.deque(own, *arguments[1:]), made)
        return self._mapping(value.entries, place) if value.entries else _simple_object(value)

    def _mapping(self, mapping: dict[Any, Any], place: _Place) -> Any:
        """Return the entries that are data, and note the others."""
        kind = parts.training_state(mapping)
        if kind == "optimizer state":
            return _NO_EXTRA
        if kind == "scheduler state":
            place = place._replace(is_in_scheduler=True)
        entries, made, is_missed = mapping, {}, False
        if mapping is self._loaded or (not place.is_in_scheduler and _is_weights(mapping)):
            entries = parts.as_weights(mapping).strays
            self.left_out += [f"the weights at {place}"] * (mapping is not self._loaded)
        for key, value in entries.items():
            name = self.of(key, _Place((*place.keys, key)))
            one = self.of(value, place.below(key)) if _is_plain_key(name) else _LEFT_OUT
            if one is _LEFT_OUT:
                is_missed = True
                self.left_out.append(str(place.below(key)))
            elif one is not _NO_EXTRA:
                made[name] = one
        # An empty one keeps its place in a list, as the `__dict__` of LambdaLR's callable must.
        return made if made or is_missed or not mapping else _NO_EXTRA


def _size(tensor: LazyTensor) -> int:
    """Return the bytes that it takes to read, and to hold."""
    return max(tensor.numel * tensor.dtype.itemsize, tensor.storage.nbytes)


def _as(kind: Callable[[Any], Any], made: Any) -> Any:
    """Return a dict or a list as another kind of container, if a sound pickle could have it so."""
    try:
        return kind(made) if isinstance(made, (dict, list)) else made
    except (TypeError, ValueError, OverflowError):
        return _LEFT_OUT


def _array(tensor: LazyTensor) -> Any:
    """Return the NumPy array, or without axes the NumPy scalar."""
    try:
        values = np.frombuffer(packed(tensor).read_all(), tensor.dtype.name)
        return values.reshape(tensor.shape).copy()[()]
    except (TypeError, ValueError):  # no array has such a type or shape
        return _LEFT_OUT


def _numpy_text(value: Instance) -> Any:
    """Return the text of an `np.str_`, or the bytes of an `np.bytes_`."""
    with contextlib.suppress(TypeError, ValueError, LookupError, AttributeError):
        element, data = value.arguments
        code, order = element.arguments[0][0], element.state[1]
        if is_numpy_number(value) and code in ("U", "S") and isinstance(data, bytes):
            encoding = "utf-32-be" if order == ">" else "utf-32-le"
            return data.decode(encoding).rstrip("\0") if code == "U" else data
    return _LEFT_OUT


def _simple_object(value: Instance) -> Any:
    """Return a path or a range, which their arguments describe."""
    module, _, name = value.class_name.rpartition(".")
    kinds = set(map(type, value.arguments))
    if module.partition(".")[0] == "pathlib" and name.endswith("Path") and kinds <= {str}:
        pure = pathlib.PureWindowsPath if "Windows" in name else pathlib.PurePosixPath
        is_of_this_system = name == type(pathlib.Path()).__name__
        return (pathlib.Path if is_of_this_system else pure)(*value.arguments)
    if module in ("builtins", "__builtin__") and name in ("range", "xrange") and kinds == {int}:
        return _as(lambda bounds: range(*bounds), list(value.arguments))
    return _LEFT_OUT


def _is_plain_key(key: Any) -> bool:
    plain = (str, int, float, complex, bytes, type(None), pathlib.PurePath)
    return all(isinstance(one, plain) for one in (key if type(key) is tuple else [key]))


def _is_weights(mapping: Mapping[Any, Any]) -> bool:
    """Whether it is a state dict, whose counters are no extras, and not what lies around one."""
    if saved_metadata(mapping) is not None:
        return True
    tensors = (pair for pair in mapping.items() if isinstance(pair[1], AnyTensor) and pair[1].shape)
    if not any(parts.looks_like_weights({key: tensor}) for key, tensor in tensors):
        return False
    inner = (one for one in mapping.values() if isinstance(one, (dict, Instance)))
    return not any(map(parts.looks_like_weights, inner))
