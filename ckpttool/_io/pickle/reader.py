"""A pickle interpreter, protocols 0 to 5, that imports nothing and calls nothing.

It builds plain containers itself. What a name, a call or a persistent id means is left to a
`Builder`, which answers with records.
"""

import codecs
import pickle
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

from ckpttool._base import limits
from ckpttool._base.errors import CheckpointError, damaged
from ckpttool._base.notes import ignoring_warnings
from ckpttool._io.pickle.fast_path import Slots, read_call, read_version, refuse_a_tower_of_tuples
from ckpttool._io.pickle.objects import Builder
from ckpttool._tensor.storage import Storage
from ckpttool._tensor.tree import ByteString, Global, Unread
from ckpttool._tensor.views import Slice

_WINDOW = 256 << 10
_LOOKAHEAD = 16  # an opcode and its fixed-size argument
_LONG_VALUE = 4 << 10
_LONGEST_LINE = 64 * limits.MIB
_UINT32 = struct.Struct("<I").unpack_from

# Whatever a wrong opcode, a wrong type or a short stack raises in plain Python.
MALFORMED = (
    LookupError, TypeError, ValueError, AttributeError, OverflowError, struct.error, RecursionError
)  # fmt: skip


class EndOfData(Exception):
    """The bytes ran out in the middle of a pickle."""


