"""Quantized models' folders, each with the plain weights that it stands for.

bitsandbytes and compressed-tensors quantize here, and their dequantizers give the weights. GPTQ's
and AWQ's libraries are hard to install, so their words are packed here, a code at a time.
"""

import copy
import json
import warnings

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.lora.conftest import llama, saved, transformers


def wide_llama(**options):
    return llama(**{"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1} | options)


def edit_settings(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = config.get("quantization_config", {}) | changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def by_bitsandbytes(model, folder, **settings):
    """Returns the quantized model."""
    pytest.importorskip("bitsandbytes")
    plain = saved(model, folder.with_name(f"{folder.name}-plain"))
    config = transformers().BitsAndBytesConfig(**settings)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        quantized = type(model).from_pretrained(
            plain, quantization_config=config, device_map="cpu", dtype=model.dtype
        )
    # With AVX-512 BF16, bitsandbytes would repack its weights for a kernel that needs wide layers.
    for module in quantized.modules():
        module.support_avx512bf16_for_cpu = False
    saved(quantized, folder)
    return quantized


def dequantized_by_bitsandbytes(quantized, like):
    """A copy of the model `like`, with the weights that the library computes."""
    functional, plain = pytest.importorskip("bitsandbytes").functional, copy.deepcopy(like)
    for name, module in quantized.named_modules():
        if state := getattr(getattr(module, "weight", None), "quant_state", None):
            weight = functional.dequantize_4bit(module.weight.data, state)
        elif getattr(getattr(module, "weight", None), "SCB", None) is not None:
            weight = functional.int8_vectorwise_dequant(module.weight.data, module.weight.SCB)
        else:
            continue
        own = plain.get_submodule(name)
        own.weight.data.copy_(weight if isinstance(own, torch.nn.Linear) else weight.T)
    return plain


def by_compressed_tensors(model, folder, *groups):
    """`groups` are pairs of targets and a preset's name or the weights' settings."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.quantization import utils

    schemes = {
        f"group_{number}": quantization.preset_name_to_scheme(own, targets)
        if isinstance(own, str)
        else quantization.QuantizationScheme(targets=targets, weights=own)
        for number, (targets, own) in enumerate(groups)
    }
    config = quantization.QuantizationConfig(config_groups=schemes, ignore=["lm_head"])
    wanted, model = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    quantization.apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if not (scheme := getattr(module, "quantization_scheme", None)):
            continue
        arguments, weight = scheme.weights, module.weight.data
        rows, columns = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
        parts = weight.reshape(rows, len(weight) // rows, columns, -1)
        low, high = (one((1, 3)).view_as(module.weight_scale) for one in (parts.amin, parts.amax))
        whole = getattr(module, "weight_global_scale", None)
        if whole is not None:
            whole.data.copy_(utils.generate_gparam(weight.min(), weight.max()))
        scale, zero = utils.calculate_qparams(low, high, arguments, global_scale=whole)
        module.weight_scale.data.copy_(scale)
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data.copy_(zero)
        wanted[f"{name}.weight"] = quantization.fake_quantize(
            weight, module.weight_scale.data, zero, arguments, global_scale=whole
        ).detach()
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.config.architectures, model.config.dtype = (
        [type(model).__name__],
        wanted["lm_head.weight"].dtype,
    )
    model.config.save_pretrained(folder)
    state = {key: value.contiguous() for key, value in model.state_dict().items()}
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    compressor.update_config(folder)
    return wanted


def _words(codes, bits):
    """Each row of codes as one long number, the first code lowest, cut into int32."""
    numbers = (sum(code << bits * at for at, code in enumerate(row)) for row in codes.tolist())
    data = b"".join(number.to_bytes(codes.shape[1] * bits // 8, "little") for number in numbers)
    return torch.from_numpy(np.frombuffer(data, np.int32).reshape(len(codes), -1).copy())


def _packed_here(model, folder, bits, pack, **settings):
    saved(model.half(), folder)
    wanted, state = dict(model.state_dict()), dict(model.state_dict())
    for name in (key[:-7] for key in wanted if key.endswith("proj.weight")):
        outputs, inputs = state.pop(f"{name}.weight").shape
        codes, zeros = (torch.randint(2**bits, (outputs, size)) for size in (inputs, inputs // 32))
        scales, groups = torch.rand(zeros.shape).half() / 2**bits, torch.arange(inputs) // 32
        groups = groups[torch.randperm(inputs)] if settings.get("desc_act") else groups
        wanted[f"{name}.weight"] = (codes - zeros[:, groups]) * scales[:, groups]
        parts = pack(codes, zeros, groups) | {"scales": scales.T}
        state |= {f"{name}.{part}": value.contiguous() for part, value in parts.items()}
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    edit_settings(folder, bits=bits, group_size=32, **settings)
    return wanted


def as_gptq(model, folder, bits=4, checkpoint_format="gptq", **settings):
    def pack(codes, zeros, groups):
        points = _words(zeros.T, bits)
        if checkpoint_format == "gptq" and bits == 3:
            points = _words((zeros.T - 1) % 8, bits)
        elif checkpoint_format == "gptq":
            points -= {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}[bits]
        return {"qweight": _words(codes, bits).T, "qzeros": points, "g_idx": groups.int()}

    settings |= {"quant_method": "gptq", "checkpoint_format": checkpoint_format}
    return _packed_here(model, folder, bits, pack, **settings)


def as_awq(model, folder):
    def shuffled(codes):
        return _words(codes.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def pack(codes, zeros, groups):
        return {"qweight": shuffled(codes), "qzeros": shuffled(zeros)}

    return _packed_here(model, folder, 4, pack, quant_method="awq", version="gemm")


def as_mxfp4(folder):
    """gpt-oss, whose weights transformers unpacks."""
    library = transformers()
    unpack = pytest.importorskip("transformers.integrations.mxfp4").convert_moe_packed_tensors
    sizes = {"vocab_size": 37, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config = library.GptOssConfig(**sizes, num_local_experts=4, num_attention_heads=8, head_dim=8)
    model = library.GptOssForCausalLM(config).bfloat16()
    wanted, state = dict(model.state_dict()), dict(saved(model, folder) and model.state_dict())
    for key in (key for key in wanted if key.endswith(("gate_up_proj", "down_proj"))):
        experts, inputs, outputs = state.pop(key).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 124, blocks.shape[:3], dtype=torch.uint8)
        state |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        wanted[key] = unpack(blocks, scales)
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    edit_settings(folder, quant_method="mxfp4")
    return wanted


def _small():
    return wide_llama(hidden_size=32, intermediate_size=32, num_key_value_heads=4, vocab_size=4)


# One folder for each reader, which the tests mutate and the fuzzer starts from.
SAMPLES = {
    "nf4": lambda folder: by_bitsandbytes(
        _small(), folder, load_in_4bit=True, bnb_4bit_use_double_quant=True
    ),
    "int8": lambda folder: by_bitsandbytes(_small(), folder, load_in_8bit=True),
    "gptq": lambda folder: as_gptq(_small(), folder),
    "awq": lambda folder: as_awq(_small(), folder),
    "compressed": lambda folder: by_compressed_tensors(
        _small(),
        folder,
        (["re:.*mlp.*proj"], "NVFP4"),
        (["re:.*attn.*proj"], {"num_bits": 4, "group_size": 16, "symmetric": False}),
    ),
    "mxfp4": as_mxfp4,
}
