"""Whether two values from checkpoints are exactly the same."""

from collections.abc import Callable, Mapping
from typing import Any

from ckpttool._tensor.distant.schedule import expecting
from ckpttool._tensor.lazy import Composite, LazyTensor
from ckpttool._tensor.storage import SMALL, Storage, spans
from ckpttool._tensor.tree import SCALARS, Foreign, Global, Instance, StorageRef, Unread
from ckpttool._tensor.views import in_storage_order, packed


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
    """Its dtype and bytes, unverified. The tensor must have one."""
    size = tensor.dtype.itemsize
    return tensor.dtype.name, bytes(tensor.storage.read(tensor.offset * size, size))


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
