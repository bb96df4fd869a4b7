"""The objects in a checkpoint: plain Python values, tensor records and inert stand-ins."""

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ckpttool._base.text import byte_size, clipped, counted, shape_text
from ckpttool._tensor import dtypes
from ckpttool._tensor.distant import expecting
from ckpttool._tensor.dtypes import DType
from ckpttool._tensor.lazy import AnyTensor, Composite, LazyTensor
from ckpttool._tensor.storage import SMALL, Storage, spans
from ckpttool._tensor.views import in_storage_order, packed


@dataclass(frozen=True, slots=True)
class Global:
    """A class or function that a pickle names. It is never imported."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(slots=True, eq=False, repr=False)
class Instance:
    """What a pickle would have built by calling `maker`, had we let it."""

    maker: Any  # nearly always a Global
    arguments: tuple[Any, ...]
    is_new: bool = False  # made by `maker.__new__`, not by a call
    state: Any = None
    items: list[Any] = field(default_factory=list)  # appended, for list subclasses
    entries: dict[Any, Any] = field(default_factory=dict)  # set, for dict subclasses

    @property
    def class_name(self) -> str:
        maker = self.maker
        if isinstance(maker, Global) and maker.module == "copyreg" and self.arguments:
            maker = self.arguments[0]  # these helpers take the class first
        return str(maker) if isinstance(maker, Global) else "object"

    @property
    def attributes(self) -> dict[Any, Any]:
        state = self.state
        if type(state) is tuple and len(state) == 2:  # (__dict__, __slots__)
            state = state[0] or state[1]
        return state if isinstance(state, dict) else {}


class Ordered(dict[Any, Any]):
    """An OrderedDict. A state dict's `_metadata` is among its attributes."""

    attributes: dict[Any, Any] | None = None


class Size(tuple[int, ...]):
    """A torch.Size."""

    __slots__ = ()


class ByteString(str):
    """A Python 2 string with non-ASCII bytes, which may be text or may be data."""

    raw: bytes


@dataclass(slots=True, eq=False, repr=False)
class StorageRef:
    """A storage as a pickle mentions it: typed, tagged, and perhaps a window of a larger one."""

    dtype: DType | None  # None is untyped
    storage: Storage
    location: str
    offset: int  # elements
    count: int
    big_endian: bool = False


class Unread:
    """Text or bytes too long to be held, such as a replay buffer's, left where they lie."""

    def __init__(self, storage: Storage, convert: Callable[[bytes], Any]) -> None:
        self.storage = storage
        self.convert = convert  # gives the value


class Label(str):
    """Stands for what was not read, such as a text file in an archive, and says what it is."""


class Foreign:
    """An object from a mapping in memory, which we pass along without looking inside."""

    def __init__(self, value: Any) -> None:
        self.value = value


SCALARS = (str, int, float, complex, bytes, bytearray, type(None))
SEQUENCES = (list, tuple, set, frozenset)

QUANTIZATION_SCHEMES = frozenset(
    {
        "per_tensor_affine",
        "per_tensor_symmetric",
        "per_channel_affine",
        "per_channel_symmetric",
        "per_channel_affine_float_qparams",
    }
)
# Classes whose instances are plain data to `torch.load(weights_only=True)`, and so to us.
PLAIN_CLASSES = frozenset(
    {"torch.device", "collections.Counter", "torch.serialization._get_layout"}
)


def is_torch_constant(value: Any) -> bool:
    """A dtype or a quantization scheme, as quantized modules keep in their state dicts."""
    return (
        isinstance(value, Global)
        and value.module == "torch"
        and (value.name in dtypes.BY_NAME or value.name in QUANTIZATION_SCHEMES)
    )


def saved_metadata(state: Any) -> Any:
    """What a state dict has as its `_metadata`, or None."""
    return (getattr(state, "attributes", None) or {}).get("_metadata")


def children(value: Any) -> Iterable[tuple[Any, Any]]:
    """The (name, child) pairs that a slash path can step through."""
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, (list, tuple)):
        return enumerate(value)
    if isinstance(value, Instance):
        if value.entries:
            return value.entries.items()
        # A namedtuple's fields are its arguments.
        return value.attributes.items() or enumerate(value.items or value.arguments)
    return ()


def walk(root: Any) -> Iterator[Any]:
    """Every object under `root`, each container once, whatever the cycles, sharing or depth."""
    pending, seen = [root], set()
    while pending:
        value = pending.pop()
        if not isinstance(value, SCALARS):
            if id(value) in seen:
                continue
            seen.add(id(value))
        yield value
        if isinstance(value, dict):
            pending += reversed(value.values())
            pending += (key for key in value if type(key) is not str)
        elif isinstance(value, SEQUENCES):
            pending += reversed(list(value))
        elif isinstance(value, Instance):
            pending += value.entries, value.items, value.state, value.arguments


def plain_tensors(value: Any) -> list[LazyTensor]:
    """The plain tensors that hold the bytes of `value`."""
    if type(value) is LazyTensor:
        return [value]
    found: list[LazyTensor] = []
    for item in walk(value):
        if isinstance(item, LazyTensor):
            found.append(item)
        elif isinstance(item, Composite):
            found += item.parts
    return found


