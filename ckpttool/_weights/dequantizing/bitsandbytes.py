"""bitsandbytes: NF4 and FP4, with or without nested scales, and 8 bits."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ckpttool._base.errors import damaged
from ckpttool._base.keys import join, parent
from ckpttool._io import json_text
from ckpttool._tensor.assembled import joined, narrowed, reshaped
from ckpttool._tensor.distant import expecting
from ckpttool._tensor.dtypes import BY_NAME, FLOAT32, DType
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.views import packed
from ckpttool._weights.dequantizing.stored import FLOATS, Packed, Stored
from ckpttool._weights.dequantizing.unpacking import as_bytes, looked_up, pairs_of
from ckpttool._weights.transforms.base import computed

METHOD = "bitsandbytes"
# Each layer records all that matters, and these only said how to quantize or to run it.
KNOWN = (
    "load_in_4bit", "load_in_8bit", "_load_in_4bit", "_load_in_8bit", "bnb_4bit_compute_dtype",
    "bnb_4bit_quant_storage", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant",
    "llm_int8_enable_fp32_cpu_offload", "llm_int8_has_fp16_weight", "llm_int8_skip_modules",
    "llm_int8_threshold",
)  # fmt: skip

_STATE = r"\.quant_state\.bitsandbytes__\w+$"
_FIELDS = {"quant_type", "blocksize", "dtype", "shape"}
_NESTED = {"nested_blocksize", "nested_dtype", "nested_offset"}
_TABLES = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


def layers(stored: Stored) -> Iterator[Packed]:
    keys = filter(re.compile(_STATE).search, stored.entries)
    states = {key: stored.tensor(key, ["uint8"]) for key in keys}
    with expecting(map(packed, states.values())):
        records = {k: json_text.read_object(packed(v), stored.name, k) for k, v in states.items()}
    for key, record in records.items():
        yield _four_bits(stored, key, record)
    for module in stored.ending_in("SCB"):
        yield _eight_bits(stored, module)


def _four_bits(stored: Stored, state_key: str, record: Mapping[str, Any]) -> Packed:
    key, kind = re.sub(_STATE, "", state_key), record.get("quant_type")
    if kind not in ("nf4", "fp4") or record.keys() not in (_FIELDS, _FIELDS | _NESTED):
        odd = sorted(record.keys() - _FIELDS - _NESTED)
        raise stored.not_understood(f"{odd[0] if odd else kind} in {state_key}")
    shape, is_nested = record["shape"], "nested_offset" in record
    sizes = [record["blocksize"], record.get("nested_blocksize", 2)]
    is_sound = type(shape) is list and all(type(one) is int and one > 0 for one in (*shape, *sizes))
    is_sound = is_sound and type(record.get("nested_offset", 0)) in (int, float)
    if not is_sound or sizes[0] % 2 or record["dtype"] not in FLOATS:
        raise damaged(stored.name, f"{state_key} makes no sense")
    count = math.prod(shape)
    blocks = -(-count // sizes[0])
    codes = as_bytes(stored.tensor(key, ("uint8", "int8", *FLOATS)))  # FSDP wants a floating label
    if codes.numel != -(-count // 2):
        raise damaged(stored.name, f"{key} does not have the size that its quant_state says")
    scales = stored.tensor(f"{key}.absmax", ["uint8"] if is_nested else FLOATS, (blocks,))
    if is_nested:
        outer = stored.tensor(f"{key}.nested_absmax", FLOATS, (-(-blocks // sizes[1]),))
        table = stored.tensor(f"{key}.nested_quant_map", FLOATS, (256,))
        offset = record["nested_offset"]
        scales = _blockwise(scales, outer, table, (blocks, sizes[1]), FLOAT32, key, offset)
    table = stored.tensor(f"{key}.quant_map", FLOATS, (16,))
    flat = _blockwise(codes, scales, table, (count, sizes[0]), BY_NAME[record["dtype"]], key)
    weight = stored.as_the_module_has_it(parent(key), reshaped(flat, tuple(shape)))
    sources = key, state_key, *stored.present(key, _TABLES)
    return Packed(f"bitsandbytes {'nested ' * is_nested}{kind}", sources, {key: weight})


def _blockwise(
    codes: LazyTensor,
    scales: LazyTensor,
    table: LazyTensor,
    sizes: tuple[int, int],
    dtype: DType,
    key: str,
    offset: float = 0,
) -> LazyTensor:
    """`table[code] * scale + offset`, flat. `sizes` count all values, and those of one block."""
    (count, size), per_byte = sizes, 2 if table.numel == 16 else 1

    def part(first: int, blocks: int, length: int) -> LazyTensor:
        def compute(inputs: Iterator[Any]) -> Any:
            data, factors, values = inputs
            lookup = pairs_of(values, high_first=True) if per_byte == 2 else values[:, None]
            found = looked_up(data, lookup)[:, :length]
            found *= factors
            return found + offset if offset else found

        own = narrowed(codes, 0, first * size // per_byte, -(-blocks * length // per_byte))
        inputs = [own, narrowed(scales, 0, first, blocks)]
        shape = (blocks * length,)
        return computed(inputs, compute, shape, key, rows=blocks, dtype=dtype, shared=[table])

    whole, rest = divmod(count, size)
    parts = [part(*own) for own in ((0, whole, size), (whole, 1, rest)) if all(own[1:])]
    return joined(parts, 0) if parts[1:] else parts[0]


def _eight_bits(stored: Stored, module: str) -> Packed:
    key, form = join(module, "weight"), stored.entries.get(join(module, "weight_format"), "row")
    if form != "row" and not (isinstance(form, LazyTensor) and not any(packed(form).read_all())):
        raise stored.not_understood(f"a weight_format for one kind of GPU in {module}")
    codes = stored.tensor(key, ["int8"], (None, None))
    scales = stored.tensor(join(module, "SCB"), FLOATS, codes.shape[:1])

    def compute(inputs: Iterator[Any]) -> Any:
        return next(inputs) * next(inputs) / 127

    rows, dtype = codes.shape[0], stored.dtype
    weight = computed([codes, scales], compute, codes.shape, key, rows=rows, dtype=dtype)
    sources = stored.present(module, ("weight", "SCB", "weight_format"))
    return Packed("bitsandbytes int8", sources, {key: stored.as_the_module_has_it(module, weight)})
