"""Opening checkpoints that lie as bytes inside another, as skorch keeps its module.

They are opened only if the selected path leads into one, or if nothing else holds weights. So a
file with weights of its own never becomes ambiguous.
"""

import contextlib
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from ckpttool._base import limits
from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import option, phrase
from ckpttool._base.notes import Note
from ckpttool._base.text import listed
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.formats import safetensors
from ckpttool._io.registry import read_bytes
from ckpttool._io.zip.reader import SIGNATURE
from ckpttool._tensor.lazy import AnyTensor
from ckpttool._tensor.storage import MemoryStorage, Storage
from ckpttool._tensor.tree import Instance, Unread, children, name_text, same_value, walk
from ckpttool._weights.finding import select
from ckpttool._weights.finding.candidates import Path, path_text
from ckpttool._weights.finding.pickled_modules import is_pickled_module


class _Nested(NamedTuple):
    steps: Path
    holder: Any  # the dict or list in which the bytes lie
    key: Any
    storage: Storage


def open_nested(checkpoint: Checkpoint, path: str | None) -> None:
    """Read the nested checkpoints that are needed, and put each in the place of its bytes."""
    opened: list[str] = []
    failures: list[CheckpointError] = []
    tried: set[Path] = set()
    tensors, hint = 0, phrase("name one with {select}")
    while wanted := [one for one in _wanted(checkpoint, path) if one.steps not in tried]:
        room = limits.NESTED_CHECKPOINTS - len(tried)
        if len(wanted) > room:
            message = f"{checkpoint.name} has too many checkpoints inside it for all to be read"
            failures.append(CheckpointError(message, code="limit", hint=hint))
            break
        for one in wanted:
            tried.add(one.steps)
            try:
                inner = read_bytes(one.storage, f"{path_text(one.steps)} in {checkpoint.name}")
            except CheckpointError as error:
                failures.append(error)
                continue
            tensors += sum(isinstance(value, AnyTensor) for value in walk(inner.root))
            limits.check_tensor_count(checkpoint.name, tensors)
            one.holder[one.key] = inner.root
            checkpoint.notes += inner.notes
            opened.append(path_text(one.steps))
    if path is None and not tried:
        checkpoint.notes += _passed_over(checkpoint)
    if opened:
        message = f"read what {checkpoint.name} keeps as bytes at {listed(opened)}"
        checkpoint.notes.append(Note("nested-checkpoint", message))
    # One of them may have been the model, or another set of weights.
    checkpoint.notes += map(Note.of_error, failures)
    if failures and opened:
        message = f"{checkpoint.name} keeps more as bytes than could be read"
        checkpoint.notes.append(Note("nested-left-behind", message, hint))
    checkpoint.unread += failures


def _passed_over(checkpoint: Checkpoint) -> list[Note]:
    """Warn of other weights inside bytes. skorch may keep an untrained module beside them."""
    paths = []
    for one in islice(_find(checkpoint.root), limits.NESTED_CHECKPOINTS):
        with contextlib.suppress(CheckpointError):
            outer = [candidate.weights.entries for candidate in select.choices(checkpoint, None)]
            for inner in select.choices(read_bytes(one.storage, checkpoint.name), None):
                if not any(same_value(inner.weights.entries, entries) for entries in outer):
                    paths.append(path_text((*one.steps, *inner.steps)))
    if not paths:
        return []
    message = f"{checkpoint.name} also holds other weights, as bytes, at {listed(paths)}"
    hint = phrase(
        "{} takes those; for skorch they are the trained ones", option("select", paths[0])
    )
    return [Note("nested-left-behind", message, hint)]


def _wanted(checkpoint: Checkpoint, path: str | None) -> list[_Nested]:
    found = list(_find(checkpoint.root))
    if not found:
        return []
    steps, _, _ = select.follow(checkpoint.root, path or ".")
    if on_the_way := [one for one in found if one.steps == steps]:
        return on_the_way
    below = [one for one in found if one.steps[: len(steps)] == steps]
    return [] if _has_weights(checkpoint, path) else below


def _has_weights(checkpoint: Checkpoint, path: str | None) -> bool:
    with contextlib.suppress(CheckpointError):
        return bool(select.choices(checkpoint, path))
    return False


def _find(root: Any) -> Iterator[_Nested]:
    pending: deque[tuple[Path, Any]] = deque([((), root)])
    seen = {id(root)}
    while pending:
        steps, value = pending.popleft()
        holder = (value.entries or value.attributes) if isinstance(value, Instance) else value
        for key, child in children(value) if len(steps) < limits.NESTING else ():
            if not isinstance(child, _SEARCHED) or id(child) in seen or is_pickled_module(child):
                continue
            seen.add(id(child))
            if not isinstance(child, (bytes, bytearray, Unread)):
                pending.append(((*steps, name_text(key)), child))
            elif holder and isinstance(holder, (dict, list)) and (storage := _checkpoint_in(child)):
                yield _Nested((*steps, name_text(key)), holder, key, storage)


_SEARCHED = (dict, list, tuple, Instance, bytes, bytearray, Unread)


def _checkpoint_in(value: bytes | bytearray | Unread) -> Storage | None:
    if isinstance(value, Unread):
        head = bytes(value.storage.read(0, min(512, value.storage.nbytes)))
        return value.storage if _may_be_checkpoint(head) else None
    is_one = len(value) >= 64 and _may_be_checkpoint(bytes(value[:512]))
    return MemoryStorage(bytes(value)) if is_one else None


def _may_be_checkpoint(head: bytes) -> bool:
    """Whether it starts as a binary pickle, a ZIP or safetensors does."""
    is_pickle = head[:1] == b"\x80" and head[1:2] in b"\x02\x03\x04\x05"
    return is_pickle or head.startswith(SIGNATURE) or safetensors.matches(head)
