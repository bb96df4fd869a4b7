"""The plain values beside the weights, such as the epoch, as ordinary Python values."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from ckpttool._base import limits
from ckpttool._base.errors import CheckpointError
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._tensor.blocks import numbers
from ckpttool._tensor.lazy import AnyTensor, LazyTensor
from ckpttool._tensor.tree import SCALARS, ByteString, Foreign, Instance, Label, saved_metadata
from ckpttool._tensor.views import packed
from ckpttool._weights.finding import numpy_arrays, parts

_LEFT_OUT: Any = object()
_LONGEST_READ = 64  # items of a list with tensors, since each is a read of its own
_SETTINGS_CLASSES = ("argparse.Namespace", "types.SimpleNamespace")


def extras_of(checkpoint: Checkpoint) -> dict[Any, Any]:
    """Return all that is plain in the checkpoint, without its weights and its optimizers."""
    root = parts.mapping_of(checkpoint.root) or {}
    found = {name: text for name, text in checkpoint.header.items() if name != "format"}
    if checkpoint.beside.is_folder:
        found |= checkpoint.beside.settings_if_sound("trainer_state.json") or {}
    if "param_groups" in root:  # the weights were saved into the optimizer's own dict
        root = {key: one for key, one in root.items() if key not in ("state", "param_groups")}
    own = _Values().of(root)
    return found if own is _LEFT_OUT else found | own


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


class _Values:
    """Makes Python values of records. What is shared is made once, and a cycle is left out."""

    def __init__(self) -> None:
        self._made: dict[int, tuple[Any, Any]] = {}  # the record is held, so its id stays its own

    def of(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, Label) or depth > limits.NESTING // 2:
            return _LEFT_OUT
        if isinstance(value, SCALARS):
            return str(value) if isinstance(value, ByteString) else value
        if id(value) not in self._made:
            self._made[id(value)] = value, _LEFT_OUT
            self._made[id(value)] = value, self._make(value, depth + 1)
        return self._made[id(value)][1]

    def _make(self, value: Any, depth: int) -> Any:
        if isinstance(value, LazyTensor) or is_numpy_number(value):
            try:
                return _LEFT_OUT if (number := number_of(value)) is None else number
            except CheckpointError as error:
                if error.code != "damaged":
                    raise
                return _LEFT_OUT  # the weights are sound without it
        if isinstance(value, Foreign):  # the caller's own object
            return value.value
        if isinstance(value, Instance):
            return self._object(value, depth)
        if isinstance(value, dict):
            return self._mapping(value, depth)
        for kind in (list, tuple, set, frozenset):
            if isinstance(value, kind):
                if len(value) > _LONGEST_READ and any(isinstance(x, AnyTensor) for x in value):
                    return _LEFT_OUT
                items = [self.of(item, depth) for item in value]
                is_whole = all(item is not _LEFT_OUT for item in items)
                is_usable = kind in (list, tuple) or all(isinstance(x, SCALARS) for x in items)
                return kind(items) if is_whole and is_usable else _LEFT_OUT
        return _LEFT_OUT

    def _object(self, value: Instance, depth: int) -> Any:
        if value.class_name == "collections.Counter" and value.arguments:  # MultiStepLR has one
            counts = self.of(value.arguments[0], depth)
            return Counter(counts) if isinstance(counts, dict) else _LEFT_OUT
        if value.class_name in _SETTINGS_CLASSES:
            return self._mapping(value.attributes, depth)
        return self._mapping(value.entries, depth) if value.entries else _LEFT_OUT

    def _mapping(self, mapping: dict[Any, Any], depth: int) -> Any:
        """Return the entries that are plain. A mapping that had only others is left out."""
        if "param_groups" in mapping:
            return _LEFT_OUT
        entries = parts.as_weights(mapping).strays if _is_weights(mapping) else mapping
        pairs = ((key, self.of(one, depth)) for key, one in entries.items() if _is_plain_key(key))
        made = {self.of(key): one for key, one in pairs if one is not _LEFT_OUT}
        return made if made or not mapping else _LEFT_OUT


def _is_plain_key(key: Any) -> bool:
    return all(isinstance(one, SCALARS) for one in (key if type(key) is tuple else [key]))


def _is_weights(mapping: Mapping[Any, Any]) -> bool:
    """Whether it is a state dict, whose counters are no extras."""
    tensors = (pair for pair in mapping.items() if isinstance(pair[1], AnyTensor) and pair[1].shape)
    return saved_metadata(mapping) is not None or any(
        parts.looks_like_weights({key: tensor}) for key, tensor in tensors
    )
