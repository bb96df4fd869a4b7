"""A ZIP's central directory.

`zipfile` takes five times as long, a tenth of the whole of `fix` on a file of many tensors, and
builds every entry before anyone can object to their number.
"""

import struct
from typing import NamedTuple

from ckpttool._base import limits
from ckpttool._base.errors import CheckpointError, damaged, truncated
from ckpttool._base.text import byte_size
from ckpttool._tensor.storage import Storage

_END = struct.Struct("<10xHIIH")
_END64 = struct.Struct("<4s28xQQQ")
_LOCATOR_SIZE = 20
_ENTRY = struct.Struct("<4s4xHH4xIIIHHH8xI")
_LONGEST_COMMENT = 0xFFFF
_IN_ZIP64_FIELD = 0xFFFFFFFF
_OTHER_ENTRIES = 10_000  # room for entries that hold no tensor


class Listing(NamedTuple):
    flags: int
    method: int
    crc: int
    compressed_size: int
    size: int
    header_offset: int


def read(source: Storage, name: str) -> tuple[dict[str, Listing], int]:
    """The entries, and where the archive ends. Of several that lie end to end, the first's."""
    try:
        count, size, start, origin, end = _locate(source, name, source.nbytes)
        for _ in range(limits.SAVES):
            if origin <= 0:
                break
            try:
                count, size, start, origin, end = _locate(source, name, origin)
            except CheckpointError:
                raise damaged(name, "an unfinished save lies before its ZIP directory") from None
        else:
            raise limits.exceeded(name, f"it holds over {limits.SAVES:,} saves")
        limits.check_tensor_count(name, count - _OTHER_ENTRIES)
        if size > limits.DIRECTORY_BYTES:
            raise limits.exceeded(name, f"its ZIP directory takes {byte_size(size)}")
        if start + size > source.nbytes:
            raise damaged(name, "its ZIP directory lies outside the file")
        return _entries(bytes(source.read(start, size)), count), end
    except (struct.error, ValueError):
        raise damaged(name, "its ZIP directory is unreadable") from None


def _locate(source: Storage, name: str, limit: int) -> tuple[int, int, int, int, int]:
    """Of the last archive before `limit`: its directory's number of entries, size and start, and
    where the archive itself starts and ends."""
    # Only a comment can push the end record back, so the short look nearly always suffices.
    for reach in (_END.size, _END.size + _LONGEST_COMMENT):
        length = min(limit, reach + _LOCATOR_SIZE + _END64.size)
        tail = bytes(source.read(limit - length, length))
        end = tail.rfind(b"PK\x05\x06", max(0, length - reach), max(0, length - _END.size + 4))
        if end >= 0:
            break
    else:
        evidence = f"it ends after {byte_size(source.nbytes)}, without its ZIP directory"
        raise truncated(name, evidence)
    count, size, start, comment = _END.unpack_from(tail, end)
    after, end64 = end + _END.size + comment, end - _LOCATOR_SIZE - _END64.size
    if end64 >= 0 and tail.startswith(b"PK\x06\x07", end - _LOCATOR_SIZE):
        signature, count, size, start = _END64.unpack_from(tail, end64)
        if signature != b"PK\x06\x06":
            raise ValueError
        end = end64
    # Offsets count from the archive's own start, and its directory ends at the end record.
    return count, size, start, limit - length + end - size - start, limit - length + after


def _entries(data: bytes, count: int) -> dict[str, Listing]:
    entries, at = {}, 0
    for _ in range(count):
        signature, flags, method, crc, stored, size, name, extra, comment, offset = (
            _ENTRY.unpack_from(data, at)
        )
        if signature != b"PK\x01\x02":
            raise ValueError
        at += _ENTRY.size + name
        if _IN_ZIP64_FIELD in (size, stored, offset):
            size, stored, offset = _widened(data[at : at + extra], [size, stored, offset])
        path = data[at - name : at].decode("utf-8", "surrogateescape")
        entries[path] = Listing(flags, method, crc, stored, size, offset)
        at += extra + comment
    if at != len(data):
        raise ValueError
    return entries


def _widened(extra: bytes, numbers: list[int]) -> list[int]:
    """Replace each saturated number with the next one from the ZIP64 field."""
    at = 0
    while (field := struct.unpack_from("<HH", extra, at))[0] != 1:
        at += 4 + field[1]
    wide = [index for index, number in enumerate(numbers) if number == _IN_ZIP64_FIELD]
    for index, number in zip(
        wide, struct.unpack_from(f"<{len(wide)}Q", extra, at + 4), strict=True
    ):
        numbers[index] = number
    return numbers
