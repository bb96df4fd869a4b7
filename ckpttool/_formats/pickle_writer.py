"""Emitting a checkpoint tree as a protocol 2 pickle, in the opcodes that `weights_only` reads."""

import pickle
import struct
from collections.abc import Callable, Iterable
from typing import Any

from ckpttool._core import dtypes, limits
from ckpttool._core.derived import Swapped
from ckpttool._core.dtypes import DType
from ckpttool._core.packing import Slice
from ckpttool._core.storage import Storage
from ckpttool._core.tensors import Composite, Hollow, Tensor, row_major
from ckpttool._core.tree import ByteString, Global, Instance, Ordered, Size, StorageRef

_ORDERED_DICT = Global("collections", "OrderedDict")
_UNTYPED = Global("torch.storage", "UntypedStorage")
_BATCH = 1000  # as the standard pickler, which keeps the reader's stack short
_UINT32 = struct.Struct("<I").pack


class PickleWriter:
    """Pickles one tree, and lists the storages that it mentions in the order of their keys.

    A `faithful` writer keeps Parameters, subclasses and `requires_grad`; otherwise every tensor
    is written as `state_dict()` would give it.
    """

    def __init__(self, *, faithful: bool) -> None:
        self.storages: list[Storage] = []
        self.globals: set[Global] = set()
        self._faithful = faithful
        self._out = bytearray(pickle.PROTO + b"\x02")
        self._memo: dict[Any, bytes] = {}  # id or constant -> the opcode that fetches it
        self._held: list[Any] = []  # so that no id in the memo is used again
        self._keys: dict[tuple[int, DType], str] = {}
        self._numbers: dict[tuple[int, ...], bytes] = {}
        self._depth = 0

    def dump(self, root: Any) -> bytes:
        self._save(root)
        return bytes(self._out + pickle.STOP)

    def _save(self, value: Any) -> None:
        kind = type(value)
        if kind in _SCALARS:
            _SCALARS[kind](self, value)
        elif id(value) in self._memo:
            self._out += self._memo[id(value)]
        else:
            self._depth += 1
            limits.check_nesting("the checkpoint", self._depth)
            _OBJECTS[kind](self, value)
            self._depth -= 1

    def _put(self, key: Any) -> None:
        index = len(self._memo)
        if index < 256:
            put, get, operand = pickle.BINPUT, pickle.BINGET, bytes([index])
        else:
            put, get, operand = pickle.LONG_BINPUT, pickle.LONG_BINGET, _UINT32(index)
        self._out += put + operand
        self._memo[key] = get + operand

    def _remember(self, value: Any) -> None:
        if id(value) in self._memo:  # it was reached again through its own contents
            self._out += pickle.POP + self._memo[id(value)]
        else:
            self._held.append(value)
            self._put(id(value))

    def _text(self, value: str) -> None:
        if value in self._memo:
            self._out += self._memo[value]
            return
        self._out += _unicode(value)
        self._put(value)

    def _byte_string(self, value: ByteString) -> None:
        if self._faithful:
            self._out += pickle.BINSTRING + _UINT32(len(value.raw)) + value.raw
        else:
            self._text(str(value))

    def _global(self, value: Global) -> None:
        if value in self._memo:
            self._out += self._memo[value]
            return
        outer, dot, inner = value.name.rpartition(".")
        if dot:  # a nested class, which protocol 2 cannot name
            self._call(Global("builtins", "getattr"), Global(value.module, outer), inner)
        else:
            self._out += pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode(errors="replace")
            self.globals.add(value)
        self._put(value)

    def _call(self, maker: Any, *arguments: Any, opcode: bytes = pickle.REDUCE) -> None:
        self._save(maker)
        self._items(arguments)
        self._out += opcode

    def _made_by(self, value: Any, module: str, name: str, *arguments: Any) -> None:
        self._call(Global(module, name), *arguments)
        self._remember(value)

    def _items(self, items: Iterable[Any], opcode: bytes = pickle.TUPLE) -> None:
        self._out += pickle.MARK
        for item in items:
            self._save(item)
        self._out += opcode

    def _batches(self, items: list[Any], opcode: bytes) -> None:
        for start in range(0, len(items), _BATCH):
            self._items(items[start : start + _BATCH], opcode)

    def _entries(self, mapping: dict[Any, Any]) -> None:
        self._batches([part for pair in mapping.items() for part in pair], pickle.SETITEMS)

    def _state(self, state: Any) -> None:
        if state is not None:
            self._save(state)
            self._out += pickle.BUILD

    def _tuple(self, value: tuple[Any, ...]) -> None:
        self._items(value)
        self._remember(value)

    def _list(self, value: list[Any]) -> None:
        self._out += pickle.EMPTY_LIST
        self._remember(value)
        self._batches(value, pickle.APPENDS)

    def _dict(self, value: dict[Any, Any]) -> None:
        self._out += pickle.EMPTY_DICT
        self._remember(value)
        self._entries(value)

    def _ordered(self, value: Ordered) -> None:
        self._call(_ORDERED_DICT)
        self._remember(value)
        self._entries(value)
        self._state(value.attributes)

    def _instance(self, value: Instance, identity: Any = None) -> None:
        opcode = pickle.NEWOBJ if value.is_new else pickle.REDUCE
        self._call(value.maker, *value.arguments, opcode=opcode)
        self._remember(value if identity is None else identity)
        self._batches(value.items, pickle.APPENDS)
        self._entries(value.entries)
        self._state(value.state)

    def _storage(self, storage: Storage, dtype: DType | None) -> None:
        """A persistent id. Torch allows one dtype per key, and takes untyped for uint8."""
        stored = dtype or dtypes.UINT8
        key = self._keys.get((id(storage), stored))
        if key is None:
            key = self._keys[id(storage), stored] = str(len(self.storages))
            self.storages.append(storage)
        self._out += pickle.MARK
        self._text("storage")
        self._global(Global("torch", dtype.storage_class or "") if dtype else _UNTYPED)
        self._out += _unicode(key)
        self._text("cpu")
        self._out += _integer(storage.nbytes // stored.itemsize) + pickle.TUPLE + pickle.BINPERSID

    def _storage_reference(self, value: StorageRef) -> None:
        storage, dtype = value.storage, value.dtype or dtypes.UINT8
        if value.count * dtype.itemsize != storage.nbytes:
            storage = Slice(storage, value.offset * dtype.itemsize, value.count * dtype.itemsize)
        self._storage(Swapped(storage, dtype) if value.big_endian else storage, value.dtype)

    def _geometry(self, offset: int, *tuples: tuple[int, ...]) -> None:
        self._out += _integer(offset)
        for numbers in tuples:
            if numbers not in self._numbers:
                body = b"".join(map(_integer, numbers))
                self._numbers[numbers] = pickle.MARK + body + pickle.TUPLE
            self._out += self._numbers[numbers]

    def _tensor(self, value: Tensor) -> None:
        if self._faithful and value.pickled_as:
            return self._instance(value.pickled_as, value)
        typed = bool(value.dtype.storage_class) and not value.storage.nbytes % value.dtype.itemsize
        self._global(_TENSOR_V2 if typed else _TENSOR_V3)
        self._out += pickle.MARK
        self._storage(value.storage, value.dtype if typed else None)
        self._geometry(value.offset, value.shape, value.stride)
        self._out += pickle.NEWTRUE if self._faithful and value.requires_grad else pickle.NEWFALSE
        self._global(_ORDERED_DICT)
        self._out += pickle.EMPTY_TUPLE + pickle.REDUCE
        if not typed:
            self._global(Global("torch", value.dtype.name))
        self._out += pickle.TUPLE + pickle.REDUCE
        return self._remember(value)

    def _composite(self, value: Composite) -> None:
        if self._faithful and value.pickled_as:
            self._instance(value.pickled_as, value)
        elif value.family == "quantized":
            integers, *channels = value.parts
            stride = integers.stride if integers.shape == value.shape else row_major(value.shape)
            count = integers.storage.nbytes // value.dtype.itemsize
            view = StorageRef(value.dtype, integers.storage, "cpu", 0, count), integers.offset
            quantizer = Global("torch", value.layout), *channels, *value.settings
            arguments = *view, value.shape, stride, quantizer, False, Ordered()
            self._made_by(value, "torch._utils", "_rebuild_qtensor", *arguments)
        elif value.family == "sparse":
            layout = Instance(
                Global("torch.serialization", "_get_layout"), (f"torch.{value.layout}",)
            )
            data = *value.parts, Size(value.shape), *value.settings
            self._made_by(value, "torch._utils", "_rebuild_sparse_tensor", layout, data)
        else:
            self._made_by(value, "torch._utils", "_rebuild_nested_tensor", *value.parts)


def _unicode(text: str) -> bytes:
    data = text.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + _UINT32(len(data)) + data


def _integer(value: int) -> bytes:
    if 0 <= value < 256:
        return pickle.BININT1 + bytes([value])
    if -1 << 31 <= value < 1 << 31:
        return pickle.BININT + struct.pack("<i", value)
    data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
    if len(data) < 256:
        return pickle.LONG1 + bytes([len(data)]) + data
    return pickle.LONG4 + _UINT32(len(data)) + data


_TENSOR_V2 = Global("torch._utils", "_rebuild_tensor_v2")
_TENSOR_V3 = Global("torch._utils", "_rebuild_tensor_v3")

_Saver = Callable[[PickleWriter, Any], None]
_SCALARS: dict[type, _Saver] = {
    type(None): lambda w, v: w._out.extend(pickle.NONE),
    bool: lambda w, v: w._out.extend(pickle.NEWTRUE if v else pickle.NEWFALSE),
    int: lambda w, v: w._out.extend(_integer(v)),
    float: lambda w, v: w._out.extend(pickle.BINFLOAT + struct.pack(">d", v)),
    complex: lambda w, v: w._call(Global("builtins", "complex"), v.real, v.imag),
    str: PickleWriter._text,
    ByteString: PickleWriter._byte_string,
    Global: PickleWriter._global,
}
_OBJECTS: dict[type, _Saver] = {
    tuple: PickleWriter._tuple,
    list: PickleWriter._list,
    dict: PickleWriter._dict,
    Ordered: PickleWriter._ordered,
    bytes: lambda w, v: w._made_by(v, "_codecs", "encode", v.decode("latin-1"), "latin1"),
    bytearray: lambda w, v: w._made_by(v, "builtins", "bytearray", bytes(v)),
    set: lambda w, v: w._made_by(v, "builtins", "set", list(v)),
    frozenset: lambda w, v: w._made_by(v, "builtins", "frozenset", list(v)),
    Size: lambda w, v: w._made_by(v, "torch", "Size", tuple(v)),
    Instance: PickleWriter._instance,
    StorageRef: PickleWriter._storage_reference,
    Tensor: PickleWriter._tensor,
    Composite: PickleWriter._composite,
    Hollow: lambda w, v: w._instance(v.pickled_as, v),
    # Bytes that a plain pickle left in its file, but that no tensor came to use.
    Slice: lambda w, v: w._save(v.read_all()),
}
