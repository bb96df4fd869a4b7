"""gpt-oss's MXFP4: `X_blocks` and `X_scales` hold the experts' `X`, transposed."""

import dataclasses
from collections.abc import Iterator

from ckpttool._tensor.lazy import LazyTensor
from ckpttool._weights.dequantizing.stored import Packed, Stored
from ckpttool._weights.dequantizing.unpacking import Array, e2m1_pairs, powers_of_two
from ckpttool._weights.transforms.base import computed

METHOD = "mxfp4"
KNOWN = ("modules_to_not_convert", "dequantize")


def layers(stored: Stored) -> Iterator[Packed]:
    stems = (key.removesuffix("_blocks") for key in stored.entries if key.endswith("_blocks"))
    for key in stems:
        if f"{key}_scales" in stored.entries and stored.method in ("", METHOD):
            yield Packed("MXFP4", (f"{key}_blocks", f"{key}_scales"), {key: _experts(stored, key)})


def _experts(stored: Stored, key: str) -> LazyTensor:
    """The codes are transposed, and not the values, since they take a quarter of the bytes."""
    codes = stored.tensor(f"{key}_blocks", ["uint8"], (None, None, None, 16))
    experts, outputs, groups, _ = codes.shape
    scales = stored.tensor(f"{key}_scales", ["uint8"], codes.shape[:3])

    def compute(blocks: Iterator[Array]) -> Array:
        import numpy as np

        data = next(blocks).reshape(-1, 16, outputs)
        values = np.empty((len(data), 16, 2, outputs), np.float32)
        for nibble in (0, 1):
            values[:, :, nibble] = e2m1_pairs()[:, nibble].take(data)
        values *= powers_of_two(next(blocks))[:, None, None, :]
        return values

    inputs, shape = [_outputs_last(codes), _outputs_last(scales)], (experts, 32 * groups, outputs)
    return computed(inputs, compute, shape, key, rows=experts * groups, dtype=stored.dtype)


def _outputs_last(tensor: LazyTensor) -> LazyTensor:
    shape, stride = ((one[0], *one[2:], one[1]) for one in (tensor.shape, tensor.stride))
    return dataclasses.replace(tensor, shape=shape, stride=stride)