def describe(value: Any) -> str:
    """A few words for any value, whatever its size."""
    if isinstance(value, AnyTensor):
        family = f"{value.family} " if isinstance(value, Composite) else ""
        return f"{family}{value.dtype.name if value.dtype else 'tensor'} {shape_text(value.shape)}"
    if isinstance(value, int) and value.bit_length() > 256:
        return "a very large integer"
    if isinstance(value, Label):
        return value
    if isinstance(value, (str, bytes, bytearray)):
        return clipped(repr(value[:200]), 40)
    if isinstance(value, SCALARS):
        return repr(value)
    if isinstance(value, dict):
        return f"dict of {counted(len(value), 'entry', 'entries')}"
    if isinstance(value, SEQUENCES):
        return f"{type(value).__name__} of {counted(len(value), 'item')}"
    if isinstance(value, Instance):
        return clipped(value.class_name, 80)
    if isinstance(value, Unread):
        return f"{byte_size(value.storage.nbytes)} of data"
    if isinstance(value, Foreign):
        return type(value.value).__name__
    return clipped(str(value), 80) if isinstance(value, Global) else "storage"


def name_text(name: Any) -> str:
    """A dict key or a list index as a path spells it."""
    return name if isinstance(name, str) else describe(name)


def summary(value: Any) -> dict[str, Any]:
    """A value as JSON and `Change` give it: a dtype and a shape, or a few words."""
    if type(value) is LazyTensor:
        return {"dtype": value.dtype.name, "shape": list(value.shape)}
    if not isinstance(value, AnyTensor):
        return {"value": describe(value)}
    shape = None if value.shape is None else list(value.shape)
    layout = {"layout": value.layout} if isinstance(value, Composite) else {}
    return {"dtype": value.dtype and value.dtype.name, "shape": shape, **layout}


# Whether two values from checkpoints are exactly the same.


def same_bytes(a: Storage, b: Storage) -> bool:
    if a.nbytes == b.nbytes <= SMALL:
        return a.read_all() == b.read_all()
    with expecting([(a, b)]):
        same = a.nbytes == b.nbytes and all(
            bytes(a.read(start, size)) == bytes(b.read(start, size))
            for start, size in spans(a.nbytes, max(a.block_size, b.block_size))
        )
    a.verify()
    b.verify()
    return same


def same_tensor(a: LazyTensor, b: LazyTensor) -> bool:
    if a.dtype is not b.dtype or a.shape != b.shape:
        return False
    if a.storage is b.storage and a.view == b.view:
        return True
    return same_bytes(*map(packed, in_storage_order(a, b)))


def first_element(tensor: LazyTensor) -> tuple[str, bytes]:
    """The dtype's name and the unverified bytes of the first element, which must exist."""
    size = tensor.dtype.itemsize
    return tensor.dtype.name, bytes(tensor.storage.read(tensor.offset * size, size))


def number_in(tensor: LazyTensor) -> int | float | None:
    """The unverified value of a counter, such as a step. None unless it is one number."""
    code = {"float32": "f", "float64": "d", "int32": "i", "int64": "q"}.get(tensor.dtype.name)
    if not code or tensor.numel != 1:
        return None
    number = struct.unpack(f"<{code}", first_element(tensor)[1])[0]
    return int(number) if float(number).is_integer() else float(number)


def same_value(
    a: Any, b: Any, tensors: Callable[[LazyTensor, LazyTensor], bool] = same_tensor
) -> bool:
    """Deep equality, in which NaN equals NaN. Safe on cycles and on shared structure."""
    if type(a) is LazyTensor and type(b) is LazyTensor:
        return tensors(a, b)
    pending, seen = [(a, b)], {}
    while pending:
        a, b = pair = pending.pop()
        if a is b or (id(a), id(b)) in seen:
            continue
        seen[id(a), id(b)] = pair  # held, so that no id is used twice
        if isinstance(a, LazyTensor) and isinstance(b, LazyTensor):
            if not tensors(a, b):
                return False
        elif (inner := _inner_pairs(a, b)) is None:
            return False
        else:
            pending += inner
    return True


def _inner_pairs(a: Any, b: Any) -> list[tuple[Any, Any]] | None:
    """What is left to compare inside `a` and `b`, or None if they already differ."""
    if isinstance(a, (*SCALARS, Global, set, frozenset)):
        return [] if a == b or (a != a and b != b) else None
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return [(a[key], b[key]) for key in a] if a.keys() == b.keys() else None
    if type(a) is not type(b):
        return None
    if isinstance(a, (list, tuple)):
        return list(zip(a, b, strict=True)) if len(a) == len(b) else None
    if isinstance(a, Composite):
        return [((a.layout, a.shape, a.parts), (b.layout, b.shape, b.parts))] + (
            [(a.settings, b.settings)] if a.family in ("quantized", "jagged") else []
        )
    if isinstance(a, Instance):
        fields = ("maker", "arguments", "state", "items", "entries")
        return [(getattr(a, name), getattr(b, name)) for name in fields]
    if isinstance(a, (StorageRef, Unread)):
        return [] if same_bytes(a.storage, b.storage) else None
    if isinstance(a, Foreign):
        equal: Any = a.value is b.value or a.value == b.value
        return [] if (equal.all() if hasattr(equal, "all") else equal) else None
    return None
