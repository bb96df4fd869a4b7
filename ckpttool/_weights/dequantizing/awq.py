"""AWQ, as AutoAWQ's `gemm` packs it: `qweight` has a word for eight outputs."""

from collections.abc import Iterator

from ckpttool._base.keys import join
from ckpttool._weights.dequantizing.stored import FLOATS, Packed, Stored
from ckpttool._weights.dequantizing.unpacking import Array, by_rows, scaled, transposed

METHOD = "awq"
KNOWN = (
    "bits", "w_bit", "group_size", "q_group_size", "version", "format", "checkpoint_format",
    "backend", "pack_dtype", "method",
    # The tensors show these, or they only said how to quantize or to run the model.
    "zero_point", "sym", "desc_act", "lm_head", "modules_to_not_convert", "do_fuse", "meta",
    "fuse_max_seq_len", "modules_to_fuse", "exllama_config", "autoround_version", "provider",
)  # fmt: skip

_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # a word holds the outputs 0, 2, 4, 6, 1, 3, 5, 7


def layers(stored: Stored) -> Iterator[Packed]:
    if stored.method != METHOD:
        return
    for name in ("version", "format", "checkpoint_format"):
        stored.insist(name, "gemm")
    for name in ("bits", "w_bit"):
        stored.insist(name, 4)
    stored.insist("backend", "autoawq", "auto", "auto_trainable")  # llm-awq packs another way
    for module in stored.ending_in("qweight"):
        yield _layer(stored, module)


def _layer(stored: Stored, module: str) -> Packed:
    codes = stored.tensor(join(module, "qweight"), ["int32"], (None, None))
    (inputs, words), key = codes.shape, join(module, "weight")
    scales = stored.tensor(join(module, "scales"), FLOATS, (None, 8 * words))
    zeros = stored.tensor(join(module, "qzeros"), ["int32"], (scales.shape[0], words))
    width, rest = divmod(inputs, scales.shape[0])
    if rest:
        raise stored.odd_shape(join(module, "scales"), scales.shape)

    def compute(rows: slice, own: Array, factors: Array, points: Array) -> Array:
        factors = factors[:, 8 * rows.start : 8 * rows.stop].T
        return scaled(_eight_rows(own), factors, _eight_rows(points[:, rows].T), width)

    like = scales.dtype, (8 * words, inputs), key
    weight = by_rows(transposed(codes), [scales, zeros], compute, like)
    sources = stored.present(module, ("qweight", "qzeros", "scales"))
    return Packed("AWQ int4", sources, {key: stored.as_the_module_has_it(module, weight)})


def _eight_rows(words: Array) -> Array:
    """Each row of words as eight rows of codes, in float32."""
    import numpy as np

    codes = words[:, None, :] >> np.array(_SHIFTS, np.int32)[:, None]
    codes &= 15
    return codes.reshape(-1, words.shape[1]).astype(np.float32)
