"""How the field lays tensors out: fused layers, kernels, and constants that are no weights."""

# Regular expressions for a layer's own name, in lower case.
QKV = r"query_key_value|^c_attn$|^in_proj$|^w_?pack$|^wqkv$"
LETTERS = r"(?<![a-z])[qkv]{2,3}(?![a-z])"  # as in `to_kv`, in the order of its parts
GATE_UP = r"gate_up|^w1[23]$"
# A quick test: a text with none of these, in lower case, has no name of a fused or rotary layer.
SIGNS = ("qk", "kq", "kv", "vk", "qv", "vq", "wq", "wk", "query_key", "c_attn", "in_proj", "pack",
         "gate", "w12", "w13")  # fmt: skip
# NeoX, BLOOM and Falcon fuse head by head, and InternLM group by group.
NOT_IN_BLOCKS = ("query_key_value", "wqkv")
# Implementations that keep a fused layer's parts in whole blocks. Each has a regular expression for
# the end of that layer's path, and the names beside it; `../` is the block around its parent.
IN_BLOCKS = (
    (r"in_proj", "in_proj_weight out_proj"),  # torch's MultiheadAttention
    (r"attn\.qkv", "proj"),  # timm, torchvision's Swin, DINO, SAM, Flux
    (r"attn\.qkv", "projection"),  # BLIP
    (r"attn\.kv", "q proj"),  # PVT
    (r"to_qkv", "to_out"),  # diffusers, vit-pytorch
    (r"to_kv", "to_q to_out"),
    (r"attn\.c_attn", "c_proj"),  # GPT-2, nanoGPT, Qwen
    (
        r"self_attn\.qkv_proj",
        "o_proj ../input_layernorm",
    ),  # Phi-3 and vLLM, but not UvA's course
    (r"self_attn\.W_pack", "o_proj"),  # Baichuan
    (r"Wqkv", "out_proj"),  # flash-attn, MPT
    (r"Wqkv", "Wo"),  # ModernBERT
    (r"attention\.self\.Wqkv", "../output"),  # MosaicBERT
    (r"gate_up_proj", "down_proj"),  # Phi-3, transformers' experts
    (r"w12", "w3"),  # xFormers, DINOv2
    (r"w13", "w2"),  # torchtitan's and vLLM's
)
# Children that mark a lookalike with another order: LeViT and TinyViT, and gpt-oss.
INTERLEAVED = frozenset({"attention_biases", "gate_up_proj_bias"})
# Meta's rotary embedding pairs neighbouring rows, and transformers' pairs row i with i + d/2.
META_ROTARY = ("wq", "wk")
ROTARY_PATTERN = "(h d two) ... -> (h two d) ..."

# Orders of a kernel's axes: its positions (k), inputs (i) and outputs (o).
KERNELS = ("kio", "oki", "oik", "koi")

# Buffers that a model computes as it is built, and that newer versions no longer save.
CONSTANTS = frozenset(
    {"position_ids", "token_type_ids", "relative_position_index", "relative_coords_table",
     "attention_bias_idxs", "masked_bias", "causal_mask", "attn_mask", "inv_freq", "freqs_cis",
     "cos_cached", "sin_cached"}
)  # fmt: skip
MASKS = frozenset({"bias", "mask", "tril", "attention_mask", "future_mask"})  # if triangular

# GPT-2's Conv1D stores its weight as (in, out). Other models give these names to Linears.
CONV1D_NAMES = frozenset({"c_attn", "q_attn", "c_proj", "c_fc"})
CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp_decoder")
