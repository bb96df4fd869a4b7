"""GGUF's blocks, such as Q4_K, which hold their own scales. The gguf library decodes them."""

from collections.abc import Iterator

from ckpttool._io.foreign.gguf_file import Blocks
from ckpttool._io.foreign.libraries import library
from ckpttool._tensor.dtypes import FLOAT32, UINT8
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._weights.dequantizing.stored import Packed, Stored
from ckpttool._weights.dequantizing.unpacking import Array
from ckpttool._weights.transforms.base import computed

METHOD = "gguf"
KNOWN = ()


def layers(stored: Stored) -> Iterator[Packed]:
    for key, value in stored.entries.items():
        if isinstance(value, Blocks):
            yield Packed(f"GGUF {value.scheme}", (key,), {key: _plain(stored, key, value)})


def _plain(stored: Stored, key: str, value: Blocks) -> LazyTensor:
    gguf = library("gguf", stored.name)
    import numpy as np

    kind = gguf.GGMLQuantizationType[value.scheme]
    _, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    try:
        gguf.dequantize(np.zeros(block_bytes, np.uint8), kind)
    except NotImplementedError:
        raise stored.not_understood(f"GGUF's {value.scheme}") from None

    def compute(blocks: Iterator[Array]) -> Array:
        return gguf.dequantize(next(blocks).reshape(-1), kind)  # as one row, which is quickest

    codes, rows = LazyTensor.dense(UINT8, (value.nbytes,), value.codes), value.nbytes // block_bytes
    return computed([codes], compute, value.shape or (), key, rows=rows, dtype=FLOAT32)
