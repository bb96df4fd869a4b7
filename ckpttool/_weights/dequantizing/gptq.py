"""GPTQ, as AutoGPTQ and GPTQModel pack it: `qweight` has a word for several inputs."""

from collections.abc import Iterator

from ckpttool._base.errors import damaged
from ckpttool._base.keys import join
from ckpttool._weights.dequantizing.stored import FLOATS, Packed, Stored
from ckpttool._weights.dequantizing.unpacking import (
    Array,
    by_rows,
    codes_at,
    scaled,
    transposed,
    unpacked,
)

METHOD = "gptq"
KNOWN = (
    "bits", "group_size", "checkpoint_format", "format", "pack_dtype", "dynamic", "method",
    "is_marlin_format",
    # The tensors show these, or they only said how to quantize or to run the model.
    "desc_act", "sym", "lm_head", "static_groups", "true_sequential", "damp_percent",
    "damp_auto_increment", "act_group_aware", "hyb_act", "mse", "meta", "model_name_or_path",
    "model_file_base_name", "batch_size", "block_name_to_quantize", "cache_block_outputs",
    "dataset", "tokenizer", "pad_token_id", "model_seqlen", "max_input_length", "backend",
    "module_name_preceding_first_block", "modules_in_block_to_quantize", "exllama_config",
    "use_exllama", "disable_exllama", "use_cuda_fp16", "pack_impl", "autoround_version", "provider",
)  # fmt: skip


def layers(stored: Stored) -> Iterator[Packed]:
    if not (modules := stored.ending_in("qweight")):
        return
    stored.need_settings("weights that GPTQ or AWQ packed")
    if stored.method != METHOD:
        return
    stored.insist("pack_dtype", "int32")
    stored.insist("is_marlin_format", "false")
    stored.insist("method", METHOD)
    names = [name for name in ("checkpoint_format", "format") if stored.settings.get(name)]
    formats = {stored.insist(name, "gptq", "gptq_v2") for name in names} or {"gptq"}
    if len(formats) > 1:
        raise stored.not_understood("a format that is not its checkpoint_format")
    for module in modules:
        yield _layer(stored, module, is_less_one="gptq" in formats)


def _layer(stored: Stored, module: str, *, is_less_one: bool) -> Packed:
    """In the first format, each zero point is stored less one."""
    codes = stored.tensor(join(module, "qweight"), ["int32"], (None, None))
    outputs, key = codes.shape[1], join(module, "weight")
    scales = stored.tensor(join(module, "scales"), FLOATS, (None, outputs))
    groups = scales.shape[0]
    zeros = stored.tensor(join(module, "qzeros"), ["int32"], (groups, None))
    bits = zeros.shape[1] * 32 // outputs
    is_stated = bits == stored.settings.get("bits") or stored.settings.get("dynamic")
    if bits not in (2, 3, 4, 8) or zeros.shape[1] * 32 != bits * outputs or not is_stated:
        raise stored.odd_shape(join(module, "qzeros"), zeros.shape)
    inputs, tables = codes.shape[0] * 32 // bits, [scales, zeros]
    width = stored.settings.get("group_size") if groups > 1 else inputs
    if join(module, "g_idx") in stored.entries:
        tables.append(stored.tensor(join(module, "g_idx"), ["int32", "int64"], (inputs,)))
    elif type(width) is not int or width < 1 or -(-inputs // width) != groups:
        raise stored.odd_shape(join(module, "scales"), scales.shape)

    def compute(rows: slice, words: Array, factors: Array, points: Array, *order: Array) -> Array:
        own = _zero_points(points, bits, rows, is_less_one=is_less_one)
        columns = _groups_of(order[0], groups, stored.name) if order else width
        return scaled(unpacked(words, bits, inputs), factors[:, rows].T, own.T, columns)

    weight = by_rows(transposed(codes), tables, compute, (scales.dtype, (outputs, inputs), key))
    sources = stored.present(module, ("qweight", "qzeros", "scales", "g_idx"))
    return Packed(f"GPTQ int{bits}", sources, {key: stored.as_the_module_has_it(module, weight)})


def _zero_points(words: Array, bits: int, rows: slice, *, is_less_one: bool) -> Array:
    if not is_less_one:
        return codes_at(words, bits, rows)
    if bits == 3:
        return (codes_at(words, bits, rows) + 1) % 8
    # The ones were taken from the whole word, so a zero point of 0 borrowed from its neighbour.
    return codes_at(words, bits, rows, added=(2**32 - 1) // (2**bits - 1))


def _groups_of(index: Array, groups: int, name: str) -> Array | int:
    """Each column's group; or their width, if they lie in order, as that is quicker."""
    import numpy as np

    if index.min() < 0 or index.max() >= groups:
        raise damaged(name, "a g_idx names a group that has no scale")
    width = max(len(index) // groups, 1)
    return width if np.array_equal(index, np.arange(len(index)) // width) else index
