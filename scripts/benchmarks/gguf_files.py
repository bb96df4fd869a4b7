"""`inspect` and `convert` of GGUF files of 1 GiB, with a vocabulary of 150,000 tokens.

As a script it makes the inputs, or runs the rival.
"""

import os
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from benchmarks.measuring import Bench, Row

_TOKENS = 150_000


def rows(bench: "Bench") -> list["Row"]:
    from benchmarks.measuring import Contestant, faster, foreign_rows, tool

    bench.need("F16.gguf", "Q4_K.gguf", maker="gguf_files.py")
    dequantized = bench.race(
        tool("convert Q4_K.gguf out.safetensors --dequantize"),
        Contestant([sys.executable, __file__, "rival"]),
    )
    return [
        *foreign_rows(bench, "GGUF of 1 GiB", "F16.gguf"),
        faster("`--dequantize` of Q4_K, to 2 GiB", *dequantized, "the library", 1, mib=256),
    ]


def write(path: str) -> None:
    """2**29 values, in the type that the name says. Any small bytes are finite in each."""
    import gguf
    import numpy as np

    kind, writer = gguf.GGMLQuantizationType[path.split(".")[0]], gguf.GGUFWriter(path, "llama")
    writer.add_token_list([f"token{number}" for number in range(_TOKENS)])
    writer.add_token_merges([f"token {number}" for number in range(_TOKENS)])
    writer.add_token_types([1] * _TOKENS)
    shape = gguf.quant_shape_to_byte_shape((2048, 2048), kind)
    data = np.random.default_rng(0).integers(0, 64, shape, np.uint8)
    for number in range(128):
        writer.add_tensor(f"blk.{number}.ffn_up.weight", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def rival() -> None:
    import gguf
    from safetensors.numpy import save_file

    tensors = gguf.GGUFReader("Q4_K.gguf").tensors
    save_file({t.name: gguf.dequantize(t.data, t.tensor_type) for t in tensors}, "out.safetensors")
    os.sync()


if __name__ == "__main__":
    for wanted in sys.argv[1:]:
        rival() if wanted == "rival" else write(wanted)
