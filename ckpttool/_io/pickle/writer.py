"""Emitting a checkpoint tree as a protocol 2 pickle, in the opcodes that `weights_only` reads."""

import functools
import pickle
import struct
from collections.abc import Callable, Iterable
from typing import Any

from ckpttool._base import limits
from ckpttool._base.errors import damaged
from ckpttool._tensor import dtypes
from ckpttool._tensor.dtypes import DType
from ckpttool._tensor.lazy import Composite, Hollow, LazyTensor, Shape, row_major
from ckpttool._tensor.storage import Storage, Swapped
from ckpttool._tensor.tree import ByteString, Global, Instance, Ordered, Size, StorageRef, Unread
from ckpttool._tensor.trimming import Trimming
from ckpttool._tensor.views import Slice

_ORDERED_DICT = Global("collections", "OrderedDict")
_UNTYPED = Global("torch.storage", "UntypedStorage")
_BATCH = 1000  # as the standard pickler, which keeps the reader's stack short
_SHORT_TEXT = 200  # is spelt out each time, which is quicker than remembering it
_UINT32 = struct.Struct("<I").pack


class PickleWriter:
    """Pickles one tree, and lists the storages that it mentions in the order of their keys.

    A `faithful` writer keeps Parameters, subclasses and `requires_grad`; otherwise every tensor
    is written as `state_dict()` would give it.
    """

    def __init__(self, *, faithful: bool, trimming: Trimming | None = None) -> None:
        self.tensors: list[LazyTensor] = []  # every view that was written, for `Trimming`
        self._trimming = trimming
        self.storages: list[Storage] = []
        self.globals: set[Global] = set()
        self.oddities: set[str] = set()  # what else `weights_only` would stop at
        self._faithful = faithful
        self._out = bytearray(pickle.PROTO + b"\x02")
        self._memo: dict[Any, bytes] = {}  # id or constant -> the opcode that fetches it
        self._held: list[Any] = []  # so that no id in the memo is used again
        self._keys: dict[tuple[int, DType], bytes] = {}
        self._frames: dict[tuple[DType, bool], tuple[bytes, bytes, bytes]] = {}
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
            if self._depth > limits.NESTING:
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
            self.oddities.add("a tuple that contains itself")
            self._out += pickle.POP + self._memo[id(value)]
        else:
            self._held.append(value)
            self._put(id(value))

    def _int(self, value: int) -> None:
        spelling = _integer(value)
        if spelling.startswith(pickle.LONG4):
            self.oddities.add("a very large integer")
        self._out += spelling

    def _text(self, value: str) -> None:
        if len(value) < _SHORT_TEXT:
            self._out += _unicode(value)
        else:
            self._constant(value)

    def _constant(self, value: str) -> None:
        if value in self._memo:
            self._out += self._memo[value]
        else:
            self._out += _unicode(value)
            self._put(value)

    def _byte_string(self, value: ByteString) -> None:
        if self._faithful:
            self.oddities.add("a Python 2 string")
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

    def _unread(self, value: Unread) -> None:
        try:
            self._save(value.convert(value.storage.read_all()))
        except UnicodeError:
            raise damaged("the checkpoint", "a long text in its pickle is not UTF-8") from None
        self._remember(value)

    def _storage_key(self, storage: Storage, dtype: DType) -> bytes:
        """The storage's key in the ZIP. Torch allows one dtype for each; untyped means uint8."""
        key = self._keys.get((id(storage), dtype))
        if key is None:
            key = self._keys[id(storage), dtype] = _unicode(str(len(self.storages)))
            self.storages.append(storage)
        return key

    def _storage_reference(self, value: StorageRef) -> None:
        storage, dtype = value.storage, value.dtype or dtypes.UINT8
        self.tensors.append(LazyTensor.dense(dtypes.UINT8, (storage.nbytes,), storage))
        if value.count * dtype.itemsize != storage.nbytes:
            storage = Slice(storage, value.offset * dtype.itemsize, value.count * dtype.itemsize)
        storage = Swapped(storage, dtype) if value.big_endian else storage
        self._out += pickle.MARK + self._spelt("storage", _storage_class(value.dtype))
        self._out += self._storage_key(storage, dtype) + self._spelt("cpu")
        self._out += _integer(value.count) + pickle.TUPLE + pickle.BINPERSID

    def _spelt(self, *constants: str | Global) -> bytes:
        """The opcodes that push these: a definition the first time, and a fetch after that."""
        start = len(self._out)
        for value in constants:
            self._constant(value) if isinstance(value, str) else self._global(value)
        spelling = bytes(self._out[start:])
        del self._out[start:]
        return spelling

    def _frame(self, dtype: DType, typed: bool) -> tuple[bytes, bytes, bytes]:
        """What all tensors of a dtype have before their storage's key, after it, and at the end."""
        rebuild = Global("torch._utils", "_rebuild_tensor_v2" if typed else "_rebuild_tensor_v3")
        before = self._spelt(rebuild) + pickle.MARK + pickle.MARK
        before += self._spelt("storage", _storage_class(dtype if typed else None))
        location = self._spelt("cpu")
        end = self._spelt(_ORDERED_DICT) + pickle.EMPTY_TUPLE + pickle.REDUCE
        end += b"" if typed else self._spelt(Global("torch", dtype.name))
        return before, location, end + pickle.TUPLE + pickle.REDUCE

    def _tensor(self, value: LazyTensor) -> None:
        if self._faithful and value.pickled_as:
            self._instance(value.pickled_as, value)
            return
        self.tensors.append(value)
        kept = self._trimming(value) if self._trimming else value
        storage, dtype = kept.storage, kept.dtype
        typed = bool(dtype.storage_class) and not storage.nbytes % dtype.itemsize
        frame = self._frames.get((dtype, typed))
        if frame is None:
            frame = self._frame(dtype, typed)
            self._frames[dtype, typed] = self._frame(dtype, typed)  # now all fetches
        stored = dtype if typed else dtypes.UINT8
        view = _view(storage.nbytes // stored.itemsize, kept.offset, kept.shape, kept.stride)
        grad = pickle.NEWTRUE if self._faithful and value.requires_grad else pickle.NEWFALSE
        self._out += (
            frame[0] + self._storage_key(storage, stored) + frame[1] + view + grad + frame[2]
        )
        if self._faithful:  # bare weights are tied by their storage alone
            self._remember(value)

    def _composite(self, value: Composite) -> None:
        """Write a quantized, sparse or nested tensor as the call that torch rebuilds it with."""
        if self._faithful and value.pickled_as:
            self._instance(value.pickled_as, value)
        elif value.family == "quantized":
            integers, *channels = value.parts
            self.tensors.append(integers)
            integers = self._trimming(integers) if self._trimming else integers
            stride = integers.stride if integers.shape == value.shape else row_major(value.shape)
            count = integers.storage.nbytes // value.dtype.itemsize
            view = StorageRef(value.dtype, integers.storage, "cpu", 0, count), integers.offset
            quantizer = Global("torch", value.layout), *channels, *value.settings
            arguments = *view, value.shape, stride, quantizer, False, Ordered()
            before = len(self.tensors)
            self._made_by(value, "torch._utils", "_rebuild_qtensor", *arguments)
            del self.tensors[before]  # its storage, of which only `integers` is in use
        elif value.family == "sparse":
            layout = Instance(
                Global("torch.serialization", "_get_layout"), (f"torch.{value.layout}",)
            )
            data = *value.parts, Size(value.shape), *value.settings
            self._made_by(value, "torch._utils", "_rebuild_sparse_tensor", layout, data)
        elif value.family == "jagged" and len(value.parts) == 2 and value.settings == (1,):
            # Every torch opens this spelling; the other needs 2.5.
            self._made_by(
                value, "torch.nested._internal.nested_tensor", "NestedTensor", *value.parts
            )
        elif value.family == "jagged":
            fields: dict[str, Any] = dict(
                zip(("values", "offsets", "lengths"), value.parts, strict=False)
            )
            fields["_ragged_idx"] = value.settings[0]
            self._made_by(value, "torch.nested._internal.nested_tensor", "_rebuild_njt", fields)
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


def _storage_class(dtype: DType | None) -> Global:
    return Global("torch", dtype.storage_class or "") if dtype else _UNTYPED


@functools.lru_cache(maxsize=4096)
def _view(count: int, offset: int, shape: Shape, stride: Shape) -> bytes:
    """From the last field of a storage's id to the tensor's strides."""
    tuples = (pickle.MARK + b"".join(map(_integer, n)) + pickle.TUPLE for n in (shape, stride))
    return _integer(count) + pickle.TUPLE + pickle.BINPERSID + _integer(offset) + b"".join(tuples)


_Saver = Callable[[PickleWriter, Any], None]
_SCALARS: dict[type, _Saver] = {
    type(None): lambda w, v: w._out.extend(pickle.NONE),
    bool: lambda w, v: w._out.extend(pickle.NEWTRUE if v else pickle.NEWFALSE),
    int: PickleWriter._int,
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
    LazyTensor: PickleWriter._tensor,
    Composite: PickleWriter._composite,
    Hollow: lambda w, v: w._instance(v.pickled_as, v),
    # Bytes that a plain pickle left in its file, but that no tensor came to use.
    Slice: lambda w, v: w._save(v.read_all()),
    Unread: PickleWriter._unread,
}
