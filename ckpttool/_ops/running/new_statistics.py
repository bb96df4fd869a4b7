"""Putting recomputed BatchNorm statistics among the weights that are to be written."""

from collections.abc import Iterable, Mapping
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import command, phrase
from ckpttool._base.keys import join, leaf, parent
from ckpttool._base.options import Option
from ckpttool._conventions import norms
from ckpttool._tensor.dtypes import INT64
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.storage import MemoryStorage
from ckpttool._weights.plan import Plan
from ckpttool._weights.steps.values import ReplaceBuffers


def new_buffers(plan: Plan, left_out: Iterable[str], buffers: Mapping[str, Any]) -> ReplaceBuffers:
    """The step that puts these float64 arrays, rounded to the file's dtypes, in their places."""
    import numpy as np

    from ckpttool._tensor.blocks import numbers

    entries, excluded, new_values = plan.weights.entries, set(left_out), {}
    records: dict[int, LazyTensor] = {}  # a layer under two names stays one
    for key, values in buffers.items():
        old, is_counter = entries.get(key), leaf(key) == norms.COUNTER
        if key in excluded:
            # Statistics alone are excluded to load a GroupNorm's weights; now they exist.
            weight = entries.get(join(parent(key), "weight"))
            if not isinstance(weight, LazyTensor):
                continue
            old = LazyTensor.dense(
                INT64 if is_counter else weight.dtype, values.shape, weight.storage
            )
        if not isinstance(old, LazyTensor) or old.numel != values.size:
            if is_counter:
                continue
            raise CheckpointError(
                f"the file has no plain tensor {key} for the new statistics to replace",
                code="unsupported-model",
                hint="the model's loading code converts it; save the model again, and update that",
            )
        if id(values) not in records:
            new = numbers.rounded(values.reshape(-1), old.dtype)
            if not np.isfinite(numbers.values(new, old.dtype)).all():
                raise CheckpointError(
                    f"the new {key} reaches {abs(values).max():.6g}, "
                    f"which overflows the file's {old.dtype.name}",
                    code="overflow",
                    hint=phrase(
                        "widen the file first, with `{}`",
                        command("convert", options=[Option("dtype", ("float32",))]),
                    ),
                )
            storage = MemoryStorage(new.tobytes())
            records[id(values)] = LazyTensor.dense(old.dtype, old.shape, storage)
        new_values[key] = records[id(values)]
    return ReplaceBuffers(new_values)
