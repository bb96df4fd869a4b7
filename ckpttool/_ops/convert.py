"""The `convert` command."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

from ckpttool._base.keys import is_extra_state
from ckpttool._base.notes import Note
from ckpttool._base.progress import Progress
from ckpttool._base.text import counted
from ckpttool._io.output import Destination, check_destination, write_weights
from ckpttool._ops.fix import Fixed, format_notes
from ckpttool._ops.pipeline import normalize, open_source
from ckpttool._tensor.computed import Cast
from ckpttool._tensor.dtypes import DType
from ckpttool._tensor.lazy import Composite, LazyTensor
from ckpttool._tensor.storage import Storage
from ckpttool._tensor.views import packed
from ckpttool._weights.rules import KeyRules


def convert(
    path: str, destination: Destination, rules: KeyRules, dtype: DType | None, progress: Progress
) -> Fixed:
    with open_source(path, rules) as checkpoint:
        check_destination(destination, [checkpoint])
        plan = normalize(checkpoint, rules)
        weights, notes = plan.weights, list(plan.notes)
        if dtype:
            cast = _cast(weights.entries, dtype)
            weights = dataclasses.replace(weights, entries={**weights.entries, **cast})
            notes.append(
                Note("cast", f"cast {counted(len(cast), 'floating tensor')} to {dtype.name}")
            )
        output = write_weights(weights, destination, [checkpoint], progress)
    return Fixed(plans=[plan], notes=[*notes, *format_notes(plan.weights, output)], output=output)


def _cast(entries: Mapping[str, Any], dtype: DType) -> dict[str, Any]:
    """The entries that change. Extra state is the module's own business, as it is to `.to()`."""
    floating = {
        key: value
        for key, value in entries.items()
        if isinstance(value, (LazyTensor, Composite))
        and value.dtype.kind == "float"
        and value.dtype is not dtype
        and not is_extra_state(key)
    }
    # Where one tensor covers a storage, the storage is cast, and every view of it stays a view.
    whole: dict[Hashable, Storage] = {}
    for key, value in floating.items():
        if (
            isinstance(value, LazyTensor)
            and value.is_contiguous
            and value.nbytes == value.storage.nbytes
        ):
            whole.setdefault(
                (id(value.storage), value.dtype), Cast(value.storage, value.dtype, dtype, key)
            )
    views: dict[Hashable, LazyTensor] = {}

    def cast(tensor: LazyTensor, key: str) -> LazyTensor:
        if storage := whole.get((id(tensor.storage), tensor.dtype)):
            return dataclasses.replace(tensor, dtype=dtype, storage=storage)
        storage = Cast(packed(tensor), tensor.dtype, dtype, key)
        return views.setdefault(tensor.view, LazyTensor.dense(dtype, tensor.shape, storage))

    def cast_parts(value: Composite, key: str) -> Composite:
        parts = tuple(
            cast(part, key) if part.dtype.kind == "float" else part for part in value.parts
        )
        return dataclasses.replace(value, dtype=dtype, parts=parts)

    return {
        k: cast(v, k) if isinstance(v, LazyTensor) else cast_parts(v, k)
        for k, v in floating.items()
    }