class PickleReader:
    """Reads consecutive pickles, and the raw bytes between them, from a storage."""

    def __init__(
        self, source: Storage, builder: Builder, fetched: Slots | None = None, is_huge: bool = False
    ) -> None:
        """`is_huge` promises a pickle that is nearly all long values, which then stay unread."""
        self.protocol = 0
        self._budget = limits.HUGE_PICKLE_OPCODE_BYTES if is_huge else limits.PICKLE_BYTES
        self._is_huge = is_huge
        self._fetched = fetched
        self._source = source
        self._builder = builder
        self._data = b""  # a window of the source, starting at _origin
        self._origin = 0
        self._at = 0  # within the window
        self._skipped = 0
        self._stack: list[Any] = []
        self._outer: list[list[Any]] = []  # the stacks below each open MARK
        self._memo: dict[int, Any] = {}

    @property
    def position(self) -> int:
        return self._origin + self._at

    def load(self) -> Any:
        """The next pickle's object."""
        self._stack, self._outer, self._memo = [], [], {}
        try:
            return self._run()
        except MALFORMED as error:
            if self.position >= self._source.nbytes and isinstance(
                error, (IndexError, struct.error)
            ):
                raise EndOfData from None
            raise self._damaged(error) from None

    def take(self, size: int) -> bytes:
        end = self._at + size
        if size < 0 or end > len(self._data):
            self._check_room(size)
            self._check_limits(size)
            self._slide(size)
            end = size
        data, self._at = self._data[self._at : end], end
        return data

    def skip(self, size: int) -> Storage:
        """The next `size` bytes, unread."""
        self._check_room(size)
        skipped = Slice(self._source, self.position, size)
        self._skipped += size
        self._at += size
        if self._at > len(self._data):
            self._data, self._origin, self._at = b"", self.position, 0
        return skipped

    def _run(self) -> Any:
        """Carry out opcodes up to STOP, and return the object that they build."""
        # The opcodes that make up nine tenths of a state dict are handled here, on local
        # variables, in order of frequency. That halves the time that a table alone would take.
        memo, stack, data, at, refill_at = self._memo, self._stack, self._data, self._at, -1
        builder, fetched = self._builder, self._fetched
        try:
            while True:
                if at > refill_at:
                    self._at = at
                    refill_at = self._refill()
                    data, at = self._data, self._at
                opcode = data[at]
                at += 1
                if opcode == 0x72:  # LONG_BINPUT
                    if fetched is None or data[at : at + 4] in fetched:
                        memo[_UINT32(data, at)[0]] = stack[-1]
                    at += 4
                elif opcode == 0x68:  # BINGET
                    stack.append(memo[data[at]])
                    at += 1
                elif opcode == 0x28 and (
                    after := read_call(data, at - 1, stack, memo, fetched, builder)
                ):
                    at = after  # MARK, and all the rest of a tensor
                elif opcode == 0x4B:  # BININT1
                    stack.append(data[at])
                    at += 1
                elif (
                    opcode == 0x58
                    and (end := at + 4 + _UINT32(data, at)[0]) <= len(data)
                    and end - at < _LONG_VALUE
                ):
                    stack.append(data[at + 4 : end].decode("utf-8", "surrogatepass"))  # BINUNICODE
                    at = end
                elif opcode == 0x7D and (after := read_version(data, at - 1, stack, memo)):
                    at = after  # EMPTY_DICT, and its one entry
                elif opcode == 0x2E:  # STOP
                    self._at = at
                    return stack.pop()
                else:
                    self._at = at
                    _OPCODES[opcode](self)
                    stack, at = self._stack, self._at
                    if data is not self._data:
                        refill_at = -1
        except MALFORMED:
            self._at = at
            raise

    def _refill(self) -> int:
        """Make sure of the lookahead; return the last place in the window that still has it."""
        self._check_limits(0)
        if self._stack:
            refuse_a_tower_of_tuples(self._stack[-1], self._builder.name)
        if self._at + _LOOKAHEAD > len(self._data):
            self._slide(_LOOKAHEAD)
        at_the_end = self._origin + len(self._data) == self._source.nbytes
        return len(self._data) - (0 if at_the_end else _LOOKAHEAD)

    def _slide(self, at_least: int) -> None:
        self._origin, self._at = self.position, 0
        # Between large storages, a full window would be read for a few bytes of use.
        size = max(at_least, min(_WINDOW, 4096 + 2 * len(self._data)))
        self._data = bytes(
            self._source.read(self._origin, min(size, self._source.nbytes - self._origin))
        )

    def _check_room(self, size: int) -> None:
        if size < 0:
            raise ValueError("a negative length")
        if self.position + size > self._source.nbytes:
            raise EndOfData

    def _check_limits(self, coming: int) -> None:
        name, parsed = self._builder.name, self.position - self._skipped + coming
        if parsed > self._budget:
            raise limits.pickle_too_large(name)
        if len(self._stack) + sum(map(len, self._outer)) > limits.PICKLE_STACK:
            raise limits.exceeded(name, f"its pickle stacks over {limits.PICKLE_STACK:,} objects")

    def _damaged(self, error: Exception) -> CheckpointError:
        cause = f"{type(error).__name__}: {str(error)[:80]}"
        return damaged(self._builder.name, f"its pickle breaks at byte {self.position} ({cause})")

    def _line(self) -> bytes:
        while (end := self._data.find(b"\n", self._at)) < 0:
            seen = len(self._data) - self._at
            self._check_room(seen + 1)
            if seen > _LONGEST_LINE:
                raise ValueError("an endless line")
            self._slide(2 * seen + 1)
        line, self._at = self._data[self._at : end], end + 1
        return line

    def _number(self, layout: str) -> Any:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))[0]

    def _push(self, value: Any) -> None:
        self._stack.append(value)

    def _push_number(self, layout: str) -> None:
        self._stack.append(self._number(layout))

    def _push_counted(self, layout: str, convert: Callable[[bytes], Any]) -> None:
        self._push_value(self._number(layout), convert)

    def _push_value(self, size: int, convert: Callable[[bytes], Any]) -> None:
        is_beyond = self._is_huge or self.position - self._skipped + size > self._budget
        if size >= _LONG_VALUE and is_beyond:
            self._stack.append(Unread(self.skip(size), convert))
        else:
            self._stack.append(convert(self.take(size)))

    def _push_bytes(self, layout: str) -> None:
        size = self._number(layout)
        # A storage that `pickle.dump` embedded stays in the file, like any other.
        if self._stack and self._builder.embeds_storage(self._stack[-1]):
            self._stack.append(self.skip(size))
        else:
            self._push_value(size, bytes)

    def _mark(self) -> None:
        self._outer.append(self._stack)
        self._stack = []
        if len(self._outer) > 4 * limits.NESTING:  # one level of nesting opens several
            limits.check_nesting(self._builder.name, len(self._outer))

    def _marked(self) -> list[Any]:
        items, self._stack = self._stack, self._outer.pop()
        return items

    def _last(self, count: int) -> list[Any]:
        items = self._stack[-count:]
        if len(items) != count:
            raise ValueError("too few objects on the stack")
        del self._stack[-count:]
        return items

    def _tuple(self) -> None:
        items, self._stack = self._stack, self._outer.pop()
        self._stack.append(tuple(items))

    def _tuple2(self) -> None:
        stack = self._stack
        second = stack.pop()
        stack[-1] = stack[-1], second

    def _reduce(self) -> None:
        stack = self._stack
        arguments = stack.pop()
        stack[-1] = self._builder.call(stack[-1], arguments, self._origin + self._at)

    def _persistent(self) -> None:
        self._stack[-1] = self._builder.persistent(self._stack[-1])

    def _into_top(self, method: str, items: Any) -> None:
        getattr(self._builder, method)(self._stack[-1], items)

    def _collect(self, method: str, container: Any) -> Any:
        getattr(self._builder, method)(container, self._marked())
        return container

    def _global(self) -> Global:
        return self._builder.named(self._line().decode(), self._line().decode(), self.protocol)

    def _instantiate(self, maker: Any, arguments: list[Any]) -> None:
        self._push(self._builder.call(maker, tuple(arguments), self.position))

    def _obj(self) -> None:
        maker, *arguments = self._marked()
        self._instantiate(maker, arguments)

    def _proto(self) -> None:
        self.protocol = self._number("B")
        if self.protocol > 5:
            raise ValueError(f"protocol {self.protocol}")

    def _put(self, index: int) -> None:
        if not 0 <= index < 1 << 32:  # larger numbers can be chosen to collide in a dict
            raise ValueError("a memo index out of range")
        self._memo[index] = self._stack[-1]

    def _whole_memo(self) -> dict[int, Any]:
        if self._fetched is not None:
            raise ValueError("a memo opcode of another protocol")
        return self._memo

    def _unknown(self) -> None:
        raise ValueError(f"opcode {self._data[self._at - 1]:#x}")


