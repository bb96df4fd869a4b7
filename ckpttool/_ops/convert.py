"""The `convert` command."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

from ckpttool._core.derived import Cast
from ckpttool._core.dtypes import DType
from ckpttool._core.keys import is_extra_state
from ckpttool._core.notes import Note
from ckpttool._core.packing import packed
from ckpttool._core.progress import Progress
from ckpttool._core.rules import KeyRules
from ckpttool._core.storage import Storage
from ckpttool._core.tensors import Composite, Tensor
from ckpttool._core.text import counted
from ckpttool._formats.output import Destination, check_destination, write_weights
from ckpttool._ops.fix import Fixed, format_notes
from ckpttool._ops.sources import normalize, open_source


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
        if isinstance(value, (Tensor, Composite))
        and value.dtype.kind == "float"
        and value.dtype is not dtype
        and not is_extra_state(key)
    }
    # Where one tensor covers a storage, the storage is cast, and every view of it stays a view.
    whole: dict[Hashable, Storage] = {}
    for key, value in floating.items():
        if (
            isinstance(value, Tensor)
            and value.is_contiguous
            and value.nbytes == value.storage.nbytes
        ):
            whole.setdefault(
                (id(value.storage), value.dtype), Cast(value.storage, value.dtype, dtype, key)
            )
    views: dict[Hashable, Tensor] = {}

    def cast(tensor: Tensor, key: str) -> Tensor:
        if storage := whole.get((id(tensor.storage), tensor.dtype)):
            return dataclasses.replace(tensor, dtype=dtype, storage=storage)
        storage = Cast(packed(tensor), tensor.dtype, dtype, key)
        return views.setdefault(tensor.view, Tensor.dense(dtype, tensor.shape, storage))

    def cast_parts(value: Composite, key: str) -> Composite:
        parts = tuple(
            cast(part, key) if part.dtype.kind == "float" else part for part in value.parts
        )
        return dataclasses.replace(value, dtype=dtype, parts=parts)

    return {
        k: cast(v, k) if isinstance(v, Tensor) else cast_parts(v, k) for k, v in floating.items()
    }
