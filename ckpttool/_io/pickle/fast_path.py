"""The pickle reader's shortcuts for protocol 2, which files of many tensors need for their speed.

One regular expression matches all the opcodes of a tensor, and another those of a module's version.
And a pickler stores ten objects in its memo for each tensor but fetches almost none again, so only
the slots that it does fetch are filled.

Each shortcut does exactly what the opcodes would, and leaves anything unusual to the reader.
"""

import functools
import re
from typing import Any

from ckpttool._base import limits
from ckpttool._io.pickle.objects import Builder
from ckpttool._tensor.distant import is_distant
from ckpttool._tensor.storage import Storage, spans

# Early looks at a pickle, so that one past a limit is refused before it has cost much.
#
# The exact counts are kept elsewhere; a pickle that slips past these is refused there.

# The end of a storage's id, in protocol 2, in protocol 4, and embedded by `pickle.dump`.
_STORAGE_USES = re.compile(rb"t(?:r....Q[KMJ]|\x94Q[KMJ]|q.Q\.)", re.DOTALL).findall
_FEW = 500  # in a block; that is tensor data, or not a flood


def refuse_a_flood_of_tensors(source: Storage, name: str) -> None:
    """Refuse too many tensors by counting their opcodes, fifty times faster than parsing."""
    if is_distant(source):  # but not than fetching what may be tensor data
        return
    count = 0
    for start, size in spans(source.nbytes if source.nbytes > 16 * limits.TENSORS else 0):
        found = len(_STORAGE_USES(source.read(start, size)))
        if found < _FEW:
            return
        count += found
        limits.check_tensor_count(name, count)


def refuse_a_tower_of_tuples(top: Any, name: str) -> None:
    """Refuse tuples that nest too deeply. A level costs one byte, and no other limit sees it."""
    level = [top]
    for depth in range(limits.NESTING + 2):
        limits.check_nesting(name, depth)
        level = [item for value in level[:8] if type(value) is tuple for item in value[:8]]
        if not (level := [value for value in level if type(value) is tuple]):
            return


Slots = set[bytes]  # each as LONG_BINPUT spells it

_AFTER_A_LONG_BINGET = re.compile(rb"j(?=(....))", re.DOTALL).findall
_SHORT = frozenset(index.to_bytes(4, "little") for index in range(256))  # what BINGET can reach
_SMALLEST, _BLOCK, _MOST_SLOTS = 4096, 256 << 10, 300_000

_GET = rb"(h.|j....)"
_PUT = rb"(?:r(....))?"
_INT = rb"(?:K.|M..|J....)"
_INTS = rb"(\)|\(%s{0,64}t|%s\x85|%s{2}\x86|%s{3}\x87)" % ((_INT,) * 4)
_TENSOR = re.compile(
    b"".join(
        [
            rb"\(\(" + _GET + _GET,  # "storage", and its class
            rb"X(.)\0\0\0(\d{1,20})" + _PUT,  # its key
            rb"(?:" + _GET + rb"|X\x06\0\0\0(cuda:\d)" + _PUT + rb")",  # its location
            rb"(" + _INT + rb")t" + _PUT + rb"Q(" + _INT + rb")",  # its size, then the offset
            _INTS + _PUT + _INTS + _PUT,  # shape and stride
            rb"\x89" + _GET + rb"\)R" + _PUT,  # no gradient, no hooks
            rb"t" + _PUT + rb"R",
        ]
    ),
    re.DOTALL,
).match
_VERSION = re.compile(rb"\}r(....)" + _GET + rb"K(.)s", re.DOTALL).match
_EACH_INT = re.compile(_INT, re.DOTALL).findall


def fetched_slots(pickled: Storage) -> Slots | None:
    """Every slot that BINGET or LONG_BINGET could name, wherever the opcodes turn out to start.

    None means that all must be kept. Protocol 2, which is torch's, uses the memo in no other way.
    """
    if pickled.nbytes < _SMALLEST or bytes(pickled.read(0, 2)) != b"\x80\x02":
        return None
    slots = set(_SHORT)
    for start, size in spans(pickled.nbytes, _BLOCK):
        block = bytes(pickled.read(start, min(size + 4, pickled.nbytes - start)))
        if block.count(b"j") > _BLOCK // 16 or len(slots) > _MOST_SLOTS:
            return None  # looking would cost more than it saves
        slots.update(_AFTER_A_LONG_BINGET(block))
    return slots


def read_call(
    data: bytes,
    at: int,
    stack: list[Any],
    memo: dict[int, Any],
    fetched: Slots | None,
    builder: Builder,
) -> int | None:
    """If a tensor's arguments start at `at`, call the stack's top with them; return the end."""
    match = _TENSOR(data, at)
    if match is None:
        return None
    (
        kind, cls, key_size, key, key_put, location, gpu, gpu_put, count, id_put, offset,
        shape, shape_put, stride, stride_put, hooks, hooks_put, arguments_put,
    ) = match.groups()  # fmt: skip
    if key_size[0] != len(key):
        return None
    number = int.from_bytes
    puts = key_put, gpu_put, id_put, shape_put, stride_put, hooks_put, arguments_put
    if fetched is not None and fetched.isdisjoint(puts):
        key_put = gpu_put = id_put = shape_put = stride_put = hooks_put = arguments_put = None
    kind, cls, key = memo[_index(kind)], memo[_index(cls)], key.decode()
    if key_put:
        memo[number(key_put, "little")] = key
    location = memo[_index(location)] if location else gpu.decode()
    if gpu_put:
        memo[number(gpu_put, "little")] = location
    identifier = kind, cls, key, location, _integer(count)
    shape, stride = _integers(shape), _integers(stride)
    if id_put:
        memo[number(id_put, "little")] = identifier
    if shape_put:
        memo[number(shape_put, "little")] = shape
    if stride_put:
        memo[number(stride_put, "little")] = stride
    storage, hooks = builder.persistent(identifier), builder.call(memo[_index(hooks)], ())
    arguments = storage, _integer(offset), shape, stride, False, hooks
    if hooks_put:
        memo[number(hooks_put, "little")] = hooks
    if arguments_put:
        memo[number(arguments_put, "little")] = arguments
    stack[-1] = builder.call(stack[-1], arguments)
    return match.end()


def read_version(data: bytes, at: int, stack: list[Any], memo: dict[int, Any]) -> int | None:
    """If a dict such as `{"version": 1}` starts at `at`, push it; return the end."""
    match = _VERSION(data, at)
    if match is None:
        return None
    put, get, version = match.groups()
    index, name_index = int.from_bytes(put, "little"), _index(get)
    if index == name_index or type(name := memo.get(name_index)) is not str:
        return None
    memo[index] = entry = {name: version[0]}
    stack.append(entry)
    return match.end()


@functools.lru_cache(maxsize=256)
def _index(opcode: bytes) -> int:
    return int.from_bytes(opcode[1:], "little")


@functools.lru_cache(maxsize=4096)
def _integer(opcode: bytes) -> int:
    return int.from_bytes(opcode[1:], "little", signed=opcode[:1] == b"J")


@functools.lru_cache(maxsize=4096)
def _integers(opcodes: bytes) -> tuple[int, ...]:
    return tuple(map(_integer, _EACH_INT(opcodes)))
