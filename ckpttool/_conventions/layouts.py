"""How the field lays tensors out: fused layers, kernels, and constants that are no weights."""

# Regular expressions for a layer's own name, in lower case.
QKV = r"query_key_value|^c_attn$|^in_proj$|^w_?pack$|^wqkv$"
LETTERS = r"(?<![a-z])[qkv]{2,3}(?![a-z])"  # as in `to_kv`, in the order of its parts
GATE_UP = r"gate_up|^w1[23]$"
# A quick test: a text with none of these, in lower case, has no name of a fused or rotary layer.
SIGNS = ("qk", "kq", "kv", "vk", "qv", "vq", "wq", "wk", "query_key", "c_attn", "in_proj", "pack",
         "gate", "w12", "w13")  # fmt: skip
# NeoX, BLOOM and Falcon fuse head by head, and InternLM group by group.
NOT_IN_BLOCKS = r"query_key_value|^wqkv$"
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