def _python2_string(raw: bytes) -> str:
    if raw.isascii():
        return raw.decode()
    try:
        text = ByteString(raw.decode())
    except UnicodeDecodeError:
        text = ByteString(raw.decode("latin-1"))
    text.raw = raw
    return text


def _text_int(line: bytes) -> int:
    return line == b"01" if line in (b"00", b"01") else int(line.removesuffix(b"L"))


def _unescaped(line: bytes) -> bytes:
    with ignoring_warnings():  # an invalid escape is the file's fault
        return codecs.decode(line[1:-1], "unicode_escape").encode("latin-1")


_utf8 = partial(bytes.decode, encoding="utf-8", errors="surrogatepass")
_long = partial(int.from_bytes, byteorder="little", signed=True)

_HANDLERS: dict[bytes, Callable[[PickleReader], Any]] = {
    pickle.PROTO: PickleReader._proto,
    pickle.FRAME: lambda r: r.take(8),
    pickle.MARK: PickleReader._mark,
    pickle.POP: lambda r: r._stack.pop() if r._stack else r._marked(),
    pickle.POP_MARK: PickleReader._marked,
    pickle.DUP: lambda r: r._push(r._stack[-1]),
    # Scalars
    pickle.NONE: lambda r: r._stack.append(None),
    pickle.NEWTRUE: lambda r: r._stack.append(True),
    pickle.NEWFALSE: lambda r: r._stack.append(False),
    pickle.INT: lambda r: r._push(_text_int(r._line())),
    pickle.LONG: lambda r: r._push(_text_int(r._line())),
    pickle.BININT: lambda r: r._push_number("<i"),
    pickle.BININT2: lambda r: r._push_number("<H"),
    pickle.LONG1: lambda r: r._push_counted("B", _long),
    pickle.LONG4: lambda r: r._push_counted("<i", _long),
    pickle.FLOAT: lambda r: r._push(float(r._line())),
    pickle.BINFLOAT: lambda r: r._push_number(">d"),
    # Text and bytes
    pickle.STRING: lambda r: r._push(_python2_string(_unescaped(r._line()))),
    pickle.SHORT_BINSTRING: lambda r: r._push_counted("B", _python2_string),
    pickle.BINSTRING: lambda r: r._push_counted("<i", _python2_string),
    pickle.UNICODE: lambda r: r._push(r._line().decode("raw-unicode-escape")),
    pickle.SHORT_BINUNICODE: lambda r: r._push_counted("B", _utf8),
    pickle.BINUNICODE: lambda r: r._push_counted("<I", _utf8),
    pickle.BINUNICODE8: lambda r: r._push_counted("<Q", _utf8),
    pickle.SHORT_BINBYTES: lambda r: r._push_bytes("B"),
    pickle.BINBYTES: lambda r: r._push_bytes("<I"),
    pickle.BINBYTES8: lambda r: r._push_bytes("<Q"),
    pickle.BYTEARRAY8: lambda r: r._push_counted("<Q", bytearray),
    # Containers
    pickle.EMPTY_TUPLE: lambda r: r._stack.append(()),
    pickle.TUPLE: PickleReader._tuple,
    pickle.TUPLE1: lambda r: r._stack.append((r._stack.pop(),)),
    pickle.TUPLE2: PickleReader._tuple2,
    pickle.TUPLE3: lambda r: r._push(tuple(r._last(3))),
    pickle.EMPTY_LIST: lambda r: r._push([]),
    pickle.LIST: lambda r: r._push(r._marked()),
    pickle.APPEND: lambda r: r._into_top("append", r._last(1)),
    pickle.APPENDS: lambda r: r._into_top("append", r._marked()),
    pickle.EMPTY_DICT: lambda r: r._stack.append({}),
    pickle.DICT: lambda r: r._push(r._collect("set_items", {})),
    pickle.SETITEM: lambda r: r._into_top("set_items", r._last(2)),
    pickle.SETITEMS: lambda r: r._into_top("set_items", r._marked()),
    pickle.EMPTY_SET: lambda r: r._push(set()),
    pickle.ADDITEMS: lambda r: r._into_top("add", r._marked()),
    pickle.FROZENSET: lambda r: r._push(frozenset(r._collect("add", set()))),
    # The memo
    pickle.PUT: lambda r: r._put(int(r._line())),
    pickle.BINPUT: lambda r: r._put(r.take(1)[0]),
    pickle.MEMOIZE: lambda r: r._put(len(r._whole_memo())),
    pickle.GET: lambda r: r._push(r._whole_memo()[int(r._line())]),
    pickle.LONG_BINGET: lambda r: r._push(r._memo[r._number("<I")]),
    # Objects
    pickle.GLOBAL: lambda r: r._push(r._global()),
    pickle.STACK_GLOBAL: lambda r: r._push(r._builder.named(*r._last(2), r.protocol)),  # type: ignore[call-arg]
    pickle.REDUCE: PickleReader._reduce,
    pickle.INST: lambda r: r._instantiate(r._global(), r._marked()),
    pickle.OBJ: PickleReader._obj,
    pickle.NEWOBJ: lambda r: r._push(r._builder.new(*r._last(2))),
    pickle.NEWOBJ_EX: lambda r: r._push(r._builder.new(*r._last(3))),
    pickle.BUILD: lambda r: r._into_top("set_state", r._stack.pop()),
    pickle.PERSID: lambda r: r._push(r._builder.persistent(r._line().decode())),
    pickle.BINPERSID: PickleReader._persistent,
}
_OPCODES = [_HANDLERS.get(bytes([code]), PickleReader._unknown) for code in range(256)]
