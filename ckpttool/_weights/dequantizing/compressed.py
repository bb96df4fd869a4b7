"""compressed-tensors, as llm-compressor writes it: integers, NVFP4 and MXFP4."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ckpttool._base.errors import damaged
from ckpttool._base.keys import join, leaf
from ckpttool._tensor.assembled import reshaped
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.tree import walk
from ckpttool._weights.dequantizing.stored import FLOATS, Packed, Stored
from ckpttool._weights.dequantizing.unpacking import (
    Array,
    by_rows,
    codes_at,
    e2m1_pairs,
    looked_up,
    powers_of_two,
    scaled,
    unpacked,
    words_for,
)
from ckpttool._weights.transforms.base import computed

METHOD = "compressed-tensors"
KNOWN = (
    "config_groups", "format", "sparsity_config", "transform_config", "quantization_status",
    "ignore", "kv_cache_scheme", "global_compression_ratio", "version", "run_compressed",
)  # fmt: skip

_FORMATS = (
    "dense", "pack-quantized", "int-quantized", "naive-quantized", "float-quantized",
    "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision",
)  # fmt: skip
_PARTS = (
    "weight_packed", "weight", "weight_scale", "weight_zero_point", "weight_shape", "weight_g_idx",
    "weight_global_scale",
)  # fmt: skip
# A plain model does not quantize its activations or its cache.
_FOR_ACTIVATIONS = {
    f"{owner}_{name}"
    for owner in ("input", "output", "k", "v", "q")
    for name in ("scale", "zero_point", "global_scale")
}

Scheme = Mapping[str, Any]  # how one group of layers has its weights


def layers(stored: Stored) -> Iterator[Packed]:
    if stored.ending_in("weight_packed"):
        stored.need_settings("weights that compressed-tensors packed")
    if stored.method != METHOD:
        return
    schemes = _schemes(stored)
    for module in stored.ending_in("weight_scale"):
        codes = next(map(stored.entries.get, stored.present(module, _PARTS[:2])), None)
        kind = codes.dtype.name if isinstance(codes, LazyTensor) else None
        if kind in ("int32", "int8", "uint8"):
            make = _four_bit_floats if kind == "uint8" else _integers
            scheme, weight = make(stored, module, schemes)
            yield Packed(scheme, stored.present(module, _PARTS), {join(module, "weight"): weight})
    if unused := tuple(key for key in stored.entries if leaf(key) in _FOR_ACTIVATIONS):
        yield Packed("", unused, {})


def _schemes(stored: Stored) -> list[Scheme]:
    """Those of all groups. A layer's is found by its shapes, as targets may name classes."""
    settings = stored.settings
    stored.insist("format", *_FORMATS)
    try:
        groups = list(settings["config_groups"].values())
        formats = [group.get("format") for group in groups]
        formats.append((settings.get("sparsity_config") or {}).get("format"))
        schemes: list[Scheme] = [dict(one["weights"]) for one in groups if one.get("weights")]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise damaged(stored.name, "its config_groups make no sense") from None
    if odd := [name for name in formats if name and name not in _FORMATS]:
        raise stored.not_understood(f"format = {odd[0]}")
    tables = (one for one in walk(settings.get("transform_config")) if isinstance(one, dict))
    places = [one["location"] for one in tables if "location" in one]
    is_fused = places and all(one in ("weight_input", "weight_output") for one in places)
    if settings.get("transform_config") and not is_fused:
        raise stored.not_understood("a transform_config that rotates activations")
    return schemes


def _integers(stored: Stored, module: str, schemes: Sequence[Scheme]) -> tuple[str, LazyTensor]:
    schemes = [one for one in schemes if one.get("type", "int") == "int"]
    if is_packed := join(module, "weight_packed") in stored.entries:
        codes = stored.tensor(join(module, "weight_packed"), ["int32"], (None, None))
        outputs, inputs = _stated_shape(stored, module)
        schemes = [one for one in schemes if one.get("num_bits") in range(1, 9)]
        schemes = [x for x in schemes if codes.shape == (outputs, words_for(inputs, x["num_bits"]))]
    else:
        codes = stored.tensor(join(module, "weight"), ["int8"], (None, None))
        outputs, inputs = codes.shape
    scales = stored.tensor(join(module, "weight_scale"), FLOATS)
    scales = reshaped(scales, (*scales.shape, 1, 1)[:2]) if len(scales.shape) < 2 else scales
    readings = {
        (one["num_bits"] if is_packed else 8, steps)
        for one in schemes
        if (steps := _steps(one, (outputs, inputs), scales.shape))
    }
    if len(readings) != 1:
        raise stored.not_understood(f"shapes in {module} that suit no single one of config_groups")
    ((bits, (high, wide)),) = readings
    tables = {"scales": scales, **_other_tables(stored, module, schemes, scales, (bits, inputs))}
    middle = 2 ** (bits - 1) * is_packed  # packed codes have no sign

    def compute(rows: slice, data: Array, *values: Array) -> Array:
        import numpy as np

        own, at = dict(zip(tables, values, strict=True)), np.arange(rows.start, rows.stop) // high
        factors = own["scales"][at]
        points = own["zeros"][at].astype(np.float32) + middle if "zeros" in own else None
        if "packed zeros" in own:
            points = codes_at(np.ascontiguousarray(own["packed zeros"].T), bits, rows).T
        elif points is None and middle:
            points = np.full_like(factors, middle)
        order = own.get("groups", wide)
        if "groups" in own and (order.min() < 0 or order.max() >= factors.shape[1]):
            raise damaged(stored.name, "a weight_g_idx names a group that has no scale")
        found = unpacked(data, bits, inputs) if is_packed else data.astype(np.float32)
        return scaled(found, factors, points, order)

    like = scales.dtype, (outputs, inputs), join(module, "weight")
    return f"compressed-tensors int{bits}", by_rows(codes, [*tables.values()], compute, like)


