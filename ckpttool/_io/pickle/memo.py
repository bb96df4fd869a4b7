"""Finding the memo slots that a pickle reads, so that the reader need fill no others.

A pickler stores ten objects for each tensor, and fetches next to none of them again.
"""

import re

from ckpttool._tensor.storage import Storage, spans

Slots = set[bytes]  # each as LONG_BINPUT spells it

_AFTER_A_LONG_BINGET = re.compile(rb"j(?=(....))", re.DOTALL).findall
_SHORT = frozenset(index.to_bytes(4, "little") for index in range(256))  # what BINGET can reach
_SMALLEST, _BLOCK, _MOST_SLOTS = 4096, 256 << 10, 300_000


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
