"""GGUF files as llama.cpp's converter writes them, made with the gguf library."""

import gguf
import numpy as np
import torch
import transformers

TYPES = gguf.GGMLQuantizationType
SIZES = {
    "vocab_size": 48, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0,
    "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
MODEL_TYPES = {"gemma3": "gemma3_text"}


def write(path, tensors, architecture="llama", settings=(), **options):
    """`tensors` are arrays, or pairs of bytes and their type. `settings` call the writer."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for method, value in dict(settings).items():
        getattr(writer, f"add_{method}")(value)
    for name, value in tensors.items():
        array, kind = value if isinstance(value, tuple) else (value, None)
        writer.add_tensor(name, array.copy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def noise(*shape, dtype="f4"):
    return (np.random.default_rng(sum(shape)).normal(size=shape) * 20).astype(dtype)


def write_sample(path):
    """A small file with a vocabulary and every kind of tensor, which also seeds the fuzzer."""
    tensors = {
        "token_embd.weight": noise(3, 4, dtype="f2"),
        "blk.0.attn_q.weight": (gguf.quantize(noise(4, 32), TYPES.Q8_0), TYPES.Q8_0),
        "blk.0.attn_norm.weight": noise(8),
    }
    settings = {"head_count": 2, "token_list": ["a", "bc", "def"], "token_scores": [0.5, 1.0, 2.0]}
    return write(path, tensors, settings=settings)


def built(architecture, seed=1, **options):
    """A tiny model, with weights so large that any mistake shows in its outputs."""
    kind = MODEL_TYPES.get(architecture, architecture)
    config = transformers.AutoConfig.for_model(kind, **{**SIZES, **options})
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.4, generator=generator)
    return model


def logits(model):
    with torch.no_grad():
        return model(torch.arange(3, 40, 4)[None])[0]


def as_converted(model, architecture):
    config, tensors = model.config, {}
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    for key, value in model.state_dict().items():
        if key == "lm_head.weight" and config.tie_word_embeddings:
            continue
        if architecture in ("llama", "granite") and ("q_proj" in key or "k_proj" in key):
            heads = config.num_attention_heads if "q_proj" in key else config.num_key_value_heads
            value = value.unflatten(0, (heads, 2, -1)).transpose(1, 2).reshape(value.shape)
        elif architecture.startswith("gemma") and key.endswith("norm.weight"):
            value = value + 1
        elif architecture == "gpt2" and ".c_" in key:
            value = value.t()
        tensors[names.get_name(key, (".weight", ".bias"))] = value.contiguous().numpy()
    return tensors


def write_model(path, model, architecture, tensors=None, **settings):
    config = model.config
    rope = getattr(config, "rope_parameters", None) or {}
    stated = {
        "block_count": config.num_hidden_layers,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": getattr(config, "rms_norm_eps", None),
        "rope_freq_base": rope.get("full_attention", rope).get("rope_theta"),
        **settings,
    }
    stated = {name: value for name, value in stated.items() if value is not None}
    return write(path, tensors or as_converted(model, architecture), architecture, stated)
