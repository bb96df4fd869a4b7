"""Reading JSON from untrusted files, and writing it."""

from typing import Any

from ckpttool._base import limits
from ckpttool._base.errors import CheckpointError, damaged
from ckpttool._base.text import byte_size
from ckpttool._tensor.storage import Storage, spans


def compact(value: Any) -> bytes:
    """`value` as JSON in UTF-8, without spaces."""
    import json

    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode(errors="replace")


def read_object(source: Storage, name: str, what: str) -> dict[str, Any]:
    if not isinstance(parsed := read(source, name, what), dict):
        raise damaged(name, f"its {what} is not a JSON object")
    return parsed


def read(source: Storage, name: str, what: str) -> Any:
    """Parse all of `source`. Byte-order marks and UTF-16, as editors save them, are fine."""
    import json  # a run on one of torch's files needs none

    if source.nbytes > limits.HEADER_BYTES:
        raise limits.exceeded(name, f"its {what} takes {byte_size(source.nbytes)}")
    if source.nbytes > 2 * limits.TENSORS:
        # Refuse before parsing: a tensor takes one object and two arrays.
        blocks = (bytes(source.read(start, size)) for start, size in spans(source.nbytes))
        containers = sum(block.count(b"{") + block.count(b"[") for block in blocks)
        limits.check_tensor_count(name, (containers - 2) // 3)
    try:
        return json.loads(source.read_all())
    except RecursionError:
        raise limits.exceeded(name, f"its {what} nests too deeply") from None
    except ValueError as error:
        raise CheckpointError(
            f"{name} is damaged: its {what} is not valid JSON ({error})",
            code="damaged",
            hint="if it was edited, mend it at that place; otherwise download or copy it again",
        ) from None