def _stated_shape(stored: Stored, module: str) -> tuple[int, int]:
    from ckpttool._tensor.blocks.numbers import first_values

    record = stored.tensor(join(module, "weight_shape"), ["int64", "int32"], (2,))
    outputs, inputs = map(int, first_values(record))
    return outputs, inputs


def _steps(scheme: Scheme, shape: Sequence[int], scales: Sequence[int]) -> tuple[int, ...] | None:
    """How many rows and columns share a scale, if the scales' shape suits this scheme."""
    size = scheme.get("group_size")
    strategy = scheme.get("strategy") or ("group" if size else "tensor")
    steps: Any = {
        "tensor": shape,
        "channel": (1, shape[1]),
        "group": (1, size),
        "block": scheme.get("block_structure"),
    }.get(str(strategy))
    if not isinstance(steps, list | tuple) or [*map(type, steps)] != [int, int] or min(steps) < 1:
        return None
    counts = tuple(-(-length // step) for length, step in zip(shape, steps, strict=True))
    return tuple(map(min, steps, shape)) if counts == tuple(scales) else None


def _other_tables(
    stored: Stored,
    module: str,
    schemes: Sequence[Scheme],
    scales: LazyTensor,
    sizes: tuple[int, int],
) -> dict[str, LazyTensor]:
    """The zero points and each column's group, if any. `sizes` are the bits and the inputs."""
    (bits, inputs), tables, key = sizes, {}, join(module, "weight_zero_point")
    if key in stored.entries or not any(one.get("symmetric", True) for one in schemes):
        zeros = stored.tensor(key, ["int32", "int8"])
        words = words_for(scales.shape[0], bits), scales.shape[1]
        if zeros.dtype.name == "int32":
            tables["packed zeros"] = stored.tensor(key, ["int32"], words)
        elif zeros.numel == scales.numel:
            tables["zeros"] = reshaped(zeros, scales.shape)
        else:
            raise stored.odd_shape(key, zeros.shape)
    if (key := join(module, "weight_g_idx")) in stored.entries:
        tables["groups"] = stored.tensor(key, ["int32", "int64"], (inputs,))
    return tables


def _four_bit_floats(
    stored: Stored, module: str, schemes: Sequence[Scheme]
) -> tuple[str, LazyTensor]:
    codes = stored.tensor(join(module, "weight_packed"), ["uint8"], (None, None))
    outputs, inputs = codes.shape[0], 2 * codes.shape[1]
    is_nvidias = join(module, "weight_global_scale") in stored.entries
    width, kinds = (16, ["float8_e4m3fn"]) if is_nvidias else (32, ["uint8"])
    stated = ((one.get("type"), one.get("num_bits"), one.get("group_size")) for one in schemes)
    if ("float", 4, width) not in stated or join(module, "weight_zero_point") in stored.entries:
        raise stored.not_understood(f"bytes in {module} that suit none of its config_groups")
    scales = stored.tensor(join(module, "weight_scale"), kinds, (outputs, -(-inputs // width)))
    tables = [stored.tensor(join(module, "weight_global_scale"), FLOATS)] if is_nvidias else []
    if tables and tables[0].numel > 1:
        raise stored.odd_shape(join(module, "weight_global_scale"), tables[0].shape)

    def compute(blocks: Iterator[Array]) -> Array:
        data, factors, *whole = blocks
        factors = factors / whole[0].item() if whole else powers_of_two(factors)
        return scaled(looked_up(data, e2m1_pairs()), factors, None, width)

    weight = computed(
        [codes, scales], compute, (outputs, inputs), join(module, "weight"),
        rows=outputs, dtype=stored.dtype, shared=tables,
    )  # fmt: skip
    return f"compressed-tensors {'NVFP4' if is_nvidias else 'MXFP4'}", weight
