"""What a config itself says about its model's keys. Each function gives a reason for doubt."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ckpttool._base.keys import first_segments, parent
from ckpttool._conventions.wrappers import CHILD, LIBRARY_PREFIXES, TRANSPARENT
from ckpttool._io.folders.config import EMBEDDING, keys_like, parts_of
from ckpttool._tensor.lazy import Shape

Shapes = Mapping[str, Shape]
Config = Mapping[str, Any]

METAS_EMBEDDING = "tok_embeddings.weight"
UNMERGED = r"\.(lora_(embedding_)?[AB]|base_layer|modules_to_save)\b"
# What wrappers and pruning leave in keys, and no class of transformers' has.
_FOREIGN = re.compile(
    "|".join(map(re.escape, (f"{CHILD}.", *LIBRARY_PREFIXES)))
    + rf"|.*\b({'|'.join(TRANSPARENT)})\.|.*\.weight_mask$"
)
# The names under which transformers' classes keep the bare network, besides the model's own.
_HOLDERS = r"model|transformer|backbone|(ro)?berta?|vit|\w*(encoder|decoder|_model)"
_WIDTHS = ("hidden_size", "n_embd", "d_model", "dim", "embed_dim")
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "encoder_layers", "num_layers")
# Settings of models whose layers are shared, staged or followed by more.
_UNEVEN = (
    "num_hidden_groups", "num_layers_per_stack", "block_sizes", "layers_block_type", "depths",
    "num_nextn_predict_layers",
)  # fmt: skip


class _Family(NamedTuple):
    types: str
    holder: str  # the prefix that a class with a head adds
    outer: str  # modules that every such model has
    layers: str
    inner: str  # and those of each layer


_ATTENTION = "self_attn.q_proj self_attn.k_proj self_attn.v_proj"
_LLAMA = f"{_ATTENTION} self_attn.o_proj post_attention_layernorm"
_BERT = (
    "embeddings.word_embeddings embeddings.position_embeddings embeddings.LayerNorm",
    "encoder.layer",
    "attention.self.query attention.self.key attention.self.value attention.output.dense "
    "attention.output.LayerNorm intermediate.dense output.dense output.LayerNorm",
)
_FAMILIES = (
    _Family(
        "llama mistral ministral3 qwen2 qwen3 gemma gemma2 gemma3_text olmo2 olmo3 granite smollm3",
        "model", "embed_tokens norm", "layers", f"{_LLAMA} mlp.gate_proj mlp.up_proj mlp.down_proj",
    ),
    _Family("mixtral qwen2_moe qwen3_moe gpt_oss", "model", "embed_tokens norm", "layers", _LLAMA),
    _Family(
        "phi3", "model", "embed_tokens norm", "layers",
        "self_attn.qkv_proj self_attn.o_proj mlp.gate_up_proj mlp.down_proj",
    ),
    _Family(
        "gpt2", "transformer", "wpe ln_f", "h",
        "ln_1 attn.c_attn attn.c_proj ln_2 mlp.c_fc mlp.c_proj",
    ),
    _Family(
        "gpt_neox", "gpt_neox", "embed_in final_layer_norm", "layers",
        "attention.query_key_value attention.dense mlp.dense_h_to_4h mlp.dense_4h_to_h",
    ),
    _Family("opt", "model", "decoder.embed_positions", "decoder.layers", f"{_ATTENTION} fc1 fc2"),
    _Family("bert", "bert", *_BERT),
    _Family("roberta xlm-roberta camembert", "roberta", *_BERT),
    _Family("electra", "electra", *_BERT),
    _Family(
        "distilbert", "distilbert", _BERT[0], "transformer.layer",
        "attention.q_lin attention.k_lin attention.v_lin attention.out_lin ffn.lin1 ffn.lin2",
    ),
    _Family(
        "t5 mt5", "transformer", "encoder.final_layer_norm", "encoder.block",
        "layer.0.SelfAttention.q layer.0.SelfAttention.o layer.1.DenseReluDense.wo",
    ),
)  # fmt: skip


def is_composite(config: Config) -> bool:
    return len([*parts_of(config)]) > 1


def is_holder(segment: str, config: Config) -> bool:
    """Whether a class of this config may keep its network under that name."""
    name, kind = (re.sub(r"[^a-z0-9]", "", str(x)) for x in (segment, config.get("model_type")))
    return bool(re.fullmatch(_HOLDERS, segment)) or (len(name) > 2 and name in kind) or kind in name


def foreign_keys(shapes: Shapes) -> Iterator[str]:
    for key in shapes:
        if _FOREIGN.match(key) or re.search(UNMERGED, key):
            yield f"it has no key such as {key}"


def against_the_family(shapes: Shapes, config: Config) -> Iterator[str]:
    """For the commonest architectures, whose modules are known here."""
    kind, depth = str(config["model_type"]), _size(config, _DEPTHS)
    family = next((one for one in _FAMILIES if kind in one.types.split()), None)
    if (family or re.match("llama|mistral", kind)) and METAS_EMBEDDING in shapes:
        yield f"it has no key such as {METAS_EMBEDDING}"
    if not (family and depth and _is_stock(config)):
        return
    modules = {parent(key).removeprefix(f"{family.holder}.") for key in shapes}
    if "lm_head" in modules and config.get("tie_word_embeddings") is not False:
        modules.add("embed_tokens")  # of tied keys, a file may hold either
    layers = (f"{family.layers}.{number}." for number in range(min(depth, len(shapes) + 1)))
    wanted = [*family.outer.split(), *(at + one for at in layers for one in family.inner.split())]
    yield from (f"it would make up {one}" for one in wanted if one not in modules)
    if any(one.startswith(f"{family.layers}.{depth}.") for one in modules):
        yield f"it has no layer {depth}"


def without_a_head(shapes: Shapes, config: Config) -> Iterator[str]:
    """A language model whose head is not tied needs a second table as large as its embedding."""
    rows = config.get("vocab_size")
    is_untied = config.get("tie_word_embeddings") is False and not is_composite(config)
    is_causal = re.search(r"CausalLM|LMHead", str(config.get("architectures")))
    if is_untied and is_causal and _is_stock(config) and "quantization_config" not in config:
        tables = [key for key, shape in shapes.items() if shape[1:] and shape[0] == rows]
        has_other = any(re.search(r"head|score|classifier|qa_outputs", key) for key in shapes)
        if tables and tables == keys_like(EMBEDDING, shapes) and not has_other:
            yield "it would make up the head, which is not tied"


def against_the_sizes(shapes: Shapes, config: Config) -> Iterator[str]:
    """For weights that nothing ties to the config but the user's word, or their place."""
    if "auto_map" in config or not any(_size(part, _WIDTHS) for part in parts_of(config)):
        return
    first, *others = first_segments(shapes)
    if not others and not is_holder(first, config) and not re.fullmatch("layers|blocks", first):
        yield f"it has no module {first}"
    twice = rf"\w+\.({_HOLDERS})\.(embed_tokens|wte|embeddings|layers|h)\."
    if not others and not is_composite(config):
        inner = (key for key in shapes if re.match(twice, key))
        yield from (f"it has no key {k}" for k in inner if "coder" not in k.split(".")[1])
    if "quantization_config" in config:
        return
    sizes = {size for shape in shapes.values() for size in shape}
    widths = [width for part in parts_of(config) if (width := _size(part, _WIDTHS))]
    if sizes.isdisjoint(widths) and "d_latents" not in config:
        yield f"its width is {widths[0]:,}, and no tensor's is"
    yield from _other_depth(shapes, config)


def _other_depth(shapes: Shapes, config: Config) -> Iterator[str]:
    parts = [part for part in parts_of(config) if part.keys().isdisjoint(_UNEVEN)]
    depth = max((_size(part, _DEPTHS) or 0 for part in parts), default=0)
    layers = {match.groups() for key in shapes if (match := re.match(r"(.*?)\b(\d+)\.", key))}
    is_one_stack = len({stack for stack, _ in layers}) == 1 and not is_composite(config)
    is_one_stack &= "decoder_layers" not in config
    if depth > 1 and (len(layers) < depth or (is_one_stack and len(layers) > depth)):
        yield f"it has {depth:,} layers, and the weights have {len(layers):,}"


def _is_stock(config: Config) -> bool:
    """Whether the class is the library's own, and not one of the user's around it."""
    classes = config.get("architectures")
    start = re.sub(r"[^a-z0-9]", "", str(config.get("model_type")))[:3]
    is_own = isinstance(classes, list) and classes and not str(classes[0]).lower().startswith(start)
    return "auto_map" not in config and not is_own


def _size(config: Config, names: tuple[str, ...]) -> int | None:
    return next((config[name] for name in names if type(config.get(name)) is int), None)
